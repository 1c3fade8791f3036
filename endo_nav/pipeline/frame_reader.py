"""Decodes and rectifies a recording ahead of tracking."""

import time
from collections.abc import Iterator
from dataclasses import dataclass

from endo_nav.geometry.camera import CameraCalibration
from endo_nav.geometry.frames import Frame
from endo_nav.ingest.raw_image import RawImage
from endo_nav.ingest.rectifier import Rectifier
from endo_nav.runtime.workers import prefetch_items

# Enough to keep decoding while tracking waits for a keyframe.
_PREFETCH_COUNT = 4


@dataclass(frozen=True)
class SourceFrame:
    """A rectified frame, with what it was made from."""

    frame: Frame
    raw_image: RawImage
    calibration: CameraCalibration | None  # of raw_image, as the rectifier used it
    arrival_time_ns: int  # wall clock, when its decoding began


def read_source_frames(images: Iterator[RawImage], rectifier: Rectifier) -> Iterator[SourceFrame]:
    """Yield a frame for each of `images`, which one thread decodes and another rectifies."""

    def decode_images() -> Iterator[tuple[RawImage, int]]:
        arrival_time_ns = time.time_ns()
        for raw_image in images:
            yield raw_image, arrival_time_ns
            arrival_time_ns = time.time_ns()

    def rectify_images() -> Iterator[SourceFrame]:
        for raw_image, arrival_time_ns in prefetch_items(decode_images(), _PREFETCH_COUNT):
            frame = rectifier(raw_image)
            yield SourceFrame(frame, raw_image, rectifier.source_calibration, arrival_time_ns)

    return prefetch_items(rectify_images(), _PREFETCH_COUNT)
