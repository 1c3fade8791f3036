"""Images from a V4L2 device or a network stream, which is reopened after it drops out."""

import logging
import time
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import replace

import av
from av.container import InputContainer

from endo_nav.config.settings import Settings
from endo_nav.geometry.camera import CameraCalibration
from endo_nav.ingest.raw_image import ImageSource, RawImage
from endo_nav.ingest.srt import relay_srt_stream
from endo_nav.ingest.v4l2 import list_capture_modes, select_capture_options
from endo_nav.ingest.video import decode_container_images
from endo_nav.runtime.errors import InputError
from endo_nav.runtime.logs import redact_text

logger = logging.getLogger(__name__)

STREAM_SCHEMES = ("rtsp", "rtsps", "rtmp", "rtp", "udp", "tcp", "srt", "http", "https")
_OPEN_TIMEOUT_S = 8.0
_READ_TIMEOUT_S = 2.0
_RETRY_INTERVAL_S = 0.3
_MAX_LAG_NS = 2_000_000_000


def _connect_source(
    address: str, calibration: CameraCalibration, settings: Settings
) -> tuple[InputContainer, ExitStack]:
    """Return the container, and the stack that closes it and its relay."""
    timeouts_s = (_OPEN_TIMEOUT_S, _READ_TIMEOUT_S)
    url = address
    format_name = None
    options = {"flags": "low_delay", "analyzeduration": "500000"}
    with ExitStack() as stack:
        try:
            if address.startswith("/dev/"):
                format_name = "v4l2"
                modes = list_capture_modes(address, calibration.width, calibration.height)
                options = select_capture_options(
                    modes, settings.capture_format, settings.capture_fps
                )
                options["video_size"] = f"{calibration.width}x{calibration.height}"
            elif address.startswith("srt://"):
                format_name = "mpegts"
                url = stack.enter_context(relay_srt_stream(address, *timeouts_s))
            container = av.open(url, "r", format_name, options, timeout=timeouts_s)
        except (av.FFmpegError, OSError) as error:
            # Not chained, since FFmpeg's message holds the address with its password.
            raise InputError(f"cannot open {format_address(address)}: {error.strerror}") from None
        stack.enter_context(container)
        if not container.streams.video:
            raise InputError(f"{format_address(address)} holds no video")
        return container, stack.pop_all()


def format_address(address: str) -> str:
    """Name a device, or a stream by its host only: its path can hold a stream key."""
    scheme, separator, remainder = redact_text(address).partition("://")
    if not separator:
        return scheme
    return f"the {scheme} stream at {remainder.partition('/')[0].partition('?')[0]}"


def _convert_to_wall_clock(images: Iterator[RawImage]) -> Iterator[RawImage]:
    """Keep the source's intervals, with the offset of the image that had the least delay."""
    offset_ns = None
    for image in images:
        delay_ns = time.time_ns() - image.stamp_ns
        if offset_ns is None or not offset_ns < delay_ns < offset_ns + _MAX_LAG_NS:
            offset_ns = delay_ns
        yield replace(image, stamp_ns=image.stamp_ns + offset_ns)


def open_device(
    address: str, calibration: CameraCalibration, settings: Settings | None = None
) -> ImageSource:
    """Open a live source. Only a failure of the first connection raises `InputError`."""
    capture_settings = settings or Settings()
    first_connection = _connect_source(address, calibration, capture_settings)

    def iterate_images() -> Iterator[RawImage]:
        container, stack = first_connection
        while True:
            try:
                with stack:
                    images = decode_container_images(container, [], calibration)
                    yield from _convert_to_wall_clock(images)
            except (av.FFmpegError, IndexError) as error:
                logger.debug("Reading failed with %s", type(error).__name__)
            logger.warning("Reopening %s, which has dropped out", format_address(address))
            container, stack = reconnect_source()

    def reconnect_source() -> tuple[InputContainer, ExitStack]:
        while True:
            time.sleep(_RETRY_INTERVAL_S)
            try:
                return _connect_source(address, calibration, capture_settings)
            except InputError as error:
                logger.debug("%s", error)

    return ImageSource(iterate_images(), is_live=True, description=format_address(address))
