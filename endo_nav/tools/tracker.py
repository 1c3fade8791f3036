"""Multi-view tracking of all tools of a rig, from its images to an estimate for each."""

import logging
import time
from collections.abc import Sequence
from functools import cache

import numpy as np

from endo_nav.config.options.tools import ToolTrackingOptions
from endo_nav.geometry.frames import SECOND_NS
from endo_nav.geometry.transforms import invert_transform, make_transform, rotate_covariance
from endo_nav.ingest.raw_image import RawImage
from endo_nav.runtime.arrays import Array
from endo_nav.runtime.process import count_cores
from endo_nav.runtime.workers import BackgroundWorker, Scheduler
from endo_nav.tools.camera_view import CameraView, ProjectionTable
from endo_nav.tools.contour_optimizer import ContourOptimizer, ToolFit, create_templates
from endo_nav.tools.contour_sampler import ContourSampler
from endo_nav.tools.detector import ToolDetector, estimate_workspace_center
from endo_nav.tools.estimate import ToolEstimate
from endo_nav.tools.extrinsics import ExtrinsicsMonitor, PairMatches
from endo_nav.tools.fit_verification import (
    is_fit_better,
    is_fit_supported,
    is_fit_verified,
    is_roll_ambiguous,
)
from endo_nav.tools.image_buffer import CATCH_UP_INTERVAL_NS, MAX_CATCH_UP_STEPS, ImageBuffer
from endo_nav.tools.kalman_filter import make_lever_arm
from endo_nav.tools.rig import Rig
from endo_nav.tools.shaft_frame import find_shaft_frame
from endo_nav.tools.time_offsets import TimeOffsetEstimator
from endo_nav.tools.timing_monitor import TimingMonitor
from endo_nav.tools.tool_search import ToolSearch
from endo_nav.tools.track import FRAME_INTERVAL_NS, ToolTrack
from endo_nav.tracking.estimate import State

logger = logging.getLogger(__name__)

_RECOVERY_INTERVAL_NS = SECOND_NS // 11
_MAX_SYNC_TOLERANCE_NS = SECOND_NS // 70
_SYNC_TOLERANCE_RATIO = 0.43  # of the shortest frame interval


class RigTracker:
    """add_image may be called from one thread for each camera, beside track_tools."""

    def __init__(
        self,
        rig: Rig,
        detector: ToolDetector,
        edge_weights: tuple[Array, ...],
        options: ToolTrackingOptions,
        scheduler: Scheduler,
    ) -> None:
        self.time_offsets = TimeOffsetEstimator(list(rig.cameras), options)
        self.tracking_cpu_time_s = 0.0  # without decoding and detection
        # In real time, each core serves one camera at 30 Hz beside the endoscope.
        self.is_short_of_cores = len(rig.cameras) > count_cores()
        self.live_interval_ns = FRAME_INTERVAL_NS * (2 if self.is_short_of_cores else 1)
        self._rig = rig
        self._options = options
        self._is_real_time = scheduler.is_real_time
        camera_poses = {name: camera.pose for name, camera in rig.cameras.items()}
        workspace_center = estimate_workspace_center(list(camera_poses.values()))
        self._matching_worker: BackgroundWorker[list[PairMatches]] = scheduler.create_worker(
            "background matching", niceness=9
        )
        self.extrinsics = ExtrinsicsMonitor(
            camera_poses, workspace_center, options, self._matching_worker
        )
        self._tracks: dict[str, ToolTrack] = {}  # their poses are T_rig_shaft
        self._T_shaft_tip: dict[str, Array] = {}
        refit_interval_s = options.live_refit_interval_s if scheduler.is_real_time else 0.0
        for name, tool in rig.tools.items():
            T_tip_shaft = find_shaft_frame(tool.mesh)
            is_curved = T_tip_shaft is not None
            T_shaft_tip = np.eye(4) if T_tip_shaft is None else invert_transform(T_tip_shaft)
            sampler = ContourSampler(tool.mesh.transform_vertices(T_shaft_tip), is_curved)
            self._tracks[name] = ToolTrack(
                ContourOptimizer(sampler, edge_weights), options, refit_interval_s
            )
            self._T_shaft_tip[name] = T_shaft_tip
        self._buffers = {name: ImageBuffer() for name in rig.cameras}
        self._get_projection = cache(self._create_projection)
        self._search = ToolSearch(self._tracks, detector, options, scheduler)
        self._timing = TimingMonitor(self.time_offsets, self._get_view, options, self._is_real_time)
        self._recovery_stamp_ns = -SECOND_NS
        self._preview_detections: dict[str, ToolFit] = {}
        self._last_stamp_ns = 0
        self._tracked_names: list[str] = []

    def _create_projection(self, camera_name: str, height: int, width: int) -> ProjectionTable:
        return ProjectionTable(self._rig.cameras[camera_name].calibration.resize_to(width, height))

    def _create_view(self, camera_name: str, image: Array, delay_s: float = 0.0) -> CameraView:
        projection = self._get_projection(camera_name, *image.shape[:2])
        T_camera_rig = invert_transform(self.extrinsics.camera_poses[camera_name])
        return CameraView(camera_name, projection, T_camera_rig, image, delay_s)

    def add_image(self, camera_name: str, image: RawImage) -> None:
        """Raises InputError if the image's shape differs from the camera's calibration."""
        self._get_projection(camera_name, image.pixels.height, image.pixels.width)
        # A slow search outlasts the recent images, and its result is then tracked to the present.
        is_searching = self._is_real_time and not self._search.is_idle
        self._buffers[camera_name].add_image(image, retain_expired=is_searching)

    def compute_sync_tolerance_ns(self) -> float:
        """Return the difference up to which two stamps count as one, given the frame rates."""
        interval_ns = min(buffer.estimate_frame_interval_ns() for buffer in self._buffers.values())
        return min(_SYNC_TOLERANCE_RATIO * interval_ns, _MAX_SYNC_TOLERANCE_NS)

    def warm_up_kernels(self) -> None:
        """Load the kernels and build the search volume before the first image arrives."""
        views = []
        for name, camera in self._rig.cameras.items():
            shape = (camera.calibration.height, camera.calibration.width, 3)
            views.append(self._create_view(name, np.zeros(shape, np.uint8)))
        self._search.detect_tools(views, -SECOND_NS, list(self._tracks)[:1], {})
        for track in self._tracks.values():  # blank images end the search before any tracking
            pose = invert_transform(views[0].T_camera_rig) @ make_transform(np.eye(3), np.eye(3)[2])
            fit = track.optimizer.track_pose(views, pose, np.zeros(6), np.eye(6))
            templates = create_templates(views, fit, np.zeros(6))
            track.optimizer.follow_templates(views, fit, templates, track.state)

    def preview_images(self, images: dict[str, RawImage]) -> None:
        """Check the extrinsics and find the tools in recordings' first images, before they play.

        A live camera gets that time before the endoscope is inserted.
        """
        views = [self._create_view(name, image.convert_to_rgb()) for name, image in images.items()]
        views = self.extrinsics.update_extrinsics(views, -SECOND_NS)
        self._preview_detections = self._search.detect_tools(
            views, -SECOND_NS, list(self._tracks), {}
        )

    def get_latest_stamps_ns(self) -> dict[str, int]:
        """Return the stamp of each camera's newest image, corrected by its time offset."""
        return {
            name: stamp_ns + self.time_offsets.offsets_ns[name]
            for name, buffer in self._buffers.items()
            if (stamp_ns := buffer.get_latest_stamp_ns()) is not None
        }

    def initialize_tool_pose(self, tool_name: str, stamp_ns: int, pose: Array) -> None:
        """Start a track at pose (T_rig_tip), for a tool that the detector cannot find."""
        T_rig_shaft = pose @ invert_transform(self._T_shaft_tip[tool_name])
        self._tracks[tool_name].initialize_pose(stamp_ns, T_rig_shaft, is_verified=True)

    def _get_view(self, camera_name: str, stamp_ns: int) -> CameraView | None:
        camera_stamp_ns = stamp_ns - self.time_offsets.offsets_ns[camera_name]
        image = self._buffers[camera_name].find_nearest_image(camera_stamp_ns)
        if image is None:
            return None
        delay_s = (image.stamp_ns - camera_stamp_ns) / SECOND_NS
        if abs(delay_s) > self._options.max_image_delay_s:
            return None
        return self._create_view(camera_name, image.convert_to_rgb(), delay_s)

    def get_views(self, stamp_ns: int) -> list[CameraView]:
        """Return the image nearest to stamp_ns of each camera that has one."""
        return [view for name in self._rig.cameras if (view := self._get_view(name, stamp_ns))]

    def track_tools(self, stamp_ns: int) -> dict[str, ToolEstimate]:
        """Return an estimate for every tool of the rig."""
        views = self.extrinsics.update_extrinsics(self.get_views(stamp_ns), stamp_ns)
        start_time_s = time.thread_time()
        if views and not self.extrinsics.invalid_reason:
            estimates = {
                name: self._create_estimate(name, fit, views, stamp_ns)
                for name, fit in self._update_tracks(views, stamp_ns).items()
            }
        else:
            reason = self.extrinsics.invalid_reason or "no camera has an image at this stamp"
            estimate = ToolEstimate.create_lost(reason)
            estimates = dict.fromkeys(self._tracks, estimate)
        self.tracking_cpu_time_s += time.thread_time() - start_time_s
        return estimates

    def close(self) -> None:
        self._search.close()
        self._matching_worker.close()

    def _update_tracks(self, views: list[CameraView], stamp_ns: int) -> dict[str, ToolFit | None]:
        if self._is_real_time and stamp_ns - self._last_stamp_ns < SECOND_NS:
            # Templates need small steps, and cost little. A refit is slow, and reaches further.
            has_templates = all(self._tracks[name].has_templates for name in self._tracked_names)
            step_ns = FRAME_INTERVAL_NS if has_templates else CATCH_UP_INTERVAL_NS
            step_ns = max(step_ns, self.live_interval_ns)
            start_ns = self._last_stamp_ns + step_ns
            self._track_skipped_stamps(
                self._tracked_names, start_ns, stamp_ns - step_ns * 2 // 3, step_ns
            )
        while self._preview_detections:
            name, preview = self._preview_detections.popitem()
            self._tracks[name].initialize_pose(stamp_ns, preview.pose)
        fits = {name: track.update_pose(views, stamp_ns) for name, track in self._tracks.items()}
        verified_fits = {
            name: fit for name, fit in fits.items() if fit and is_fit_verified(fit, self._options)
        }
        if abs(stamp_ns - self._recovery_stamp_ns) >= _RECOVERY_INTERVAL_NS:
            self._recovery_stamp_ns = stamp_ns
            for name in (name for name in self._tracks if fits[name] is None):
                candidates = {name: self._tracks[name].recover_pose(views, stamp_ns)}
                if detection := self._search.select_detections(candidates, verified_fits).get(name):
                    self._tracks[name].initialize_pose(stamp_ns, detection.pose)
                    fits[name] = self._tracks[name].update_pose(views, stamp_ns)
                    verified_fits[name] = detection
        self._search.submit_due_search(views, stamp_ns, fits, verified_fits)
        for name, detection in self._search.poll_detections(stamp_ns).items():
            fit = fits[name]
            if fit is None or (name not in verified_fits and is_fit_better(detection, fit)):
                logger.debug("Detected %s at stamp_ns=%d", name, self._search.stamp_ns)
                track = self._tracks[name]
                track.initialize_pose(self._search.stamp_ns, detection.pose, fit is not None)
                self._track_skipped_stamps(
                    [name], self._search.stamp_ns, stamp_ns, CATCH_UP_INTERVAL_NS
                )
                fits[name] = track.update_pose(views, stamp_ns)
        self._last_stamp_ns = stamp_ns
        self._tracked_names = [name for name, fit in fits.items() if fit is not None]
        if self._search.is_idle:
            for buffer in self._buffers.values():
                buffer.release_retained_images()
        return fits

    def _track_skipped_stamps(
        self, tool_names: list[str], start_ns: int, end_ns: int, step_ns: int
    ) -> None:
        """Track through [start_ns, end_ns), since one long step would lose the tool."""
        for stamp_ns in range(start_ns, end_ns, step_ns)[:MAX_CATCH_UP_STEPS]:
            if tool_names and (views := self.get_views(stamp_ns)):
                for name in tool_names:
                    self._tracks[name].update_pose(views, stamp_ns)

    def _compute_tip_covariance(
        self, name: str, fit: ToolFit, views: Sequence[CameraView]
    ) -> Array:
        """Return (6, 6) along the rig's axes, including the uncertainty of the extrinsics."""
        lever_arm = make_lever_arm(self._T_shaft_tip[name][:3, 3])
        covariance = (
            lever_arm @ self._tracks[name].uncertainty.compute_covariance(fit) @ lever_arm.T
        )
        covariance = rotate_covariance(fit.pose, covariance)
        distance_m = max(np.linalg.norm(fit.pose[:3, 3] - view.camera_center) for view in views)
        covariance[:3, :3] += (self.extrinsics.rotation_sigma_rad * distance_m) ** 2 / 3 * np.eye(3)
        return covariance

    def _create_estimate(
        self, name: str, fit: ToolFit | None, views: Sequence[CameraView], stamp_ns: int
    ) -> ToolEstimate:
        if fit is None:
            return ToolEstimate.create_lost("it is not in view")
        options = self._options
        track = self._tracks[name]
        max_timing_error_m = self._timing.update_offsets(track, fit, views, stamp_ns)
        if 1000 * max_timing_error_m > options.max_timing_error_mm:
            return ToolEstimate.create_lost("the cameras' time offsets are being measured")
        if is_roll_ambiguous(fit, track.optimizer.model, options):
            return ToolEstimate.create_lost(
                "its curved tip is hidden, and its round handle shows no roll"
            )
        covariance = self._compute_tip_covariance(name, fit, views)
        view_count = track.count_shaft_views(fit)
        if not track.optimizer.model.has_shaft:
            limit_mm = options.max_object_sigma_mm
        elif len(views) == 1:
            limit_mm = options.max_monocular_tip_sigma_mm
        else:
            limit_mm = options.max_tip_sigma_mm
        is_uncertain = track.may_have_drifted or not is_fit_supported(fit, options)
        if is_uncertain or np.trace(covariance[:3, :3]) > (limit_mm / 1000) ** 2:
            return ToolEstimate.create_lost(
                f"its tip cannot be located to {limit_mm:g} mm; cameras that see it: {view_count}"
            )
        track.learn_edge_biases(views, fit)
        # A uniform distribution up to max_timing_error_m, spread over the three axes.
        covariance[:3, :3] += max_timing_error_m**2 / 9 * np.eye(3)
        return ToolEstimate(
            State.TRACKING,
            "",
            track.hold_roll(fit.pose) @ self._T_shaft_tip[name],
            covariance,
            view_count,
            not track.optimizer.model.is_axisymmetric,
        )
