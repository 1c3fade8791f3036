"""Online self-calibration: the priors on each keyframe's lens, and the current frame's lens.

The lens errors follow a random walk over the keyframes, in the order of their creation. Its steps
are small, except where the field stop moved or the tracker detected a change. It restarts from 0
with each new calibration, such as that of another endoscope.
"""

import math

import numpy as np

from endo_nav.config.options.tracking import KeyframeOptions
from endo_nav.geometry.lens import LENS_ERROR_COUNT, LENS_LENGTH, LensPrior
from endo_nav.runtime.arrays import Array
from endo_nav.tracking.principal_point import SHIFT_SIGMA

# Each error's fraction of a standard deviation: a zoom changes more readily than the distortion.
_RELATIVE_SIGMAS = np.array([1, 0.5, 0.5, 0.2])
# Over the focal length. Were the field stop's jitter a series of steps, moving tissue could walk
# the principal point away.
_MIN_FIELD_STOP_STEP = 0.015
_CHECKED_FRAME_COUNT = 30  # Tracked frames in which a new or resumed lens is tested.
# Of the squared step in its variance; makes the zoom's random walk heavy-tailed. For the principal
# point, that would let pulsating tissue move the optical axis.
_STEP_TAIL_WEIGHTS = np.array([0.5, 0, 0, 0])


class LensRandomWalk:
    """The prior on the lenses of one map. Other maps are not optimized with it."""

    def __init__(self, keyframe_states: Array, map_keyframes: Array) -> None:
        self.map_keyframes = map_keyframes
        self.has_shift_prior = True  # The calibration test applies that prior itself.
        # (k, 4); each row includes the steps at other maps' keyframes since the previous row.
        self.step_sigmas = np.add.reduceat(
            keyframe_states["lens_step_sigmas"][: map_keyframes[-1] + 1],
            np.r_[0, map_keyframes[:-1] + 1],
        )
        calibration_ids = keyframe_states["calibration_id"][map_keyframes]
        self.start_mask = np.r_[True, calibration_ids[1:] != calibration_ids[:-1]]

    def has_uncertainty(self, options: KeyframeOptions) -> bool:
        """Check whether a calibration error or a change was detected."""
        is_rejected = np.any(self.step_sigmas[self.start_mask] >= options.calibration_error_sigma)
        return bool(is_rejected or self.step_sigmas[~self.start_mask].any())

    def add_priors(
        self,
        hessian: Array,
        gradient: Array,
        lens_rows: Array,
        variable_keyframes: Array,
        lenses: Array,
        options: KeyframeOptions,
    ) -> None:
        """Add the random walk to the normal equations.

        lens_rows (v, 4) are the rows of variable_keyframes. lenses (n, 5) cover all keyframes.
        """
        errors = lenses[self.map_keyframes, 1:]
        is_continued = ~self.start_mask[:, None]
        steps = errors - is_continued * np.roll(errors, 1, axis=0)
        drift_variances = (options.lens_drift_sigma * _RELATIVE_SIGMAS) ** 2
        tail_variances = _STEP_TAIL_WEIGHTS * is_continued * steps**2
        variances = self.step_sigmas**2
        if self.has_shift_prior:
            # The observations' covariances are too small by lens_covariance_factor.
            max_variance = SHIFT_SIGMA**2 / options.lens_covariance_factor
            variances[self.start_mask, 1:3] = variances[self.start_mask, 1:3].clip(max=max_variance)
        weights = 1 / (variances + drift_variances + tail_variances)
        # Those of the step out of each keyframe; 0 for the last, since the first is a start.
        next_weights = np.roll(is_continued * weights, -1, axis=0)
        next_steps = np.roll(steps, -1, axis=0)
        indices = np.searchsorted(self.map_keyframes, variable_keyframes)
        hessian[lens_rows, lens_rows] += (weights + next_weights)[indices]
        gradient[lens_rows] += (weights * steps - next_weights * next_steps)[indices]
        earlier, later = np.nonzero(indices[:, None] + 1 == indices)
        hessian[lens_rows[earlier], lens_rows[later]] -= next_weights[indices[earlier]]
        hessian[lens_rows[later], lens_rows[earlier]] -= next_weights[indices[earlier]]


class LensTracker:
    """Holds the current frame's lens, and how far it has changed since the newest keyframe."""

    def __init__(self, keyframe_states: Array, options: KeyframeOptions) -> None:
        """keyframe_states are those of a resumed map, whose lens need not be the current one."""
        self.lens = np.zeros(LENS_LENGTH)
        self._field_stop_motion = np.zeros(3)
        self.calibration_id = keyframe_states["calibration_id"][-1] if len(keyframe_states) else -1
        self._calibration_sigmas = np.zeros(LENS_ERROR_COUNT)
        self._unchecked_frame_count = _CHECKED_FRAME_COUNT if len(keyframe_states) else 0
        self._step_sigmas = np.zeros(LENS_ERROR_COUNT)
        if len(keyframe_states) and keyframe_states["lens"][-1, 1:].any():
            self.lens = keyframe_states["lens"][-1].copy()
            self._step_sigmas += options.calibration_error_sigma

    def update_prior(self, prior: LensPrior) -> None:
        """Call once a frame. The optical axis may or may not have moved with the field stop."""
        if prior.calibration_id != self.calibration_id:
            if self.calibration_id >= 0:
                self._unchecked_frame_count = _CHECKED_FRAME_COUNT
            self.calibration_id = prior.calibration_id
            self._calibration_sigmas = prior.sigmas
            self.lens = np.zeros(LENS_LENGTH)
            self._field_stop_motion = prior.field_stop_motion
            self._step_sigmas = np.zeros(LENS_ERROR_COUNT)
        self.lens = np.r_[prior.division_coefficient, self.lens[1:]]
        step = prior.field_stop_motion - self._field_stop_motion
        if step[0] or math.hypot(*step) > _MIN_FIELD_STOP_STEP:
            self._add_step(step)
            self._field_stop_motion = prior.field_stop_motion

    def is_check_due(self, prior: LensPrior) -> bool:
        """Check whether to test this tracked frame's observations for a change of the lens.

        A rolling shutter and moving tissue resemble a change, and the field stop rules one out,
        except for a lens that the map was not built with.
        """
        self._unchecked_frame_count -= 1
        return self._unchecked_frame_count >= 0 or not prior.has_field_stop

    def set_changed_lens(self, lens: Array) -> None:
        """Accept a change that the current frame's observations show."""
        self._add_step((lens - self.lens)[1:4])
        self.lens = lens

    def get_step_sigmas(self, keyframe_states: Array) -> Array:
        """Return lens_step_sigmas for the keyframe that follows keyframe_states."""
        if len(keyframe_states) == 0:
            return self._calibration_sigmas
        if keyframe_states["calibration_id"][-1] != self.calibration_id:
            return np.hypot(self._calibration_sigmas, self._step_sigmas)
        return self._step_sigmas

    def reset_step_sigmas(self) -> None:
        """Call when a keyframe has received them."""
        self._step_sigmas = np.zeros(LENS_ERROR_COUNT)

    def _add_step(self, step: Array) -> None:
        shift = np.hypot(step[1], step[2])
        self._step_sigmas = self._step_sigmas + np.array([abs(step[0]), shift, shift, 0])
