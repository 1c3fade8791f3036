"""overlay.mp4: the navigation display as H.264, with each frame at its own timestamp."""

import logging
from fractions import Fraction
from pathlib import Path
from typing import Self

import av
import cv2

from endo_nav.runtime.arrays import Array
from endo_nav.visualization.display import DISPLAY_HEIGHT_PX, DISPLAY_WIDTH_PX

logger = logging.getLogger(__name__)

VIDEO_FILE = "overlay.mp4"
_TICKS_PER_SECOND = 90_000
_MAX_GAP_TICKS = 10 * _TICKS_PER_SECOND
_NOMINAL_FPS = 30
# Fragments keep the file playable up to the last keyframe if the process is killed.
_CONTAINER_OPTIONS = {"movflags": "frag_keyframe+empty_moov+default_base_moof"}
_ENCODER_OPTIONS = {
    "preset": "superfast",
    "tune": "zerolatency",
    "crf": "21",
    "g": "60",
    "threads": "1",
    "colorspace": "smpte170m",  # OpenCV converts to YUV with the BT.601 matrix
}


class DisplayVideoWriter:
    """After a failed write it sets `error` and ignores further frames, so navigation continues."""

    def __init__(self, path: Path) -> None:
        self.error = ""
        self._path = path
        self._container = av.open(f"file:{path}", "w", "mp4", _CONTAINER_OPTIONS)
        self._stream = self._container.add_stream("libx264", _NOMINAL_FPS, _ENCODER_OPTIONS)
        self._stream.codec_context.width = DISPLAY_WIDTH_PX
        self._stream.codec_context.height = DISPLAY_HEIGHT_PX
        self._stream.codec_context.time_base = Fraction(1, _TICKS_PER_SECOND)
        self._previous_ticks: int | None = None
        self._presentation_ticks = 0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def add_frame(self, stamp_ns: int, display_image: Array) -> None:
        """The video starts at 0. A backward step, or a gap over 10 s, becomes one frame period."""
        if self.error:
            return
        ticks = stamp_ns * _TICKS_PER_SECOND // 10**9
        if self._previous_ticks is not None:
            step = ticks - self._previous_ticks
            is_valid = 0 < step <= _MAX_GAP_TICKS
            self._presentation_ticks += step if is_valid else _TICKS_PER_SECOND // _NOMINAL_FPS
        self._previous_ticks = ticks
        planes = cv2.cvtColor(display_image, cv2.COLOR_RGB2YUV_I420)
        frame = av.VideoFrame.from_ndarray(planes, "yuv420p")  # type: ignore[arg-type]
        frame.pts = self._presentation_ticks
        frame.time_base = Fraction(1, _TICKS_PER_SECOND)
        try:
            self._container.mux(self._stream.encode(frame))
        except av.FFmpegError as error:
            self._record_error(error)

    def close(self) -> None:
        try:
            with self._container:
                if self._previous_ticks is not None and not self.error:
                    self._container.mux(self._stream.encode(None))
        except av.FFmpegError as error:
            self._record_error(error)
        self._previous_ticks = None

    def _record_error(self, error: av.FFmpegError) -> None:
        if not self.error:
            self.error = f"{self._path.name} is incomplete: {error.strerror}"
            logger.warning("%s", self.error)
