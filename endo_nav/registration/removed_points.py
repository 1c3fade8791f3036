"""Which map points lie on the wall of a surgical cavity, where the CT shows tissue.

Surgery only removes tissue, so a surface behind the CT's wall is plausible, and one in front of it
is not. A misplaced map has points on both sides; a cavity has them behind the wall only.
"""

import numpy as np
from scipy.ndimage import maximum_filter1d, uniform_filter1d
from scipy.spatial import KDTree

from endo_nav.config.options.registration import RegistrationOptions
from endo_nav.geometry.voxel_grid import VoxelGrid
from endo_nav.runtime.arrays import Array

_SMOOTHING_KEYFRAME_COUNT = 5
# Drift accumulates, so surface in the air also discredits the keyframes around its own.
_VIOLATION_KEYFRAME_COUNT = 11
_NEIGHBOR_COUNT = 12
_MIN_DEEP_NEIGHBOR_COUNT = 8
_MAX_QUERY_COUNT = 1000


def find_removed_points(
    sdf_mm: VoxelGrid, points_mm: Array, host_indices: Array, options: RegistrationOptions
) -> Array:
    """Return the mask of the (n, 3) points on a cavity's wall or at its rim."""
    distances_mm = sdf_mm.interpolate_values(points_mm)
    wall_mask = np.abs(distances_mm) < options.min_cavity_depth_mm
    if not wall_mask.any():
        return wall_mask
    distances_mm -= np.median(distances_mm[wall_mask])  # Uniform swelling or decongestion.

    def count_by_keyframe(mask: Array) -> Array:
        counts = np.bincount(host_indices, mask)
        return np.asarray(uniform_filter1d(counts, _SMOOTHING_KEYFRAME_COUNT))

    air_counts = count_by_keyframe(distances_mm > options.max_air_distance_mm)
    point_counts = count_by_keyframe(np.ones(len(points_mm)))
    is_violated = maximum_filter1d(
        air_counts > options.max_air_point_ratio * point_counts + 1e-6, _VIOLATION_KEYFRAME_COUNT
    )
    eligible_mask = ~is_violated[host_indices]
    deep_mask = eligible_mask & (distances_mm < -options.min_cavity_depth_mm)
    if deep_mask.sum() < _NEIGHBOR_COUNT:
        return np.zeros_like(deep_mask)
    # A cavity's points have others like them as neighbors, which outliers of the depth lack.
    seeds_mm = points_mm[deep_mask][:: 1 + deep_mask.sum() // _MAX_QUERY_COUNT]
    radius_mm = options.cavity_rim_mm
    neighbor_indices = KDTree(points_mm).query(seeds_mm, _NEIGHBOR_COUNT, 0, 2, 2 * radius_mm)[1]
    deep_counts = np.append(deep_mask, False)[neighbor_indices].sum(axis=1)
    seeds = KDTree(seeds_mm[deep_counts >= _MIN_DEEP_NEIGHBOR_COUNT])
    is_near_seed = np.isfinite(seeds.query(points_mm, distance_upper_bound=radius_mm)[0])
    return np.asarray(eligible_mask & is_near_seed)
