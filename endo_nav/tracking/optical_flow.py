"""Sparse pyramidal Lucas-Kanade flow between band-pass images.

cv2.calcOpticalFlowPyrLK differentiates every pixel of every level, and takes several times as long.
"""

import cv2
import numpy as np

from endo_nav.runtime.arrays import Array
from endo_nav.runtime.jit import jit_inline, jit_nogil
from endo_nav.runtime.simd import (
    LANE_COUNT,
    Vector,
    broadcast_scalar,
    load_vector,
    store_vector,
    sum_lanes,
)

_LEVEL_COUNT = 3
_WINDOW_SIZE_PX = LANE_COUNT  # A row is one vector.
_HALF_WINDOW_PX = (_WINDOW_SIZE_PX - 1) / 2
_BORDER_PX = _WINDOW_SIZE_PX // 2 + 2
_ZERO_CONTRAST = 128
_MAX_ITERATIONS = 10
_CONVERGED_STEP_PX = 0.05
_MIN_DETERMINANT = 1e3  # Of the window's structure tensor, in squared gray levels.


def _build_pyramid(image: Array) -> tuple[Array, ...]:
    """Return the levels of a uint8 image, the finest first, each with a border of zero contrast."""
    levels = [image]
    while len(levels) < _LEVEL_COUNT:
        levels.append(cv2.pyrDown(levels[-1]))
    borders = (_BORDER_PX,) * 4
    return tuple(
        cv2.copyMakeBorder(level, *borders, cv2.BORDER_CONSTANT, value=(_ZERO_CONTRAST,))
        for level in levels
    )


@jit_inline
def _sample_row(level: Array, u: float, v: float, row: int, column: int) -> Vector:
    """Interpolate a row of the window around (u, v), shifted by column pixels."""
    left = u + _BORDER_PX - _HALF_WINDOW_PX
    top = v + _BORDER_PX - _HALF_WINDOW_PX
    index = (int(top) + row) * len(level) + int(left) + column
    upper = load_vector(level, index)
    upper += (left - int(left)) * (load_vector(level, index + 1) - upper)
    lower = load_vector(level, index + len(level))
    lower += (left - int(left)) * (load_vector(level, index + len(level) + 1) - lower)
    return upper + (top - int(top)) * (lower - upper)


@jit_inline
def _is_inside(level: Array, u: float, v: float) -> bool:
    size = len(level) - 2 * _BORDER_PX
    return -1 < u < size and -1 < v < size


@jit_nogil
def _track_level(
    previous_level: Array, level: Array, scale: float, previous_pixels: Array, pixels: Array
) -> Array:
    """Refine pixels in place at a level of the given scale. Returns which of them were tracked."""
    tracked_mask = np.zeros(len(pixels), np.bool_)
    area = _WINDOW_SIZE_PX**2
    window = np.empty(3 * area, np.float32)  # The template and its x and y gradients.
    for n in range(len(pixels)):
        u = scale * previous_pixels[n, 0]
        v = scale * previous_pixels[n, 1]
        if not _is_inside(level, u, v):
            continue
        sum_xx = sum_xy = sum_yy = broadcast_scalar(0)
        above = _sample_row(previous_level, u, v, -1, 0)
        center = _sample_row(previous_level, u, v, 0, 0)
        for row in range(_WINDOW_SIZE_PX):
            below = _sample_row(previous_level, u, v, row + 1, 0)
            left = _sample_row(previous_level, u, v, row, -1)
            gradient_x = 0.5 * (_sample_row(previous_level, u, v, row, 1) - left)
            gradient_y = 0.5 * (below - above)
            store_vector(window, row * LANE_COUNT, center)
            store_vector(window, area + row * LANE_COUNT, gradient_x)
            store_vector(window, 2 * area + row * LANE_COUNT, gradient_y)
            sum_xx += gradient_x * gradient_x
            sum_xy += gradient_x * gradient_y
            sum_yy += gradient_y * gradient_y
            above, center = center, below
        xx, xy, yy = sum_lanes(sum_xx), sum_lanes(sum_xy), sum_lanes(sum_yy)
        determinant = xx * yy - xy * xy
        if determinant < _MIN_DETERMINANT:
            continue
        u = scale * pixels[n, 0]
        v = scale * pixels[n, 1]
        previous_step_x = previous_step_y = 0.0
        for _ in range(_MAX_ITERATIONS):
            if not _is_inside(level, u, v):
                break
            sum_x = sum_y = broadcast_scalar(0)
            for row in range(_WINDOW_SIZE_PX):
                error = _sample_row(level, u, v, row, 0) - load_vector(window, row * LANE_COUNT)
                sum_x += error * load_vector(window, area + row * LANE_COUNT)
                sum_y += error * load_vector(window, 2 * area + row * LANE_COUNT)
            step_x = (xy * sum_lanes(sum_y) - yy * sum_lanes(sum_x)) / determinant
            step_y = (xy * sum_lanes(sum_x) - xx * sum_lanes(sum_y)) / determinant
            # Central differences underestimate the gradient of fine texture, so steps overshoot.
            damping = 0.6 if step_x * previous_step_x + step_y * previous_step_y < 0 else 1.0
            u += damping * step_x
            v += damping * step_y
            if step_x * step_x + step_y * step_y < _CONVERGED_STEP_PX**2:
                break
            previous_step_x, previous_step_y = step_x, step_y
        tracked_mask[n] = _is_inside(level, u, v)
        pixels[n, 0] = u / scale
        pixels[n, 1] = v / scale
    return tracked_mask


def track_pixels(
    previous_image: Array, image: Array, previous_pixels: Array, initial_guess: Array
) -> tuple[Array, Array]:
    """Return the (n, 2) pixels in image that match previous_pixels, and which were tracked.

    The images are square, of one size and uint8, with 128 for zero contrast.
    """
    pixels = initial_guess.copy()
    previous_levels = _build_pyramid(previous_image)
    levels = _build_pyramid(image)
    for index in reversed(range(_LEVEL_COUNT)):
        tracked_mask = _track_level(
            previous_levels[index], levels[index], 0.5**index, previous_pixels, pixels
        )
    return pixels, tracked_mask
