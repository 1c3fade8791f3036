"""Band-pass filtering of the log image, which removes the shading of the moving light source."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import cv2
import numpy as np

from endo_nav.config.options.tracking import TrackingOptions
from endo_nav.geometry.camera import PinholeCamera
from endo_nav.geometry.frames import Frame
from endo_nav.runtime.arrays import Array
from endo_nav.runtime.jit import jit_nogil
from endo_nav.tracking.image_filters import (
    Taps,
    convolve_separable,
    downscale_by_two,
    look_up_pixels,
    make_gaussian_taps,
    resize_channels,
    sum_boxes,
    upscale_by_two,
)

# Returns a (size, size) float32 image of zero local mean, in log intensity units.
type Augmenter = Callable[[Frame], Array]

INVALID_PIXEL = -128

# Saved maps hold filtered images, which new frames must match: these are part of the map format.
_LOG_TABLE = np.log(np.arange(256, dtype=np.float32) + 12)
_FINE_TAPS = tuple(make_gaussian_taps(7, 1.2))
_COARSE_TAPS = make_gaussian_taps(25, 3.0)  # At half resolution.
_CLIP_CONTRAST = 0.06  # In log intensity.

_MIN_TRACKING_SIZE_PX = 288
_FLOW_TAPS = make_gaussian_taps(17, 2.0)  # At quarter resolution.
_SPECULAR_MEAN_RADIUS_PX = 10
_MASK_RADIUS_PX = 2  # Of a highlight's margin, and of the mean brightness.
_LOG_TABLE_UINT8 = np.rint(81.7 * (_LOG_TABLE - _LOG_TABLE[0])).astype(np.uint8)
_MIN_SPECULAR_CONTRAST = 24  # In steps of _LOG_TABLE_UINT8: a third brighter than the local mean.


@dataclass(frozen=True)
class BandPassImage:
    """A frame's texture, as tracking uses it."""

    # (size, size) int8; INVALID_PIXEL outside the mask and at specular, saturated or dark pixels.
    full_resolution: Array
    half_resolution: Array  # (size / 2, size / 2) uint8 with a lower band, for optical flow.
    camera: PinholeCamera  # Of full_resolution.
    valid_pixel_ratio: float


@jit_nogil
def _quantize_contrast(
    values: Array, local_mean: Array, valid_mask: Array, clip_contrast: float, invalid_value: int
) -> Array:
    """Map values - local_mean to int8 with soft clipping at clip_contrast; all are (size, size).

    The clipping keeps an occluding edge from dominating the faint texture beside it.
    """
    image = np.empty(values.shape, np.int8)
    squared_clip = np.float32(clip_contrast**2)
    for v in range(len(values)):
        for u in range(len(values)):
            contrast = values[v, u] - local_mean[v, u]
            level = np.rint(
                np.float32(127) * contrast / np.sqrt(contrast * contrast + squared_clip)
            )
            image[v, u] = np.int32(level if valid_mask[v, u] else np.float32(invalid_value))
    return image


@jit_nogil
def _compute_local_mean(weighted_values: Array, weights: Array, taps: Taps, size: int) -> Array:
    """Apply a normalized convolution at half of size, and upscale the result to size."""
    weight_sums = convolve_separable(weights, taps)
    mean = convolve_separable(weighted_values, taps) / (weight_sums + np.float32(1e-6))
    return upscale_by_two(mean, size)


@jit_nogil
def _find_specular_pixels(blue: Array, min_intensity: int) -> Array:
    """Mucosa is red and highlights are white, so the blue channel separates them best."""
    log_blue = look_up_pixels(blue, _LOG_TABLE_UINT8)
    sums = sum_boxes(log_blue, _SPECULAR_MEAN_RADIUS_PX)
    area = (2 * _SPECULAR_MEAN_RADIUS_PX + 1) ** 2
    specular_mask = np.empty(blue.shape, np.bool_)
    for v in range(len(blue)):
        for u in range(len(blue)):
            max_sum = np.int32((log_blue[v, u] - _MIN_SPECULAR_CONTRAST) * area - area // 2)
            specular_mask[v, u] = (sums[v, u] < max_sum) & (blue[v, u] > np.uint8(min_intensity))
    return specular_mask


@jit_nogil
def _remove_invalid_pixels(
    mask: Array, planes: Array, intensity_limits: tuple[int, int, int]
) -> None:
    """Clear the dark, specular and saturated pixels of mask. The limits are in that order."""
    dark_intensity, specular_intensity, saturated_intensity = intensity_limits
    size = len(mask)
    glare_mask = _find_specular_pixels(planes[2], specular_intensity)
    brightness = np.empty((size, size), np.uint8)
    for v in range(size):
        for u in range(size):
            glare_mask[v, u] |= planes[1, v, u] > np.uint8(saturated_intensity)
            brightness[v, u] = max(planes[0, v, u], planes[1, v, u])
    glare_counts = sum_boxes(glare_mask, _MASK_RADIUS_PX)
    brightness_sums = sum_boxes(brightness, _MASK_RADIUS_PX)
    max_dark_sum = np.int32((dark_intensity + 0.5) * (2 * _MASK_RADIUS_PX + 1) ** 2)
    for v in range(size):
        for u in range(size):
            mask[v, u] &= (glare_counts[v, u] == 0) & (brightness_sums[v, u] > max_dark_sum)


@jit_nogil
def _filter_log_image(green: Array, valid_mask: Array) -> tuple[Array, Array]:
    """Return the int8 band-pass images at full and at half resolution."""
    log_image = look_up_pixels(green, _LOG_TABLE)
    smoothed = convolve_separable(log_image, _FINE_TAPS)
    for v in range(len(green)):
        for u in range(len(green)):
            log_image[v, u] *= np.float32(valid_mask[v, u])
    half_image = downscale_by_two(log_image)
    half_weights = downscale_by_two(valid_mask.view(np.uint8))
    mean = _compute_local_mean(half_image, half_weights, _COARSE_TAPS, len(green))
    half_mean = _compute_local_mean(
        downscale_by_two(half_image), downscale_by_two(half_weights), _FLOW_TAPS, len(half_image)
    )
    return (
        _quantize_contrast(smoothed, mean, valid_mask, _CLIP_CONTRAST, INVALID_PIXEL),
        _quantize_contrast(half_image, half_mean, half_weights > 0.99, 1.5 * _CLIP_CONTRAST, 0),
    )


def select_tracking_size(image_size: int) -> int:
    """Return the side of a new map's band-pass images, for frames of image_size pixels.

    Video compression destroys the finest texture. Tracking at full size would then rest on
    occluding contours, which slide over the tissue and shrink the map.
    """
    return max(image_size * 3 // 4, min(image_size, _MIN_TRACKING_SIZE_PX))


def compute_band_pass(
    frame: Frame, augment_features: Augmenter | None, options: TrackingOptions, size: int
) -> BandPassImage:
    """Filter the log of the green channel at size pixels, which is the map's image_size.

    augment_features replaces it at full resolution.
    """
    camera = frame.camera.resize_to(size)
    planes, valid_mask = resize_channels(*frame.get_kernel_arrays(), size)
    # The texture of an RGB-D scene is not red, so white is no highlight there.
    specular_intensity = options.specular_intensity if frame.sensor_depth is None else 255
    _remove_invalid_pixels(
        valid_mask,
        planes,
        (options.dark_intensity, specular_intensity, options.saturated_intensity),
    )
    full_resolution, half_resolution = _filter_log_image(planes[1], valid_mask)
    if augment_features is not None:
        image, mask = frame.resize_frame(size, cv2.INTER_LINEAR)
        features = augment_features(replace(frame, image=image, mask=mask, camera=camera))
        smoothed = convolve_separable(np.ascontiguousarray(features), _FINE_TAPS)
        full_resolution = _quantize_contrast(
            smoothed, np.zeros_like(smoothed), valid_mask, _CLIP_CONTRAST, INVALID_PIXEL
        )
    valid_ratio = np.count_nonzero(valid_mask) / valid_mask.size
    return BandPassImage(full_resolution, half_resolution.view(np.uint8) ^ 128, camera, valid_ratio)
