"""The display's two text panels: the status banner, and the distances and instruments."""

from collections.abc import Sequence
from dataclasses import dataclass

import cv2
import numpy as np

from endo_nav.guidance.regions import Region
from endo_nav.guidance.state import GuidanceState, InstrumentState
from endo_nav.guidance.status import BannerStatus, StatusLevel
from endo_nav.runtime.arrays import Array
from endo_nav.visualization import colors
from endo_nav.visualization.colors import Color
from endo_nav.visualization.drawing import (
    BOLD,
    draw_circle,
    draw_lines,
    draw_polygon,
    draw_text,
    measure_text_width,
    shorten_text,
    wrap_text,
)
from endo_nav.visualization.video_overlay import format_distance

LEVEL_COLORS = {
    StatusLevel.OK: colors.OK_COLOR,
    StatusLevel.WARN: colors.WARN_COLOR,
    StatusLevel.ERROR: colors.ERROR_COLOR,
}
_MARGIN_PX = 24
_DETAIL_SIZE_PX = 28
_DETAIL_LINE_COUNT = 2
_SMALL_DETAIL_SIZE_PX = 22
_SMALL_DETAIL_LINE_COUNT = 3
_ROW_HEIGHT_PX = 38
_MAX_ROW_COUNT = 10
_MAX_INSTRUMENT_ROW_COUNT = 4


def _fill_box(box: Array, color: Color) -> None:
    """Faster than NumPy's broadcast of three bytes."""
    cv2.rectangle(box, (0, 0), box.shape[1::-1], color, -1)


def _draw_icon(panel: Array, level: StatusLevel, foreground: Color) -> None:
    """A circle with a check mark, a triangle with an exclamation mark, or an octagon with an X."""
    center = np.array([66.0, 62])
    background = LEVEL_COLORS[level]
    if level == StatusLevel.OK:
        draw_circle(panel, center, 40, foreground, -1)
        strokes = np.array([[(-19, 1), (-6, 15)], [(-6, 15), (19, -14)]])
    elif level == StatusLevel.WARN:
        draw_polygon(panel, center + np.array([(0, -42), (46, 38), (-46, 38)]), foreground)
        strokes = np.array([[(0, -14), (0, 11)], [(0, 26), (0, 26)]])
    else:
        angles = (np.arange(8) + 0.5) * np.pi / 4
        draw_polygon(panel, center + 45 * np.c_[np.cos(angles), np.sin(angles)], foreground)
        strokes = np.array([[(-16, -16), (16, 16)], [(-16, 16), (16, -16)]])
    draw_lines(panel, center + strokes, background, 8)


def _format_detail_lines(
    details: Sequence[str], max_width_px: int, size_px: int, line_count: int
) -> list[str]:
    """Give each detail one line, and the last one all that remain. Count those that do not fit."""
    *first_details, last_detail = details[:line_count]
    lines = [shorten_text(detail, max_width_px, size_px) for detail in first_details]
    if len(details) <= line_count:
        return lines + wrap_text(last_detail, max_width_px, size_px, line_count - len(lines))
    suffix = f"  (+{len(details) - line_count} more)"
    max_width_px -= measure_text_width(suffix, size_px)
    return [*lines, shorten_text(last_detail, max_width_px, size_px) + suffix]


def _draw_details(panel: Array, details: Sequence[str], color: Color) -> None:
    """Use the smaller font only if the larger one would omit text."""
    max_width_px = panel.shape[1] - 2 * _MARGIN_PX
    size_px = _DETAIL_SIZE_PX
    lines = _format_detail_lines(details, max_width_px, size_px, _DETAIL_LINE_COUNT)
    if " ".join(lines).split() != " ".join(details).split():
        size_px = _SMALL_DETAIL_SIZE_PX
        lines = _format_detail_lines(details, max_width_px, size_px, _SMALL_DETAIL_LINE_COUNT)
    for index, line in enumerate(lines):
        draw_text(panel, line, (_MARGIN_PX, 114 + size_px * (1.1 + 1.2 * index)), size_px, color)


def format_figure(state: GuidanceState) -> tuple[str, str]:
    """Return the banner's large number, in mm, and its caption; both are empty without a CT pose.

    During an alert it is the distance, since any number beside NEAR is read as one.
    """
    focus = state.select_focus()
    if focus is None:
        return "", ""
    if not (alerts := state.list_alerts()):
        return f"±{focus.predicted_tre_mm:.1f}", "predicted error"
    instrument, alert = alerts[0]
    caption = "last measured" if alert.is_stale else f"error ±{instrument.predicted_tre_mm:.1f} mm"
    return f"{abs(alert.distance_mm):.1f}", caption


def draw_status_panel(panel: Array, status: BannerStatus, figure: tuple[str, str]) -> None:
    """`figure` is the result of format_figure."""
    foreground = colors.BLACK if status.level == StatusLevel.WARN else colors.WHITE
    _fill_box(panel, LEVEL_COLORS[status.level])
    if status.level == StatusLevel.OK:
        panel = panel[len(panel) // 4 :]  # there are no details, so the headline is centered
    _draw_icon(panel, status.level, foreground)
    right = panel.shape[1] - _MARGIN_PX
    headline_left = 130
    headline_right = right
    number, caption = figure
    if number:
        draw_text(panel, "mm", (right, 76), 28, foreground, BOLD, "right")
        draw_text(panel, number, (right - 58, 76), 66, foreground, BOLD, "right")
        draw_text(panel, caption, (right, 104), 21, foreground, alignment="right")
        headline_right -= 236
    headline = status.headline.removeprefix("Tracking, ").upper()
    size_px = next(
        size_px
        for size_px in (68, 62, 56, 46, 36)
        if measure_text_width(headline, size_px, BOLD) <= headline_right - headline_left
    )
    draw_text(panel, headline, (headline_left, 62 + 0.37 * size_px), size_px, foreground, BOLD)
    max_width_px = right - _MARGIN_PX
    if status.level == StatusLevel.OK:
        return
    _draw_details(panel, status.details, foreground)
    advice = shorten_text(status.advice, max_width_px, 23, BOLD)
    draw_text(panel, advice, (_MARGIN_PX, 225), 23, foreground, BOLD)


@dataclass(frozen=True)
class TableRow:
    name: str
    value: str = ""
    swatch_color: Color | None = None  # None for a heading
    level: StatusLevel = StatusLevel.OK


def _make_instrument_row(instrument: InstrumentState, color: Color) -> TableRow:
    if instrument.T_ct_tip is not None:
        level = StatusLevel.WARN if instrument.is_intermittent else StatusLevel.OK
        return TableRow(instrument.name, f"± {instrument.predicted_tre_mm:.1f} mm", color, level)
    level = StatusLevel.WARN if instrument.is_missing else StatusLevel.OK
    return TableRow(instrument.name, "no CT pose", color, level)


def make_table_rows(state: GuidanceState, regions: Sequence[Region]) -> tuple[TableRow, ...]:
    """List the instruments, then the regions that are nearest the instrument in focus."""
    tools = sorted(state.tools, key=lambda tool: (not tool.is_missing, tool.T_ct_tip is None))
    rows = [TableRow("Instruments"), _make_instrument_row(state.scope, colors.SCOPE_COLOR)]
    rows += [
        _make_instrument_row(tool, colors.TOOL_COLOR)
        for tool in tools[: _MAX_INSTRUMENT_ROW_COUNT - 1]
    ]
    focus = state.select_focus()
    if focus is None or not regions:
        return tuple(rows)
    instrument = focus.instrument
    rows.append(TableRow(f"Distance from {instrument.name} tip"))
    alert_indices = [alert.region_index for alert in instrument.alerts]
    nearest_indices = np.argsort(instrument.distances_mm)[:_MAX_ROW_COUNT].tolist()
    for index in dict.fromkeys(alert_indices + nearest_indices):
        region = regions[index]
        color = colors.get_region_color(index, region.is_target)
        level = StatusLevel.ERROR if index in alert_indices else StatusLevel.OK
        rows.append(
            TableRow(region.label, format_distance(instrument.distances_mm[index]), color, level)
        )
    return tuple(rows[:_MAX_ROW_COUNT])


def draw_table_panel(panel: Array, rows: Sequence[TableRow]) -> None:
    _fill_box(panel, colors.PANEL_COLOR)
    right = panel.shape[1] - 18
    for index, row in enumerate(rows):
        top = 2 + _ROW_HEIGHT_PX * index
        baseline = top + 27
        if row.swatch_color is None:
            heading = shorten_text(row.name, right - 18, 18)
            draw_text(panel, heading, (18, baseline), 18, colors.SECONDARY_TEXT_COLOR)
            panel[top + _ROW_HEIGHT_PX - 3, 18:right] = colors.BORDER_COLOR
            continue
        foreground = colors.BLACK if row.level == StatusLevel.WARN else colors.TEXT_COLOR
        if row.level != StatusLevel.OK:
            _fill_box(panel[top + 1 : top + _ROW_HEIGHT_PX - 1, 8:-8], LEVEL_COLORS[row.level])
        draw_circle(panel, np.array([26, top + 19]), 7, row.swatch_color, -1)
        draw_text(panel, row.value, (right, baseline), 25, foreground, BOLD, "right")
        name_width_px = right - 58 - measure_text_width(row.value, 25, BOLD)
        draw_text(panel, shorten_text(row.name, name_width_px, 22), (44, baseline), 22, foreground)
