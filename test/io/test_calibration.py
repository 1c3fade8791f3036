import json
import struct

import cv2
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from endo_nav.geometry.camera import CameraCalibration
from endo_nav.io.calibration import read_calibration, write_calibration
from endo_nav.runtime.errors import InputError

K = np.array([[400, 0, 322.5], [0, 410, 236], [0, 0, 1]])
COEFFICIENTS = [0.1, 1e-5, 0.0, -0.02]
FISHEYE = CameraCalibration(640, 480, K, "equidistant", np.array(COEFFICIENTS))
KALIBR = (
    "cam0:\n  camera_model: pinhole\n  intrinsics: [400, 410, 322.5, 236]\n"
    f"  distortion_model: MODEL\n  distortion_coeffs: {COEFFICIENTS}\n  resolution: [640, 480]\n"
)
ORB_SLAM = (
    '%YAML:1.0\nCamera.type: "KannalaBrandt8"\nCamera.width: 640\nCamera.height: 480\n'
    "Camera1.fx: 400\nCamera1.fy: 410\nCamera1.cx: 322.5\nCamera1.cy: 236\n"
    "Camera1.k1: 0.1\nCamera1.k2: 1e-5\nCamera1.k3: 0\nCamera1.k4: -0.02\n"
)
ORB_SLAM_PINHOLE = (
    ORB_SLAM.replace("KannalaBrandt8", "PinHole").replace("k3", "p1").replace("k4", "p2")
)
IMU_TRANSFORM = "Tbc: !!opencv-matrix\n  rows: 1\n  cols: 2\n  dt: f\n  data: [1, 0]\n"
COLMAP = "# Camera list\n1 MODEL 640 480 400 410 323 236.5 0.1 1e-5 0 -0.02\n"
MATLAB = {
    "IntrinsicMatrix": [[400, 0, 0], [0, 410, 0], [323.5, 237, 1]],
    "RadialDistortion": COEFFICIENTS[:2],
    "TangentialDistortion": COEFFICIENTS[2:],
    "ImageSize": [480, 640],
}
TRANSPOSED = (
    f"image_width: 640\nimage_height: 480\ncamera_matrix: {K.T.tolist()}\n"
    f"distortion_model: plumb_bob\ndistortion_coefficients: {COEFFICIENTS}\n"
)


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return tmp_path_factory.mktemp("calibrations") / "camera.yaml"


def assert_calibration(calibration, model):
    assert (calibration.width, calibration.height, calibration.model) == (640, 480, model)
    assert calibration.K.tolist() == K.tolist()
    assert calibration.distortion.tolist() == COEFFICIENTS


@given(
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "cp1252"]),
    line_end=st.sampled_from(["\n", "\r\n", "\r", " \t\n\n"]),
    change_case=st.sampled_from([str, str.upper, str.title]),
    indentation=st.sampled_from(["  ", "\t", "\N{NO-BREAK SPACE}" * 2]),
)
def test_resaved_file_gives_the_same_calibration(
    path, encoding, line_end, change_case, indentation
):
    write_calibration(path, FISHEYE)
    text = change_case(f"# Optik für HNO\n{path.read_text()}")
    path.write_bytes(text.replace("  ", indentation).replace("\n", line_end).encode(encoding))
    assert_calibration(read_calibration(path), "equidistant")


@pytest.mark.parametrize(
    ("text", "model"),
    [
        pytest.param(KALIBR.replace("MODEL", "equidistant"), "equidistant", id="Kalibr fisheye"),
        pytest.param(KALIBR.replace("MODEL", "radtan"), "plumb_bob", id="Kalibr radtan"),
        pytest.param(ORB_SLAM, "equidistant", id="ORB-SLAM3 fisheye"),
        pytest.param(
            "# Title\n" + ORB_SLAM + IMU_TRANSFORM, "equidistant", id="ORB-SLAM3 with IMU"
        ),
        pytest.param(ORB_SLAM_PINHOLE.replace("Camera1", "Camera"), "plumb_bob", id="ORB-SLAM2"),
        pytest.param(COLMAP.replace("MODEL", "OPENCV_FISHEYE"), "equidistant", id="COLMAP fisheye"),
        pytest.param(COLMAP.replace("MODEL", "OPENCV"), "plumb_bob", id="COLMAP"),
        pytest.param(json.dumps(MATLAB), "plumb_bob", id="MATLAB"),
        pytest.param(TRANSPOSED, "plumb_bob", id="transposed"),
    ],
)
def test_each_format_gives_the_same_calibration(path, text, model):
    path.write_text(text)
    assert_calibration(read_calibration(path), model)


@pytest.mark.parametrize("name", ["a.xml", "a.yaml", "a.json"])
def test_opencv_storage_is_read(tmp_path, name):
    storage = cv2.FileStorage(str(tmp_path / name), cv2.FILE_STORAGE_WRITE)
    fields = {"image_width": 640, "image_height": 480, "fisheye_model": 1, "camera_matrix": K}
    for key, value in (fields | {"distortion_coefficients": np.array([COEFFICIENTS])}).items():
        storage.write(key, value)
    storage.release()
    assert_calibration(read_calibration(tmp_path / name), "equidistant")


def test_binary_colmap_camera_with_one_focal_length_is_read(tmp_path):
    content = struct.pack("<QIiQQ4d", 1, 1, 2, 640, 480, 400, 320, 240, 0.1)
    (tmp_path / "cameras.bin").write_bytes(content)
    calibration = read_calibration(tmp_path / "cameras.bin")
    assert calibration.K.tolist() == [[400, 0, 319.5], [0, 400, 239.5], [0, 0, 1]]
    assert calibration.distortion.tolist() == [0.1, 0, 0, 0]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (KALIBR.replace("pinhole", "omni"), "omni"),
        (KALIBR.replace("MODEL", "fov"), "fov"),
        (KALIBR + KALIBR.replace("cam0", "cam1"), "cam0, cam1"),
        (ORB_SLAM.replace('Camera.type: "KannalaBrandt8"', ""), "Camera.type"),
        (COLMAP.replace("MODEL", "FOV"), "FOV"),
        (COLMAP + "2 PINHOLE 640 480 1 1 1 1", "2 COLMAP cameras"),
        (TRANSPOSED.replace("640", "9" * 5000), "image_width"),
        (TRANSPOSED.replace("[0.0, 410.0", "[9.0, 410.0"), "skew"),
    ],
    ids=lambda value: value[:16],
)
def test_unsupported_calibration_is_refused_by_name(path, text, cause):
    path.write_text(text)
    with pytest.raises(InputError, match=rf"camera\.yaml: .*{cause}"):
        read_calibration(path)


def test_rectified_images_use_the_projection_matrix(path):
    projection = "projection_matrix: [300, 0, 320, 0, 0, 300, 240, 0, 0, 0, 1, 0]"
    path.write_text(TRANSPOSED + projection)
    calibration = read_calibration(path, rectified=True)
    assert calibration.K[0].tolist() == [300, 0, 320]
    assert not calibration.distortion.any()
    path.write_text(TRANSPOSED)
    with pytest.raises(InputError, match="projection_matrix"):
        read_calibration(path, rectified=True)


def test_standard_deviations_are_written_and_read(path):
    deviations = {"fx": 1.0, "fy": 2.0, "cx": 3.0, "cy": 4.0, "distortion": [0.1, 0.2, 0.0, 0.0]}
    write_calibration(path, FISHEYE, deviations)
    assert read_calibration(path).sigmas.tolist() == [1, 2, 3, 4, 0.1, 0.2, 0, 0]
