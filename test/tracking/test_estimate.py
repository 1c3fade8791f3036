import numpy as np

from endo_nav.tracking.estimate import Estimate, State


def test_released_and_standard_names_agree():
    estimate = Estimate(0, State.TRACKING, pose=np.eye(4), landmarks=30, reach=0.02)
    assert estimate.inlier_count == estimate.landmarks == 30
    assert estimate.median_depth == estimate.reach == 0.02
    assert estimate.look_at_point.tolist() == estimate.target.tolist() == [0, 0, 0.02]
    assert State.INITIALIZING is State.INITIALISING is State("initialising")


def test_estimate_without_a_pose_has_no_look_at_point():
    assert Estimate(0, State.LOST).look_at_point is None
