"""A decoded image before any processing, whatever its source."""

import io
import warnings
from collections.abc import Iterator
from dataclasses import dataclass, field

import av
import cv2
import numpy as np
from av.filter import Graph
from PIL import Image

from endo_nav.geometry.camera import CameraCalibration
from endo_nav.runtime.arrays import Array
from endo_nav.runtime.errors import InputError

type FilterSpec = tuple[str, str]  # An FFmpeg filter's name and arguments.

MAX_PIXELS = 8192 * 4320
MIN_SIDE_PX = 64
DEPTH_SYNC_TOLERANCE_NS = 25_000_000
COLOR_DECODE_FLAGS = cv2.IMREAD_COLOR | cv2.IMREAD_IGNORE_ORIENTATION
_SIZE_LIMITS = f"outside the limits: from {MIN_SIDE_PX} pixels a side to 8192x4320"
warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)


@dataclass(frozen=True)
class RawImage:
    """One image as a player displays it: upright, progressive and with square pixels."""

    stamp_ns: int
    pixels: av.VideoFrame  # In the source's format; color is converted after downscaling.
    depth: Array | None = None  # Meters on the same pixel grid; 0 where there is none.
    invalid_reason: str = ""
    calibration: CameraCalibration | None = None

    def validate_size(self) -> None:
        """Refuse a size beyond the limits, or a calibration with another aspect ratio."""
        validate_image_size(self.pixels.width, self.pixels.height)
        if self.calibration is not None:
            self.calibration.resize_to(self.pixels.width, self.pixels.height)

    def convert_to_rgb(self) -> Array:
        return np.ascontiguousarray(self.pixels.reformat(format="rgb24", threads=1).to_ndarray())


@dataclass
class ImageSource:
    images: Iterator[RawImage]
    image_count: int | None = None  # If it is known in advance.
    is_live: bool = False
    warnings: list[str] = field(default_factory=list)  # Grows while `images` is read.
    description: str = ""  # The source's kind and format, for `endo-nav inspect`.


def validate_image_size(width: int, height: int) -> None:
    if width * height > MAX_PIXELS or min(width, height) < MIN_SIDE_PX:
        raise InputError(f"{width}x{height} images are {_SIZE_LIMITS}")


def decode_image_array(content: bytes, name: object, flags: int) -> Array:
    """Decode an image file with OpenCV's `flags`. Error messages call it `name`."""
    try:
        # The header is checked first, since a small file can declare a huge image.
        with Image.open(io.BytesIO(content)) as header:
            validate_image_size(*header.size)
    except (Image.DecompressionBombError, InputError) as error:
        raise InputError(f"the size of {name} is {_SIZE_LIMITS}") from error
    except (OSError, ValueError):
        pass  # OpenCV reads some formats that Pillow does not.
    try:
        image = cv2.imdecode(np.frombuffer(content, np.uint8), flags)
    except cv2.error:
        image = None
    if image is None:
        raise InputError(f"{name} is incomplete or not an image")
    return np.asarray(image)


def decode_image_frame(content: bytes, name: object) -> av.VideoFrame:
    return av.VideoFrame.from_ndarray(
        decode_image_array(content, name, COLOR_DECODE_FLAGS), "bgr24"
    )


def build_filter_graph(template: av.VideoFrame, *filters: FilterSpec) -> Graph:
    """Return a chain of FFmpeg `filters` for frames with the size and format of `template`."""
    graph = Graph()
    graph.threads = 1
    arguments = (
        f"video_size={template.width}x{template.height}:pix_fmt={template.format.name}"
        f":time_base={template.time_base or '1/1000000'}:pixel_aspect=1/1"
        f":colorspace={int(template.colorspace)}:range={int(template.color_range)}"
    )
    nodes = [graph.add(*spec) for spec in (("buffer", arguments), *filters)]
    graph.link_nodes(*nodes, graph.add("buffersink")).configure()
    return graph
