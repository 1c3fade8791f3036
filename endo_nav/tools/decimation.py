"""Reduction of a tool's mesh to a number of faces that can be rasterized for every frame."""

import numpy as np

from endo_nav.geometry.mesh import Mesh
from endo_nav.runtime.libraries import import_open3d


def decimate_mesh(mesh: Mesh, max_face_count: int) -> Mesh:
    """Collapse edges by quadric error, which preserves creases and thin shafts. Drops colors."""
    if len(mesh.faces) <= max_face_count:
        return mesh
    open3d = import_open3d()
    source = open3d.geometry.TriangleMesh(
        open3d.utility.Vector3dVector(mesh.vertices), open3d.utility.Vector3iVector(mesh.faces)
    )
    # Open3D's test for a singular quadric is absolute, so the mesh is scaled to a fixed size.
    scale = 1000 / float(np.ptp(mesh.vertices, axis=0).max())
    source.scale(scale, np.zeros(3))
    result = source.simplify_quadric_decimation(max_face_count)
    result.remove_degenerate_triangles().remove_unreferenced_vertices()
    vertices = np.array(result.vertices) / scale
    return Mesh(vertices, np.array(result.triangles, np.int32), np.zeros(vertices.shape, np.uint8))
