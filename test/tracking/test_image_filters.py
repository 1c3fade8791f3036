"""The kernels against OpenCV, at a size that is no multiple of the SIMD width."""

import cv2
import numpy as np
import pytest

from endo_nav.tracking import image_filters

IMAGE = np.random.default_rng(0).integers(0, 256, (100, 100, 3), np.uint8)
PLANE = IMAGE[..., 0].astype(np.float32)


@pytest.mark.parametrize("size", [75, 100])
def test_resized_channels_and_mask_match_opencv(size):
    planes, mask = image_filters.resize_channels(IMAGE, PLANE > 99, size)
    expected = cv2.resize(IMAGE.astype(np.float32), (size, size))
    np.testing.assert_allclose(np.moveaxis(planes, 0, 2), expected, atol=2.6)
    assert abs(planes.mean() - expected.mean()) < 0.1
    indices = ((np.arange(size) + 0.5) * (100 / size)).astype(int)
    assert np.array_equal(mask, PLANE[np.ix_(indices, indices)] > 99)


def test_gaussian_blur_matches_opencv():
    blurred = image_filters.convolve_separable(PLANE, image_filters.make_gaussian_taps(25, 3.0))
    np.testing.assert_allclose(blurred, cv2.GaussianBlur(PLANE, (25, 25), 3.0), atol=1e-3)


def test_box_sums_match_opencv():
    sums = image_filters.sum_boxes(PLANE > 99, 2)
    expected = cv2.boxFilter(np.float32(PLANE > 99), -1, (5, 5), normalize=False)
    assert np.array_equal(sums, expected)


def test_halving_and_doubling_match_opencv():
    half = image_filters.downscale_by_two(PLANE)
    np.testing.assert_allclose(half, cv2.resize(PLANE, (50, 50), interpolation=cv2.INTER_AREA))
    np.testing.assert_allclose(
        image_filters.upscale_by_two(half, 100), cv2.resize(half, (100, 100)), atol=1e-3
    )
