"""The rotation of one camera over time, from the optical flow of its background."""

import cv2
import numpy as np
from scipy.spatial.transform import Rotation

from endo_nav.runtime.arrays import Array
from endo_nav.tools.camera_view import CameraView
from endo_nav.tools.rays import make_homogeneous, normalize_vectors

_THUMBNAIL_WIDTH_PX = 320
_MIN_REFERENCE_POINT_COUNT = 20
_MIN_STATIC_RATIO = 0.3
_RETRY_INTERVAL = 3  # images
_PROBE_RADIUS_SAMPLES = 6
_MAX_PROBE_GAIN_CHANGE = 0.25  # a patch that is hidden, or has moved far, loses its correlation
_MIN_ROTATION_INLIER_RATIO = 0.5


class _PatchProbe:
    """One linear least-squares step of each patch's shift, on a few hundred pixels of each.

    That confirms a camera at rest, the usual case, at a tenth of the cost of optical flow.
    """

    def __init__(self, image: Array, centers: Array, spacing_px: float) -> None:
        steps = spacing_px * np.arange(-_PROBE_RADIUS_SAMPLES, _PROBE_RADIUS_SAMPLES + 1)
        offsets = np.stack(np.meshgrid(steps, steps), -1).reshape(-1, 2)
        height, width = image.shape[:2]
        pixels = (centers[:, None] + offsets).round().astype(int).clip(0, (width - 1, height - 1))
        u, v = np.moveaxis(pixels, -1, 0)
        self._shape = image.shape
        self._indices = 3 * (v * width + u) + 1  # of the green channel
        self._values = image.take(self._indices).astype(np.float32)
        smoothed = cv2.GaussianBlur(image[..., 1].astype(np.float32), (0, 0), spacing_px / 2)
        gradients = [cv2.Sobel(smoothed, -1, dx, 1 - dx, scale=1 / 8)[v, u] for dx in (1, 0)]
        jacobians = np.stack([*gradients, smoothed[v, u], np.ones_like(self._values)], -1)
        self._solvers = np.linalg.pinv(jacobians)[:, :3]  # to the shift (2) and the gain's change

    def compute_static_ratio(self, image: Array, max_shift_px: float) -> float:
        if image.shape != self._shape:
            return 0.0
        differences = image.take(self._indices) - self._values
        dx, dy, gain_change = (self._solvers @ differences[..., None])[..., 0].T
        is_static = (np.hypot(dx, dy) < max_shift_px) & (abs(gain_change) < _MAX_PROBE_GAIN_CHANGE)
        return float(is_static.mean())


class BackgroundReference:
    """An image of one camera, against which later images show whether that camera has rotated."""

    def __init__(self, view: CameraView) -> None:
        self._image = self._make_thumbnail(view)
        corners = cv2.goodFeaturesToTrack(self._image, 48, 0.01, 24)
        self._pixels = np.zeros((0, 2), np.float32) if corners is None else corners.reshape(-1, 2)
        scale = view.image.shape[1] / _THUMBNAIL_WIDTH_PX
        self._probe = _PatchProbe(view.image, (self._pixels + 0.5) * scale - 0.5, scale)
        self._failure_count = 0  # of consecutive images

    @staticmethod
    def _make_thumbnail(view: CameraView) -> Array:
        height, width = view.image.shape[:2]
        size = (_THUMBNAIL_WIDTH_PX, round(_THUMBNAIL_WIDTH_PX * height / width))
        gray_image = cv2.cvtColor(cv2.resize(view.image, size), cv2.COLOR_RGB2GRAY)
        # A band-pass filter, against aliasing and changes of lighting.
        smoothed = cv2.GaussianBlur(gray_image, (3, 3), 0)
        return cv2.addWeighted(smoothed, 3, cv2.blur(gray_image, (15, 15)), -3, 128)

    def estimate_rotation(self, view: CameraView, min_angle_rad: float) -> Array | None:
        """Return the camera's rotation vector since the reference, along its own axes.

        It is zero if the rotation is below min_angle_rad, and None if the background is hidden,
        has no texture, or has moved in a way that no rotation explains.
        """
        if len(self._pixels) < _MIN_REFERENCE_POINT_COUNT:
            return None
        min_flow_px = min_angle_rad * view.projection.focal_length_px
        if self._probe.compute_static_ratio(view.image, min_flow_px) >= _MIN_STATIC_RATIO:
            self._failure_count = 0
            return np.zeros(3)
        # While the background stays hidden, the slow estimate runs for every third image.
        is_due = self._failure_count < _RETRY_INTERVAL or self._failure_count % _RETRY_INTERVAL == 0
        rotation = self._estimate_from_flow(view, min_angle_rad) if is_due else None
        self._failure_count = self._failure_count + 1 if rotation is None else 0
        return rotation

    def _estimate_from_flow(self, view: CameraView, min_angle_rad: float) -> Array | None:
        min_flow_px = min_angle_rad * view.projection.focal_length_px
        image = self._make_thumbnail(view)
        if image.shape != self._image.shape:
            return None
        scale = view.image.shape[1] / _THUMBNAIL_WIDTH_PX
        # A camera at rest shows without an image pyramid.
        for max_level, iteration_count in ((0, 3), (2, 30)):
            pixels, status, _ = cv2.calcOpticalFlowPyrLK(
                self._image,
                image,
                self._pixels,
                self._pixels.copy(),
                winSize=(11, 11),
                maxLevel=max_level,
                criteria=(cv2.TERM_CRITERIA_COUNT | cv2.TERM_CRITERIA_EPS, iteration_count, 0.01),
            )
            is_tracked = status.ravel() > 0
            flow_px = scale * np.linalg.norm(pixels - self._pixels, axis=1)
            is_static = is_tracked & (flow_px < min_flow_px)
            if is_static.mean() >= _MIN_STATIC_RATIO:
                return np.zeros(3)
        min_inlier_count = _MIN_ROTATION_INLIER_RATIO * len(pixels)
        if is_tracked.sum() < min_inlier_count:
            return None
        reference_rays, rays = (
            normalize_vectors(
                make_homogeneous(
                    view.projection.calibration.unproject_pixels(
                        (points[is_tracked].astype(float) + 0.5) * scale - 0.5
                    )
                )
            )
            for points in (self._pixels, pixels)
        )
        # Iteratively reweighted least squares, from the points nearest to the median flow.
        errors = np.linalg.norm(rays - reference_rays - np.median(rays - reference_rays, 0), axis=1)
        for loss_scale in min_angle_rad * np.array([8, 4, 2, 1, 0.5]):
            weights = 1 / (1 + (errors / loss_scale) ** 2) ** 2
            rotation = Rotation.align_vectors(reference_rays, rays, weights)[0]
            errors = np.linalg.norm(rotation.apply(rays) - reference_rays, axis=1)
        if np.sum(errors < min_angle_rad) < min_inlier_count:
            return None
        return rotation.as_rotvec()
