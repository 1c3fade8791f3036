"""Every text parser returns a result or raises `InputError` with the file's name."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from endo_nav.ingest.image_sequences import open_rgbd_directory
from endo_nav.io.calibration import read_calibration
from endo_nav.io.markups import read_markups
from endo_nav.io.trajectory import read_trajectory_file
from endo_nav.runtime.errors import InputError

JSON_MARKUP = {
    "type": "Line",
    "coordinateSystem": "LPS",
    "controlPoints": [{"position": [1, 2, 3]}],
}
SAMPLES = {
    "ros.yaml": (
        read_calibration,
        "image_width: 64\nimage_height: 64\ndistortion_coefficients: [0, 0, 0, 0, 0]\n"
        "camera_matrix: {data: [50, 0, 32, 0, 50, 32, 0, 0, 1]}\n",
    ),
    "kalibr.yaml": (
        read_calibration,
        "cam0:\n  intrinsics: [50, 50, 32, 32]\n  resolution: [64, 64]\n"
        "  distortion_model: radtan\n  distortion_coeffs: [0.1, 0, 0, 0]\n",
    ),
    "orb_slam.yaml": (
        read_calibration,
        "%YAML:1.0\nCamera.width: 64\nCamera.height: 64\n"
        "Camera.fx: 50\nCamera.fy: 50\nCamera.cx: 32\nCamera.cy: 32\n",
    ),
    "cameras.txt": (read_calibration, "1 SIMPLE_RADIAL 64 64 50 32 32 0.1\n"),
    "points.fcsv": (read_markups, "# CoordinateSystem = LPS\n1,1.5,2,3,0,0,0,1,1,1,0,a\n"),
    "points.csv": (read_markups, "label;l;p;s\na;1,5;2;3\n"),
    "line.mrk.json": (read_markups, json.dumps({"markups": [JSON_MARKUP]})),
    "poses.tum": (read_trajectory_file, "0 1 2 3 0 0 0 1\n0.1 1 2 4 0 0 0 1\n"),
    "kitti.txt": (read_trajectory_file, "1 0 0 1 0 1 0 2 0 0 1 3\n"),
    "rgb.txt": (lambda path: open_rgbd_directory(path.parent), "# color\n1.5 rgb/1.png\n"),
}
TOKENS = [*"\n\t ,;:-[]{}#\"'&*!.0\0é", "nan", "1e999", "9" * 400, "null", "*a", "&a ", "!!set "]


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("mutated")
    (directory / "depth.txt").write_text("1.5 depth/1.png\n")
    return directory


@pytest.mark.parametrize("name", SAMPLES)
@settings(max_examples=40)
@given(
    edits=st.lists(
        st.tuples(
            st.integers(0, 200),
            st.integers(0, 6),
            st.sampled_from(TOKENS).map(str.encode) | st.binary(max_size=8),
        ),
        max_size=4,
    )
)
def test_mutated_file_is_read_or_refused_by_name(directory, name, edits):
    read_file, text = SAMPLES[name]
    content = text.encode()
    for position, length, replacement in edits:
        start = position % (len(content) + 1)
        content = content[:start] + replacement + content[start + length :]
    (directory / name).write_bytes(content)
    try:
        assert read_file(directory / name)
    except InputError as error:
        assert edits
        assert name in str(error)
