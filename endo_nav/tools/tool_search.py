"""The search for a rig's lost tools, on its own thread: when, where, and which results count."""

from collections.abc import Sequence
from functools import partial

import numpy as np

from endo_nav.config.options.tools import ToolTrackingOptions
from endo_nav.geometry.frames import SECOND_NS
from endo_nav.runtime.arrays import Array
from endo_nav.runtime.workers import BackgroundWorker, Scheduler
from endo_nav.tools.camera_view import CameraView
from endo_nav.tools.contour_optimizer import ToolFit
from endo_nav.tools.detector import ToolDetector
from endo_nav.tools.fit_verification import (
    compute_fit_score,
    is_fit_verified,
)
from endo_nav.tools.template_search import TemplateDetector
from endo_nav.tools.track import ToolTrack

_SLOW_SEARCH_INTERVAL_FACTOR = 4
# Just below the tracking: the search shares its GIL, and the pauses bound its CPU time.
_SEARCH_NICENESS = 2
# In real time, the next search of the workspace waits for this multiple of the last one's duration;
# and for that duration if no lost tool has a last pose to be searched for meanwhile.
_LOCAL_SEARCH_TIME_FACTOR = 3
_MIN_LOCAL_DURATION_NS = 2 * SECOND_NS  # after a loss


def _are_shafts_collinear(pose: Array, other_pose: Array) -> bool:
    axis = pose[:3, 2]
    distance_m = np.linalg.norm(np.cross(other_pose[:3, 3] - pose[:3, 3], axis))
    return bool(abs(axis @ other_pose[:3, 2]) > 0.99 and distance_m < 0.006)


class ToolSearch:
    """Call submit_due_search and then poll_detections at each stamp."""

    def __init__(
        self,
        tracks: dict[str, ToolTrack],
        detector: ToolDetector,
        options: ToolTrackingOptions,
        scheduler: Scheduler,
    ) -> None:
        self.stamp_ns = -SECOND_NS  # of the last search's images
        self._tracks = tracks
        self._detector = detector
        self._options = options
        self._is_real_time = scheduler.is_real_time
        self._object_detectors = {
            name: TemplateDetector(track.optimizer, options)
            for name, track in tracks.items()
            if not track.optimizer.model.has_shaft
        }
        self._worker: BackgroundWorker[dict[str, ToolFit]] = scheduler.create_worker(
            "tool search", niceness=_SEARCH_NICENESS, may_preempt=True
        )
        self._complete_stamp_ns = -SECOND_NS  # the last at which every tool was verified
        self._is_search_local = False
        self._local_start_ns = 0  # of the period in which the workspace is not searched
        self._local_duration_ns = 0
        self._pause_ns = 0

    @property
    def is_idle(self) -> bool:
        return self._worker.is_idle

    def close(self) -> None:
        self._worker.close()

    def submit_due_search(
        self,
        views: Sequence[CameraView],
        stamp_ns: int,
        fits: dict[str, ToolFit | None],
        verified_fits: dict[str, ToolFit],
    ) -> None:
        """fits holds every tool's result at stamp_ns."""
        # A tracked object is not searched for: the result could be a symmetric pose.
        lost_names = [
            name
            for name, fit in fits.items()
            if name not in verified_fits and (fit is None or name not in self._object_detectors)
        ]
        are_all_tracked = all(fits.values()) and len(views) > 1
        if self._is_real_time and not lost_names:  # most occlusions end before a search is needed
            self._complete_stamp_ns = stamp_ns
        if self._is_real_time and are_all_tracked:  # a tool usually returns near where it was lost
            self._start_local_period(stamp_ns, max(self._local_duration_ns, _MIN_LOCAL_DURATION_NS))
        elapsed_ns = abs(stamp_ns - self.stamp_ns)
        # A partly hidden tool rarely drifts far, and the search for an object is slow.
        if are_all_tracked:
            elapsed_ns = min(elapsed_ns, abs(stamp_ns - self._complete_stamp_ns))
            elapsed_ns //= _SLOW_SEARCH_INTERVAL_FACTOR
        elif self._object_detectors.keys() >= {*lost_names}:
            elapsed_ns //= _SLOW_SEARCH_INTERVAL_FACTOR
        if lost_names and self.is_idle and elapsed_ns >= SECOND_NS / self._options.search_rate_hz:
            local_poses = {
                name: self._tracks[name].state.pose
                for name in lost_names
                if self._tracks[name].is_locally_searchable(views)
            }
            local_elapsed_ns = abs(stamp_ns - self._local_start_ns)
            if not local_poses and local_elapsed_ns < self._pause_ns:
                return
            self._is_search_local = bool(local_poses) and local_elapsed_ns < self._local_duration_ns
            self.stamp_ns = stamp_ns
            if self._is_search_local:
                job = partial(self._detect_near_poses, views, local_poses, verified_fits)
            else:
                job = partial(self.detect_tools, views, stamp_ns, lost_names, verified_fits)
            self._worker.submit_job(job, 1)

    def poll_detections(self, stamp_ns: int) -> dict[str, ToolFit]:
        """Return the result of a search that has ended. It belongs to self.stamp_ns."""
        detections = self._worker.poll_result()
        if detections is not None and self._is_real_time and not self._is_search_local:
            self._pause_ns = min(abs(stamp_ns - self.stamp_ns), SECOND_NS)
            self._start_local_period(stamp_ns, _LOCAL_SEARCH_TIME_FACTOR * self._pause_ns)
        return detections or {}

    def _start_local_period(self, stamp_ns: int, duration_ns: int) -> None:
        self._local_start_ns = stamp_ns
        self._local_duration_ns = duration_ns

    def _detect_near_poses(
        self, views: Sequence[CameraView], poses: dict[str, Array], tracked_fits: dict[str, ToolFit]
    ) -> dict[str, ToolFit]:
        candidates = {}
        for name, pose in poses.items():
            track = self._tracks[name]
            distribution = self._detector.search_near_pose(views, track.optimizer.model, pose)
            candidates[name] = track.refine_local_detections(views, distribution.get_modes())
        return self.select_detections(candidates, tracked_fits)

    def detect_tools(
        self,
        views: Sequence[CameraView],
        stamp_ns: int,
        tool_names: list[str],
        tracked_fits: dict[str, ToolFit],
    ) -> dict[str, ToolFit]:
        """Search the whole workspace, on the calling thread."""
        candidates = {
            name: detector.detect_object(views)
            for name, detector in self._object_detectors.items()
            if name in tool_names
        }
        shaft_names = [name for name in tool_names if name not in candidates]
        if shaft_names:
            self._detector.extract_features(views, stamp_ns)
        for name in shaft_names:
            track = self._tracks[name]
            distribution = self._detector.compute_pose_distribution(track.optimizer.model)
            candidates[name] = track.refine_detections(views, distribution.get_modes())
        return self.select_detections(candidates, tracked_fits)

    def select_detections(
        self, candidates: dict[str, ToolFit | None], tracked_fits: dict[str, ToolFit]
    ) -> dict[str, ToolFit]:
        """Return the verified candidates whose shaft belongs to no better or tracked fit."""
        verified = [
            (name, fit)
            for name, fit in candidates.items()
            if fit is not None and is_fit_verified(fit, self._options)
        ]
        detections: dict[str, ToolFit] = {}
        for name, fit in sorted(verified, key=lambda item: -compute_fit_score(item[1])):
            other_fits = (*tracked_fits.values(), *detections.values())
            if not any(_are_shafts_collinear(fit.pose, other.pose) for other in other_fits):
                detections[name] = fit
        return detections
