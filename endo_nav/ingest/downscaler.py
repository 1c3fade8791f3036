"""Cropping and downscaling of a decoded image, before its conversion to RGB."""

import av
import cv2
import numpy as np

from endo_nav.ingest.raw_image import build_filter_graph
from endo_nav.runtime.arrays import Array

# Requested scales are rounded to 1 / factor if scale * factor lies in this range.
_INTEGER_FACTORS = (2, 4)
_ROUNDING_RANGE = (0.84, 1.12)
_MIN_FULL_SCALE = 0.85  # Above it, no scale is applied.


def _measure_color_matrix(template: av.VideoFrame) -> Array:
    """Return FFmpeg's (3, 4) affine YUV to RGB conversion for the color space of `template`."""
    yuv_colors = np.array([[128, 128, 128], [188, 128, 128], [128, 178, 128], [128, 128, 178]])
    rgb_colors = []
    for yuv_color in yuv_colors:
        uniform_frame = av.VideoFrame(16, 16, template.format.name)
        uniform_frame.colorspace = template.colorspace
        uniform_frame.color_range = template.color_range
        for plane, value in zip(uniform_frame.planes, yuv_color, strict=True):
            plane.update(np.full(plane.buffer_size, value, np.uint8).tobytes())
        graph = build_filter_graph(
            uniform_frame, ("scale", "8:8:flags=area"), ("format", "rgb48le")
        )
        graph.vpush(uniform_frame)
        rgb_colors.append(graph.vpull().to_ndarray()[4, 4] / 256)
    return np.linalg.solve(np.c_[yuv_colors, np.ones(4)], rgb_colors).T


class ImageDownscaler:
    """Converts images with the size and format of `template` to a downscaled RGB crop."""

    def __init__(
        self, template: av.VideoFrame, crop_origin: Array, crop_size: Array, scale: float
    ) -> None:
        """`crop_origin` and `crop_size` are (x, y) pixels, in multiples of four.

        The applied scale, `self.scale` (x, y), is near the requested `scale`.
        """
        self._crop_origin = crop_origin
        self._crop_size = crop_size
        self._color_matrix: Array | None = None
        is_yuv420 = template.format.name in ("yuv420p", "yuvj420p")
        factors = [
            n for n in _INTEGER_FACTORS if _ROUNDING_RANGE[0] < scale * n < _ROUNDING_RANGE[1]
        ]
        if is_yuv420 and factors:
            # Halving the planes of 1080p and 4K video is six times as fast as FFmpeg's scaler.
            self._color_matrix = _measure_color_matrix(template)
            output_size = crop_size // factors[0]
        elif scale > _MIN_FULL_SCALE:
            output_size = crop_size
        else:
            output_size = np.rint(crop_size * scale / 2).astype(int) * 2
        self._output_width = output_size[0]
        self.scale = output_size / crop_size

        filters = [("crop", "{}:{}:{}:{}".format(*crop_size, *crop_origin))]
        if template.format.is_rgb:
            # One layout for all RGB formats, so that equal pixels give equal frames.
            filters.append(("format", "rgb24"))
        filters += [("scale", "{}:{}:flags=area".format(*output_size)), ("format", "rgb24")]
        self._graph = build_filter_graph(template, *filters)

    def __call__(self, pixels: av.VideoFrame) -> Array:
        if self._color_matrix is None:
            self._graph.vpush(pixels)
            return self._graph.vpull().to_ndarray()
        planes: list[Array] = []
        for plane, subsampling in zip(pixels.planes, (1, 2, 2), strict=True):
            left, top = self._crop_origin // subsampling
            right, bottom = (self._crop_origin + self._crop_size) // subsampling
            values: Array = np.frombuffer(plane, np.uint8)  # type: ignore[call-overload]
            values = values.reshape(plane.height, -1)[top:bottom, left:right]
            while values.shape[1] > self._output_width:
                values = cv2.resize(values, None, fx=0.5, fy=0.5, interpolation=cv2.INTER_AREA)
            planes.append(values)
        return cv2.transform(cv2.merge(planes), self._color_matrix)
