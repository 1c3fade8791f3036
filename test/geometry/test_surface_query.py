import numpy as np
import pytest
import trimesh
from hypothesis import given
from hypothesis import strategies as st

from endo_nav.geometry.mesh import Mesh
from endo_nav.geometry.surface_query import SurfaceQuery
from endo_nav.geometry.voxel_grid import VoxelGrid

HALF_EXTENTS = np.array([30.0, 20, 10])


@pytest.fixture(scope="module")
def box():
    """Twelve large triangles."""
    shape = trimesh.creation.box(2 * HALF_EXTENTS)
    return SurfaceQuery(Mesh(np.array(shape.vertices), np.array(shape.faces)))


@given(st.lists(st.floats(-50, 50), min_size=3, max_size=3))
def test_distance_to_a_coarse_box_is_exact(box, point):
    offsets = np.abs(point) - HALF_EXTENTS
    expected = np.linalg.norm(offsets.clip(0)) - min(offsets.max(), 0)
    assert box.compute_distances(np.array([point])) == pytest.approx(expected, abs=1e-4)


def test_ray_returns_its_first_hit_or_infinity(box):
    directions = np.array([[0, 0, -1], [0, 0, -2], [0, 0, 1]])
    assert box.cast_rays(np.array([1, 2, 15]), directions) == pytest.approx([5, 2.5, np.inf])


def test_occupancy_of_a_grid_that_starts_inside_the_mesh(box):
    grid = VoxelGrid(np.zeros((30, 30, 14)), np.array([-9.0, -27, -13]), 2.0)
    points = grid.convert_indices_to_points(np.moveaxis(np.indices(grid.values.shape), 0, -1))
    assert np.array_equal(box.compute_occupancy(grid), (np.abs(points) < HALF_EXTENTS).all(-1))
