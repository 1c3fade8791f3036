import numpy as np
import pytest

from endo_nav.geometry.transforms import convert_rotvec_to_pose, make_similarity, transform_points
from endo_nav.geometry.voxel_grid import VoxelGrid
from endo_nav.registration.sdf_alignment import (
    PARAMETER_COUNT,
    MovingPoints,
    SdfGrid,
    compute_robust_cost,
    linearize_residuals,
)

DEPTH_MM = 10.0
PLANE_NORMAL = np.array([2.0, -1, 2]) / 3
S_CT_MAP = make_similarity(convert_rotvec_to_pose(np.array([1, 2, -1, 0.1, 0.2, 0.3])), DEPTH_MM)


@pytest.fixture(scope="module")
def plane_sdf():
    """A plane through the origin, which trilinear interpolation reproduces exactly."""
    points_mm = np.moveaxis(np.indices((41, 41, 41)), 0, -1) * 2.0 - 40
    values = (points_mm @ PLANE_NORMAL).astype(np.float32)
    return SdfGrid.from_voxel_grid(VoxelGrid(values, np.full(3, -40.0), 2.0))


@pytest.fixture(scope="module")
def moving():
    points = np.random.default_rng(0).uniform(-1, 1, (30, 3))
    normals = np.tile(PLANE_NORMAL @ S_CT_MAP[:3, :3] / DEPTH_MM, (30, 1))
    return MovingPoints(points, normals, points + 2 * normals, np.full(30, 0.01))


def test_jacobian_matches_finite_differences(plane_sdf, moving):
    def compute_residuals(step):
        S = S_CT_MAP.copy()
        S[:3, :3] = np.exp(step[6]) * convert_rotvec_to_pose(step[:6])[:3, :3] @ S[:3, :3]
        S[:3, 3] += DEPTH_MM * step[:3]
        distances_mm = transform_points(S, moving.points) @ PLANE_NORMAL
        return (distances_mm - 0.4 - DEPTH_MM * step[7]) / (DEPTH_MM * np.exp(step[6]))

    residuals, jacobian = linearize_residuals(plane_sdf, S_CT_MAP, 0.4, moving)
    steps = 1e-5 * np.eye(PARAMETER_COUNT)
    expected = [(compute_residuals(step) - compute_residuals(-step)) / 2e-5 for step in steps]
    assert residuals == pytest.approx(compute_residuals(np.zeros(PARAMETER_COUNT)), abs=1e-5)
    assert jacobian == pytest.approx(np.transpose(expected), abs=1e-4)


def test_robust_cost_matches_numpy(plane_sdf, moving):
    residuals = transform_points(S_CT_MAP, moving.points) @ PLANE_NORMAL / DEPTH_MM
    penetrations = np.maximum(-(residuals + 0.8), 0)  # at 60% of the ray
    squared_errors = residuals**2 + penetrations**2
    expected = np.mean(squared_errors / (0.3**2 + 0.01 + squared_errors))
    assert compute_robust_cost(plane_sdf, S_CT_MAP, 0.0, moving, 30, 0.3) == pytest.approx(expected)


def test_points_with_opposite_normals_have_the_maximum_cost(plane_sdf, moving):
    flipped = moving._replace(normals=-moving.normals)
    assert compute_robust_cost(plane_sdf, S_CT_MAP, 0.0, flipped, 30, 0.3) == 1
