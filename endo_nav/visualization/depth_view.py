"""A depth map and its uncertainty as an image."""

import cv2
import numpy as np

from endo_nav.geometry.frames import DepthMap
from endo_nav.runtime.arrays import Array
from endo_nav.visualization.colors import make_heat_map
from endo_nav.visualization.drawing import draw_label

_PANEL_SIZE_PX = 256
_LOG_DEPTH_RANGE = 2.5
_MAX_RELATIVE_SIGMA = 0.3


def draw_depth_view(depth_map: DepthMap) -> Array:
    """Draw the depth (red is near) beside its relative standard deviation (red is high)."""
    valid_mask = depth_map.depth > 0
    depth = np.where(valid_mask, depth_map.depth, 1)
    median_depth = np.median(depth[valid_mask]) if valid_mask.any() else 1
    panels = [
        make_heat_map(0.5 - np.log(depth / median_depth) / _LOG_DEPTH_RANGE, valid_mask),
        make_heat_map(depth_map.sigma / depth / _MAX_RELATIVE_SIGMA, valid_mask),
    ]
    image = np.asarray(cv2.resize(np.hstack(panels), (2 * _PANEL_SIZE_PX, _PANEL_SIZE_PX)))
    draw_label(image, "Depth", (5, 15), 15)
    draw_label(image, "Uncertainty", (_PANEL_SIZE_PX + 5, 15), 15)
    return image
