"""COLMAP's cameras.txt and cameras.bin. COLMAP puts the first pixel's center at (0.5, 0.5)."""

import re
import struct

import numpy as np

from endo_nav.io.tables import read_rows
from endo_nav.runtime.arrays import Array
from endo_nav.runtime.errors import InputError

# Width, height, camera matrix, ROS distortion model and its coefficients.
type CameraFields = tuple[int, int, Array, str, Array]

MAX_SIDE_PX = 100_000
# COLMAP's model ID, the number of focal lengths, the number of coefficients, and the ROS model.
_MODELS = {
    "SIMPLE_PINHOLE": (0, 1, 0, "plumb_bob"),
    "PINHOLE": (1, 2, 0, "plumb_bob"),
    "SIMPLE_RADIAL": (2, 1, 1, "plumb_bob"),
    "RADIAL": (3, 1, 2, "plumb_bob"),
    "OPENCV": (4, 2, 4, "plumb_bob"),
    "OPENCV_FISHEYE": (5, 2, 4, "equidistant"),
    "FULL_OPENCV": (6, 2, 8, "rational_polynomial"),
    "SIMPLE_RADIAL_FISHEYE": (8, 1, 1, "equidistant"),
    "RADIAL_FISHEYE": (9, 1, 2, "equidistant"),
}
# Camera count, camera ID, model ID, width and height.
_BINARY_HEADER = struct.Struct("<QIiQQ")


def is_colmap_text(text: str) -> bool:
    """Return whether a line starts with `CAMERA_ID MODEL WIDTH HEIGHT`."""
    return bool(re.search(r"(?m)^[ \t]{0,20}\d{1,9}[ \t,;]+[A-Za-z_]+([ \t,;]+\d+){2}", text))


def _convert_camera(model: str, numbers: list[float]) -> CameraFields:
    """`numbers` are the width, the height and the model's parameters."""
    if model not in _MODELS:
        raise InputError(f"the COLMAP camera model {model[:40]} is not one of {', '.join(_MODELS)}")
    _, focal_count, coefficient_count, ros_model = _MODELS[model]
    parameters = numbers[2:]
    if len(parameters) != (expected_count := focal_count + 2 + coefficient_count):
        raise InputError(f"{model} takes {expected_count} parameters, not {len(parameters)}")
    width, height = numbers[:2]
    if not 0 < min(width, height) <= max(width, height) <= MAX_SIDE_PX:
        raise InputError(f"the size is {width:g}x{height:g}, outside 1 to {MAX_SIDE_PX} pixels")
    cx, cy = parameters[focal_count : focal_count + 2]
    K = np.array(
        [[parameters[0], 0, cx - 0.5], [0, parameters[focal_count - 1], cy - 0.5], [0, 0, 1]]
    )
    distortion = np.zeros(max(coefficient_count, 4))
    distortion[:coefficient_count] = parameters[focal_count + 2 :]
    return int(width), int(height), K, ros_model, distortion


def _validate_camera_count(count: int) -> None:
    if count != 1:
        raise InputError(
            f"it holds {count} COLMAP cameras: keep one, or use --ImageReader.single_camera 1"
        )


def parse_colmap_text(text: str) -> CameraFields:
    rows = [row for row in read_rows(text) if row.cells[0].isdecimal() and len(row.cells) > 3]
    _validate_camera_count(len({tuple(row.cells[1:]) for row in rows}))
    row = rows[0]
    numbers = [row.parse_number(index, f"value {index + 1}") for index in range(2, len(row.cells))]
    return _convert_camera(row.cells[1].upper(), numbers)


def parse_colmap_binary(content: bytes) -> CameraFields:
    if len(content) < _BINARY_HEADER.size or len(content) % 8:
        raise InputError("it is incomplete, or not COLMAP's cameras.bin")
    count, _, model_id, width, height = _BINARY_HEADER.unpack_from(content)
    _validate_camera_count(count)
    model = next((name for name, entry in _MODELS.items() if entry[0] == model_id), str(model_id))
    parameters = np.frombuffer(content, "<f8", offset=_BINARY_HEADER.size).tolist()
    return _convert_camera(model, [width, height, *parameters])
