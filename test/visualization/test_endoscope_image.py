import av
import cv2
import numpy as np
import pytest

from endo_nav.geometry.camera import CameraCalibration
from endo_nav.ingest.raw_image import RawImage
from endo_nav.ingest.rectifier import Rectifier
from endo_nav.visualization.endoscope_image import EndoscopeImageCropper


@pytest.mark.parametrize("height", [540, 2160])
def test_crop_keeps_the_geometry_and_omits_text_outside_the_field(height):
    center = np.array([0.9 * height, 0.5 * height])
    focal = 0.6 * height
    camera_matrix = np.array([[focal, 0, center[0]], [0, focal, center[1]], [0, 0, 1]])
    calibration = CameraCalibration(
        height * 16 // 9, height, camera_matrix, "equidistant", np.zeros(4)
    )
    pixels = np.zeros((height, calibration.width, 3), np.uint8)
    cv2.circle(pixels, center.astype(int).tolist(), int(0.47 * height), (180, 90, 80), -1)
    spot = np.rint(center + 0.2 * height)
    cv2.circle(pixels, spot.astype(int).tolist(), height // 60, (180, 250, 80), -1)
    text_corner = (center - 0.44 * height).astype(int)
    cv2.rectangle(
        pixels, text_corner.tolist(), (text_corner + height // 30).tolist(), (0, 0, 255), -1
    )
    raw_image = RawImage(0, av.VideoFrame.from_ndarray(pixels, "rgb24"), calibration=calibration)
    rectifier = Rectifier(384)
    frame = rectifier(raw_image)

    result = EndoscopeImageCropper().crop_image(raw_image, rectifier.source_calibration, frame)
    assert result.image.shape[:2] == (result.calibration.height, result.calibration.width)
    assert len(result.image) == pytest.approx(min(0.92 * height, 1080), rel=0.03)
    assert result.image[..., 2].max() < 120
    centroid = np.argwhere(result.image[..., 1] > 170).mean(axis=0)[::-1]
    expected_ray = calibration.unproject_pixels(spot[None])
    assert result.calibration.unproject_pixels(centroid[None]) == pytest.approx(
        expected_ray, abs=2e-3
    )
