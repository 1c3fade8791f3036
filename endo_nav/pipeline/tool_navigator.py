"""The one per-stamp sequence for tools, behind track-tools, run --rig, calibration and the node."""

import math
import os
import time
from collections import deque
from collections.abc import Callable, Generator
from contextlib import ExitStack
from dataclasses import replace
from functools import cached_property
from heapq import merge
from itertools import repeat
from pathlib import Path
from threading import Event
from typing import Any, Self

from endo_nav.config.settings import Settings, get_changed_settings
from endo_nav.geometry.frames import SECOND_NS, Frame
from endo_nav.geometry.mesh import Mesh
from endo_nav.guidance.proximity import ProximityMonitor
from endo_nav.guidance.state import GuidanceMonitor
from endo_nav.ingest.raw_image import RawImage
from endo_nav.ingest.sources import open_recording
from endo_nav.io.files import write_json
from endo_nav.io.output_directory import archive_previous_outputs, lock_directory
from endo_nav.io.trajectory import read_trajectory
from endo_nav.networks.pose_inference import load_pose_model
from endo_nav.networks.runners import resolve_device
from endo_nav.networks.weight_files import require_any_weights
from endo_nav.pipeline.network_loader import get_weights_path
from endo_nav.pipeline.tool_output_writer import ToolOutputWriter
from endo_nav.pipeline.tool_tips import ScopeCtPose, TipLocalizer, ToolNavigationResult
from endo_nav.runtime.errors import InputError
from endo_nav.runtime.logs import redact_text
from endo_nav.runtime.workers import FixedDelayScheduler, RealTimeScheduler, prefetch_items
from endo_nav.tools.detector import ToolDetector, estimate_workspace_center
from endo_nav.tools.edges import load_edge_weights
from endo_nav.tools.endoscope_tracker import EndoscopeToolTracker
from endo_nav.tools.estimate import ToolEstimate
from endo_nav.tools.external_tracker import ExternalTracker
from endo_nav.tools.rig import Rig
from endo_nav.tools.rig_to_ct import ScopeMapPose
from endo_nav.tools.time_offsets import MAX_OFFSET_NS
from endo_nav.tools.track import FRAME_INTERVAL_NS
from endo_nav.tools.tracker import RigTracker
from endo_nav.tracking.estimate import State

_WRITE_INTERVAL_S = 0.5
_BUFFERED_FRAME_COUNT = 18  # covers _SOURCE_TIMEOUT_NS and the backlog
_BUFFERED_STAMP_COUNT = 30
_FRAME_TOLERANCE_NS = SECOND_NS // 50
_MAX_BACKLOG_NS = 4 * FRAME_INTERVAL_NS  # older stamps are dropped
_SOURCE_TIMEOUT_NS = 2 * SECOND_NS // 5  # a source this far behind the others is not waited for


class ToolNavigator:
    """Tracks tools in the rig's cameras and the endoscope's image, and locates them in the CT.

    Args:
        live: Never wait for a search, and write the poses during the run, not only at its end.
        output_directory: Where the trajectories go. The caller holds its lock.
        run_id: Identifies a live run, as for OutputWriter.
        guidance_monitor: The scope's, if that runs in this process; its clock is the stamps'.
    """

    def __init__(
        self,
        rig: Rig,
        settings: Settings,
        *,
        live: bool = False,
        output_directory: Path | None = None,
        run_id: str = "",
        guidance_monitor: GuidanceMonitor | None = None,
    ) -> None:
        self.stamp_offset_ns = 0  # subtracted from the stamps in the files
        self.frame_count = 0
        self._rig = rig
        self._settings = settings
        self._is_live = live
        self._scheduler = RealTimeScheduler() if live else FixedDelayScheduler()
        self.guidance_monitor = guidance_monitor or GuidanceMonitor(ProximityMonitor(settings))
        self.proximity_monitor = self.guidance_monitor.proximity_monitor
        names_in_rig = rig.tools if rig.cameras or rig.tracker else ()
        self._writer = (
            ToolOutputWriter(output_directory, names_in_rig, run_id) if output_directory else None
        )
        self._write_time_s = time.monotonic()
        if rig.tracker is not None and not (live or rig.tracker.is_recording):
            raise InputError(
                "the tracker's source is live, which only endo-nav launch supports; "
                "for recorded poses, set its source to file"
            )
        self._source_warnings: list[list[str]] = []
        self._edge_weights = load_edge_weights(get_weights_path(settings))
        self._tracker = self._create_rig_tracker() if rig.cameras else None
        self.external_tracker = (
            ExternalTracker(rig.tracker, rig.tools, settings.tool_tracking) if rig.tracker else None
        )
        if (live or not rig.cameras) and self.uses_endoscope_frames:
            self._endoscope_tracker.warm_up_kernels(settings.image_size)
        self._scope_stamps_ns: deque[int] = deque(maxlen=_BUFFERED_STAMP_COUNT)
        self._localizer = TipLocalizer(rig, settings)
        self._frames: deque[Frame] = deque(maxlen=_BUFFERED_FRAME_COUNT)
        self._recording_stamps = self.read_recordings()
        self._recording_stamp_ns = -math.inf
        self._tracked_counts = dict.fromkeys(rig.tools, 0)
        self._ct_counts = dict.fromkeys(rig.tools, 0)
        self._last_stamp_ns = 0

    def _create_rig_tracker(self) -> RigTracker:
        settings = self._settings
        detector = ToolDetector(
            load_pose_model(get_weights_path(settings), resolve_device(settings.device)),
            estimate_workspace_center([camera.pose for camera in self._rig.cameras.values()]),
        )
        tracker = RigTracker(
            self._rig, detector, self._edge_weights, settings.tool_tracking, self._scheduler
        )
        tracker.warm_up_kernels()
        return tracker

    @property
    def _instrument_meshes(self) -> dict[str, Mesh]:
        """Those of the tools that the endoscope may see, and whose shape is known."""
        return {
            name: tool.mesh
            for name, tool in self._rig.tools.items()
            if tool.T_tip_optical is None and not tool.marker
        }

    @property
    def uses_endoscope_frames(self) -> bool:
        """Without cameras, the frames also give the reason why a tool cannot be tracked."""
        return bool(self._instrument_meshes) and (
            not self._rig.cameras or self._endoscope_tracker.has_instruments
        )

    @cached_property
    def _endoscope_tracker(self) -> EndoscopeToolTracker:
        meshes = self._instrument_meshes
        return EndoscopeToolTracker(
            meshes, self._edge_weights, self._settings.tool_tracking, self._scheduler
        )

    @property
    def _rig_tracker(self) -> RigTracker:
        self._rig.require_cameras()
        assert self._tracker is not None
        return self._tracker

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_exception: object) -> None:
        self.close()

    def close(self) -> None:
        """End the search threads and write the remaining poses."""
        self._recording_stamps.close()
        if self._tracker is not None:
            self._tracker.close()
        if "_endoscope_tracker" in vars(self):
            self._endoscope_tracker.close()
        if self._writer is not None and self.frame_count:
            self._writer.write_poses()

    def acknowledge_lost_tools(self) -> list[str]:
        """Forget the loss and the alerts of each tool without a CT pose, and return their names."""
        return self.guidance_monitor.acknowledge_lost_tools()

    def add_image(self, camera_name: str, image: RawImage) -> None:
        """May be called from one thread for each camera. Ignores an invalid image."""
        if not image.invalid_reason:
            self._rig_tracker.add_image(camera_name, image)

    def preview_images(self, images: dict[str, RawImage]) -> None:
        """Do the slow first steps on the first image of each recording, by camera name."""
        if images and not any(image.invalid_reason for image in images.values()):
            self._rig_tracker.preview_images(images)

    def add_endoscope_frame(self, frame: Frame) -> None:
        """Have process_stamp look for instruments in frame. May be called from another thread."""
        if self.uses_endoscope_frames:
            self._frames.append(frame)

    def load_first_pose(self, path: Path) -> None:
        """Start the track of the rig's first tool at the first line of a TUM file."""
        times_s, poses = read_trajectory(path)
        if len(poses) == 0:
            raise InputError(f"{path} holds no pose")
        tool_name = next(iter(self._rig.tools))
        self._rig_tracker.initialize_tool_pose(tool_name, round(times_s[0] * SECOND_NS), poses[0])

    def select_live_stamp(self, scope_stamp_ns: int | None) -> int | None:
        """Return the next stamp to process, of those that all active sources have reached.

        scope_stamp_ns is the scope's newest stamp if it is tracked, since a tip needs its pose.
        """
        if self.external_tracker is not None:
            return self._select_tracker_stamp(self.external_tracker, scope_stamp_ns)
        stamps_ns = [frame.stamp_ns for frame in list(self._frames)[-1:]]
        tolerance_ns = 0.0
        if self._tracker is not None:
            stamps_ns += self._tracker.get_latest_stamps_ns().values()
            tolerance_ns = self._tracker.compute_sync_tolerance_ns()
            if self._tracker.is_short_of_cores:
                tolerance_ns = self._tracker.live_interval_ns - FRAME_INTERVAL_NS / 2
        if not stamps_ns:
            return None
        if scope_stamp_ns is not None and abs(scope_stamp_ns - max(stamps_ns)) < _SOURCE_TIMEOUT_NS:
            stamps_ns.append(scope_stamp_ns)
        stamp_ns = min(each for each in stamps_ns if each > max(stamps_ns) - _SOURCE_TIMEOUT_NS)
        is_processed = -_SOURCE_TIMEOUT_NS < stamp_ns - self._last_stamp_ns <= tolerance_ns
        return None if is_processed else self._select_backlog_stamp(stamp_ns)

    def _select_backlog_stamp(self, newest_ns: int) -> int:
        """Work off a short backlog, so that one slow step costs no poses and needs no long step."""
        step_ns = self._tracker.live_interval_ns if self._tracker else FRAME_INTERVAL_NS
        backlog_ns = newest_ns - self._last_stamp_ns - step_ns
        if not FRAME_INTERVAL_NS / 2 < backlog_ns < SECOND_NS:
            return newest_ns
        target_ns = newest_ns - min(backlog_ns, _MAX_BACKLOG_NS)
        stamps_ns = [
            frame.stamp_ns
            for frame in list(self._frames)
            if self._last_stamp_ns < frame.stamp_ns <= newest_ns
        ]
        return min(stamps_ns, key=lambda each: abs(each - target_ns), default=target_ns)

    def _select_tracker_stamp(
        self, tracker: ExternalTracker, scope_stamp_ns: int | None
    ) -> int | None:
        """A tracker's poses are interpolated, so a stamp of the scope is used while it has one."""
        if scope_stamp_ns is None:
            self._scope_stamps_ns.clear()
        elif scope_stamp_ns not in self._scope_stamps_ns:
            self._scope_stamps_ns.append(scope_stamp_ns)
        if tracker.config.is_recording:
            stamps_ns = [scope_stamp_ns] if scope_stamp_ns is not None else []
        else:
            stamps_ns = tracker.get_latest_stamps_ns()
        min_interval_ns = _FRAME_TOLERANCE_NS
        if scope_stamp_ns is not None:
            # A marker that is hidden, or that lags by more than the timeout, is not waited for.
            newest_ns = max(stamps_ns, default=0)
            is_active = newest_ns > scope_stamp_ns - _SOURCE_TIMEOUT_NS
            active_ns = [each for each in stamps_ns if each > newest_ns - tracker.max_gap_ns]
            limit_ns = min(active_ns) if is_active else scope_stamp_ns
            stamps_ns = [each for each in self._scope_stamps_ns if each <= limit_ns][-1:]
            min_interval_ns = 0
        elif stamps_ns:
            stamps_ns = [each for each in stamps_ns if each > max(stamps_ns) - tracker.max_gap_ns]
        if not stamps_ns:
            return None
        is_processed = -_SOURCE_TIMEOUT_NS < min(stamps_ns) - self._last_stamp_ns <= min_interval_ns
        return None if is_processed else min(stamps_ns)

    def process_stamp(
        self,
        stamp_ns: int,
        scope_pose: ScopeCtPose | None = None,
        map_pose: ScopeMapPose | None = None,
    ) -> ToolNavigationResult:
        """Track all tools in the images nearest to stamp_ns, which the scope's poses belong to."""
        self._last_stamp_ns = stamp_ns
        self.frame_count += 1
        rig_estimates = {} if self._tracker is None else self._tracker.track_tools(stamp_ns)
        if (tracker := self.external_tracker) is not None:
            offset_ns = self.stamp_offset_ns if tracker.config.is_recording else 0
            rig_estimates = tracker.track_tools(stamp_ns - offset_ns)
        frames = list(self._frames)
        frame = min(frames, key=lambda frame: abs(frame.stamp_ns - stamp_ns), default=None)
        endoscope_estimates = {}
        if frame is not None and abs(frame.stamp_ns - stamp_ns) < _FRAME_TOLERANCE_NS:
            endoscope_estimates = self._endoscope_tracker.track_tools(frame)
        return self._create_result(rig_estimates, endoscope_estimates, scope_pose, map_pose)

    def process_endoscope_frame(
        self, frame: Frame, scope_pose: ScopeCtPose | None, map_pose: ScopeMapPose | None = None
    ) -> ToolNavigationResult:
        """Process one frame of a recording, with the rig's recordings if it has cameras."""
        while self._rig.cameras and self._recording_stamp_ns < frame.stamp_ns:
            self._recording_stamp_ns = next(self._recording_stamps, math.inf)
        self.add_endoscope_frame(frame)
        return self.process_stamp(frame.stamp_ns, scope_pose, map_pose)

    def create_lost_result(self, reason: str) -> ToolNavigationResult:
        """Report every tool as lost, at the last processed stamp."""
        estimates = dict.fromkeys(self._rig.tools, ToolEstimate.create_lost(reason))
        return self._create_result(estimates, {}, None)

    def _create_result(
        self,
        rig_estimates: dict[str, ToolEstimate],
        endoscope_estimates: dict[str, ToolEstimate],
        scope_pose: ScopeCtPose | None,
        map_pose: ScopeMapPose | None = None,
    ) -> ToolNavigationResult:
        stamp_ns = self._last_stamp_ns
        unobserved_names = [name for name in self._rig.tools if name not in endoscope_estimates]
        unobserved = dict.fromkeys(unobserved_names, ToolEstimate.create_lost("no image shows it"))
        T_ct_rig, tools = self._localizer.localize_tips(
            stamp_ns, unobserved | rig_estimates, scope_pose, endoscope_estimates, map_pose
        )
        for name, tool in tools.items():
            self._tracked_counts[name] += tool.estimate.state == State.TRACKING
            self._ct_counts[name] += tool.T_ct_tip is not None
            if not tool.is_endoscope:
                guidance = self.guidance_monitor.update_tool(
                    stamp_ns / SECOND_NS, name, tool.T_ct_tip, tool.predicted_tre_mm, tool.reason
                )
                tools[name] = replace(tool, guidance=guidance)
        time_offsets_ms = self._tracker.time_offsets.get_offsets_ms() if self._tracker else {}
        warnings = tuple(self._tracker.extrinsics.list_warnings()) if self._tracker else ()
        result = ToolNavigationResult(stamp_ns, tools, T_ct_rig, time_offsets_ms, warnings)
        if self._writer is not None and self.frame_count:
            self._writer.add_result(stamp_ns - self.stamp_offset_ns, result)
            if self._is_live and time.monotonic() - self._write_time_s > _WRITE_INTERVAL_S:
                self._write_time_s = time.monotonic()
                self._writer.try_write_poses()
        return result

    def read_recordings(self) -> Generator[int]:
        """Add the images of the cameras' recordings, and yield each stamp that is to be processed.

        A stamp is yielded once the images of a camera with the largest time offset have arrived.
        If a recording is damaged, InputError is raised after the stamps before the damage.
        """
        sources = {
            name: open_recording(
                Path(camera.source), self._settings, calibration=camera.calibration
            )
            for name, camera in self._rig.cameras.items()
        }
        self._source_warnings = [source.warnings for source in sources.values()]
        streams = [zip(repeat(name), source.images) for name, source in sources.items()]
        images = merge(*streams, key=lambda item: item[1].stamp_ns)
        pending_stamps_ns: deque[int] = deque()
        last_stamp_ns = None
        try:
            for name, image in prefetch_items(images, 2 * len(streams)):
                self.add_image(name, image)
                tolerance_ns = self._rig_tracker.compute_sync_tolerance_ns()
                if last_stamp_ns is None or image.stamp_ns - last_stamp_ns > tolerance_ns:
                    last_stamp_ns = image.stamp_ns
                    pending_stamps_ns.append(last_stamp_ns)
                while pending_stamps_ns and image.stamp_ns - pending_stamps_ns[0] > MAX_OFFSET_NS:
                    yield pending_stamps_ns.popleft()
        except InputError:
            yield from pending_stamps_ns
            raise
        yield from pending_stamps_ns

    def get_summary(self) -> dict[str, Any]:
        warnings = [redact_text(text) for texts in self._source_warnings for text in texts]
        summary = {
            "frames": self.frame_count,
            "frames_tracked": dict(self._tracked_counts),
            "frames_in_ct": dict(self._ct_counts),
            "metric": True,
            "warnings": warnings,
        }
        if self._tracker is None:
            return summary
        fit_count = self.frame_count * len(self._rig.cameras) * len(self._rig.tools)
        tracking_time_ms = 1000 * self._tracker.tracking_cpu_time_s
        return summary | {
            "warnings": warnings + self._tracker.extrinsics.list_warnings(),
            "tracking_ms_per_view_and_tool": round(tracking_time_ms / max(fit_count, 1), 2),
            "clock_offsets_ms": self._tracker.time_offsets.get_offsets_ms(),
            "extrinsics_verified": self._tracker.extrinsics.is_verified,
        }


def track_tools(
    rig: Rig,
    output_directory: Path,
    settings: Settings,
    first_pose: Path | None = None,
    on_frame: Callable[[int, int | None], None] = lambda _done, _total: None,
    stop: Event | None = None,
    *,
    on_ready: Callable[[], None] | None = None,
) -> dict[str, Any]:
    """Track the rig's recordings, write each tool's trajectory, and return the summary.

    Args:
        first_pose: A TUM file that starts the track of the rig's first tool.
        on_frame: Called with the count of processed frames, and the total if that is known.
        on_ready: Called once everything is loaded, before the first frame.

    Raises:
        InputError: If a recording is damaged part-way, after the results so far are written.
    """
    if not rig.tools:
        raise InputError("the rig file names no tools")
    rig.require_cameras()
    require_any_weights(get_weights_path(settings), ("pose", "edges"))
    first_source = Path(next(iter(rig.cameras.values())).source)
    expected_count = open_recording(first_source, settings).image_count
    with ExitStack() as stack:
        navigator = stack.enter_context(ToolNavigator(rig, settings))
        if first_pose is not None:
            navigator.load_first_pose(first_pose)
        stack.callback(os.close, lock_directory(output_directory))
        writer = ToolOutputWriter(output_directory, rig.tools)
        if on_ready is not None:
            on_ready()
        start_time_s = time.perf_counter()
        input_error = None
        try:
            for stamp_ns in navigator.read_recordings():
                writer.add_result(stamp_ns, navigator.process_stamp(stamp_ns))
                on_frame(navigator.frame_count, expected_count)
                if stop is not None and stop.is_set():
                    break
        except InputError as error:
            if not navigator.frame_count:
                raise
            input_error = error
        fps = navigator.frame_count / (time.perf_counter() - start_time_s)
        archive_previous_outputs(output_directory)
        writer.write_poses()
        summary = navigator.get_summary()
        summary |= {"fps": round(fps, 1), "settings": get_changed_settings(settings)}
        if input_error is not None:
            summary["warnings"].append(str(input_error))
        write_json(output_directory / "summary.json", summary)
    if input_error is not None:
        raise input_error
    return summary
