import numpy as np
import pytest

from endo_nav.calibration.boards import Board, BoardDetection
from endo_nav.calibration.intrinsics import calibrate_intrinsics, project_board_points
from endo_nav.geometry.camera import CameraCalibration
from endo_nav.geometry.transforms import convert_rotvec_to_pose, make_transform
from endo_nav.runtime.errors import NoResultError

K = np.array([[330, 0, 324.0], [0, 330, 236], [0, 0, 1]])
FISHEYE = CameraCalibration(640, 480, K, "equidistant", np.array([0.05, -0.01, 0, 0]))
POINTS = np.array(
    Board.parse_specification("charuco:7x5", 20).make_charuco_board().getChessboardCorners()
)


def test_views_without_tilt_are_rejected():
    poses = [
        make_transform(np.eye(3), np.array([x, y, 0.2]))
        for x in (-0.1, -0.07, -0.03)
        for y in (-0.08, -0.02)
    ]
    detections = [
        BoardDetection(0, POINTS, project_board_points(FISHEYE, pose, POINTS).astype(np.float32))
        for pose in poses
    ]
    with pytest.raises(NoResultError):
        calibrate_intrinsics(detections, (640, 480))


def simulate_detections(rng, distance_m, tilt_sigma_rad, noise_px):
    sigmas = (0.01, 0.01, 0.005, tilt_sigma_rad, tilt_sigma_rad, 0.3)
    poses = convert_rotvec_to_pose(rng.normal(0, sigmas, (6, 6)) + np.eye(6)[2] * distance_m)
    poses = poses @ make_transform(np.eye(3), -POINTS.mean(0))
    pixels = np.array([project_board_points(FISHEYE, pose, POINTS) for pose in poses])
    pixels += rng.normal(0, noise_px, pixels.shape)
    return [BoardDetection(0, POINTS, view.astype(np.float32)) for view in pixels]


def test_the_standard_deviations_cover_the_true_errors():
    detections = simulate_detections(np.random.default_rng(0), 0.1, 0.35, 0.2)
    result = calibrate_intrinsics(detections, (640, 480))
    errors = (result.calibration.K - K)[[0, 1, 0, 1], [0, 1, 2, 2]]
    assert (np.abs(errors) < 3 * result.standard_deviations[:4]).all()
    assert (result.standard_deviations[:4] < 3).all()


def test_tilted_views_of_a_small_board_are_rejected():
    detections = simulate_detections(np.random.default_rng(0), 0.45, 0.15, 0.3)
    with pytest.raises(NoResultError, match="focal length: its standard deviation"):
        calibrate_intrinsics(detections, (640, 480))
