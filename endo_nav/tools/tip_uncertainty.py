"""The covariance of a tracked tool's pose, including the errors that one fit cannot show."""

import math

import numpy as np

from endo_nav.config.options.tools import ToolTrackingOptions
from endo_nav.geometry.frames import SECOND_NS
from endo_nav.runtime.arrays import Array
from endo_nav.tools.contour_optimizer import (
    ContourOptimizer,
    ToolFit,
)
from endo_nav.tools.contour_sampler import ContourSampler
from endo_nav.tools.fit_verification import (
    RELIABLE_AXIAL_INLIER_RATIO,
    compute_part_support,
    find_shaft_views,
    find_well_observed_views,
    is_shaft_clear_in_two_views,
)

HAND_SPEED_M_S = 0.06
_MAX_CONTINUOUS_INTERVAL_S = 0.05  # a longer step may end in another local optimum
# Clutter can match a single part, and one view has no other to check it.
_WEAK_VIEW_WEIGHT = 0.02
_MONOCULAR_VARIANCE_FACTOR = 3.0
_HIDDEN_INLIER_RATIO = 0.1
_MODE_NOISE_M = 0.00045  # solutions within this distance are one mode
_MAX_MODE_SIGMA_M = 0.0012
# The other modes count as more than their likelihood suggests, since a reflection can fit better
# than the true edge. Learned edge biases expect the reflections.
_MODE_VARIANCE_FACTOR = 8.0
_DEBIASED_MODE_VARIANCE_FACTOR = 3.0
_MIN_BIAS_FIT_COUNT = 3
_MODE_FORGETTING_FACTOR = 0.7
_DEBIASED_FORGETTING_FACTOR = 0.55
_MISSING_SHAFT_FORGETTING_FACTOR = 0.9  # without learned edge biases
_INNOVATION_FORGETTING_FACTOR = 0.8
_MIN_POSITION_JUMP_M = 0.01
_POSITION_JUMP_TIMEOUT_S = 1.5
_UNAMBIGUOUS_SIGMA_M = 0.0055


class TipUncertainty:
    """Call add_fit for each new fit of one track."""

    def __init__(
        self, optimizer: ContourOptimizer[ContourSampler], options: ToolTrackingOptions
    ) -> None:
        self._optimizer = optimizer
        self._options = options
        self._is_new_track = True
        self._bias_fit_count = 0
        self._last_tip: tuple[int, Array] | None = None  # stamp and position
        self._position_jump: Array = np.zeros(3)
        self._mode_covariance: Array = np.zeros((3, 3))
        self._lateral_innovation_variance = 0.0  # exponential moving average
        self._is_mode_unconfirmed = False  # since a long step, until two views show the shaft
        # The mode covariance when all cameras but one lost the tool; None once a second has it.
        self._covariance_before_occlusion: Array | None = None

    @property
    def has_competing_modes(self) -> bool:
        return bool(self._mode_covariance.trace() > _MODE_NOISE_M**2)

    def restart_track(self) -> None:
        self._is_new_track = True
        self._bias_fit_count = 0
        self._mode_covariance = np.zeros((3, 3))

    def count_bias_fit(self) -> None:
        """Record that edge biases were learned from an accurate fit of this track."""
        self._bias_fit_count += 1

    def compute_covariance(self, fit: ToolFit) -> Array:
        """Return (6, 6) in the tip frame. Errors persist across frames, so only fit contributes."""
        information = fit.information.sum(0)
        if len(fit.information) == 1:
            # Range then depends on the axial edges: the fewer match, the more ranges fit as well.
            axial_weight = min(fit.axial_inlier_ratios[0] / RELIABLE_AXIAL_INLIER_RATIO, 1) ** 4
            weight = axial_weight if self._count_shaft_views(fit) else _WEAK_VIEW_WEIGHT
            information *= weight / _MONOCULAR_VARIANCE_FACTOR
        covariance = self._optimizer.compute_covariance(information)
        position_jump = self._position_jump @ fit.pose[:3, :3]
        covariance[:3, :3] += np.outer(position_jump, position_jump) + self._mode_covariance
        if self._is_mode_unconfirmed:
            covariance[:3, :3] += _MAX_MODE_SIGMA_M**2 * np.eye(3)
        if self._optimizer.model.is_axisymmetric:
            covariance[5] = covariance[:, 5] = 0
            covariance[5, 5] = np.pi**2 / 3  # a uniform distribution
        return covariance

    def add_fit(
        self,
        fit: ToolFit,
        stamp_ns: int,
        predicted_tip: Array,
        interval_s: float,
        frame_count: float,
    ) -> None:
        """predicted_tip (3,) is extrapolated over interval_s. fit stands for frame_count frames."""
        if len(fit.inlier_ratios) == 1:  # compute_covariance allows for the other ranges
            self._mode_covariance = fit.mode_covariance
            self._is_mode_unconfirmed = False
        else:
            self._is_mode_unconfirmed = self._count_shaft_views(fit) < 2 and (
                self._is_mode_unconfirmed or interval_s > _MAX_CONTINUOUS_INTERVAL_S
            )
            self._update_mode_covariance(fit, predicted_tip, frame_count)
        self._update_position_jump(fit, stamp_ns)
        self._is_new_track = False

    def _count_shaft_views(self, fit: ToolFit) -> int:
        return int(find_shaft_views(fit, self._optimizer.model, self._options).sum())

    def _measure_excess_innovation(self, fit: ToolFit, predicted_tip: Array) -> Array:
        """Return the second moment (3, 3) of a step that the hand's acceleration does not explain.

        A hand accelerates in every direction, but an occluder drags a fit along its weakest axis.
        """
        covariance = self._optimizer.compute_covariance(fit.information.sum(0))
        variances, axes = np.linalg.eigh(covariance[:3, :3])
        squares = ((fit.pose[:3, 3] - predicted_tip) @ fit.pose[:3, :3] @ axes) ** 2
        lateral = min(float(squares[:2].sum()), (2 * _MAX_MODE_SIGMA_M) ** 2)
        self._lateral_innovation_variance = lateral + _INNOVATION_FORGETTING_FACTOR * (
            self._lateral_innovation_variance - lateral
        )
        if variances.sum() < _MODE_NOISE_M**2 and self._count_shaft_views(fit) > 1:
            return np.zeros((3, 3))
        expected = _MODE_NOISE_M**2 + max(lateral, self._lateral_innovation_variance)
        excess = np.clip(squares[2] - expected, 0, (2 * _MAX_MODE_SIGMA_M) ** 2)
        return np.asarray(excess * np.outer(axes[:, 2], axes[:, 2]))

    def _update_mode_covariance(
        self, fit: ToolFit, predicted_tip: Array, frame_count: float
    ) -> None:
        """A competing mode that one frame misses is still there, so the estimate decays."""
        is_debiased = self._bias_fit_count >= _MIN_BIAS_FIT_COUNT
        factor = _DEBIASED_MODE_VARIANCE_FACTOR if is_debiased else _MODE_VARIANCE_FACTOR
        variance = float(np.trace(fit.mode_covariance))
        excess_variance = np.clip(variance - _MODE_NOISE_M**2, 0, _MAX_MODE_SIGMA_M**2)
        current = factor * excess_variance / (variance + 1e-18) * fit.mode_covariance
        is_body_triangulated = compute_part_support(fit, 2) > self._options.min_verified_support
        is_hidden = np.sum(fit.inlier_ratios > _HIDDEN_INLIER_RATIO) < 2
        earlier_covariance = self._covariance_before_occlusion
        if earlier_covariance is not None and is_body_triangulated and not is_hidden:
            # The second view is back. It excludes the other ranges, and may correct this one.
            self._covariance_before_occlusion = None
            self._mode_covariance = current
        elif earlier_covariance is not None and is_debiased and is_shaft_clear_in_two_views(fit):
            # The shaft alone excludes only the modes that the occlusion added.
            self._covariance_before_occlusion = None
            self._mode_covariance = earlier_covariance
        elif not self._is_new_track:
            current = current + self._measure_excess_innovation(fit, predicted_tip)
        if is_hidden and earlier_covariance is None:
            self._covariance_before_occlusion = self._mode_covariance
        if self._is_new_track and not is_body_triangulated:
            # The fits of a new track take some frames to leave a reflection, if only one view has
            # the body to check the shaft against.
            current = current + _MAX_MODE_SIGMA_M**2 * np.eye(3)
        # A view that shows the body but not the shaft is what a wrong tilt looks like.
        well_observed_count = find_well_observed_views(fit, self._options).sum()
        retention = _DEBIASED_FORGETTING_FACTOR if is_debiased else _MODE_FORGETTING_FACTOR
        if not is_debiased and self._count_shaft_views(fit) < 2 <= well_observed_count:
            retention = _MISSING_SHAFT_FORGETTING_FACTOR
        # One fit that stands for several frames is less evidence than a fit in each.
        decayed = current + retention ** math.sqrt(frame_count) * (self._mode_covariance - current)
        self._mode_covariance = max(current, decayed, key=np.trace)

    def _update_position_jump(self, fit: ToolFit, stamp_ns: int) -> None:
        """After a monocular fit jumps, either position may be true until a view is unambiguous."""
        previous_ns, previous_tip = self._last_tip or (-(2**62), np.zeros(3))
        displacement = fit.pose[:3, 3] - previous_tip
        interval_s = abs(stamp_ns - previous_ns) / SECOND_NS
        self._last_tip = stamp_ns, fit.pose[:3, 3]
        max_displacement_m = _MIN_POSITION_JUMP_M + HAND_SPEED_M_S * interval_s
        if len(fit.inlier_ratios) > 1 or interval_s > _POSITION_JUMP_TIMEOUT_S:
            self._position_jump = np.zeros(3)
        elif np.linalg.norm(displacement) > max_displacement_m and self._optimizer.model.has_shaft:
            self._position_jump = self._position_jump + displacement
        else:
            total_variance = np.trace(self.compute_covariance(fit)[:3, :3])
            if total_variance - self._position_jump @ self._position_jump < _UNAMBIGUOUS_SIGMA_M**2:
                self._position_jump = 0.8 * self._position_jump
