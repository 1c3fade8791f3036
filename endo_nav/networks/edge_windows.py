"""The edge network's inputs: windows of the color gradients across a contour."""

import numpy as np

from endo_nav.runtime.arrays import Array
from endo_nav.runtime.jit import jit_no_alloc, jit_nogil

HALF_WINDOW = 4  # samples
MAX_WIDTH = 18.0  # samples; a wider shaft's far edge is not an input
_FEATURES_PER_EDGE = 4  # the RGB gradient across the contour, and the gradient's norm along it
_FEATURES_PER_SAMPLE = 2 * _FEATURES_PER_EDGE
INPUT_COUNT = 2 * HALF_WINDOW * _FEATURES_PER_SAMPLE + 2


@jit_no_alloc
def _compute_features(profiles: Array, point: int, edge: int, features: Array) -> None:
    """Fill the near (edge=0) or far edge's entries of features (sample * _FEATURES_PER_SAMPLE,)."""
    offset = np.float32(20)  # a square root compresses the range of contrasts above this
    lines = profiles[point, edge]
    for k in range(lines.shape[1] - 1):
        start = k * _FEATURES_PER_SAMPLE + _FEATURES_PER_EDGE * edge
        across_norm = along_norm = np.float32(0)
        for c in range(3):
            across = lines[0, k + 1, c] + lines[1, k + 1, c] - lines[0, k, c] - lines[1, k, c]
            along = lines[0, k + 1, c] - lines[1, k + 1, c] + lines[0, k, c] - lines[1, k, c]
            features[start + c] = across
            across_norm += abs(across)
            along_norm += abs(along)
        gain = np.float32(0.2) / np.sqrt(across_norm + offset)
        for c in range(3):
            features[start + c] *= gain
        features[start + 3] = np.float32(0.05) * along_norm / np.sqrt(along_norm + offset)


@jit_nogil
def select_edge_windows(profiles: Array, widths: Array, min_gradient: float) -> tuple[Array, Array]:
    """Return the network's inputs (window, input), and their points and positions (window, 2).

    profiles is (point, near or far edge, one of two parallel lines, sample going outward, RGB).
    widths is (point,), in samples; 0 means that there is no far edge. A window is omitted if the
    near edge's gradient features at its center sum to less than min_gradient.
    """
    sample_count = profiles.shape[3]
    position_count = sample_count - 2 * HALF_WINDOW
    features = np.zeros((sample_count - 1) * _FEATURES_PER_SAMPLE, np.float32)
    windows = np.empty((len(profiles) * position_count, INPUT_COUNT), np.float32)
    indices = np.empty((len(windows), 2), np.int64)
    count = 0
    for point in range(len(profiles)):
        features[:] = 0
        for edge in range(2 if widths[point] > 0 else 1):
            _compute_features(profiles, point, edge, features)
        for position in range(position_count):
            center = (position + HALF_WINDOW) * _FEATURES_PER_SAMPLE
            inner_gradient = outer_gradient = 0.0
            for c in range(3):
                inner_gradient += abs(features[center - _FEATURES_PER_SAMPLE + c])
                outer_gradient += abs(features[center + c])
            if max(inner_gradient, outer_gradient) >= min_gradient:
                for k in range(INPUT_COUNT - 2):
                    windows[count, k] = features[np.uint64(position * _FEATURES_PER_SAMPLE + k)]
                windows[count, INPUT_COUNT - 2] = widths[point] > 0
                windows[count, INPUT_COUNT - 1] = widths[point] / 8
                indices[count, 0] = point
                indices[count, 1] = position
                count += 1
    return windows[:count], indices[:count]


def extract_edge_windows(profiles: Array, widths: Array) -> Array:
    """Return the window at every position of every profile: (point, position, input)."""
    return select_edge_windows(profiles, widths, 0.0)[0].reshape(len(profiles), -1, INPUT_COUNT)
