"""Tests the user's calibration against the map's observations.

Each error keeps its calibrated value until it is significant: a short, straight insertion
determines the lens only to a few percent, which is worse than a good calibration.
"""

import logging

import numpy as np

from endo_nav.config.options.tracking import KeyframeOptions
from endo_nav.geometry.lens import LENS_ERROR_COUNT, MAX_LENS_ERRORS
from endo_nav.runtime.arrays import Array
from endo_nav.tracking.atlas import Atlas
from endo_nav.tracking.bundle_adjustment import BundleProblem
from endo_nav.tracking.principal_point import SHIFT_SIGMA, compute_posterior

logger = logging.getLogger(__name__)

_ITERATION_COUNT = 4
# The first step reaches about this fraction of the converged error, so a small one ends the test.
_FIRST_STEP_RATIO = 0.55
_MAX_FULL_TEST_KEYFRAME_COUNT = 50  # A smaller map takes every iteration, since they are cheap.
# A focal length that is corrected in error, unlike a principal point, does not turn the optical
# axis, so less evidence suffices.
_FOCAL_SCORE_FACTOR = 1.4
# Moving tissue and defocus make the estimated focal length vary between keyframes, and bias each
# error by about this multiple of that variation. Fitted to simulated runs.
_VARIATION_FACTORS = np.array([3.0, 2.5, 2.5, 2.0])
_STEP_ERROR_RATIO = 0.2  # Of a change of the principal point during the run.


def update_calibration_prior(
    atlas: Atlas, keyframe_indices: Array, options: KeyframeOptions
) -> None:
    """Widen the prior of each significant calibration error, and update axis_sigma.

    keyframe_indices are those of one map, whose newest calibration is tested. The prior is that of
    the calibration's first keyframe.
    """
    states = atlas.keyframe_states
    if states["metric"][keyframe_indices[0]]:
        return
    problem = BundleProblem(atlas, keyframe_indices, keyframe_indices[:0], options)
    if len(problem.landmark_ids) == 0:
        return
    start = int(np.flatnonzero(problem.lens_walk.start_mask)[-1])
    step_sigmas = problem.lens_walk.step_sigmas[start:]
    prior_sigmas = step_sigmas[0].copy()
    untested_mask = prior_sigmas < options.calibration_error_sigma
    step_sigmas[0] = options.calibration_error_sigma
    problem.lens_walk.has_shift_prior = False
    # The keyframes before the first change of the lens measure the calibration.
    blocks = slice(start, start + 1 + int(np.argmax(np.r_[step_sigmas[1:].any(axis=1), True])))
    field_stop_offset = states["field_stop_offset"][keyframe_indices[-1]]
    prior_sigmas *= untested_mask
    for iteration in range(_ITERATION_COUNT):
        problem.linearize_problem(estimate_lenses=True)
        problem.apply_step()
        keyframe_errors = problem.lenses[keyframe_indices[blocks], 1:]
        errors = keyframe_errors.mean(axis=0)
        if iteration in (0, _ITERATION_COUNT - 1):
            variances = options.lens_covariance_factor * _compute_mean_variances(problem, blocks)
        if iteration == 0:
            initial_errors = states["lens"][keyframe_indices[blocks], 1:].mean(axis=0)
            errors = initial_errors + (errors - initial_errors) / _FIRST_STEP_RATIO
        variation = _VARIATION_FACTORS * keyframe_errors[:, 0].std()
        sigmas = np.sqrt(variances + variation**2 + options.lens_noise_floor**2)
        posterior = compute_posterior(
            errors[1:3], sigmas[1:3].mean(), field_stop_offset, prior_sigmas[1:3].mean()
        )
        scores = np.abs(errors) / np.hypot(sigmas, prior_sigmas)
        scores[0] *= _FOCAL_SCORE_FACTOR
        rejected_mask = scores > options.min_lens_error_score
        rejected_mask[1:3] = posterior.shift_probability > options.min_shift_probability
        rejected_mask &= untested_mask
        if not rejected_mask.any() and len(keyframe_indices) > _MAX_FULL_TEST_KEYFRAME_COUNT:
            break
    rejected_mask &= np.all(np.abs(errors) < MAX_LENS_ERRORS)
    states["lens_step_sigmas"][keyframe_indices[start], rejected_mask] = (
        options.calibration_error_sigma
    )
    is_corrected = rejected_mask[1] or not untested_mask[1]
    # What bundle adjustment will apply, under its prior on the shift.
    correction = is_corrected * errors[1:3] / (1 + variances[1:3] / SHIFT_SIGMA**2)
    steps = problem.lenses[keyframe_indices[start:], 2:4] - keyframe_errors[:, 1:3].mean(axis=0)
    states["axis_sigma"][keyframe_indices[start:]] = np.hypot(
        posterior.predict_error(correction),
        _STEP_ERROR_RATIO * np.linalg.norm(steps, axis=1),
    )
    logger.log(
        logging.INFO if rejected_mask.any() else logging.DEBUG,
        "Calibration test, %d keyframes: errors=%s sigmas=%s shift_probability=%.2f rejected=%s",
        len(keyframe_indices),
        errors.round(4),
        sigmas.round(4),
        posterior.shift_probability,
        rejected_mask,
    )


def _compute_mean_variances(problem: BundleProblem, blocks: slice) -> Array:
    """Return the (4,) variances of the mean lens errors of the keyframes in blocks."""
    averaging = np.zeros((len(problem.hessian), LENS_ERROR_COUNT))
    rows = problem.lens_rows[blocks]
    averaging[rows, np.arange(LENS_ERROR_COUNT)] = 1 / len(rows)
    return np.abs(np.diag(averaging.T @ np.linalg.solve(problem.hessian, averaging)))
