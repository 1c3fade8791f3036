import numpy as np
import pytest
import trimesh

from endo_nav.geometry.mesh import Mesh
from endo_nav.registration.mesh_sdf import compute_mesh_sdf


@pytest.mark.parametrize("winding", [1, -1])
def test_open_tube_is_positive_inside(winding):
    shape = trimesh.creation.cylinder(radius=4, height=60, sections=90)
    faces = shape.faces[np.abs(shape.face_normals[:, 2]) < 0.5]
    mesh = Mesh(np.array(shape.vertices), faces[:, ::winding])
    sdf = compute_mesh_sdf(mesh, np.array([[-10.1] * 3, [10.0] * 3]), 0.5)
    points = np.random.default_rng(0).uniform(-6, 6, (2000, 3))
    expected = 4 - np.linalg.norm(points[:, :2], axis=1)
    errors = np.abs(sdf.interpolate_values(points) - expected)
    assert errors[np.abs(expected) < 0.3].max() < 0.04
    assert errors[np.abs(expected) < 2].max() < 0.15
