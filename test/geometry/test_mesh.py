import numpy as np
import pytest

from endo_nav.geometry.mesh import Mesh, concatenate_meshes, extract_isosurface
from endo_nav.geometry.primitives import make_ellipsoid


@pytest.fixture(scope="module")
def sphere(voxel_radii):
    """A cavity of radius 10 around the origin."""
    return extract_isosurface(10 - voxel_radii, np.full(3, -19.7), 1.0)


def test_isosurface_normals_point_into_the_air(sphere):
    face_points = sphere.vertices[sphere.faces[:, 0]]
    assert (np.sum(sphere.compute_face_normals() * face_points, axis=1) < 0).all()


def test_small_components_are_removed(sphere):
    fragment = make_ellipsoid((30, 0, 0), (1, 1, 1), (255, 0, 0), sides=6)
    mesh = concatenate_meshes([fragment, sphere]).remove_small_components(len(fragment.faces) + 1)
    assert np.array_equal(mesh.vertices[mesh.faces], sphere.vertices[sphere.faces])
    assert np.array_equal(mesh.colors, sphere.colors)


def test_clustering_welds_duplicate_vertices(sphere):
    vertices = sphere.vertices[sphere.faces].reshape(-1, 3)
    faces = np.arange(len(vertices), dtype=np.int32).reshape(-1, 3)
    mesh = Mesh(vertices, faces).set_colors((10, 200, 255)).cluster_vertices(1e-4)
    assert len(mesh.vertices) == len(sphere.vertices)
    assert len(mesh.faces) == len(sphere.faces)
    assert (mesh.colors == (10, 200, 255)).all()


def test_clustering_decimates_and_preserves_shape_and_orientation(sphere):
    mesh = sphere.cluster_vertices(3.0)
    assert len(mesh.faces) < len(sphere.faces) / 4
    assert np.allclose(np.linalg.norm(mesh.vertices, axis=1), 10, atol=0.3)
    volume = -np.sum(mesh.compute_face_normals() * mesh.vertices[mesh.faces[:, 0]]) / 3
    assert volume == pytest.approx(4 / 3 * np.pi * 10**3, rel=0.1)


def test_samples_are_repeatable_and_uniform_over_the_area():
    vertices = np.array([[0, 0, 0], [1, 0, 0], [0, 1, 0], [0, 0, 1], [3, 0, 1], [0, 1, 1]], float)
    mesh = Mesh(vertices, np.array([[0, 1, 2], [3, 4, 5]], np.int32)).set_colors((0, 0, 0))
    points = mesh.sample_points(4000)[0]
    assert np.array_equal(points, mesh.sample_points(4000)[0])
    assert np.allclose(points.mean(0), [5 / 6, 1 / 3, 3 / 4], atol=0.03)
