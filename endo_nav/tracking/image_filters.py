"""The filters of the band-pass, for small square images, on which OpenCV's are slower.

Their results equal OpenCV's to rounding, with its default border, which mirrors the image. An
image must be C-contiguous, at least LANE_COUNT pixels wide, and wider than the filter's radius.
"""

import cv2
import numpy as np

from endo_nav.runtime.arrays import Array
from endo_nav.runtime.jit import jit_inline, jit_nogil
from endo_nav.runtime.simd import LANE_COUNT, load_vector, store_vector

# An odd number of symmetric weights. Loops over a tuple unroll, which pays for a short filter.
type Taps = Array | tuple[np.float32, ...]

# Resizing packs three fixed-point channels into an int64, which one multiplication then weights.
_VERTICAL_STEPS = 64
_HORIZONTAL_STEPS = 128
_FRACTION_BITS = 13
_CHANNEL_BITS = 8 + _FRACTION_BITS


def make_gaussian_taps(tap_count: int, sigma_px: float) -> Array:
    return np.ravel(cv2.getGaussianKernel(tap_count, sigma_px, cv2.CV_32F))


@jit_inline
def _mirror_index(index: int, size: int) -> int:
    return size - 1 - abs(size - 1 - abs(index))


@jit_inline
def _mirror_borders(row: Array, radius: int) -> None:
    """Fill the first and last radius elements of row."""
    for k in range(1, radius + 1):
        row[radius - k] = row[radius + k]
        row[len(row) - 1 - radius + k] = row[len(row) - 1 - radius - k]


@jit_nogil
def resize_channels(image: Array, mask: Array, size: int) -> tuple[Array, Array]:
    """Resize a uint8 RGB image bilinearly to (3, size, size), and its mask by nearest neighbor."""
    source_size = len(image)
    centers = (np.arange(size) + 0.5) * (source_size / size)
    nearest_indices = centers.astype(np.uint32)
    coordinates = np.clip(centers - 0.5, 0, source_size - 1.000001)
    indices = coordinates.astype(np.uint32)
    fractions = coordinates - indices
    horizontal_weights = np.rint(fractions * _HORIZONTAL_STEPS).astype(np.int64)
    source_rows = image.reshape(source_size, -1)
    planes = np.empty((3, size, size), np.uint8)
    resized_mask = np.empty((size, size), np.bool_)
    row = np.empty(3 * source_size, np.uint16)
    packed_row = np.empty(source_size, np.int64)
    resized_row = np.empty(size, np.int64)
    for v in range(size):
        top = np.int64(indices[v])
        weight = np.uint16(np.rint(fractions[v] * _VERTICAL_STEPS))
        for n in range(len(row)):
            row[n] = (_VERTICAL_STEPS - weight) * source_rows[top, n] + weight * source_rows[
                top + 1, n
            ]
        for u in range(source_size):
            packed_row[u] = (
                np.int64(row[3 * u])
                | np.int64(row[3 * u + 1]) << _CHANNEL_BITS
                | np.int64(row[3 * u + 2]) << 2 * _CHANNEL_BITS
            )
        mask_row = nearest_indices[v]
        for u in range(size):
            left = packed_row[indices[u]]
            right = packed_row[np.int64(indices[u]) + 1]
            resized_row[u] = _HORIZONTAL_STEPS * left + horizontal_weights[u] * (right - left)
            resized_mask[v, u] = mask[mask_row, nearest_indices[u]]
        for channel in range(3):
            shift = channel * _CHANNEL_BITS + _FRACTION_BITS - 1
            for u in range(size):
                planes[channel, v, u] = ((resized_row[u] >> shift & 511) + 1) >> 1
    return planes, resized_mask


@jit_nogil
def look_up_pixels(image: Array, table: Array) -> Array:
    """Return table[image] for a uint8 image."""
    result = np.empty(image.shape, table.dtype)
    for v in range(len(image)):
        for u in range(len(image)):
            result[v, u] = table[image[v, u]]
    return result


@jit_nogil
def convolve_separable(image: Array, taps: Taps) -> Array:
    """Return the float32 convolution of image with taps along both axes."""
    size = len(image)
    radius = len(taps) // 2
    result = np.empty((size, size), np.float32)
    row = np.empty(size + 2 * radius, np.float32)
    row_starts = np.array([size * _mirror_index(v, size) for v in range(-radius, size + radius)])
    for v in range(size):
        for start in range(0, size, LANE_COUNT):
            u = min(start, size - LANE_COUNT)
            total = taps[radius] * load_vector(image, v * size + u)
            for k in range(radius):
                total += taps[k] * (
                    load_vector(image, row_starts[v + k] + u)
                    + load_vector(image, row_starts[np.uint64(v + 2 * radius - k)] + u)
                )
            store_vector(row, radius + u, total)
        _mirror_borders(row, radius)
        for start in range(0, size, LANE_COUNT):
            u = min(start, size - LANE_COUNT)
            total = taps[radius] * load_vector(row, radius + u)
            for k in range(radius):
                total += taps[k] * (load_vector(row, u + k) + load_vector(row, u + 2 * radius - k))
            store_vector(result, v * size + u, total)
    return result


@jit_inline
def sum_boxes(image: Array, radius: int) -> Array:
    """Return the int32 sum of a uint8 or bool image over each square of 2 * radius + 1 pixels.

    radius must be a constant, so that the loop along a row unrolls and vectorizes.
    """
    size = len(image)
    result = np.empty((size, size), np.int32)
    column_sums = np.zeros(size + 2 * radius, np.uint16)
    interior = column_sums[radius:]
    for v in range(-radius - 1, radius):
        for u in range(size):
            interior[u] += image[_mirror_index(v, size), u]
    for v in range(size):
        added_row = _mirror_index(v + radius, size)
        removed_row = _mirror_index(v - radius - 1, size)
        for u in range(size):
            interior[u] += np.uint16(image[added_row, u]) - np.uint16(image[removed_row, u])
        _mirror_borders(column_sums, radius)
        for u in range(size):
            total = np.int32(0)
            for k in range(2 * radius + 1):
                total = np.int32(total + np.int32(column_sums[u + k]))
            result[v, u] = total
    return result


@jit_nogil
def downscale_by_two(image: Array) -> Array:
    """Return the float32 mean of each 2x2 block."""
    size = len(image) // 2
    result = np.empty((size, size), np.float32)
    for v in range(size):
        for u in range(size):
            result[v, u] = np.float32(0.25) * (
                np.float32(image[2 * v, 2 * u] + image[2 * v + 1, 2 * u])
                + np.float32(image[2 * v, 2 * u + 1] + image[2 * v + 1, 2 * u + 1])
            )
    return result


@jit_nogil
def upscale_by_two(image: Array, size: int) -> Array:
    """Interpolate a float32 image bilinearly; size is twice its side, or one more."""
    last = len(image) - 1
    result = np.empty((size, size), np.float32)
    row = np.empty(len(image), np.float32)
    quarter = np.float32(0.25)
    for v in range(size):
        near = min(v // 2, last)
        far = min(max(v // 2 + 2 * (v % 2) - 1, 0), last)
        for u in range(len(row)):
            row[u] = image[near, u] + quarter * (image[far, u] - image[near, u])
        result[v, 0] = row[0]
        result[v, -2:] = row[last]
        for u in range(last):
            step = quarter * (row[u + 1] - row[u])
            result[v, 2 * u + 1] = row[u] + step
            result[v, 2 * u + 2] = row[u + 1] - step
    return result
