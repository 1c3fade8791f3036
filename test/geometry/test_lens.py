import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from endo_nav.geometry.camera import PinholeCamera
from endo_nav.geometry.lens import (
    LensPrior,
    compute_distortion_map,
    compute_lens_jacobian,
    correct_point,
    distort_camera_points,
    distort_point,
    fit_division_coefficient,
)

coordinates = st.floats(-0.8, 0.8)
errors = st.floats(-0.1, 0.1)
lenses = st.tuples(st.floats(0, 0.35), errors, errors, errors, errors).map(np.array)


@given(coordinates, coordinates, lenses)
def test_distortion_inverts_correction(x, y, lens):
    np.testing.assert_allclose(distort_point(*correct_point(x, y, lens), lens), (x, y), atol=1e-9)


@given(coordinates, coordinates, lenses)
def test_lens_jacobian_matches_finite_differences(x, y, lens):
    jacobian = np.empty((2, 4))
    compute_lens_jacobian(*correct_point(x, y, lens), lens, jacobian)
    columns = [
        np.subtract(correct_point(x, y, lens + step), correct_point(x, y, lens - step)) / 2e-6
        for step in 1e-6 * np.eye(5)[1:]
    ]
    np.testing.assert_allclose(jacobian, np.transpose(columns), atol=1e-6)


def test_focal_error_of_an_equidistant_lens_scales_the_angle():
    lens = np.array([fit_division_coefficient(0.9, np.arctan(0.9)), np.log(1.1), 0, 0, 0])
    for angle in (0.2, 0.5, 0.8):
        assert abs(np.arctan(correct_point(np.tan(angle), 0.0, lens)[0]) - angle / 1.1) < 2e-3


def test_prior_survives_serialization():
    values = np.arange(9.0, -1, -1)
    assert np.array_equal(LensPrior.from_array(values).to_array(), values)


def test_distortion_map_matches_the_point_model():
    camera = PinholeCamera(6.0, 3.2, 4.1, 8)
    lens = np.array([0.3, 0.05, 0.02, -0.03, -0.04])
    points = distort_camera_points(camera.make_ray_grid().reshape(-1, 3), lens)
    pixels = compute_distortion_map(camera.intrinsics, camera.size, lens)
    np.testing.assert_allclose(pixels.reshape(-1, 2), camera.project_points(points), atol=1e-5)
