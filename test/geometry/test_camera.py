import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from endo_nav.geometry.camera import CameraCalibration, PinholeCamera
from endo_nav.runtime.errors import InputError

CAMERA = PinholeCamera(200.0, 180.2, 199.0, 384)
K = np.array([[400, 0, 322.0], [0, 410, 236], [0, 0, 1]])
normalized_points = arrays(float, 2, elements=st.floats(-1, 1))


@given(st.integers(16, 2000), normalized_points)
def test_resizing_preserves_relative_image_coordinates(size, normalized_point):
    point = np.r_[normalized_point, 1]
    expected = (CAMERA.project_points(point) + 0.5) / CAMERA.size
    assert np.allclose((CAMERA.resize_to(size).project_points(point) + 0.5) / size, expected)


@given(normalized_points, st.floats(0.001, 100))
def test_normalization_inverts_projection(normalized_point, depth):
    pixel = CAMERA.project_points(depth * np.r_[normalized_point, 1])
    assert np.allclose(CAMERA.normalize_pixels(pixel), normalized_point)
    assert np.allclose(CAMERA.denormalize_points(normalized_point), pixel)


@pytest.mark.parametrize(
    ("model", "coefficient_count"),
    [("plumb_bob", 5), ("rational_polynomial", 8), ("equidistant", 4)],
)
@given(k1=st.floats(-0.2, 0.2), scale=st.sampled_from([0.5, 1, 3]))
def test_rectification_matches_projection_at_any_resolution(model, coefficient_count, k1, scale):
    calibration = CameraCalibration(640, 480, K, model, np.r_[k1, np.zeros(coefficient_count - 1)])
    pinhole = PinholeCamera(12.0, 7.5, 7.5, 16)
    pixels = calibration.project_normalized_points(pinhole.make_ray_grid()[..., :2].reshape(-1, 2))
    resized = calibration.resize_to(int(640 * scale), int(480 * scale))
    rectification_map = resized.compute_rectification_map(pinhole)
    assert np.allclose(rectification_map.reshape(-1, 2), (pixels + 0.5) * scale - 0.5, atol=0.01)


@pytest.mark.parametrize(
    ("index", "value", "message"),
    [
        ((0, 0), 0, "fx=0 and fy=410"),
        ((0, 2), 700, r"\(700, 236\) lies outside .* 640x480"),
        ((2, 0), 5, "not 400 0 322, 0 410 236, 5 0 1"),
        ((1, 1), np.nan, "not a finite number"),
    ],
)
def test_invalid_camera_matrix_is_rejected_with_its_values(index, value, message):
    invalid_K = K.copy()
    invalid_K[index] = value
    with pytest.raises(InputError, match=message):
        CameraCalibration(640, 480, invalid_K, "plumb_bob", np.zeros(5))


def test_resizing_scales_only_the_sigmas_in_pixels():
    calibration = CameraCalibration(640, 480, K, "plumb_bob", np.zeros(5), np.ones(9))
    assert calibration.resize_to(320, 240).sigmas.tolist() == [0.5] * 4 + [1] * 5
