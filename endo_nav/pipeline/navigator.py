"""The per-frame sequence, shared by `run`, the mapping node, training and the benchmarks."""

import logging
import os
import time
from collections.abc import Callable
from concurrent.futures import Future
from pathlib import Path
from threading import Lock, RLock
from typing import TYPE_CHECKING, Self

import numpy as np

from endo_nav.config.options.tracking import SlamOptions
from endo_nav.config.settings import Settings
from endo_nav.geometry.camera import CameraCalibration
from endo_nav.geometry.frames import SECOND_NS, Frame
from endo_nav.geometry.mesh import Mesh
from endo_nav.guidance.integrity import IntegrityMonitor, select_map_registration
from endo_nav.guidance.proximity import ProximityMonitor
from endo_nav.guidance.state import NO_CT_REASON, GuidanceMonitor
from endo_nav.ingest.rectifier import Rectifier
from endo_nav.io.calibration import read_calibration
from endo_nav.mapping.snapshot import MAX_POSE_COUNT, MapSnapshot, take_snapshot
from endo_nav.mapping.store import load_map
from endo_nav.mapping.surface_mapper import MeshBlocks
from endo_nav.pipeline.array_input import make_raw_image
from endo_nav.pipeline.autosave_worker import AutosaveWorker
from endo_nav.pipeline.fusion_worker import FusionWorker
from endo_nav.pipeline.output_writer import OutputWriter
from endo_nav.pipeline.registration_source import RegistrationSource
from endo_nav.pipeline.results import MappingSnapshot, MapResult, NavigationResult, RunResult
from endo_nav.pipeline.statistics import FrameRecord, RunStatistics
from endo_nav.pipeline.warm_up import ensure_compiled, warm_up_kernels
from endo_nav.registration.result import Registration
from endo_nav.runtime.arrays import Array
from endo_nav.runtime.errors import EndoNavError
from endo_nav.runtime.logs import register_ct_path
from endo_nav.runtime.process import release_memory
from endo_nav.runtime.workers import FixedDelayScheduler, Scheduler
from endo_nav.tracking.atlas import Atlas, find_largest_map
from endo_nav.tracking.band_pass import select_tracking_size
from endo_nav.tracking.estimate import Estimate, State
from endo_nav.tracking.protocols import NetworkSet
from endo_nav.tracking.tracker import Tracker
from endo_nav.tracking.trajectory_store import Trajectory, TrajectoryStore

if TYPE_CHECKING:
    from endo_nav.pipeline.registration_worker import RegistrationWorker

logger = logging.getLogger(__name__)

# The registration node may still hold the registration of a map that a restart has lost.
_MAP_IDS_PER_RESTART = 1000


def load_initial_map(settings: Settings) -> tuple[Atlas, TrajectoryStore]:
    """Return an empty map, or `settings.resume` without the frames of its own recording."""
    if not settings.resume:
        return Atlas.make_empty(select_tracking_size(settings.image_size)), TrajectoryStore()
    return load_map(Path(settings.resume))[0], TrajectoryStore()


def _compute_frame_lens(frame: Frame, estimate: Estimate) -> Array | None:
    """Return the (5,) lens of the rectified `frame`, which compensates the field stop's motion."""
    if estimate.lens_errors is None:
        return None
    prior = frame.lens_prior
    lens_errors = estimate.lens_errors - np.append(prior.field_stop_motion, 0)
    return np.append(prior.division_coefficient, lens_errors)


class Navigator:
    """Tracks an endoscope, maps what it sees, and registers the map to a CT.

    Use it as a context manager, or call `close`. Any thread may call its public methods.

    Args:
        settings: Default: `Settings()`.
        camera: The calibration or its file, which only `process_frame` needs.
        ct: The patient's CT. Without it or `registration`, no result has a pose in the CT.
        scheduler: Default: `FixedDelayScheduler`, which is deterministic but may wait for a job.
        networks: Networks that are loaded and warmed up. Default: those that `settings` names.
        registration: Replaces the registration worker that `ct` would create.
        output_writer: Receives the per-frame records and the automatic saves of the map.
        has_rig: Tools are tracked too, so `settings.weights` may hold only their networks.
    """

    def __init__(
        self,
        settings: Settings | None = None,
        camera: str | os.PathLike[str] | CameraCalibration | None = None,
        ct: str | os.PathLike[str] | None = None,
        *,
        scheduler: Scheduler | None = None,
        networks: NetworkSet | None = None,
        registration: RegistrationSource | None = None,
        output_writer: OutputWriter | None = None,
        has_rig: bool = False,
    ) -> None:
        register_ct_path(ct)
        self.settings = settings or Settings()
        self.rectifier = Rectifier(self.settings.image_size, self.settings.ingest)
        self._scheduler = scheduler or FixedDelayScheduler()
        self._lock = RLock()
        self._reset_lock = Lock()  # lets save_map exclude a reset without waiting for a frame
        self._is_finished = False
        self._last_estimate: Estimate | None = None
        # All inputs are read first, so that a bad one is refused without waiting for torch.
        self.set_camera(camera)
        atlas, trajectory_store = load_initial_map(self.settings)
        self.proximity_monitor = ProximityMonitor(self.settings)
        self.guidance_monitor = GuidanceMonitor(self.proximity_monitor)
        if networks is None:
            ensure_compiled()
        if registration is None and ct is not None:
            registration = self._create_registration_worker(Path(ct))
        self.airway = None if registration is None else registration.airway
        self.registration_source = registration
        self.networks = networks or self._load_networks(has_rig)
        self.statistics = RunStatistics()
        self._output_writer: OutputWriter | None = None
        self._autosave_worker: AutosaveWorker | None = None
        first_map_id = 0
        if output_writer is not None:
            self.attach_output_writer(output_writer)
            if output_writer.is_restart:
                self.statistics = output_writer.restore_statistics()
                atlas, trajectory_store = output_writer.restore_map() or (atlas, trajectory_store)
                first_map_id = _MAP_IDS_PER_RESTART * output_writer.restart_count
        self._start_mapping(atlas, trajectory_store, first_map_id)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_exception: object) -> None:
        self.close()

    @property
    def atlas(self) -> Atlas:
        return self.tracker.confirmed_atlas

    @property
    def mesh_blocks(self) -> dict[int, MeshBlocks]:
        """The current surfaces of the main map, the largest and the one in use, by map id."""
        return self._fusion_worker.mesh_blocks

    @property
    def save_error(self) -> str:
        """Why automatic saving fails at present; empty if it does not."""
        return "" if self._autosave_worker is None else self._autosave_worker.save_error

    def attach_output_writer(self, output_writer: OutputWriter) -> None:
        """Send the records of all later frames, and automatic saves, to `output_writer`."""
        self._output_writer = output_writer
        self._autosave_worker = AutosaveWorker(
            output_writer, self.settings.scheduling, self._scheduler
        )
        output_writer.settings = self.settings

    def set_camera(self, camera: str | os.PathLike[str] | CameraCalibration | None) -> None:
        """Change the endoscope of `process_frame`. The map and the registration are kept."""
        self._calibration = (
            read_calibration(Path(camera)) if isinstance(camera, str | os.PathLike) else camera
        )

    def process_frame(
        self, image: Array, stamp_ns: int, depth: Array | None = None
    ) -> NavigationResult:
        """Process one image as the camera delivered it. The caller may reuse its buffers.

        Args:
            image: (height, width, 3) uint8 RGB.
            stamp_ns: Capture time in nanoseconds, on any clock that increases.
            depth: (height, width) sensor depth in metres; 0 where there is none.
        """
        arrival_time_ns = time.time_ns()
        raw_image = make_raw_image(image, stamp_ns, depth, self._calibration)
        with self._lock:
            result = self.process_rectified_frame(self.rectifier(raw_image), arrival_time_ns)
            self.run_deferred_jobs()
        return result

    def process_rectified_frame(
        self,
        frame: Frame,
        arrival_time_ns: int | None = None,
        dropped_count: int = 0,
        publish: Callable[[NavigationResult], None] | None = None,
    ) -> NavigationResult:
        """Track `frame` and check its integrity. Nothing slower runs between image and pose.

        The recorded latency runs from `arrival_time_ns` (wall clock) until `publish` has returned.
        `dropped_count` is the number of frames that were dropped just before this one.
        """
        arrival_time_ns = arrival_time_ns or time.time_ns()
        with self._lock:
            self._require_running()
            estimate = self.tracker.track_frame(frame)
            self._last_estimate = estimate
            self._update_main_map(estimate)
            result = self._create_result(estimate, _compute_frame_lens(frame, estimate))
            if publish is not None:
                publish(result)
            latency_ms = (time.time_ns() - arrival_time_ns) / 1e6
            self._record_result(frame, result, latency_ms, dropped_count)
        return result

    def run_deferred_jobs(self, fuse_surface: bool = True) -> None:
        """Start and collect the background jobs. Call once after each frame is published."""
        with self._lock:
            estimate = self._last_estimate
            if estimate is None:
                return
            self.tracker.commit_tracked_frame()
            if fuse_surface:
                self._fusion_worker.run_deferred_jobs(self.atlas, self.main_map_id, estimate)
                self.tracker.raycast_view = self._fusion_worker.raycast_view
            if self._autosave_worker is not None:
                self._autosave_worker.run_deferred_jobs(estimate.stamp_ns, self._take_snapshot)
            if self.registration_source is not None:
                self.registration_source.run_deferred_jobs(self.atlas, self.main_map_id, estimate)

    def report_missing_frame(self, stamp_ns: int, state: State, reason: str) -> NavigationResult:
        """Return the result to publish while no frame arrives. It is not counted as a frame."""
        with self._lock:
            result = self._create_result(Estimate(stamp_ns, state, reason, self.main_map_id))
            if self._output_writer is not None and self._last_estimate is not None:
                self._output_writer.record_events(self._last_estimate.stamp_ns, result)
        return result

    def request_registration(self) -> str:
        """Undo `clear_registration`, and search the whole CT again."""
        return self._get_registration_worker().request_registration()

    def clear_registration(self) -> str:
        """Give no pose in the CT, live or final, until `request_registration` is called."""
        return self._get_registration_worker().clear_registration()

    def add_fiducial_observation(self) -> str:
        """Take the centre of the last frame as the next point of the `landmarks` setting."""
        estimate = self._last_estimate
        is_in_main_map = estimate is not None and estimate.map_id == self.main_map_id
        T_map_camera = estimate.pose if estimate is not None and is_in_main_map else None
        return self._get_registration_worker().add_fiducial_observation(T_map_camera)

    def save_map(self) -> Future[Path]:
        """Write the current map, trajectories and mesh in the background.

        The future holds the output directory, or the EndoNavError of a failed write.
        """
        if self._autosave_worker is None:
            raise EndoNavError("the navigator has no output_writer to save to")
        with self._reset_lock:
            self._require_running()
            if not self.atlas.keyframes:
                raise EndoNavError("nothing is mapped yet")
            return self._autosave_worker.save_snapshot(self._take_snapshot())

    def reset_map(self) -> Path | None:
        """Start an empty map. Return the directory that the old one was archived in, if any."""
        with self._lock, self._reset_lock:
            self._require_running()
            archive_directory = None
            if self._output_writer and self._autosave_worker and self.atlas.keyframes:
                self._autosave_worker.wait_until_idle()
                archive_directory = self._output_writer.archive_run(self._take_snapshot())
            if self.atlas.keyframes:
                self.statistics = RunStatistics()
            self.tracker.close()
            self._fusion_worker.close()
            atlas = Atlas.make_empty(select_tracking_size(self.settings.image_size))
            self._start_mapping(atlas, TrajectoryStore(), self.tracker.next_map_id)
        logger.info("The map was reset")
        return archive_directory

    def get_mesh(self) -> Mesh:
        """Return the main map's current surface, in map units."""
        return self.mesh_blocks.get(self.main_map_id, MeshBlocks()).merge_blocks()

    def get_trajectory(self, max_pose_count: int = 2**31) -> Trajectory:
        """Return the main map's frame poses as currently optimized, in map units."""
        return self.tracker.trajectory_store.get_optimized_trajectory(
            self.atlas, self.main_map_id, max_pose_count
        )

    def get_map_snapshot(self, max_pose_count: int = MAX_POSE_COUNT) -> MapSnapshot:
        """Return the main map's landmarks and keyframe poses, as registration uses them."""
        return take_snapshot(self.atlas, self.main_map_id, max_pose_count)

    def get_map_frame_id(self, map_id: int) -> str:
        return "map" if map_id == self.main_map_id else f"map_{map_id}"

    def get_main_map_registration(self) -> Registration | None:
        """Return the registration that sets the main map's scale, if there is one."""
        return select_map_registration(self._get_registration(), self.main_map_id)

    def finish_mapping(self) -> RunResult:
        """Optimize all maps and register the largest one. No frame may follow."""
        with self._lock, self._reset_lock:
            self._is_finished = True
            if self._autosave_worker is not None:
                self._autosave_worker.wait_until_idle()
            self.tracker.finish_mapping()
            self.main_map_id = find_largest_map(self.atlas)
            release_memory()
            registration = None
            airway = None
            if self.registration_source is not None:
                map_snapshot = self.get_map_snapshot()
                registration, airway = self.registration_source.finish_registration(map_snapshot)
            snapshot = self._take_snapshot()
            map_ids = np.union1d(
                self.atlas.keyframe_states["map"], snapshot.frame_records["live_map"]
            ).tolist()
            return RunResult(
                snapshot,
                self._create_map_result(self.main_map_id),
                tuple(
                    self._create_map_result(map_id)
                    for map_id in map_ids
                    if map_id != self.main_map_id
                ),
                registration,
                airway,
                self.statistics,
                self.proximity_monitor,
            )

    def close(self) -> None:
        """Wait for the background jobs and end their threads."""
        self._is_finished = True
        self.tracker.close()
        self._fusion_worker.close()
        if self._autosave_worker is not None:
            self._autosave_worker.close()
        if self.registration_source is not None:
            self.registration_source.close()

    def _require_running(self) -> None:
        if self._is_finished:
            raise EndoNavError("the navigator has finished: create a new one")

    def _create_registration_worker(self, ct: Path) -> "RegistrationWorker":
        # Imported here, so that SimpleITK is loaded only with a CT.
        from endo_nav.pipeline.registration_worker import create_registration_worker

        worker = create_registration_worker(ct, self.settings, self._scheduler)
        warm_up_kernels(airway=worker.airway)
        return worker

    def _load_networks(self, has_rig: bool) -> NetworkSet:
        from endo_nav.pipeline.network_loader import (
            load_depth_estimator,
            load_networks,
            validate_weights,
        )

        validate_weights(self.settings, tracks_tools=has_rig)
        networks = load_networks(self.settings, load_depth_estimator(self.settings))
        warm_up_kernels(networks=networks)
        return networks

    def _start_mapping(
        self, atlas: Atlas, trajectory_store: TrajectoryStore, first_map_id: int
    ) -> None:
        settings = self.settings
        options = SlamOptions(settings.tracking, settings.keyframes, settings.loop_closing)
        self.tracker = Tracker(
            self.networks, atlas, trajectory_store, self._scheduler, first_map_id, options
        )
        self.main_map_id = find_largest_map(atlas) if atlas.keyframes else first_map_id
        self._fusion_worker = FusionWorker(self.settings, self._scheduler, self.networks.device)
        sdf_mm = None if self.airway is None else self.airway.sdf_mm
        self._integrity_monitor = IntegrityMonitor(settings.integrity, sdf_mm)
        self._last_estimate = None

    def _get_registration_worker(self) -> "RegistrationWorker":
        from endo_nav.pipeline.registration_worker import RegistrationWorker

        if not isinstance(self.registration_source, RegistrationWorker):
            raise EndoNavError("the navigator was created without a ct")
        return self.registration_source

    def _get_registration(self) -> Registration | None:
        source = self.registration_source
        return None if source is None else source.get_registration()

    def _update_main_map(self, estimate: Estimate) -> None:
        """Select the largest map; with a CT, the map in use, since only that one can navigate."""
        options = self.settings.scheduling
        keyframe_counts = np.bincount(
            self.atlas.keyframe_states["map"], minlength=max(self.main_map_id, estimate.map_id) + 1
        )
        is_navigable = keyframe_counts >= options.min_navigable_keyframe_count
        is_navigable &= self._get_registration() is not None
        map_id = self.main_map_id
        if is_navigable[estimate.map_id] and estimate.state == State.TRACKING:
            map_id = estimate.map_id
        elif not is_navigable[map_id] and (
            keyframe_counts.max() > options.main_map_switch_ratio * keyframe_counts[map_id]
        ):
            map_id = int(keyframe_counts.argmax())
        if map_id != self.main_map_id:
            self.main_map_id = map_id
            logger.info("Map %d is now the main map", map_id)

    def _create_result(self, estimate: Estimate, lens: Array | None = None) -> NavigationResult:
        registration = self._get_registration()
        ct_pose = self._integrity_monitor.compute_ct_pose(
            estimate, registration, self.main_map_id, self.atlas.revision
        )
        time_s = estimate.stamp_ns / SECOND_NS
        if ct_pose is not None:
            self.guidance_monitor.update_scope(
                time_s,
                is_tracking=True,
                T_ct_camera=ct_pose.T_ct_camera,
                predicted_tre_mm=ct_pose.predicted_tre_mm,
                view_depth_mm=ct_pose.view_depth_mm,
                lens=lens,
            )
        elif estimate.state != State.TRACKING:
            self.guidance_monitor.update_scope(time_s, is_tracking=False, reason=estimate.reason)
        else:
            has_ct = registration is not None or self.airway is not None
            reason = self._integrity_monitor.rejection_reason if has_ct else NO_CT_REASON
            self.guidance_monitor.update_scope(time_s, is_tracking=True, reason=reason)
        is_in_main_map = estimate.map_id == self.main_map_id
        return NavigationResult(
            estimate,
            self.get_map_frame_id(estimate.map_id),
            ct_pose,
            registration,
            select_map_registration(registration, self.main_map_id) if is_in_main_map else None,
            self.guidance_monitor.get_state(time_s),
        )

    def _record_result(
        self, frame: Frame, result: NavigationResult, latency_ms: float, dropped_count: int
    ) -> None:
        estimate = result.estimate
        record = FrameRecord(
            estimate.stamp_ns,
            estimate.state,
            estimate.reason,
            latency_ms,
            estimate.inlier_count,
            dropped_count,
        )
        self.statistics.record_frame(record)
        if self._output_writer is not None:
            self._output_writer.add_frame(frame, record, result, self.atlas.loop_closure_count)

    def _take_snapshot(self) -> MappingSnapshot:
        # The records are read first, so that the atlas has every keyframe that they refer to.
        frame_records = self.tracker.trajectory_store.records
        map_id = find_largest_map(self.atlas)
        mesh_blocks = self.mesh_blocks.get(map_id, MeshBlocks())
        return MappingSnapshot(self.atlas, frame_records, map_id, mesh_blocks)

    def _create_map_result(self, map_id: int) -> MapResult:
        atlas = self.atlas
        trajectory_store = self.tracker.trajectory_store
        has_keyframes = len(atlas.get_keyframe_indices(map_id)) > 0
        return MapResult(
            map_id,
            atlas,
            trajectory_store.get_online_trajectory(map_id),
            trajectory_store.get_optimized_trajectory(atlas, map_id),
            self._fusion_worker.release_surface_mapper(map_id) if has_keyframes else None,
        )
