"""Edge detection along the normals of a tool's contour, in one view."""

from pathlib import Path
from typing import NamedTuple

import numpy as np

from endo_nav.networks.edge_windows import HALF_WINDOW, MAX_WIDTH, select_edge_windows
from endo_nav.networks.mlp import run_mlp, select_mlp_weights
from endo_nav.networks.weight_files import read_weights
from endo_nav.runtime.arrays import Array
from endo_nav.runtime.jit import jit_inline, jit_no_alloc, jit_nogil
from endo_nav.tools.camera_view import CameraView, project_ray
from endo_nav.tools.contour_sampler import WIDTH

CANDIDATE_COUNT = 3
_MIN_LOGIT = -3.0
_MIN_DEPTH_M = 0.0005
# About 1.5 gray levels a sample. A third of all windows are flatter, and hold 0.1% of the edges.
_MIN_GRADIENT = 0.3


class EdgeCandidates(NamedTuple):
    """Up to CANDIDATE_COUNT edges for each contour point."""

    normals: Array  # (point, 2) in the image, outward; NaN for a point outside the image
    offsets_px: Array  # (point, candidate) along the normal, from the principal point
    probabilities: Array  # (point, candidate); 0 for an unused entry
    variances: Array  # (point, candidate) of offsets_px


def load_edge_weights(weights_path: Path | None = None) -> tuple[Array, ...]:
    """Return the edge network's arrays, for find_edges."""
    return select_mlp_weights(read_weights("edges", weights_path), "layers")


@jit_inline
def transform_row_vector(
    T: Array, rows: Array, index: int, start: int, w: float
) -> tuple[float, float, float]:
    """Apply T to rows[index, start : start + 3]; w is 1 for a point and 0 for a direction."""
    x = rows[index, start]
    y = rows[index, start + 1]
    z = rows[index, start + 2]
    return (
        T[0, 0] * x + T[0, 1] * y + T[0, 2] * z + w * T[0, 3],
        T[1, 0] * x + T[1, 1] * y + T[1, 2] * z + w * T[1, 3],
        T[2, 0] * x + T[2, 1] * y + T[2, 2] * z + w * T[2, 3],
    )


@jit_no_alloc
def _sample_line(
    image: Array, u: float, v: float, du: float, dv: float, colors: Array, line_index: int
) -> None:
    """Fill colors[line_index] (sample, 3) bilinearly from pixel (u, v), in steps of (du, dv).

    image is (height, 3 * width). The weights are fixed-point, which avoids converting each byte.
    """
    for k in range(colors.shape[1]):
        a = int(256 * (u + k * du) + 0.5)
        b = int(256 * (v + k * dv) + 0.5)
        top = np.uint64(b >> 8)
        bottom = np.uint64((b >> 8) + 1)
        w11 = (a & 255) * (b & 255)
        w01 = 256 * (a & 255) - w11
        w10 = 256 * (b & 255) - w11
        w00 = 65536 - w01 - w10 - w11
        for c in range(3):
            left = np.uint64(3 * (a >> 8) + c)
            right = np.uint64(3 * (a >> 8) + c + 3)
            total = (
                w00 * image[top, left]
                + w01 * image[top, right]
                + w10 * image[bottom, left]
                + w11 * image[bottom, right]
            )
            colors[line_index, k, c] = np.float32(np.int32(total)) * np.float32(1 / 65536)


@jit_nogil
def _sample_profiles(
    image: Array,
    table: Array,
    focal_px: float,
    T: Array,
    contour_points: Array,
    half_length: int,
    step_px: float,
) -> tuple[Array, Array, Array, Array]:
    """Sample the image across the contour at T = T_camera_tip.

    Returns each point's normal (2,), its offset along the normal in pixels, its colors
    (side, line, 2 * half_length + 1, 3), and the shaft's width in samples (0 off the shaft).
    """
    normals = np.full((len(contour_points), 2), np.nan)
    offsets_px = np.zeros(len(contour_points))
    widths = np.zeros(len(contour_points))
    colors = np.zeros((len(contour_points), 2, 2, 2 * half_length + 1, 3), np.float32)
    lines = colors.reshape(4 * len(colors), 2 * half_length + 1, 3)
    rows = image.reshape(len(image), -1)
    for n in range(len(contour_points)):
        x, y, z = transform_row_vector(T, contour_points, n, 0, 1.0)
        tx, ty, tz = transform_row_vector(T, contour_points, n, 3, 0.0)
        ox, oy, oz = transform_row_vector(T, contour_points, n, 6, 0.0)
        x = x / z
        y = y / z
        nx = ty - y * tz
        ny = x * tz - tx
        signed_length = np.sqrt(nx * nx + ny * ny) * (
            1 if nx * (ox - x * oz) + ny * (oy - y * oz) > 0 else -1
        )
        nx = nx / signed_length
        ny = ny / signed_length
        u, v = project_ray(table, x, y)
        du, dv = project_ray(table, x + step_px * nx / focal_px, y + step_px * ny / focal_px)
        du = du - u
        dv = dv - v
        width = (
            contour_points[n, WIDTH] * focal_px / z * np.sqrt(1 + (nx * x + ny * y) ** 2) / step_px
        )
        width *= width < MAX_WIDTH
        margin = (half_length + width + 2) * (abs(du) + abs(dv))
        if (
            z > _MIN_DEPTH_M
            and margin < u < image.shape[1] - 1 - margin
            and margin < v < image.shape[0] - 1 - margin
        ):
            normals[n, 0] = nx
            normals[n, 1] = ny
            offsets_px[n] = focal_px * (nx * x + ny * y)
            widths[n] = width
            for side in range(2 if width else 1):
                u0 = u - (half_length + side * width) * du
                v0 = v - (half_length + side * width) * dv
                _sample_line(rows, u0 + dv, v0 - du, du, dv, lines, 4 * n + 2 * side)
                _sample_line(rows, u0 - dv, v0 + du, du, dv, lines, 4 * n + 2 * side + 1)
    return normals, offsets_px, colors, widths


@jit_nogil
def _select_peaks(
    outputs: Array, indices: Array, contour_offsets_px: Array, radius: int, step_px: float
) -> tuple[Array, Array, Array]:
    """Keep the strongest local maxima of outputs (window, [logit, shift, log variance]).

    indices is from select_edge_windows, and position `radius` is on the contour.
    """
    point_count = len(contour_offsets_px)
    offsets_px = np.zeros((point_count, CANDIDATE_COUNT))
    probabilities = np.zeros((point_count, CANDIDATE_COUNT))
    variances = np.ones((point_count, CANDIDATE_COUNT))
    for window in range(len(outputs)):
        logit = outputs[window, 0]
        n = indices[window, 0]
        k = indices[window, 1]
        is_peak = logit > _MIN_LOGIT
        for other in (max(window - 1, 0), min(window + 1, len(outputs) - 1)):
            is_adjacent = indices[other, 0] == n and abs(indices[other, 1] - k) == 1
            is_peak &= not (is_adjacent and outputs[other, 0] > logit)
        if is_peak:
            weakest = np.argmin(probabilities[n])
            probability = 1 / (1 + np.exp(-logit))
            if probability > probabilities[n, weakest]:
                shift_px = (k - radius + outputs[window, 1]) * step_px
                offsets_px[n, weakest] = contour_offsets_px[n] + shift_px
                probabilities[n, weakest] = probability
                variances[n, weakest] = np.exp(outputs[window, 2]) * step_px * step_px
    return offsets_px, probabilities, variances


def sample_view_profiles(
    view: CameraView, pose: Array, contour_points: Array, half_length: int, step_px: float
) -> tuple[Array, Array, Array, Array]:
    """Call _sample_profiles for a tool at pose (T_rig_tip)."""
    projection = view.projection
    T_camera_tip = view.T_camera_rig @ pose
    return _sample_profiles(
        view.image,
        projection.table,
        projection.focal_length_px,
        T_camera_tip,
        contour_points,
        half_length,
        step_px,
    )


def find_edges(
    edge_weights: tuple[Array, ...],
    view: CameraView,
    pose: Array,
    contour_points: Array,
    search_radius_samples: int,
    step_px: float,
) -> EdgeCandidates:
    """Search on both sides of each contour point of a tool at pose (T_rig_tip)."""
    normals, contour_offsets_px, colors, widths = sample_view_profiles(
        view, pose, contour_points, search_radius_samples + HALF_WINDOW, step_px
    )
    windows, indices = select_edge_windows(colors, widths, _MIN_GRADIENT)
    outputs = run_mlp(edge_weights, windows)
    peaks = _select_peaks(outputs, indices, contour_offsets_px, search_radius_samples, step_px)
    return EdgeCandidates(normals, *peaks)
