"""Bundle adjustment over keyframe poses, depth scales and lenses, and landmark log depths.

Besides its reprojection errors, each landmark has a prior: its host's predicted depth times the
host's scale. The prior initializes a map without parallax and constrains it under pure rotation;
parallax soon outweighs it.
"""

import numpy as np
from scipy.linalg import cho_solve

from endo_nav.config.options.tracking import KeyframeOptions
from endo_nav.geometry.lens import (
    LENS_ERROR_COUNT,
    MAX_LENS_ERRORS,
    compute_lens_jacobian,
    correct_observations,
    correct_point,
)
from endo_nav.geometry.transforms import apply_left_increment, invert_transform
from endo_nav.runtime.arrays import Array
from endo_nav.runtime.jit import jit_no_alloc, jit_nogil
from endo_nav.tracking.atlas import Atlas, concatenate_records
from endo_nav.tracking.pose_optimizer import (
    BEHIND_CAMERA_CHI2,
    CAUCHY_SCALE_CHI2,
    compute_pose_jacobian,
    compute_whitening_factor,
)
from endo_nav.tracking.self_calibration import LensRandomWalk

# A keyframe's variables: the left increment of T_camera_map (translation, rotation vector), then
# the increment of log_scale, then optionally those of the lens errors.
_LENS_OFFSET = 7
_GAUGE_WEIGHT = 1e16  # Fixes the pose and scale of a map's first keyframe, which define its frame.
_METRIC_SCALE_PRIOR_WEIGHT = 1e12  # Fixes the scale of a keyframe with sensor depth.
_MAX_LOG_DEPTH_STEP = 0.5
_MIN_DEPTH_RATIO = 0.02  # Of a landmark's depth in an observer to its depth in the host.


@jit_nogil
def _build_reduced_system(
    T_camera_map: Array,
    log_scales: Array,
    block_indices: Array,
    landmarks: Array,
    observation_offsets: Array,
    observations: Array,
    observer_indices: Array,
    lenses: Array,
    block: tuple[int, ...],
    hessian: Array,
    gradient: Array,
    prior_weights: Array,
) -> tuple[Array, Array, Array, Array, Array]:
    """Add the Gauss-Newton system, with the depths marginalized, to hessian and gradient.

    For k keyframes (v of them variable), n landmarks and m observations:
        T_camera_map (k, 4, 4), log_scales (k,)
        block_indices (k,): each keyframe's block in hessian (bv, bv), or -1 if it is fixed
        landmarks (n,) LANDMARK, prior_weights (n,)
        observations (m,) OBSERVATION, sorted by landmark; observer_indices (m,): their keyframes
        observation_offsets (n + 1,): each landmark's range in observations
        lenses (k, 5), for which the observations are corrected
        block: a tuple whose length is the block size b, 7 or 11 with variable lenses. Its length is
            a constant to the compiler, which then unrolls the inner loops

    An off-diagonal block is written on one side at twice its value; the caller symmetrizes.
    Returns the terms for back-substitution, depth_hessian (n,), depth_gradient (n,),
    observer_coupling (m, b) and host_coupling (n, b), and each observation's chi2 (m,).
    """
    block_size = len(block)
    depth_hessian = np.zeros(len(landmarks))
    depth_gradient = np.zeros(len(landmarks))
    chi2 = np.zeros(len(observations))
    J_host_lens = np.empty((2, LENS_ERROR_COUNT))
    J_observer_lens = np.empty((2, LENS_ERROR_COUNT))
    observer_coupling = np.zeros((len(observations), block_size))
    host_coupling = np.zeros((len(landmarks), block_size))
    J_observer = np.zeros((2, block_size))
    J_host = np.zeros((2, block_size))
    R = np.empty((3, 3))  # R_observer_host.
    rotated_point = np.empty(3)
    point = np.empty(3)  # In the observer.
    J_depth = np.empty(2)
    residual = np.empty(2)
    for n in range(len(landmarks)):
        landmark = landmarks[n]
        T_host = T_camera_map[landmark.host]
        host_row = block_size * block_indices[landmark.host]
        depth = np.exp(landmark.log_depth)
        ray_x, ray_y = correct_point(
            np.float64(landmark.ray[0]), np.float64(landmark.ray[1]), lenses[landmark.host]
        )
        host_x = ray_x * depth
        host_y = ray_y * depth
        if block_size > _LENS_OFFSET:
            compute_lens_jacobian(ray_x, ray_y, lenses[landmark.host], J_host_lens)

        # The depth prior, under a Cauchy loss with a scale of 2 sigma.
        prior_error = landmark.log_depth - landmark.prior - log_scales[landmark.host]
        weight = prior_weights[n] / (landmark.prior_sigma**2 + prior_error * prior_error / 4)
        depth_hessian[n] = weight
        depth_gradient[n] = weight * prior_error
        host_coupling[n, 6] = -weight
        if host_row >= 0:
            hessian[host_row + 6, host_row + 6] += weight
            gradient[host_row + 6] -= weight * prior_error

        for m in range(observation_offsets[n], observation_offsets[n + 1]):
            if observer_indices[m] == landmark.host:
                continue
            T_observer = T_camera_map[observer_indices[m]]
            observer_row = block_size * block_indices[observer_indices[m]]
            observation = observations[m]
            for i in range(3):
                for j in range(3):
                    R[i, j] = (
                        T_observer[i, 0] * T_host[j, 0]
                        + T_observer[i, 1] * T_host[j, 1]
                        + T_observer[i, 2] * T_host[j, 2]
                    )
                rotated_point[i] = R[i, 0] * host_x + R[i, 1] * host_y + R[i, 2] * depth
                point[i] = (
                    rotated_point[i]
                    + T_observer[i, 3]
                    - R[i, 0] * T_host[0, 3]
                    - R[i, 1] * T_host[1, 3]
                    - R[i, 2] * T_host[2, 3]
                )
            if point[2] < _MIN_DEPTH_RATIO * depth:
                chi2[m] = BEHIND_CAMERA_CHI2
                continue
            x = point[0] / point[2]
            y = point[1] / point[2]
            whitening = compute_whitening_factor(
                observation.covariance[0], observation.covariance[1], observation.covariance[2]
            )
            residual[0] = whitening[0] * (x - observation.ray[0])
            residual[1] = whitening[1] * (x - observation.ray[0]) + whitening[2] * (
                y - observation.ray[1]
            )
            chi2[m] = residual[0] ** 2 + residual[1] ** 2
            weight = 1 / (1 + chi2[m] / CAUCHY_SCALE_CHI2)

            # The translation columns of J_observer are the Jacobian with respect to point.
            compute_pose_jacobian(x, y, point[2], whitening, J_observer)
            for r in range(2):
                J_depth[r] = (
                    J_observer[r, 0] * rotated_point[0]
                    + J_observer[r, 1] * rotated_point[1]
                    + J_observer[r, 2] * rotated_point[2]
                )
                for j in range(3):
                    J_host[r, j] = -(
                        J_observer[r, 0] * R[0, j]
                        + J_observer[r, 1] * R[1, j]
                        + J_observer[r, 2] * R[2, j]
                    )
                J_host[r, 3] = host_y * J_host[r, 2] - depth * J_host[r, 1]
                J_host[r, 4] = depth * J_host[r, 0] - host_x * J_host[r, 2]
                J_host[r, 5] = host_x * J_host[r, 1] - host_y * J_host[r, 0]
            if block_size > _LENS_OFFSET:
                compute_lens_jacobian(x, y, lenses[observer_indices[m]], J_observer_lens)
            for k in range(block_size - _LENS_OFFSET):
                dx = J_observer_lens[0, k]
                dy = J_observer_lens[1, k]
                J_observer[0, _LENS_OFFSET + k] = -whitening[0] * dx
                J_observer[1, _LENS_OFFSET + k] = -whitening[1] * dx - whitening[2] * dy
                for r in range(2):
                    J_host[r, _LENS_OFFSET + k] = -depth * (
                        J_host[r, 0] * J_host_lens[0, k] + J_host[r, 1] * J_host_lens[1, k]
                    )

            depth_hessian[n] += weight * (J_depth[0] ** 2 + J_depth[1] ** 2)
            depth_gradient[n] += weight * (J_depth[0] * residual[0] + J_depth[1] * residual[1])
            for i in range(block_size):
                # Column i of the weighted Jacobians.
                observer_0 = weight * J_observer[0, i]
                observer_1 = weight * J_observer[1, i]
                host_0 = weight * J_host[0, i]
                host_1 = weight * J_host[1, i]
                observer_coupling[m, i] = observer_0 * J_depth[0] + observer_1 * J_depth[1]
                host_coupling[n, i] += host_0 * J_depth[0] + host_1 * J_depth[1]
                if observer_row >= 0:
                    gradient[observer_row + i] += (
                        observer_0 * residual[0] + observer_1 * residual[1]
                    )
                    _add_weighted_rows(
                        block,
                        hessian[observer_row + i],
                        observer_row,
                        observer_0,
                        J_observer[0],
                        observer_1,
                        J_observer[1],
                    )
                if host_row >= 0:
                    gradient[host_row + i] += host_0 * residual[0] + host_1 * residual[1]
                    _add_weighted_rows(
                        block, hessian[host_row + i], host_row, host_0, J_host[0], host_1, J_host[1]
                    )
                    if observer_row >= 0:
                        _add_weighted_rows(
                            block,
                            hessian[host_row + i],
                            observer_row,
                            2 * host_0,
                            J_observer[0],
                            2 * host_1,
                            J_observer[1],
                        )
        _marginalize_depth(
            block,
            hessian,
            gradient,
            host_row,
            host_coupling[n],
            block_indices,
            observer_indices[observation_offsets[n] : observation_offsets[n + 1]],
            observer_coupling[observation_offsets[n] : observation_offsets[n + 1]],
            depth_hessian[n],
            depth_gradient[n],
        )
    return depth_hessian, depth_gradient, observer_coupling, host_coupling, chi2


@jit_no_alloc
def _add_weighted_rows(
    block: tuple[int, ...],
    target: Array,
    offset: int,
    weight_0: float,
    row_0: Array,
    weight_1: float,
    row_1: Array,
) -> None:
    """Add weight_0 * row_0 + weight_1 * row_1 to target, from offset on."""
    for j in range(len(block)):
        target[np.uint32(offset + j)] += weight_0 * row_0[j] + weight_1 * row_1[j]


@jit_no_alloc
def _marginalize_depth(
    block: tuple[int, ...],
    hessian: Array,
    gradient: Array,
    host_row: int,
    host_coupling: Array,
    block_indices: Array,
    observer_indices: Array,
    observer_coupling: Array,
    depth_hessian: float,
    depth_gradient: float,
) -> None:
    """Subtract one landmark's Schur complement term; see _build_reduced_system for the layout."""
    block_size = len(block)
    if host_row >= 0:
        for i in range(block_size):
            gradient[host_row + i] -= host_coupling[i] * depth_gradient / depth_hessian
            for j in range(block_size):
                hessian[host_row + i, host_row + j] -= (
                    host_coupling[i] * host_coupling[j] / depth_hessian
                )
    for a in range(len(observer_indices)):
        observer_row = block_size * block_indices[observer_indices[a]]
        if observer_row < 0:
            continue
        for i in range(block_size):
            factor = observer_coupling[a, i] / depth_hessian
            row = hessian[observer_row + i]
            gradient[observer_row + i] -= factor * depth_gradient
            if host_row >= 0:
                for j in range(block_size):
                    row[np.uint32(host_row + j)] -= 2 * factor * host_coupling[j]
            for b in range(a + 1):
                column = block_size * block_indices[observer_indices[b]]
                block_factor = factor if a == b else 2 * factor
                if column >= 0:
                    for j in range(block_size):
                        row[np.uint32(column + j)] -= block_factor * observer_coupling[b, j]


def _solve_normal_equations(hessian: Array, gradient: Array) -> Array:
    """Return the Gauss-Newton step, or zeros if rounding has made hessian indefinite."""
    try:
        lower = np.linalg.cholesky(hessian)  # Releases the GIL, unlike SciPy's cho_factor.
    except np.linalg.LinAlgError:
        return np.zeros_like(gradient)
    return -cho_solve((lower.T, False), gradient, check_finite=False)


class _ObservationTable:
    """The observations that some keyframes have of some landmarks, sorted by landmark."""

    def __init__(self, atlas: Atlas, keyframe_indices: Array, landmark_ids: Array) -> None:
        per_keyframe = [atlas.keyframes[index].observations for index in keyframe_indices]
        self._keyframe_indices = keyframe_indices
        self._counts = [len(observations) for observations in per_keyframe]
        self._unsorted = concatenate_records(per_keyframe)
        index_of_id = np.full(len(atlas.landmarks), -1)
        index_of_id[landmark_ids] = np.arange(len(landmark_ids))
        unsorted_indices = index_of_id[self._unsorted["landmark"]]
        self._order = np.argsort(unsorted_indices, kind="stable")[np.sum(unsorted_indices < 0) :]
        self.observations = self._unsorted.take(self._order)
        self.observer_indices = np.repeat(keyframe_indices, self._counts)[self._order]
        self.landmark_indices = unsorted_indices[self._order]  # Into landmark_ids.
        self.offsets = np.searchsorted(self.landmark_indices, np.arange(len(landmark_ids) + 1))

    def remove_outliers(self, atlas: Atlas, outlier_mask: Array) -> None:
        """Remove the masked observations, and those of culled landmarks, from the keyframes."""
        inlier_mask = atlas.landmarks["alive"][self._unsorted["landmark"]]
        inlier_mask[self._order[outlier_mask]] = False
        keyframe_masks = np.split(inlier_mask, np.cumsum(self._counts)[:-1])
        for index, mask in zip(self._keyframe_indices, keyframe_masks, strict=True):
            if not mask.all():
                atlas.set_observations(index, atlas.keyframes[index].observations.compress(mask))


class BundleProblem:
    """The variables of one bundle adjustment, and its Gauss-Newton iteration."""

    def __init__(
        self,
        atlas: Atlas,
        variable_keyframes: Array,
        fixed_keyframes: Array,
        options: KeyframeOptions,
    ) -> None:
        self._states = states = atlas.keyframe_states
        self._variable_keyframes = variable_keyframes
        self.landmark_ids = landmark_ids = atlas.get_observed_landmarks(variable_keyframes)
        self._table = _ObservationTable(
            atlas, np.concatenate([variable_keyframes, fixed_keyframes]), landmark_ids
        )
        self._options = options
        self.landmarks = atlas.landmarks.take(landmark_ids)
        self.T_camera_map = invert_transform(states["pose"])
        self.log_scales = states["log_scale"].copy()
        self.lenses = states["lens"].copy()
        map_keyframes = atlas.get_keyframe_indices(states["map"][variable_keyframes[0]])
        self.lens_walk = LensRandomWalk(states, map_keyframes)
        self._block_indices = np.full(len(states), -1)
        self._block_indices[variable_keyframes] = np.arange(len(variable_keyframes))
        self._gauge_block = self._block_indices[map_keyframes[0]]
        self._host_indices = self.landmarks["host"].astype(np.int64)
        self.prior_weights = np.where(
            states["metric"][self._host_indices], 1, options.depth_prior_weight
        )

    def linearize_problem(self, estimate_lenses: bool) -> None:
        """Set hessian, gradient, chi2 and the terms of the back-substitution."""
        table = self._table
        keyframes = self._variable_keyframes
        block_size = _LENS_OFFSET + (LENS_ERROR_COUNT if estimate_lenses else 0)
        hessian = np.zeros((block_size * len(keyframes), block_size * len(keyframes)))
        gradient = np.zeros(len(hessian))
        (
            self.depth_hessian,
            self._depth_gradient,
            self._observer_coupling,
            self._host_coupling,
            self.chi2,
        ) = _build_reduced_system(
            self.T_camera_map,
            self.log_scales,
            self._block_indices,
            self.landmarks,
            table.offsets,
            correct_observations(table.observations, self.lenses, table.observer_indices),
            table.observer_indices,
            self.lenses,
            tuple(range(block_size)),
            hessian,
            gradient,
            self.prior_weights,
        )
        hessian = (hessian + hessian.T) / 2
        block_rows = np.arange(len(hessian)).reshape(-1, block_size)
        diagonal = 1e-7 * hessian.diagonal() + 1.0
        scale_weights = np.where(
            self._states["metric"][keyframes],
            _METRIC_SCALE_PRIOR_WEIGHT,
            1 / self._options.log_scale_step_sigma**2,
        )
        diagonal[block_rows[:, 6]] += scale_weights
        log_scale_changes = (self.log_scales - self._states["log_scale"])[keyframes]
        gradient[block_rows[:, 6]] += scale_weights * log_scale_changes
        if self._gauge_block >= 0:
            diagonal[block_rows[self._gauge_block, :_LENS_OFFSET]] += _GAUGE_WEIGHT
        hessian[np.diag_indices_from(hessian)] += diagonal
        self.lens_rows = block_rows[:, _LENS_OFFSET:]
        if estimate_lenses:
            self.lens_walk.add_priors(
                hessian, gradient, self.lens_rows, keyframes, self.lenses, self._options
            )
        self.hessian = hessian
        self.gradient = gradient

    def apply_step(self) -> None:
        """Solve the linearized problem, and back-substitute the step for the depths."""
        step = _solve_normal_equations(self.hessian, self.gradient)
        keyframes = self._variable_keyframes
        steps = step.reshape(len(keyframes), -1)
        # Block index -1, of the fixed keyframes, selects the appended zero step.
        keyframe_steps = np.vstack([steps, np.zeros(steps.shape[1])])[self._block_indices]
        observer_steps = keyframe_steps[self._table.observer_indices]
        depth_gradient = (
            self._depth_gradient
            + np.einsum("ni,ni->n", self._host_coupling, keyframe_steps[self._host_indices])
            + np.bincount(
                self._table.landmark_indices,
                np.einsum("ni,ni->n", self._observer_coupling, observer_steps),
                len(self.landmarks),
            )
        )
        self.landmarks["log_depth"] -= np.clip(
            depth_gradient / self.depth_hessian, -_MAX_LOG_DEPTH_STEP, _MAX_LOG_DEPTH_STEP
        )
        self.log_scales[keyframes] += steps[:, 6]
        if self.lens_rows.size:
            self.lenses[keyframes, 1:] += steps[:, _LENS_OFFSET:]
        for index, keyframe_step in zip(keyframes, steps, strict=True):
            self.T_camera_map[index] = apply_left_increment(self.T_camera_map[index], keyframe_step)

    def store_result(self, atlas: Atlas) -> None:
        """Write the variables into atlas, and cull the outliers of the last linearization."""
        keyframes = self._variable_keyframes
        table = self._table
        states = atlas.keyframe_states
        states["pose"][keyframes] = invert_transform(self.T_camera_map[keyframes])
        states["log_scale"] = self.log_scales
        states["lens"] = self.lenses
        atlas.landmarks["log_depth"][self.landmark_ids] = self.landmarks["log_depth"]
        # The variance counts the depth prior at its full weight.
        prior_information = (1 - self.prior_weights) / self.landmarks["prior_sigma"] ** 2
        atlas.landmarks["variance"][self.landmark_ids] = 1 / (
            self.depth_hessian + prior_information
        )
        outlier_mask = self.chi2 > self._options.outlier_chi2
        outlier_counts = np.bincount(table.landmark_indices, outlier_mask, len(self.landmark_ids))
        max_outlier_counts = self._options.max_outlier_ratio * np.diff(table.offsets)
        atlas.landmarks["alive"][self.landmark_ids] = outlier_counts < max_outlier_counts
        table.remove_outliers(atlas, outlier_mask)


def run_bundle_adjustment(
    atlas: Atlas,
    variable_keyframes: Array,
    fixed_keyframes: Array,
    iteration_count: int,
    options: KeyframeOptions,
    estimate_lenses: bool = False,
) -> None:
    """Optimize variable_keyframes and the landmarks that they observe in place; cull outliers.

    The observations of fixed_keyframes constrain the landmarks too. Both are keyframe indices. With
    estimate_lenses, the lenses are variables if an error or a change of them has been detected.
    """
    problem = BundleProblem(atlas, variable_keyframes, fixed_keyframes, options)
    if len(problem.landmark_ids) == 0:
        return
    estimate_lenses = estimate_lenses and problem.lens_walk.has_uncertainty(options)
    for _ in range(iteration_count):
        problem.linearize_problem(estimate_lenses)
        problem.apply_step()
    if estimate_lenses and not np.all(np.abs(problem.lenses[:, 1:]) <= MAX_LENS_ERRORS):
        run_bundle_adjustment(atlas, variable_keyframes, fixed_keyframes, iteration_count, options)
        return
    problem.store_result(atlas)
