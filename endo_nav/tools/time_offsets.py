"""Estimation of the time offset of each rig camera from the motion of a tool.

A camera whose stamps are offset sees a moving tool displaced along its path.
"""

import logging
from collections import Counter
from collections.abc import Sequence

import numpy as np

from endo_nav.config.options.tools import ToolTrackingOptions
from endo_nav.geometry.frames import SECOND_NS
from endo_nav.runtime.arrays import Array

logger = logging.getLogger(__name__)

MAX_OFFSET_NS = SECOND_NS // 3
_FORGETTING_FACTOR = 0.96
_MIN_MEASUREMENT_COUNT = 4
# Cost reduction over a contour, in squared pixels. Reflections on a shaft explain less than this.
_MIN_COST_REDUCTION = 30.0
# The robust loss down-weights distant edges, so the gradient underestimates the offset.
_STEP_GAIN = 1.5
_TRIAL_OFFSETS_NS = tuple(count * SECOND_NS // 30 for count in (2, 3, 4, 6, 8, 1, 5, 7))
MIN_SCORE_GAIN = 0.035
_SUSPICION_COUNT = 3
_CONFIRMATION_COUNT = 8
# An older image also fits better while an occluder arrives, but only until that image has it too.
_CONFIRMATION_DURATION_NS = SECOND_NS // 4  # beyond the trial's own offset
_REJECTION_COUNT = 2  # conclusive failures of a trial
_RECHECK_INTERVAL = 12  # calls of select_trials, once no trial is pending

type Trial = tuple[str, int]  # camera name, and the age of the image to try in nanoseconds


class TimeOffsetEstimator:
    """Recursive least squares on the derivative of the contour cost by each camera's time."""

    def __init__(self, camera_names: list[str], options: ToolTrackingOptions) -> None:
        self.offsets_ns = dict.fromkeys(camera_names, 0)  # added to each camera's stamps
        self._options = options
        # Sums of the gradient, the information, the squared gradient, and the count.
        self._sums = {name: np.zeros(4) for name in camera_names}

    def get_offsets_ms(self) -> dict[str, int]:
        return {name: round(offset_ns / 1e6) for name, offset_ns in self.offsets_ns.items()}

    def _estimate_residual(self, camera_name: str) -> tuple[float, float]:
        """Return the camera's uncorrected offset in seconds, and its z-score (0 if negligible)."""
        gradient, information, squared_gradient, count = self._sums[camera_name]
        offset_s = gradient / (information + 1e-9)
        cost_reduction = (
            gradient
            * offset_s
            * (1 - _FORGETTING_FACTOR)
            / (1 - _FORGETTING_FACTOR ** max(count, 1))
        )
        is_measurable = (
            abs(offset_s) > self._options.min_time_offset_s
            and count > _MIN_MEASUREMENT_COUNT
            and cost_reduction > _MIN_COST_REDUCTION
        )
        return offset_s, abs(gradient) / np.sqrt(squared_gradient + 1e-9) if is_measurable else 0.0

    def is_measured(self, camera_names: Sequence[str]) -> bool:
        """Whether a large offset of any of these cameras would have shown by now."""
        return all(self._sums[name][3] > _MIN_MEASUREMENT_COUNT for name in camera_names)

    def compute_uncertainty_s(self) -> float:
        """Return the largest offset that is suspected and not yet corrected."""
        suspected_offsets_s = (
            _STEP_GAIN * abs(offset_s)
            for offset_s, z_score in map(self._estimate_residual, self._sums)
            if z_score > self._options.time_offset_suspicion_z_score
        )
        return max(suspected_offsets_s, default=0.0)

    def add_measurements(self, camera_names: Sequence[str], time_gradients: Array) -> None:
        """Accumulate one fit, and correct the largest significant offset.

        time_gradients is (camera, 2): the gradient and the information of each camera's time.
        """
        decay = (_FORGETTING_FACTOR, _FORGETTING_FACTOR, _FORGETTING_FACTOR**2, 1)
        significant_offsets_s = {}
        for name, (gradient, information) in zip(camera_names, time_gradients, strict=True):
            self._sums[name] = self._sums[name] * decay + (gradient, information, gradient**2, 1)
            offset_s, z_score = self._estimate_residual(name)
            if z_score > self._options.time_offset_correction_z_score:
                significant_offsets_s[name] = offset_s
        if significant_offsets_s:
            name, offset_s = max(significant_offsets_s.items(), key=lambda item: abs(item[1]))
            self.apply_offset(name, round(_STEP_GAIN * offset_s * SECOND_NS))

    def apply_offset(self, camera_name: str, offset_ns: int) -> None:
        """Add offset_ns to one camera. The reference is the median camera, or the first of two."""
        self.offsets_ns[camera_name] += offset_ns
        sorted_ns = sorted(self.offsets_ns.values())
        if len(sorted_ns) == 2:
            reference_ns = next(iter(self.offsets_ns.values()))
        else:
            reference_ns = min(
                sorted_ns[(len(sorted_ns) - 1) // 2], sorted_ns[len(sorted_ns) // 2], key=abs
            )
        self.offsets_ns = {
            name: int(np.clip(value_ns - reference_ns, -MAX_OFFSET_NS, MAX_OFFSET_NS))
            for name, value_ns in self.offsets_ns.items()
        }
        self._sums = {name: np.zeros(4) for name in self._sums}
        logger.info("Camera time offsets in ms: %s", self.get_offsets_ms())


def _compute_recent_gain(gains: list[float]) -> float:
    return float(np.mean(gains[-_SUSPICION_COUNT:]))


class TimeOffsetSearch:
    """Exhaustive search over the offset between two cameras.

    With two cameras, a change of range absorbs most of an offset and leaves little gradient, so
    the fit is repeated with older images of each camera.
    """

    def __init__(self, estimator: TimeOffsetEstimator) -> None:
        self._estimator = estimator
        self._trials = [
            (name, offset_ns) for offset_ns in _TRIAL_OFFSETS_NS for name in estimator.offsets_ns
        ]
        self._failure_counts: Counter[Trial] = Counter()
        self._score_gains: dict[Trial, list[float]] = {}  # of the trials that improve the fit
        self._first_gain_stamps_ns: dict[Trial, int] = {}
        self._attempt_counts: Counter[Trial] = Counter()
        self._recheck_call_count = 0

    @property
    def _rejected_trials(self) -> set[Trial]:
        return {trial for trial, count in self._failure_counts.items() if count >= _REJECTION_COUNT}

    @property
    def uncertainty_s(self) -> float:
        """The largest offset that has not been rejected."""
        rejected_trials = self._rejected_trials
        offsets_ns = (trial[1] for trial in self._trials if trial not in rejected_trials)
        return max(offsets_ns, default=0) / SECOND_NS

    @property
    def is_offset_suspected(self) -> bool:
        """Whether an untested trial has improved the fit, or a rejected one has repeatedly."""
        return any(
            trial not in self._rejected_trials or len(gains) >= _SUSPICION_COUNT
            for trial, gains in self._score_gains.items()
        )

    def select_trials(self, min_offset_s: float) -> list[Trial]:
        """Return the pending trials, the most promising first.

        Offsets below min_offset_s displace the tool too little to be tested at its present speed.
        """
        testable_trials = [trial for trial in self._trials if trial[1] >= min_offset_s * SECOND_NS]
        improving_trials = self._rank_improving_trials()
        tested_trials = self._rejected_trials | self._score_gains.keys()
        untested_trials = sorted(
            (trial for trial in testable_trials if trial not in tested_trials),
            key=self._attempt_counts.__getitem__,
        )
        if improving_trials or untested_trials or not testable_trials:
            return improving_trials[:2] + untested_trials + improving_trials[2:]
        self._recheck_call_count += 1
        index, remainder = divmod(self._recheck_call_count, _RECHECK_INTERVAL)
        return [] if remainder else [testable_trials[index % len(testable_trials)]]

    def record_trial_result(
        self, trial: Trial, score_gain: float, is_conclusive: bool, stamp_ns: int
    ) -> None:
        """score_gain is the fit score with the trial's image minus that with the current one.

        Only a conclusive result, in which both cameras see the tool, counts against a trial.
        """
        self._attempt_counts[trial] += 1
        gains = [*self._score_gains.pop(trial, ()), score_gain]
        if len(gains) == 1:
            self._first_gain_stamps_ns[trial] = stamp_ns
        duration_ns = abs(stamp_ns - self._first_gain_stamps_ns[trial]) - trial[1]
        if _compute_recent_gain(gains) <= MIN_SCORE_GAIN:
            self._failure_counts[trial] += is_conclusive
            return
        self._score_gains[trial] = gains
        if len(gains) == _SUSPICION_COUNT:
            # The true offset may be another one, which failed while the fit was wrong.
            for other in self._trials:
                if other[0] == trial[0]:
                    self._failure_counts[other] = 0
        is_confirmed = (
            len(gains) >= _CONFIRMATION_COUNT and duration_ns >= _CONFIRMATION_DURATION_NS
        )
        if is_confirmed and trial == self._rank_improving_trials()[0]:
            self._estimator.apply_offset(*trial)
            self._score_gains.clear()
            self._failure_counts.clear()

    def _rank_improving_trials(self) -> list[Trial]:
        return sorted(
            self._score_gains, key=lambda trial: -_compute_recent_gain(self._score_gains[trial])
        )
