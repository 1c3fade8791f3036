import struct
from types import SimpleNamespace

import cv2
import numpy as np
import pytest

from endo_nav.ingest.messages import convert_camera_info, decode_depth_message, decode_image_message
from endo_nav.runtime.errors import InputError

COLOR = (200, 90, 40)
BAYER_TILES = {"bayer_rggb8": [[200, 90], [90, 40]], "bayer_grbg8": [[90, 200], [40, 90]]}


def make_image_message(pixels, encoding, padding=0, is_bigendian=False):
    rows = np.ascontiguousarray(pixels).view(np.uint8).reshape(len(pixels), -1)
    rows = np.pad(rows, ((0, 0), (0, padding)))
    return SimpleNamespace(
        height=pixels.shape[0],
        width=pixels.shape[1],
        encoding=encoding,
        is_bigendian=is_bigendian,
        step=rows.shape[1],
        data=rows.ravel(),
    )


def make_compressed_message(pixels, format_name, header=b""):
    return SimpleNamespace(
        format=format_name, data=header + cv2.imencode(".png", pixels)[1].tobytes()
    )


def make_camera_info(roi=(0, 0, 0, 0), binning=(0, 0), projection_focal=300):
    return SimpleNamespace(
        width=640,
        height=480,
        distortion_model="plumb_bob",
        d=[-0.3, 0.1, 0, 0, 0],
        k=[400, 0, 319.5, 0, 400, 239.5, 0, 0, 1],
        p=np.array([300, 0, 330, 0, 0, 300, 250, 0, 0, 0, 1, 0]) * projection_focal / 300,
        binning_x=binning[0],
        binning_y=binning[1],
        roi=SimpleNamespace(x_offset=roi[0], y_offset=roi[1], width=roi[2], height=roi[3]),
    )


@pytest.mark.parametrize("padding", [0, 6])
@pytest.mark.parametrize(
    "encoding", ["rgb8", "bgr8", "bgra8", "rgb16", "yuv422", "yuv422_yuy2", "mono8", *BAYER_TILES]
)
def test_each_encoding_gives_the_same_color(encoding, padding):
    color = (90, 90, 90) if encoding == "mono8" else COLOR
    rgb = np.full((64, 66, 3), color, np.uint8)
    pixels = {
        "rgb8": rgb,
        "bgr8": rgb[..., ::-1],
        "bgra8": cv2.cvtColor(rgb, cv2.COLOR_RGB2BGRA),
        "rgb16": (rgb.astype(int) * 256).astype(">u2"),
        "yuv422": cv2.cvtColor(rgb, cv2.COLOR_RGB2YUV_UYVY),
        "yuv422_yuy2": cv2.cvtColor(rgb, cv2.COLOR_RGB2YUV_YUY2),
        "mono8": rgb[..., 0],
    } | {name: np.tile(np.uint8(tile), (32, 33)) for name, tile in BAYER_TILES.items()}
    frame = decode_image_message(make_image_message(pixels[encoding], encoding, padding, True))
    assert np.abs(frame.to_ndarray(format="rgb24").astype(int) - color).max() <= 3


@pytest.mark.parametrize("encoding", BAYER_TILES)
@pytest.mark.parametrize("scale", [np.uint8(1), np.uint16(257)])
def test_compressed_bayer_is_demosaiced(encoding, scale):
    mosaic = np.tile(np.uint8(BAYER_TILES[encoding]), (32, 33)) * scale
    frame = decode_image_message(make_compressed_message(mosaic, f"{encoding}; png compressed "))
    assert np.abs(frame.to_ndarray(format="rgb24").astype(int) - COLOR).max() <= 3


def test_depth_is_converted_to_meters_without_nan():
    millimeters = np.tile(np.uint16([1500, 0]), (64, 32))
    inverse_depth = np.tile(np.uint16([1000 / 1.5 + 100.5, 0]), (64, 32))
    messages = [
        make_image_message(millimeters, "16UC1"),
        make_compressed_message(millimeters, "16UC1; compressedDepth png", bytes(12)),
        make_compressed_message(millimeters, "16UC1; png compressed"),
        make_compressed_message(
            inverse_depth, "32FC1; compressedDepth", struct.pack("<iff", 0, 1000, 100)
        ),
    ]
    for message in messages:
        assert decode_depth_message(message)[0, :2] == pytest.approx([1.5, 0], abs=0.002)
    message = make_image_message(np.float32([[0.25, np.nan, np.inf, -1]]), "32FC1", padding=4)
    assert decode_depth_message(message).tolist() == [[0.25, 0, 0, 0]]


def test_oversized_image_is_refused_by_its_header():
    with pytest.raises(InputError, match="limits"):
        decode_image_message(SimpleNamespace(encoding="rgb8", width=100_000, height=100_000))


@pytest.mark.parametrize(
    ("topic", "arguments", "expected"),
    [
        ("/direct/image_raw", {}, (640, 480, 400, 400, 319.5, 239.5)),
        ("/scope/image_rect_color/compressed", {}, (640, 480, 300, 300, 330, 250)),
        ("/scope/image_rect", {"roi": (100, 50, 400, 300)}, (400, 300, 300, 300, 230, 200)),
        ("/scope/image_raw", {"binning": (2, 1)}, (320, 480, 200, 400, 159.5, 239.5)),
        (
            "/scope/image_raw",
            {"roi": (120, 40, 400, 400), "binning": (4, 4)},
            (100, 100, 100, 100, 49.5, 49.5),
        ),
    ],
)
def test_camera_info_describes_the_published_image(topic, arguments, expected):
    calibration = convert_camera_info(make_camera_info(**arguments), topic)
    K = calibration.K
    assert (calibration.width, calibration.height, K[0, 0], K[1, 1], *K[:2, 2]) == expected
    assert calibration.distortion.any() == topic.endswith("raw")


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [({"projection_focal": 0}, "matrix P"), ({"roi": (9, 0, 640, 480)}, "roi")],
)
def test_inconsistent_camera_info_is_refused(arguments, cause):
    with pytest.raises(InputError, match=cause):
        convert_camera_info(make_camera_info(**arguments), "/scope/image_rect")
