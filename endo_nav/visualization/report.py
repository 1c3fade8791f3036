"""report.html: the review of one run, as one offline file."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from endo_nav.config.settings import Settings
from endo_nav.geometry.frames import SECOND_NS
from endo_nav.geometry.mesh import Mesh
from endo_nav.geometry.transforms import convert_transform_to_mm, transform_points
from endo_nav.guidance.events import EVENTS_FILE, Event, read_events
from endo_nav.guidance.proximity import ProximityMonitor, find_closest_approach
from endo_nav.guidance.replay import CtTrajectory, replay_state
from endo_nav.guidance.state import SCOPE_NAME
from endo_nav.io.trajectory import read_trajectory
from endo_nav.registration.result import Registration
from endo_nav.runtime.arrays import Array, subsample_uniformly
from endo_nav.runtime.workers import prefetch_items
from endo_nav.tracking.estimate import State
from endo_nav.visualization.colors import SURFACE_COLOR
from endo_nav.visualization.display import NavigationDisplay
from endo_nav.visualization.html import (
    format_heading,
    format_image,
    format_page,
    format_paragraph,
    format_plot,
    format_table,
)
from endo_nav.visualization.review import ReviewFrame
from endo_nav.visualization.review_page import (
    REVIEW_STYLE,
    ViewerFrame,
    encode_display,
    format_review,
    format_timed_table,
)
from endo_nav.visualization.slice_renderer import draw_slices, get_display_volume
from endo_nav.visualization.summary import format_summary_rows
from endo_nav.visualization.timeline import (
    TimeBins,
    describe_event,
    format_series_plot,
    format_timeline,
)
from endo_nav.visualization.video_overlay import simplify_mesh

if TYPE_CHECKING:
    from endo_nav.registration.airway import Airway

_MAX_FACE_COUNT = 60_000
_MAX_PATH_POINT_COUNT = 4000
_MAX_EVENT_COUNT = 600
_MAX_APPROACH_COUNT = 200


def _read_ct_trajectory(trajectory_path: Path, error_path: Path) -> CtTrajectory:
    """Return the poses that have a predicted error; none if either file is absent."""
    if not (trajectory_path.exists() and error_path.exists()):
        return CtTrajectory()
    times_s, poses = read_trajectory(trajectory_path)
    errors_mm = np.array(error_path.read_text().split(), float)
    count = min(len(times_s), len(errors_mm))  # a full disk may have truncated one file
    return CtTrajectory(times_s[:count], poses[:count], errors_mm[:count])


def _select_events(events: list[Event]) -> list[Event]:
    """Keep at most _MAX_EVENT_COUNT events, with priority for the proximity events."""
    by_priority = sorted(events, key=lambda event: not event.instrument)
    return sorted(by_priority[:_MAX_EVENT_COUNT], key=lambda event: event.time_s)


@dataclass(frozen=True)
class RunReport:
    """The CT trajectories, their predicted errors and the events are read from output_directory."""

    output_directory: Path
    summary: dict[str, Any]
    stamps_ns: Array  # of every processed frame
    series: dict[str, Array]  # by axis title, one value for each of stamps_ns
    state_changes: Sequence[tuple[int, State, str]]  # stamp, state and reason
    poses: Array  # T_map_camera of the optimized trajectory
    mesh: Mesh  # in the map
    registration: Registration | None
    airway: "Airway | None"
    settings: Settings
    proximity_monitor: ProximityMonitor
    review_frames: Sequence[ReviewFrame]
    is_reregistered: bool = False  # the live poses belong to an earlier registration

    def format_page(self) -> str:
        parts = [format_table(format_summary_rows(self.summary))]
        if len(self.stamps_ns):
            parts += self._format_review()
            parts += self._format_closest_approaches()
        parts += self._format_surface()
        if len(self.stamps_ns):
            parts.append(format_heading("Tracking"))
            for name, values in self.series.items():
                parts.append(format_series_plot(self._bins, name, self._times_s, values))
        return format_page("endo_nav report", parts, REVIEW_STYLE)

    @cached_property
    def _start_time_s(self) -> float:
        return float(self.stamps_ns.min() / SECOND_NS)

    @cached_property
    def _times_s(self) -> Array:
        return np.asarray(self.stamps_ns / SECOND_NS - self._start_time_s)

    @cached_property
    def _bins(self) -> TimeBins:
        return TimeBins(self._times_s)

    @cached_property
    def _live_trajectory(self) -> CtTrajectory:
        directory = self.output_directory
        return _read_ct_trajectory(
            directory / "trajectory_ct_live.tum", directory / "predicted_tre_live.txt"
        )

    @cached_property
    def _final_trajectory(self) -> CtTrajectory:
        directory = self.output_directory
        return _read_ct_trajectory(directory / "trajectory_ct.tum", directory / "predicted_tre.txt")

    def _format_review(self) -> Iterator[str]:
        all_events = read_events(self.output_directory / EVENTS_FILE)
        events = [
            replace(event, time_s=max(event.time_s - self._start_time_s, 0))
            for event in _select_events(all_events)
        ]
        rows = (
            (item.time_s, (item.event.replace("_", " "), describe_event(item))) for item in events
        )
        event_table = format_timed_table(("Event", "Details"), rows)
        if len(events) < len(all_events):
            note = f"{len(events)} of {len(all_events)} events are shown; {EVENTS_FILE} has all."
            event_table = format_paragraph(note) + event_table
        trajectories = {"live": self._live_trajectory, "final": self._final_trajectory}
        predicted_errors = {
            name: (trajectory.times_s - self._start_time_s, trajectory.predicted_tres_mm)
            for name, trajectory in trajectories.items()
            if len(trajectory.times_s)
        }
        alert_limit_mm = self.settings.integrity.alert_limit_mm
        timeline = format_timeline(
            self._bins, self._split_times_by_state(), events, predicted_errors, alert_limit_mm
        )
        yield format_heading("Review")
        if self.is_reregistered:
            yield format_paragraph(
                "The states, events and live error are those of the original run. The frames, the "
                "final error and the closest approaches use the new registration."
            )
        if self.review_frames:
            yield format_paragraph("Click the timeline or an event to see the nearest saved frame.")
        yield format_review(list(self._encode_viewer_frames()), event_table, timeline)

    def _split_times_by_state(self) -> tuple[Array, Array, Array]:
        """Return the times of the frames with no pose, only a map pose, and a live CT pose."""
        changes = sorted(self.state_changes)
        is_tracking = np.array([False, *(state == State.TRACKING for _, state, _ in changes)])
        indices = np.searchsorted([stamp for stamp, _, _ in changes], self.stamps_ns, "right")
        tracked_mask = is_tracking[indices]
        ct_mask = self._live_trajectory.find_indices(self.stamps_ns / SECOND_NS) >= 0
        masks = ~tracked_mask, tracked_mask & ~ct_mask, ct_mask
        return self._times_s[masks[0]], self._times_s[masks[1]], self._times_s[masks[2]]

    def _encode_viewer_frames(self) -> Iterator[ViewerFrame]:
        for time_s, caption, image in prefetch_items(self._draw_viewer_frames(), 2):
            yield ViewerFrame(time_s, caption, encode_display(image, len(self.review_frames)))

    def _draw_viewer_frames(self) -> Iterator[tuple[float, str, Array]]:
        display = NavigationDisplay(self.proximity_monitor, self.airway)
        for frame in self.review_frames:
            time_s = frame.stamp_ns / SECOND_NS
            state, caption = replay_state(
                time_s,
                frame.state,
                self._final_trajectory,
                self.proximity_monitor,
                self.settings.integrity,
            )
            time_s -= self._start_time_s
            yield time_s, caption, display.draw_frame(frame.decode_image(), state, time_s).copy()

    def _format_closest_approaches(self) -> Iterator[str]:
        """Use the scope's final poses, or its live ones if the final registration failed."""
        scope = self._final_trajectory
        if not len(scope.times_s) and not self.is_reregistered:
            scope = self._live_trajectory
        trajectories = [(SCOPE_NAME, scope.times_s, scope.poses)]
        if not self.is_reregistered and self.proximity_monitor.regions:
            paths = sorted((self.output_directory / "tools_ct").glob("*.tum"))
            trajectories += [(path.stem, *read_trajectory(path)) for path in paths]
        approaches = []
        for name, times_s, poses in trajectories:
            tips_mm = 1000 * poses[:, :3, 3]
            for region in self.proximity_monitor.regions if len(times_s) else ():
                index, distance_mm = find_closest_approach(region, tips_mm)
                time_s = times_s[index] - self._start_time_s
                approaches.append((region.is_target, distance_mm, time_s, region.label, name))
        rows = []
        for is_target, distance_mm, time_s, label, name in sorted(approaches)[:_MAX_APPROACH_COUNT]:
            distance = f"{abs(distance_mm):.1f} mm" + (" inside" if distance_mm < 0 else "")
            rows.append((time_s, (label, "target" if is_target else "structure", name, distance)))
        if rows:
            yield format_heading("Closest approaches")
            yield format_timed_table(("Name", "Kind", "Tip", "Distance"), rows)

    def _format_surface(self) -> Iterator[str]:
        mesh, path = self.mesh, self.poses[:, :3, 3]
        unit = "m" if self.summary["metric"] else "map units"
        similarity = self.registration.similarity if self.registration else None
        if similarity is not None:
            T_mm_map = convert_transform_to_mm(similarity)
            mesh = mesh.transform_vertices(T_mm_map)
            path = transform_points(T_mm_map, path)
            unit = "mm"
        if similarity is not None and len(path) and self.airway is not None:
            volume = get_display_volume(self.airway)
            outlines = [(mesh, SURFACE_COLOR)]
            slices = draw_slices(volume, path[len(path) // 3], self.settings.guidance, outlines)
            yield format_heading("The surface (red) in the CT")
            yield format_image(slices, "CT slices through the scope's path")
        if len(mesh.faces):
            yield format_heading("Surface and path")
            yield _format_scene(simplify_mesh(mesh, _MAX_FACE_COUNT), path, unit)


def _format_scene(mesh: Mesh, path: Array, unit: str) -> str:
    surface: dict[str, Any] = dict(zip("xyzijk", (*mesh.vertices.T, *mesh.faces.T), strict=True))
    surface |= {"type": "mesh3d", "vertexcolor": mesh.colors, "hoverinfo": "skip"}
    surface |= {"opacity": 0.85, "lighting": {"ambient": 0.7}}
    path = subsample_uniformly(path, _MAX_PATH_POINT_COUNT)
    line: dict[str, Any] = dict(zip("xyz", path.T, strict=True))
    line |= {"type": "scatter3d", "mode": "lines", "line": {"color": "#40c8ff", "width": 5}}
    scene: dict[str, Any] = {
        f"{axis}axis": {"title": {"text": f"{axis} ({unit})"}, "gridcolor": "#2b313d"}
        for axis in "xyz"
    }
    scene["aspectmode"] = "data"
    return format_plot([surface, line], is_deferred=True, height=560, scene=scene, showlegend=False)
