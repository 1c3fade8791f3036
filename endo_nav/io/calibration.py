"""Camera calibration files: ROS, OpenCV, Kalibr, ORB-SLAM3, MATLAB and COLMAP."""

import re
import reprlib
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import cv2
import numpy as np

from endo_nav.geometry.camera import CameraCalibration
from endo_nav.io.colmap import MAX_SIDE_PX, is_colmap_text, parse_colmap_binary, parse_colmap_text
from endo_nav.io.files import decode_text, prefix_errors, read_small_file, write_atomically
from endo_nav.io.tables import parse_number
from endo_nav.io.yaml_files import dump_mapping, parse_mapping
from endo_nav.runtime.arrays import Array
from endo_nav.runtime.errors import InputError

type _Fields = dict[str, Any]

_MAX_PARAMETER = 1e7
_MAX_SKEW_RATIO = 0.005
_MAX_OPENCV_DEPTH = 200
_OPENCV_MARKERS = ("<opencv_storage>", "!!opencv-matrix", '"opencv-matrix"')
# Other programs' names for the ROS distortion models, in lower case and without punctuation.
_MODEL_NAMES = {
    "plumbbob": "plumb_bob",
    "radtan": "plumb_bob",
    "none": "plumb_bob",
    "rationalpolynomial": "rational_polynomial",
    "equi": "equidistant",
    "fisheye": "equidistant",
    "kannalabrandt8": "equidistant",
}


def make_calibration(
    width: int, height: int, K: Array, model: str, distortion: Array
) -> CameraCalibration:
    """Build a calibration from a file's or a CameraInfo's fields. `model` may be empty."""
    model = model.strip().lower()
    model = _MODEL_NAMES.get(re.sub(r"[\W_]", "", model), model)
    if not distortion.any() and model != "equidistant":
        model = model or "plumb_bob"
        distortion = np.zeros(8 if model == "rational_polynomial" else 5)
    if not model and len(distortion) == 4:
        raise InputError(
            "four distortion coefficients without a distortion_model are ambiguous: "
            "set it to equidistant or plumb_bob"
        )
    model = model or ("plumb_bob" if len(distortion) == 5 else "rational_polynomial")
    calibration = CameraCalibration(width, height, K.reshape(3, 3), model, distortion)
    max_skew = _MAX_SKEW_RATIO * calibration.K[0, 0]
    if abs(skew := calibration.K[0, 1]) > max_skew:
        raise InputError(
            f"the camera matrix has a skew of {skew:g}, and at most {max_skew:.2g} can be "
            "neglected: calibrate without skew"
        )
    return calibration


def make_rectified_calibration(
    raw_calibration: CameraCalibration, projection: Array
) -> CameraCalibration:
    """Return the calibration of rectified images, given the 12 values of the ROS matrix `P`."""
    if not projection.any():
        if raw_calibration.distortion.any():
            raise InputError(
                "the images are rectified, but the projection matrix P is empty: "
                "use the raw topic, or a calibration of the rectified images"
            )
        return raw_calibration
    K = projection.reshape(3, 4)[:, :3].copy()
    return make_calibration(raw_calibration.width, raw_calibration.height, K, "", np.zeros(5))


def _normalize_keys(fields: Mapping[Any, Any]) -> _Fields:
    """Make keys lower case, with underscores for spaces and hyphens."""
    normalized_fields = {
        re.sub(r"[\s-]+", "_", str(key).strip().lower()): value for key, value in fields.items()
    }
    if len(normalized_fields) < len(fields):
        raise InputError("a key occurs twice, in different letter case")
    return normalized_fields


def _convert_opencv_node(node: cv2.FileNode) -> Any:
    if node.isMap():
        # Only the data is read: `mat()` would allocate whatever size the node declares.
        return {"data": _convert_opencv_node(node.getNode("data"))}
    if node.isSeq():
        return [_convert_opencv_node(node.at(index)) for index in range(min(node.size(), 20))]
    if node.isString():
        return node.string()
    return None if node.empty() else node.real()


def _parse_opencv_storage(text: str) -> _Fields:
    # OpenCV's parser is recursive and has no depth limit.
    nesting = {"[": 1, "{": 1, "<": 1, "]": -1, "}": -1, "</": -1}
    steps = [nesting[token] for token in re.findall(r"</|<(?![!?])|[][{}]", text)]
    if np.cumsum(steps).max(initial=0) > _MAX_OPENCV_DEPTH:
        raise InputError(f"it has over {_MAX_OPENCV_DEPTH} levels")
    if not re.match(r"\s*[<{]", text):
        # OpenCV detects YAML by a directive in the first line.
        text = "%YAML:1.0\n" + re.sub(r"(?m)^%YAML[^\r\n]*", "", text)
    try:
        flags = cv2.FILE_STORAGE_READ | cv2.FILE_STORAGE_MEMORY
        storage = cv2.FileStorage(re.sub(r"\r+\n?", "\n", text.lstrip()), flags)
        keys = storage.root().keys()
        return {key: _convert_opencv_node(storage.getNode(key)) for key in keys}
    except (cv2.error, SystemError, ValueError, RecursionError) as error:
        raise InputError("it is not a well-formed OpenCV calibration file") from error


def _flatten_values(value: Any) -> list[Any]:
    if isinstance(value, dict):
        return _flatten_values(_normalize_keys(value).get("data"))
    if isinstance(value, list):
        return [item for element in value for item in _flatten_values(element)]
    return [value]


def _get_numbers(fields: _Fields, key: str, count: int | None = None) -> Array:
    """Return a scalar, a nested list or a matrix with `data` as a flat array."""
    if fields.get(key) is None:
        raise InputError(f"'{key}' is missing")
    numbers = []
    for value in _flatten_values(fields[key]):
        number = parse_number(str(value))
        if number is None or abs(number) > _MAX_PARAMETER:
            raise InputError(
                f"'{key}' holds {reprlib.repr(value)}, not a number within {_MAX_PARAMETER:g}"
            )
        numbers.append(number)
    if count is not None and len(numbers) != count:
        raise InputError(f"'{key}' holds {len(numbers)} numbers, not {count}")
    return np.array(numbers)


def _get_sizes(fields: _Fields, key: str, count: int = 1) -> list[int]:
    sizes = _get_numbers(fields, key, count)
    for size in sizes:
        if not (0 < size <= MAX_SIDE_PX and size.is_integer()):
            raise InputError(f"'{key}' is {size:g}, not an integer from 1 to {MAX_SIDE_PX}")
    return [int(size) for size in sizes]


def _make_camera_matrix(fx: float, fy: float, cx: float, cy: float) -> Array:
    return np.array([[fx, 0, cx], [0, fy, cy], [0, 0, 1]], float)


def _get_camera_matrix(fields: _Fields, key: str) -> Array:
    K = _get_numbers(fields, key, 9).reshape(3, 3)
    # MATLAB's IntrinsicMatrix, or any matrix written column by column.
    is_transposed = not K[:2, 2].any() and K[2, :2].all()
    return K.T.copy() if is_transposed else K


def _convert_ros_fields(fields: _Fields) -> CameraCalibration:
    """Convert a ROS camera file, or the output of OpenCV's calibration sample."""
    model = "equidistant" if fields.get("fisheye_model") else fields.get("distortion_model")
    calibration = make_calibration(
        _get_sizes(fields, "image_width")[0],
        _get_sizes(fields, "image_height")[0],
        _get_camera_matrix(fields, "camera_matrix"),
        str(model or ""),
        _get_numbers(fields, "distortion_coefficients"),
    )
    if not isinstance(deviations := fields.get("standard_deviations"), dict):
        return calibration
    deviations = _normalize_keys(deviations)
    with prefix_errors("standard_deviations"):
        sigmas = [_get_numbers(deviations, name, 1) for name in ("fx", "fy", "cx", "cy")]
        coefficient_count = len(calibration.distortion)
        sigmas.append(_get_numbers(deviations, "distortion", coefficient_count))
    return replace(calibration, sigmas=np.abs(np.concatenate(sigmas)))


def _convert_kalibr_fields(fields: _Fields) -> CameraCalibration:
    names = [key for key in fields if re.fullmatch(r"cam\d+", key)]
    if len(names) > 1:
        raise InputError(f"it holds the cameras {', '.join(names)}: keep only the endoscope's")
    if not isinstance(fields[names[0]], dict):
        raise InputError(f"'{names[0]}' must hold a Kalibr camera")
    camera = _normalize_keys(fields[names[0]])
    if str(model := camera.get("camera_model", "pinhole")).strip().lower() != "pinhole":
        raise InputError(f"'camera_model' is {reprlib.repr(model)}: only pinhole is supported")
    width, height = _get_sizes(camera, "resolution", 2)
    return make_calibration(
        width,
        height,
        _make_camera_matrix(*_get_numbers(camera, "intrinsics", 4)),
        str(camera.get("distortion_model") or ""),
        _get_numbers(camera, "distortion_coeffs"),
    )


def _convert_orb_slam_fields(fields: _Fields) -> CameraCalibration:
    """Convert ORB-SLAM3's settings (`Camera1.fx`), or the older ones (`Camera.fx`)."""
    prefix = "camera1" if "camera1.fx" in fields else "camera"

    def get_parameters(names: str) -> Array:
        return np.array([_get_numbers(fields, f"{prefix}.{name}", 1)[0] for name in names.split()])

    camera_type = str(fields.get("camera.type", "PinHole")).strip()
    match camera_type.lower():
        case "kannalabrandt8":
            model = "equidistant"
            distortion = get_parameters("k1 k2 k3 k4")
        case "pinhole" if f"{prefix}.k1" in fields and f"{prefix}.k4" not in fields:
            model = "plumb_bob"
            distortion = get_parameters(
                "k1 k2 p1 p2 k3" if f"{prefix}.k3" in fields else "k1 k2 p1 p2"
            )
        case "pinhole" | "rectified" if f"{prefix}.k4" not in fields:
            model = "plumb_bob"
            distortion = np.zeros(5)
        case _:
            raise InputError(
                f"'Camera.type' is {reprlib.repr(camera_type)}: "
                "use KannalaBrandt8 with k1 to k4, PinHole or Rectified"
            )
    return make_calibration(
        _get_sizes(fields, "camera.width")[0],
        _get_sizes(fields, "camera.height")[0],
        _make_camera_matrix(*get_parameters("fx fy cx cy")),
        model,
        distortion,
    )


def _convert_matlab_fields(fields: _Fields) -> CameraCalibration:
    """Convert `jsonencode(toStruct(cameraParams))`. MATLAB's first pixel is (1, 1)."""
    K = _get_camera_matrix(fields, "k" if "k" in fields else "intrinsicmatrix")
    K[:2, 2] -= 1
    height, width = _get_sizes(fields, "imagesize", 2)
    radial = _get_numbers(fields, "radialdistortion")
    if len(radial) not in (2, 3, 6):
        raise InputError(f"'RadialDistortion' holds {len(radial)} numbers, not 2, 3 or 6")
    tangential = _get_numbers({"tangentialdistortion": [0, 0]} | fields, "tangentialdistortion", 2)
    model = "rational_polynomial" if len(radial) == 6 else "plumb_bob"
    return make_calibration(width, height, K, model, np.r_[radial[:2], tangential, radial[2:]])


def _convert_fields(fields: _Fields) -> CameraCalibration:
    if any(re.fullmatch(r"cam\d+", key) for key in fields):
        return _convert_kalibr_fields(fields)
    if "camera1.fx" in fields or "camera.fx" in fields:
        return _convert_orb_slam_fields(fields)
    if "radialdistortion" in fields:
        return _convert_matlab_fields(fields)
    return _convert_ros_fields(fields)


def read_calibration(path: Path, rectified: bool = False) -> CameraCalibration:
    """Read a calibration, detecting its format by its content.

    With `rectified`, a ROS file's `projection_matrix` is used, without distortion.
    """
    content = read_small_file(path, 1)
    with prefix_errors(path):
        if path.suffix.lower() == ".bin":
            return make_calibration(*parse_colmap_binary(content))
        text = decode_text(content)
        if is_colmap_text(text):
            return make_calibration(*parse_colmap_text(text))
        is_opencv = any(marker in text for marker in _OPENCV_MARKERS)
        fields = _normalize_keys(
            _parse_opencv_storage(text) if is_opencv else parse_mapping(content)
        )
        calibration = _convert_fields(fields)
        if rectified and "projection_matrix" in fields:
            projection = _get_numbers(fields, "projection_matrix", 12)
            return make_rectified_calibration(calibration, projection)
        if rectified and calibration.distortion.any():
            raise InputError(
                "the topic holds rectified images, but this calibration has distortion and no "
                "'projection_matrix': use the raw topic, or the topic's own CameraInfo"
            )
        return calibration


def write_calibration(
    path: Path,
    calibration: CameraCalibration,
    standard_deviations: Mapping[str, float | list[float]] | None = None,
) -> None:
    """Write a ROS camera file. ROS ignores the additional key `standard_deviations`."""

    def serialize_matrix(values: Array) -> _Fields:
        return {"rows": values.shape[0], "cols": values.shape[1], "data": values.ravel().tolist()}

    fields = {
        "image_width": calibration.width,
        "image_height": calibration.height,
        "camera_name": "endoscope",
        "camera_matrix": serialize_matrix(calibration.K),
        "distortion_model": calibration.model,
        "distortion_coefficients": serialize_matrix(calibration.distortion[None]),
        "rectification_matrix": serialize_matrix(np.eye(3)),
        "projection_matrix": serialize_matrix(np.c_[calibration.K, np.zeros(3)]),
    }
    if standard_deviations is not None:
        fields["standard_deviations"] = dict(standard_deviations)
    write_atomically(path, dump_mapping(fields))
