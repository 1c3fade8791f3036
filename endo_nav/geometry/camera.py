"""Camera models. Pixel centers are at integer coordinates, as in ROS and OpenCV.

A normalized point is (x/z, y/z) in the optical frame: x right, y down, z forward.
"""

from dataclasses import dataclass, replace

import cv2
import numpy as np

from endo_nav.runtime.arrays import Array
from endo_nav.runtime.errors import InputError

COEFFICIENT_COUNTS = {"plumb_bob": (4, 5), "rational_polynomial": (8, 12, 14), "equidistant": (4,)}
_ASPECT_RATIO_TOLERANCE = 0.005  # Accepts 854x480 as 16:9.
_MIN_RELATIVE_AREA_SCALE = 0.03  # Of the distortion's Jacobian; 1 at the principal point.


@dataclass(frozen=True)
class PinholeCamera:
    """A distortion-free camera with square pixels and a square image. All fields are in px."""

    focal: float
    cx: float
    cy: float
    size: int

    @property
    def K(self) -> Array:
        return np.array([[self.focal, 0, self.cx], [0, self.focal, self.cy], [0, 0, 1.0]])

    @property
    def intrinsics(self) -> tuple[float, float, float]:
        return float(self.focal), float(self.cx), float(self.cy)

    def resize_to(self, size: int) -> "PinholeCamera":
        """Return the camera with the same field of view at size x size pixels."""
        ratio = size / self.size
        return PinholeCamera(
            self.focal * ratio, (self.cx + 0.5) * ratio - 0.5, (self.cy + 0.5) * ratio - 0.5, size
        )

    def normalize_pixels(self, pixels: Array) -> Array:
        """Convert (..., 2) pixels to normalized points."""
        return (pixels - (self.cx, self.cy)) / self.focal

    def denormalize_points(self, normalized_points: Array) -> Array:
        """Convert (..., 2) normalized points to pixels."""
        return normalized_points * self.focal + (self.cx, self.cy)

    def unproject_pixels(self, pixels: Array) -> Array:
        """Return the (..., 3) rays of (..., 2) pixels, with z = 1."""
        rays = np.ones((*pixels.shape[:-1], 3))
        rays[..., :2] = self.normalize_pixels(pixels)
        return rays

    def make_ray_grid(self) -> Array:
        """Return the (size, size, 3) rays of all pixels, with z = 1."""
        return self.unproject_pixels(make_pixel_grid(self.size, self.size))

    def project_points(self, points: Array) -> Array:
        """Project (..., 3) points in the optical frame. Those behind the camera get -1e6 px."""
        depth = points[..., 2:]
        pixels = self.focal * points[..., :2] / np.maximum(depth, 1e-12) + (self.cx, self.cy)
        return np.where(depth > 1e-12, pixels, -1e6)

    def contains_pixels(self, pixels: Array) -> Array:
        """Return the mask of the (..., 2) pixels that lie inside the image."""
        return np.asarray(((pixels >= 0) & (pixels <= self.size - 1)).all(-1))


def make_pixel_grid(width: int, height: int) -> Array:
    """Return the (height, width, 2) coordinates (u, v) of all pixels."""
    return np.stack(np.meshgrid(np.arange(width), np.arange(height)), axis=-1).astype(float)


@dataclass(frozen=True)
class CameraCalibration:
    """A camera with lens distortion, as in a ROS CameraInfo. Invalid values raise InputError."""

    width: int
    height: int
    K: Array  # (3, 3) camera matrix, in px.
    model: str  # A key of COEFFICIENT_COUNTS.
    distortion: Array
    # Standard deviations of (fx, fy, cx, cy) in px, then of each distortion coefficient.
    sigmas: Array | None = None

    def __post_init__(self) -> None:
        K = self.K
        if not (np.isfinite(K).all() and np.isfinite(self.distortion).all()):
            raise InputError(
                "the camera matrix or the distortion holds a value that is not a finite number"
            )
        if K[0, 0] <= 0 or K[1, 1] <= 0:
            raise InputError(
                f"the camera matrix is empty (fx={K[0, 0]:g} and fy={K[1, 1]:g} must be positive):"
                " this camera has not been calibrated"
            )
        if max(abs(K[1, 0]), abs(K[2, 0]), abs(K[2, 1]), abs(K[2, 2] - 1)) > 1e-8:
            raise InputError(
                "the camera matrix must read fx 0 cx, 0 fy cy, 0 0 1, row by row, not "
                + ", ".join(" ".join(f"{value:g}" for value in row) for row in K)
            )
        if not (0 < K[0, 2] < self.width and 0 < K[1, 2] < self.height):
            raise InputError(
                f"the principal point ({K[0, 2]:g}, {K[1, 2]:g}) lies outside the calibration's"
                f" {self.width}x{self.height} image"
            )
        if self.model not in COEFFICIENT_COUNTS:
            raise InputError(
                f"unknown distortion_model '{self.model}': use {', '.join(COEFFICIENT_COUNTS)}"
            )
        if len(self.distortion) not in COEFFICIENT_COUNTS[self.model]:
            counts = " or ".join(map(str, COEFFICIENT_COUNTS[self.model]))
            raise InputError(
                f"{self.model} takes {counts} distortion coefficients, not {len(self.distortion)}"
            )

    @property
    def _is_fisheye(self) -> bool:
        return self.model == "equidistant"

    def resize_to(self, width: int, height: int) -> "CameraCalibration":
        """Return the calibration at another resolution, which must have the same aspect ratio."""
        ratio = np.array([width / self.width, height / self.height])
        if abs(ratio[0] / ratio[1] - 1) > _ASPECT_RATIO_TOLERANCE:
            raise InputError(
                f"the calibration is for {self.width}x{self.height} images, another shape (aspect"
                f" ratio) than the input's {width}x{height}"
            )
        K = self.K.copy()
        K[:2] *= ratio[:, None]
        K[:2, 2] += (ratio - 1) / 2
        sigmas = self.sigmas
        if sigmas is not None:
            sigmas = np.r_[sigmas[:4] * np.tile(ratio, 2), sigmas[4:]]
        return replace(self, width=width, height=height, K=K, sigmas=sigmas)

    def project_normalized_points(self, normalized_points: Array) -> Array:
        """Return the (n, 2) distorted pixels of (n, 2) normalized points."""
        if self._is_fisheye:
            # OpenCV's fisheye functions ignore strides.
            points = np.ascontiguousarray(normalized_points[:, None], float)
            pixels = cv2.fisheye.distortPoints(points, self.K, self.distortion)
        else:
            points = np.c_[normalized_points, np.ones(len(normalized_points))]
            pixels, _ = cv2.projectPoints(points, np.zeros(3), np.zeros(3), self.K, self.distortion)
        return np.asarray(pixels).reshape(-1, 2)

    def unproject_pixels(self, pixels: Array) -> Array:
        """Return the (n, 2) normalized points of (n, 2) distorted pixels."""
        if len(pixels) == 0:
            return np.zeros((0, 2))
        undistort = cv2.fisheye.undistortPoints if self._is_fisheye else cv2.undistortPoints
        points = np.ascontiguousarray(pixels[:, None], float)
        return undistort(points, self.K, self.distortion).reshape(-1, 2)

    def compute_rectification_map(self, pinhole: PinholeCamera) -> Array:
        """Return (size, size, 2) float32: this camera's pixel for each pixel of pinhole."""
        compute_maps = (
            cv2.fisheye.initUndistortRectifyMap if self._is_fisheye else cv2.initUndistortRectifyMap
        )
        shape = (pinhole.size, pinhole.size)
        maps = compute_maps(self.K, self.distortion, np.eye(3), pinhole.K, shape, cv2.CV_32FC1)
        return np.stack(maps, axis=-1)

    def compute_valid_distortion_mask(
        self, rectification_map: Array, pinhole: PinholeCamera
    ) -> Array:
        """Return the (size, size) mask of the central region in which the map is invertible.

        A polynomial distortion model stops being monotonic beyond its calibrated radius.
        """
        du_dx, dv_dx = np.moveaxis(np.gradient(rectification_map, axis=1), -1, 0)
        du_dy, dv_dy = np.moveaxis(np.gradient(rectification_map, axis=0), -1, 0)
        min_determinant = _MIN_RELATIVE_AREA_SCALE * self.K[0, 0] * self.K[1, 1] / pinhole.focal**2
        invertible_mask = du_dx * dv_dy - du_dy * dv_dx > min_determinant
        _, labels = cv2.connectedComponents(invertible_mask.astype(np.uint8), connectivity=4)
        return labels == labels[pinhole.size // 2, pinhole.size // 2]
