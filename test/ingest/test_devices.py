import errno
import fcntl
import shutil
import socket
import struct
import subprocess
import threading
import traceback
from itertools import islice
from pathlib import Path

import numpy as np
import psutil
import pytest

from endo_nav.config.settings import Settings
from endo_nav.geometry.camera import CameraCalibration
from endo_nav.ingest.devices import open_device
from endo_nav.ingest.sources import is_topic, open_recording
from endo_nav.ingest.v4l2 import list_capture_modes, select_capture_options
from endo_nav.runtime.errors import InputError

K = np.array([[80.0, 0, 64], [0, 80, 48], [0, 0, 1]])
CALIBRATION = CameraCalibration(128, 96, K, "plumb_bob", np.zeros(5))
PASSWORD = "correct-horse-battery"


def find_free_port(socket_type):
    with socket.socket(type=socket_type) as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def test_stream_is_reopened_after_it_drops_out(encode_video, color_image):
    def serve_twice():
        for _ in range(2):
            with listener.accept()[0] as client, client.makefile("wb") as file:
                encode_video(file, [color_image] * 20, "mpegts", codec="mpeg2video")

    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=serve_twice, daemon=True).start()
        source = open_device(f"tcp://127.0.0.1:{listener.getsockname()[1]}", CALIBRATION)
        assert [image.pixels.width for image in islice(source.images, 30)] == [128] * 30


@pytest.mark.skipif(shutil.which("ffmpeg") is None, reason="srt:// needs the program ffmpeg")
def test_srt_stream_is_read_and_its_passphrase_stays_private(tmp_path, encode_video, color_image):
    path = encode_video(tmp_path / "a.mp4", [color_image] * 30, options={"g": "5", "bf": "0"})
    address = f"srt://127.0.0.1:{find_free_port(socket.SOCK_DGRAM)}?passphrase={PASSWORD}"
    command = ["ffmpeg", "-loglevel", "quiet", "-nostdin", "-re", "-stream_loop", "-1", "-i", path]
    command += ["-c", "copy", "-f", "mpegts", f"{address}&mode=listener"]
    with subprocess.Popen(command) as sender:
        try:
            images = open_device(address, CALIBRATION).images
            assert [image.pixels.width for image in islice(images, 10)] == [128] * 10
            (relay,) = (
                child for child in psutil.Process().children() if "concat" in child.cmdline()
            )
            assert PASSWORD not in str(relay.cmdline())
            images.close()
            assert not relay.is_running()
        finally:
            sender.kill()


def test_connection_error_holds_no_password():
    address = f"rtsp://user:{PASSWORD}@127.0.0.1:{find_free_port(socket.SOCK_STREAM)}/{PASSWORD}"
    with pytest.raises(InputError, match=r"rtsp stream at 127\.0\.0\.1") as error:
        open_device(address, CALIBRATION)
    assert PASSWORD not in "".join(traceback.format_exception(error.value))


@pytest.mark.parametrize(
    ("prefix", "cause"),
    [("rtsp", "live source"), ("rig/rtsp", "live source"), ("rtmps", "scheme rtmps")],
)
def test_url_is_refused_as_a_recording_without_its_password(prefix, cause):
    with pytest.raises(InputError, match=cause) as error:
        open_recording(Path(f"{prefix}://user:{PASSWORD}@127.0.0.1/live"), Settings())
    assert PASSWORD not in str(error.value)


def test_topics_are_distinguished_from_paths():
    assert all(map(is_topic, ["/scope/image_raw", "scope/image", "/image_raw"]))
    assert not any(map(is_topic, ["/tmp/frames", "a/b.mp4", "frames", "frames/"]))


@pytest.fixture
def capture_modes(tmp_path, monkeypatch):
    """The 1080p modes of a USB 2.0 camera, through a simulated VIDIOC_ENUM_FRAMEINTERVALS."""

    def enumerate_interval(_, request_code, request):
        assert request_code == 0xC034564B
        index, fourcc, width = struct.unpack_from("=I4sI", request)
        rates = {b"YUYV": [5], b"MJPG": [15, 60, 30], b"GREY": [120]}.get(fourcc, [])
        if width != 1920 or index >= len(rates):
            raise OSError(errno.EINVAL, "Invalid argument")
        return request[:16] + struct.pack("=9I", 1, 1, rates[index], 0, 0, 0, 0, 0, 0)

    monkeypatch.setattr(fcntl, "ioctl", enumerate_interval)
    (tmp_path / "video0").touch()
    return list_capture_modes(str(tmp_path / "video0"), 1920, 1080)


@pytest.mark.parametrize(
    ("capture_format", "capture_fps", "expected"),
    [("", 0, ["mjpeg", "60"]), ("yuyv", 0, ["yuyv422", "5"]), ("mjpeg", 30, ["mjpeg", "30"])],
)
def test_fastest_matching_capture_mode_is_selected(
    capture_modes, capture_format, capture_fps, expected
):
    options = select_capture_options(capture_modes, capture_format, capture_fps)
    assert [options["input_format"], options["framerate"]] == expected


def test_unavailable_capture_mode_is_refused_with_the_offers(capture_modes):
    with pytest.raises(InputError, match="YUYV at 5 fps, MJPG at 15 fps"):
        select_capture_options(capture_modes, "YUYV", 30)
