"""Motion-only bundle adjustment: one camera's pose from its observations of fixed landmarks."""

import math
from dataclasses import dataclass
from functools import partial

import cv2
import numpy as np

from endo_nav.config.options.tracking import TrackingOptions
from endo_nav.geometry.lens import (
    LENS_ERROR_COUNT,
    MAX_LENS_ERRORS,
    compute_lens_jacobian,
    correct_observations,
)
from endo_nav.geometry.transforms import (
    apply_left_increment,
    invert_rigid_transform,
    invert_transform,
    orthonormalize_rotation,
)
from endo_nav.runtime.arrays import Array
from endo_nav.runtime.jit import jit_inline, jit_no_alloc, jit_nogil, jit_with_gil
from endo_nav.runtime.simd import (
    LANE_COUNT,
    Vector,
    broadcast_scalar,
    compute_square_roots,
    load_vector,
    select_lanes,
    store_vector,
    sum_lanes,
)
from endo_nav.tracking.atlas import Atlas, compute_positions

MIN_OBSERVATION_COUNT = 8
CAUCHY_SCALE_CHI2 = 3.0  # The squared whitened residual at which an observation has half weight.
BEHIND_CAMERA_CHI2 = 1e9  # Marks a point behind the camera as an outlier.
# Graduated non-convexity: the Cauchy scale of each Gauss-Newton iteration.
_LOSS_SCALES = CAUCHY_SCALE_CHI2 * np.array([100.0, 30, 10, 4, 2, 1, 1, 1, 1])
_LENS_LOSS_SCALES = CAUCHY_SCALE_CHI2 * np.array([4.0, 2, 1])
_MAX_LENS_CHANGE = 0.2  # In one step; the linearization holds no further.
_MIN_VARIANCE_RATIO = 1e-4  # Of a covariance's conditional variance of y to its variance of y.

# The first row of each quantity in a problem's table, which has one column for each observation.
_POINT = 0  # In the optical frame of the initial guess.
_SIGMA_VECTOR = 3  # The point's displacement at one sigma of depth.
_RAY = 6
_COVARIANCE = 8
_WEIGHT = 11
_CHI2 = 12
_DEPTH = 13
_LENS_JACOBIAN = 14  # (2, LENS_ERROR_COUNT)
_ROW_COUNT = _LENS_JACOBIAN + 2 * LENS_ERROR_COUNT


@dataclass(frozen=True)
class PoseEstimate:
    """A camera pose with its uncertainty and its inliers, in map units and radians."""

    pose: Array  # (4, 4) T_map_camera.
    covariance: Array  # (6, 6) in the optical frame: translation, then rotation.
    observations: Array  # (n,) OBSERVATION: the inliers.
    median_depth: float  # Of the inliers.
    # The inliers whose depth parallax has determined, which cannot be fixed to the lens.
    confirmed_count: int = 0

    @property
    def inlier_count(self) -> int:
        return len(self.observations)

    @property
    def axis_variance(self) -> float:
        """The variance of the optical axis's direction, in rad^2."""
        return float(self.covariance[3, 3] + self.covariance[4, 4])

    @property
    def relative_target_sigma(self) -> float:
        """The RMS error of the point on the optical axis at median_depth, over median_depth."""
        variances = self.covariance.diagonal()
        cross_term = self.covariance[0, 4] - self.covariance[1, 3]
        depth = self.median_depth
        return math.sqrt(
            sum(variances[:3]) / depth**2 + 2 * cross_term / depth + self.axis_variance
        )

    @property
    def relative_position_sigma(self) -> float:
        """The position's standard deviation along its least certain axis, over median_depth."""
        return math.sqrt(cv2.eigen(self.covariance[:3, :3])[1][0, 0]) / self.median_depth


@jit_inline
def compute_whitening_factor(xx: float, xy: float, yy: float) -> tuple[float, float, float]:
    """Return (a, b, c) such that [[a, 0], [b, c]] inverts a 2x2 covariance's Cholesky factor."""
    a = 1 / np.sqrt(xx)
    c = 1 / np.sqrt(max(yy - xy * xy / xx, _MIN_VARIANCE_RATIO * yy))
    return a, -c * xy / xx, c


@jit_inline
def _differentiate_projection(x: float, y: float, depth: float) -> tuple[tuple[float, ...], ...]:
    """Return the (2, 6) derivative of the normalized point (x, y) of a point at depth.

    It is with respect to a left increment of T_camera_map: translation, then rotation. The
    arguments are scalars or SIMD vectors.
    """
    zero = depth * 0
    return (
        (1 / depth, zero, zero - x / depth, zero - x * y, 1 + x * x, zero - y),
        (zero, 1 / depth, zero - y / depth, -1 - y * y, x * y, x),
    )


@jit_inline
def compute_pose_jacobian(
    x: float, y: float, depth: float, whitening: tuple[float, float, float], jacobian: Array
) -> None:
    """Fill jacobian (2, 6) with the whitened result of _differentiate_projection."""
    x_row, y_row = _differentiate_projection(x, y, depth)
    for k in range(6):
        jacobian[0, k] = whitening[0] * x_row[k]
        jacobian[1, k] = whitening[1] * x_row[k] + whitening[2] * y_row[k]


@jit_nogil
def _build_table(
    landmarks: Array,
    keyframe_states: Array,
    observations: Array,
    T: Array,
    lens: Array,
    limits: tuple[float, float, int],
    has_variable_lens: bool,
) -> Array:
    """Return the float32 table of a problem at the T_camera_map T, padded to whole vectors.

    A landmark that parallax has not confirmed, and that is seen at its pixel in the host, may be
    fixed to the lens, as droplets are. It would claim that the camera has not moved, so it has no
    weight while enough confirmed ones are in view.

    limits holds the variance that confirms a landmark, the least displacement in radians, and the
    least count of confirmed landmarks.
    """
    confirmed_variance, min_displacement_rad, min_confirmed_count = limits
    count = len(observations)
    table = np.zeros((_ROW_COUNT, -(-count // LANE_COUNT) * LANE_COUNT), np.float32)
    table[_COVARIANCE] = 1
    table[_COVARIANCE + 2] = 1
    corrected = correct_observations(
        observations, lens.reshape((1, len(lens))), np.zeros(count, np.int64)
    )
    observed_landmarks = landmarks[observations["landmark"]]
    points = compute_positions(observed_landmarks, keyframe_states)
    confirmed_count = np.count_nonzero(observed_landmarks["variance"] < confirmed_variance)
    J_lens = np.empty((2, LENS_ERROR_COUNT))
    for n in range(count):
        landmark = observed_landmarks[n]
        for i in range(3):
            coordinate = T[i, 3]
            host_offset = 0.0
            for k in range(3):
                coordinate += T[i, k] * points[n, k]
                host_offset += T[i, k] * (points[n, k] - keyframe_states[landmark.host].pose[k, 3])
            table[_POINT + i, n] = coordinate
            table[_SIGMA_VECTOR + i, n] = host_offset * np.sqrt(landmark.variance)
            table[_COVARIANCE + i, n] = corrected[n].covariance[i]
        squared_displacement = 0.0
        for i in range(2):
            table[_RAY + i, n] = corrected[n].ray[i]
            squared_displacement += (observations[n].ray[i] - landmark.ray[i]) ** 2
        table[_WEIGHT, n] = (
            confirmed_count < min_confirmed_count
            or landmark.variance < confirmed_variance
            or squared_displacement > min_displacement_rad**2
        )
        depth = np.float64(table[_POINT + 2, n])
        if has_variable_lens and depth > 0:
            x = table[_POINT, n] / depth
            y = table[_POINT + 1, n] / depth
            compute_lens_jacobian(x, y, lens, J_lens)
            for i in range(2):
                for k in range(LENS_ERROR_COUNT):
                    table[_LENS_JACOBIAN + i * LENS_ERROR_COUNT + k, n] = J_lens[i, k]
    return table


@jit_inline
def _rotate_vectors(T: Array, table: Array, index: int) -> tuple[Vector, Vector, Vector]:
    """Apply the rotation of T to three consecutive rows of table, from the flat index on."""
    x = load_vector(table, index)
    y = load_vector(table, index + table.shape[1])
    z = load_vector(table, index + 2 * table.shape[1])
    return (
        T[0, 0] * x + T[0, 1] * y + T[0, 2] * z,
        T[1, 0] * x + T[1, 1] * y + T[1, 2] * z,
        T[2, 0] * x + T[2, 1] * y + T[2, 2] * z,
    )


@jit_no_alloc
def _linearize_table(
    table: Array, T: Array, lens_change: Array, loss_scale: float, system: Array
) -> None:
    """Evaluate the table's chi2 and depth after the motion T, and fill system.

    system is (7 + len(lens_change), 2 * width): the whitened and weighted Jacobian's columns, then
    the residuals.
    """
    width = table.shape[1]
    for n in range(0, width, LANE_COUNT):
        x, y, z = _rotate_vectors(T, table, _POINT * width + n)
        z += T[2, 3]
        store_vector(table, _DEPTH * width + n, z)
        is_in_front = z > 1e-9
        z = select_lanes(is_in_front, z, 1)
        x = (x + T[0, 3]) / z
        y = (y + T[1, 3]) / z
        # The uncertainty of the depth adds to the observation's covariance.
        dx, dy, dz = _rotate_vectors(T, table, _SIGMA_VECTOR * width + n)
        dx = (dx - x * dz) / z
        dy = (dy - y * dz) / z
        xx = load_vector(table, _COVARIANCE * width + n) + dx * dx
        xy = load_vector(table, (_COVARIANCE + 1) * width + n) + dx * dy
        yy = load_vector(table, (_COVARIANCE + 2) * width + n) + dy * dy
        slope = xy / xx
        conditional_yy = yy - slope * xy
        min_yy = _MIN_VARIANCE_RATIO * yy
        conditional_yy = select_lanes(conditional_yy > min_yy, conditional_yy, min_yy)
        error_x = x - load_vector(table, _RAY * width + n)
        error_y = y - load_vector(table, (_RAY + 1) * width + n)
        for k in range(len(lens_change)):
            index = (_LENS_JACOBIAN + k) * width + n
            error_x -= lens_change[k] * load_vector(table, index)
            error_y -= lens_change[k] * load_vector(table, index + LENS_ERROR_COUNT * width)
        chi2 = error_x * error_x / xx
        chi2 += (error_y - slope * error_x) * (error_y - slope * error_x) / conditional_yy
        store_vector(table, _CHI2 * width + n, select_lanes(is_in_front, chi2, BEHIND_CAMERA_CHI2))
        weight = load_vector(table, _WEIGHT * width + n) / (1 + chi2 / loss_scale)
        weight = select_lanes(is_in_front, weight, 0)
        factor_x = compute_square_roots(weight / xx)
        factor_y = compute_square_roots(weight / conditional_yy)
        x_row, y_row = _differentiate_projection(x, y, z)
        for k in range(len(system)):
            if k < 6:
                value_x, value_y = x_row[k], y_row[k]
            elif k < len(system) - 1:
                index = (_LENS_JACOBIAN + k - 6) * width + n
                value_x = 0 - load_vector(table, index)
                value_y = 0 - load_vector(table, index + LENS_ERROR_COUNT * width)
            else:
                value_x, value_y = error_x, error_y
            store_vector(system, 2 * k * width + n, factor_x * value_x)
            store_vector(system, (2 * k + 1) * width + n, factor_y * (value_y - slope * value_x))


@jit_inline
def _multiply_rows(matrix: Array, first_row: int, second_row: int) -> float:
    width = matrix.shape[1]
    total = broadcast_scalar(0)
    for n in range(0, width, LANE_COUNT):
        total += load_vector(matrix, first_row * width + n) * load_vector(
            matrix, second_row * width + n
        )
    return float(sum_lanes(total))


@jit_nogil
def _run_gauss_newton(
    table: Array, T_camera_map: Array, loss_scales: Array, lens_error_count: int
) -> tuple[Array, Array, Array]:
    """Minimize the Cauchy loss of the reprojection errors, with one iteration a loss scale.

    The changes of the first k = lens_error_count lens errors are variables too. Returns
    T_map_camera, those k changes and the (6 + k, 6 + k) inverse Hessian.
    """
    size = 6 + lens_error_count
    system = np.empty((size + 1, 2 * table.shape[1]), np.float32)
    hessian = np.empty((size, size))
    gradient = np.empty(size)
    lens_change = np.zeros(lens_error_count)
    motion = np.eye(4)
    for loss_scale in loss_scales:
        _linearize_table(table, motion, lens_change, loss_scale, system)
        for i in range(size):
            gradient[i] = _multiply_rows(system, i, size)
            for j in range(i + 1):
                hessian[i, j] = hessian[j, i] = _multiply_rows(system, i, j)
            hessian[i, i] += 1e-6
        step = -np.linalg.solve(hessian, gradient)
        motion = apply_left_increment(motion, step)
        lens_change += step[6:]
    T = orthonormalize_rotation(motion @ T_camera_map)
    # Rounding can leave a degenerate Hessian indefinite, which the factorization then refuses.
    inverse_factor = np.linalg.inv(np.linalg.cholesky(hessian))
    return invert_rigid_transform(T), lens_change, inverse_factor.T @ inverse_factor


@jit_with_gil
def _select_inliers(
    table: Array, observations: Array, landmarks: Array, max_chi2: float, confirmed_variance: float
) -> tuple[Array, float, int]:
    """Return the inlier observations, their median depth and the number of confirmed ones."""
    indices = np.flatnonzero(table[_CHI2, : len(observations)] < max_chi2)
    inliers = observations[indices]
    confirmed_count = np.count_nonzero(
        landmarks["variance"][inliers["landmark"]] < confirmed_variance
    )
    median_depth = float(np.median(table[_DEPTH][indices])) if len(indices) else 0.0
    return inliers, median_depth, int(confirmed_count)


def _solve_problem(
    atlas: Atlas,
    observations: Array,
    initial_guess: Array,
    lens: Array,
    options: TrackingOptions,
    lens_error_count: int = 0,
) -> tuple[Array, Array, Array, Array]:
    """Return the problem's table, followed by the result of _run_gauss_newton."""
    T_camera_map = invert_transform(initial_guess)
    limits = (
        options.confirmed_log_depth_sigma**2,
        float(options.min_displacement_rad),
        options.min_inlier_count,
    )
    table = _build_table(
        atlas.landmarks,
        atlas.keyframe_states,
        observations,
        T_camera_map,
        lens,
        limits,
        lens_error_count > 0,
    )
    loss_scales = _LENS_LOSS_SCALES if lens_error_count else _LOSS_SCALES
    return table, *_run_gauss_newton(table, T_camera_map, loss_scales, lens_error_count)


def optimize_pose(
    atlas: Atlas, observations: Array, initial_guess: Array, lens: Array, options: TrackingOptions
) -> PoseEstimate | None:
    """Optimize T_map_camera from initial_guess. Returns None with too few inliers."""
    if len(observations) < MIN_OBSERVATION_COUNT:
        return None
    try:
        table, pose, _, inverse_hessian = _solve_problem(
            atlas, observations, initial_guess, lens, options
        )
    except np.linalg.LinAlgError:
        return None
    inliers, median_depth, confirmed_count = _select_inliers(
        table,
        observations,
        atlas.landmarks,
        options.max_inlier_chi2,
        options.confirmed_log_depth_sigma**2,
    )
    if len(inliers) < MIN_OBSERVATION_COUNT:
        return None
    covariance = options.pose_covariance_factor * inverse_hessian
    return PoseEstimate(pose, covariance, inliers, median_depth, confirmed_count)


def detect_lens_change(
    atlas: Atlas, observations: Array, pose: Array, lens: Array, options: TrackingOptions
) -> tuple[Array, Array] | None:
    """Test whether another zoom or principal point explains the observations significantly better.

    Returns the changed lens and its T_map_camera, or None.
    """
    solve = partial(_solve_problem, atlas, observations, pose, lens, options)
    try:
        _, pose, change, inverse_hessian = solve(3)
        covariance = options.pose_covariance_factor * inverse_hessian[6:, 6:]
        if not change @ np.linalg.solve(covariance, change) > options.min_lens_change_chi2:
            return None
        shift_chi2 = change[1:] @ np.linalg.solve(covariance[1:, 1:], change[1:])
        if shift_chi2 < options.min_lens_change_chi2:
            _, pose, change, _ = solve(1)
    except np.linalg.LinAlgError:
        return None
    lens = lens + np.pad(change, (1, LENS_ERROR_COUNT - len(change)))
    if not (np.abs(change).max() < _MAX_LENS_CHANGE and np.all(np.abs(lens[1:]) < MAX_LENS_ERRORS)):
        return None
    return lens, pose
