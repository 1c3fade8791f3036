"""Regular voxel grids, trilinear interpolation and signed distance fields."""

from dataclasses import dataclass

import numpy as np
from scipy.ndimage import map_coordinates

from endo_nav.runtime.arrays import Array
from endo_nav.runtime.jit import jit_inline, jit_no_alloc, jit_nogil
from endo_nav.runtime.simd import (
    LANE_COUNT,
    Vector,
    compute_magnitudes,
    compute_square_roots,
    load_vector,
    select_lanes,
    store_vector,
    sum_lanes,
)

MAX_DISTANCE_VOX = 24.0  # Signed distances are truncated at this magnitude.
_MIN_IMPROVEMENT_VOX = 1e-3  # Of a distance, for which fast sweeping updates it.


@dataclass(frozen=True)
class VoxelGrid:
    """An axis-aligned grid of cubic voxels. origin and spacing are in the points' unit."""

    values: Array  # Indexed by (x, y, z).
    origin: Array  # (3,) center of voxel (0, 0, 0).
    spacing: float

    def convert_points_to_indices(self, points: Array) -> Array:
        """Convert (..., 3) points to fractional voxel indices."""
        return np.asarray((points - self.origin) / self.spacing)

    def convert_indices_to_points(self, indices: Array) -> Array:
        """Convert (..., 3) fractional voxel indices to points."""
        return np.asarray(indices * self.spacing + self.origin)

    def interpolate_values(self, points: Array) -> Array:
        """Interpolate trilinearly at (..., 3) points, which are clamped to the grid."""
        coordinates = np.moveaxis(self.convert_points_to_indices(points), -1, 0)
        return np.asarray(
            map_coordinates(self.values, coordinates, np.float32, order=1, mode="nearest")
        )


@jit_inline
def _locate_cell(coordinate: float) -> tuple[np.uint32, np.uint32, float]:
    """Return the indices below and above coordinate, and its fraction between them.

    Unsigned indices skip Numba's negative index handling.
    """
    index = np.uint32(coordinate)
    return index, np.uint32(index + 1), float(coordinate - index)


@jit_inline
def interpolate_trilinear(grid: Array, x: float, y: float, z: float) -> float:
    """Interpolate grid at the fractional index (x, y, z), which is clamped to the grid."""
    i0, i1, u = _locate_cell(min(max(x, 0.0), grid.shape[0] - 1.001))
    j0, j1, v = _locate_cell(min(max(y, 0.0), grid.shape[1] - 1.001))
    k0, k1, w = _locate_cell(min(max(z, 0.0), grid.shape[2] - 1.001))
    value_0 = (grid[i0, j0, k0] * (1 - w) + grid[i0, j0, k1] * w) * (1 - v) + (
        grid[i0, j1, k0] * (1 - w) + grid[i0, j1, k1] * w
    ) * v
    value_1 = (grid[i1, j0, k0] * (1 - w) + grid[i1, j0, k1] * w) * (1 - v) + (
        grid[i1, j1, k0] * (1 - w) + grid[i1, j1, k1] * w
    ) * v
    return float(value_0 * (1 - u) + value_1 * u)


@jit_inline
def interpolate_with_gradient(
    grid: Array, x: float, y: float, z: float
) -> tuple[float, float, float, float]:
    """Return the trilinear value at the fractional index (x, y, z), and its gradient per voxel.

    Outside the grid, the value is NaN and the gradient is zero.
    """
    if not (
        0 <= x < grid.shape[0] - 1 and 0 <= y < grid.shape[1] - 1 and 0 <= z < grid.shape[2] - 1
    ):
        return np.nan, 0.0, 0.0, 0.0
    i0, i1, u = _locate_cell(x)
    j0, j1, v = _locate_cell(y)
    k0, k1, w = _locate_cell(z)
    # The suffixes are the corner's offsets along x and y.
    dz_00 = grid[i0, j0, k1] - grid[i0, j0, k0]
    dz_01 = grid[i0, j1, k1] - grid[i0, j1, k0]
    dz_10 = grid[i1, j0, k1] - grid[i1, j0, k0]
    dz_11 = grid[i1, j1, k1] - grid[i1, j1, k0]
    value_00 = grid[i0, j0, k0] + w * dz_00
    value_01 = grid[i0, j1, k0] + w * dz_01
    value_10 = grid[i1, j0, k0] + w * dz_10
    value_11 = grid[i1, j1, k0] + w * dz_11
    value_0 = value_00 + v * (value_01 - value_00)
    value_1 = value_10 + v * (value_11 - value_10)
    return (
        value_0 + u * (value_1 - value_0),
        value_1 - value_0,
        (value_01 - value_00) * (1 - u) + (value_11 - value_10) * u,
        (dz_00 + v * (dz_01 - dz_00)) * (1 - u) + (dz_10 + v * (dz_11 - dz_10)) * u,
    )


@jit_nogil
def _initialize_narrow_band(values: Array) -> Array:
    """Return the first-order signed distances, in voxels, of the voxels next to a sign change.

    All other voxels get MAX_DISTANCE_VOX with the sign of values.
    """
    distances = np.empty(values.shape, np.float32)
    nx, ny, nz = values.shape
    for i in range(nx):
        for j in range(ny):
            for k in range(nz):
                value = values[i, j, k]
                x0 = values[max(i - 1, 0), j, k]
                x1 = values[min(i + 1, nx - 1), j, k]
                y0 = values[i, max(j - 1, 0), k]
                y1 = values[i, min(j + 1, ny - 1), k]
                z0 = values[i, j, max(k - 1, 0)]
                z1 = values[i, j, min(k + 1, nz - 1)]
                if value > 0 and min(x0, x1, y0, y1, z0, z1) > 0:
                    distances[i, j, k] = MAX_DISTANCE_VOX
                elif value <= 0 and max(x0, x1, y0, y1, z0, z1) <= 0:
                    distances[i, j, k] = -MAX_DISTANCE_VOX
                else:
                    gradient_norm = np.sqrt((x1 - x0) ** 2 + (y1 - y0) ** 2 + (z1 - z0) ** 2) / 2
                    distances[i, j, k] = value / max(gradient_norm, abs(value) + 1e-9)
    return distances


def run_fast_sweeping(distances: Array) -> None:
    """Propagate float32 signed distances, in voxels, in place by fast sweeping (Zhao 2005).

    Voxels below MAX_DISTANCE_VOX in magnitude are fixed. Every other voxel takes the sign of the
    neighbor that is nearest to the surface.
    """
    padding = ((1, 1), (1, 1), (1, 1 + -distances.shape[2] % LANE_COUNT))
    padded = np.pad(distances, padding, constant_values=MAX_DISTANCE_VOX)
    _sweep_grid(padded, np.pad(np.abs(distances) >= MAX_DISTANCE_VOX, padding).view(np.int8))
    distances[:] = padded[1:-1, 1:-1, 1 : 1 + distances.shape[2]]


@jit_nogil
def _sweep_grid(distances: Array, variable_mask: Array) -> None:
    """The grid has a fixed border of one voxel, and whole vectors inside it along z."""
    nx, ny, nz = distances.shape
    for sweep in range(8):
        for i in range(1, nx - 1) if sweep & 1 else range(nx - 2, 0, -1):
            for j in range(1, ny - 1) if sweep & 2 else range(ny - 2, 0, -1):
                for start in range(0, nz - 2, LANE_COUNT):
                    k = 1 + start if sweep & 4 else nz - 1 - LANE_COUNT - start
                    _relax_voxels(distances, variable_mask, (i * ny + j) * nz + k)


@jit_no_alloc
def _relax_voxels(distances: Array, variable_mask: Array, index: int) -> None:
    """Update one vector of voxels. They are neighbors along z, so that repeats until it settles."""
    is_variable = load_vector(variable_mask, index) > 0
    x = _select_nearer_neighbor(distances, index, distances.shape[1] * distances.shape[2])
    y = _select_nearer_neighbor(distances, index, distances.shape[2])
    for _ in range(LANE_COUNT):
        z = _select_nearer_neighbor(distances, index, 1)
        current = load_vector(distances, index)
        distance = _solve_eikonal(
            compute_magnitudes(x), compute_magnitudes(y), compute_magnitudes(z)
        )
        is_improved = is_variable & (distance + _MIN_IMPROVEMENT_VOX < compute_magnitudes(current))
        if sum_lanes(select_lanes(is_improved, 1, 0)) == 0:
            return
        nearest = _select_min_magnitude(_select_min_magnitude(x, y), z)
        distance = select_lanes(nearest < 0, 0 - distance, distance)
        store_vector(distances, index, select_lanes(is_improved, distance, current))


@jit_inline
def _select_nearer_neighbor(distances: Array, index: int, stride: int) -> Vector:
    return _select_min_magnitude(
        load_vector(distances, index - stride), load_vector(distances, index + stride)
    )


@jit_inline
def _select_min_magnitude(a: Vector, b: Vector) -> Vector:
    return select_lanes(compute_magnitudes(a) < compute_magnitudes(b), a, b)


@jit_inline
def _sort_pair(a: Vector, b: Vector) -> tuple[Vector, Vector]:
    return select_lanes(a < b, a, b), select_lanes(a > b, a, b)


@jit_no_alloc
def _solve_eikonal(x: Vector, y: Vector, z: Vector) -> Vector:
    """Return the upwind distance of each voxel, given its smallest neighbor along each axis."""
    low, high = _sort_pair(x, y)
    low, middle = _sort_pair(low, z)
    middle, high = _sort_pair(middle, high)
    # Relative to the lowest neighbor, which keeps float32 precise.
    middle -= low
    high -= low
    step = select_lanes(middle < 1, (middle + compute_square_roots(2 - middle * middle)) / 2, 1)
    total = middle + high
    root = compute_square_roots(total * total - 3 * (middle * middle + high * high - 1))
    return low + select_lanes(step > high, (total + root) / 3, step)


def compute_signed_distance(values: Array) -> Array:
    """Return the float32 distance in voxels to the zero level set of values, with their sign."""
    distances = _initialize_narrow_band(values)
    run_fast_sweeping(distances)
    return distances
