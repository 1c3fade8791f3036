"""The mask of rectified pixels that show the scene, estimated online."""

import cv2
import numpy as np

from endo_nav.config.options.ingest import IngestOptions
from endo_nav.ingest.field_stop import compute_brightness, find_largest_contour
from endo_nav.runtime.arrays import Array

_MIN_MOTION_LEVELS = 3


def _fill_largest_region(foreground_mask: Array) -> Array:
    """Return the largest region of `foreground_mask`, without holes and eroded by two pixels."""
    region: Array = np.zeros(foreground_mask.shape, np.uint8)
    if (contour := find_largest_contour(foreground_mask)) is not None:
        cv2.fillPoly(region, [contour], 1)
    return cv2.erode(region, np.ones((5, 5), np.uint8)) > 0


class ValidPixelMask:
    """Excludes borders, which are never bright, and overlay text, whose edges never move."""

    def __init__(
        self, field_mask: Array, foreground_threshold: float, options: IngestOptions
    ) -> None:
        """`field_mask` is (size, size) bool: the pixels that map inside the field stop."""
        self._field_mask = field_mask
        self._foreground_threshold = foreground_threshold
        self._options = options
        self._foreground_mask = np.zeros_like(field_mask)
        self._scene_mask: Array = np.zeros_like(field_mask)
        self._edge_counts: Array = np.zeros(field_mask.shape, np.uint8)
        self._previous_brightness: Array = np.zeros(field_mask.shape, np.uint8)
        self._frame_count = 0
        self._valid_mask = np.zeros_like(field_mask)

    def update_mask(self, image: Array) -> Array:
        """Add a rectified RGB image and return the current (size, size) bool mask."""
        self._frame_count += 1
        interval = self._options.mask_interval_frames
        if self._frame_count > interval and self._frame_count % interval:
            return self._valid_mask
        brightness = compute_brightness(image)
        foreground_mask = (brightness > self._foreground_threshold) & self._field_mask
        if (foreground_mask & ~self._foreground_mask).any():
            self._foreground_mask |= foreground_mask
            self._scene_mask = _fill_largest_region(self._foreground_mask)
        difference = cv2.absdiff(brightness, self._previous_brightness)
        if cv2.mean(difference, self._field_mask.view(np.uint8))[0] > _MIN_MOTION_LEVELS:
            self._count_static_edges(brightness)
        text_mask = (self._edge_counts >= self._options.text_sample_count) & self._scene_mask
        dilated_text_mask = cv2.dilate(text_mask.view(np.uint8), np.ones((9, 9), np.uint8))
        self._valid_mask = self._scene_mask & (dilated_text_mask == 0)
        return self._valid_mask

    def _count_static_edges(self, brightness: Array) -> None:
        """Increment the count of each pixel on a strong edge, and halve the other counts."""
        gradient = cv2.morphologyEx(brightness, cv2.MORPH_GRADIENT, np.ones((2, 2), np.uint8))
        self._edge_counts = np.where(
            gradient > self._options.text_contrast_levels,
            np.minimum(self._edge_counts, 2 * self._options.text_sample_count) + 1,
            self._edge_counts >> 1,
        )
        self._previous_brightness = brightness
