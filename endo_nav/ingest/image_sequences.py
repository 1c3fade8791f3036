"""Images from a directory of numbered files, or from an RGB-D directory in the TUM layout."""

import re
from collections.abc import Iterator
from decimal import Decimal
from pathlib import Path

import av
import cv2
import numpy as np
from PIL import ExifTags, Image

from endo_nav.geometry.frames import SECOND_NS
from endo_nav.ingest.display_geometry import (
    ORIENTATION_FILTERS,
    UPRIGHT,
    DisplayTransform,
    Orientation,
)
from endo_nav.ingest.file_series import compute_frame_indices, group_series, list_files
from endo_nav.ingest.raw_image import (
    DEPTH_SYNC_TOLERANCE_NS,
    ImageSource,
    RawImage,
    decode_image_array,
    decode_image_frame,
)
from endo_nav.io.files import decode_text, prefix_errors, read_small_file
from endo_nav.runtime.errors import InputError

IMAGE_SUFFIXES = (".png", ".jpg", ".jpeg", ".bmp", ".tif", ".tiff", ".pgm", ".ppm", ".webp")
_TUM_UNITS_PER_METER = 5000
_MAX_IMAGE_SIZE_MB = 256
_MAX_LISTING_SIZE_MB = 64
_MAX_STAMP_S = 4 * 10**9
# Words in the names of the per-frame annotations that data sets keep beside their images.
_ANNOTATION_WORDS = re.compile(
    r"depth|disp|mask|occlusion|normal|flow|label|seg|conf|thumb|(?<![a-z])gt(?![a-z])"
)


def _read_image(path: Path) -> av.VideoFrame:
    return decode_image_frame(read_small_file(path, _MAX_IMAGE_SIZE_MB), path)


def _read_exif_orientation(path: Path) -> Orientation:
    try:
        with Image.open(path, formats=["JPEG", "PNG", "WEBP"]) as image:
            # The base class's method reads the header only; PNG's own would decode the image.
            value = Image.Image.getexif(image).get(ExifTags.Base.Orientation, 1)
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError):
        return UPRIGHT  # Another format, or a damaged file that decoding will report.
    return dict(enumerate(ORIENTATION_FILTERS, 1)).get(value, UPRIGHT)


def _select_color_series(directory: Path) -> tuple[list[Path], list[str]]:
    """Return the files of the one series of color images, and the names of the other series."""
    series = group_series(list_files(directory, IMAGE_SUFFIXES))
    if not series:
        raise InputError(f"{directory} holds no images, no video, no rgb.txt and no bag")
    word_counts = {name: len(_ANNOTATION_WORDS.findall(name)) for name in series}
    names = [name for name in series if len(series[name]) > 1] or list(series)
    # A word that every series has, such as "segment", is part of the recording's name.
    min_word_count = min(word_counts[name] for name in names)
    names = [name for name in names if word_counts[name] == min_word_count]
    if len(names) > 1:
        raise InputError(
            f"{directory} holds more than one series of images ({', '.join(sorted(names)[:4])}): "
            "keep one in a directory"
        )
    return series[names[0]], sorted(series.keys() - set(names))


def open_image_directory(directory: Path, fps: float) -> ImageSource:
    """Open a numbered series at `fps`. A missing number leaves a gap in time."""
    paths, ignored_names = _select_color_series(directory)
    indices = compute_frame_indices(paths)
    if indices[-1] / fps > _MAX_STAMP_S:
        raise InputError(f"{directory}: the number of {paths[-1].name} is too far from the others")
    warnings = []
    if ignored_names:
        warnings.append(f"the images named {', '.join(ignored_names[:6])} are not used")
    if missing_count := indices[-1] + 1 - len(paths):
        warnings.append(f"{missing_count} numbered images are missing; later ones keep their times")
    # One orientation for all, since a camera that rotates each file by gravity has one sensor.
    transform = DisplayTransform(orientation=_read_exif_orientation(paths[0]))
    images = (
        RawImage(round(index * SECOND_NS / fps), transform(_read_image(path)))
        for index, path in zip(indices, paths, strict=True)
    )
    description = f"images from {paths[0].name} to {paths[-1].name}"
    return ImageSource(images, len(paths), warnings=warnings, description=description)


def _read_listing(path: Path) -> list[tuple[int, Path]]:
    """Return the stamps in nanoseconds and the paths in TUM's rgb.txt or depth.txt."""
    content = read_small_file(path, _MAX_LISTING_SIZE_MB)
    entries = []
    with prefix_errors(path):
        for line_number, line in enumerate(decode_text(content).splitlines(), 1):
            if not line.strip() or line.lstrip().startswith("#"):
                continue
            match = re.fullmatch(
                r"([0-9]+(?:[.,][0-9]+)?(?:[eE][-+]?\d\d?)?)[\s,;]+([^\0]+)", line.strip()
            )
            if match is None or (time_s := Decimal(match[1].replace(",", "."))) > _MAX_STAMP_S:
                raise InputError(f"line {line_number}: expected a time in seconds and a file name")
            entries.append((int(time_s * SECOND_NS), path.parent / match[2].replace("\\", "/")))
        if not entries:
            raise InputError("it lists no images")
    return sorted(entries)


def open_rgbd_directory(directory: Path) -> ImageSource:
    color_entries = _read_listing(directory / "rgb.txt")
    depth_entries = _read_listing(directory / "depth.txt")
    depth_stamps_ns = np.array([stamp_ns for stamp_ns, _ in depth_entries])

    def iterate_images() -> Iterator[RawImage]:
        for stamp_ns, color_path in color_entries:
            pixels = _read_image(color_path)
            depth_stamp_ns, path = depth_entries[int(np.abs(depth_stamps_ns - stamp_ns).argmin())]
            content = read_small_file(path, _MAX_IMAGE_SIZE_MB)
            depth = decode_image_array(content, path, cv2.IMREAD_UNCHANGED)
            if depth.dtype != np.uint16 or depth.shape != (pixels.height, pixels.width):
                raise InputError(
                    f"{path} must be a 16-bit gray image of {pixels.width}x{pixels.height}, "
                    "like its color image"
                )
            if abs(depth_stamp_ns - stamp_ns) > DEPTH_SYNC_TOLERANCE_NS:
                depth = np.zeros_like(depth)
            yield RawImage(stamp_ns, pixels, depth.astype(np.float32) / _TUM_UNITS_PER_METER)

    return ImageSource(iterate_images(), len(color_entries), description="TUM RGB-D directory")
