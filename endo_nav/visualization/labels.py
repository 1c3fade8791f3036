"""Labels with leader lines, laid out so that none overlaps another label or a marker."""

from collections.abc import Sequence
from dataclasses import dataclass

import cv2
import numpy as np

from endo_nav.runtime.arrays import Array
from endo_nav.visualization.colors import BLACK, ERROR_COLOR, WHITE, Color
from endo_nav.visualization.drawing import (
    BOLD,
    darken_box,
    draw_lines,
    draw_text,
    measure_text_width,
    shorten_text,
)

_FONT_SIZE_PX = 27
_HEIGHT_PX = 44
_PADDING_PX = 16
_MAX_NAME_WIDTH_PX = 330
_MARGIN_PX = 8
_IMAGE_MARGIN_PX = 20
_MARKER_RADIUS_PX = 20
# Offsets from the anchor to the near end of a label, in order of preference.
_OFFSETS_PX = np.array(
    [(x, y * step) for step in (52, 108, 164, 220, 276, 332) for y in (-1, 1) for x in (44, -44)]
)


@dataclass(frozen=True)
class Label:
    key: str  # identifies the label from one frame to the next
    name: str
    value: str
    anchor: Array  # (2,) pixel
    color: Color
    marker_radius_px: float  # the leader line starts this far from the anchor
    is_alert: bool = False

    @property
    def text(self) -> str:
        return f"{shorten_text(self.name, _MAX_NAME_WIDTH_PX, _FONT_SIZE_PX, BOLD)}  {self.value}"


class LabelLayout:
    """Keeps each label's offset from the previous frame while it is free, to avoid flicker."""

    def __init__(self, image_size_px: int, reserved_boxes: Array) -> None:
        """reserved_boxes (n, 4) are left, top, right and bottom of areas that stay free."""
        self._image_size_px = image_size_px
        self._reserved_boxes = reserved_boxes
        self._offset_indices: dict[str, int] = {}

    def arrange_labels(self, labels: Sequence[Label]) -> list[tuple[Label, Array]]:
        """Return each label that fits with its box. Earlier labels have priority."""
        anchors = np.reshape([label.anchor for label in labels], (-1, 2))
        marker_boxes = np.hstack([anchors - _MARKER_RADIUS_PX, anchors + _MARKER_RADIUS_PX])
        occupied_boxes = np.vstack([self._reserved_boxes, marker_boxes])
        previous_indices = self._offset_indices
        self._offset_indices = {}
        arranged = []
        for label in labels:
            width = measure_text_width(label.text, _FONT_SIZE_PX, BOLD) + 2 * _PADDING_PX
            corners = label.anchor + _OFFSETS_PX - (0, _HEIGHT_PX / 2)
            corners[:, 0] -= width * (_OFFSETS_PX[:, 0] < 0)
            size = np.array([width, _HEIGHT_PX])
            corners = corners.clip(
                _IMAGE_MARGIN_PX, self._image_size_px - _IMAGE_MARGIN_PX - size
            ).astype(int)
            boxes = np.hstack([corners, corners + size])
            overlaps = (boxes[:, None, :2] < occupied_boxes[:, 2:] + _MARGIN_PX) & (
                boxes[:, None, 2:] > occupied_boxes[:, :2] - _MARGIN_PX
            )
            free_mask = ~overlaps.all(axis=2).any(axis=1)
            index = previous_indices.get(label.key, 0)
            if not free_mask[index]:
                index = int(free_mask.argmax())
            if free_mask[index]:
                self._offset_indices[label.key] = index
                occupied_boxes = np.vstack([occupied_boxes, boxes[index]])
                arranged.append((label, boxes[index]))
        return arranged

    def draw_labels(self, image: Array, labels: Sequence[Label]) -> None:
        arranged = self.arrange_labels(labels)
        for label, box in arranged:
            direction = label.anchor.clip(box[:2], box[2:]) - label.anchor
            start_fraction = label.marker_radius_px / np.linalg.norm(direction)
            leader = label.anchor + np.array([[[start_fraction], [1]]]) * direction
            draw_lines(image, leader, BLACK, 4)
            draw_lines(image, leader, label.color, 2)
        for label, box in arranged:
            left, top, right, bottom = box.tolist()
            if label.is_alert:
                cv2.rectangle(image, (left, top), (right - 1, bottom - 1), ERROR_COLOR, -1)
            else:
                darken_box(image, left, top, right, bottom)
            image[top:bottom, left : left + 6] = label.color
            position = left + _PADDING_PX + 2, bottom - 13
            draw_text(image, label.text, position, _FONT_SIZE_PX, WHITE, BOLD)
