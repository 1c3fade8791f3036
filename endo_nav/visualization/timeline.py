"""The report's plots over time. Times are seconds from the run's first frame."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from endo_nav.guidance.events import Event
from endo_nav.runtime.arrays import Array
from endo_nav.visualization.html import format_plot, format_plot_text, make_axis_layout

# The page's script converts a click to a time with these margins.
_MARGINS_PX = {"t": 26, "b": 42, "l": 124, "pad": 8, "r": 16, "autoexpand": False}
_MAX_BIN_COUNT = 2000
_STATE_COLORS = {"No pose": "#e5484d", "Tracking only": "#ffbe1e", "CT pose": "#30b878"}
# The row, color and symbol of the events whose names start with each prefix.
_EVENT_STYLES = (
    (("proximity_alert", "structure_entered"), "Proximity", "#ff6b6b", "diamond"),
    (("proximity", "structure"), "Proximity", "#9ea8b8", "diamond-open"),
    (("tracking_lost", "ct_pose_lost", "tool_lost"), "Loss, recovery", "#ffbe1e", "triangle-down"),
    (("tracking", "ct_pose", "tool"), "Loss, recovery", "#30b878", "triangle-up"),
    (("",), "Other events", "#7db4ff", "circle"),
)


class TimeBins:
    """Divides a run into at most _MAX_BIN_COUNT bins, so the page's size is bounded."""

    def __init__(self, frame_times_s: Array) -> None:
        self.duration_s = max(float(frame_times_s.max()), 0.1)
        period_s = self.duration_s / len(frame_times_s)
        self.width_s = max(self.duration_s / _MAX_BIN_COUNT, 2 * period_s)
        self.centers_s = np.arange(int(self.duration_s / self.width_s + 0.5) + 1) * self.width_s

    def compute_maxima(self, times_s: Array, values: Array | float) -> Array:
        """Return the maximum of each bin, or NaN if it is empty, so that no peak is lost."""
        maxima = np.full(len(self.centers_s), np.nan)
        indices = np.rint(times_s / self.width_s).astype(int).clip(0, len(maxima) - 1)
        np.fmax.at(maxima, indices, values)
        return maxima

    def make_line_trace(
        self, name: str, times_s: Array, values: Array, **style: Any
    ) -> dict[str, Any]:
        maxima = self.compute_maxima(times_s, values)
        return {"name": name, "x": self.centers_s, "y": maxima, "mode": "lines", **style}

    def make_interval_trace(self, name: str, times_s: Array) -> dict[str, Any]:
        """Return bars over the bins that contain any of times_s."""
        is_occupied = self.compute_maxima(times_s, 1.0) == 1
        edges = np.flatnonzero(np.diff(is_occupied, prepend=False, append=False))
        return {
            "type": "bar",
            "orientation": "h",
            "base": (edges[::2] - 0.5) * self.width_s,
            "x": (edges[1::2] - edges[::2]) * self.width_s,
            "y": [name] * (len(edges) // 2),
            "width": 0.7,
            "marker": {
                "color": _STATE_COLORS[name],
                "line": {"color": _STATE_COLORS[name], "width": 1},
            },
            "hoverinfo": "skip",
            "showlegend": False,
        }

    def make_time_axis(self) -> dict[str, Any]:
        return make_axis_layout("time (s)") | {"range": [0, self.duration_s], "zeroline": False}


def describe_event(event: Event) -> str:
    subject = " and ".join(filter(None, (event.instrument, event.name)))
    return ", ".join(filter(None, (subject, event.detail)))


def _make_event_trace(events: Sequence[Event]) -> dict[str, Any]:
    styles = [
        next(style for prefixes, *style in _EVENT_STYLES if event.event.startswith(prefixes))
        for event in events
    ]
    return {
        "x": [event.time_s for event in events],
        "y": [row for row, _, _ in styles],
        "mode": "markers",
        "marker": {
            "color": [color for _, color, _ in styles],
            "symbol": [symbol for _, _, symbol in styles],
            "size": 10,
        },
        "hovertext": [format_plot_text(f"{item.event}: {describe_event(item)}") for item in events],
        "hoverinfo": "text",
        "showlegend": False,
    }


def format_timeline(
    bins: TimeBins,
    state_times_s: tuple[Array, Array, Array],
    events: Sequence[Event],
    predicted_errors: dict[str, tuple[Array, Array]],
    alert_limit_mm: float,
) -> str:
    """Plot the states and events above the predicted errors, which are (times_s, errors_mm).

    state_times_s holds the times of the frames with no pose, with only a map pose, and with a CT
    pose.
    """
    traces = [
        bins.make_interval_trace(*item) for item in zip(_STATE_COLORS, state_times_s, strict=True)
    ]
    traces.append(_make_event_trace(events))
    rows = [*dict.fromkeys(style[1] for style in reversed(_EVENT_STYLES)), *_STATE_COLORS]
    row_axis = {
        "type": "category",
        "categoryarray": rows,
        "range": [-0.6, len(rows) - 0.4],
        "fixedrange": True,
        "gridcolor": "#2b313d",
    }
    # A category that no trace uses would have no row.
    traces.append({"x": [None] * len(rows), "y": rows, "mode": "markers", "showlegend": False})
    layout: dict[str, Any] = {"height": 210, "xaxis": bins.make_time_axis(), "yaxis": row_axis}
    if predicted_errors:
        for (name, series), color in zip(
            predicted_errors.items(), ("#46e1ff", "#d682ff"), strict=False
        ):
            traces.append(bins.make_line_trace(name, *series, yaxis="y2", line={"color": color}))
        limit = {"x": [0, bins.duration_s], "y": [alert_limit_mm] * 2, "mode": "lines"}
        line = {"color": "#e5484d", "dash": "dash", "width": 1}
        traces.append(limit | {"name": "alert limit", "yaxis": "y2", "line": line})
        error_axis = make_axis_layout("predicted error (mm)") | {"fixedrange": True}
        layout["height"] = 370
        layout["xaxis"]["anchor"] = "y2"
        layout["yaxis"]["domain"] = [0.54, 1]
        layout["yaxis2"] = error_axis | {"domain": [0, 0.5]}
    legend = {"orientation": "h", "x": 0, "y": 1, "yanchor": "bottom"}
    return format_plot(traces, margin=_MARGINS_PX, barmode="overlay", legend=legend, **layout)


def format_series_plot(bins: TimeBins, name: str, times_s: Array, values: Array) -> str:
    trace = bins.make_line_trace("", times_s, values, line={"color": "#7db4ff", "width": 1.5})
    return format_plot(
        [trace],
        is_deferred=True,
        height=200,
        margin=_MARGINS_PX,
        xaxis=bins.make_time_axis(),
        yaxis=make_axis_layout(name) | {"fixedrange": True},
    )
