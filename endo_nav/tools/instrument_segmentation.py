"""The achromatic region of an instrument's shaft in the endoscope's image."""

from dataclasses import dataclass
from functools import lru_cache

import cv2
import numpy as np

from endo_nav.geometry.camera import PinholeCamera
from endo_nav.geometry.frames import Frame
from endo_nav.runtime.arrays import Array, subsample_uniformly
from endo_nav.tools.rays import normalize_vectors

_MASK_SIZE_PX = 96
_MAX_SATURATION_RATIO = 0.62  # of steel, relative to the upper quartile of the image
_MIN_SHARP_SATURATION_STEP = 0.11  # across three pixels, in the same unit
_MIN_AREA_RATIO = 0.01
_MAX_AREA_RATIO = 0.5
_MAX_RAY_COUNT = 24


@dataclass(frozen=True)
class InstrumentRegion:
    """An achromatic region that enters the field of view from its border. Rays are unit vectors."""

    rays: Array  # (n, 3), a sample of the region
    apex_ray: Array  # (3,) farthest from entry_ray
    entry_ray: Array  # (3,) through the middle of the border crossing
    entry_half_angle_rad: float
    has_sharp_boundary: bool = True  # pale tissue and shadows usually fade into their surroundings


@lru_cache(maxsize=2)
def _make_unit_rays(camera: PinholeCamera) -> Array:
    return normalize_vectors(camera.resize_to(_MASK_SIZE_PX).make_ray_grid())


def segment_instrument(frame: Frame) -> InstrumentRegion | None:
    """Return the largest region that is much less red than the mucosa and reaches the border."""
    image, field_mask = frame.resize_frame(_MASK_SIZE_PX)
    if not field_mask.any():
        return None
    red, _, blue = np.moveaxis(image.astype(np.float32), -1, 0)
    # The offset keeps dark pixels, whose color is noise, from counting as achromatic.
    saturation = (red - blue + 6) / (red + blue + 6)
    field_saturation = np.sort(saturation[field_mask])
    tissue_saturation = field_saturation[3 * len(field_saturation) // 4]
    threshold = _MAX_SATURATION_RATIO * tissue_saturation
    kernel = np.ones((3, 3), np.uint8)
    mask = ((saturation < threshold) & field_mask).astype(np.uint8)
    labels = cv2.connectedComponents(cv2.morphologyEx(mask, cv2.MORPH_OPEN, kernel))[1].astype(int)
    interior = cv2.erode(field_mask.astype(np.uint8), kernel, iterations=2, borderValue=0) > 0
    border = field_mask & ~interior
    areas = np.bincount(labels.ravel()) / field_mask.sum()
    border_labels = [label for label in np.unique(labels[border]) if label]
    label = max(border_labels, key=areas.__getitem__, default=0)
    if not label or not _MIN_AREA_RATIO < areas[label] < _MAX_AREA_RATIO:
        return None
    region = labels == label
    boundary = region & interior & (cv2.erode(region.view(np.uint8), kernel) == 0)
    steps = cv2.morphologyEx(saturation, cv2.MORPH_GRADIENT, kernel)[boundary]
    sharp_count = np.sum(steps > _MIN_SHARP_SATURATION_STEP * tissue_saturation)
    rays = _make_unit_rays(frame.camera)
    entry_rays = rays[region & border]
    entry_ray = entry_rays.mean(0) / np.linalg.norm(entry_rays.mean(0))
    region_rays = rays[region]
    return InstrumentRegion(
        subsample_uniformly(region_rays, _MAX_RAY_COUNT).astype(float, order="C"),
        region_rays[np.argmin(region_rays @ entry_ray)],
        entry_ray,
        float(np.arccos(np.min(entry_rays @ entry_ray).clip(0, 0.9999))),
        bool(2 * sharp_count > len(steps)),
    )
