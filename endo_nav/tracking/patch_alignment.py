"""Inverse compositional alignment of one warped patch, invariant to gain and to a linear bias.

The model is image(p + shift) = gain * template(p) + b0 + b1 * x + b2 * y, under a Gaussian
window. Images are int8 band-pass images in which INVALID_PIXEL marks pixels without data.
"""

import numpy as np

from endo_nav.runtime.arrays import Array
from endo_nav.runtime.jit import jit_inline, jit_no_alloc, jit_nogil
from endo_nav.runtime.simd import (
    LANE_COUNT,
    Vector,
    broadcast_scalar,
    gather_byte_pairs,
    load_vector,
    prefetch_element,
    round_down,
    select_lanes,
    store_vector,
    sum_lanes,
)
from endo_nav.tracking.band_pass import INVALID_PIXEL

# float32 planes, int32 pixel indices, (6, 6) Gram matrix, (6,) projections.
type Workspace = tuple[Array, Array, Array, Array]

OUT_OF_VIEW = -1.0  # The correlation of a patch that cannot be searched for.

_PATCH_SIZE_PX = LANE_COUNT  # A row is one vector.
_HALF_SIZE_PX = (_PATCH_SIZE_PX - 1) / 2
_WINDOW_SIGMA_PX = 6.0
_MAX_SHIFT_PX = 4.0
_MAX_ITERATIONS = 8
_CONVERGED_STEP_PX = 0.05
_MIN_GAIN = 0.4
# align_patch reads at most this far from its initial position.
SEARCH_BORDER_PX = int(_HALF_SIZE_PX + _MAX_SHIFT_PX) + 2

# The template has a 1 px border for its gradients, and is padded to whole vectors.
_STRIDE = _PATCH_SIZE_PX + 2
_PLANE_LENGTH = (_STRIDE * _STRIDE // LANE_COUNT + 1) * LANE_COUNT
_TEMPLATE_Y, _TEMPLATE_X = (
    coordinate - np.float32(_HALF_SIZE_PX + 1)
    for coordinate in np.divmod(np.arange(_PLANE_LENGTH, dtype=np.float32), _STRIDE)
)
_OFFSETS_PX = np.arange(_PATCH_SIZE_PX, dtype=np.float32) - np.float32(_HALF_SIZE_PX)
_SQRT_WINDOW = np.exp(-(_OFFSETS_PX**2 + _OFFSETS_PX[:, None] ** 2) / (4 * _WINDOW_SIGMA_PX**2))
_MIN_WEIGHT_SUM = 0.55 * float(np.sum(_SQRT_WINDOW**2))

# The offset of each plane in the workspace's float32 array, and that array's length.
(
    _TEMPLATE,
    _WEIGHT,
    _VALUE,
    _GRADIENT_X,
    _GRADIENT_Y,
    _FRACTION_X,
    _FRACTION_Y,
    _WORKSPACE_LENGTH,
) = range(0, 8 * _PLANE_LENGTH, _PLANE_LENGTH)


@jit_inline
def allocate_workspace() -> Workspace:
    """Allocate the buffers of warp_template and align_patch; they can be reused for each patch."""
    return (
        np.empty(_WORKSPACE_LENGTH, np.float32),
        np.empty(_PLANE_LENGTH, np.int32),
        np.empty((6, 6)),
        np.empty(6),
    )


@jit_inline
def _interpolate_linear(first: Vector, second: Vector, fraction: Vector) -> Vector:
    return first + fraction * (second - first)


@jit_no_alloc
def prefetch_template(host_image: Array, u: float, v: float) -> None:
    """Start loading the pixels that warp_template will read at about the same scale."""
    center = int(v) * len(host_image) + int(u)
    for row in range(-_STRIDE // 2 - 1, _STRIDE // 2 + 2):
        prefetch_element(host_image, center + row * len(host_image) - _STRIDE // 2)
        prefetch_element(host_image, center + row * len(host_image) + _STRIDE // 2)


@jit_no_alloc
def warp_template(
    host_image: Array,
    u: float,
    v: float,
    warp: tuple[float, float, float, float, float, float],
    workspace: Workspace,
) -> None:
    """Resample the patch around pixel (u, v) of host_image into the workspace's template.

    host_image is (size, size) int8. warp holds a row-major 2x2 matrix A and a vector p: the
    homography from a pixel offset e in the target image to the offset A e / (1 - p.e) in
    host_image. Samples outside host_image or next to an INVALID_PIXEL become NaN.
    """
    planes, pixel_indices = workspace[:2]
    size = len(host_image)
    for n in range(0, _PLANE_LENGTH, LANE_COUNT):
        offset_x = load_vector(_TEMPLATE_X, n)
        offset_y = load_vector(_TEMPLATE_Y, n)
        factor = 1 / (1 - warp[4] * offset_x - warp[5] * offset_y)
        x = u + factor * (warp[0] * offset_x + warp[1] * offset_y)
        y = v + factor * (warp[2] * offset_x + warp[3] * offset_y)
        is_inside = (x > 0) & (x < size - 1) & (y > 0) & (y < size - 1)
        column = round_down(x)
        row = round_down(y)
        store_vector(pixel_indices, n, select_lanes(is_inside, row * size + column, 0))
        store_vector(planes, _FRACTION_X + n, select_lanes(is_inside, x - column, np.nan))
        store_vector(planes, _FRACTION_Y + n, y - row)
    for n in range(0, _PLANE_LENGTH, LANE_COUNT):
        fraction_x = load_vector(planes, _FRACTION_X + n)
        top_left, top_right = gather_byte_pairs(host_image, 0, pixel_indices, n)
        bottom_left, bottom_right = gather_byte_pairs(host_image, size, pixel_indices, n)
        value = _interpolate_linear(
            _interpolate_linear(top_left, top_right, fraction_x),
            _interpolate_linear(bottom_left, bottom_right, fraction_x),
            load_vector(planes, _FRACTION_Y + n),
        )
        is_invalid = (
            (top_left == INVALID_PIXEL)
            | (top_right == INVALID_PIXEL)
            | (bottom_left == INVALID_PIXEL)
            | (bottom_right == INVALID_PIXEL)
        )
        store_vector(planes, _TEMPLATE + n, select_lanes(is_invalid, np.nan, value))


@jit_nogil
def make_search_planes(image: Array) -> Array:
    """Return the values and the validity of a (size, size) int8 image, as two int8 planes.

    They have a border of SEARCH_BORDER_PX. Both are 0 there and at each INVALID_PIXEL.
    """
    size = len(image)
    padded_size = size + 2 * SEARCH_BORDER_PX
    planes = np.zeros((2, padded_size, padded_size), np.int8)
    for v in range(size):
        pixels = image[v]
        values = planes[0, v + SEARCH_BORDER_PX, SEARCH_BORDER_PX:]
        validity = planes[1, v + SEARCH_BORDER_PX, SEARCH_BORDER_PX:]
        for u in range(size):
            values[u] = 0 if pixels[u] == INVALID_PIXEL else pixels[u]
            validity[u] = pixels[u] != INVALID_PIXEL
    return planes


@jit_inline
def _locate_patch(search_planes: Array, u: float, v: float) -> tuple[int, Vector, Vector]:
    """Return the index of the top left pixel of the patch at (u, v), and its sub-pixel offsets."""
    left = u + SEARCH_BORDER_PX - _HALF_SIZE_PX
    top = v + SEARCH_BORDER_PX - _HALF_SIZE_PX
    index = int(top) * search_planes.shape[2] + int(left)
    return index, broadcast_scalar(left - int(left)), broadcast_scalar(top - int(top))


@jit_inline
def _sample_row(search_planes: Array, index: int, fraction: Vector) -> Vector:
    return _interpolate_linear(
        load_vector(search_planes, index), load_vector(search_planes, index + 1), fraction
    )


@jit_no_alloc
def _compute_gram_matrix(
    search_planes: Array, u: float, v: float, planes: Array, gram: Array
) -> None:
    """Fill the lower triangle of gram (6, 6) with the weighted inner products of the basis.

    The basis is (1, x, y, t, p, q): t is the template, and p and q are its x and y gradients.
    """
    stride = search_planes.shape[2]
    pixel_index, fraction_x, fraction_y = _locate_patch(search_planes, u, v)
    pixel_index += stride * stride
    upper = _sample_row(search_planes, pixel_index, fraction_x)
    zero = broadcast_scalar(0)
    total = sum_y = sum_yy = zero
    for row in range(_PATCH_SIZE_PX):
        n = row * _PATCH_SIZE_PX
        index = _TEMPLATE + (row + 1) * _STRIDE + 1
        t = load_vector(planes, index)
        p = 0.5 * (load_vector(planes, index + 1) - load_vector(planes, index - 1))
        q = 0.5 * (load_vector(planes, index + _STRIDE) - load_vector(planes, index - _STRIDE))
        lower = _sample_row(search_planes, pixel_index + (row + 1) * stride, fraction_x)
        sqrt_weight = load_vector(_SQRT_WINDOW, n) * _interpolate_linear(upper, lower, fraction_y)
        upper = lower
        is_valid = t + p + q < np.inf  # False for NaN.
        weight = select_lanes(is_valid, sqrt_weight * sqrt_weight, 0)
        store_vector(planes, _WEIGHT + n, weight)
        store_vector(planes, _VALUE + n, select_lanes(is_valid, t, 0))
        store_vector(planes, _GRADIENT_X + n, select_lanes(is_valid, p, 0))
        store_vector(planes, _GRADIENT_Y + n, select_lanes(is_valid, q, 0))
        total += weight
        sum_y += weight * _OFFSETS_PX[row]
        sum_yy += weight * _OFFSETS_PX[row] ** 2
    x = load_vector(_OFFSETS_PX, 0)
    gram[0, 0] = sum_lanes(total)
    gram[1, 0] = sum_lanes(total * x)
    gram[2, 0] = sum_lanes(sum_y)
    gram[1, 1] = sum_lanes(total * x * x)
    gram[2, 1] = sum_lanes(sum_y * x)
    gram[2, 2] = sum_lanes(sum_yy)
    # Each of t, p and q is multiplied by itself and by the cyclically next one.
    for k in range(3):
        other = (k + 1) % 3
        total = sum_y = squares = products = zero
        for row in range(_PATCH_SIZE_PX):
            n = row * _PATCH_SIZE_PX
            value = load_vector(planes, _VALUE + k * _PLANE_LENGTH + n)
            weighted_value = load_vector(planes, _WEIGHT + n) * value
            total += weighted_value
            sum_y += weighted_value * _OFFSETS_PX[row]
            squares += weighted_value * value
            products += weighted_value * load_vector(planes, _VALUE + other * _PLANE_LENGTH + n)
        gram[3 + k, 0] = sum_lanes(total)
        gram[3 + k, 1] = sum_lanes(total * x)
        gram[3 + k, 2] = sum_lanes(sum_y)
        gram[3 + k, 3 + k] = sum_lanes(squares)
        gram[3 + max(k, other), 3 + min(k, other)] = sum_lanes(products)


@jit_no_alloc
def _project_onto_basis(
    search_planes: Array, u: float, v: float, planes: Array, projections: Array
) -> float:
    """Fill projections (6,) with the weighted inner products of the image patch with the basis.

    Returns the patch's weighted squared norm.
    """
    stride = search_planes.shape[2]
    pixel_index, fraction_x, fraction_y = _locate_patch(search_planes, u, v)
    upper = _sample_row(search_planes, pixel_index, fraction_x)
    total = sum_y = sum_t = sum_p = sum_q = energy = broadcast_scalar(0)
    for row in range(_PATCH_SIZE_PX):
        n = row * _PATCH_SIZE_PX
        lower = _sample_row(search_planes, pixel_index + (row + 1) * stride, fraction_x)
        value = _interpolate_linear(upper, lower, fraction_y)
        upper = lower
        weighted_value = load_vector(planes, _WEIGHT + n) * value
        total += weighted_value
        sum_y += weighted_value * _OFFSETS_PX[row]
        energy += weighted_value * value
        sum_t += weighted_value * load_vector(planes, _VALUE + n)
        sum_p += weighted_value * load_vector(planes, _GRADIENT_X + n)
        sum_q += weighted_value * load_vector(planes, _GRADIENT_Y + n)
    projections[0] = sum_lanes(total)
    projections[1] = sum_lanes(total * load_vector(_OFFSETS_PX, 0))
    projections[2] = sum_lanes(sum_y)
    projections[3] = sum_lanes(sum_t)
    projections[4] = sum_lanes(sum_p)
    projections[5] = sum_lanes(sum_q)
    return float(sum_lanes(energy))


@jit_no_alloc
def align_patch(
    search_planes: Array, u: float, v: float, workspace: Workspace, result: Array
) -> float:
    """Align the workspace's template to an image by Gauss-Newton, starting at pixel (u, v).

    search_planes is from make_search_planes, and (u, v) must be inside the image. Fills result (5,)
    with the aligned (u, v) in px and its covariance (xx, xy, yy) in px^2. Returns the normalized
    correlation, 0 if the alignment diverges or has no texture, or OUT_OF_VIEW if too few pixels are
    valid.
    """
    planes, _, gram, projections = workspace
    _compute_gram_matrix(search_planes, u, v, planes, gram)
    weight_sum = gram[0, 0]
    if weight_sum < _MIN_WEIGHT_SUM:
        return OUT_OF_VIEW
    # Four Cholesky steps marginalize the bias and the gain, leaving the 2x2 Hessian of the shift.
    # The diagonal keeps the pivots' reciprocals.
    for k in range(4):
        gram[k, k] = 1 / (np.sqrt(max(gram[k, k], 0.0)) + 1e-6)
        for row in range(k + 1, 6):
            gram[row, k] *= gram[k, k]
            for column in range(k + 1, row + 1):
                gram[row, column] -= gram[row, k] * gram[column, k]
    hessian_xx = gram[4, 4] + 1e-3
    hessian_xy = gram[5, 4]
    hessian_yy = gram[5, 5] + 1e-3
    determinant = hessian_xx * hessian_yy - hessian_xy * hessian_xy
    x = u
    y = v
    energy = 0.0
    gain = 1.0
    for _ in range(_MAX_ITERATIONS):
        energy = _project_onto_basis(search_planes, x, y, planes, projections)
        for k in range(4):
            projections[k] *= gram[k, k]
            for row in range(k + 1, 6):
                projections[row] -= gram[row, k] * projections[k]
        gain = max(projections[3] * gram[3, 3], _MIN_GAIN)
        step_x = (hessian_yy * projections[4] - hessian_xy * projections[5]) / (gain * determinant)
        step_y = (hessian_xx * projections[5] - hessian_xy * projections[4]) / (gain * determinant)
        step_length = np.sqrt(step_x * step_x + step_y * step_y)
        x -= step_x / max(step_length, 1.0)
        y -= step_y / max(step_length, 1.0)
        if not (abs(x - u) < _MAX_SHIFT_PX and abs(y - v) < _MAX_SHIFT_PX):
            return 0.0
        if step_length < _CONVERGED_STEP_PX:
            break
    # The energy without the bias terms, and its component along the template.
    energy = energy - projections[0] ** 2 - projections[1] ** 2 - projections[2] ** 2
    amplitude = projections[3]
    covariance_scale = (
        max(energy - amplitude * amplitude, 0.0) / weight_sum / (gain * gain * determinant)
    )
    result[0] = x
    result[1] = y
    result[2] = covariance_scale * hessian_yy
    result[3] = -covariance_scale * hessian_xy
    result[4] = covariance_scale * hessian_xx
    has_texture = min(determinant, 1 / gram[3, 3] - 0.1, energy - 0.1) > 0
    return float(max(amplitude, 0.0) / np.sqrt(max(energy, 1e-6))) if has_texture else 0.0
