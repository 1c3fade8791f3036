"""A rig camera's image, with its distortion as a lookup table so that no image is undistorted."""

from dataclasses import dataclass

import cv2
import numpy as np

from endo_nav.geometry.camera import CameraCalibration, PinholeCamera
from endo_nav.runtime.arrays import Array
from endo_nav.runtime.jit import jit_inline

_TABLE_FOCAL = 128.0
_TABLE_SIZE = 512
_TABLE_CENTER = (_TABLE_SIZE - 1) / 2
_TABLE_CAMERA = PinholeCamera(_TABLE_FOCAL, _TABLE_CENTER, _TABLE_CENTER, _TABLE_SIZE)
_IMAGE_MARGIN_PX = 20


class ProjectionTable:
    """The distorted pixel of each ray on a regular grid; NaN for a ray outside the image."""

    def __init__(self, calibration: CameraCalibration) -> None:
        self.calibration = calibration
        self.focal_length_px = float(calibration.K[0, 0])
        table = calibration.compute_rectification_map(_TABLE_CAMERA)
        upper_bounds = (calibration.width + _IMAGE_MARGIN_PX, calibration.height + _IMAGE_MARGIN_PX)
        valid_mask = (
            calibration.compute_valid_distortion_mask(table, _TABLE_CAMERA)
            & (table > -_IMAGE_MARGIN_PX).all(-1)
            & (table < upper_bounds).all(-1)
        )
        self.table = np.where(valid_mask[..., None], table, np.float32(np.nan))

    def warp_table(self, H_camera_grid: Array, size_px: int) -> Array:
        """Return the image pixel (size_px, size_px, 2) of each pixel of a square grid.

        H_camera_grid (3, 3) maps a grid pixel to its ray. Rays outside the image give -1.
        """
        pixels = cv2.warpPerspective(
            self.table,
            _TABLE_CAMERA.K @ H_camera_grid,
            (size_px, size_px),
            flags=cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP,
            borderValue=(np.nan, np.nan),
        )
        return np.asarray(np.nan_to_num(pixels, nan=-1))


@jit_inline
def project_ray(table: Array, x: float, y: float) -> tuple[float, float]:
    """Return the pixel of the ray (x, y, 1), interpolated in a ProjectionTable's table."""
    a = _TABLE_FOCAL * x + _TABLE_CENTER
    b = _TABLE_FOCAL * y + _TABLE_CENTER
    if not (0 <= a < _TABLE_SIZE - 1 and 0 <= b < _TABLE_SIZE - 1):
        return np.nan, np.nan
    i = int(a)
    j = int(b)
    s = a - i
    t = b - j
    w00 = (1 - s) * (1 - t)
    w01 = s * (1 - t)
    w10 = (1 - s) * t
    w11 = s * t
    u = (
        w00 * table[j, i, 0]
        + w01 * table[j, i + 1, 0]
        + w10 * table[j + 1, i, 0]
        + w11 * table[j + 1, i + 1, 0]
    )
    v = (
        w00 * table[j, i, 1]
        + w01 * table[j, i + 1, 1]
        + w10 * table[j + 1, i, 1]
        + w11 * table[j + 1, i + 1, 1]
    )
    return u, v


@dataclass(frozen=True)
class CameraView:
    name: str
    projection: ProjectionTable
    T_camera_rig: Array
    image: Array  # (height, width, 3) uint8 RGB
    delay_s: float = 0.0  # the image's time minus the time that poses are estimated for
    valid_mask: Array | None = None  # (height, width): the endoscope's field of view

    @property
    def camera_center(self) -> Array:
        return -self.T_camera_rig[:3, :3].T @ self.T_camera_rig[:3, 3]
