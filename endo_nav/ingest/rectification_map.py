"""The crop and the undistortion of raw images, for one calibration and field stop position."""

import av
import cv2
import numpy as np

from endo_nav.config.options.ingest import IngestOptions
from endo_nav.geometry.camera import CameraCalibration, PinholeCamera
from endo_nav.geometry.frames import DepthMap, make_sensor_depth_map
from endo_nav.ingest.downscaler import ImageDownscaler
from endo_nav.ingest.field_stop import (
    FieldStopCircle,
    refine_circle,
)
from endo_nav.runtime.arrays import Array

_SENSOR_DEPTH_SIZE_PX = 192
# The crop's margin around the field stop, as a fraction of its size. It leaves room for motion.
CROP_MARGIN_RATIO = 0.06
# Resolution of the downscaled crop relative to the rectified image.
_OVERSAMPLING_RATIO = 1.3
_MAX_ASPECT_RATIO = 1.34


def scale_pixels(pixels: Array, scale: Array | float) -> Array:
    """Convert pixel coordinates to an image that is resized by `scale`."""
    return np.asarray((pixels + 0.5) * scale - 0.5)


def _compute_source_pixels(
    calibration: CameraCalibration,
    camera: PinholeCamera,
    bounds: Array,
    circle: FieldStopCircle | None,
    options: IngestOptions,
) -> tuple[Array, Array]:
    """Return the raw pixel of each pixel of `camera`, (size, size, 2), and a mask of valid ones.

    A valid pixel lies within `bounds` and `circle`, where the distortion model is monotonic.
    """
    pixels = calibration.compute_rectification_map(camera)
    field_mask = ((pixels >= bounds[0]) & (pixels <= bounds[1] - 1)).all(-1)
    if circle is not None:
        max_radius = options.field_stop_radius_ratio * circle.radius
        field_mask &= np.linalg.norm(pixels - circle.center, axis=-1) < max_radius
    return pixels, field_mask & calibration.compute_valid_distortion_mask(pixels, camera)


def compute_rectified_intrinsics(
    calibration: CameraCalibration,
    bounds: Array,
    circle: FieldStopCircle | None,
    size: int,
    options: IngestOptions,
) -> PinholeCamera:
    """Return the pinhole camera whose square image of `size` pixels just covers the field."""
    wide_camera = PinholeCamera(128 / options.max_view_tangent, 127.5, 127.5, 256)
    field_mask = _compute_source_pixels(calibration, wide_camera, bounds, circle, options)[1]
    points = wide_camera.unproject_pixels(np.argwhere(field_mask)[:, ::-1])[:, :2]
    if len(points) <= 16:
        points = np.array([[-1.0, -1.0], [1.0, 1.0]])
    lower = points.min(0)
    upper = points.max(0)
    extent = upper - lower + 1 / wide_camera.focal
    focal = size / min(extent.max(), _MAX_ASPECT_RATIO * extent.min())
    cx, cy = (size - 1) / 2 - focal * (lower + upper) / 2
    return PinholeCamera(float(focal), float(cx), float(cy), size)


class RectificationMap:
    """The crop and the undistortion map for one calibration and one field stop position."""

    def __init__(
        self,
        template: av.VideoFrame,
        calibration: CameraCalibration,
        bounds: Array,
        circle: FieldStopCircle | None,
        camera: PinholeCamera,
        options: IngestOptions,
    ) -> None:
        """`bounds` is [[left, top], [right, bottom]] of the scene. All inputs are in raw pixels."""
        self.calibration = calibration
        self.bounds = bounds
        self.circle = circle
        self.camera = camera
        self._source_pixels, self.field_mask = _compute_source_pixels(
            calibration, camera, bounds, circle, options
        )
        used_pixels = self._source_pixels[self.field_mask] if self.field_mask.any() else bounds
        margin_ratio = 0.0 if circle is None else CROP_MARGIN_RATIO
        margin = margin_ratio * np.ptp(used_pixels, axis=0).max() + 2
        self._crop_origin = np.maximum(used_pixels.min(0) - margin, 0).astype(int) // 4 * 4
        crop_end = np.minimum(used_pixels.max(0) + margin, (template.width, template.height))
        crop_size = (crop_end.astype(int) - self._crop_origin) // 4 * 4
        scale = min(1.0, _OVERSAMPLING_RATIO * camera.size / (crop_size.max() - 2 * margin))
        self.downscale_image = ImageDownscaler(template, self._crop_origin, crop_size, scale)
        self._scale = self.downscale_image.scale
        crop_pixels = scale_pixels(self._source_pixels - self._crop_origin, self._scale)
        self._crop_pixels = crop_pixels.astype(np.float32)

    def measure_circle(self, crop: Array, initial_guess: FieldStopCircle) -> FieldStopCircle | None:
        """Refine a circle in the downscaled `crop`. Both circles are in raw pixels."""
        scale = float(self._scale.mean())
        center = scale_pixels(initial_guess.center - self._crop_origin, self._scale)
        circle = refine_circle(crop, FieldStopCircle(center, initial_guess.radius * scale))
        if circle is None:
            return None
        center = scale_pixels(circle.center, 1 / self._scale) + self._crop_origin
        return FieldStopCircle(center, circle.radius / scale)

    def undistort_image(self, crop: Array, shift_px: Array) -> Array:
        """Undistort `crop`, with the principal point moved by `shift_px` raw pixels."""
        pixels = self._crop_pixels
        if shift_px.any():
            pixels = pixels + (shift_px * self._scale).astype(np.float32)
        # OpenCV remaps four channels three times as fast as three.
        rgba = cv2.remap(cv2.cvtColor(crop, cv2.COLOR_RGB2RGBA), pixels, None, cv2.INTER_LINEAR)  # type: ignore[call-overload]
        return np.asarray(cv2.cvtColor(rgba, cv2.COLOR_RGBA2RGB))

    def undistort_depth(self, depth: Array) -> DepthMap:
        """Undistort a sensor's depth image, in meters on the raw pixel grid."""
        size = (_SENSOR_DEPTH_SIZE_PX, _SENSOR_DEPTH_SIZE_PX)
        pixels = cv2.resize(self._source_pixels, size, interpolation=cv2.INTER_AREA)
        depth = cv2.remap(depth, pixels, None, cv2.INTER_NEAREST)  # type: ignore[call-overload]
        return make_sensor_depth_map(np.nan_to_num(depth, posinf=0, neginf=0).clip(0), self.camera)
