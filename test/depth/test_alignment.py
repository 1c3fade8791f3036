import numpy as np

from endo_nav.depth.alignment import DepthAlignment, sample_log_depth
from endo_nav.geometry.camera import PinholeCamera
from endo_nav.geometry.frames import DepthMap, make_sensor_depth_map

CAMERA = PinholeCamera(40.0, 31.5, 31.5, 64)
RAYS = CAMERA.make_ray_grid()
PREDICTED_DEPTH = np.exp(0.3 * RAYS[..., 1]).astype(np.float32)
PREDICTION = DepthMap(PREDICTED_DEPTH, 0.1 * PREDICTED_DEPTH, CAMERA)
TRUE_DEPTH = 2 * PREDICTED_DEPTH * np.exp(0.15 * np.sin(3 * RAYS[..., 0]))
POINTS = (RAYS * TRUE_DEPTH[..., None])[2::5, 2::5].reshape(-1, 3)
VARIANCES = np.full(len(POINTS), 0.005**2)


def compute_log_errors(points):
    depth_map = DepthAlignment(PREDICTION, points, VARIANCES, np.log(2)).compute_depth_map()
    return np.abs(np.log(depth_map.depth / TRUE_DEPTH))


def test_smooth_prediction_error_is_removed():
    assert compute_log_errors(POINTS).mean() < 0.005


def test_outlier_point_is_downweighted():
    points = POINTS.copy()
    points[84] *= 1.5
    assert compute_log_errors(points)[3:-3, 3:-3].max() < 0.03


def test_prediction_is_only_scaled_without_points():
    alignment = DepthAlignment(PREDICTION, np.zeros((0, 3)), np.zeros(0), np.log(2))
    assert np.allclose(alignment.compute_depth_map().depth, 2 * PREDICTED_DEPTH)


def test_sensor_depth_is_unchanged():
    alignment = DepthAlignment(make_sensor_depth_map(PREDICTED_DEPTH, CAMERA), POINTS, VARIANCES, 0)
    assert np.allclose(alignment.compute_depth_map().depth, PREDICTED_DEPTH)


def test_samples_next_to_an_invalid_pixel_are_nan():
    depth = PREDICTED_DEPTH.copy()
    depth[10, 10] = 0
    points = CAMERA.normalize_pixels(np.array([[10.5, 10], [12.0, 10]]))
    log_depths, _ = sample_log_depth(DepthMap(depth, 0.1 * depth, CAMERA), points)
    assert np.isnan(log_depths[0])
    assert np.isclose(log_depths[1], np.log(depth[10, 12]))
