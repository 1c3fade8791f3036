"""Measures the cameras' time offsets on each fit, and bounds the error that they may cause."""

from collections.abc import Callable, Sequence

import numpy as np

from endo_nav.config.options.tools import ToolTrackingOptions
from endo_nav.tools.camera_view import CameraView
from endo_nav.tools.contour_optimizer import ToolFit
from endo_nav.tools.fit_verification import (
    compute_fit_score,
    find_well_observed_views,
)
from endo_nav.tools.time_offsets import MIN_SCORE_GAIN, TimeOffsetEstimator, TimeOffsetSearch, Trial
from endo_nav.tools.track import ToolTrack

# Fits to images with a time offset underestimate the speed, so a suspected one assumes this.
_MIN_SUSPECTED_SPEED_M_S = 0.03
_MAX_TRIALS_PER_FIT = 4
_INCONCLUSIVE_TRIAL_INTERVAL = 3  # fits


class TimingMonitor:
    """get_view returns a camera's image nearest to a stamp, if it has one."""

    def __init__(
        self,
        estimator: TimeOffsetEstimator,
        get_view: Callable[[str, int], CameraView | None],
        options: ToolTrackingOptions,
        is_real_time: bool,
    ) -> None:
        self._estimator = estimator
        self._get_view = get_view
        self._options = options
        self._is_real_time = is_real_time
        is_pair = len(estimator.offsets_ns) == 2
        self._offset_search = TimeOffsetSearch(estimator) if is_pair else None

    def update_offsets(
        self, track: ToolTrack, fit: ToolFit, views: Sequence[CameraView], stamp_ns: int
    ) -> float:
        """Return the most by which a remaining offset may displace fit, in metres."""
        uncertainty_s = self._measure_offsets(track, fit, views, stamp_ns)
        if self._offset_search is not None and self._offset_search.is_offset_suspected:
            return np.inf
        return max(
            track.recent_speed_m_s * uncertainty_s,
            _MIN_SUSPECTED_SPEED_M_S * self._estimator.compute_uncertainty_s(),
        )

    def _test_time_offsets(
        self,
        search: TimeOffsetSearch,
        track: ToolTrack,
        fit: ToolFit,
        views: Sequence[CameraView],
        stamp_ns: int,
    ) -> None:
        """Refit with an older image of one of two cameras, for each pending trial."""
        options = self._options
        speed_m_s = min(track.speed_m_s, track.recent_speed_m_s)
        is_fast = speed_m_s > options.min_time_offset_speed_m_s
        is_conclusive = is_fast and bool(find_well_observed_views(fit, options).all())
        min_offset_s = options.max_timing_error_mm / 1000 / speed_m_s if is_fast else np.inf
        trial_views: dict[Trial, list[CameraView]] = {}
        max_count = _MAX_TRIALS_PER_FIT
        if not (is_conclusive or search.is_offset_suspected):
            max_count = int(track.fit_count % _INCONCLUSIVE_TRIAL_INTERVAL == 0)
        if is_conclusive and not search.is_offset_suspected and not self._is_real_time:
            max_count *= 2  # no frame has a deadline, and poses wait for the trials
        for camera_name, age_ns in search.select_trials(min_offset_s):
            if len(trial_views) == max_count:
                break
            # At the start of a recording, a newer image of the other camera is the same trial.
            other_name = next(view.name for view in views if view.name != camera_name)
            if shifted := (
                self._get_view(camera_name, stamp_ns - age_ns)
                or (not self._is_real_time and self._get_view(other_name, stamp_ns + age_ns))
            ):
                trial_views[camera_name, age_ns] = [
                    shifted if view.name == shifted.name else view for view in views
                ]
        if not trial_views:
            return

        def score_refit(refit_views: Sequence[CameraView]) -> float:
            return compute_fit_score(
                track.optimizer.optimize_pose(refit_views, fit.pose, track.state.velocity)
            )

        scores = {trial: score_refit(refit_views) for trial, refit_views in trial_views.items()}
        baseline_score = compute_fit_score(fit)
        if search.is_offset_suspected or max(scores.values()) > baseline_score + MIN_SCORE_GAIN:
            # A refit from a coarse scale can improve the fit with any image.
            baseline_score = max(baseline_score, score_refit(views))
        for trial, score in scores.items():
            search.record_trial_result(trial, score - baseline_score, is_conclusive, stamp_ns)
        if (
            is_conclusive
            and not search.is_offset_suspected
            and search.uncertainty_s >= min_offset_s
        ):
            track.discard_templates()  # poses wait for the other trials, which need a new fit

    def _measure_offsets(
        self, track: ToolTrack, fit: ToolFit, views: Sequence[CameraView], stamp_ns: int
    ) -> float:
        """Measure the offsets with one fit. Return the largest that may remain, in seconds."""
        names = [view.name for view in views]
        if len(views) > 1 and track.is_refitted:
            is_due = track.fit_count % 2 or (
                len(views) > 2 and not self._estimator.is_measured(names)
            )
            if is_due and track.speed_m_s > self._options.min_time_offset_speed_m_s:
                gradients = track.optimizer.compute_time_gradients(
                    views, fit.pose, track.state.velocity
                )
                self._estimator.add_measurements(names, gradients)
            if self._offset_search is not None:
                self._test_time_offsets(self._offset_search, track, fit, views, stamp_ns)
        uncertainty_s = self._estimator.compute_uncertainty_s()
        if self._offset_search is not None:
            untested_offset_s = self._offset_search.uncertainty_s
            if track.speed_m_s <= self._options.min_time_offset_speed_m_s:
                # No trial can run at this speed, so a typical offset stands in for the largest.
                untested_offset_s = min(untested_offset_s, self._options.unmeasured_time_offset_s)
            return max(uncertainty_s, untested_offset_s)
        if len(views) > 1 and not self._estimator.is_measured(names):
            return max(uncertainty_s, self._options.unmeasured_time_offset_s)
        return uncertainty_s
