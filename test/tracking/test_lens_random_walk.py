import numpy as np
import pytest

from endo_nav.config.options.tracking import KeyframeOptions
from endo_nav.geometry.lens import LensPrior
from endo_nav.tracking.atlas import KEYFRAME_STATE
from endo_nav.tracking.self_calibration import LensRandomWalk, LensTracker


def solve_priors(states, map_keyframes, measurements):
    """Return the focal errors that the priors give, with exact ones at some of the keyframes."""
    rows = np.arange(4 * len(map_keyframes)).reshape(-1, 4)
    hessian = np.zeros((rows.size, rows.size))
    gradient = np.zeros(rows.size)
    walk = LensRandomWalk(states, map_keyframes)
    walk.add_priors(hessian, gradient, rows, map_keyframes, states["lens"], KeyframeOptions())
    for index, value in measurements.items():
        hessian[rows[index, 0], rows[index, 0]] += 1e12
        gradient[rows[index, 0]] -= 1e12 * value
    return -np.linalg.solve(hessian, gradient)[rows[:, 0]]


def test_keyframes_of_another_map_do_not_constrain_the_lens():
    states = np.zeros(5, KEYFRAME_STATE)
    states["lens_step_sigmas"][0] = 0.1
    errors = solve_priors(states, np.array([0, 1, 3]), {0: 0.05})
    assert errors == pytest.approx([0.05] * 3, abs=1e-4)


def test_another_calibration_starts_without_the_errors_of_the_previous_one():
    states = np.zeros(4, KEYFRAME_STATE)
    states["lens_step_sigmas"][0] = 0.1
    states["calibration_id"] = (7, 7, 8, 8)
    errors = solve_priors(states, np.arange(4), {0: 0.05})
    assert errors == pytest.approx([0.05, 0.05, 0, 0], abs=1e-4)


def test_field_stop_rules_out_a_lens_change_except_for_a_new_calibration():
    tracker = LensTracker(np.zeros(0, KEYFRAME_STATE), KeyframeOptions())
    prior = LensPrior(has_field_stop=True, calibration_id=7)
    tracker.update_prior(prior)
    assert not tracker.is_check_due(prior)
    assert tracker.is_check_due(LensPrior(calibration_id=7))
    tracker.set_changed_lens(np.array([0, 0.1, 0, 0, 0]))
    prior = LensPrior(has_field_stop=True, calibration_id=8)
    tracker.update_prior(prior)
    assert tracker.is_check_due(prior)
    assert not tracker.lens.any()


def test_jitter_of_the_field_stop_does_not_release_the_principal_point():
    states = np.zeros(1, KEYFRAME_STATE)
    tracker = LensTracker(states, KeyframeOptions())
    for shift in (0.006, 0.0, 0.006, 0.012):
        tracker.update_prior(LensPrior(field_stop_motion=np.array([0, shift, 0])))
    assert not tracker.get_step_sigmas(states).any()
    tracker.update_prior(LensPrior(field_stop_motion=np.array([0, 0.018, 0])))
    assert tracker.get_step_sigmas(states).tolist() == [0, 0.018, 0.018, 0]
