import io
from dataclasses import replace

import av
import numpy as np
import pytest

from endo_nav.ingest.freeze import FROZEN_REASON
from endo_nav.ingest.raw_image import RawImage
from endo_nav.ingest.rectifier import Rectifier
from endo_nav.io.calibration import read_calibration


@pytest.fixture(scope="module")
def find_frozen_frames(phantom):
    calibration = read_calibration(phantom / "camera.yaml")

    def rectify_frames(frames):
        rectifier = Rectifier(384)
        images = (RawImage(round(index * 1e9 / 30), frame) for index, frame in enumerate(frames))
        reasons = [
            rectifier(replace(image, calibration=calibration)).invalid_reason for image in images
        ]
        return np.array(reasons) == FROZEN_REASON

    return rectify_frames


@pytest.mark.parametrize(
    "options",
    [
        {"crf": "18", "g": "250"},
        {"crf": "23", "g": "8"},
        {"crf": "35", "g": "2"},
        {"crf": "45", "g": "25"},
        {"b": "400k", "g": "1"},
        {"b": "2M", "g": "250", "tune": "zerolatency"},
        {"crf": "28", "g": "15", "intra-refresh": "1", "tune": "zerolatency"},
    ],
    ids=str,
)
def test_compressed_freeze_is_detected_within_half_a_second(
    phantom_images, encode_video, find_frozen_frames, options
):
    images = [*phantom_images[:15], *[phantom_images[14]] * 25]
    file = encode_video(io.BytesIO(), images, "matroska", options=options | {"preset": "veryfast"})
    with av.open(io.BytesIO(file.getvalue())) as video:
        is_frozen = find_frozen_frames(video.decode())
    assert not is_frozen[:15].any()
    assert is_frozen[14 + 15 :].all()


def test_still_scope_with_sensor_noise_is_live(phantom_images, find_frozen_frames):
    rng = np.random.default_rng(0)
    image = phantom_images[0]
    images = ((image + rng.normal(0.5, 1, image.shape)).clip(0, 255) for _ in range(25))
    frames = (av.VideoFrame.from_ndarray(image.astype(np.uint8)) for image in images)
    assert not find_frozen_frames(frames).any()


def test_source_is_live_again_after_a_freeze(phantom_images, find_frozen_frames):
    images = [*[phantom_images[0]] * 20, *phantom_images[1:]]
    is_frozen = find_frozen_frames(map(av.VideoFrame.from_ndarray, images))
    assert is_frozen[9:20].all()
    assert not is_frozen[20 + 12 :].any()


def test_motion_that_reverses_exactly_is_live(phantom_images, find_frozen_frames):
    images = [*phantom_images, *phantom_images[-2::-1]]
    assert not find_frozen_frames(map(av.VideoFrame.from_ndarray, images)).any()
