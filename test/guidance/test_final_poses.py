import numpy as np
import pytest

from endo_nav.config.options.integrity import IntegrityOptions
from endo_nav.geometry.voxel_grid import VoxelGrid
from endo_nav.guidance.final_poses import compute_ct_trajectory
from endo_nav.registration.deformation import Deformation
from endo_nav.registration.result import Registration, RegistrationState
from endo_nav.tracking.trajectory_store import Trajectory


@pytest.mark.parametrize(("wall_depth_mm", "expected_count"), [(20, 1), (51, 0)])
def test_a_far_view_with_an_uncertain_registration_is_withheld(wall_depth_mm, expected_count):
    """The sigmas are those of a simulated run whose targets at 45 mm were 2.7 mm wrong."""
    covariance = np.diag(np.square([0, 0, 0, 0.012, 0.012, 0.012, 0]))
    deformation = Deformation(
        np.zeros((1, 3)), np.zeros((1, 7)), covariance[None], np.array([0.39])
    )
    registration = Registration(
        RegistrationState.REGISTERED, similarity=np.eye(4), deformation=deformation
    )
    trajectory = Trajectory(
        np.array([0]), np.eye(4)[None], np.array([0.0025]), np.zeros(1), 0.014, 0.006
    )
    sdf_mm = np.tile(wall_depth_mm - np.arange(90, dtype=np.float32), (20, 20, 1))
    grid = VoxelGrid(sdf_mm, np.array([-10.0, -10, 0]), 1.0)
    ct_trajectory = compute_ct_trajectory(trajectory, registration, grid, IntegrityOptions())
    assert len(ct_trajectory.poses) == expected_count
