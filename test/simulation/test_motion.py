import numpy as np
import pytest

from endo_nav.simulation.motion import FPS, generate_scope_trajectory, make_insertion_waypoints


@pytest.mark.parametrize("viewing_angle", [0, 70])
def test_trajectory_is_continuous_and_stays_in_the_air(anatomy, viewing_angle):
    waypoints_mm = make_insertion_waypoints(12, anatomy.routes["left"])
    rng = np.random.default_rng(0)
    poses = generate_scope_trajectory(rng, anatomy, "left", waypoints_mm, 12, viewing_angle)
    positions_mm = 1000 * poses[:, :3, 3]
    assert waypoints_mm == [4, 68, 48]
    assert len(poses) == 12 * FPS
    assert anatomy.interpolate_sdf_mm(positions_mm).min() > 0.5
    assert np.linalg.norm(np.diff(positions_mm, axis=0), axis=1).max() < 1
