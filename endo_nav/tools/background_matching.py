"""Correspondences between two cameras, on the background that they share."""

from collections.abc import Iterator
from dataclasses import dataclass

import cv2
import numpy as np

from endo_nav.geometry.transforms import align_z_axes
from endo_nav.runtime.arrays import Array
from endo_nav.tools.camera_view import CameraView
from endo_nav.tools.rays import make_homogeneous, normalize_vectors

_COARSE_SIZE_PX = 320
_FINE_SIZE_PX = 480
_PLANE_EXTENT_RATIO = 1.0  # of the cameras' distance from the workspace center
_MAX_EPIPOLAR_ERROR_RAD = np.radians(3)
_MIN_PLANE_INLIER_COUNT = 12
_PATCH_SIZE_PX = 21
_MIN_PATCH_CORRELATION = 0.8


def compute_epipolar_errors(baseline: Array, rays_a: Array, rays_b: Array) -> Array:
    """Return the signed Sampson error, in radians, of unit rays (n, 3) along common axes."""
    normals_a = np.cross(baseline, rays_a)
    normals_b = np.cross(baseline, rays_b)
    scales = np.sqrt(np.sum(normals_a**2 + normals_b**2, axis=1))
    return np.asarray(np.sum(normals_a * rays_b, axis=1) / scales)


def _normalize_contrast(image: Array, sigma_px: float) -> Array:
    """Remove the local mean and gain of a grayscale image, which differ between cameras."""
    values = image.astype(np.float32)
    values -= cv2.GaussianBlur(values, (0, 0), sigma_px)
    values /= np.sqrt(cv2.GaussianBlur(values * values, (0, 0), 2 * sigma_px) + 4)
    return np.asarray((128 + 45 * values).clip(0, 255), np.uint8)


@dataclass(frozen=True)
class _PlaneView:
    """A camera's image, resampled on a grid that lies in a plane."""

    view: CameraView
    H_ray_grid: Array  # (3, 3): from a grid pixel to a ray along the rig's axes

    def get_rays(self, pixels: Array) -> Array:
        return normalize_vectors(make_homogeneous(pixels) @ self.H_ray_grid.T)

    def resample_image(self, size_px: int) -> tuple[Array, Array]:
        """Return the contrast-normalized image, and a mask of the pixels that the camera sees."""
        H_camera_grid = self.view.T_camera_rig[:3, :3] @ self.H_ray_grid
        source_pixels = self.view.projection.warp_table(H_camera_grid, size_px)
        gray_image = cv2.cvtColor(self.view.image, cv2.COLOR_RGB2GRAY)
        sampling_px = self.view.projection.focal_length_px * _PLANE_EXTENT_RATIO / size_px
        gray_image = cv2.GaussianBlur(gray_image, (0, 0), 0.5 * sampling_px)
        image = cv2.remap(
            gray_image, source_pixels, None, cv2.INTER_LINEAR, borderMode=cv2.BORDER_REPLICATE
        )  # type: ignore[call-overload]
        is_inside = ((source_pixels > 0) & (source_pixels < gray_image.shape[::-1])).all(-1)
        mask = cv2.erode(
            is_inside.astype(np.uint8), np.ones((_PATCH_SIZE_PX, _PATCH_SIZE_PX), np.uint8)
        )
        return _normalize_contrast(image, size_px / 80), mask


def _generate_plane_normals(view_a: CameraView, view_b: CameraView) -> Iterator[Array]:
    """Yield the vertical, if both cameras are upright, then the direction that faces them both."""
    axes = np.array([view.T_camera_rig[:3, :3] for view in (view_a, view_b)])
    toward_cameras = normalize_vectors(-axes[:, 2].sum(0) + 1e-9)
    vertical = np.linalg.solve(axes[:, 0].T @ axes[:, 0] + 0.02 * np.eye(3), toward_cameras)
    yield normalize_vectors(vertical)
    if toward_cameras @ normalize_vectors(vertical) < np.cos(np.radians(20)):
        yield toward_cameras


def _estimate_grid_homography(plane_a: _PlaneView, plane_b: _PlaneView) -> Array | None:
    """Return the homography of the dominant plane, from the grid of plane_a to that of plane_b."""
    detector = cv2.SIFT.create(800, contrastThreshold=0.02)
    pixels = []
    descriptors = []
    for plane in (plane_a, plane_b):
        keypoints, plane_descriptors = detector.detectAndCompute(
            *plane.resample_image(_COARSE_SIZE_PX)
        )
        if len(keypoints) < _MIN_PLANE_INLIER_COUNT:
            return None
        pixels.append(np.array([keypoint.pt for keypoint in keypoints]))
        descriptors.append(plane_descriptors)
    matches = cv2.BFMatcher(crossCheck=True).match(descriptors[0], descriptors[1])
    pixels_a = pixels[0][[match.queryIdx for match in matches]]
    pixels_b = pixels[1][[match.trainIdx for match in matches]]
    baseline = plane_b.view.camera_center - plane_a.view.camera_center
    errors = compute_epipolar_errors(
        baseline, plane_a.get_rays(pixels_a), plane_b.get_rays(pixels_b)
    )
    valid_mask = np.abs(errors) < _MAX_EPIPOLAR_ERROR_RAD
    if valid_mask.sum() < _MIN_PLANE_INLIER_COUNT:
        return None
    H, inlier_mask = cv2.findHomography(pixels_a[valid_mask], pixels_b[valid_mask], cv2.RANSAC, 2.0)
    return H if H is not None and inlier_mask.sum() >= _MIN_PLANE_INLIER_COUNT else None


def _match_patches(plane_a: _PlaneView, plane_b: _PlaneView) -> tuple[Array, Array]:
    """Return matching unit rays of two views that are aligned to within a few pixels."""
    image_a, mask_a = plane_a.resample_image(_FINE_SIZE_PX)
    image_b, mask_b = plane_b.resample_image(_FINE_SIZE_PX)
    corners = cv2.goodFeaturesToTrack(
        image_a, 400, 0.02, 13, mask=cv2.bitwise_and(mask_a, mask_b), blockSize=11
    )
    if corners is None:
        return np.zeros((0, 3)), np.zeros((0, 3))
    window = (_PATCH_SIZE_PX, _PATCH_SIZE_PX)
    matches = cv2.calcOpticalFlowPyrLK(image_a, image_b, corners, corners.copy(), winSize=window)[0]
    pixels_a = corners.reshape(-1, 2)
    pixels_b = matches.reshape(-1, 2).clip(0, _FINE_SIZE_PX - 1)
    correlations = [
        cv2.matchTemplate(
            cv2.getRectSubPix(image_a, window, pixel_a),
            cv2.getRectSubPix(image_b, window, pixel_b),
            cv2.TM_CCOEFF_NORMED,
        ).item()
        for pixel_a, pixel_b in zip(pixels_a.tolist(), pixels_b.tolist(), strict=True)
    ]
    valid_mask = np.array(correlations) > _MIN_PATCH_CORRELATION
    return plane_a.get_rays(pixels_a[valid_mask]), plane_b.get_rays(pixels_b[valid_mask])


def match_backgrounds(
    view_a: CameraView, view_b: CameraView, workspace_center: Array
) -> tuple[Array, Array]:
    """Return corresponding unit rays (n, 3) of two cameras, along the rig's axes; n may be 0.

    The wide baseline is bridged by rectifying both images on the dominant plane, such as a draped
    table. That plane only guides the search: the matched points need not lie in it.
    """
    offsets = [workspace_center - view.camera_center for view in (view_a, view_b)]
    pixel_size_m = _PLANE_EXTENT_RATIO * np.linalg.norm(offsets, axis=1).mean() / _COARSE_SIZE_PX
    for normal in _generate_plane_normals(view_a, view_b):
        grid_axes = pixel_size_m * align_z_axes(normal)[:, :2]
        corner = -grid_axes.sum(1) * _COARSE_SIZE_PX / 2
        plane_a = _PlaneView(view_a, np.c_[grid_axes, offsets[0] + corner])
        plane_b = _PlaneView(view_b, np.c_[grid_axes, offsets[1] + corner])
        H = _estimate_grid_homography(plane_a, plane_b)
        if H is not None:
            scaling = np.diag([1.0, 1.0, _FINE_SIZE_PX / _COARSE_SIZE_PX])
            return _match_patches(
                _PlaneView(view_a, plane_a.H_ray_grid @ scaling),
                _PlaneView(view_b, plane_b.H_ray_grid @ H @ scaling),
            )
    return np.zeros((0, 3)), np.zeros((0, 3))
