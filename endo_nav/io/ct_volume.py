"""A CT as parallel slices with one origin each, so tilt and uneven spacing need no special case."""

from dataclasses import dataclass, field

import numpy as np

from endo_nav.geometry.voxel_grid import VoxelGrid
from endo_nav.runtime.arrays import Array
from endo_nav.runtime.errors import InputError
from endo_nav.runtime.jit import jit_inline, jit_no_alloc

MAX_VOXELS = 1024 * 1024 * 700
OUTSIDE_HU = -2000.0  # Marks positions outside the scanned volume.
MIN_HU = -1100.0
MAX_HU = 4000.0


def validate_voxel_count(count: int) -> None:
    if count > MAX_VOXELS:
        raise InputError(
            f"it has {count / 1e6:.0f} million voxels, "
            f"over the limit of {MAX_VOXELS / 1e6:.0f} million"
        )


@jit_inline
def _interpolate_slice(slices: Array, index: np.uint64, u: float, v: float) -> float:
    """Interpolate bilinearly at column u and row v; NaN from one pixel outside the slice."""
    row_count, column_count = slices.shape[1:]
    if not (-1 < u < column_count and -1 < v < row_count):
        return np.nan
    left = np.uint32(min(int(u), column_count - 2))
    right = np.uint32(left + 1)
    top = np.uint32(min(int(v), row_count - 2))
    bottom = np.uint32(top + 1)
    s = min(max(u - left, 0.0), 1.0)
    t = min(max(v - top, 0.0), 1.0)
    upper = slices[index, top, left] * (1 - s) + slices[index, top, right] * s
    lower = slices[index, bottom, left] * (1 - s) + slices[index, bottom, right] * s
    return float(upper * (1 - t) + lower * t)


@jit_no_alloc
def _resample_slices(
    slices: Array, slice_origins_px: Array, grid_to_slice: Array, output: Array
) -> None:
    """Fill `output` (x, y, z) by bilinear interpolation in slices and linear between them.

    `grid_to_slice` (3, 4) maps a voxel's index to (column, row, offset along the normal), and
    `slice_origins_px` (n, 3) holds each slice's origin in those coordinates. Unsigned indices skip
    Numba's negative index handling.
    """
    T = grid_to_slice
    offsets_mm = slice_origins_px[:, 2]
    upper = 1
    # In this order, both the reads and the writes stay in the cache.
    for j in range(output.shape[1]):
        for k in range(output.shape[2]):
            row_u = T[0, 1] * j + T[0, 2] * k + T[0, 3]
            row_v = T[1, 1] * j + T[1, 2] * k + T[1, 3]
            row_offset = T[2, 1] * j + T[2, 2] * k + T[2, 3]
            previous_offset = upper_weight = np.nan
            for i in range(output.shape[0]):
                offset = row_offset + T[2, 0] * i
                if offset != previous_offset:  # Once a row, for axial or coronal slices.
                    previous_offset = offset
                    while upper > 1 and offsets_mm[upper - 1] > offset:
                        upper -= 1
                    while upper < len(offsets_mm) - 1 and offsets_mm[upper] < offset:
                        upper += 1
                    lower_offset = offsets_mm[upper - 1]
                    upper_weight = (offset - lower_offset) / (offsets_mm[upper] - lower_offset)
                    if not offsets_mm[0] - 1e-3 <= offset <= offsets_mm[-1] + 1e-3:
                        upper_weight = np.nan
                value = 0.0
                for index, weight in (
                    (np.uint64(upper - 1), 1 - upper_weight),
                    (np.uint64(upper), upper_weight),
                ):
                    u = row_u + T[0, 0] * i - slice_origins_px[index, 0]
                    v = row_v + T[1, 0] * i - slice_origins_px[index, 1]
                    value += weight * _interpolate_slice(slices, index, u, v)
                output[i, j, k] = OUTSIDE_HU if np.isnan(value) else max(value, MIN_HU)


@dataclass(frozen=True)
class CtVolume:
    """Slices in the order of their position along the normal. Positions are LPS millimeters."""

    slices: Array  # (slice, row, column) Hounsfield units, int16
    slice_origins_mm: Array  # (slice, 3): the center of each slice's first pixel
    pixel_axes_mm: Array  # (2, 3): the step to the next column, and the step to the next row
    notes: list[str] = field(default_factory=list)

    @property
    def normal(self) -> Array:
        """The unit normal, directed from the first slice to the last."""
        normal = np.cross(*self.pixel_axes_mm)
        sign = np.sign(normal @ (self.slice_origins_mm[-1] - self.slice_origins_mm[0]))
        return np.asarray(normal / np.linalg.norm(normal) * sign)

    @property
    def slice_offsets_mm(self) -> Array:
        """Each slice's position along `normal`, in ascending order."""
        return np.asarray(self.slice_origins_mm @ self.normal)

    def compute_bounds(self) -> Array:
        """Return the (2, 3) lower and upper corners of the axis-aligned bounding box."""
        extent = self.pixel_axes_mm * (np.array(self.slices.shape[:0:-1])[:, None] - 1)
        corner_offsets = np.array([np.zeros(3), extent[0], extent[1], extent.sum(0)])
        corners = self.slice_origins_mm + corner_offsets[:, None]
        return np.array([corners.min((0, 1)), corners.max((0, 1))])

    def resample_region(self, bounds_mm: Array, spacing_mm: float) -> VoxelGrid:
        """Resample the part of the (2, 3) box `bounds_mm` that the volume's bounds contain."""
        lower, upper = np.clip(bounds_mm, *self.compute_bounds())
        values = np.empty(((upper - lower) / spacing_mm + 1.001).astype(int), np.float32)
        lps_to_slice = np.linalg.inv(np.stack([*self.pixel_axes_mm, self.normal], axis=1))
        grid_to_slice = lps_to_slice @ np.c_[spacing_mm * np.eye(3), lower]
        _resample_slices(self.slices, self.slice_origins_mm @ lps_to_slice.T, grid_to_slice, values)
        return VoxelGrid(values, lower, spacing_mm)
