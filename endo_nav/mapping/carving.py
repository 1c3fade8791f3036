"""Detection of resected tissue: surface of older keyframes in the free space of recent ones."""

from collections.abc import Sequence
from dataclasses import replace

import cv2
import numpy as np

from endo_nav.config.options.fusion import FusionOptions
from endo_nav.geometry.camera import PinholeCamera
from endo_nav.geometry.frames import DepthMap
from endo_nav.geometry.transforms import invert_transform, transform_points
from endo_nav.mapping.depth_filter import PosedDepth, compare_depths
from endo_nav.mapping.tsdf_volume import DepthFrame
from endo_nav.runtime.arrays import Array

_PRETEST_STRIDE = 4


def _compute_free_space_depth(frame: DepthFrame, options: FusionOptions) -> PosedDepth:
    """Return the depth up to which frame reliably observes air, with a margin at depth edges."""
    is_reliable = frame.sigma < options.free_space_max_relative_sigma * frame.depth
    depth: Array = np.where(frame.depth > 0, frame.depth, np.inf).astype(np.float32)
    depth = cv2.erode(depth, np.ones((3, 3), np.uint8))
    depth = np.where(is_reliable, depth * np.float32(1 - options.free_space_margin_ratio), 0)
    return PosedDepth(frame.pose, DepthMap(depth.astype(np.float32), frame.sigma, frame.camera))


def _find_free_space_violations(
    frame: DepthFrame, free_space: PosedDepth, threshold_sigmas: float, stride: int = 1
) -> Array:
    """Return the mask of frame's pixels [::stride, ::stride] whose surface lies in free_space."""
    focal, cx, cy = frame.camera.intrinsics
    camera = PinholeCamera(focal / stride, cx / stride, cy / stride, frame.camera.size // stride)
    depth = np.ascontiguousarray(frame.depth[::stride, ::stride])
    sigma = np.ascontiguousarray(frame.sigma[::stride, ::stride])
    own = PosedDepth(frame.pose, DepthMap(depth, sigma, camera))
    return np.asarray(compare_depths(own, [free_space], threshold_sigmas)[2] > 0)


def _detect_change(
    frame: DepthFrame, free_spaces: Sequence[PosedDepth], options: FusionOptions
) -> Array | None:
    """Return the mask of pixels well inside all free_spaces, or None if there are too few."""
    sigmas = options.free_space_violation_sigmas
    for free_space in free_spaces:
        sample = _find_free_space_violations(frame, free_space, sigmas, _PRETEST_STRIDE)
        if np.count_nonzero(sample) < sample.size * options.min_carved_pixel_ratio / 2:
            return None
    mask = np.all([_find_free_space_violations(frame, space, sigmas) for space in free_spaces], 0)
    return mask if mask.mean() > options.min_carved_pixel_ratio else None


def _restrict_free_space(free_space: PosedDepth, points: Array) -> PosedDepth:
    """Keep only the pixels next to the projections of (n, 3) map points."""
    camera = free_space.depth.camera
    pixels = camera.project_points(transform_points(invert_transform(free_space.pose), points))
    columns, rows = np.rint(pixels[camera.contains_pixels(pixels)]).astype(int).T
    mask = np.zeros(free_space.depth.depth.shape, bool)
    mask[rows, columns] = True
    depth = free_space.depth.depth * _dilate_mask(mask, 1)
    return replace(free_space, depth=replace(free_space.depth, depth=depth))


def _dilate_mask(mask: Array, radius_px: int) -> Array:
    return cv2.dilate(mask.view(np.uint8), np.ones((2 * radius_px + 1,) * 2, np.uint8)) > 0


def find_outdated_pixels(
    older_frames: dict[int, DepthFrame], recent_frames: Sequence[DepthFrame], options: FusionOptions
) -> dict[int, Array]:
    """Return the masks of removed tissue, for those older_frames that show any.

    The test has hysteresis. A distant view of a small resection is too uncertain to detect it,
    yet would keep the old surface. So where one frame detects a change, every frame loses its
    surface in free space, however small the difference.
    """
    free_spaces = [_compute_free_space_depth(frame, options) for frame in recent_frames]
    changed_points = []
    for frame in older_frames.values():
        if (mask := _detect_change(frame, free_spaces, options)) is not None:
            points = frame.camera.make_ray_grid()[mask] * frame.depth[mask, None]
            changed_points.append(transform_points(frame.pose, points))
    if not changed_points:
        return {}
    changed_space = _restrict_free_space(free_spaces[0], np.concatenate(changed_points))
    masks = {
        index: _find_free_space_violations(frame, changed_space, 0.0)
        for index, frame in older_frames.items()
    }
    return {
        index: _dilate_mask(mask, options.carving_dilation_px)
        for index, mask in masks.items()
        if mask.any()
    }
