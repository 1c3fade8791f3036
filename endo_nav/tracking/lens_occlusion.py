"""Segments the edges of blood and other colored matter that is fixed to the lens.

Such an edge has no parallax, and its contrast hides the tissue's texture around it. It is
recognized as a gradient of hue, which shading does not cause, that stays while the image changes.
Occluders without a color are left to the pose optimizer, which distrusts whatever has not moved.
"""

import cv2
import numpy as np

from endo_nav.config.options.tracking import TrackingOptions
from endo_nav.geometry.frames import Frame
from endo_nav.runtime.arrays import Array
from endo_nav.runtime.jit import jit_with_gil
from endo_nav.runtime.simd import (
    LANE_COUNT,
    compute_square_roots,
    load_vector,
    select_lanes,
    store_vector,
)
from endo_nav.tracking.image_filters import convolve_separable, look_up_pixels, sum_boxes

_SIZE_PX = 96
_BOX_TAPS = (np.float32(1 / 3),) * 3
_LOG_TABLE = np.log(np.arange(256, dtype=np.float32) + 6)
_SAMPLE_WEIGHT = 0.25  # In the moving average of the gradient.
_MIN_LOG_CHANGE = 0.02
_MIN_CHANGED_RATIO = 0.4  # Of the pixels, for a frame to count as a new sample.
_MIN_PERSISTENCE = 0.85  # The mean gradient's norm over the mean of its norms.
_MIN_REPORTED_RATIO = 0.05  # Of the field of view.
_MAX_RED_GRADIENT_RATIO = 0.5  # Of the gradient of log(red / green), at a translucent edge.
_MIN_BLOOD_REDNESS = 0.25  # Excess of log(red / green) over that of most tissue.


@jit_with_gil
def _sample_image(image: Array, mask: Array) -> tuple[Array, Array, Array]:
    """Return the blurred log of green, log(red / green), and mask eroded, all at image's size."""
    log_red = convolve_separable(look_up_pixels(image[..., 0], _LOG_TABLE), _BOX_TAPS)
    log_green = convolve_separable(look_up_pixels(image[..., 1], _LOG_TABLE), _BOX_TAPS)
    indices = np.arange(_SIZE_PX) * len(mask) // _SIZE_PX
    sampled_mask = np.empty((_SIZE_PX, _SIZE_PX), np.bool_)
    for v in range(_SIZE_PX):
        for u in range(_SIZE_PX):
            sampled_mask[v, u] = mask[indices[v], indices[u]]
    return log_green, log_red - log_green, sum_boxes(sampled_mask, 1) == 9


@jit_with_gil
def _has_image_changed(log_green: Array, sampled_log_green: Array, valid_mask: Array) -> bool:
    changed_count = valid_count = 0
    for v in range(_SIZE_PX):
        for u in range(_SIZE_PX):
            is_changed = abs(log_green[v, u] - sampled_log_green[v, u]) > _MIN_LOG_CHANGE
            changed_count += is_changed & valid_mask[v, u]
            valid_count += valid_mask[v, u]
    return changed_count > _MIN_CHANGED_RATIO * valid_count


@jit_with_gil
def _update_statistics(
    redness: Array, valid_mask: Array, statistics: Array, sample_weight: float, min_gradient: float
) -> Array:
    """Return the mask of the persistent gradients that redness (s, s) still shows.

    statistics (3, s, s) holds the moving averages of the gradient and of its norm.
    """
    plane_length = _SIZE_PX * _SIZE_PX
    scores = np.zeros((_SIZE_PX, _SIZE_PX), np.float32)
    for n in range(_SIZE_PX, plane_length - _SIZE_PX, LANE_COUNT):
        x = load_vector(redness, n + 1) - load_vector(redness, n - 1)
        y = load_vector(redness, n + _SIZE_PX) - load_vector(redness, n - _SIZE_PX)
        for index, value in enumerate((x, y, compute_square_roots(x * x + y * y))):
            mean = load_vector(statistics, index * plane_length + n)
            store_vector(
                statistics, index * plane_length + n, mean + sample_weight * (value - mean)
            )
        mean_x = load_vector(statistics, n)
        mean_y = load_vector(statistics, plane_length + n)
        min_mean = _MIN_PERSISTENCE * load_vector(statistics, 2 * plane_length + n)
        squared_mean = mean_x * mean_x + mean_y * mean_y
        is_occluded = (
            (squared_mean > min_gradient**2)
            & (squared_mean > min_mean * min_mean)
            & (x * mean_x + y * mean_y > 0.5 * squared_mean)
        )
        store_vector(scores, n, select_lanes(is_occluded, 1, 0))
    scores[:, 0] = 0
    scores[:, -1] = 0
    return (scores > 0) & valid_mask


@jit_with_gil
def _remove_pixels(mask: Array, small_mask: Array) -> Array:
    """Return mask without the pixels that small_mask covers when it is enlarged to mask's size."""
    size = len(mask)
    result = np.empty_like(mask)
    indices = (np.arange(size) * _SIZE_PX // size).astype(np.uint32)
    clear_row = np.empty(size, np.bool_)
    for v in range(size):
        if v == 0 or indices[v] != indices[v - 1]:
            for u in range(size):
                clear_row[u] = not small_mask[indices[v], indices[u]]
        for u in range(size):
            result[v, u] = mask[v, u] & clear_row[u]
    return result


@jit_with_gil
def _count_translucent_edges(redness: Array, log_green: Array, edge_mask: Array) -> int:
    """Count the edge pixels at which red hardly changes, unlike at the tissue's own contours."""
    count = 0
    for v in range(1, _SIZE_PX - 1):
        for u in range(1, _SIZE_PX - 1):
            x = redness[v, u + 1] - redness[v, u - 1]
            y = redness[v + 1, u] - redness[v - 1, u]
            red_x = x + log_green[v, u + 1] - log_green[v, u - 1]
            red_y = y + log_green[v + 1, u] - log_green[v - 1, u]
            limit = _MAX_RED_GRADIENT_RATIO**2 * (x * x + y * y)
            count += edge_mask[v, u] & (red_x * red_x + red_y * red_y < limit)
    return count


def _select_quantile(values: Array, quantile: float) -> float:
    """Without interpolation, at a fraction of np.quantile's cost."""
    rank = int(quantile * len(values))
    return float(np.partition(values, rank)[rank])


class LensOcclusionDetector:
    """Learns the occluded pixels over consecutive frames, and releases them once they clear."""

    def __init__(self, options: TrackingOptions) -> None:
        self._options = options
        shape = (_SIZE_PX, _SIZE_PX)
        self._statistics = np.zeros((3, *shape), np.float32)
        self._sampled_log_green: Array = np.zeros(shape, np.float32)
        self._redness: Array = np.zeros(shape, np.float32)
        self._valid_mask: Array = np.zeros(shape, bool)
        self._occluded_mask: Array = np.zeros(shape, bool)
        self._translucent_ratio = 0.0

    def compute_clear_mask(self, frame: Frame) -> Array:
        """Return frame.mask without the occluded pixels. Call once a frame, in order."""
        image, mask = frame.get_kernel_arrays()
        image = cv2.resize(image, (_SIZE_PX, _SIZE_PX), interpolation=cv2.INTER_LINEAR)
        log_green, self._redness, self._valid_mask = _sample_image(image, mask)
        sample_weight = 0.0
        if _has_image_changed(log_green, self._sampled_log_green, self._valid_mask):
            self._sampled_log_green = log_green
            sample_weight = _SAMPLE_WEIGHT
        self._occluded_mask = _update_statistics(
            self._redness,
            self._valid_mask,
            self._statistics,
            sample_weight,
            self._options.min_occluder_gradient,
        )
        valid_count = int(np.count_nonzero(self._valid_mask)) + 1
        if np.count_nonzero(self._occluded_mask) < self._options.min_occluded_ratio * valid_count:
            self._occluded_mask[:] = False
            self._translucent_ratio = 0.0
            return mask
        edge_count = _count_translucent_edges(self._redness, log_green, self._occluded_mask)
        self._translucent_ratio = edge_count / valid_count
        return _remove_pixels(mask, self._occluded_mask)

    def describe_occlusion(self) -> str:
        """Return what covers the lens in the last frame, or "" if little does."""
        if self._translucent_ratio < _MIN_REPORTED_RATIO:
            return ""
        tissue_redness = _select_quantile(self._redness[self._valid_mask], 0.3)
        excess = _select_quantile(self._redness[self._occluded_mask], 0.5) - tissue_redness
        return "blood on the lens" if excess > _MIN_BLOOD_REDNESS else "the lens is obstructed"
