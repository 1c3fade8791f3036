"""Validation of the arrays that a program passes to `Navigator.process_frame`."""

import numbers

import av
import numpy as np

from endo_nav.geometry.camera import CameraCalibration
from endo_nav.ingest.raw_image import RawImage, validate_image_size
from endo_nav.runtime.arrays import Array
from endo_nav.runtime.errors import InputError


def make_raw_image(
    image: Array, stamp_ns: int, depth: Array | None, calibration: CameraCalibration | None
) -> RawImage:
    """Wrap an RGB `image` and its optional `depth` in metres. Raises InputError if malformed."""
    if calibration is None:
        raise InputError("process_frame needs a calibration: create the Navigator with camera")
    if not isinstance(stamp_ns, numbers.Integral) or not -(2**63) <= stamp_ns < 2**63:
        raise InputError(f"stamp_ns is {stamp_ns!r}: it must be a 64-bit integer of nanoseconds")
    image = np.asarray(image)
    if image.dtype != np.uint8 or image.shape[2:] != (3,):
        raise InputError(
            f"image has shape {image.shape} and dtype {image.dtype}: "
            "it must be (height, width, 3) uint8 RGB"
        )
    validate_image_size(image.shape[1], image.shape[0])
    if depth is not None:
        depth = np.asarray(depth)
        if depth.dtype.kind != "f" or depth.shape != image.shape[:2]:
            raise InputError(
                f"depth has shape {depth.shape} and dtype {depth.dtype}: "
                f"it must be {image.shape[:2]} floating-point metres"
            )
        depth = depth.astype(np.float32)
    pixels = av.VideoFrame.from_ndarray(np.ascontiguousarray(image), "rgb24")
    return RawImage(int(stamp_ns), pixels, depth, calibration=calibration)
