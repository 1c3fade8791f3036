"""Tracking of an instrument in the endoscope's image, where its known radius gives its range."""

from collections import deque
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import NamedTuple

import numpy as np

from endo_nav.config.options.tools import ToolTrackingOptions
from endo_nav.geometry.camera import CameraCalibration, PinholeCamera
from endo_nav.geometry.frames import SECOND_NS, Frame
from endo_nav.geometry.mesh import Mesh
from endo_nav.geometry.transforms import make_transform, rotate_covariance
from endo_nav.runtime.arrays import Array
from endo_nav.runtime.workers import BackgroundWorker, Scheduler
from endo_nav.tools.camera_view import CameraView, ProjectionTable
from endo_nav.tools.close_range_sampler import MAX_VISIBLE_LENGTH_M, TIP_PART, CloseRangeSampler
from endo_nav.tools.contour_optimizer import (
    FINE_SCHEDULE,
    ContourOptimizer,
    ToolFit,
)
from endo_nav.tools.endoscope_detector import TubeDetector, compute_chamfer_maps
from endo_nav.tools.estimate import ToolEstimate
from endo_nav.tools.instrument_segmentation import InstrumentRegion, segment_instrument
from endo_nav.tools.shaft_frame import estimate_centerline
from endo_nav.tracking.estimate import State

_SHELL_WIDTH_M = 0.001
_SHAFT_SHELLS = slice(3, 15)
_TIP_SHELLS = slice(1, 3)
_MIN_TIP_RADIUS_RATIO = 0.75
_MAX_SHAFT_RADIUS_M = 0.005
_HYPOTHESIS_COUNT = 4
_MIN_HYPOTHESIS_SEPARATION_M = 0.0015
_MIN_TIP_INLIER_RATIO = 0.3
_MIN_ACQUISITION_TIP_INLIER_RATIO = 0.6
_MIN_SEED_SEPARATION_M = 0.001
_MIN_SCORE_MARGIN = 0.08
_RECHECK_INTERVAL_S = 1.0
_SOFT_REGION_INTERVAL_S = 2.0
_MIN_SEED_SCORE = 0.3
_MIN_SHAFT_INLIER_RATIO = 0.2
_MAX_SEARCH_FRAME_COUNT = 15  # the result of a longer search skips the frames before these
_CATCH_UP_STRIDE = 2  # frames
_IDLE_INTERVAL_NS = SECOND_NS // 11  # between the frames that are checked for a new instrument
_MAX_SEED_AGE_S = 1.5
_SEARCH_NICENESS = 6  # below the tracking of known tools, whose GIL it shares


@lru_cache(maxsize=2)
def _create_projection(camera: PinholeCamera) -> ProjectionTable:
    return ProjectionTable(
        CameraCalibration(camera.size, camera.size, camera.K, "plumb_bob", np.zeros(5))
    )


def _create_view(frame: Frame) -> CameraView:
    projection = _create_projection(frame.camera)
    return CameraView("endoscope", projection, np.eye(4), frame.image, 0.0, frame.mask)


@dataclass(frozen=True)
class _Hypothesis:
    tool_name: str
    fit: ToolFit  # its pose is T_camera_tip

    @property
    def tip_inlier_ratio(self) -> float:
        """The shaft hides one side of a tip that curves away, but not the rim of its end."""
        return float(max(self.fit.part_inlier_ratios[0, TIP_PART], self.fit.axial_inlier_ratios[0]))

    @property
    def has_both_edges(self) -> bool:
        """Only both edges of the shaft give its range. A fold of tissue often matches one."""
        return bool(self.fit.part_inlier_ratios[0, TIP_PART + 1 :].max() > _MIN_SHAFT_INLIER_RATIO)

    @property
    def is_plausible(self) -> bool:
        """Whether the fit is worth refining."""
        return self.has_both_edges and self.score > _MIN_SEED_SCORE

    @property
    def score(self) -> float:
        return 0.75 * float(self.fit.inlier_ratios[0]) + 0.25 * self.tip_inlier_ratio

    def measure_tip_distance_m(self, other: "_Hypothesis") -> float:
        return float(np.linalg.norm((self.fit.pose - other.fit.pose)[:3, 3]))


class _Instrument(NamedTuple):
    detector: TubeDetector
    optimizer: ContourOptimizer[CloseRangeSampler]


class EndoscopeToolTracker:
    """Tracks one instrument at a time, of those in meshes (metres, in the tip frame)."""

    def __init__(
        self,
        meshes: dict[str, Mesh],
        edge_weights: tuple[Array, ...],
        options: ToolTrackingOptions,
        scheduler: Scheduler,
    ) -> None:
        self._instruments: dict[str, _Instrument] = {}
        self._lost_estimates: dict[str, ToolEstimate] = {}
        for name, mesh in meshes.items():
            centers, radii = estimate_centerline(mesh, _SHELL_WIDTH_M)
            radius_m = float(np.median(radii[_SHAFT_SHELLS]))
            reason = "it has no thin shaft for the endoscope to track"
            has_shaft = len(radii) >= _SHAFT_SHELLS.stop and 0 < radius_m < _MAX_SHAFT_RADIUS_M
            if has_shaft and radii[_TIP_SHELLS].mean() < _MIN_TIP_RADIUS_RATIO * radius_m:
                # A cone near the lens has the silhouette of a cylinder several times as far away.
                reason = "its tip is tapered, so the endoscope cannot tell its range"
            elif has_shaft:
                reason = "it is not in view"
                centerline = centers[1 : round(MAX_VISIBLE_LENGTH_M / _SHELL_WIDTH_M)]
                self._instruments[name] = _Instrument(
                    TubeDetector(centerline, radius_m),
                    ContourOptimizer(CloseRangeSampler(mesh, radius_m), edge_weights),
                )
            self._lost_estimates[name] = ToolEstimate.create_lost(reason)
        self._options = options
        self._current: _Hypothesis | None = None
        self._is_acquired = False  # whether _current descends from an unmistakable fit
        self._ambiguity = ""
        self._failed_search_count = 0
        self._search_worker: BackgroundWorker[list[_Hypothesis]] = scheduler.create_worker(
            "instrument search", niceness=_SEARCH_NICENESS, may_preempt=True
        )
        self._views_since_search: deque[CameraView] = deque(maxlen=_MAX_SEARCH_FRAME_COUNT)
        self._is_search_outdated = False  # whether the region has vanished since it began
        self._stamp_ns = 0
        self._search_stamp_ns = -(2**62)
        self._segmented_stamp_ns = -(2**62)

    @property
    def has_instruments(self) -> bool:
        """Whether the shape of any tool allows tracking it."""
        return bool(self._instruments)

    def warm_up_kernels(self, image_size: int) -> None:
        """Load the kernels before the first instrument appears."""
        view = _create_view(Frame.make_blank(0, image_size))
        pose = make_transform(np.eye(3), np.array([0.003, 0, 0.01]))
        for instrument in self._instruments.values():
            instrument.optimizer.optimize_pose([view], pose, np.zeros(6))
            instrument.detector.warm_up_kernels()

    def close(self) -> None:
        self._search_worker.close()

    def track_tools(self, frame: Frame) -> dict[str, ToolEstimate]:
        """Return an estimate for every instrument. Poses are T_camera_tip, in metres."""
        estimates = dict(self._lost_estimates)
        if not self._instruments:
            return estimates
        is_idle = self._current is None and self._search_worker.is_idle
        if is_idle and abs(frame.stamp_ns - self._segmented_stamp_ns) < _IDLE_INTERVAL_NS:
            return estimates
        self._segmented_stamp_ns = frame.stamp_ns
        region = None if frame.invalid_reason else segment_instrument(frame)
        if region is None:
            self._current = None
            if abs(frame.stamp_ns - self._stamp_ns) > _RECHECK_INTERVAL_S * SECOND_NS:
                self._failed_search_count = 0
            self._is_search_outdated = True
            return estimates
        self._update_hypothesis(frame, _create_view(frame), region)
        if self._current is not None:
            estimates[self._current.tool_name] = self._create_estimate(self._current)
        return estimates

    def _is_trackable(self, hypothesis: _Hypothesis) -> bool:
        return (
            hypothesis.score > self._options.min_endoscope_tracking_score
            and hypothesis.tip_inlier_ratio > _MIN_TIP_INLIER_RATIO
            and hypothesis.has_both_edges
        )

    def _is_unmistakable(self, hypothesis: _Hypothesis) -> bool:
        """A wrong slide or roll can pass _is_trackable, since the shaft's edges still fit."""
        return (
            hypothesis.score > self._options.min_endoscope_acquisition_score
            and hypothesis.tip_inlier_ratio > _MIN_ACQUISITION_TIP_INLIER_RATIO
        )

    def _refine_hypothesis(self, hypothesis: _Hypothesis, view: CameraView) -> _Hypothesis:
        optimizer = self._instruments[hypothesis.tool_name].optimizer
        fit = optimizer.optimize_pose([view], hypothesis.fit.pose, np.zeros(6))
        return _Hypothesis(hypothesis.tool_name, fit)

    def _poll_search(self) -> list[_Hypothesis]:
        """Return the best hypothesis of a search that has ended, tracked to the present frame."""
        hypotheses = self._search_worker.poll_result()
        if hypotheses is None or self._is_search_outdated:
            return []
        self._ambiguity = self._find_ambiguity(hypotheses)
        best = max(hypotheses, key=lambda hypothesis: hypothesis.score, default=None)
        if best is None or not best.is_plausible:
            return []
        for view in list(self._views_since_search)[::-_CATCH_UP_STRIDE][::-1]:
            best = self._refine_hypothesis(best, view)
        return [best]

    def _update_hypothesis(self, frame: Frame, view: CameraView, region: InstrumentRegion) -> None:
        interval_s = abs(frame.stamp_ns - self._stamp_ns) / SECOND_NS
        self._stamp_ns = frame.stamp_ns
        previous = self._current
        if previous is None or interval_s >= _MAX_SEED_AGE_S or not previous.is_plausible:
            previous = None
        hypotheses = [] if previous is None else [self._refine_hypothesis(previous, view)]
        if interval_s >= self._options.max_prediction_interval_s:
            self._is_acquired = any(map(self._is_unmistakable, hypotheses))
        is_tracked = self._is_acquired and any(map(self._is_trackable, hypotheses))
        # The search backs off while the region is something else, such as pale tissue.
        search_interval_s = (1 + self._failed_search_count // 4) / self._options.search_rate_hz
        search_interval_s = min(search_interval_s, _RECHECK_INTERVAL_S)
        if is_tracked and not self._ambiguity:
            search_interval_s = _RECHECK_INTERVAL_S
        elif not (is_tracked or region.has_sharp_boundary):
            search_interval_s = _SOFT_REGION_INTERVAL_S
        is_due = abs(frame.stamp_ns - self._search_stamp_ns) >= 0.99 * search_interval_s * SECOND_NS
        if not self._search_worker.is_idle:
            self._views_since_search.append(view)
        elif is_due:
            self._search_stamp_ns = frame.stamp_ns
            self._failed_search_count += 1
            self._is_search_outdated = False
            self._views_since_search.clear()
            self._search_worker.submit_job(
                partial(self._search_hypotheses, frame, view, region, hypotheses, is_tracked), 1
            )
        hypotheses = hypotheses + self._poll_search()
        best = max(hypotheses, key=lambda hypothesis: hypothesis.score, default=None)
        self._current = best
        is_continued = (
            is_tracked
            and best is not None
            and previous is not None
            and best.tool_name == previous.tool_name
            and best.measure_tip_distance_m(previous) < _MIN_HYPOTHESIS_SEPARATION_M
        )
        self._is_acquired = is_continued or (best is not None and self._is_unmistakable(best))
        if self._is_acquired and not self._ambiguity:
            self._failed_search_count = 0

    def _search_hypotheses(
        self,
        frame: Frame,
        view: CameraView,
        region: InstrumentRegion,
        known_hypotheses: list[_Hypothesis],
        is_tracked: bool,
    ) -> list[_Hypothesis]:
        """Return known_hypotheses, and those from each shaft with its slide and roll varied.

        If is_tracked, the shaft of the instrument in known_hypotheses is not searched for.
        """
        maps = compute_chamfer_maps(frame)
        hypotheses = list(known_hypotheses)
        tracked = known_hypotheses if is_tracked else []
        for name, instrument in self._instruments.items():
            seeds = [hypothesis for hypothesis in tracked if hypothesis.tool_name == name]
            if not seeds:
                poses = instrument.detector.search_poses(frame, region, maps)
                seeds = self._refine_distinct_poses(name, view, poses)
                hypotheses += seeds
            if not any(seed.has_both_edges for seed in seeds):
                continue
            pose = max(seeds, key=lambda hypothesis: hypothesis.score).fit.pose
            poses = instrument.detector.search_along_shaft(frame, region, maps, pose)
            hypotheses += self._refine_distinct_poses(name, view, poses)
        return hypotheses

    def _refine_distinct_poses(
        self, name: str, view: CameraView, poses: Array
    ) -> list[_Hypothesis]:
        """Refine the first of poses that differ in the position of the tip."""
        optimizer = self._instruments[name].optimizer
        hypotheses: list[_Hypothesis] = []
        while len(poses) and len(hypotheses) < _HYPOTHESIS_COUNT:
            # The contour changes with the pose at this range, so it is sampled again.
            fit = optimizer.optimize_pose([view], poses[0], np.zeros(6))
            fit = optimizer.optimize_pose([view], fit.pose, np.zeros(6), FINE_SCHEDULE)
            hypotheses.append(_Hypothesis(name, fit))
            distances_m = np.linalg.norm((poses - poses[0])[:, :3, 3], axis=1)
            poses = poses[distances_m > _MIN_SEED_SEPARATION_M]
        return hypotheses

    @staticmethod
    def _find_ambiguity(hypotheses: list[_Hypothesis]) -> str:
        """Name a second hypothesis that fits as well as the best, if there is one."""
        ranked = sorted(hypotheses, key=lambda hypothesis: -hypothesis.score)
        for other in ranked[1:]:
            if other.score > ranked[0].score - _MIN_SCORE_MARGIN:
                if other.tool_name != ranked[0].tool_name:
                    return f"the endoscope cannot tell it from {other.tool_name}"
                if other.measure_tip_distance_m(ranked[0]) > _MIN_HYPOTHESIS_SEPARATION_M:
                    return "two positions of its tip fit the endoscope's image equally well"
        return ""

    def _create_estimate(self, hypothesis: _Hypothesis) -> ToolEstimate:
        if not (self._is_acquired and self._is_trackable(hypothesis)):
            return ToolEstimate.create_lost("the endoscope does not see its tip and shaft clearly")
        if self._ambiguity:
            return ToolEstimate.create_lost(self._ambiguity)
        optimizer = self._instruments[hypothesis.tool_name].optimizer
        fit = hypothesis.fit
        covariance = rotate_covariance(fit.pose, optimizer.compute_covariance(fit.information[0]))
        range_error = self._options.endoscope_range_sigma_ratio * fit.pose[:3, 3]
        covariance[:3, :3] += np.outer(range_error, range_error)
        is_roll_observed = not optimizer.model.is_axisymmetric
        return ToolEstimate(State.TRACKING, "", fit.pose, covariance, 1, is_roll_observed)
