"""Alignment of a predicted depth map to tracked points, by Gaussian process regression.

The error of the predicted log depth is smooth within a surface and discontinuous between surfaces.
The regression's inputs are therefore the normalized point and the predicted log depth. Its
covariance is a rational quadratic kernel plus a linear trend, and outliers are downweighted.
"""

import cv2
import numpy as np

from endo_nav.geometry.frames import DepthMap
from endo_nav.runtime.arrays import Array, subsample_uniformly
from endo_nav.runtime.jit import jit_nogil

# Hyperparameters of the regression. All sigmas are of log depth.
_MAX_TRAINING_POINTS = 220
_MAX_TRAINING_SIGMA = 0.1
_DIRECTION_LENGTH_SCALE = 0.3
_LOG_DEPTH_LENGTH_SCALE = 0.35
_SIGNAL_SIGMA = 0.13
_TREND_SIGMAS = np.array([1.0, 0.05, 0.05, 0.07])  # Of the offset and of the three slopes.
_NOISE_SIGMA = 0.015
_MIN_POSTERIOR_SIGMA = 0.012


@jit_nogil
def _evaluate_covariance(inputs: Array, training_inputs: Array) -> Array:
    """Return the (m, n) kernel 1 / (1 + distance^2)^2, in float32.

    inputs is (m, 3). training_inputs is (3, n), so that the inner loop vectorizes.
    """
    covariance = np.empty((len(inputs), training_inputs.shape[1]), np.float32)
    one = np.float32(1)
    for m in range(len(inputs)):
        x = inputs[m, 0]
        y = inputs[m, 1]
        z = inputs[m, 2]
        for n in range(training_inputs.shape[1]):
            root = one / (
                one
                + (training_inputs[0, n] - x) ** 2
                + (training_inputs[1, n] - y) ** 2
                + (training_inputs[2, n] - z) ** 2
            )
            covariance[m, n] = root * root
    return covariance


@jit_nogil
def _multiply_covariance(
    inputs: Array, training_inputs: Array, weights: Array, support_weights: Array
) -> Array:
    """Return (2, m): K @ weights and K**2 @ support_weights, without storing K.

    K is _evaluate_covariance(inputs, training_inputs); both weight arrays are (n,) float32.
    """
    products = np.empty((2, len(inputs)), np.float32)
    one = np.float32(1)
    for m in range(len(inputs)):
        x = inputs[m, 0]
        y = inputs[m, 1]
        z = inputs[m, 2]
        mean = np.float32(0)
        support = np.float32(0)
        for n in range(training_inputs.shape[1]):
            covariance = one / (
                one
                + (training_inputs[0, n] - x) ** 2
                + (training_inputs[1, n] - y) ** 2
                + (training_inputs[2, n] - z) ** 2
            )
            covariance *= covariance
            mean += covariance * weights[n]
            support += covariance * covariance * support_weights[n]
        products[0, m] = mean
        products[1, m] = support
    return products


@jit_nogil
def _invert_cholesky_factor(covariance: Array) -> Array:
    """Return the lower triangular R with R.T @ R = inv(covariance), at a fifth of its cost."""
    lower = np.linalg.cholesky(covariance)
    inverse = np.eye(len(covariance))
    for i in range(len(inverse)):
        row = inverse[i]
        for k in range(i):
            factor = lower[i, k]
            previous_row = inverse[k]
            for j in range(k + 1):
                row[j] -= factor * previous_row[j]
        row /= lower[i, i]
    return inverse


@jit_nogil
def _solve_robust_regression(
    prior_covariance: Array, noise_variances: Array, targets: Array
) -> tuple[Array, Array]:
    """Return the (n,) regression weights and noise variances.

    The noise variance of a point is raised if its leave-one-out residual is large.
    """
    R = _invert_cholesky_factor(prior_covariance + np.diag(noise_variances))
    precisions = np.sum(R * R, axis=0)
    residuals = R @ targets @ R / precisions
    noise_variances = noise_variances + np.maximum(residuals**2 - 2 / precisions, 0) * 4
    R = _invert_cholesky_factor(prior_covariance + np.diag(noise_variances))
    return R @ targets @ R, noise_variances


def sample_log_depth(depth_map: DepthMap, normalized_points: Array) -> tuple[Array, Array]:
    """Interpolate log depth and its sigma at (n, 2) points; NaN next to a pixel without depth."""
    if len(normalized_points) == 0:
        return np.zeros(0), np.zeros(0)
    pixels = depth_map.camera.denormalize_points(normalized_points).astype(np.float32)[None]
    planes = (depth_map.depth, depth_map.sigma, depth_map.depth > 0)
    image = cv2.merge([np.asarray(plane, np.float32) for plane in planes])
    samples = cv2.remap(image, pixels, None, cv2.INTER_LINEAR)  # type: ignore[call-overload]
    depths, sigmas, valid_weights = samples[0].T
    depths = np.where(valid_weights > 0.999, depths, np.nan)
    return np.log(depths), sigmas / depths


class DepthAlignment:
    """A depth map, corrected to pass through tracked points. Sensor depth is left unchanged."""

    def __init__(
        self, depth_map: DepthMap, points: Array, log_depth_variances: Array, log_scale: float
    ) -> None:
        """points is (n, 3), in the optical frame; log_scale converts depth_map to their unit."""
        self._depth_map = depth_map
        self._log_scale = log_scale
        usable_mask = (points[:, 2] > 0) & (not depth_map.is_metric)
        normalized_points = points[usable_mask, :2] / points[usable_mask, 2:]
        log_depths = np.log(points[usable_mask, 2])
        variances = log_depth_variances[usable_mask]
        predictions, _ = sample_log_depth(depth_map, normalized_points)
        indices = np.flatnonzero(np.isfinite(predictions) & (variances < _MAX_TRAINING_SIGMA**2))
        indices = subsample_uniformly(indices, _MAX_TRAINING_POINTS)

        self._median_prediction = float(np.median(predictions[indices])) if len(indices) else 0.0
        inputs = self._make_inputs(normalized_points[indices], predictions[indices])
        self._training_inputs = np.ascontiguousarray(inputs.T)
        targets = log_depths[indices] - predictions[indices] - log_scale
        noise_variances = 2 * variances[indices] + _NOISE_SIGMA**2
        trend_inputs = inputs * (_DIRECTION_LENGTH_SCALE, _DIRECTION_LENGTH_SCALE, 1)
        trend_basis = np.c_[np.ones(len(inputs)), trend_inputs] * _TREND_SIGMAS
        weights = np.zeros(0)
        if len(indices):
            kernel = _evaluate_covariance(inputs, self._training_inputs).astype(float)
            prior_covariance = _SIGNAL_SIGMA**2 * kernel + trend_basis @ trend_basis.T
            weights, noise_variances = _solve_robust_regression(
                prior_covariance, noise_variances, targets
            )
        self._kernel_weights = (_SIGNAL_SIGMA**2 * weights).astype(np.float32)
        self._support_weights = (_NOISE_SIGMA**2 / noise_variances).astype(np.float32)
        self._trend_coefficients = (
            trend_basis.T
            @ weights
            * _TREND_SIGMAS
            * (1, _DIRECTION_LENGTH_SCALE, _DIRECTION_LENGTH_SCALE, 1)
        )

    def predict_log_depth(self, normalized_points: Array) -> tuple[Array, Array]:
        """Return the aligned log depth and its sigma at (n, 2) points; NaN without a prediction."""
        predictions, sigmas = sample_log_depth(self._depth_map, normalized_points)
        return self._apply_correction(normalized_points, predictions, sigmas)

    def compute_depth_map(self) -> DepthMap:
        """Return the aligned depth of every valid pixel."""
        depth_map = self._depth_map
        valid_mask = depth_map.depth > 0
        predicted_depths = depth_map.depth[valid_mask].astype(float)
        log_depths, relative_sigmas = self._apply_correction(
            depth_map.camera.normalize_pixels(np.argwhere(valid_mask)[:, ::-1]),
            np.log(predicted_depths),
            depth_map.sigma[valid_mask] / predicted_depths,
        )
        depths = np.exp(log_depths)
        depth, sigma = np.zeros((2, *valid_mask.shape), np.float32)
        depth[valid_mask] = depths
        sigma[valid_mask] = depths * relative_sigmas
        return DepthMap(depth, sigma, depth_map.camera, depth_map.is_metric)

    def _make_inputs(self, normalized_points: Array, predictions: Array) -> Array:
        """Return the (n, 3) regression inputs, in units of their length scales."""
        return np.c_[
            normalized_points / _DIRECTION_LENGTH_SCALE,
            (predictions - self._median_prediction) / _LOG_DEPTH_LENGTH_SCALE,
        ].astype(np.float32)

    def _apply_correction(
        self, normalized_points: Array, predictions: Array, sigmas: Array
    ) -> tuple[Array, Array]:
        if self._depth_map.is_metric:
            return predictions, sigmas
        inputs = self._make_inputs(normalized_points, predictions)
        local_corrections, support = _multiply_covariance(
            inputs, self._training_inputs, self._kernel_weights, self._support_weights
        )
        log_depths = (
            predictions
            + self._log_scale
            + local_corrections
            + self._trend_coefficients[0]
            + inputs @ self._trend_coefficients[1:]
        )
        # An O(n) approximation of the posterior sigma: it falls with the nearby points' weight.
        return log_depths, np.sqrt(_MIN_POSTERIOR_SIGMA**2 + sigmas**2 / (1 + 8 * support))
