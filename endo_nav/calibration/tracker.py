"""Joint calibration of the hand-eye transform and the latency of an existing tracker."""

from typing import NamedTuple

import numpy as np
from scipy.optimize import least_squares
from scipy.spatial.transform import Rotation

from endo_nav.calibration.rig import compute_hand_eye_residuals_mm, solve_hand_eye
from endo_nav.geometry.transforms import (
    apply_right_increment,
    convert_poses_to_tum,
    convert_tum_to_poses,
)
from endo_nav.runtime.arrays import Array, subsample_uniformly
from endo_nav.runtime.errors import NoResultError
from endo_nav.tools.transform_tree import interpolate_rows

_MAX_LATENCY_S = 0.5
_LATENCY_STEP_S = 0.01
_MAX_GAP_S = 0.15
_MIN_POSE_COUNT = 30
_MAX_POSE_COUNT = 1000
_ROTATION_BASELINE_S = 0.3
_CORRELATION_TIME_S = 0.5  # of the errors of the video's poses
_MAX_SIGMA_MM = 1.0
_MAX_LATENCY_SIGMA_MS = 20.0


class TrackerCalibration(NamedTuple):
    T_body_optical: Array
    sigma_mm: float  # RMS error of the lens's position at one stamp
    latency_ms: float  # the tracker's stamp of an instant minus the video's
    latency_sigma_ms: float
    pose_count: int


def _interpolate_poses(times_s: Array, rows: Array, query_times_s: Array) -> Array:
    indices = np.searchsorted(times_s, query_times_s).clip(1, len(times_s) - 1)
    weights = (times_s[indices] - query_times_s) / (times_s[indices] - times_s[indices - 1])
    return convert_tum_to_poses(
        interpolate_rows(rows[indices], rows[indices - 1], weights[:, None])
    )


def _find_covered_times(times_s: Array, query_times_s: Array) -> Array:
    """Return a mask of the query times that have poses without a gap at every possible latency."""
    segments = np.cumsum(np.r_[0, np.diff(times_s) > _MAX_GAP_S])
    starts = np.searchsorted(times_s, query_times_s - _MAX_LATENCY_S, "right") - 1
    ends = np.searchsorted(times_s, query_times_s + _MAX_LATENCY_S)
    is_inside = (starts >= 0) & (ends < len(times_s))
    return np.asarray(
        is_inside & (segments.take(starts, mode="clip") == segments.take(ends, mode="clip"))
    )


def _compute_rotation_angles(poses: Array, later_indices: Array) -> Array:
    """Return the angle between each pose and a later one, which is the same in any frame."""
    rotations = Rotation.from_matrix(poses[:, :3, :3])
    return np.asarray((rotations.inv() * rotations[later_indices]).magnitude())


def solve_tracker_calibration(
    body_times_s: Array, T_rig_body: Array, camera_times_s: Array, T_camera_target: Array
) -> TrackerCalibration:
    """Calibrate from the tracker's poses, and the video's poses of a target that is fixed.

    The target's origin must be near the lens. The times must increase.
    """
    indices = np.flatnonzero(_find_covered_times(body_times_s, camera_times_s))
    if len(indices) < _MIN_POSE_COUNT:
        raise NoResultError(
            f"{len(indices)} poses of the video have the tracker's from {_MAX_LATENCY_S:g} s "
            f"before to {_MAX_LATENCY_S:g} s after them; {_MIN_POSE_COUNT} or more are needed"
        )
    indices = subsample_uniformly(indices, _MAX_POSE_COUNT)
    times_s = camera_times_s[indices]
    T_camera_target = T_camera_target[indices]
    rows = convert_poses_to_tum(T_rig_body)

    def interpolate_body(latency_s: float) -> Array:
        return _interpolate_poses(body_times_s, rows, times_s + latency_s)

    later = np.searchsorted(times_s, times_s + _ROTATION_BASELINE_S).clip(max=len(times_s) - 1)
    camera_angles = _compute_rotation_angles(T_camera_target, later)
    latency_s = min(
        np.arange(-_MAX_LATENCY_S, _MAX_LATENCY_S, _LATENCY_STEP_S).tolist(),
        key=lambda latency_s: np.abs(
            _compute_rotation_angles(interpolate_body(latency_s), later) - camera_angles
        ).sum(),
    )
    initial_guess, _ = solve_hand_eye(interpolate_body(latency_s), T_camera_target)

    def compute_residuals_mm(parameters: Array) -> Array:
        T_body_optical = apply_right_increment(initial_guess, parameters[:6])
        return compute_hand_eye_residuals_mm(
            interpolate_body(parameters[6]) @ T_body_optical @ T_camera_target
        )

    result = least_squares(
        compute_residuals_mm, np.r_[np.zeros(6), latency_s], loss="soft_l1", x_scale="jac"
    )
    variance = np.sum(result.fun**2) / len(times_s)
    independent_count = len(np.unique(times_s // _CORRELATION_TIME_S))
    covariance = np.linalg.pinv(result.jac.T @ result.jac)
    covariance *= variance / 3 * len(times_s) / independent_count
    sigma_mm = float(np.sqrt(1e6 * np.trace(covariance[:3, :3]) + variance))
    latency_sigma_ms = 1000 * float(np.sqrt(covariance[6, 6]))
    if not (sigma_mm <= _MAX_SIGMA_MM and latency_sigma_ms <= _MAX_LATENCY_SIGMA_MS):
        raise NoResultError(
            f"the lens is located to {sigma_mm:.1f} mm and the latency to {latency_sigma_ms:.0f} "
            f"ms; the limits are {_MAX_SIGMA_MM:g} mm and {_MAX_LATENCY_SIGMA_MS:g} ms: tilt the "
            "scope further and for longer, and keep the target and the camera head fixed"
        )
    T_body_optical = apply_right_increment(initial_guess, result.x[:6])
    return TrackerCalibration(
        T_body_optical, sigma_mm, 1000 * float(result.x[6]), latency_sigma_ms, len(times_s)
    )
