"""The 1920x1080 navigation display. It draws a GuidanceState and decides nothing."""

from typing import TYPE_CHECKING

import cv2
import numpy as np

from endo_nav.guidance.proximity import ProximityMonitor
from endo_nav.guidance.state import GuidanceState
from endo_nav.guidance.status import StatusLevel, get_banner_status
from endo_nav.runtime.arrays import Array
from endo_nav.visualization import colors
from endo_nav.visualization.drawing import BOLD, draw_label, draw_text
from endo_nav.visualization.endoscope_image import VIDEO_SIZE_PX, EndoscopeImage
from endo_nav.visualization.panels import (
    LEVEL_COLORS,
    draw_status_panel,
    draw_table_panel,
    format_figure,
    make_table_rows,
)
from endo_nav.visualization.slice_renderer import (
    PLANES,
    SLICE_SIZE_PX,
    SliceRenderer,
    get_display_volume,
)
from endo_nav.visualization.video_overlay import VideoOverlay

if TYPE_CHECKING:
    from endo_nav.registration.airway import Airway

DISPLAY_WIDTH_PX, DISPLAY_HEIGHT_PX = 1920, 1080
_STATUS_HEIGHT_PX = DISPLAY_HEIGHT_PX - 2 * SLICE_SIZE_PX
VIDEO_VIEW = np.s_[:, :VIDEO_SIZE_PX]
SLICE_VIEW = np.s_[:, VIDEO_SIZE_PX:]  # the status banner, the slices and the table
STATUS_VIEW = np.s_[:_STATUS_HEIGHT_PX, VIDEO_SIZE_PX:]
# The coronal, sagittal and axial slices, and the table.
GRID_VIEWS = tuple(
    np.s_[top : top + SLICE_SIZE_PX, left : left + SLICE_SIZE_PX]
    for top in (_STATUS_HEIGHT_PX, _STATUS_HEIGHT_PX + SLICE_SIZE_PX)
    for left in (VIDEO_SIZE_PX, VIDEO_SIZE_PX + SLICE_SIZE_PX)
)
_ALERT_BORDER_PX = 10
_CAPTION_BOXES = np.array([[0, 0, 200, 56], [0, 1020, 230, 1080]])


class NavigationDisplay:
    def __init__(self, proximity_monitor: ProximityMonitor, airway: "Airway | None") -> None:
        self._regions = proximity_monitor.regions
        self._options = proximity_monitor.options
        self._canvas = np.zeros((DISPLAY_HEIGHT_PX, DISPLAY_WIDTH_PX, 3), np.uint8)
        sdf_mm = airway.sdf_mm if airway else None
        self._overlay = VideoOverlay(self._regions, self._options, sdf_mm, _CAPTION_BOXES)
        self._slice_renderer = airway and SliceRenderer(
            get_display_volume(airway), self._options, self._regions
        )
        # What each panel shows now, so that an unchanged panel is not drawn again.
        self._contents: dict[str, object] = {}

    def draw_frame(
        self, image: EndoscopeImage | None, state: GuidanceState, time_s: float | None = None
    ) -> Array:
        """Return RGB bytes (1080, 1920, 3) in a buffer that the next call overwrites."""
        status = get_banner_status(state)
        self._draw_video(image, state, status.level, time_s)
        self._draw_slices(state)
        focus = state.select_focus()
        figure = format_figure(state)
        if self._update_content("status", (status, figure)):
            draw_status_panel(self._canvas[STATUS_VIEW], status, figure)
        rows = make_table_rows(state, self._regions)
        if self._update_content("table", (rows, focus is None)):
            panel = self._canvas[GRID_VIEWS[-1]]
            draw_table_panel(panel, rows)
            if focus and self._slice_renderer:
                legend = (
                    f"Circle on the slices: {self._options.sigma_multiplier:g} x predicted error"
                )
                draw_text(panel, legend, (18, SLICE_SIZE_PX - 12), 15, colors.SECONDARY_TEXT_COLOR)
            _draw_border(panel)
        return self._canvas

    def _update_content(self, panel_name: str, content: object) -> bool:
        """Record the content of a panel, and return whether it has changed."""
        has_changed = self._contents.get(panel_name) != content
        self._contents[panel_name] = content
        return has_changed

    def _draw_video(
        self,
        image: EndoscopeImage | None,
        state: GuidanceState,
        level: StatusLevel,
        time_s: float | None,
    ) -> None:
        panel = self._canvas[VIDEO_VIEW]
        gray = colors.SECONDARY_TEXT_COLOR
        if image is None:
            panel[:] = 0
            draw_text(panel, "No video", (540, 552), 40, gray, alignment="center")
        else:
            self._overlay.draw_video(panel, image, state)
        if level != StatusLevel.OK:
            corner = VIDEO_SIZE_PX - 1, VIDEO_SIZE_PX - 1
            cv2.rectangle(panel, (0, 0), corner, LEVEL_COLORS[level], 2 * _ALERT_BORDER_PX)
        if time_s is not None:
            draw_label(panel, f"{time_s:.2f} s", (26, 44), 22, gray)
        draw_label(panel, "Research software,", (26, 1036), 15, gray)
        draw_label(panel, "not a medical device", (26, 1056), 15, gray)

    def _draw_slices(self, state: GuidanceState) -> None:
        focus = state.select_focus()
        renderer = self._slice_renderer
        is_active = focus is not None and renderer is not None
        if not (self._update_content("slices", is_active) or is_active):
            return
        middle = SLICE_SIZE_PX // 2
        for plane, view in zip(PLANES, GRID_VIEWS, strict=False):
            panel = self._canvas[view]
            if renderer and focus:
                renderer.draw_slice(panel, plane, focus.position_mm, state)
            elif renderer:
                # The middle of the volume, dimmed, so that it cannot be taken for a position.
                renderer.draw_slice(panel, plane, renderer.volume_center_mm)
                panel //= 3
                draw_label(
                    panel, "No position", (middle, middle + 9), 26, weight=BOLD, alignment="center"
                )
            else:
                gray = colors.SECONDARY_TEXT_COLOR
                draw_text(panel, "No CT", (middle, middle + 9), 26, gray, alignment="center")
            _draw_border(panel)


def _draw_border(panel: Array) -> None:
    cv2.rectangle(panel, (0, 0), (SLICE_SIZE_PX - 1, SLICE_SIZE_PX - 1), colors.BORDER_COLOR)
