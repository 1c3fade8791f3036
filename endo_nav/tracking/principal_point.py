"""The posterior of the principal point's error, from the map's estimate and from the field stop.

A straight insertion barely determines the principal point, and moving tissue biases its estimate.
The field stop is independent evidence: it is nearly concentric with the optical axis, and moves
with it when the endoscope is coupled to the camera head again.
"""

from dataclasses import dataclass

import numpy as np
from scipy.special import softmax

from endo_nav.runtime.arrays import Array

# All lengths are fractions of the focal length, and sigmas are per axis.
_MIN_CALIBRATED_SIGMA = 0.002
SHIFT_SIGMA = 0.035
_SHIFT_PROBABILITY = 0.2
_ECCENTRICITY_SIGMA = 0.02  # Three real endoscopes have eccentricities of 0.001, 0.031 and 0.060.
# Each measurement's noise is a mixture of two Gaussians, so that neither alone is decisive.
_NOISE_FACTORS = np.array([1.0, 2.2])
_NOISE_PROBABILITIES = np.array([0.9, 0.1])


@dataclass(frozen=True)
class PrincipalPointPosterior:
    """A mixture of isotropic Gaussians. Index 1 of the first axis holds the shifted components."""

    weights: Array
    means: Array  # (..., 2)
    variances: Array  # Per axis.

    @property
    def shift_probability(self) -> float:
        """The probability that the image has moved since the calibration."""
        return float(self.weights[1].sum())

    def predict_error(self, correction: Array) -> float:
        """Return the RMS angle in radians that remains after a (2,) correction.

        Without a correction, it is that of the Gaussian with the same fourth moment: the mixture's
        own RMS would understate an improbable but large shift.
        """
        squared_biases = np.sum((self.means - correction) ** 2, axis=-1)
        if correction.any():
            return float(np.sqrt(np.sum(self.weights * (squared_biases + 2 * self.variances))))
        moments = squared_biases**2 + 8 * self.variances * (squared_biases + self.variances)
        return float((np.sum(self.weights * moments) / 2) ** 0.25)


def compute_posterior(
    estimate: Array, estimate_sigma: float, field_stop_offset: Array, calibrated_sigma: float
) -> PrincipalPointPosterior:
    """estimate and field_stop_offset are (2,); see LensPrior for the latter."""
    # The mixture's axes: calibrated or shifted, the estimate's noise, the field stop's noise.
    prior_variances, estimate_variances, field_stop_variances = np.meshgrid(
        np.square([max(calibrated_sigma, _MIN_CALIBRATED_SIGMA), SHIFT_SIGMA]),
        (_NOISE_FACTORS * estimate_sigma) ** 2,
        (_NOISE_FACTORS * _ECCENTRICITY_SIGMA) ** 2,
        indexing="ij",
    )
    log_weights = np.log(
        np.einsum(
            "i,j,k->ijk", [1 - _SHIFT_PROBABILITY, _SHIFT_PROBABILITY], *2 * [_NOISE_PROBABILITIES]
        )
    )
    means = np.zeros((*prior_variances.shape, 2))
    variances = prior_variances
    measurements = [(estimate, estimate_variances)]
    if field_stop_offset.any():
        measurements.append((field_stop_offset, field_stop_variances))
    for measurement, noise_variances in measurements:  # One Kalman update of each component.
        innovations = measurement - means
        totals = variances + noise_variances
        log_weights -= np.log(totals) + np.sum(innovations**2, axis=-1) / (2 * totals)
        means = means + innovations * (variances / totals)[..., None]
        variances = variances * noise_variances / totals
    return PrincipalPointPosterior(softmax(log_weights), means, variances)
