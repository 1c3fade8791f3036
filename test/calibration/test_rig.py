import numpy as np
import pytest

from endo_nav.calibration.rig import solve_hand_eye, solve_pivot_calibration
from endo_nav.geometry.transforms import convert_rotvec_to_pose, invert_transform, make_transform
from endo_nav.runtime.errors import NoResultError


def test_pivot_calibration_recovers_the_tip_and_requires_rotation():
    rng = np.random.default_rng(0)
    tip = np.array([0.001, -0.002, 0.004])
    motions = rng.normal(0, np.repeat([1e-4, 0.3], 3), (80, 6)) + np.eye(6)[0]
    poses = convert_rotvec_to_pose(motions) @ make_transform(np.eye(3), -tip)
    assert np.allclose(solve_pivot_calibration(poses, is_axisymmetric=False)[0], tip, atol=1e-4)
    with pytest.raises(NoResultError, match="pivots"):
        solve_pivot_calibration(poses[np.zeros(20, int)], is_axisymmetric=False)


def test_hand_eye_calibration_recovers_the_optical_frame():
    T_body_optical = convert_rotvec_to_pose(np.array([0, 0.001, -0.002, 0.5, 0.1, 2.5]))
    motions = np.random.default_rng(0).normal(0, np.repeat([0.015, 0.3], 3), (12, 6))
    T_camera_board = convert_rotvec_to_pose(motions + np.eye(6)[2] * 0.04)
    T_rig_board = convert_rotvec_to_pose(np.arange(6) / 10)
    T_rig_body = T_rig_board @ invert_transform(T_body_optical @ T_camera_board)
    assert np.allclose(solve_hand_eye(T_rig_body, T_camera_board)[0], T_body_optical, atol=1e-5)
