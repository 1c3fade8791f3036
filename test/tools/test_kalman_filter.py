import numpy as np
import pytest

from endo_nav.geometry.transforms import convert_rotvec_to_pose
from endo_nav.tools.kalman_filter import KalmanState


def test_a_constant_velocity_is_estimated_from_poses():
    velocity = np.array([0.02, -0.01, 0.03, 0, 0, 0])
    state = KalmanState.create_at_rest(np.eye(4))
    for index in range(1, 20):
        prediction = state.predict_state(1 / 30, np.zeros(3), np.repeat([0.08, 0.7], 3))
        assert np.trace(prediction.covariance) > np.trace(state.covariance)
        pose = convert_rotvec_to_pose(velocity * index / 30)
        state = prediction.correct_state(pose, 1e9 * np.eye(6))
    assert state.velocity == pytest.approx(velocity, abs=1e-4)
