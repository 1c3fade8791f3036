"""Video in a DICOM file: an MPEG stream, or one image per frame. No patient attribute is read."""

import io
import os
import weakref
from bisect import bisect_right
from collections.abc import Buffer, Iterator
from contextlib import contextmanager
from dataclasses import replace
from fractions import Fraction
from itertools import accumulate
from pathlib import Path
from typing import IO, TYPE_CHECKING

import av
import numpy as np

from endo_nav.geometry.camera import CameraCalibration
from endo_nav.geometry.frames import SECOND_NS
from endo_nav.ingest.display_geometry import DisplayTransform
from endo_nav.ingest.raw_image import ImageSource, RawImage, validate_image_size
from endo_nav.ingest.video import CONTAINER_OPTIONS, open_container
from endo_nav.io.dicom_files import get_decoder_options, read_dataset
from endo_nav.runtime.errors import InputError

if TYPE_CHECKING:
    from pydicom import Dataset

_PIXEL_DATA_HEADER_SIZE = 12
_ITEM_HEADER_SIZE = 8
_MAX_FRAME_COUNT = 2_000_000
_MAX_FRAME_INTERVAL_MS = 60_000
# Elementary streams have no timestamps of their own.
_ELEMENTARY_FORMATS = ("h264", "hevc", "mpegvideo")
_CONTAINER_FORMATS = ",".join([*_ELEMENTARY_FORMATS, "mov", "mpegts", "mpeg"])


class _FragmentReader(io.RawIOBase):
    """The fragments of encapsulated pixel data as one seekable file."""

    def __init__(self, file: IO[bytes]) -> None:
        """`file` is positioned at the PixelData attribute."""
        from pydicom.encaps import parse_basic_offsets, parse_fragments

        self._descriptor = os.dup(file.fileno())
        weakref.finalize(self, os.close, self._descriptor)
        file.seek(_PIXEL_DATA_HEADER_SIZE, os.SEEK_CUR)
        parse_basic_offsets(file)  # type: ignore[arg-type]
        self._file_offsets = [offset + _ITEM_HEADER_SIZE for offset in parse_fragments(file)[1]]  # type: ignore[arg-type]
        # Each fragment's length is the four bytes before it.
        lengths = [
            int.from_bytes(os.pread(self._descriptor, 4, offset - 4), "little")
            for offset in self._file_offsets
        ]
        if self._file_offsets[-1] + lengths[-1] > os.fstat(self._descriptor).st_size:
            raise InputError("it is incomplete: it is shorter than its pixel data")
        self._stream_offsets = [0, *accumulate(lengths)]
        self._position = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = max(0, (0, self._position, self._stream_offsets[-1])[whence] + offset)
        return self._position

    def readinto(self, buffer: Buffer) -> int:
        index = bisect_right(self._stream_offsets, self._position) - 1
        if index >= len(self._file_offsets):
            return 0
        view = memoryview(buffer)[: self._stream_offsets[index + 1] - self._position]
        file_offset = self._file_offsets[index] + self._position - self._stream_offsets[index]
        size = os.preadv(self._descriptor, [view], file_offset)
        self._position += size
        return size


@contextmanager
def _report_dicom_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise InputError(f"{path}: {error}") from None
    except Exception:  # pydicom raises many types, with attribute values in their messages.
        raise InputError(f"{path} is incomplete, or a DICOM video that cannot be decoded") from None


def _read_stamps_ns(dataset: "Dataset", frame_count: int) -> list[int] | None:
    """Return each frame's stamp from the Cine module, or None if the file states no timing."""
    rate = dataset.get("CineRate") or dataset.get("RecommendedDisplayFrameRate")
    if time_vector := dataset.get("FrameTimeVector"):
        intervals_ms = np.array(time_vector, float).ravel()[1:]
    elif frame_time_ms := dataset.get("FrameTime"):
        # FrameTime is rounded, as in 33.33; the rate is exact if the two agree.
        is_rounded = rate and abs(frame_time_ms - 1000 / rate) < 0.01
        intervals_ms = np.full(frame_count - 1, 1000 / rate if is_rounded else frame_time_ms)
    elif rate:
        intervals_ms = np.full(frame_count - 1, 1000 / rate)
    else:
        return None
    is_valid = (intervals_ms > 0) & (intervals_ms < _MAX_FRAME_INTERVAL_MS)
    if len(intervals_ms) != frame_count - 1 or not is_valid.all():
        raise InputError(
            f"FrameTime, FrameTimeVector or CineRate does not give {frame_count - 1} intervals "
            f"between 0 and {_MAX_FRAME_INTERVAL_MS} ms"
        )
    return [round(time_ms * 1e6) for time_ms in accumulate(intervals_ms.tolist(), initial=0.0)]


def _decode_frames(path: Path, dataset: "Dataset") -> Iterator[av.VideoFrame]:
    from pydicom.pixels.processing import apply_color_lut
    from pydicom.pixels.utils import iter_pixels

    for values in iter_pixels(path, **get_decoder_options(dataset)):
        bit_count = dataset.BitsStored
        if dataset.PhotometricInterpretation == "PALETTE COLOR":
            values = apply_color_lut(values, dataset)
            bit_count = 8 * values.itemsize
        pixels = (values >> max(bit_count - 8, 0)).astype(np.uint8)
        if dataset.PhotometricInterpretation == "MONOCHROME1":
            pixels = 255 - pixels
        yield av.VideoFrame.from_ndarray(pixels, "rgb24" if pixels.ndim == 3 else "gray")


def open_dicom_video(
    path: Path, default_fps: float, calibration: CameraCalibration | None = None
) -> ImageSource:
    """Open a multi-frame DICOM file. `default_fps` applies if it states no frame rate."""
    from pydicom.uid import MPEGTransferSyntaxes

    with _report_dicom_errors(path), path.open("rb") as file:
        dataset = read_dataset(file, stop_before_pixels=True)
        assert dataset is not None
        if dataset.get("Modality") in ("CT", "MR") or "Rows" not in dataset:
            raise InputError("it is DICOM, but not a video; give a CT with --ct")
        validate_image_size(dataset.Columns, dataset.Rows)
        frame_count = int(dataset.get("NumberOfFrames") or 1)
        if not 0 < frame_count <= _MAX_FRAME_COUNT:
            raise InputError(f"NumberOfFrames is {frame_count}, outside 1 to {_MAX_FRAME_COUNT}")
        stamps_ns = _read_stamps_ns(dataset, frame_count)
        # PixelAspectRatio gives the height first.
        pixel_height, pixel_width = map(int, dataset.get("PixelAspectRatio") or (1, 1))
        aspect_ratio = Fraction(pixel_width, pixel_height)
        syntax = dataset.file_meta.TransferSyntaxUID
        container = None
        if syntax in MPEGTransferSyntaxes:
            options = CONTAINER_OPTIONS | {"format_whitelist": _CONTAINER_FORMATS}
            container = av.open(_FragmentReader(file), "r", options=options)

    description = f"DICOM video ({syntax.name})"
    if container is not None:
        source = replace(open_container(path, container, calibration), description=description)
        if container.format.name not in _ELEMENTARY_FORMATS or not stamps_ns or frame_count < 2:
            return source
        # The stream can hold more images than NumberOfFrames, for example one for each field.
        scale = stamps_ns[-1] / (frame_count - 1) / SECOND_NS
        scale *= float(container.streams.video[0].guessed_rate or 1 / scale)
        images = (replace(image, stamp_ns=round(image.stamp_ns * scale)) for image in source.images)
        return replace(source, images=images, image_count=frame_count)

    warnings = []
    if stamps_ns is None:
        stamps_ns = [round(index * SECOND_NS / default_fps) for index in range(frame_count)]
        warnings.append(f"the video states no frame rate, so folder_fps={default_fps:g} is used")

    def iterate_images() -> Iterator[RawImage]:
        transform = DisplayTransform(aspect_ratio, calibration)
        with _report_dicom_errors(path):
            for stamp_ns, frame in zip(stamps_ns, _decode_frames(path, dataset), strict=True):
                yield RawImage(stamp_ns, transform(frame))

    return ImageSource(iterate_images(), frame_count, False, warnings, description)
