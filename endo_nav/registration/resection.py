"""Removed tissue: what the CT shows as tissue and the registered map shows as air, in LPS mm."""

import numpy as np
from scipy import ndimage
from scipy.spatial import KDTree

from endo_nav.config.options.fusion import FusionOptions
from endo_nav.geometry.mesh import Mesh
from endo_nav.geometry.surface_query import SurfaceQuery
from endo_nav.geometry.voxel_grid import VoxelGrid
from endo_nav.runtime.arrays import Array

OBSERVED_LABEL = 1
UNOBSERVED_LABEL = 2
_CONNECTIVITY = np.ones((3, 3, 3), bool)


def compute_volume_ml(labels: VoxelGrid, label: int) -> float:
    return float(np.count_nonzero(labels.values == label) * labels.spacing**3 / 1000)


def _find_observed_resection(
    sdf_mm: VoxelGrid,
    air_mask: Array,
    watertight: SurfaceQuery,
    min_depth_mm: float,
    min_seed_mm3: float,
) -> Array:
    """Apply hysteresis to the CT's tissue within air_mask.

    Registration error and decongestion leave a thin layer of it everywhere. A seed is a voxel that
    is deep in the CT's tissue or, for a thin septum, deep in the observed air.
    """
    difference_mask = air_mask & (sdf_mm.values <= 0)
    if not difference_mask.any():
        return difference_mask
    points_mm = sdf_mm.convert_indices_to_points(np.argwhere(difference_mask))
    depths_mm = np.maximum(watertight.compute_distances(points_mm), -sdf_mm.values[difference_mask])
    seed_mask = np.zeros_like(difference_mask)
    seed_mask[difference_mask] = depths_mm > min_depth_mm
    if not seed_mask.any():
        return seed_mask
    labels = ndimage.label(seed_mask, _CONNECTIVITY)[0]
    volumes_mm3 = np.bincount(labels.ravel()) * sdf_mm.spacing**3
    seed_mask &= volumes_mm3[labels] >= min_seed_mm3
    step_count = max(round(min_depth_mm / sdf_mm.spacing), 1)
    return ndimage.binary_dilation(seed_mask, _CONNECTIVITY, step_count, difference_mask)


def _estimate_unobserved_resection(
    sdf_mm: VoxelGrid, observed_mask: Array, closing_points_mm: Array, radii_mm: Array
) -> Array:
    """Continue the cavity into each opening in its observed wall, by the opening's half width.

    closing_points_mm lie on the watertight mesh, and radii_mm are their distances to the observed
    mesh. The result is the union of those balls, which never cross an observed wall.
    """
    mask = np.zeros_like(observed_mask)
    cavity = KDTree(sdf_mm.convert_indices_to_points(np.argwhere(observed_mask)))
    is_adjacent = np.isfinite(
        cavity.query(closing_points_mm, distance_upper_bound=sdf_mm.spacing)[0]
    )
    centers_vox = sdf_mm.convert_points_to_indices(closing_points_mm[is_adjacent])
    for center, radius in zip(centers_vox, radii_mm[is_adjacent] / sdf_mm.spacing, strict=True):
        start = np.ceil(center - radius).clip(0, mask.shape).astype(int)
        stop = np.ceil(center + radius).clip(start, mask.shape).astype(int)
        box = tuple(map(slice, start, stop))
        x, y, z = np.ogrid[box]
        mask[box] |= (x - center[0]) ** 2 + (y - center[1]) ** 2 + (z - center[2]) ** 2 < radius**2
    return mask


def find_resection(
    sdf_mm: VoxelGrid,
    mesh_mm: Mesh,
    watertight_mesh_mm: Mesh,
    viewing_depth_mm: float,
    options: FusionOptions,
) -> VoxelGrid:
    """Return 0, OBSERVED_LABEL or UNOBSERVED_LABEL for each voxel of the CT's sdf_mm."""
    labels = np.zeros(sdf_mm.values.shape, np.uint8)
    resection = VoxelGrid(labels, sdf_mm.origin, sdf_mm.spacing)
    vertices_vox = sdf_mm.convert_points_to_indices(watertight_mesh_mm.vertices)
    margin_vox = options.max_resection_extension_mm / sdf_mm.spacing + 1
    start = (vertices_vox.min(0) - margin_vox).clip(0, labels.shape).astype(int)
    stop = (vertices_vox.max(0) + margin_vox).clip(0, labels.shape).astype(int)
    box = tuple(map(slice, start, stop))
    region = VoxelGrid(sdf_mm.values[box], sdf_mm.convert_indices_to_points(start), sdf_mm.spacing)
    if region.values.size == 0:
        return resection
    watertight = SurfaceQuery(watertight_mesh_mm)
    air_mask = watertight.compute_occupancy(region)
    # The surface's error grows with the distance from which it was seen.
    min_depth_mm = max(
        options.min_resection_depth_mm, options.min_resection_depth_ratio * viewing_depth_mm
    )
    scale = min_depth_mm / options.min_resection_depth_mm
    min_seed_mm3 = options.min_resection_seed_mm3 * scale**3
    observed_mask = _find_observed_resection(
        region, air_mask, watertight, min_depth_mm, min_seed_mm3
    )
    if observed_mask.any():
        points_mm = watertight_mesh_mm.vertices
        radii_mm = SurfaceQuery(mesh_mm).compute_distances(points_mm)
        radii_mm = radii_mm.clip(max=options.max_resection_extension_mm)
        mask = _estimate_unobserved_resection(region, observed_mask, points_mm, radii_mm)
        labels[box][mask & ~air_mask & (region.values <= 0)] = UNOBSERVED_LABEL
        labels[box][observed_mask] = OBSERVED_LABEL
    return resection
