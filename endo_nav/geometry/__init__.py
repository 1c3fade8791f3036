"""Transforms, cameras, meshes, voxel grids and the frame types that the stages share."""
