"""From a raw image to the rectified frame: crop, downscale, convert to RGB, undistort."""

import logging
import zlib
from dataclasses import replace

import av
import cv2
import numpy as np

from endo_nav.config.options.ingest import IngestOptions
from endo_nav.geometry.camera import CameraCalibration, PinholeCamera
from endo_nav.geometry.frames import Frame
from endo_nav.geometry.lens import LensPrior, fit_division_coefficient
from endo_nav.ingest.field_stop import (
    FieldStopCircle,
    compute_brightness,
    compute_foreground_threshold,
    detect_circle,
    find_largest_contour,
    refine_circle,
)
from endo_nav.ingest.freeze import FROZEN_REASON, FreezeDetector
from endo_nav.ingest.mask import ValidPixelMask
from endo_nav.ingest.raw_image import RawImage, validate_image_size
from endo_nav.ingest.rectification_map import (
    CROP_MARGIN_RATIO,
    RectificationMap,
    compute_rectified_intrinsics,
    scale_pixels,
)
from endo_nav.runtime.arrays import Array
from endo_nav.runtime.errors import InputError

logger = logging.getLogger(__name__)

_DETECTION_WIDTH_PX = 480
_LENS_FIT_RADIUS = 0.9  # The tangent of the angle at which the division model is fitted.


def _shift_principal_point(calibration: CameraCalibration, shift_px: Array) -> CameraCalibration:
    K = calibration.K.copy()
    K[:2, 2] += shift_px
    return replace(calibration, K=K)


def _follow_field_stop(
    calibration: CameraCalibration, previous: FieldStopCircle, current: FieldStopCircle
) -> CameraCalibration:
    """Apply the scaling and translation from previous to current to the camera matrix."""
    zoom = current.radius / previous.radius
    K = calibration.K.copy()
    K[:2] *= zoom
    K[:2, 2] += current.center - zoom * previous.center
    return replace(calibration, K=K)


def _make_lens_prior(calibration: CameraCalibration) -> LensPrior:
    pixel = calibration.project_normalized_points(np.array([[_LENS_FIT_RADIUS, 0.0]]))[0]
    sensor_radius = (pixel[0] - calibration.K[0, 2]) / calibration.K[0, 0]
    coefficient = fit_division_coefficient(_LENS_FIT_RADIUS, sensor_radius)
    calibration_id = zlib.crc32(calibration.K.tobytes() + calibration.distortion.tobytes())
    prior = LensPrior(float(np.clip(coefficient, -0.1, 0.6)), calibration_id=calibration_id)
    if calibration.sigmas is None:
        return prior
    # The first distortion coefficient acts as the division coefficient does.
    sigmas = np.r_[calibration.sigmas[[0, 2, 3]] / calibration.K[0, 0], calibration.sigmas[4]]
    return replace(prior, sigmas=sigmas)


class Rectifier:
    """Detects and tracks the field stop, and rectifies each raw image.

    When the endoscope rotates against its camera head, the optical axis moves with the field stop,
    so the principal point gets the same shift. A zoom scales the field stop and the focal length
    alike. The first circle is taken as the calibrated one; tracking estimates what error remains.
    """

    def __init__(self, size: int, options: IngestOptions | None = None) -> None:
        """`size` is the side of the rectified image in pixels."""
        self._size = size
        self._options = options or IngestOptions()
        self._calibration: CameraCalibration
        self._input_format: tuple[object, ...] = ()
        self._map: RectificationMap | None = None
        self._mask: ValidPixelMask | None = None
        self._freeze_detector = FreezeDetector(self._options)
        self._lens_prior = LensPrior()
        # The field stop's motion since `_map` was built, in raw pixels.
        self._shift_px = np.zeros(2)
        self._unconfirmed_frame_count = 0
        self._is_confirmed = False

    @property
    def source_calibration(self) -> CameraCalibration | None:
        """The calibration of the last raw image, including the field stop's shift."""
        if self._map is None:
            return None
        if not self._shift_px.any():
            return self._map.calibration
        return _shift_principal_point(self._map.calibration, self._shift_px)

    @property
    def field_stop(self) -> FieldStopCircle | None:
        """The field stop in the last raw image's pixels, or None if none has been detected."""
        if self._map is None or self._map.circle is None:
            return None
        return replace(self._map.circle, center=self._map.circle.center + self._shift_px)

    def __call__(self, raw_image: RawImage) -> Frame:
        """Rectify `raw_image`. An unusable size raises `InputError` for the first image only."""
        try:
            self._update_input_format(raw_image)
        except InputError as error:
            if not self._input_format:
                raise
            return Frame.make_blank(raw_image.stamp_ns, self._size, str(error))

        pixels = raw_image.pixels
        detection_interval = self._options.detection_interval_frames
        if self._map is None or self._unconfirmed_frame_count >= detection_interval:
            self._detect_field_stop(pixels)
        if self._map is None or self._mask is None:
            return Frame.make_blank(raw_image.stamp_ns, self._size, raw_image.invalid_reason)
        crop = self._map.downscale_image(pixels)
        self._track_field_stop(self._map, crop)
        if self._unconfirmed_frame_count > detection_interval:
            self._detect_field_stop(pixels)
            crop = self._map.downscale_image(pixels)

        image = self._map.undistort_image(crop, self._shift_px)
        mask = self._mask.update_mask(image)
        if self._map.calibration is not self._calibration:
            mask = mask & self._map.field_mask
        depth = None if raw_image.depth is None else self._map.undistort_depth(raw_image.depth)
        invalid_reason = raw_image.invalid_reason
        frame = Frame(
            raw_image.stamp_ns,
            image,
            mask,
            self._map.camera,
            depth,
            invalid_reason,
            self._get_lens_prior(),
        )
        if self._freeze_detector.add_frame(frame) and not invalid_reason:
            return replace(frame, invalid_reason=FROZEN_REASON)
        return frame

    def _update_input_format(self, raw_image: RawImage) -> None:
        """Discard the rectification map if the image format or the calibration has changed."""
        pixels = raw_image.pixels
        calibration = raw_image.calibration
        assert calibration is not None
        input_format = (
            (pixels.width, pixels.height, pixels.format.name),
            (calibration.width, calibration.height, calibration.model),
            calibration.K.tobytes(),
            calibration.distortion.tobytes(),
        )
        if input_format != self._input_format:
            validate_image_size(pixels.width, pixels.height)
            self._calibration = calibration.resize_to(pixels.width, pixels.height)
            self._lens_prior = _make_lens_prior(self._calibration)
            self._input_format = input_format
            self._map = None

    def _get_lens_prior(self) -> LensPrior:
        assert self._map is not None
        K = self._map.calibration.K
        initial_K = self._calibration.K
        shift = (K[:2, 2] + self._shift_px - initial_K[:2, 2]) / initial_K[0, 0]
        motion = np.array([np.log(K[0, 0] / initial_K[0, 0]), *shift])
        center = K[:2, 2] if self._map.circle is None else self._map.circle.center
        return replace(
            self._lens_prior,
            field_stop_motion=motion,
            has_field_stop=self._is_confirmed,
            field_stop_offset=(center - K[:2, 2]) / K.diagonal()[:2],
        )

    def _has_zoom_changed(self, circle: FieldStopCircle) -> bool:
        assert self._map is not None and self._map.circle is not None
        change_ratio = abs(circle.radius / self._map.circle.radius - 1)
        return change_ratio > self._options.max_zoom_change_ratio

    def _compute_dead_band_px(self, circle: FieldStopCircle) -> float:
        """Return the dead band in raw pixels. It keeps edge noise from shaking the image."""
        return self._options.field_stop_dead_band_px * 2 * circle.radius / self._size

    def _track_field_stop(self, rectification_map: RectificationMap, crop: Array) -> None:
        """Measure the field stop near its last position and update `_shift_px`."""
        self._unconfirmed_frame_count += 1
        initial_guess = self.field_stop
        if rectification_map.circle is None or initial_guess is None:
            return
        circle = rectification_map.measure_circle(crop, initial_guess)
        was_confirmed = self._is_confirmed
        self._is_confirmed = circle is not None and not self._has_zoom_changed(circle)
        if circle is None or not self._is_confirmed:
            if was_confirmed:
                # The field stop may have jumped, so detect it again in this frame.
                self._unconfirmed_frame_count += self._options.detection_interval_frames
            return
        shift_px = circle.center - rectification_map.circle.center
        if np.linalg.norm(shift_px - self._shift_px) > self._compute_dead_band_px(circle):
            self._shift_px = shift_px
        if np.linalg.norm(self._shift_px) < CROP_MARGIN_RATIO * circle.radius:
            self._unconfirmed_frame_count = 0
        else:
            self._unconfirmed_frame_count = self._options.detection_interval_frames

    def _detect_field_stop(self, pixels: av.VideoFrame) -> None:
        """Search the whole image, and rebuild the rectification map if the field has changed."""
        self._unconfirmed_frame_count = 0
        scale = pixels.width / _DETECTION_WIDTH_PX
        height = round(pixels.height / scale)
        image = pixels.reformat(
            _DETECTION_WIDTH_PX, height, "rgb24", interpolation="AREA", threads=1
        ).to_ndarray()
        brightness = compute_brightness(image)
        foreground_threshold = compute_foreground_threshold(brightness)
        contour = find_largest_contour(brightness > foreground_threshold)
        if contour is None:
            return
        circle = detect_circle(brightness)
        if circle is not None:
            circle = refine_circle(image, circle) or circle
            circle = FieldStopCircle(scale_pixels(circle.center, scale), circle.radius * scale)
        if self._map is not None and self._map.circle is not None:
            if circle is not None:
                self._move_field_stop(pixels, self._map, circle)
            return

        bounds = np.array([[0, 0], [pixels.width, pixels.height]])
        if circle is None:
            bounds = np.minimum(np.array([contour.min(0), contour.max(0) + 1]) * scale, bounds[1])
        if circle is None and self._map is not None:
            previous = self._map.bounds
            bounds = np.array(
                [np.minimum(bounds[0], previous[0]), np.maximum(bounds[1], previous[1])]
            )
            if np.abs(bounds - previous).max() < 0.02 * pixels.width:
                return
        self._build_map(pixels, bounds, circle, foreground_threshold)

    def _build_map(
        self,
        pixels: av.VideoFrame,
        bounds: Array,
        circle: FieldStopCircle | None,
        foreground_threshold: float,
    ) -> None:
        """Start again with a new rectified camera, rectification map and mask."""
        calibration = self._calibration
        options = self._options
        camera = compute_rectified_intrinsics(calibration, bounds, circle, self._size, options)
        self._map = RectificationMap(pixels, calibration, bounds, circle, camera, options)
        if circle is not None:
            circle = self._map.measure_circle(self._map.downscale_image(pixels), circle) or circle
            self._map.circle = circle
        self._mask = ValidPixelMask(self._map.field_mask, foreground_threshold, options)
        self._shift_px = np.zeros(2)
        self._is_confirmed = False
        logger.info("Rectifying with field stop %s to %s", circle, camera)

    def _move_field_stop(
        self, pixels: av.VideoFrame, previous_map: RectificationMap, circle: FieldStopCircle
    ) -> None:
        """Center the map on the detected `circle`. The rectified camera and the mask stay."""
        assert previous_map.circle is not None
        circle = previous_map.measure_circle(previous_map.downscale_image(pixels), circle) or circle
        shift_px = circle.center - previous_map.circle.center
        if not self._has_zoom_changed(circle):
            if np.linalg.norm(shift_px) <= 3 * self._compute_dead_band_px(circle):
                return
            circle = replace(circle, radius=previous_map.circle.radius)
        self._map = RectificationMap(
            pixels,
            _follow_field_stop(previous_map.calibration, previous_map.circle, circle),
            previous_map.bounds,
            circle,
            previous_map.camera,
            self._options,
        )
        self._shift_px = np.zeros(2)
        self._is_confirmed = True
        logger.info("The field stop changed from %s to %s", previous_map.circle, circle)


def warm_up_rectifier(size: int) -> None:
    """Rectify a synthetic image, so that a live source does not wait for initialization."""
    K = PinholeCamera(size, size, size, 2 * size).K
    calibration = CameraCalibration(2 * size, 2 * size, K, "plumb_bob", np.zeros(5))
    image = np.zeros((2 * size, 2 * size, 3), np.uint8)
    cv2.circle(image, (size, size), size - 9, (200, 120, 100), -1)
    rectifier = Rectifier(size)
    for stamp_ns in range(2):
        rectifier(RawImage(stamp_ns, av.VideoFrame.from_ndarray(image), calibration=calibration))
