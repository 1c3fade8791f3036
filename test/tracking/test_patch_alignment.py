import numpy as np
import pytest
from scipy import ndimage

from endo_nav.tracking.band_pass import INVALID_PIXEL
from endo_nav.tracking.patch_alignment import (
    OUT_OF_VIEW,
    align_patch,
    allocate_workspace,
    make_search_planes,
    warp_template,
)

CENTER_PX = 60.0
IDENTITY_WARP = (1.0, 0.0, 0.0, 1.0, 0.0, 0.0)
# The pixel offsets of a patch with its 1 px border.
OFFSETS_Y, OFFSETS_X = np.mgrid[-8.5:9, -8.5:9]


def quantize_image(image):
    return np.rint(image).astype(np.int8)


def run_alignment(host_image, image):
    """Return the correlation, the aligned pixel and its covariance."""
    workspace = allocate_workspace.py_func()
    result = np.zeros(5)
    warp_template(host_image, CENTER_PX, CENTER_PX, IDENTITY_WARP, workspace)
    correlation = align_patch(make_search_planes(image), CENTER_PX, CENTER_PX, workspace, result)
    return correlation, result[:2], result[2:][[[0, 1], [1, 2]]]


def sample_patch(image, u, v, warp=IDENTITY_WARP):
    denominator = 1 - warp[4] * OFFSETS_X - warp[5] * OFFSETS_Y
    x = u + (warp[0] * OFFSETS_X + warp[1] * OFFSETS_Y) / denominator
    y = v + (warp[2] * OFFSETS_X + warp[3] * OFFSETS_Y) / denominator
    return ndimage.map_coordinates(image.astype(float), [y, x], order=1)


def test_template_matches_bilinear_resampling(texture):
    image = quantize_image(texture)
    warp = (0.9, -0.4, 0.3, 1.2, 0.01, -0.02)
    workspace = allocate_workspace.py_func()
    warp_template(image, 50.3, 61.8, warp, workspace)
    template = workspace[0][: OFFSETS_X.size].reshape(OFFSETS_X.shape)
    np.testing.assert_allclose(template, sample_patch(image, 50.3, 61.8, warp), atol=1e-3)


@pytest.mark.parametrize("shift_px", [(0.3, -0.4), (-1.7, 1.2), (2.4, 0.0)])
@pytest.mark.parametrize("gain", [0.6, 1.0])
def test_subpixel_shift_is_recovered_under_gain_and_linear_bias(texture, shift_px, gain):
    bias = 10 + 0.3 * (np.arange(len(texture)) - CENTER_PX)
    image = gain * ndimage.shift(texture, shift_px[::-1]) + bias
    correlation, pixel, _ = run_alignment(quantize_image(texture), quantize_image(image))
    np.testing.assert_allclose(pixel - CENTER_PX, shift_px, atol=0.05)
    assert correlation > 0.99


def test_solution_correlation_and_covariance_match_weighted_least_squares(texture):
    noise = np.random.default_rng(1).normal(0, 5, texture.shape)
    host_image = quantize_image(texture)
    image = quantize_image(0.8 * ndimage.shift(texture, (0.2, -0.3)) + noise)
    correlation, pixel, covariance = run_alignment(host_image, image)

    template = sample_patch(host_image, CENTER_PX, CENTER_PX)
    gradient_y, gradient_x = np.gradient(template)
    window = np.exp(-(OFFSETS_X**2 + OFFSETS_Y**2) / (4 * 6.0**2))
    columns = [1, OFFSETS_X, OFFSETS_Y, template, gradient_x, gradient_y]
    columns.append(sample_patch(image, *pixel))
    weighted = np.stack([(window * column)[1:-1, 1:-1].ravel() for column in columns], axis=1)
    basis = weighted[:, :6]
    values = weighted[:, 6]
    coefficients = np.linalg.lstsq(basis, values)[0]
    gain = coefficients[3]
    bias_residual = np.linalg.lstsq(basis[:, :3], values)[1][0]
    template_residual = np.linalg.lstsq(basis[:, :4], values)[1][0]
    noise_variance = template_residual / np.sum(window[1:-1, 1:-1] ** 2)
    expected_covariance = noise_variance / gain**2 * np.linalg.inv(basis.T @ basis)[4:, 4:]

    assert np.abs(coefficients[4:] / gain).max() < 0.02
    assert correlation == pytest.approx(np.sqrt(1 - template_residual / bias_residual), abs=0.005)
    np.testing.assert_allclose(
        covariance, expected_covariance, atol=0.15 * expected_covariance.max()
    )


def test_invalid_pixels_are_ignored_until_too_few_remain(texture):
    host_image = quantize_image(texture)
    image = host_image.copy()
    image[58:62, 58:62] = INVALID_PIXEL
    correlation, pixel, _ = run_alignment(host_image, image)
    np.testing.assert_allclose(pixel, CENTER_PX, atol=0.1)
    assert correlation > 0.95
    image[:, :62] = INVALID_PIXEL
    assert run_alignment(host_image, image)[0] == OUT_OF_VIEW


def test_unrelated_and_textureless_images_do_not_match(texture):
    host_image = quantize_image(texture)
    assert run_alignment(host_image, np.roll(host_image, 40, axis=0))[0] < 0.7
    assert run_alignment(host_image, np.zeros_like(host_image))[0] == 0
