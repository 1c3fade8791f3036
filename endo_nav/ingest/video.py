"""Images from a video container, and from a recording that is split over several files."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from fractions import Fraction
from pathlib import Path

import av
from av.container import InputContainer

from endo_nav.geometry.camera import CameraCalibration
from endo_nav.geometry.frames import SECOND_NS
from endo_nav.ingest.display_geometry import DisplayTransform
from endo_nav.ingest.raw_image import (
    MAX_PIXELS,
    ImageSource,
    RawImage,
    build_filter_graph,
    validate_image_size,
)
from endo_nav.runtime.errors import InputError
from endo_nav.runtime.process import count_cores

VIDEO_SUFFIXES = (
    *(".mp4", ".m4v", ".mov", ".mkv", ".webm", ".avi", ".wmv", ".asf", ".flv", ".mxf"),
    *(".ts", ".mts", ".m2ts", ".mpg", ".mpeg", ".vob", ".dcm"),
)
# With only the file protocol, a playlist cannot reach the network.
CONTAINER_OPTIONS = {"protocol_whitelist": "file", "max_pixels": str(2 * MAX_PIXELS)}
DEFAULT_FRAME_RATE = 30
_TRUNCATION_TOLERANCE_S = 1.0
_MAX_DECODER_THREAD_COUNT = 4


def _deinterlace_frames(frames: Iterator[av.VideoFrame]) -> Iterator[av.VideoFrame]:
    """Yield each field of interlaced video as a whole frame at its own time."""
    graph = None
    for frame in frames:
        if graph is None and not frame.interlaced_frame:
            yield frame
            continue
        graph = graph or build_filter_graph(frame, ("bwdif", "mode=send_field:deint=interlaced"))
        graph.vpush(frame)
        with suppress(BlockingIOError):
            while True:
                yield graph.vpull()
    if graph is not None:
        graph.vpush(None)
        with suppress(EOFError):
            while True:
                yield graph.vpull()


def _validate_duration(container: InputContainer, end_times_s: dict[int, float]) -> None:
    """Refuse a file whose packets end before its header's duration."""
    stream = container.streams.video[0]
    if stream.duration and stream.time_base:
        duration_s = float(stream.duration * stream.time_base)
        start_s = float((stream.start_time or 0) * stream.time_base)
        end_s = end_times_s.get(stream.index, start_s) - start_s
    else:
        # The container's duration is that of its longest stream, which can be the audio.
        duration_s = (container.duration or 0) / av.time_base
        end_s = max(end_times_s.values(), default=0)
    if end_times_s and end_s < duration_s - _TRUNCATION_TOLERANCE_S:
        raise InputError(f"it is incomplete: it ends after {end_s:.1f} s of {duration_s:.1f} s")


def _decode_frames(
    container: InputContainer, warnings: list[str], end_times_s: dict[int, float]
) -> Iterator[av.VideoFrame]:
    """Decode the first video stream, and record the end time of every stream by its index."""
    video_index = container.streams.video[0].index
    damaged_count = 0
    for packet in container.demux():
        index = packet.stream_index
        if packet.time_base and (stamp := packet.dts if packet.pts is None else packet.pts):
            end_s = float((stamp + (packet.duration or 0)) * packet.time_base)
            end_times_s[index] = max(end_times_s.get(index, end_s), end_s)
        if index != video_index:
            continue
        try:
            yield from (frame for frame in packet.decode() if isinstance(frame, av.VideoFrame))
        except av.InvalidDataError:
            damaged_count += 1
    if damaged_count:
        warnings.append(f"{damaged_count} damaged frames could not be decoded")


def decode_container_images(
    container: InputContainer,
    warnings: list[str],
    calibration: CameraCalibration | None = None,
    validate_end: bool = False,
) -> Iterator[RawImage]:
    """Yield the displayed images, timed from the first one, and close `container`.

    With `validate_end`, a container that ends before its stated duration raises `InputError`.
    """
    stream = container.streams.video[0]
    period = 1 / Fraction(str(stream.guessed_rate or DEFAULT_FRAME_RATE))
    aspect_ratio = stream.sample_aspect_ratio
    transform = DisplayTransform(Fraction(str(aspect_ratio or 1)), calibration)
    end_times_s: dict[int, float] = {}
    start = None
    with container:
        frames = _deinterlace_frames(_decode_frames(container, warnings, end_times_s))
        for index, frame in enumerate(frames):
            time = index * period
            if frame.pts is not None and frame.time_base is not None:
                time = frame.pts * frame.time_base
            start = time if start is None else start
            # A coarse time base, such as Matroska's millisecond, must not jitter a constant rate.
            nominal_time = start + round((time - start) / period) * period
            if abs(nominal_time - time) <= Fraction(1, 1000):
                time = nominal_time
            invalid_reason = "the image is damaged" if frame.is_corrupt else ""
            stamp_ns = round((time - start) * SECOND_NS)
            yield RawImage(stamp_ns, transform(frame), invalid_reason=invalid_reason)
        if start is None and validate_end:
            raise InputError("it is incomplete: it holds no image")
        if validate_end:
            _validate_duration(container, end_times_s)


def select_decoder_thread_count(pixel_count: int, core_count: int) -> int:
    """Give 1080p half of the cores, and other sizes a number in proportion to their pixels.

    One core is left to tracking and mapping, which a decoder at real-time priority would starve.
    """
    thread_count = round(core_count / 2 * pixel_count / (1920 * 1080))
    return max(min(thread_count, core_count - 1, _MAX_DECODER_THREAD_COUNT), 1)


def open_container(
    path: Path, container: InputContainer, calibration: CameraCalibration | None
) -> ImageSource:
    """Return the first video stream of `container`. Error messages name `path`."""
    if not container.streams.video or container.streams.video[0].codec_context is None:
        raise InputError(f"{path} holds no video that can be decoded")
    stream = container.streams.video[0]
    end_offsets = [entry.pos + entry.size for entry in stream.index_entries[-8:]]
    if max(end_offsets, default=0) > path.stat().st_size:
        raise InputError(f"{path} is incomplete: it is shorter than its index states")
    codec = stream.codec_context
    try:
        validate_image_size(codec.width, codec.height)
    except InputError as error:
        raise InputError(f"{path}: {error}") from error
    # Frame threads decode ahead, which a file allows and a live source does not.
    codec.thread_type = "AUTO"
    codec.thread_count = select_decoder_thread_count(codec.width * codec.height, count_cores())
    warnings: list[str] = []

    def iterate_images() -> Iterator[RawImage]:
        try:
            yield from decode_container_images(container, warnings, calibration, validate_end=True)
        except av.FFmpegError as error:
            raise InputError(f"{path} is incomplete or damaged: {error.strerror}") from error
        except InputError as error:
            raise InputError(f"{path}: {error}") from error

    description = f"{codec.name} video, stored as {codec.width}x{codec.height}"
    return ImageSource(iterate_images(), stream.frames or None, False, warnings, description)


def open_video(path: Path, calibration: CameraCalibration | None = None) -> ImageSource:
    try:
        # The prefix keeps a name with a colon from being read as a URL.
        container = av.open(f"file:{path}", options=CONTAINER_OPTIONS)
    except av.FFmpegError as error:
        raise InputError(f"{path} is incomplete or not a video: {error.strerror}") from error
    return open_container(path, container, calibration)


def concatenate_parts(paths: list[Path], open_part: Callable[[Path], ImageSource]) -> ImageSource:
    """Play `paths` in order. Each part starts one frame interval after the previous one's end."""
    # Every part is opened once now, so that a damaged one is refused before any tracking.
    image_counts = [open_part(path).image_count or 0 for path in paths]
    warnings: list[str] = []

    def iterate_images() -> Iterator[RawImage]:
        offset_ns = 0
        interval_ns = SECOND_NS / DEFAULT_FRAME_RATE
        for path in paths:
            part = open_part(path)
            last_stamp_ns = 0
            for index, image in enumerate(part.images):
                last_stamp_ns = image.stamp_ns
                interval_ns = last_stamp_ns / index if index else interval_ns
                yield replace(image, stamp_ns=offset_ns + last_stamp_ns)
            offset_ns += round(last_stamp_ns + interval_ns)
            warnings.extend(part.warnings)

    image_count = sum(image_counts) if all(image_counts) else None
    description = f"video in {len(paths)} files, from {paths[0].name} to {paths[-1].name}"
    return ImageSource(iterate_images(), image_count, False, warnings, description)
