"""Selection of a V4L2 device's pixel format and frame rate.

FFmpeg takes the first format of its own table that the device accepts, and that table starts with
raw formats, which USB 2.0 carries at only a few frames per second in HD.
"""

import fcntl
import logging
import os
import struct
from collections.abc import Iterator
from dataclasses import dataclass
from fractions import Fraction
from itertools import count

from endo_nav.runtime.errors import InputError

logger = logging.getLogger(__name__)

# FFmpeg's name for each V4L2 format. The order breaks ties: raw formats need no decoding.
_FORMAT_NAMES = {
    "YUYV": "yuyv422",
    "UYVY": "uyvy422",
    "NV12": "nv12",
    "YU12": "yuv420p",
    "422P": "yuv422p",
    "BGR3": "bgr24",
    "RGB3": "rgb24",
    "MJPG": "mjpeg",
    "JPEG": "mjpeg",
    "H264": "h264",
}
_GRAY_FORMAT_NAMES = {"GREY": "gray", "Y16 ": "gray16le"}
# struct v4l2_frmivalenum: index, pixel_format, width, height, type, a union of one interval or
# (min, max, step), and two reserved words.
_FRAME_INTERVAL = struct.Struct("=I4s3I6I8x")
_VIDIOC_ENUM_FRAMEINTERVALS = 0xC000564B | _FRAME_INTERVAL.size << 16
_DISCRETE_INTERVAL_TYPE = 1


@dataclass(frozen=True)
class CaptureMode:
    """A pixel format with a range of frame rates. A discrete rate has equal limits."""

    fourcc: str
    min_fps: Fraction
    max_fps: Fraction


def _enumerate_modes(
    descriptor: int, fourcc: str, width: int, height: int
) -> Iterator[CaptureMode]:
    for index in count():
        request = _FRAME_INTERVAL.pack(index, fourcc.encode(), width, height, 0, 0, 0, 0, 0, 0, 0)
        try:
            reply = fcntl.ioctl(descriptor, _VIDIOC_ENUM_FRAMEINTERVALS, request)
        except OSError:  # EINVAL ends the list, or rejects the format or the size.
            return
        interval_type, *terms = _FRAME_INTERVAL.unpack(reply)[4:9]
        if interval_type == _DISCRETE_INTERVAL_TYPE:
            terms[2:] = terms[:2]
        if all(terms):
            yield CaptureMode(fourcc, Fraction(terms[3], terms[2]), Fraction(terms[1], terms[0]))


def list_capture_modes(device: str, width: int, height: int) -> list[CaptureMode]:
    """Return the modes at this size. Gray ones are listed only if there is no color one."""
    descriptor = os.open(device, os.O_RDWR | os.O_NONBLOCK)
    try:
        color_modes, gray_modes = (
            [mode for name in names for mode in _enumerate_modes(descriptor, name, width, height)]
            for names in (_FORMAT_NAMES, _GRAY_FORMAT_NAMES)
        )
    finally:
        os.close(descriptor)
    return color_modes or gray_modes


def select_capture_options(
    modes: list[CaptureMode], capture_format: str, capture_fps: float
) -> dict[str, str]:
    """Return FFmpeg's options for the fastest of `modes` that matches the two settings."""
    format_names = _FORMAT_NAMES | _GRAY_FORMAT_NAMES
    requested_name = format_names.get(capture_format.upper().ljust(4), capture_format.lower())
    if not modes:
        # The driver lists no rates at this size, so it chooses whatever is not set.
        options = {"input_format": requested_name} if requested_name else {}
        return options | ({"framerate": f"{capture_fps:g}"} if capture_fps else {})
    matching_modes = [
        mode
        for mode in modes
        if requested_name in ("", format_names[mode.fourcc])
        # The tolerance lets 30 match 29.97.
        and (not capture_fps or 0.99 * mode.min_fps <= capture_fps <= 1.01 * mode.max_fps)
    ]
    if not matching_modes:
        offers = ", ".join(f"{mode.fourcc} at {float(mode.max_fps):g} fps" for mode in modes)
        raise InputError(
            f"capture_format='{capture_format}' and capture_fps={capture_fps:g} match no mode of "
            f"the device at the calibrated size: it offers {offers}"
        )
    mode = matching_modes[0] if capture_fps else max(matching_modes, key=lambda mode: mode.max_fps)
    fps = mode.max_fps
    if capture_fps and mode.min_fps < mode.max_fps:
        fps = Fraction(capture_fps).limit_denominator(1001)
    logger.info("Capturing %s at %g fps", mode.fourcc, fps)
    return {"input_format": format_names[mode.fourcc], "framerate": str(fps)}
