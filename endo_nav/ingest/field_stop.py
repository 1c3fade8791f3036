"""Detection and sub-pixel refinement of the endoscope's circular field stop."""

from dataclasses import dataclass

import cv2
import numpy as np

from endo_nav.runtime.arrays import Array
from endo_nav.runtime.jit import jit_with_gil

_FOREGROUND_MARGIN_LEVELS = 7
# Limited-range video that is decoded as full range has its black level at 16.
_MAX_BLACK_LEVEL = 24
_MIN_CONTOUR_AREA_RATIO = 0.04
_RANSAC_HYPOTHESIS_COUNT = 200
_RANSAC_THRESHOLD_PX = 1.5
# Radial profiles: unit directions as complex numbers, and sample offsets from the circle.
_PROFILE_DIRECTIONS = np.exp(2j * np.pi * np.arange(96) / 96)
_PROFILE_OFFSETS_PX = np.arange(-12, 13)


@dataclass(frozen=True)
class FieldStopCircle:
    """A circle in pixels; `center` is (x, y)."""

    center: Array
    radius: float


def compute_brightness(image: Array) -> Array:
    """Return the (height, width) maximum of the red and green channels of an RGB image."""
    return np.asarray(cv2.max(*cv2.split(image)[:2]))


def compute_foreground_threshold(brightness: Array) -> float:
    """Return the gray level above which a pixel belongs to the scene and not to the border."""
    black_level = float(np.quantile(brightness[::4, ::4], 0.01))
    return (black_level if black_level <= _MAX_BLACK_LEVEL else 0.0) + _FOREGROUND_MARGIN_LEVELS


def find_largest_contour(foreground_mask: Array) -> Array | None:
    """Return the (n, 2) contour of the largest solid region, which excludes text and insets."""
    kernel = np.ones((5, 5), np.uint8)
    opened_mask = cv2.morphologyEx(foreground_mask.astype(np.uint8), cv2.MORPH_OPEN, kernel)
    contours = cv2.findContours(opened_mask, cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_NONE)[0]
    contour = max(contours, key=cv2.contourArea, default=None)
    if contour is None or cv2.contourArea(contour) < _MIN_CONTOUR_AREA_RATIO * opened_mask.size:
        return None
    return np.asarray(contour[:, 0])


def _fit_circles(points: Array) -> tuple[Array, Array]:
    """Return the centers and radii of algebraic least-squares circles of (..., n, 2) points."""
    design = np.concatenate([2 * points, np.ones_like(points[..., :1])], axis=-1)
    solution = (np.linalg.pinv(design) @ (points**2).sum(-1, keepdims=True))[..., 0]
    centers = solution[..., :2]
    return centers, np.sqrt(np.abs(solution[..., 2] + (centers**2).sum(-1)))


def detect_circle(brightness: Array) -> FieldStopCircle | None:
    """Fit a circle to the foreground's contour with RANSAC, or return None if there is none."""
    height, width = brightness.shape
    contour = find_largest_contour(brightness > compute_foreground_threshold(brightness))
    if contour is None:
        return None
    interior_mask = ((contour > 1) & (contour < (width - 2, height - 2))).all(1)
    points = contour[interior_mask].astype(float)
    if len(points) < 0.3 * min(width, height):
        return None

    samples = np.random.default_rng(0).integers(len(points), size=(_RANSAC_HYPOTHESIS_COUNT, 3))
    centers, radii = _fit_circles(points[samples])
    residuals = np.linalg.norm(points - centers[:, None], axis=-1) - radii[:, None]
    inlier_masks = np.abs(residuals) < _RANSAC_THRESHOLD_PX
    is_plausible = (radii > 0.15 * min(width, height)) & (radii < 0.5 * np.hypot(width, height))
    inlier_mask = inlier_masks[(inlier_masks.sum(1) * is_plausible).argmax()]
    center, radius = _fit_circles(points[inlier_mask])
    if inlier_mask.mean() < 0.4 or not is_plausible.any():
        return None

    bright_pixels = np.argwhere(brightness[::4, ::4] > 60)[:, ::-1] * 4
    outside_area = 16 * np.sum(np.linalg.norm(bright_pixels - center, axis=1) > 1.05 * radius)
    if outside_area > 0.1 * np.pi * radius**2:
        return None
    # A straight border also fits a large circle, so the inliers must span a wide arc.
    directions = (points[inlier_mask] - center) / radius
    if np.linalg.norm(directions.mean(0)) > 0.8:
        return None
    return FieldStopCircle(center, float(radius))


@jit_with_gil
def _solve_circle_update(profiles: Array, in_image_mask: Array) -> Array:
    """Return the (x, y, radius) update in pixels that fits the profiles' edges, by IRLS.

    `profiles` is (96, 25) gray levels and `in_image_mask` is (96,). The result is NaN if the
    detected edges do not constrain the circle.
    """
    profile_count = len(_PROFILE_DIRECTIONS)
    design = np.ones((profile_count, 3))
    design[:, 0] = _PROFILE_DIRECTIONS.real
    design[:, 1] = _PROFILE_DIRECTIONS.imag
    edge_offsets = np.zeros(profile_count)
    weights = np.zeros(profile_count)
    for index in range(profile_count):
        profile = profiles[index]
        gradient = np.maximum(profile[:-2] - profile[2:], 0)
        peak = gradient.argmax()
        total = 1e-9
        weighted_sum = 0.0
        for sample in range(max(peak - 4, 0), min(peak + 5, len(gradient))):
            total += gradient[sample]
            weighted_sum += gradient[sample] * _PROFILE_OFFSETS_PX[sample + 1]
        edge_offsets[index] = weighted_sum / total
        weights[index] = in_image_mask[index] and total > 40.5 and profile[-1] < 0.4 * profile.max()

    has_edge = weights.copy()
    update = np.zeros(3)
    for loss_scale_px in (3.0, 1.5, 0.7, 0.5, 0.5):
        hessian = (design.T * weights) @ design + 1e-6 * np.eye(3)
        update[:] = np.linalg.solve(hessian, (design.T * weights) @ edge_offsets)
        weights = has_edge / (1 + ((edge_offsets - design @ update) / loss_scale_px) ** 2) ** 2
    min_eigenvalue = np.linalg.eigvalsh((design.T * weights) @ design)[0]
    if min_eigenvalue < 2.5 or weights.sum() < 0.4 * has_edge.sum():
        return update * np.nan
    return update


def refine_circle(image: Array, circle: FieldStopCircle) -> FieldStopCircle | None:
    """Refine `circle` in an RGB image, or return None if no edge lies within 12 pixels of it."""
    radii = circle.radius + _PROFILE_OFFSETS_PX
    pixels = complex(*circle.center) + _PROFILE_DIRECTIONS[:, None] * radii
    samples = cv2.remap(
        image, pixels.real.astype(np.float32), pixels.imag.astype(np.float32), cv2.INTER_LINEAR
    )
    height, width = image.shape[:2]
    x = pixels[:, [0, -1]].real
    y = pixels[:, [0, -1]].imag
    in_image_mask = ((x > 0) & (x < width - 1) & (y > 0) & (y < height - 1)).all(1)
    update = _solve_circle_update(compute_brightness(samples).astype(float), in_image_mask)
    if np.isnan(update[0]):
        return None
    return FieldStopCircle(circle.center + update[:2], circle.radius + float(update[2]))
