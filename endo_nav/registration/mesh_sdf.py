"""The signed distance field of a surface mesh, which need not be watertight."""

import numpy as np

from endo_nav.geometry.mesh import Mesh
from endo_nav.geometry.surface_query import SurfaceQuery
from endo_nav.geometry.voxel_grid import MAX_DISTANCE_VOX, VoxelGrid, run_fast_sweeping
from endo_nav.runtime.arrays import Array

_BAND_VOX = 1.1
# Next to an edge or a border, one triangle's normal may give the wrong sign.
_MIN_NORMAL_COSINE = 0.7
_ROUNDING_VOX = 0.1  # of a single-precision closest point on a long triangle
_CHILD_OFFSETS = np.argwhere(np.ones((2, 2, 2)))


def _find_band_candidates(query: SurfaceQuery, grid: VoxelGrid) -> Array:
    """Return (n, 3) voxel indices that include the narrow band, by octree subdivision."""
    indices = 8 * np.argwhere(np.ones(np.array(grid.values.shape) // 8 + 1))
    for cell_size in (8, 4, 2):
        half_extent = (cell_size - 1) / 2
        distances = query.compute_distances(grid.convert_indices_to_points(indices + half_extent))
        indices = indices[distances / grid.spacing <= _BAND_VOX + np.sqrt(3) * half_extent]
        indices = (indices[:, None] + _CHILD_OFFSETS * (cell_size // 2)).reshape(-1, 3)
    return indices[(indices < grid.values.shape).all(1)]


def compute_mesh_sdf(mesh: Mesh, bounds: Array, spacing: float) -> VoxelGrid:
    """Return the SDF within the (2, 3) bounds. It is positive in air, for either face winding."""
    shape = (np.ptp(bounds, axis=0) / spacing).astype(int) + 1
    grid = VoxelGrid(np.full(shape, -MAX_DISTANCE_VOX, np.float32), bounds[0], spacing)
    query = SurfaceQuery(mesh)
    indices = _find_band_candidates(query, grid)
    points = grid.convert_indices_to_points(indices)
    closest_points, normals = query.find_closest_points(points)
    offsets_vox = (points - closest_points) / spacing
    distances_vox = np.linalg.norm(offsets_vox, axis=1)
    projections_vox = np.sum(offsets_vox * normals, axis=1)
    has_sign = np.abs(projections_vox) > _MIN_NORMAL_COSINE * distances_vox - _ROUNDING_VOX
    band_mask = (distances_vox <= _BAND_VOX) & has_sign
    values = grid.values
    values[tuple(indices[band_mask].T)] = projections_vox[band_mask]
    run_fast_sweeping(values)
    # A head has less air than tissue.
    near_mask = np.abs(values) < MAX_DISTANCE_VOX
    if np.count_nonzero(values > 0) > np.count_nonzero(near_mask) / 2:
        values = -values
    values = np.where(near_mask, values, -MAX_DISTANCE_VOX) * np.float32(spacing)
    return VoxelGrid(values, grid.origin, spacing)
