"""The display's palette, and color maps. All colors are RGB bytes."""

import cv2
import numpy as np

from endo_nav.runtime.arrays import Array

type Color = tuple[int, int, int]

BLACK: Color = (0, 0, 0)
WHITE: Color = (255, 255, 255)
PANEL_COLOR: Color = (17, 20, 26)
BORDER_COLOR: Color = (52, 58, 70)
TEXT_COLOR: Color = (236, 239, 244)
SECONDARY_TEXT_COLOR: Color = (158, 168, 184)
# The three levels also differ in luminance, so they can be told apart without color vision.
OK_COLOR: Color = (8, 66, 44)
WARN_COLOR: Color = (255, 190, 30)
ERROR_COLOR: Color = (208, 24, 36)
SCOPE_COLOR: Color = (90, 255, 150)
TOOL_COLOR: Color = (255, 255, 255)
TARGET_COLOR: Color = (70, 225, 255)
CROSSHAIR_COLOR: Color = (60, 190, 120)
SURFACE_COLOR: Color = (255, 90, 70)
# None is close to the red of mucosa or to a color above.
STRUCTURE_COLORS: tuple[Color, ...] = (
    (255, 226, 50),
    (80, 150, 255),
    (214, 130, 255),
    (170, 230, 60),
    (255, 160, 40),
    (0, 205, 175),
)
SIGNED_DISTANCE_LIMIT_MM = 2.0


def get_region_color(region_index: int, is_target: bool) -> Color:
    return TARGET_COLOR if is_target else STRUCTURE_COLORS[region_index % len(STRUCTURE_COLORS)]


def _interpolate_colors(values: Array, knots: tuple[float, ...], colors: list[Color]) -> Array:
    channels = [np.interp(values, knots, channel) for channel in np.transpose(colors)]
    return np.stack(channels, axis=-1).astype(np.uint8)


def map_distances_to_colors(distances_mm: Array) -> Array:
    """Green at 0 mm, yellow at 1 mm, red from 2 mm."""
    colors = [(40, 200, 90), (250, 220, 40), (240, 40, 40)]
    return _interpolate_colors(distances_mm, (0, 1, 2), colors)


def map_signed_distances_to_colors(distances_mm: Array) -> Array:
    """Blue at -SIGNED_DISTANCE_LIMIT_MM, light gray at 0, red at +SIGNED_DISTANCE_LIMIT_MM."""
    knots = (-SIGNED_DISTANCE_LIMIT_MM, 0, SIGNED_DISTANCE_LIMIT_MM)
    return _interpolate_colors(distances_mm, knots, [(59, 76, 192), (221, 221, 221), (180, 4, 38)])


def make_heat_map(values: Array, valid_mask: Array) -> Array:
    """Map values (h, w) from 0 to 1 to Turbo; black where valid_mask is false."""
    colors = cv2.applyColorMap((255 * values.clip(0, 1)).astype(np.uint8), cv2.COLORMAP_TURBO)
    return np.asarray(colors[..., ::-1] * valid_mask[..., None])
