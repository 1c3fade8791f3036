"""Removal of what a video processor draws beside the scene, which can name the patient."""

import cv2
import numpy as np

from endo_nav.ingest.field_stop import (
    compute_brightness,
    compute_foreground_threshold,
    find_largest_contour,
)
from endo_nav.runtime.arrays import Array

_DETECTION_WIDTH_PX = 480  # At this width, `find_largest_contour` removes the strokes of text.


def mask_border(image: Array) -> Array:
    """Return an RGB image that is black outside the convex hull of its largest bright region.

    It needs no calibration and keeps the pixel coordinates. Text on the scene itself remains.
    """
    height, width = image.shape[:2]
    size = _DETECTION_WIDTH_PX, max(1, round(height * _DETECTION_WIDTH_PX / width))
    brightness = compute_brightness(cv2.resize(image, size, interpolation=cv2.INTER_AREA))
    contour = find_largest_contour(brightness > compute_foreground_threshold(brightness))
    mask = np.zeros(brightness.shape, np.uint8)
    if contour is not None:
        cv2.fillConvexPoly(mask, cv2.convexHull(contour), 1)
    return np.asarray(image * cv2.resize(mask, (width, height))[..., None])
