"""The endoscope's image as the operator sees it: at source resolution and not undistorted."""

from dataclasses import dataclass, replace

import cv2
import numpy as np

from endo_nav.geometry.camera import CameraCalibration, make_pixel_grid
from endo_nav.geometry.frames import Frame
from endo_nav.ingest.downscaler import ImageDownscaler
from endo_nav.ingest.raw_image import RawImage
from endo_nav.runtime.arrays import Array

VIDEO_SIZE_PX = 1080  # the side of the display's video panel; larger images are reduced to it
_RAY_GRID_SIZE = 72
_MASK_GRID_SIZE = 270
_MAX_REPROJECTION_ERROR_PX = 1.0
_INVALID_RAY = 1e3


@dataclass(frozen=True)
class EndoscopeImage:
    image: Array  # (height, width, 3) RGB bytes; black outside the field stop and on burned-in text
    calibration: CameraCalibration  # of `image`

    @staticmethod
    def from_frame(frame: Frame) -> "EndoscopeImage":
        """Use a rectified frame, where the source image is not available."""
        size = frame.camera.size
        camera_matrix = frame.camera.K
        calibration = CameraCalibration(size, size, camera_matrix, "plumb_bob", np.zeros(5))
        image = cv2.copyTo(frame.image, _trim_mask(frame.mask))
        return EndoscopeImage(np.asarray(image), calibration)


def _trim_mask(frame_mask: Array) -> Array:
    """Return 255 inside frame_mask, less the frame's outermost pixels.

    The mask's erosion does not reach those, which would leave four tabs on a round field.
    """
    mask = np.zeros(frame_mask.shape, np.uint8)
    mask[2:-2, 2:-2] = frame_mask[2:-2, 2:-2] * np.uint8(255)
    return mask


def get_calibration_key(calibration: CameraCalibration) -> tuple[object, ...]:
    """Return a value that is equal for equal calibrations."""
    size = calibration.width, calibration.height
    return *size, calibration.model, calibration.K.tobytes(), calibration.distortion.tobytes()


def crop_calibration(
    calibration: CameraCalibration, corner: Array, scale: Array, size: Array
) -> CameraCalibration:
    """Return the calibration after subtracting `corner` from pixels and scaling; all are (x, y)."""
    camera_matrix = calibration.K.copy()
    camera_matrix[:2, 2] += 0.5 - corner
    camera_matrix[:2] *= scale[:, None]
    camera_matrix[:2, 2] -= 0.5
    return replace(calibration, width=int(size[0]), height=int(size[1]), K=camera_matrix)


def _unproject_pixels(calibration: CameraCalibration, pixels: Array) -> Array:
    """Return (x/z, y/z) of pixels (n, 2), or _INVALID_RAY where the lens model has no inverse."""
    rays = calibration.unproject_pixels(pixels)
    errors_px = np.linalg.norm(calibration.project_normalized_points(rays) - pixels, axis=1)
    tolerance_px = max(_MAX_REPROJECTION_ERROR_PX, 0.005 * calibration.width)
    return np.where(errors_px[:, None] < tolerance_px, rays, _INVALID_RAY)


def compute_ray_map(calibration: CameraCalibration, grid_size: int) -> Array:
    """Return (x/z, y/z), float32 (grid_size, grid_size, 2), on a grid that spans the image."""
    image_size = np.array([calibration.width, calibration.height])
    # Unprojection is iterative, so it runs on a coarse grid with a margin and is interpolated.
    fractions = (make_pixel_grid(_RAY_GRID_SIZE + 2, _RAY_GRID_SIZE + 2) - 0.5) / _RAY_GRID_SIZE
    rays = _unproject_pixels(calibration, (fractions * image_size - 0.5).reshape(-1, 2))
    indices = (make_pixel_grid(grid_size, grid_size) + 0.5) * _RAY_GRID_SIZE / grid_size + 0.5
    coarse_map = rays.reshape(fractions.shape).astype(np.float32)
    return np.asarray(cv2.remap(coarse_map, indices.astype(np.float32), None, cv2.INTER_LINEAR))  # type: ignore[call-overload]


def _find_field_box(calibration: CameraCalibration, frame: Frame) -> tuple[Array, Array]:
    """Return the corner and extent, in multiples of 4, of the source pixels that `frame` spans."""
    image_size = np.array([calibration.width, calibration.height])
    bounds = np.zeros((2, 2), int)
    for axis in range(2):
        pixels = np.tile(calibration.K[:2, 2], (image_size[axis] // 4 + 1, 1))
        pixels[:, axis] = 4 * np.arange(len(pixels))
        frame_pixels = _unproject_pixels(calibration, pixels) * frame.camera.focal
        coordinates = frame_pixels[:, axis] + frame.camera.K[axis, 2]
        is_included = (coordinates >= 0) & (coordinates < frame.camera.size)
        is_included |= np.abs(pixels[:, axis] - calibration.K[axis, 2]) <= 8
        bounds[:, axis] = pixels[is_included, axis][[0, -1]]
    return bounds[0], bounds[1] - bounds[0]


class EndoscopeImageCropper:
    """Crops source images to the field stop, and blacks out what the frame's mask excludes."""

    def __init__(self) -> None:
        self._geometry_key: tuple[object, ...] = ()
        self._downscaler: ImageDownscaler
        self._calibration: CameraCalibration
        self._frame_pixels: Array  # for each cell of the mask grid, its pixel in the frame
        self._frame_mask: Array | None = None
        self._mask: Array

    def crop_image(
        self, raw_image: RawImage, calibration: CameraCalibration | None, frame: Frame
    ) -> EndoscopeImage:
        """`frame` is raw_image rectified, and `calibration` is what the rectifier used for it."""
        pixels = raw_image.pixels
        size = pixels.width, pixels.height
        if not (
            calibration and (calibration.width, calibration.height) == size and frame.mask.any()
        ):
            return EndoscopeImage.from_frame(frame)
        geometry_key = *get_calibration_key(calibration), pixels.format.name, frame.camera
        if geometry_key != self._geometry_key:
            self._geometry_key = geometry_key
            self._update_geometry(raw_image, calibration, frame)
        if self._frame_mask is None or not np.array_equal(frame.mask, self._frame_mask):
            self._update_mask(frame.mask)
        image = cv2.copyTo(self._downscaler(pixels), self._mask)
        return EndoscopeImage(np.asarray(image), self._calibration)

    def _update_geometry(
        self, raw_image: RawImage, calibration: CameraCalibration, frame: Frame
    ) -> None:
        corner, extent = _find_field_box(calibration, frame)
        ratio = min(1.0, VIDEO_SIZE_PX / extent.max())
        self._downscaler = ImageDownscaler(raw_image.pixels, corner, extent, ratio)
        scale = self._downscaler.scale
        self._calibration = crop_calibration(calibration, corner, scale, np.rint(extent * scale))
        rays = compute_ray_map(self._calibration, _MASK_GRID_SIZE)
        self._frame_pixels = (rays * frame.camera.focal + frame.camera.K[:2, 2]).astype(np.float32)
        self._frame_mask = None

    def _update_mask(self, frame_mask: Array) -> None:
        self._frame_mask = frame_mask
        coverage: Array = _trim_mask(frame_mask)
        coverage = cv2.remap(coverage, self._frame_pixels, None, cv2.INTER_LINEAR)  # type: ignore[call-overload]
        size = self._calibration.width, self._calibration.height
        coverage = cv2.blur(coverage, (5, 5), borderType=cv2.BORDER_CONSTANT)
        self._mask = (cv2.resize(coverage, size) > 127).view(np.uint8)
