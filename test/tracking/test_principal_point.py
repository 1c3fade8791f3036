import numpy as np
import pytest

from endo_nav.tracking.principal_point import compute_posterior

SHIFT = np.array([0.04, -0.02])
CONCENTRIC = np.array([0.002, 0.0])


def test_the_field_stop_decides_an_uncertain_estimate():
    confirmed, unknown, contradicted = (
        compute_posterior(SHIFT, 0.02, offset, 0.0).shift_probability
        for offset in (SHIFT, np.zeros(2), CONCENTRIC)
    )
    assert confirmed > 0.6 > unknown > contradicted


def test_a_precise_estimate_outweighs_the_field_stop():
    assert compute_posterior(SHIFT, 0.003, CONCENTRIC, 0.0).shift_probability > 0.99
    assert compute_posterior(np.zeros(2), 0.003, SHIFT, 0.0).shift_probability < 0.05


def test_a_shift_that_is_not_corrected_counts_as_error():
    posterior = compute_posterior(SHIFT, 0.005, SHIFT, 0.0)
    assert posterior.predict_error(np.zeros(2)) == pytest.approx(np.hypot(*SHIFT), rel=0.2)
    assert posterior.predict_error(SHIFT) < 0.01
