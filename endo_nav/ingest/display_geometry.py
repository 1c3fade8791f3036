"""The rotation, mirroring and pixel aspect ratio that a file states, applied as a player does."""

import math
from fractions import Fraction

import av
import numpy as np
from av.filter import Graph

from endo_nav.geometry.camera import CameraCalibration
from endo_nav.ingest.raw_image import FilterSpec, build_filter_graph, validate_image_size
from endo_nav.runtime.errors import InputError

# (a, b, c, d): the stored pixel (x, y) is displayed at (a x + c y, b x + d y).
type Orientation = tuple[int, int, int, int]

UPRIGHT = (1, 0, 0, 1)
# In the order of the EXIF orientations 1 to 8.
ORIENTATION_FILTERS: dict[Orientation, tuple[FilterSpec, ...]] = {
    UPRIGHT: (),
    (-1, 0, 0, 1): (("hflip", ""),),
    (-1, 0, 0, -1): (("vflip", ""), ("hflip", "")),
    # vflip alone only negates the line size, which NumPy views of the planes do not expect.
    (1, 0, 0, -1): (("vflip", ""), ("copy", "")),
    (0, 1, 1, 0): (("transpose", "cclock_flip"),),
    (0, 1, -1, 0): (("transpose", "clock"),),
    (0, -1, -1, 0): (("transpose", "clock_flip"),),
    (0, -1, 1, 0): (("transpose", "cclock"),),
}
_MAX_PIXEL_ASPECT_RATIO = 4
# Rounding a resized video to even sides leaves ratios such as 1280:1281.
_SQUARE_PIXEL_TOLERANCE = 0.003


def read_orientation(frame: av.VideoFrame) -> Orientation | None:
    """Return the orientation in the frame's display matrix, or None if it has none."""
    side_data = frame.side_data.get("DISPLAYMATRIX")
    if side_data is None:
        return None
    matrix = np.frombuffer(bytes(side_data), np.int32)[[0, 1, 3, 4]].astype(float)
    axes = matrix.reshape(2, 2) / np.hypot(matrix[::2], matrix[1::2]).clip(1)[:, None]
    a, b, c, d = np.rint(axes).astype(int).ravel().tolist()
    if (a, b, c, d) not in ORIENTATION_FILTERS or np.abs(axes - np.rint(axes)).max() > 0.005:
        angle = math.degrees(math.atan2(matrix[1], matrix[0]))
        raise InputError(f"its rotation flag is {angle:.1f} degrees, not a multiple of 90")
    return a, b, c, d


class DisplayTransform:
    """Converts stored frames to displayed ones."""

    def __init__(
        self,
        pixel_aspect_ratio: Fraction | None = None,
        calibration: CameraCalibration | None = None,
        orientation: Orientation = UPRIGHT,
    ) -> None:
        """`pixel_aspect_ratio` is a pixel's width over its height.

        Non-square pixels are kept if `calibration` has the stored image's shape, since it then
        describes them by two focal lengths.
        """
        self._pixel_aspect_ratio = pixel_aspect_ratio or Fraction(1)
        self._calibration = calibration
        self._orientation = orientation
        self._input_format: tuple[object, ...] = ()
        self._graph: Graph | None = None

    def __call__(self, frame: av.VideoFrame) -> av.VideoFrame:
        # A stream can state its orientation in the first frame only.
        self._orientation = read_orientation(frame) or self._orientation
        input_format = (frame.width, frame.height, frame.format.name, self._orientation)
        if input_format != self._input_format:
            filters = (*self._make_scale_filters(frame), *ORIENTATION_FILTERS[self._orientation])
            self._graph = build_filter_graph(frame, *filters) if filters else None
            self._input_format = input_format
        if self._graph is None:
            return frame
        self._graph.vpush(frame)
        return self._graph.vpull()

    def _make_scale_filters(self, frame: av.VideoFrame) -> tuple[FilterSpec, ...]:
        ratio = self._pixel_aspect_ratio
        if abs(ratio - 1) < _SQUARE_PIXEL_TOLERANCE or self._has_calibrated_shape(frame):
            return ()
        if not 1 / _MAX_PIXEL_ASPECT_RATIO <= ratio <= _MAX_PIXEL_ASPECT_RATIO:
            raise InputError(
                f"its pixel aspect ratio is {ratio}, "
                f"outside 1/{_MAX_PIXEL_ASPECT_RATIO} to {_MAX_PIXEL_ASPECT_RATIO}"
            )
        width = round(frame.width * ratio)
        validate_image_size(width, frame.height)
        return (("scale", f"{width}:{frame.height}:flags=bicubic"),)

    def _has_calibrated_shape(self, frame: av.VideoFrame) -> bool:
        if self._calibration is None:
            return False
        is_transposed = self._orientation[0] == 0
        width, height = (
            (frame.height, frame.width) if is_transposed else (frame.width, frame.height)
        )
        return self._calibration.width * height == self._calibration.height * width
