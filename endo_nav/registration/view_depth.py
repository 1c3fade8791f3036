"""How far a camera's optical axis runs in the CT before it meets tissue.

Along a passage that is several times the mapped wall's depth, which magnifies an axis error.
"""

import numpy as np

from endo_nav.geometry.voxel_grid import VoxelGrid
from endo_nav.registration.sdf_alignment import SdfGrid, interpolate_sdf
from endo_nav.runtime.arrays import Array
from endo_nav.runtime.jit import jit_with_gil

MAX_VIEW_DEPTH_MM = 80.0
# The true axis lies within a cone around the estimated one, whose angle follows its uncertainty.
_CONE_SIGMAS = 3.5
_CONE_TANGENT_RANGE = (0.06, 0.1)
_CONE_DIRECTIONS = np.append(np.exp(2j * np.pi * np.arange(8) / 8), 0)
_GRAZING_DEPTH_MM = 0.3  # A ray that enters the wall by less may really pass it.
_MIN_STEP_MM = 1.0
_START_DEPTH_MM = 2.0  # The endoscope pushes nearer tissue aside.


@jit_with_gil
def _trace_cones(sdf: SdfGrid, poses: Array, tangents: Array, wall_mm: float) -> Array:
    depths_mm = np.zeros(len(poses))
    for index, T in enumerate(poses):
        for direction in _CONE_DIRECTIONS:
            u = tangents[index] * direction.real
            v = tangents[index] * direction.imag
            depth_mm = _START_DEPTH_MM
            while depth_mm < MAX_VIEW_DEPTH_MM:
                x = 1000 * T[0, 3] + depth_mm * (u * T[0, 0] + v * T[0, 1] + T[0, 2])
                y = 1000 * T[1, 3] + depth_mm * (u * T[1, 0] + v * T[1, 1] + T[1, 2])
                z = 1000 * T[2, 3] + depth_mm * (u * T[2, 0] + v * T[2, 1] + T[2, 2])
                distance_mm = interpolate_sdf(sdf, x, y, z) - wall_mm
                if not distance_mm > 0:
                    break
                depth_mm += max(distance_mm, _MIN_STEP_MM)
            depths_mm[index] = max(depths_mm[index], min(depth_mm, MAX_VIEW_DEPTH_MM))
    return depths_mm


def measure_view_depths_mm(
    sdf_mm: VoxelGrid | None,
    poses: Array,
    surface_offset_mm: float = 0.0,
    axis_sigmas: Array | float = 0.0,
) -> Array:
    """Return an upper bound for each of the (n, 4, 4) T_ct_camera, by sphere tracing.

    axis_sigmas are in radians. Without sdf_mm, or with a pose that is not finite, the bound is
    MAX_VIEW_DEPTH_MM.
    """
    if sdf_mm is None or not np.isfinite(poses).all():
        return np.full(len(poses), MAX_VIEW_DEPTH_MM)
    sdf = SdfGrid.from_voxel_grid(sdf_mm)
    tangents = np.full(len(poses), _CONE_SIGMAS * axis_sigmas, float).clip(*_CONE_TANGENT_RANGE)
    return _trace_cones(
        sdf, np.ascontiguousarray(poses), tangents, surface_offset_mm - _GRAZING_DEPTH_MM
    )
