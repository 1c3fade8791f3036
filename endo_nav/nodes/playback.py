"""Plays recordings in real time, as a camera would deliver them."""

import time
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from threading import Event
from typing import NamedTuple

from endo_nav.geometry.frames import SECOND_NS
from endo_nav.ingest.raw_image import RawImage

_SLOW_WARNING = "the recording could not be decoded in real time, so it was played more slowly"
_MAX_DROP_DURATION_NS = SECOND_NS // 4
_MAX_BUFFER_WAIT_NS = SECOND_NS // 200
_MAX_STAMP_GAP_NS = 60 * SECOND_NS
_MAX_FRAME_INTERVAL_NS = SECOND_NS // 30
_MIN_DATE_STAMP_NS = 10**6 * SECOND_NS  # a later stamp is a date, not a time into a video
_MAX_RIG_DELAY_NS = 2 * SECOND_NS // 5


class ImageArrival(NamedTuple):
    sequence_number: int  # counts dropped images too
    arrival_time_ns: int  # on the wall clock, before decoding
    image: RawImage


def _wait_until(stop: Event, time_ns: int) -> bool:
    """Sleep until `time_ns` on the wall clock. Returns False if `stop` was set."""
    return not stop.wait(max(time_ns - time.time_ns(), 0) / SECOND_NS)


class RecordingPlayer:
    """Yields each image when it is due, and drops those that are more than `max_delay_s` late."""

    def __init__(self, stop: Event, max_delay_s: float) -> None:
        self.stamp_offset_ns = 0  # converts a time into a video to a stamp on the wall clock
        self.image_count = 0  # including dropped ones
        self.warnings: list[str] = []
        self._stop = stop
        self._max_delay_ns = round(max_delay_s * SECOND_NS)

    def play_images(
        self, images: Iterable[RawImage], first_index: int = 0, is_buffered: bool = False
    ) -> Iterator[ImageArrival]:
        """Play `images` from `first_index`. The next one is decoded only when it is due.

        With `is_buffered`, they are decoded in advance, so a wait for one shows slow decoding.
        """
        start_time_ns = None  # when the stamp 0 is due
        previous_stamp_ns = 0
        drop_start_ns = 0  # when the present series of drops began; 0 if there is none
        request_time_ns = time.time_ns()
        for index, image in enumerate(images):
            is_buffer_empty = is_buffered and time.time_ns() - request_time_ns > _MAX_BUFFER_WAIT_NS
            self.image_count = index + 1
            if index < first_index:
                continue
            stamp_ns = image.stamp_ns
            if start_time_ns is None or not 0 <= stamp_ns - previous_stamp_ns < _MAX_STAMP_GAP_NS:
                start_time_ns = time.time_ns() - stamp_ns
                previous_stamp_ns = stamp_ns
                self.stamp_offset_ns = start_time_ns if stamp_ns < _MIN_DATE_STAMP_NS else 0
            if not _wait_until(self._stop, start_time_ns + stamp_ns):
                return
            now_ns = time.time_ns()
            delay_ns = now_ns - (start_time_ns + stamp_ns)
            is_late = delay_ns >= self._max_delay_ns
            drop_start_ns = (drop_start_ns or now_ns) if is_late else 0
            if is_late and (
                self.warnings or is_buffer_empty or now_ns - drop_start_ns > _MAX_DROP_DURATION_NS
            ):
                # A dropped image must still be decoded, so dropping will not catch up.
                start_time_ns += delay_ns
                drop_start_ns = 0
                self.warnings = [_SLOW_WARNING]
            due_time_ns = start_time_ns + stamp_ns
            if not drop_start_ns:
                yield ImageArrival(index, due_time_ns, image)
            interval_ns = min(stamp_ns - previous_stamp_ns, _MAX_FRAME_INTERVAL_NS)
            previous_stamp_ns = stamp_ns
            _wait_until(self._stop, due_time_ns + interval_ns)
            request_time_ns = time.time_ns()


@dataclass(frozen=True)
class PlaybackClock:
    """The clock of the endoscope's stream, as given by one of its frames."""

    arrival_time_ns: int
    stamp_ns: int
    stamp_offset_ns: int

    def wait_for_image(self, image: RawImage, stop: Event) -> RawImage | None:
        """Wait until an image of another camera's recording is due, and stamp it on this clock.

        Returns None if it is too late to use, or if `stop` was set.
        """
        stamp_ns = image.stamp_ns + self.stamp_offset_ns
        due_time_ns = self.arrival_time_ns + stamp_ns - self.stamp_ns
        if not _wait_until(stop, due_time_ns) or time.time_ns() - due_time_ns >= _MAX_RIG_DELAY_NS:
            return None
        return replace(image, stamp_ns=stamp_ns)
