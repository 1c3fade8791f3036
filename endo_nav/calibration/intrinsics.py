"""Camera intrinsics from views of a board. The distortion model is chosen by cross-validation."""

from contextlib import suppress
from dataclasses import dataclass, replace
from typing import NamedTuple

import cv2
import numpy as np
from scipy.optimize import approx_fprime, least_squares

from endo_nav.calibration.boards import BoardDetection
from endo_nav.geometry.camera import CameraCalibration, make_pixel_grid
from endo_nav.geometry.transforms import convert_rotvec_to_pose, transform_points
from endo_nav.runtime.arrays import Array
from endo_nav.runtime.errors import InputError, NoResultError

_MIN_VIEW_COUNT = 5
_MAX_VIEW_COUNT = 30
_FOLD_COUNT = 10
_MIN_VIEW_DIFFERENCE_PX = 4
_MIN_TILT_DEG = 5.0
_MAX_FOCAL_SIGMA_RATIO = 0.05
_CIRCLE_WINDOW_RATIO = 0.6  # of the distance between adjacent circles
_MAX_ERROR_RATIO = 0.003  # of the image's width


class _Model(NamedTuple):
    ros_name: str
    opencv_flags: str
    coefficient_count: int  # the others are fixed at 0


# Fewer terms generalize from fewer views.
_CANDIDATE_MODELS = {
    "pinhole, 2 terms": _Model("plumb_bob", "FIX_K3 ZERO_TANGENT_DIST FIX_ASPECT_RATIO", 2),
    "pinhole": _Model("plumb_bob", "", 5),
    "fisheye, 2 terms": _Model("equidistant", "FIX_K3 FIX_K4", 2),
    "fisheye": _Model("equidistant", "", 4),
    "rational": _Model("rational_polynomial", "RATIONAL_MODEL", 8),
}
_SIMPLEST_MODELS = ("pinhole, 2 terms", "fisheye, 2 terms")

type _ImageSize = tuple[int, int]  # width, height


@dataclass(frozen=True)
class IntrinsicsResult:
    calibration: CameraCalibration
    view_count: int
    validation_errors_px: dict[str, float]  # the held-out RMS error of each candidate model
    standard_deviations: Array  # of fx, fy, cx and cy in pixels, then of each coefficient


def project_board_points(
    calibration: CameraCalibration, T_camera_board: Array, points: Array
) -> Array:
    """Return the pixels (point, 2) of board points (point, 3)."""
    camera_points = transform_points(T_camera_board, points)
    return calibration.project_normalized_points(camera_points[:, :2] / camera_points[:, 2:])


def estimate_board_pose(
    calibration: CameraCalibration, detection: BoardDetection
) -> tuple[Array, Array]:
    """Return T_camera_board and each point's reprojection error in pixels."""
    points = detection.points.astype(float)
    rays = calibration.unproject_pixels(detection.pixels)
    _, rotvec, translation = cv2.solvePnP(
        points, rays, np.eye(3), np.zeros(4), flags=cv2.SOLVEPNP_IPPE
    )

    def compute_residuals(parameters: Array) -> Array:
        pixels = project_board_points(calibration, convert_rotvec_to_pose(parameters), points)
        return np.nan_to_num(pixels - detection.pixels, nan=1e3).ravel()

    initial_guess = np.nan_to_num(np.r_[translation.ravel(), rotvec.ravel()])
    result = least_squares(compute_residuals, initial_guess, method="lm", x_scale="jac")
    return convert_rotvec_to_pose(result.x), np.linalg.norm(result.fun.reshape(-1, 2), axis=1)


def _refine_circle_centers(
    calibration: CameraCalibration, detection: BoardDetection
) -> BoardDetection:
    """Take each circle's centroid on the board: perspective and distortion bias it in the image."""
    if detection.gray_image is None:
        return detection
    pose = estimate_board_pose(calibration, detection)[0]
    centers = detection.points[:, None]

    def project_windows(points: Array) -> Array:
        pixels = project_board_points(calibration, pose, points.reshape(-1, 3))
        return pixels.reshape(len(centers), -1, 2)

    disc = make_pixel_grid(41, 41).reshape(-1, 2) / 20 - 1
    disc = disc[np.linalg.norm(disc, axis=1) <= 1]
    circle_spacing = np.linalg.norm(centers[1:] - centers[0], axis=-1).min()
    offsets = np.c_[disc, np.zeros(len(disc))] * _CIRCLE_WINDOW_RATIO * circle_spacing
    residuals = detection.pixels[:, None] - project_windows(centers)
    u, v = np.moveaxis(project_windows(centers + offsets) + residuals, -1, 0).astype(np.float32)
    image = detection.gray_image.astype(np.float32)
    intensities = cv2.remap(image, u, v, cv2.INTER_LINEAR, borderMode=cv2.BORDER_REPLICATE)
    # The background is a plane fitted to the rim of each window.
    rim_mask = np.linalg.norm(disc, axis=1) > 0.88
    design = np.c_[disc, np.ones(len(disc))]
    plane = np.linalg.lstsq(design[rim_mask], intensities[:, rim_mask].T, rcond=None)[0]
    darkness = 1 - intensities / np.maximum(design @ plane, 1).T
    peak_darkness = np.quantile(darkness, 0.95, axis=1, keepdims=True).clip(0.01)
    weights = (2 * darkness / peak_darkness - 0.5).clip(1e-9, 1)
    centroids = centers + (weights @ offsets / weights.sum(1, keepdims=True))[:, None]
    pixels = (project_windows(centroids) + residuals)[:, 0]
    return replace(detection, pixels=pixels.astype(np.float32))


def _combine_flags(namespace: object, names: str) -> int:
    return sum(getattr(namespace, f"CALIB_{name}") for name in names.split())


def _fit_model(
    model_name: str, detections: list[BoardDetection], size: _ImageSize
) -> CameraCalibration:
    """model_name is a key of _CANDIDATE_MODELS. A fisheye fit starts from a pinhole one."""
    model = _CANDIDATE_MODELS[model_name]
    flags = model.opencv_flags
    is_fisheye = model.ros_name == "equidistant"
    points = [detection.points for detection in detections]
    pixels = [detection.pixels for detection in detections]
    pinhole_flags = _CANDIDATE_MODELS[_SIMPLEST_MODELS[0]].opencv_flags if is_fisheye else flags
    _, K, distortion, _, _ = cv2.calibrateCamera(
        points,
        pixels,
        size,
        np.eye(3),
        np.zeros(8 if model.ros_name == "rational_polynomial" else 5),
        flags=_combine_flags(cv2, pinhole_flags),
    )
    if is_fisheye:
        # OpenCV 5 moved the fisheye flags, and changed their values. ROS 2 Jazzy has OpenCV 4.
        namespace = cv2.fisheye if hasattr(cv2.fisheye, "CALIB_FIX_SKEW") else cv2
        _, K, distortion, _, _ = cv2.fisheye.calibrate(
            [array[None].astype(float) for array in points],
            [array[None].astype(float) for array in pixels],
            size,
            K,
            np.zeros(4),
            flags=_combine_flags(
                namespace, f"USE_INTRINSIC_GUESS RECOMPUTE_EXTRINSIC FIX_SKEW {flags}"
            ),
            # The default tolerance of one ULP is never reached.
            criteria=(cv2.TERM_CRITERIA_COUNT + cv2.TERM_CRITERIA_EPS, 40, 1e-6),
        )
    return CameraCalibration(*size, K, model.ros_name, distortion.ravel()[:8])


def _select_diverse_views(detections: list[BoardDetection]) -> list[BoardDetection]:
    """Farthest-point sampling on the image positions of the board's four corners."""
    extent = np.max([detection.points[:, :2].max(0) for detection in detections], axis=0)
    corners = np.array([[[0, 0], [1, 0], [0, 1], [1, 1.0]]]) * extent
    homographies = (cv2.findHomography(item.points[:, :2], item.pixels)[0] for item in detections)
    features = np.array([cv2.perspectiveTransform(corners, H).ravel() for H in homographies])
    selected_indices = [0]
    distances = np.linalg.norm(features - features[0], axis=1)
    while distances.max() > _MIN_VIEW_DIFFERENCE_PX and len(selected_indices) < _MAX_VIEW_COUNT:
        index = int(distances.argmax())
        selected_indices.append(index)
        distances = np.minimum(distances, np.linalg.norm(features - features[index], axis=1))
    return [detections[index] for index in sorted(selected_indices)]


def _cross_validate_model(
    model_name: str, detections: list[BoardDetection], size: _ImageSize
) -> Array:
    """Return each view's mean squared error under a fit without it; infinite if that fit fails."""
    view_count = len(detections)
    errors = np.full(view_count, np.inf)
    folds = np.arange(view_count) % (view_count if view_count < 15 else _FOLD_COUNT)
    for fold in np.unique(folds):
        with suppress(cv2.error, InputError):
            training_views = [detections[index] for index in np.flatnonzero(folds != fold)]
            calibration = _fit_model(model_name, training_views, size)
            errors[folds == fold] = [
                np.mean(estimate_board_pose(calibration, detections[index])[1] ** 2)
                for index in np.flatnonzero(folds == fold)
            ]
    return errors


def _select_views(detections: list[BoardDetection], size: _ImageSize) -> list[BoardDetection]:
    """Drop repeated, blurred and misdetected views, and refine circle centers if that helps."""
    views = _select_diverse_views(detections) if detections else []
    if len(views) >= _MIN_VIEW_COUNT:
        squared_errors = [_cross_validate_model(name, views, size) for name in _SIMPLEST_MODELS]
        errors = np.sqrt(np.min(squared_errors, axis=0))
        views = [views[index] for index in np.flatnonzero(errors < 3 * np.median(errors))]
    if len(views) < _MIN_VIEW_COUNT:
        raise NoResultError(
            f"the board was found in {len(views)} different views, and {_MIN_VIEW_COUNT} are "
            "required: check --board"
        )
    with suppress(cv2.error, InputError):
        calibration = _fit_model(_SIMPLEST_MODELS[0], views, size)
        return min(
            views,
            [_refine_circle_centers(calibration, view) for view in views],
            key=lambda items: _cross_validate_model(_SIMPLEST_MODELS[0], items, size).mean(),
        )
    return views


def _estimate_standard_deviations(
    model: _Model, calibration: CameraCalibration, views: list[BoardDetection]
) -> Array:
    """Return those of fx, fy, cx, cy and each coefficient, with the board poses marginalized.

    Errors within a view are correlated (blur, a bent board), so each value is the larger of the
    least-squares estimate and the jackknife estimate over views.
    """
    # Its columns map the free parameters to fx, fy, cx, cy and the coefficients.
    basis = np.eye(4 + len(calibration.distortion))[:, : 4 + model.coefficient_count]
    if "FIX_ASPECT_RATIO" in model.opencv_flags:
        basis = np.c_[basis[:, 0] + basis[:, 1], basis[:, 2:]]
    basis[:4] *= calibration.K[0, 0]  # gives all parameters a similar scale
    parameter_count = basis.shape[1]

    def compute_residuals(increment: Array, view: BoardDetection, pose: Array) -> Array:
        change = basis @ increment[:parameter_count]
        K = calibration.K.copy()
        K[[0, 1, 0, 1], [0, 1, 2, 2]] += change[:4]
        camera = replace(calibration, K=K, distortion=calibration.distortion + change[4:])
        pose = pose @ convert_rotvec_to_pose(increment[parameter_count:])
        return np.ravel(project_board_points(camera, pose, view.points.astype(float)) - view.pixels)

    zero = np.zeros(parameter_count + 6)
    jacobians = []
    residuals = []
    for view in views:
        pose = estimate_board_pose(calibration, view)[0]
        J = approx_fprime(zero, compute_residuals, 1e-8, view, pose)
        pose_basis = np.linalg.qr(J[:, parameter_count:])[0]
        jacobians.append(
            J[:, :parameter_count] - pose_basis @ (pose_basis.T @ J[:, :parameter_count])
        )
        residuals.append(compute_residuals(zero, view, pose))
    view_hessians = np.array([J.T @ J for J in jacobians])
    view_gradients = np.array([J.T @ r for J, r in zip(jacobians, residuals, strict=True)])
    H = view_hessians.sum(0) + 1e-9 * np.eye(parameter_count)
    all_residuals = np.concatenate(residuals)
    redundancy = len(all_residuals) - 6 * len(views) - parameter_count
    variances = np.diag(basis @ np.linalg.solve(H, basis.T)) * np.sum(all_residuals**2) / redundancy
    # One Gauss-Newton step without each view.
    other_gradients = view_gradients.sum(0) - view_gradients
    steps = np.linalg.solve(H - view_hessians, other_gradients[..., None])[..., 0] @ basis.T
    return np.asarray(np.sqrt(np.maximum(variances, (len(views) - 1) * steps.var(0))))


def calibrate_intrinsics(detections: list[BoardDetection], size: _ImageSize) -> IntrinsicsResult:
    """Raises NoResultError if the views do not determine the intrinsics."""
    views = _select_views(detections, size)
    errors_px = {
        name: float(np.sqrt(_cross_validate_model(name, views, size).mean()))
        for name in _CANDIDATE_MODELS
    }
    model_name = min(errors_px, key=errors_px.__getitem__)
    max_error_px = _MAX_ERROR_RATIO * size[0]
    if errors_px[model_name] > max_error_px:
        raise NoResultError(
            f"no lens model fits: the lowest held-out error is {errors_px[model_name]:.1f} px, "
            f"over the limit of {max_error_px:.1f} px"
        )
    calibration = _fit_model(model_name, views, size)
    normals = np.array([estimate_board_pose(calibration, view)[0][:3, 2] for view in views])
    tilt_deg = np.degrees(np.arccos(np.abs(normals @ normals.T).min().clip(0, 1)))
    if tilt_deg < _MIN_TILT_DEG:
        raise NoResultError(
            f"the views do not determine the focal length: the board's tilt varies by "
            f"{tilt_deg:.1f} degrees, under the limit of {_MIN_TILT_DEG:g}; tilt it several ways"
        )
    sigmas = _estimate_standard_deviations(_CANDIDATE_MODELS[model_name], calibration, views)
    focal_sigma_ratio = np.max(sigmas[:2] / np.diag(calibration.K)[:2])
    if not focal_sigma_ratio <= _MAX_FOCAL_SIGMA_RATIO:
        raise NoResultError(
            f"the views do not determine the focal length: its standard deviation is "
            f"{focal_sigma_ratio:.1%}, over the limit of {_MAX_FOCAL_SIGMA_RATIO:.0%}; add views "
            "in which the board fills the image and is tilted by 30 degrees or more"
        )
    return IntrinsicsResult(calibration, len(views), errors_px, sigmas)
