"""Multi-view consistency of depth maps, and their filtering before fusion."""

from collections.abc import Sequence
from dataclasses import dataclass

import cv2
import numpy as np

from endo_nav.config.options.fusion import DEFAULT_OPTIONS, FusionOptions
from endo_nav.geometry.camera import PinholeCamera
from endo_nav.geometry.frames import DepthMap
from endo_nav.geometry.transforms import invert_transform
from endo_nav.mapping.tsdf_volume import DepthFrame
from endo_nav.runtime.arrays import Array
from endo_nav.runtime.jit import jit_inline, jit_nogil

# Normals at grazing incidence are unreliable, so fusion clamps their cosine to this value.
_MIN_FUSION_COSINE = 0.3
_CONCAVITY_WINDOW_PX = (9, 9)

type _Intrinsics = tuple[float, float, float]  # focal length, cx, cy


@dataclass(frozen=True)
class PosedDepth:
    pose: Array  # T_map_camera
    depth: DepthMap


@jit_inline
def _reproject_point(
    T: Array, x: float, y: float, z: float, intrinsics: _Intrinsics, size: int
) -> tuple[int, int, float]:
    """Return the column, row and depth of T @ (x z, y z, z); the depth is 0 outside the image."""
    focal, cx, cy = intrinsics
    depth = (T[2, 0] * x + T[2, 1] * y + T[2, 2]) * z + T[2, 3]
    u = focal * ((T[0, 0] * x + T[0, 1] * y + T[0, 2]) * z + T[0, 3]) / depth + cx + 0.5
    v = focal * ((T[1, 0] * x + T[1, 1] * y + T[1, 2]) * z + T[1, 3]) / depth + cy + 0.5
    return (int(u), int(v), depth) if depth > 0 and 0 <= u < size and 0 <= v < size else (0, 0, 0.0)


@jit_nogil
def _accumulate_consistency(
    depth: Array,
    sigma: Array,
    intrinsics: _Intrinsics,
    T_other_own: Array,
    other_depth: Array,
    other_sigma: Array,
    other_intrinsics: _Intrinsics,
    threshold_sigmas: float,
    sums: Array,
) -> None:
    """Add one other view's terms to the (3, h, w) sums of compare_depths."""
    focal, cx, cy = intrinsics
    for v in range(depth.shape[0]):
        for u in range(depth.shape[1]):
            if depth[v, u] > 0:
                x, y = (u - cx) / focal, (v - cy) / focal
                column, row, z = _reproject_point(
                    T_other_own, x, y, depth[v, u], other_intrinsics, len(other_depth)
                )
                if z > 0 and other_depth[row, column] > 0:
                    difference = other_depth[row, column] - z
                    weight = (sigma[v, u] / other_sigma[row, column]) ** 2
                    variance = sigma[v, u] ** 2 + other_sigma[row, column] ** 2
                    if difference * difference < threshold_sigmas**2 * variance:
                        sums[0, v, u] += weight
                        sums[1, v, u] += weight * difference
                    elif difference > 0:
                        sums[2, v, u] += weight


def compare_depths(own: PosedDepth, others: Sequence[PosedDepth], threshold_sigmas: float) -> Array:
    """Return three images, with weights relative to own's inverse variance.

    They are the weight of the consistent views, their weighted depth difference, and the weight
    of the views in whose free space the pixel lies.
    """
    sums = np.zeros((3, *own.depth.depth.shape), np.float32)
    for other in others:
        _accumulate_consistency(
            own.depth.depth,
            own.depth.sigma,
            own.depth.camera.intrinsics,
            invert_transform(other.pose) @ own.pose,
            other.depth.depth,
            other.depth.sigma,
            other.depth.camera.intrinsics,
            threshold_sigmas,
            sums,
        )
    return sums


def _compute_distance_factors(depth: Array, camera: PinholeCamera) -> tuple[Array, Array]:
    """Return, per pixel, the surface distance per unit of depth, and the length of the z = 1 ray.

    Their ratio is the cosine of the angle of incidence.
    """
    focal = np.float32(camera.focal)
    gradient_y, gradient_x = np.gradient(np.log(depth) * focal)
    pixels = np.arange(camera.size, dtype=np.float32)
    x = (pixels - np.float32(camera.cx)) / focal
    y = (pixels[:, None] - np.float32(camera.cy)) / focal
    normal_z = 1 + x * gradient_x + y * gradient_y
    return 1 / np.sqrt(gradient_x**2 + gradient_y**2 + normal_z**2), np.sqrt(1 + x**2 + y**2)


def _compute_concavity(depth: Array) -> Array:
    """Return how far log depth exceeds its local mean, or 0. Pixels without depth are ignored."""
    valid_mask = (depth > 0).astype(np.float32)
    log_depth = np.log(np.where(depth > 0, depth, 1), dtype=np.float32)
    weights = np.maximum(cv2.blur(valid_mask, _CONCAVITY_WINDOW_PX), 1e-3)
    return np.maximum(log_depth - cv2.blur(log_depth, _CONCAVITY_WINDOW_PX) / weights, 0)


def filter_depth(
    own: PosedDepth,
    neighbors: Sequence[PosedDepth],
    color: Array,
    median_depth: float,
    options: FusionOptions = DEFAULT_OPTIONS,
) -> DepthFrame:
    """Average own with consistent neighbors, and remove edges, outliers and distant pixels."""
    depth = own.depth.depth
    sigma = own.depth.sigma
    if not own.depth.is_metric:
        # The network closes a slit just behind its opening, which would bridge it with surface.
        sigma = sigma * (1 + options.concavity_sigma_gain * _compute_concavity(depth))
    consistent_weight, difference, violation_weight = compare_depths(
        own, neighbors, options.consistency_sigmas
    )
    correction = cv2.blur(difference, (3, 3)) / cv2.blur(1 + consistent_weight, (3, 3))
    refined = np.where(depth > 0, np.maximum(depth + correction, depth / 2), np.nan)
    distance_factor, ray_length = _compute_distance_factors(refined, own.depth.camera)
    valid_mask = (
        (depth > 0)
        & (sigma < options.max_relative_sigma * depth)
        & (depth < options.max_range_depths * median_depth)
        & (violation_weight < 1 + consistent_weight)
        # A depth discontinuity appears as a surface at grazing incidence.
        & (distance_factor > options.min_incidence_cosine * ray_length)
    )
    distance_factor = np.fmax(distance_factor, _MIN_FUSION_COSINE * ray_length).astype(np.float32)
    return DepthFrame(
        pose=own.pose,
        camera=own.depth.camera,
        depth=np.where(valid_mask, refined, 0).astype(np.float32),
        sigma=sigma * np.sqrt(distance_factor * ray_length),
        depth_to_distance_factor=distance_factor,
        color=color,
    )
