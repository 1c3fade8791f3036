"""Decoding of ROS image messages, whether rclpy delivered them or a bag held them."""

import re
import struct
from collections import deque
from collections.abc import Iterator
from dataclasses import replace
from functools import cache
from typing import Any

import av
import cv2
import numpy as np

from endo_nav.geometry.camera import CameraCalibration
from endo_nav.geometry.frames import SECOND_NS
from endo_nav.ingest.raw_image import (
    DEPTH_SYNC_TOLERANCE_NS,
    RawImage,
    decode_image_array,
    decode_image_frame,
    validate_image_size,
)
from endo_nav.io.calibration import make_calibration, make_rectified_calibration
from endo_nav.runtime.arrays import Array
from endo_nav.runtime.errors import InputError

IMAGE_TYPE = "sensor_msgs/msg/Image"
COMPRESSED_TYPE = "sensor_msgs/msg/CompressedImage"
INFO_TYPE = "sensor_msgs/msg/CameraInfo"
_MAX_QUEUE_SIZE = 10

# A ROS encoding's FFmpeg format without its byte order, and its bytes per pixel.
_ENCODINGS = {
    "rgb8": ("rgb24", 3),
    "bgr8": ("bgr24", 3),
    "8UC3": ("bgr24", 3),
    "rgba8": ("rgba", 4),
    "bgra8": ("bgra", 4),
    "mono8": ("gray", 1),
    "8UC1": ("gray", 1),
    "mono16": ("gray16", 2),
    "rgb16": ("rgb48", 6),
    "bgr16": ("bgr48", 6),
    "yuv422": ("uyvy422", 2),
    "uyvy": ("uyvy422", 2),
    "yuv422_yuy2": ("yuyv422", 2),
    "yuyv": ("yuyv422", 2),
} | {
    f"bayer_{pattern}{bit_count}": (f"bayer_{pattern}{bit_count}", bit_count // 8)
    for pattern in ("rggb", "bggr", "gbrg", "grbg")
    for bit_count in (8, 16)
}
# A depth encoding's NumPy type and its unit in meters.
_DEPTH_ENCODINGS = {"16UC1": ("u2", 0.001), "mono16": ("u2", 0.001), "32FC1": ("f4", 1.0)}
# compressed_depth_image_transport's ConfigHeader: a format and two quantization parameters.
_COMPRESSED_DEPTH_HEADER = struct.Struct("<iff")


@cache
def load_typestore() -> Any:
    """Return rosbags' message types. They are loaded only for a bag or a topic."""
    from rosbags.typesys import Stores, get_typestore

    return get_typestore(Stores.ROS2_JAZZY)


def get_stamp_ns(message: Any) -> int:
    return int(message.header.stamp.sec) * SECOND_NS + int(message.header.stamp.nanosec)


def set_stamp_ns(message: Any, stamp_ns: int) -> None:
    message.header.stamp.sec, message.header.stamp.nanosec = divmod(stamp_ns, SECOND_NS)


def remove_transport_suffix(topic: str) -> str:
    """Return the base topic of an image_transport topic."""
    return topic.removesuffix("/compressed").removesuffix("/compressedDepth")


def get_camera_info_topic(image_topic: str) -> str:
    """Return the CameraInfo topic, which is a sibling of the base image topic."""
    namespace, slash, _ = remove_transport_suffix(image_topic).rpartition("/")
    return f"{namespace}{slash}camera_info"


def is_rectified_topic(image_topic: str) -> bool:
    """Return whether the name marks rectified images, as `image_rect_color` does."""
    words = set(re.split(r"[/_]", image_topic.lower()))
    return not words.isdisjoint({"rect", "rectified", "undistorted"})


def get_image_rows(message: Any, bytes_per_pixel: int) -> Array:
    """Return an Image's bytes, (height, width * bytes_per_pixel), without row padding."""
    data = np.frombuffer(message.data, np.uint8)
    row_size = message.width * bytes_per_pixel
    if message.step < row_size or len(data) < message.step * message.height:
        raise InputError(
            f"a {message.width}x{message.height} {message.encoding} image has step "
            f"{message.step} and {len(data)} bytes, which is too few"
        )
    return data[: message.step * message.height].reshape(message.height, message.step)[:, :row_size]


def _convert_rows(rows: Array, encoding: str, is_big_endian: bool) -> av.VideoFrame:
    """Wrap (height, row size) bytes as a frame. A Bayer mosaic is converted to RGB."""
    format_name, bytes_per_pixel = _ENCODINGS[encoding]
    if encoding.endswith("16"):
        format_name += "be" if is_big_endian else "le"
    height, row_size = rows.shape
    frame = av.VideoFrame(row_size // bytes_per_pixel, height, format_name)
    plane = np.frombuffer(frame.planes[0], np.uint8)  # type: ignore[call-overload]
    plane.reshape(height, -1)[:, :row_size] = rows
    if not encoding.startswith("bayer"):
        return frame
    if frame.width % 2 or height % 2:
        raise InputError(f"a Bayer image of {frame.width}x{height} has an odd side")
    return frame.reformat(format="rgb24", threads=1)


def _decode_compressed_image(message: Any) -> av.VideoFrame:
    name = f"a compressed image with the format '{message.format[:60]}'"
    # The format reads "ENCODING; CODEC compressed [STORED_ENCODING]".
    if pattern := re.match(r"\s*(bayer_(?:rggb|bggr|gbrg|grbg))", message.format):
        mosaic = decode_image_array(bytes(message.data), name, cv2.IMREAD_UNCHANGED)
        # With three channels, the publisher has already demosaiced it.
        if mosaic.ndim == 2 and mosaic.dtype in (np.uint8, np.uint16):
            return _convert_rows(mosaic.view(np.uint8), f"{pattern[1]}{8 * mosaic.itemsize}", False)
    return decode_image_frame(bytes(message.data), name)


def decode_image_message(message: Any) -> av.VideoFrame:
    """Decode an Image or a CompressedImage."""
    if hasattr(message, "format"):
        return _decode_compressed_image(message)
    if message.encoding not in _ENCODINGS:
        raise InputError(
            f"the image encoding '{message.encoding}' is not one of {', '.join(_ENCODINGS)}"
        )
    validate_image_size(message.width, message.height)
    rows = get_image_rows(message, _ENCODINGS[message.encoding][1])
    return _convert_rows(rows, message.encoding, message.is_bigendian)


def _decode_compressed_depth(message: Any) -> Array:
    """Decode the compressedDepth transport, or a 16-bit PNG of the compressed one, to meters."""
    content = bytes(message.data)
    has_header = "compressedDepth" in message.format
    if "rvl" in message.format:
        raise InputError("the depth topic uses RVL: set its transport's format to png")
    offset = _COMPRESSED_DEPTH_HEADER.size if has_header else 0
    name = f"a depth image with the format '{message.format[:60]}'"
    values = decode_image_array(content[offset:], name, cv2.IMREAD_UNCHANGED)
    if values.dtype != np.uint16 or values.ndim != 2:
        raise InputError(f"{name} is not a 16-bit gray image")
    if not (has_header and message.format.startswith("32FC1")):
        return values.astype(np.float32) * np.float32(0.001)
    # Floating-point depth is stored as quantized inverse depth, with 0 for none.
    _, scale, shift = _COMPRESSED_DEPTH_HEADER.unpack_from(content)
    with np.errstate(all="ignore"):
        return np.where(values > 0, np.float32(scale) / (values - np.float32(shift)), 0)


def decode_depth_message(message: Any) -> Array:
    """Return (height, width) float32 meters, with 0 where there is no depth."""
    if hasattr(message, "format"):
        depth = _decode_compressed_depth(message)
    elif message.encoding in _DEPTH_ENCODINGS:
        type_code, unit_m = _DEPTH_ENCODINGS[message.encoding]
        dtype = np.dtype((">" if message.is_bigendian else "<") + type_code)
        rows = np.ascontiguousarray(get_image_rows(message, dtype.itemsize))
        depth = rows.view(dtype).astype(np.float32) * np.float32(unit_m)
    else:
        raise InputError(f"the depth topic's encoding is {message.encoding}, not 16UC1 or 32FC1")
    return np.where(np.isfinite(depth) & (depth > 0), depth, 0)


def convert_camera_info(info: Any, image_topic: str = "") -> CameraCalibration:
    """Return the calibration of the images that are published on `image_topic`.

    A CameraInfo describes the whole sensor before rectification. This applies its projection
    matrix if the topic is rectified, then its region of interest, then its binning.
    """
    # ROS 1 spells these fields in capitals.
    K, distortion, projection = (
        np.array(getattr(info, name if hasattr(info, name) else name.upper()), float)
        for name in "kdp"
    )
    calibration = make_calibration(info.width, info.height, K, info.distortion_model, distortion)
    if is_rectified_topic(image_topic):
        calibration = make_rectified_calibration(calibration, projection)
    K = calibration.K.copy()
    size = np.array([info.width, info.height])
    roi = info.roi
    if roi.width and roi.height:
        if roi.x_offset + roi.width > info.width or roi.y_offset + roi.height > info.height:
            raise InputError(
                f"the CameraInfo's roi, {roi.width}x{roi.height} at ({roi.x_offset}, "
                f"{roi.y_offset}), exceeds its {info.width}x{info.height} image"
            )
        K[:2, 2] -= (roi.x_offset, roi.y_offset)
        size = np.array([roi.width, roi.height])
    # A binning of 0 means 1. A binned pixel's center is the center of its group.
    binning = np.maximum([info.binning_x, info.binning_y], 1)
    K[:2, 2] -= (binning - 1) / 2
    K[:2] /= binning[:, None]
    width, height = (size // binning).tolist()
    return replace(calibration, width=width, height=height, K=K)


class RgbdSynchronizer:
    """Pairs each image with the latest CameraInfo and the depth image nearest in time.

    An invalid first image raises `InputError`. A later one is only marked as invalid, since a
    stream may recover.
    """

    def __init__(
        self, require_camera_info: bool, require_depth: bool, image_topic: str = ""
    ) -> None:
        self._require_camera_info = require_camera_info
        self._image_topic = image_topic
        self.camera_info: Any = None
        self.image_messages: deque[Any] = deque()
        self.depth_messages: deque[Any] | None = None
        if require_depth:
            self.depth_messages = deque(maxlen=_MAX_QUEUE_SIZE)
        self._last_image: RawImage | None = None

    def pop_synchronized_images(self, end_of_stream: bool = False) -> Iterator[RawImage]:
        """Yield the queued images that have their CameraInfo and need not wait for depth."""
        while self.image_messages:
            message = self.image_messages[0]
            if self._require_camera_info and self.camera_info is None:
                if len(self.image_messages) > _MAX_QUEUE_SIZE:
                    self.image_messages.popleft()
                return
            can_wait = not end_of_stream and len(self.image_messages) < _MAX_QUEUE_SIZE
            if can_wait and self._is_depth_pending(get_stamp_ns(message)):
                return
            self.image_messages.popleft()
            try:
                image = self._convert_message(message)
                self._last_image = image
            except InputError as error:
                if self._last_image is None:
                    raise
                stamp_ns = get_stamp_ns(message)
                image = replace(self._last_image, stamp_ns=stamp_ns, invalid_reason=str(error))
            yield image

    def _is_depth_pending(self, stamp_ns: int) -> bool:
        if not self.depth_messages:
            return self.depth_messages is not None
        return get_stamp_ns(self.depth_messages[-1]) < stamp_ns - DEPTH_SYNC_TOLERANCE_NS // 2

    def _convert_message(self, message: Any) -> RawImage:
        stamp_ns = get_stamp_ns(message)
        pixels = decode_image_message(message)
        calibration = None
        if self.camera_info is not None:
            calibration = convert_camera_info(self.camera_info, self._image_topic)
        depth = self._find_depth(stamp_ns, pixels.width, pixels.height)
        return RawImage(stamp_ns, pixels, depth, calibration=calibration)

    def _find_depth(self, stamp_ns: int, width: int, height: int) -> Array | None:
        """Return the nearest depth image at the given size, or zeros if none is near enough."""
        if self.depth_messages is None:
            return None
        # A copy, since a subscription appends on another thread.
        messages = list(self.depth_messages)
        offsets_ns = [abs(get_stamp_ns(message) - stamp_ns) for message in messages]
        if not messages or min(offsets_ns) > DEPTH_SYNC_TOLERANCE_NS:
            return np.zeros((height, width), np.float32)
        depth = decode_depth_message(messages[offsets_ns.index(min(offsets_ns))])
        depth_height, depth_width = depth.shape
        if not depth.size or abs(depth_height * width / (depth_width * height) - 1) > 0.01:
            raise InputError(
                f"the depth image is {depth_width}x{depth_height}, "
                f"another shape than the color image's {width}x{height}"
            )
        return cv2.resize(depth, (width, height), interpolation=cv2.INTER_NEAREST_EXACT)
