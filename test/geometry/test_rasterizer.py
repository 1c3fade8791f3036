import numpy as np

from endo_nav.geometry.camera import PinholeCamera
from endo_nav.geometry.mesh import Mesh, concatenate_meshes
from endo_nav.geometry.rasterizer import BACKGROUND_COLOR, draw_mesh

CAMERA = PinholeCamera(40.0, 31.5, 31.5, 64)
VERTICES = np.array([[-0.613, -0.507, 1.0], [1.109, -0.731, 2.0], [0.127, 0.911, 1.5]])


def make_triangle(vertices, color):
    return Mesh(vertices, np.array([[0, 1, 2]], np.int32)).set_colors(color)


def test_coverage_and_depth_match_ray_triangle_intersection():
    image, depth = draw_mesh(make_triangle(VERTICES, (255, 0, 0)), np.eye(4), CAMERA)
    weights = CAMERA.make_ray_grid() @ np.linalg.inv(VERTICES)
    hit_mask = (weights > 0).all(-1)
    assert np.array_equal(depth > 0, hit_mask)
    assert np.allclose(depth[hit_mask], 1 / weights[hit_mask].sum(-1))
    assert (image[~hit_mask] == BACKGROUND_COLOR).all()


def test_nearer_face_occludes_in_either_drawing_order():
    triangles = [make_triangle(VERTICES, (255, 0, 0)), make_triangle(2 * VERTICES, (0, 255, 0))]
    for meshes in (triangles, triangles[::-1]):
        image, _ = draw_mesh(concatenate_meshes(meshes), np.eye(4), CAMERA)
        assert np.flatnonzero(image[32, 32]).tolist() == [0]
