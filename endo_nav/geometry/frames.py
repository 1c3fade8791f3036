"""The image and depth types that the stages exchange."""

from dataclasses import dataclass, field, replace

import cv2
import numpy as np

from endo_nav.geometry.camera import PinholeCamera
from endo_nav.geometry.lens import LensPrior
from endo_nav.runtime.arrays import Array

SECOND_NS = 1_000_000_000
_SENSOR_RELATIVE_SIGMA = 0.006


@dataclass(frozen=True)
class DepthMap:
    """Depth along z and its standard deviation. Both are (size, size), and 0 where invalid."""

    depth: Array
    sigma: Array
    camera: PinholeCamera
    is_metric: bool = False  # In meters; otherwise up to scale.

    def scale_depth(self, factor: float, dtype: type[np.floating] = np.float32) -> "DepthMap":
        """Return a copy with depth and sigma multiplied by factor and stored as dtype."""
        return replace(
            self,
            depth=np.multiply(self.depth, factor, dtype=np.float32).astype(dtype),
            sigma=np.multiply(self.sigma, factor, dtype=np.float32).astype(dtype),
        )


def make_sensor_depth_map(depth_m: Array, camera: PinholeCamera) -> DepthMap:
    """Wrap a depth sensor's image, which covers the field of view of camera at any resolution."""
    sigma_m = _SENSOR_RELATIVE_SIGMA * depth_m
    return DepthMap(depth_m, sigma_m, camera.resize_to(len(depth_m)), is_metric=True)


@dataclass(frozen=True)
class Frame:
    """A rectified, square crop of one input image."""

    stamp_ns: int
    image: Array  # (size, size, 3) uint8 RGB.
    mask: Array  # (size, size) bool: inside the field stop, and free of overlay text.
    camera: PinholeCamera
    sensor_depth: DepthMap | None = None
    invalid_reason: str = ""  # If not empty, why this frame must not get a pose.
    lens_prior: LensPrior = field(default_factory=LensPrior)

    @staticmethod
    def make_blank(stamp_ns: int, size: int, invalid_reason: str = "") -> "Frame":
        """Return a black frame without valid pixels."""
        return Frame(
            stamp_ns,
            np.zeros((size, size, 3), np.uint8),
            np.zeros((size, size), bool),
            PinholeCamera(1.0, 0.5, 0.5, 2).resize_to(size),
            invalid_reason=invalid_reason,
        )

    def get_kernel_arrays(self) -> tuple[Array, Array]:
        """Return the image and the mask in the memory layout that kernels are compiled for."""
        return np.require(self.image, None, ("C", "W")), np.require(self.mask, None, ("C", "W"))

    def resize_frame(self, size: int, interpolation: int = cv2.INTER_AREA) -> tuple[Array, Array]:
        """Return the image and the mask at size x size pixels."""
        shape = (size, size)
        mask = cv2.resize(self.mask.view(np.uint8), shape, interpolation=cv2.INTER_NEAREST_EXACT)
        return cv2.resize(self.image, shape, interpolation=interpolation), mask > 0
