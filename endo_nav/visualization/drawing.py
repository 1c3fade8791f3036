"""Antialiased text and shapes on RGB images. Positions are (x, y) pixels and may be fractional."""

from functools import lru_cache
from typing import Literal

import cv2
import numpy as np

from endo_nav.runtime.arrays import Array
from endo_nav.visualization.colors import BLACK, TEXT_COLOR, Color

REGULAR, BOLD = 400, 600
_FONT = cv2.FontFace("sans")
_FRACTION_BITS = 4
_MAX_COORDINATE_PX = 1e5
_MAX_TEXT_LENGTH = 200


def _convert_to_fixed_point(pixels: Array) -> Array:
    clipped = np.minimum(np.maximum(pixels, -_MAX_COORDINATE_PX), _MAX_COORDINATE_PX)
    return np.asarray(np.rint(clipped * 2**_FRACTION_BITS), np.int32)


@lru_cache(maxsize=2048)
def measure_text_width(text: str, size_px: int, weight: int = REGULAR) -> int:
    return int(cv2.getTextSize((0, 0), text, (0, 0), _FONT, size_px, weight)[2])


@lru_cache(maxsize=512)
def shorten_text(text: str, max_width_px: int, size_px: int, weight: int = REGULAR) -> str:
    """Return `text` on one line, with an ellipsis for what exceeds max_width_px."""
    text = "".join(char if char.isprintable() else " " for char in text[:_MAX_TEXT_LENGTH])
    while len(text) > 1 and measure_text_width(text, size_px, weight) > max_width_px:
        text = text[:-2] + "…"
    return text


def wrap_text(text: str, max_width_px: int, size_px: int, max_line_count: int) -> list[str]:
    lines: list[str] = []
    for word in text.split():
        if lines and (
            len(lines) == max_line_count
            or measure_text_width(f"{lines[-1]} {word}", size_px) <= max_width_px
        ):
            lines[-1] += f" {word}"
        else:
            lines.append(word)
    return [shorten_text(line, max_width_px, size_px) for line in lines]


def draw_text(
    image: Array,
    text: str,
    position: tuple[float, float],
    size_px: int,
    color: Color = TEXT_COLOR,
    weight: int = REGULAR,
    alignment: Literal["left", "center", "right"] = "left",
) -> None:
    """`position` is on the baseline."""
    fraction = {"left": 0.0, "center": 0.5, "right": 1.0}[alignment]
    x = position[0] - fraction * measure_text_width(text, size_px, weight)
    cv2.putText(image, text, (round(x), round(position[1])), color, _FONT, size_px, weight)


def darken_box(image: Array, left: int, top: int, right: int, bottom: int) -> None:
    """Darken the background of a label."""
    box = image[max(top, 0) : bottom, max(left, 0) : right]
    cv2.convertScaleAbs(box, box, 0.25)


def draw_label(
    image: Array,
    text: str,
    position: tuple[int, int],
    size_px: int,
    color: Color = TEXT_COLOR,
    weight: int = REGULAR,
    alignment: Literal["left", "center", "right"] = "left",
) -> None:
    """Draw text on a darkened box, so that it is legible on any background."""
    width = measure_text_width(text, size_px, weight)
    x, y = position
    x -= {"left": 0, "center": width // 2, "right": width}[alignment]
    darken_box(image, x - 5, y - size_px, x + width + 5, y + size_px // 3)
    draw_text(image, text, (x, y), size_px, color, weight)


def draw_lines(
    image: Array, polylines: Array, color: Color, thickness: int = 2, is_closed: bool = False
) -> None:
    """Draw polylines (n, vertex_count, 2)."""
    if len(polylines):
        points = _convert_to_fixed_point(polylines)
        cv2.polylines(image, points, is_closed, color, thickness, cv2.LINE_AA, _FRACTION_BITS)  # type: ignore[call-overload]


def draw_polygon(image: Array, vertices: Array, color: Color) -> None:
    cv2.fillPoly(image, [_convert_to_fixed_point(vertices)], color, cv2.LINE_AA, _FRACTION_BITS)


def tint_polygons(image: Array, polygons: list[Array], color: Color, opacity: float) -> None:
    """Blend `color` into the inside of the polygons, by the even-odd rule."""
    contours = [np.rint(polygon).clip(0).astype(np.int32) for polygon in polygons]
    left, top, width, height = cv2.boundingRect(np.concatenate(contours))
    box = image[top : top + height, left : left + width]
    mask = np.zeros(box.shape[:2], np.uint8)
    cv2.fillPoly(mask, contours, 1, offset=(-left, -top))
    blend = np.column_stack([(1 - opacity) * np.eye(3), opacity * np.array(color)])
    cv2.copyTo(cv2.transform(box, blend), mask, box)


def draw_circle(
    image: Array, center: Array, radius_px: float, color: Color, thickness: int = 2
) -> None:
    """A thickness of -1 fills the circle."""
    x, y, radius = _convert_to_fixed_point(np.array([*center, radius_px])).tolist()
    cv2.circle(image, (x, y), radius, color, thickness, cv2.LINE_AA, _FRACTION_BITS)


def draw_crosshair(
    image: Array, center: Array, gap_px: float, length_px: float, color: Color, thickness: int = 1
) -> None:
    """Draw four arms from gap_px to length_px around `center`."""
    directions = np.array([[1, 0], [-1, 0], [0, 1], [0, -1]])
    arms = center + directions[:, None] * np.array([gap_px, length_px])[:, None]
    draw_lines(image, arms, color, thickness)


def draw_ring(image: Array, center: Array, radius_px: float, color: Color, is_dashed: bool) -> None:
    """Draw a marker with a dark outline."""
    angles = (np.arange(8)[:, None] + np.linspace(0, 0.45 if is_dashed else 1, 4)) * np.pi / 4
    arcs = center + radius_px * np.stack([np.cos(angles), np.sin(angles)], axis=-1)
    draw_lines(image, arcs, BLACK, 5)
    draw_lines(image, arcs, color, 3)
