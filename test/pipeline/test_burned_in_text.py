"""Text beside the endoscope's field can name the patient, so no output image may contain it."""

import base64
import re

import cv2
import numpy as np
import pytest

from endo_nav.config.settings import Settings
from endo_nav.geometry.camera import CameraCalibration, PinholeCamera
from endo_nav.io.calibration import write_calibration
from endo_nav.pipeline.inspection.dispatch import inspect_input
from endo_nav.pipeline.picking import write_pick_page


def write_recording(directory, has_field_stop=True, scene_level=150):
    """Write two 1280x720 images with text in their left fifth, and return their directory."""
    image = np.zeros((720, 1280, 3), np.uint8)
    if has_field_stop:
        cv2.circle(image, (640, 360), 340, (scene_level,) * 3, -1)
    else:
        image[:, 300:] = scene_level
    cv2.putText(image, "DOE, JANE", (10, 60), cv2.FONT_HERSHEY_SIMPLEX, 1.2, (255,) * 3, 3)
    recording = directory / "images"
    recording.mkdir()
    for index in range(2):
        cv2.imwrite(str(recording / f"{index}.png"), image)
    return recording


def assert_only_scene_is_visible(image, scene_level=150):
    height, width = image.shape[:2]
    assert image[:, : width // 5].max() < 10
    assert image[height // 2, width // 2] == pytest.approx(scene_level, abs=2)


@pytest.mark.parametrize(("has_field_stop", "scene_level"), [(True, 150), (False, 150), (True, 0)])
def test_inspection_image_has_no_text(tmp_path, has_field_stop, scene_level):
    recording = write_recording(tmp_path, has_field_stop, scene_level)
    image = inspect_input(str(recording), None, Settings()).image
    assert_only_scene_is_visible(image, scene_level)


def test_pick_page_has_no_text(tmp_path):
    camera = tmp_path / "camera.yaml"
    K = PinholeCamera(500, 640, 360, 1280).K
    write_calibration(camera, CameraCalibration(1280, 720, K, "plumb_bob", np.zeros(5)))
    landmarks = tmp_path / "points.csv"
    landmarks.write_text("label,l,p,s\nF1,1,2,3\n")
    page = tmp_path / "picks.html"
    write_pick_page(write_recording(tmp_path), camera, landmarks, page, Settings())
    content = base64.b64decode(re.search(r'"(/9j/[^"]+)"', page.read_text())[1])
    assert_only_scene_is_visible(cv2.imdecode(np.frombuffer(content, np.uint8), cv2.IMREAD_COLOR))
