"""Cross-sectional areas of two surfaces, in planes across the endoscope's path."""

from dataclasses import dataclass

import numpy as np
from scipy.ndimage import gaussian_filter1d

from endo_nav.geometry.surface_query import SurfaceQuery
from endo_nav.geometry.transforms import make_look_at_pose
from endo_nav.runtime.arrays import Array
from endo_nav.runtime.errors import NoResultError

_MAX_PLANE_COUNT = 50
_MIN_PLANE_COUNT = 3
_RADIAL_RAY_COUNT = 180
# A hit this much farther than the watertight surface has passed through a hole in the mesh.
_MAX_RANGE_RATIO = 1.3


@dataclass(frozen=True)
class SurfacePair:
    """A surface as it was observed, and closed. For a CT, both are the same."""

    observed: SurfaceQuery
    watertight: SurfaceQuery


@dataclass(frozen=True)
class CrossSections:
    times_s: Array  # (n,)
    planes: Array  # (n, 4, 4) poses whose z axis is the normal
    observed_ratios: Array  # (n,) fraction of the rays that hit both observed surfaces
    areas: Array  # (n, 2) swept by those rays, on the first surface and on the second
    closed_areas: Array  # (n, 2) swept by all rays on the watertight surfaces; NaN if one misses


def compute_section_planes(poses: Array) -> tuple[Array, Array]:
    """Return indices into poses, and the planes there, from the shallowest pose to the deepest."""
    positions = gaussian_filter1d(poses[:, :3, 3], 5, axis=0, mode="nearest")
    depths = positions @ poses[:, :3, 2].mean(0)
    start = int(depths.argmin())
    stop = int(depths.argmax())
    indices = np.arange(start, stop, 1 if stop > start else -1)
    if len(indices):
        max_depths = np.maximum.accumulate(depths[indices])
        plane_depths = np.linspace(max_depths[0], max_depths[-1], _MAX_PLANE_COUNT)
        indices = indices[np.unique(np.searchsorted(max_depths, plane_depths))]
    if len(indices) < _MIN_PLANE_COUNT:
        raise NoResultError(
            f"the trajectory gives {len(indices)} cross-sections, and {_MIN_PLANE_COUNT} are "
            "required: advance the endoscope further"
        )
    tangents = gaussian_filter1d(np.gradient(positions[indices], axis=0), 2, axis=0)
    planes = [
        make_look_at_pose(pose[:3, 3], tangent, pose[:3, 1])
        for pose, tangent in zip(poses[indices], tangents, strict=True)
    ]
    return indices, np.array(planes)


def cast_radial_rays(surface: SurfaceQuery, planes: Array) -> Array:
    """Return the (n, rays) ranges in the xy plane of (n, 4, 4) poses; infinite without a hit."""
    angles = np.linspace(0, 2 * np.pi, _RADIAL_RAY_COUNT, endpoint=False)
    directions = np.c_[np.cos(angles), np.sin(angles)] @ planes[:, :3, :2].swapaxes(1, 2)
    return surface.cast_rays(planes[:, None, :3, 3], directions)


def compute_swept_area(ranges: Array) -> Array:
    """Return the area of the circular sectors with (..., rays) radii."""
    return np.asarray(np.sum(ranges**2, axis=-1) * np.pi / _RADIAL_RAY_COUNT)


def measure_cross_sections(
    times_s: Array, poses: Array, surfaces: tuple[SurfacePair, SurfacePair]
) -> CrossSections:
    indices, planes = compute_section_planes(poses)
    ranges = np.stack([cast_radial_rays(pair.observed, planes) for pair in surfaces], 1)
    closed_ranges = np.stack([cast_radial_rays(pair.watertight, planes) for pair in surfaces], 1)
    observed_mask = (ranges < _MAX_RANGE_RATIO * closed_ranges).all(1)
    closed_areas = compute_swept_area(closed_ranges)
    return CrossSections(
        times_s[indices],
        planes,
        observed_mask.mean(1),
        compute_swept_area(np.where(observed_mask[:, None], ranges, 0)),
        np.where(np.isfinite(closed_areas), closed_areas, np.nan),
    )
