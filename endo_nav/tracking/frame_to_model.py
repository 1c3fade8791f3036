"""Frame-to-model tracking: point-to-plane ICP of sensor depth against the ray-cast surface."""

from dataclasses import dataclass, replace

import numpy as np

from endo_nav.config.options.tracking import TrackingOptions
from endo_nav.geometry.camera import PinholeCamera
from endo_nav.geometry.frames import DepthMap
from endo_nav.geometry.transforms import (
    apply_right_increment,
    convert_pose_to_rotvec,
    invert_transform,
    transform_points,
)
from endo_nav.runtime.arrays import Array
from endo_nav.tracking.atlas import OBSERVATION
from endo_nav.tracking.pose_optimizer import PoseEstimate

_STRIDE_PX = 5
# Neighboring pixels have correlated errors, so one image counts as this many measurements.
_EFFECTIVE_SAMPLE_SIZE = 40
_MIN_CORRESPONDENCE_COUNT = 3 * _EFFECTIVE_SAMPLE_SIZE
# The Geman-McClure scale of each iteration, and the inlier threshold, in depth sigmas.
_LOSS_SCALES_WITH_PRIOR = (3.0, 2.0)
_LOSS_SCALES_WITHOUT_PRIOR = (12.0, 8.0, 5.0, 3.0, 2.0, 2.0)
_MAX_INLIER_RESIDUAL = 3


@dataclass(frozen=True)
class RaycastView:
    """The fused surface of one map, ray-cast from a recent pose."""

    map_id: int
    pose: Array  # T_map_camera.
    camera: PinholeCamera
    points: Array  # (size, size, 3) in the map; NaN where the ray hits no surface.
    normals: Array  # (size, size, 3) in the map.


def align_frame_to_model(
    view: RaycastView,
    sensor_depth: DepthMap,
    initial_guess: Array,
    feature_estimate: PoseEstimate | None,
    options: TrackingOptions,
) -> PoseEstimate | None:
    """Estimate T_map_camera by ICP with projective data association.

    A feature_estimate replaces initial_guess and acts as a Gaussian prior. Returns
    feature_estimate unchanged if ICP has too few correspondences or too low an inlier ratio.
    """
    depth = sensor_depth.depth[::_STRIDE_PX, ::_STRIDE_PX]
    valid_mask = depth > 0
    rays = sensor_depth.camera.unproject_pixels(np.argwhere(valid_mask)[:, ::-1] * _STRIDE_PX)
    points = rays * depth[valid_mask][:, None]
    sigmas = sensor_depth.sigma[::_STRIDE_PX, ::_STRIDE_PX][valid_mask]
    loss_scales: tuple[float, ...]
    if feature_estimate is None:
        pose = initial_guess
        prior_information = np.zeros((6, 6))
        loss_scales = _LOSS_SCALES_WITHOUT_PRIOR
    else:
        pose = feature_estimate.pose
        prior_information = np.linalg.inv(feature_estimate.covariance)
        loss_scales = _LOSS_SCALES_WITH_PRIOR
    T_view_map = invert_transform(view.pose)

    for loss_scale in loss_scales:
        map_points = transform_points(pose, points)
        pixels = view.camera.project_points(transform_points(T_view_map, map_points))
        u, v = np.rint(pixels).clip(0, view.camera.size - 1).astype(int).T
        residuals = np.sum((map_points - view.points[v, u]) * view.normals[v, u], axis=1) / sigmas
        match_mask = np.isfinite(residuals) & view.camera.contains_pixels(pixels)
        if match_mask.sum() < _MIN_CORRESPONDENCE_COUNT:
            return feature_estimate
        residuals = residuals[match_mask]
        normals = view.normals[v, u][match_mask] @ pose[:3, :3]
        J = np.c_[normals, np.cross(points[match_mask], normals)] / sigmas[match_mask, None]
        weights = _EFFECTIVE_SAMPLE_SIZE / len(residuals) / (1 + (residuals / loss_scale) ** 2) ** 2
        weighted_J = J.T * weights
        information = weighted_J @ J + prior_information + 1e-3 * np.eye(6)
        gradient = weighted_J @ residuals
        if feature_estimate is not None:
            T_prior_camera = invert_transform(feature_estimate.pose) @ pose
            gradient += prior_information @ convert_pose_to_rotvec(T_prior_camera)
        pose = apply_right_increment(pose, -np.linalg.solve(information, gradient))

    if np.mean(np.abs(residuals) < _MAX_INLIER_RESIDUAL) < options.min_icp_inlier_ratio:
        return feature_estimate
    covariance = np.linalg.inv(information)
    if feature_estimate is None:
        median_depth = float(np.median(points[:, 2]))
        return PoseEstimate(pose, covariance, np.zeros(0, OBSERVATION), median_depth)
    return replace(feature_estimate, pose=pose, covariance=covariance)
