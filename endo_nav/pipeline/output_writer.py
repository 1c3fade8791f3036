"""The files of a run in its output directory."""

import logging
import os
from collections.abc import Sequence
from pathlib import Path
from threading import RLock
from typing import Any, Self

import numpy as np

from endo_nav.config.settings import (
    Settings,
    get_changed_settings,
)
from endo_nav.geometry.camera import CameraCalibration
from endo_nav.geometry.frames import DepthMap, Frame
from endo_nav.guidance.events import EVENTS_FILE, EventLog, read_events
from endo_nav.io.calibration import write_calibration
from endo_nav.io.files import write_arrays, write_atomically
from endo_nav.io.meshes import write_mesh
from endo_nav.io.output_directory import (
    MAP_FILE,
    archive_previous_outputs,
    lock_directory,
)
from endo_nav.io.trajectory import write_trajectory
from endo_nav.mapping.store import MapStore, load_map
from endo_nav.pipeline.calibration_changes import CalibrationChangeDetector, format_correction
from endo_nav.pipeline.final_outputs import RunRecord, summarize_registration, write_final_outputs
from endo_nav.pipeline.frame_log import FrameLog, read_frame_records
from endo_nav.pipeline.results import (
    FinalMap,
    MappingSnapshot,
    MapResult,
    NavigationResult,
    RunResult,
)
from endo_nav.pipeline.run_files import SOURCE_CAMERA_FILE, write_run_settings
from endo_nav.pipeline.statistics import FrameRecord, RunStatistics
from endo_nav.registration.result import RegistrationState
from endo_nav.runtime.errors import EndoNavError, NoResultError
from endo_nav.runtime.logs import RUN_ID_FILE, open_log_file, redact_text
from endo_nav.runtime.process import measure_memory_mb
from endo_nav.tracking.atlas import Atlas
from endo_nav.tracking.trajectory_store import Trajectory, TrajectoryStore
from endo_nav.visualization.review import (
    ReviewRecorder,
    write_review_frames,
)

logger = logging.getLogger(__name__)


class OutputWriter:
    """The only writer of an output directory, which it keeps locked until it is closed.

    Args:
        inputs: Paths that are still to be read, and so must not be archived.
        run_id: Identifies a live run. If the directory already belongs to it, this process is a
            restart, and continues the files instead of archiving them.
    """

    def __init__(
        self,
        output_directory: str | os.PathLike[str],
        inputs: Sequence[Path] = (),
        run_id: str = "",
    ) -> None:
        self.directory = Path(output_directory)
        self.settings = Settings()  # the run's; saved when it begins
        self._lock_descriptor: int | None = lock_directory(self.directory)
        self._inputs = tuple(inputs)
        self._run_id = run_id
        run_id_path = self.directory / RUN_ID_FILE
        self.is_restart = (
            bool(run_id) and run_id_path.exists() and run_id_path.read_text() == run_id
        )
        self.has_begun = self.is_restart
        self._is_archived = self.is_restart
        self._is_prepared = False
        self._lock = RLock()
        self._warnings: list[str] = []
        self.restart_count = 0
        self._map_store = MapStore(self.directory / MAP_FILE)
        self._frame_log = FrameLog(self.directory)
        self._event_log: EventLog | None = None  # created after the earlier run is archived
        self._review_recorder = ReviewRecorder()
        self._calibration_changes = CalibrationChangeDetector()
        self._loop_closure_count: int | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_exception: object) -> None:
        self.close()

    def close(self) -> None:
        """Release the directory."""
        if self._lock_descriptor is not None:
            os.close(self._lock_descriptor)
            self._lock_descriptor = None

    def begin_run(self) -> None:
        """Archive an earlier run's files, open the log and save the settings, unless done before.

        Every write calls this first, so a failure is retried and nothing is ever overwritten.
        """
        self.has_begun = True
        with self._lock:
            if not self._is_archived:
                archive_directory = archive_previous_outputs(self.directory, inputs=self._inputs)
                self._is_archived = True
                if archive_directory is not None:
                    relative_path = archive_directory.relative_to(self.directory)
                    self._warnings.append(f"the earlier results were moved to {relative_path}")
            if not self._is_prepared:
                open_log_file(self.directory)
                self._event_log = self._event_log or EventLog(self.directory / EVENTS_FILE)
                if self._run_id:
                    write_atomically(self.directory / RUN_ID_FILE, self._run_id, durable=False)
                write_run_settings(self.directory, self.settings)
                self._is_prepared = True

    def restore_statistics(self) -> RunStatistics:
        """After a restart, continue the per-frame files and return their totals."""
        self._frame_log.repair_files()
        statistics = RunStatistics(read_frame_records(self.directory))
        events_path = self.directory / EVENTS_FILE
        self._event_log = EventLog(events_path)
        self.restart_count = 1 + sum(each.event == "restarted" for each in read_events(events_path))
        self._event_log.record_event(max(statistics.stamps_ns[-1:], default=0), "restarted")
        self._warnings.append(
            f"mapping was restarted (restarts={self.restart_count}) from its last saved map"
        )
        return statistics

    def restore_map(self) -> tuple[Atlas, TrajectoryStore] | None:
        """After a restart, return the last saved map with its frames, if there is one."""
        if not self._map_store.path.exists():
            return None
        atlas, frame_records = load_map(self._map_store.path)
        return atlas, TrajectoryStore(frame_records)

    def add_frame(
        self, frame: Frame, record: FrameRecord, result: NavigationResult, loop_closure_count: int
    ) -> None:
        """Log a frame's events, and queue its lines for `flush_frame_log`.

        A failed write is not raised.
        """
        if not self.has_begun:
            try:
                self.begin_run()
            except EndoNavError as error:
                if not isinstance(error.__cause__, OSError):
                    raise
        self._frame_log.add_frame(record)
        if (ct_pose := result.ct_pose) is not None:
            self._frame_log.add_ct_pose(
                record.stamp_ns, ct_pose.T_ct_camera, ct_pose.predicted_tre_mm
            )
        self._review_recorder.add_frame(frame, result.guidance_state)
        self.record_events(record.stamp_ns, result)
        if self._event_log is not None and result.estimate.pose is not None:
            self._event_log.record_camera(record.stamp_ns, frame.camera)
            options = self.settings.scheduling
            if change := self._calibration_changes.detect_change(result.estimate, options):
                logger.info("The lens differs from its calibration: %s", change)
                self._event_log.record_event(record.stamp_ns, "calibration_changed", detail=change)
            if self._loop_closure_count not in (None, loop_closure_count):
                self._event_log.record_event(record.stamp_ns, "loop_closed")
            self._loop_closure_count = loop_closure_count

    def record_events(self, stamp_ns: int, result: NavigationResult) -> None:
        """Append to events.csv what has changed since the last `result`."""
        if self._event_log is not None:
            state = result.guidance_state
            self._event_log.record_registration(stamp_ns, result.registration)
            self._event_log.record_instrument(stamp_ns, state.scope, state.is_tracking)

    def flush_frame_log(self) -> None:
        self.begin_run()
        self._frame_log.flush()

    def write_source_camera(self, calibration: CameraCalibration) -> None:
        """Save the calibration at the source's image size, for pixels that are picked in it."""
        self.begin_run()
        write_calibration(self.directory / SOURCE_CAMERA_FILE, calibration)

    def write_depth(self, frame_index: int, depth_map: DepthMap) -> None:
        write_arrays(
            self.directory / "depth" / f"{frame_index:06d}.npz",
            depth=depth_map.depth,
            sigma=depth_map.sigma,
            K=depth_map.camera.K,
        )

    def write_map(self, snapshot: MappingSnapshot) -> None:
        """Update map.sqlite, unless nothing is mapped."""
        self.begin_run()
        if snapshot.atlas.keyframes:
            self._map_store.save_map(snapshot.atlas, snapshot.frame_records)

    def write_snapshot(self, snapshot: MappingSnapshot) -> Path:
        """Write the map, and the main map's trajectories and mesh. Return the directory."""
        self.write_map(snapshot)
        self.flush_frame_log()
        trajectory_store = snapshot.trajectory_store
        map_id = snapshot.main_map_id
        _write_trajectories(
            self.directory,
            trajectory_store.get_online_trajectory(map_id),
            trajectory_store.get_optimized_trajectory(snapshot.atlas, map_id),
        )
        mesh = snapshot.mesh_blocks.merge_blocks()
        if len(mesh.faces):
            write_mesh(self.directory / "mesh.ply", mesh)
        return self.directory

    def archive_run(self, snapshot: MappingSnapshot) -> Path | None:
        """Save `snapshot`, move this run's files to `earlier/N`, and return that directory."""
        self.write_map(snapshot)
        self.flush_frame_log()
        archive_directory = archive_previous_outputs(self.directory)
        self._map_store = MapStore(self._map_store.path)
        self._event_log = EventLog(self.directory / EVENTS_FILE)
        self._review_recorder = ReviewRecorder()
        self._calibration_changes = CalibrationChangeDetector()
        self._loop_closure_count = None
        self.restart_count = 0
        self._warnings = []
        self._is_prepared = False
        return archive_directory

    def write_run(
        self, result: RunResult, tool_summary: dict[str, Any] | None = None
    ) -> dict[str, Any]:
        """Write every file of a finished run, and return its summary."""
        self.write_map(result.snapshot)
        self.flush_frame_log()
        main_map = result.main_map
        _write_map_result(self.directory, main_map, is_main_map=True)
        for sub_map in result.sub_maps:
            sub_map_directory = self.directory / "maps" / str(sub_map.map_id)
            _write_map_result(sub_map_directory, sub_map, is_main_map=False)
        self.write_map(result.snapshot)  # the final fusion may have marked more tissue as removed
        final_map = FinalMap(
            main_map.atlas,
            main_map.map_id,
            main_map.optimized_trajectory,
            main_map.mesh,
            result.registration,
            result.airway,
        )
        result.statistics.record_memory(measure_memory_mb())
        summary = self._create_summary(result)
        if tool_summary is not None:
            summary["tools"] = tool_summary
            summary["warnings"] += tool_summary["warnings"]
        review_frames = self._review_recorder.get_frames()
        write_review_frames(self.directory, review_frames)
        record = RunRecord(summary, result.statistics, result.proximity_monitor, review_frames)
        write_final_outputs(self.directory, self.settings, final_map, record)
        return summary

    def _create_summary(self, result: RunResult) -> dict[str, Any]:
        atlas = result.snapshot.atlas
        main_states = atlas.keyframe_states[atlas.get_keyframe_indices(result.main_map.map_id)]
        warnings = [*self._warnings, *result.statistics.warnings, *result.proximity_monitor.notes]
        if result.airway is not None:
            warnings += result.airway.notes
        correction = self._calibration_changes.get_correction(self.settings.scheduling)
        if correction is not None:
            warnings.append(f"the calibration was corrected: {format_correction(correction)}")
        return result.statistics.get_summary() | {
            "warnings": [redact_text(warning) for warning in warnings],
            "metric": bool(main_states["metric"].any()),
            "maps": len(np.unique(atlas.keyframe_states["map"])),
            "keyframes": len(atlas.keyframes),
            "loops_closed": atlas.loop_closure_count,
            "calibration_correction": correction,
            "restarts": self.restart_count,
            "registration": result.registration and summarize_registration(result.registration),
            "settings": get_changed_settings(self.settings),
        }


def require_result(summary: dict[str, Any]) -> None:
    """Raise NoResultError if no frame was tracked, or a CT was given and is not registered."""
    if summary["frames_tracked"] == 0:
        raise NoResultError(f"no frame could be tracked: {summary['last_fault'] or 'none arrived'}")
    registration = summary["registration"]
    if registration and registration["state"] != RegistrationState.REGISTERED:
        raise NoResultError(f"not registered ({registration['state']}): {registration['reason']}")


def _write_trajectories(directory: Path, online: Trajectory, optimized: Trajectory | None) -> None:
    write_trajectory(directory / "trajectory_live.tum", online.stamps_ns, online.poses)
    if optimized is not None:
        write_trajectory(directory / "trajectory.tum", optimized.stamps_ns, optimized.poses)


def _write_map_result(directory: Path, map_result: MapResult, is_main_map: bool) -> None:
    """A sub-map that was merged into another has only its online trajectory."""
    was_merged = map_result.surface_mapper is None and not is_main_map
    optimized_trajectory = None if was_merged else map_result.optimized_trajectory
    _write_trajectories(directory, map_result.online_trajectory, optimized_trajectory)
    if len(map_result.mesh.faces):
        write_mesh(directory / "mesh.ply", map_result.mesh)
        watertight_mesh, observed_mask = map_result.build_watertight_mesh()
        write_mesh(
            directory / "mesh_watertight.ply",
            watertight_mesh,
            face_fields={"observed": observed_mask.astype(np.uint8)},
        )
