"""Dense reconstruction: depth filtering, TSDF fusion and meshing; and the saved map."""
