import numpy as np
import pytest

from endo_nav.config.options.integrity import IntegrityOptions
from endo_nav.guidance.replay import CtTrajectory, replay_state


@pytest.fixture
def replay_frame(monitor):
    """The final trajectory has a good pose at 1 s and a pose over the alert limit at 2 s."""
    trajectory = CtTrajectory(
        np.array([1.0, 2]), np.tile(np.eye(4), (2, 1, 1)), np.array([0.7, 1.8])
    )
    return lambda time_s, live_state: replay_state(
        time_s, live_state, trajectory, monitor.proximity_monitor, IntegrityOptions()
    )


def test_live_state_with_a_ct_pose_is_kept(replay_frame, update_instruments):
    live_state = update_instruments(1.0, 30.0)
    assert replay_frame(1.0, live_state)[0] is live_state


def test_final_pose_is_labeled_and_quotes_the_live_status(replay_frame, update_instruments):
    state, caption = replay_frame(1.0, update_instruments(1.0, None, scope_x_mm=None))
    assert state.scope.predicted_tre_mm == 0.7
    assert "final registration" in caption
    assert "NO POSE" in caption


@pytest.mark.parametrize("time_s", [0.0, 1.03, 2.0, 3.0])
def test_frame_without_a_usable_final_pose_gets_none(replay_frame, time_s):
    assert replay_frame(time_s, None)[0].T_ct_camera is None
