"""The Gauss-Newton iterations of the contour alignment, on edges that are already detected."""

from typing import NamedTuple

import numpy as np

from endo_nav.geometry.transforms import apply_left_increment
from endo_nav.runtime.arrays import Array
from endo_nav.runtime.jit import jit_no_alloc, jit_nogil
from endo_nav.tools.contour_sampler import IS_CREASE, PART, PART_COUNT, WIDTH
from endo_nav.tools.edges import CANDIDATE_COUNT, EdgeCandidates, transform_row_vector

_INLIER_THRESHOLD_PX = 0.9
# Standard deviation of the shift that lighting causes along a whole edge.
_SHAFT_BIAS_PX = 0.2
_BODY_BIAS_PX = 0.12
_DILATION_BIAS_PX = 0.15  # of the whole silhouette, from blur and gamma
_OUTLIER_WEIGHT = 0.6  # mixture weight of a contour point that has no edge
_CREASE_WEIGHT = 0.5
_OVERRELAXATION = 1.25
_MAX_SQUARED_RESIDUAL = 20.0  # in sigmas; a more distant edge has a negligible likelihood
_GROUP_COUNT = 4 * PART_COUNT + 1  # of points with a common bias; the last is the shaft


class ContourProblem(NamedTuple):
    """The contours and edges of all views, concatenated, for a tool near a reference pose."""

    T_camera_reference: Array  # (view, 4, 4)
    focal_lengths_px: Array  # (view,)
    view_starts: Array  # (view + 1,) indices into contour_points and edges
    contour_points: Array
    edges: EdgeCandidates
    view_weights: Array  # (view,) in [0, 1]; 0 for a view in which the tool is hidden


class ContourSolution(NamedTuple):
    T_reference_tip: Array
    hessians: Array  # (view, 6, 6), for a right increment
    gradients: Array  # (view, 6), before the last step
    inlier_probabilities: Array  # (point,); NaN outside the image
    residuals: Array  # (point, 2): the mean over its edges in pixels, and their total weight
    log_likelihood: float  # of the edges
    prior_cost: float  # half the squared Mahalanobis distance from the prior's mean


@jit_no_alloc
def _marginalize_bias(system: Array, coupling: Array, information: float, sigma_px: float) -> None:
    """Apply the Schur complement of one bias with a prior of sigma_px to system (8, 8)."""
    variance = 1 / (information + 1 / sigma_px**2)
    for i in range(8):
        for j in range(8):
            system[i, j] -= variance * coupling[i] * coupling[j]


@jit_no_alloc
def _compute_jacobians(
    problem: ContourProblem,
    view: int,
    T: Array,
    loss_scale_px: float,
    jacobians: Array,
    groups: Array,
    inlier_probabilities: Array,
    residuals: Array,
) -> tuple[int, float]:
    """Linearize at T = T_camera_tip. Return the count of jacobians' rows, and the log likelihood.

    A row of jacobians (point, 8) is a right increment of T (6), the silhouette's dilation and the
    residual, times the root of the point's weight w. Each point's edge candidates are weighted as
    in the expectation step of a Gaussian mixture. groups (_GROUP_COUNT, 9) accumulates w * J and w.
    Fills the view's entries of inlier_probabilities and residuals.
    """
    edges = problem.edges
    focal_px = problem.focal_lengths_px[view]
    points = problem.contour_points
    row_count = 0
    log_likelihood = 0.0
    likelihood_product = 1.0  # saves a logarithm for each point
    for n in range(problem.view_starts[view], problem.view_starts[view + 1]):
        nx = edges.normals[n, 0]
        ny = edges.normals[n, 1]
        inlier_probabilities[n] = np.nan if np.isnan(nx) else 0.0
        residuals[n, 1] = 0.0
        if np.isnan(nx) or edges.probabilities[n, 0] == 0:
            continue
        x, y, z = transform_row_vector(T, points, n, 0, 1.0)
        offset = (nx * x + ny * y) / z
        normalizer = _OUTLIER_WEIGHT
        weighted_residual = 0.0
        weight = 0.0
        for k in range(CANDIDATE_COUNT):
            probability = edges.probabilities[n, k]
            if probability == 0:  # the entries are filled in order
                break
            residual = edges.offsets_px[n, k] - focal_px * offset
            variance = edges.variances[n, k]
            squared_residual = residual * residual / (loss_scale_px**2 + variance)
            if squared_residual < _MAX_SQUARED_RESIDUAL:
                # The square root tempers the network, which is overconfident at reflections.
                likelihood = np.sqrt(probability) * np.exp(np.float32(-0.5 * squared_residual))
                precision = likelihood / (0.1 * loss_scale_px**2 + variance)
                normalizer += likelihood
                weighted_residual += precision * residual
                weight += precision
                if abs(residual) < _INLIER_THRESHOLD_PX:
                    inlier_probabilities[n] = max(inlier_probabilities[n], min(2 * probability, 1))
        likelihood_product *= normalizer / _OUTLIER_WEIGHT
        if likelihood_product > 1e100:
            log_likelihood += np.log(likelihood_product)
            likelihood_product = 1.0
        if weight < 1e-4:
            continue
        residuals[n, 0] = weighted_residual / weight
        residuals[n, 1] = 1 - _OUTLIER_WEIGHT / normalizer
        is_crease = points[n, IS_CREASE] != 0
        is_shaft = points[n, WIDTH] != 0
        Jx = focal_px / z * (nx * T[0, 0] + ny * T[1, 0] - offset * T[2, 0])
        Jy = focal_px / z * (nx * T[0, 1] + ny * T[1, 1] - offset * T[2, 1])
        Jz = focal_px / z * (nx * T[0, 2] + ny * T[1, 2] - offset * T[2, 2])
        J = (
            Jx,
            Jy,
            Jz,
            points[n, 1] * Jz - points[n, 2] * Jy,
            points[n, 2] * Jx - points[n, 0] * Jz,
            points[n, 0] * Jy - points[n, 1] * Jx,
            0.0 if is_crease else 1.0,
            residuals[n, 0],
        )
        weight *= problem.view_weights[view] * (_CREASE_WEIGHT if is_crease else 1.0) / normalizer
        # Both sides of the shaft have one bias. So do the points of a part with like normals.
        side = nx * T[1, 2] - ny * T[0, 2] - (nx * y - ny * x) / z * T[2, 2]
        sign = -1.0 if is_shaft and side < 0 else 1.0
        faces_tip = nx * T[0, 2] + ny * T[1, 2] - offset * T[2, 2] > 0.3 * abs(side)
        body_group = 4 * int(points[n, PART]) + 2 * (side < 0) + faces_tip
        group = _GROUP_COUNT - 1 if is_shaft else body_group
        groups[group, 8] += weight
        root_weight = np.sqrt(weight)
        for i in range(8):
            groups[group, i] += sign * weight * J[i]
            jacobians[row_count, i] = root_weight * J[i]
        row_count += 1
    return row_count, log_likelihood + np.log(likelihood_product)


@jit_nogil
def _linearize_view(
    problem: ContourProblem,
    view: int,
    T: Array,
    loss_scale_px: float,
    inlier_probabilities: Array,
    residuals: Array,
) -> tuple[Array, float]:
    """Return the normal equations (8, 8), with the gradient in column 7, and the log likelihood."""
    jacobians = np.empty((problem.view_starts[view + 1] - problem.view_starts[view], 8))
    groups = np.zeros((_GROUP_COUNT, 9))
    row_count, log_likelihood = _compute_jacobians(
        problem, view, T, loss_scale_px, jacobians, groups, inlier_probabilities, residuals
    )
    system = jacobians[:row_count].T @ jacobians[:row_count]
    if loss_scale_px < 1:  # the biases are below the coarser scales, and must not tilt the tool
        for index in range(_GROUP_COUNT):
            if groups[index, 8] > 0:
                bias_px = _SHAFT_BIAS_PX if index == _GROUP_COUNT - 1 else _BODY_BIAS_PX
                _marginalize_bias(system, groups[index], groups[index, 8], bias_px)
        _marginalize_bias(system, system[6].copy(), system[6, 6], _DILATION_BIAS_PX)
    return system, log_likelihood


@jit_nogil
def solve_contour_problem(
    problem: ContourProblem,
    initial_guess: Array,
    loss_scales_px: Array,
    prior_information: Array,
    damping: Array,
    degrees_of_freedom: int,
) -> ContourSolution:
    """Iterate once for each of loss_scales_px, from initial_guess (T_reference_tip).

    prior_information (6, 6) belongs to the reference pose. damping (6, 6) only limits each step.
    """
    view_count = len(problem.focal_lengths_px)
    hessians = np.zeros((view_count, 6, 6))
    gradients = np.zeros((view_count, 6))
    inlier_probabilities = np.zeros(len(problem.contour_points))
    residuals = np.zeros((len(problem.contour_points), 2))
    pose = initial_guess.copy()
    deviation = np.zeros(6)
    log_likelihood = 0.0
    prior_cost = 0.0
    for loss_scale_px in loss_scales_px:
        for i in range(3):  # small angles
            deviation[i] = pose[i, 3]
            deviation[3 + i] = (pose[(i + 2) % 3, (i + 1) % 3] - pose[(i + 1) % 3, (i + 2) % 3]) / 2
        H = prior_information + damping
        gradient = -(prior_information @ deviation)
        prior_cost = -0.5 * np.sum(gradient * deviation)
        log_likelihood = 0.0
        for view in range(view_count):
            T_camera_tip = problem.T_camera_reference[view] @ pose
            system, view_likelihood = _linearize_view(
                problem, view, T_camera_tip, loss_scale_px, inlier_probabilities, residuals
            )
            log_likelihood += view_likelihood
            for i in range(6):
                gradients[view, i] = system[i, 7]
                gradient[i] += system[i, 7]
                for j in range(6):
                    hessians[view, i, j] = system[i, j]
                    H[i, j] += system[i, j]
        for i in range(degrees_of_freedom, 6):
            gradient[i] = 0
            H[i] = 0
            H[i, i] = 1
        pose = pose @ apply_left_increment(
            np.eye(4), _OVERRELAXATION * np.linalg.solve(H, gradient)
        )
    return ContourSolution(
        pose, hessians, gradients, inlier_probabilities, residuals, log_likelihood, prior_cost
    )
