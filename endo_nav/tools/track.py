"""One tool from frame to frame: its motion, and the fits that follow it."""

import math
from collections import deque
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from endo_nav.config.options.tools import ToolTrackingOptions
from endo_nav.geometry.frames import SECOND_NS
from endo_nav.geometry.transforms import (
    apply_right_increment,
    convert_pose_to_rotvec,
    invert_transform,
    transform_points,
)
from endo_nav.runtime.arrays import Array
from endo_nav.tools.camera_view import CameraView
from endo_nav.tools.contour_optimizer import (
    ContourOptimizer,
    ToolFit,
    create_templates,
)
from endo_nav.tools.contour_sampler import ContourSampler
from endo_nav.tools.edge_templates import EdgeTemplates
from endo_nav.tools.fit_verification import (
    RELIABLE_AXIAL_INLIER_RATIO,
    compute_part_support,
    find_shaft_views,
    find_well_observed_views,
    is_fit_better,
    is_fit_supported,
    is_fit_verified,
    is_shaft_clear_in_two_views,
)
from endo_nav.tools.hypothesis_search import HypothesisSearch
from endo_nav.tools.kalman_filter import KalmanState, make_lever_arm
from endo_nav.tools.time_offsets import MAX_OFFSET_NS
from endo_nav.tools.tip_uncertainty import HAND_SPEED_M_S, TipUncertainty

FRAME_INTERVAL_NS = SECOND_NS // 30  # the step that the trackers are tuned for
_MIN_VELOCITY_FIT_COUNT = 2
_MIN_COARSE_FIT_GAIN = 0.08  # in inlier ratio, for a coarse search to replace the prediction
_MAX_UNVERIFIED_INTERVAL_S = 0.1
_MAX_ACCURATE_SIGMA_M = 0.0005
_MIN_DEBIASING_SIGMA_M = 0.00045
_MIN_SPEED_BASELINE_NS = SECOND_NS // 10
_FACET_ROLL_RANGE_RAD = (0.12, 0.45)
_ROLL_TRIAL_INTERVAL = 5  # fits
_MIN_ROLL_GAIN = 0.012  # in ToolFit.log_likelihood


class _ReferenceFit(NamedTuple):
    """The last fit of the contour to the network's edges, which later frames follow."""

    stamp_ns: int
    fit: ToolFit
    templates: dict[str, EdgeTemplates]


class ToolTrack:
    """Fits the contour at most every refit_interval_s, and follows its templates in between."""

    def __init__(
        self,
        optimizer: ContourOptimizer[ContourSampler],
        options: ToolTrackingOptions,
        refit_interval_s: float = 0.0,
    ) -> None:
        self.is_refitted = False  # whether the last update fitted the network's edges
        self.optimizer = optimizer
        self.state = KalmanState.create_at_rest(np.eye(4))
        self.uncertainty = TipUncertainty(optimizer, options)
        self._options = options
        self._center_lever_arm = make_lever_arm(optimizer.sampler.center)
        self._velocity_random_walk = np.repeat(
            [options.linear_velocity_random_walk_m_s, options.angular_velocity_random_walk_rad_s], 3
        )
        self._unverified_timeout_ns = round(options.unverified_timeout_s * SECOND_NS)
        self._recent_centers: deque[tuple[int, list[float]]] = deque()  # stamp and position
        self._refit_interval_ns = round(refit_interval_s * SECOND_NS)
        self._reference: _ReferenceFit | None = None
        self._stamp_ns: int | None = None
        self._verified_ns = 0
        self._range_observed_ns = 0
        self._mean_inlier_ratio = 0.0  # exponential moving average
        self._triangulated_sigma_m = math.inf  # of the last fit's tip, if two views show the shaft
        self.fit_count = 0
        self._x_axis: Array = np.array([1.0, 0, 0])
        self._rng = np.random.default_rng(0)
        self._search = HypothesisSearch(optimizer, options, self._rng)

    def initialize_pose(self, stamp_ns: int, pose: Array, is_verified: bool = False) -> None:
        """Restart at pose. Unless is_verified, the next fit must pass is_fit_verified."""
        self.state = KalmanState.create_at_rest(pose)
        self._stamp_ns = stamp_ns
        self._reference = None
        self._recent_centers.clear()
        self.uncertainty.restart_track()
        self._mean_inlier_ratio = 0.0
        self._verified_ns = stamp_ns if is_verified else stamp_ns - self._unverified_timeout_ns
        self._range_observed_ns = self._verified_ns

    @property
    def has_templates(self) -> bool:
        return self._reference is not None

    def discard_templates(self) -> None:
        """Have the next update fit the network's edges."""
        self._reference = None

    @property
    def may_have_drifted(self) -> bool:
        """Without a view that determines its range, a fit drifts along the line of sight."""
        if self._stamp_ns is None:
            return True
        return self._stamp_ns - self._range_observed_ns > self._options.range_timeout_s * SECOND_NS

    @property
    def speed_m_s(self) -> float:
        """The speed of the tool's center."""
        return math.hypot(*(self._center_lever_arm[:3] @ self.state.velocity).tolist())

    @property
    def recent_speed_m_s(self) -> float:
        """The highest mean speed since any stamp within the largest time offset.

        Unlike speed_m_s, it averages out the noise of the fits, and persists through a reversal.
        """
        stamp_ns, center = self._recent_centers[-1]
        if len(self._recent_centers) < 3:
            return HAND_SPEED_M_S
        baseline_ns = min(_MIN_SPEED_BASELINE_NS, stamp_ns - self._recent_centers[0][0]) or 1
        return max(
            math.dist(center, earlier_center) * SECOND_NS / max(stamp_ns - earlier_ns, baseline_ns)
            for earlier_ns, earlier_center in self._recent_centers
        )

    def count_shaft_views(self, fit: ToolFit) -> int:
        return int(find_shaft_views(fit, self.optimizer.model, self._options).sum())

    def hold_roll(self, pose: Array) -> Array:
        """Return pose; that of an axisymmetric tool is rolled to match the previous result."""
        if self.optimizer.model.is_axisymmetric:
            x, y, _ = self._x_axis @ pose[:3, :3]
            pose = apply_right_increment(pose, np.eye(6)[5] * np.arctan2(y, x))
            self._x_axis = pose[:3, 0]
        return pose

    def _fit_from_prediction(
        self, views: Sequence[CameraView], prediction: KalmanState, interval_s: float
    ) -> tuple[ToolFit, KalmanState]:
        """Return the fit after interval_s, and the predicted state that it is to correct."""
        fit = self.optimizer.track_pose(
            views, prediction.pose, prediction.velocity, prediction.information
        )
        inlier_ratio = fit.inlier_ratios.mean()
        if inlier_ratio < 0.85 * self._mean_inlier_ratio or not self._mean_inlier_ratio:
            # The cause is a sudden motion or, more often, an occluder whose edges must be ignored.
            coarse_fit = self.optimizer.optimize_pose(views, prediction.pose, prediction.velocity)
            if coarse_fit.inlier_ratios.mean() > inlier_ratio + _MIN_COARSE_FIT_GAIN:
                motion = convert_pose_to_rotvec(invert_transform(self.state.pose) @ coarse_fit.pose)
                velocity = motion / interval_s if interval_s else prediction.velocity
                return coarse_fit, replace(
                    KalmanState.create_at_rest(coarse_fit.pose),
                    velocity=(prediction.velocity + velocity) / 2,
                )
        elif (
            find_well_observed_views(fit, self._options).sum() < 2
            and self._rng.random() < 0.5 / len(views) ** 2
        ):
            alternative = self._search.fit_perturbed_hypothesis(views, fit, prediction.velocity)
            if is_fit_better(alternative, fit):
                return alternative, replace(prediction, pose=alternative.pose)
        if self.optimizer.model.is_faceted and self.fit_count % _ROLL_TRIAL_INTERVAL == 1:
            # The roll of a facet has a local optimum at its mirror image, so another one is tried.
            roll_rad = self._rng.choice([-1, 1]) * self._rng.uniform(*_FACET_ROLL_RANGE_RAD)
            pose = apply_right_increment(fit.pose, np.eye(6)[5] * roll_rad)
            rolled = prediction.rotate_about_axis(roll_rad)
            alternative = self.optimizer.track_pose(
                views, pose, rolled.velocity, rolled.information
            )
            if alternative.log_likelihood > fit.log_likelihood + _MIN_ROLL_GAIN:
                return alternative, rolled
        return fit, prediction

    def _follow_reference(
        self, views: Sequence[CameraView], stamp_ns: int, prediction: KalmanState
    ) -> ToolFit | None:
        reference = self._reference
        if (
            reference is None
            or stamp_ns - reference.stamp_ns >= self._refit_interval_ns
            or list(reference.templates) != [view.name for view in views]
        ):
            return None
        fit = self.optimizer.follow_templates(views, reference.fit, reference.templates, prediction)
        if fit is None:
            return None
        self._correct_state(stamp_ns, prediction, fit)
        # The templates inherit the reference's error, however well they match.
        inherited = replace(fit, information=reference.fit.information)
        return max(fit, inherited, key=self._compute_tip_variance)

    def learn_edge_biases(self, views: Sequence[CameraView], fit: ToolFit) -> None:
        """Learn from the last update's fit, if it is new and triangulates the tip."""
        if self.is_refitted and self._triangulated_sigma_m < _MAX_ACCURATE_SIGMA_M:
            self.optimizer.learn_edge_biases(views, fit)
            self.uncertainty.count_bias_fit()

    def _compute_tip_variance(self, fit: ToolFit) -> float:
        return float(self.optimizer.compute_covariance(fit.information.sum(0))[:3, :3].trace())

    def _correct_state(self, stamp_ns: int, prediction: KalmanState, fit: ToolFit) -> None:
        self.state = prediction.correct_state(fit.pose, fit.information.sum(0))
        self._stamp_ns = stamp_ns
        center = transform_points(fit.pose, self.optimizer.sampler.center)
        self._recent_centers.append((stamp_ns, center.tolist()))
        while abs(stamp_ns - self._recent_centers[0][0]) > MAX_OFFSET_NS:
            self._recent_centers.popleft()

    def update_pose(self, views: Sequence[CameraView], stamp_ns: int) -> ToolFit | None:
        """Track to stamp_ns. Returns None if the tool is lost."""
        if self._stamp_ns is None:
            return None
        interval_s = (stamp_ns - self._stamp_ns) / SECOND_NS
        if not 0 <= interval_s < self._options.max_prediction_interval_s:
            return None
        prediction = self.state.predict_state(
            interval_s, self.optimizer.sampler.center, self._velocity_random_walk
        )
        fit = self._follow_reference(views, stamp_ns, prediction)
        self.is_refitted = fit is None
        if fit is not None:
            return fit
        self.fit_count += 1
        frame_count = 1.0
        if self._reference is not None:
            frame_count = max((stamp_ns - self._reference.stamp_ns) / FRAME_INTERVAL_NS, 1)
        self._reference = None
        # Biases that are fed back into an accurate fit only let it drift.
        self.optimizer.edge_biases.is_enabled = self._triangulated_sigma_m > _MIN_DEBIASING_SIGMA_M
        predicted_tip = prediction.pose[:3, 3]
        fit, prediction = self._fit_from_prediction(views, prediction, interval_s)
        well_observed = find_well_observed_views(fit, self._options)
        if is_fit_verified(fit, self._options):
            self._verified_ns = stamp_ns
        elif (
            interval_s >= _MAX_UNVERIFIED_INTERVAL_S
            or stamp_ns - self._verified_ns >= self._unverified_timeout_ns
            or not (is_fit_supported(fit, self._options) or well_observed.sum() > 1)
        ):
            return None
        has_velocity = len(self._recent_centers) >= _MIN_VELOCITY_FIT_COUNT
        is_triangulated = self.count_shaft_views(fit) > 1
        tip_sigma_m = math.sqrt(self._compute_tip_variance(fit))
        self._triangulated_sigma_m = tip_sigma_m if is_triangulated else math.inf
        self.uncertainty.add_fit(fit, stamp_ns, predicted_tip, interval_s, frame_count)
        self._correct_state(stamp_ns, prediction, fit)
        # With the shaft in one view, competing modes come and go from one frame to the next.
        is_unimodal = is_triangulated and not self.uncertainty.has_competing_modes
        # Templates would keep the error of a fit at an occluder's edge, and follow that edge.
        is_accurate = (
            tip_sigma_m < _MAX_ACCURATE_SIGMA_M
            or compute_part_support(fit, 2) > self._options.min_verified_support
        )
        if self._refit_interval_ns and has_velocity and is_unimodal and is_accurate:
            templates = create_templates(views, fit, self.state.velocity)
            self._reference = _ReferenceFit(stamp_ns, fit, templates)
        has_axial_edges = fit.axial_inlier_ratios > RELIABLE_AXIAL_INLIER_RATIO - 0.04
        if well_observed.sum() > 1 or np.any(well_observed & has_axial_edges):
            self._range_observed_ns = stamp_ns
        self._mean_inlier_ratio += 0.3 * (float(fit.inlier_ratios.mean()) - self._mean_inlier_ratio)
        return fit

    def is_locally_searchable(self, views: Sequence[CameraView]) -> bool:
        """Whether the tool has a last pose, and views can exclude other ranges near it."""
        return self._stamp_ns is not None and len(views) > 1 and self.optimizer.model.has_shaft

    def recover_pose(self, views: Sequence[CameraView], stamp_ns: int) -> ToolFit | None:
        """Restart a lost track at its last pose, as after an occlusion, without the detector.

        A hand's edges can match the body near that pose, so two views must show the shaft.
        """
        if self._stamp_ns is None or not self.is_locally_searchable(views):
            return None
        if abs(stamp_ns - self._stamp_ns) > self._unverified_timeout_ns:
            return None
        fit = self.optimizer.optimize_pose(views, self.state.pose, np.zeros(6))
        if self.count_shaft_views(fit) < 2 and not is_shaft_clear_in_two_views(fit):
            return None
        return self._search.select_best_hypothesis(views, [fit.pose])

    def refine_local_detections(self, views: Sequence[CameraView], poses: Array) -> ToolFit | None:
        """Return the best fit from the first of poses (n, 4, 4) that two views support."""
        for pose in poses:
            fit = self.optimizer.optimize_pose(views, pose, np.zeros(6))
            view_count = find_well_observed_views(fit, self._options).sum()
            if view_count > 1 or is_shaft_clear_in_two_views(fit):
                return self._search.select_best_hypothesis(views, [fit.pose])
        return None

    def refine_detections(self, views: Sequence[CameraView], poses: Array) -> ToolFit | None:
        """Return the best fit from the detector's poses (n, 4, 4) and the last one, if unique."""
        last_poses = [] if self._stamp_ns is None else [self.state.pose]
        return self._search.select_best_hypothesis(views, [*poses, *last_poses])
