import numpy as np
import pytest
from scipy import ndimage

from endo_nav.tracking.optical_flow import track_pixels

PIXELS = np.random.default_rng(0).uniform(30, 98, (20, 2))


def convert_to_bytes(texture):
    return np.rint(texture + 128).astype(np.uint8)


@pytest.mark.parametrize("shift_px", [(0.3, -0.4), (-6.5, 5.2)])
def test_shift_is_recovered_from_beyond_the_range_of_patch_alignment(texture, shift_px):
    shifted = convert_to_bytes(ndimage.shift(texture, shift_px[::-1]))
    pixels, tracked_mask = track_pixels(convert_to_bytes(texture), shifted, PIXELS, PIXELS)
    assert tracked_mask.all()
    assert np.median(np.linalg.norm(pixels - PIXELS - shift_px, axis=1)) < 0.1


def test_pixels_outside_the_image_or_without_texture_are_not_tracked(texture):
    image = convert_to_bytes(texture)
    outside = np.array([[-40.0, 5], [5, 1e9], [np.nan, 5]])
    assert not track_pixels(image, image, outside, PIXELS[:3])[1].any()
    assert not track_pixels(image, image, PIXELS[:3], outside)[1].any()
    assert not track_pixels(np.full_like(image, 128), image, PIXELS, PIXELS)[1].any()
