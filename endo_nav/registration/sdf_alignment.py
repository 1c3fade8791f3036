"""Robust Sim(3) alignment of map points to the CT's signed distance field (SDF).

S is a (4, 4) similarity from normalized map coordinates to LPS mm, so its scale is the median
viewing depth in mm. Residuals are divided by that scale: shrinking the map cannot lower them.
"""

from typing import NamedTuple

import numpy as np

from endo_nav.geometry.transforms import apply_left_increment
from endo_nav.geometry.voxel_grid import (
    VoxelGrid,
    interpolate_trilinear,
    interpolate_with_gradient,
)
from endo_nav.runtime.arrays import Array
from endo_nav.runtime.jit import jit_inline, jit_no_alloc, jit_nogil

PARAMETER_COUNT = 8  # translation (3), rotation (3), log scale, surface offset
_MIN_NORMAL_COSINE = 0.25  # between a map point's normal and the SDF gradient
_MAX_LOG_SCALE_STEP = 0.2

type _Vector = tuple[float, float, float]


class SdfGrid(NamedTuple):
    """An SDF in mm, positive in air, in the form that kernels accept."""

    values: Array
    origin: _Vector
    spacing: float

    @staticmethod
    def from_voxel_grid(sdf_mm: VoxelGrid) -> "SdfGrid":
        return SdfGrid(sdf_mm.values, tuple(sdf_mm.origin.tolist()), float(sdf_mm.spacing))


class MovingPoints(NamedTuple):
    """Map points, centered and divided by the median viewing depth.

    Their order is random, so every prefix is an unbiased sample.
    """

    points: Array  # (n, 3)
    normals: Array  # (n, 3), pointing into the air
    camera_centers: Array  # (n, 3), of each point's host keyframe
    variances: Array  # (n,), along the viewing ray


@jit_inline
def _convert_to_index(sdf: SdfGrid, x: float, y: float, z: float) -> _Vector:
    return (
        (x - sdf.origin[0]) / sdf.spacing,
        (y - sdf.origin[1]) / sdf.spacing,
        (z - sdf.origin[2]) / sdf.spacing,
    )


@jit_inline
def interpolate_sdf(sdf: SdfGrid, x: float, y: float, z: float) -> float:
    """Return the signed distance in mm at an LPS position in mm."""
    i, j, k = _convert_to_index(sdf, x, y, z)
    return interpolate_trilinear(sdf.values, i, j, k)


@jit_inline
def _rotate_vector(S: Array, vectors: Array, index: int) -> _Vector:
    """Apply the rotation and scale of S, without its translation, to vectors[index]."""
    x, y, z = vectors[index, 0], vectors[index, 1], vectors[index, 2]
    return (
        S[0, 0] * x + S[0, 1] * y + S[0, 2] * z,
        S[1, 0] * x + S[1, 1] * y + S[1, 2] * z,
        S[2, 0] * x + S[2, 1] * y + S[2, 2] * z,
    )


@jit_inline
def _get_scale(S: Array) -> float:
    return float(np.sqrt(S[0, 0] ** 2 + S[1, 0] ** 2 + S[2, 0] ** 2))


@jit_inline
def _compute_residual(
    sdf: SdfGrid, S: Array, scale: float, surface_offset_mm: float, point: _Vector, normal: _Vector
) -> tuple[float, _Vector]:
    """Return the residual in viewing depths and the SDF gradient, for a rotated point and normal.

    The residual is NaN outside the grid, and where the normal disagrees with the gradient.
    """
    i, j, k = _convert_to_index(sdf, point[0] + S[0, 3], point[1] + S[1, 3], point[2] + S[2, 3])
    distance_mm, gx, gy, gz = interpolate_with_gradient(sdf.values, i, j, k)
    gx, gy, gz = gx / sdf.spacing, gy / sdf.spacing, gz / sdf.spacing
    dot = gx * normal[0] + gy * normal[1] + gz * normal[2]
    is_compatible = dot * abs(dot) > (_MIN_NORMAL_COSINE * scale) ** 2 * (
        gx * gx + gy * gy + gz * gz
    )
    return (distance_mm - surface_offset_mm) / scale if is_compatible else np.nan, (gx, gy, gz)


@jit_inline
def _compute_jacobian_row(
    residual: float, gradient: _Vector, point: _Vector, scale: float
) -> tuple[float, ...]:
    """Return a residual's derivatives; translation and surface offset are in viewing depths."""
    gx, gy, gz = gradient
    x, y, z = point[0] / scale, point[1] / scale, point[2] / scale
    return (
        gx,
        gy,
        gz,
        y * gz - z * gy,
        z * gx - x * gz,
        x * gy - y * gx,
        x * gx + y * gy + z * gz - residual,
        -1.0,
    )


@jit_nogil
def linearize_residuals(
    sdf: SdfGrid, S: Array, surface_offset_mm: float, moving: MovingPoints
) -> tuple[Array, Array]:
    """Return the (n,) residuals in viewing depths and their (n, PARAMETER_COUNT) Jacobian."""
    residuals = np.empty(len(moving.points))
    jacobian = np.empty((len(moving.points), PARAMETER_COUNT))
    scale = _get_scale(S)
    for index in range(len(residuals)):
        point = _rotate_vector(S, moving.points, index)
        normal = _rotate_vector(S, moving.normals, index)
        residuals[index], gradient = _compute_residual(
            sdf, S, scale, surface_offset_mm, point, normal
        )
        jacobian[index] = _compute_jacobian_row(residuals[index], gradient, point, scale)
    return residuals, jacobian


@jit_no_alloc
def compute_robust_cost(
    sdf: SdfGrid,
    S: Array,
    surface_offset_mm: float,
    moving: MovingPoints,
    point_count: int,
    loss_scale: float,
) -> float:
    """Return the mean Geman-McClure cost, from 0 to 1, of the first point_count points.

    A point's error includes the depth to which its viewing ray penetrates tissue. A point with a
    NaN residual costs 1. loss_scale is in viewing depths.
    """
    scale = _get_scale(S)
    wall_mm = min(surface_offset_mm, 0.0)  # Decongestion widens the air that rays may cross.
    total_cost = 0.0
    point_count = min(point_count, len(moving.points))
    for index in range(point_count):
        x, y, z = _rotate_vector(S, moving.points, index)
        normal = _rotate_vector(S, moving.normals, index)
        residual = _compute_residual(sdf, S, scale, surface_offset_mm, (x, y, z), normal)[0]
        cost = 1.0
        if not np.isnan(residual):
            cx, cy, cz = _rotate_vector(S, moving.camera_centers, index)
            penetration = 0.0
            for t in (0.0, 0.3, 0.6):
                distance_mm = interpolate_sdf(
                    sdf,
                    cx + t * (x - cx) + S[0, 3],
                    cy + t * (y - cy) + S[1, 3],
                    cz + t * (z - cz) + S[2, 3],
                )
                penetration = max(penetration, (wall_mm - distance_mm) / scale)
            squared_error = residual**2 + penetration**2
            cost = squared_error / (loss_scale**2 + moving.variances[index] + squared_error)
        total_cost += cost
    return total_cost / point_count


@jit_no_alloc
def _accumulate_normal_equations(
    sdf: SdfGrid,
    S: Array,
    surface_offset_mm: float,
    moving: MovingPoints,
    point_count: int,
    loss_scale: float,
    flat_hessian: Array,
    right_hand_side: Array,
) -> float:
    """Add the Cauchy-weighted terms to the last two arguments, and return the sum of weights."""
    scale = _get_scale(S)
    total_weight = 1e-6
    for index in range(min(point_count, len(moving.points))):
        point = _rotate_vector(S, moving.points, index)
        normal = _rotate_vector(S, moving.normals, index)
        residual, gradient = _compute_residual(sdf, S, scale, surface_offset_mm, point, normal)
        if not np.isnan(residual):
            weight = loss_scale**2 / (loss_scale**2 + residual**2 + moving.variances[index])
            row = _compute_jacobian_row(residual, gradient, point, scale)
            total_weight += weight
            for i in range(PARAMETER_COUNT):
                right_hand_side[i] -= weight * row[i] * residual
                for j in range(PARAMETER_COUNT):
                    flat_hessian[i * PARAMETER_COUNT + j] += weight * row[i] * row[j]
    return total_weight


@jit_inline
def _solve_cholesky(H: Array, b: Array) -> None:
    """Overwrite b with the solution of H x = b, and the lower triangle of H with its factor.

    At this size, the overhead of a LAPACK call exceeds the cost of accumulating H.
    """
    for i in range(PARAMETER_COUNT):
        for j in range(i + 1):
            for k in range(j):
                H[i, j] -= H[i, k] * H[j, k]
            H[i, j] = np.sqrt(H[i, i]) if i == j else H[i, j] / H[j, j]
        for k in range(i):
            b[i] -= H[i, k] * b[k]
        b[i] /= H[i, i]
    for i in range(PARAMETER_COUNT - 1, -1, -1):
        for k in range(i + 1, PARAMETER_COUNT):
            b[i] -= H[k, i] * b[k]
        b[i] /= H[i, i]


@jit_nogil
def run_gauss_newton(
    sdf: SdfGrid,
    hypotheses: Array,
    surface_offsets_mm: Array,
    moving: MovingPoints,
    point_count: int,
    loss_scales: Array,
    damping: float,
    offset_prior_weight: float,
) -> Array:
    """Refine (h, 4, 4) hypotheses and their (h,) surface offsets in place; return their costs.

    Each takes one iteration per entry of loss_scales. damping and offset_prior_weight (of the
    prior that the offset is zero) are relative to the total weight of the points.
    """
    costs = np.empty(len(hypotheses))
    hessian = np.empty((PARAMETER_COUNT, PARAMETER_COUNT))
    step = np.empty(PARAMETER_COUNT)
    for index in range(len(hypotheses)):
        S = hypotheses[index]
        for loss_scale in loss_scales:
            hessian[:] = 0.0
            step[:] = 0.0
            scale = _get_scale(S)
            total_weight = _accumulate_normal_equations(
                sdf,
                S,
                surface_offsets_mm[index],
                moving,
                point_count,
                loss_scale,
                hessian.reshape(-1),
                step,
            )
            for i in range(7):
                hessian[i, i] += damping * total_weight
            hessian[7, 7] += offset_prior_weight * total_weight
            step[7] -= offset_prior_weight * total_weight * surface_offsets_mm[index] / scale
            _solve_cholesky(hessian, step)
            rotated = apply_left_increment(S, step)
            scale_factor = np.exp(min(max(step[6], -_MAX_LOG_SCALE_STEP), _MAX_LOG_SCALE_STEP))
            for i in range(3):
                for j in range(3):
                    S[i, j] = scale_factor * rotated[i, j]
                S[i, 3] += scale * step[i]
            surface_offsets_mm[index] += scale * step[7]
        costs[index] = compute_robust_cost(
            sdf, S, surface_offsets_mm[index], moving, point_count, loss_scales[-1]
        )
    return costs
