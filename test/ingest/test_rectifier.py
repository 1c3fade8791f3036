import av
import cv2
import numpy as np
import pytest

from endo_nav.ingest.downscaler import ImageDownscaler
from endo_nav.ingest.rectifier import Rectifier
from endo_nav.simulation.scope import SimulatedScope


def test_field_stop_motion_and_zoom_are_compensated(anatomy, poses):
    scope = SimulatedScope(np.random.default_rng(0), 480)
    rectifier = Rectifier(384)
    first_frame = rectifier(scope.make_raw_image(0, scope.render_frame(anatomy, poses[0])[0]))
    window = cv2.createHanningWindow((256, 256), cv2.CV_64F)
    for shift_px in ((3, -2), (6, -4), (-40, 5)):
        scope.shift_field_stop(np.array(shift_px))
        image = scope.render_frame(anatomy, poses[0])[0]
        frame = rectifier(scope.make_raw_image(1, image))
        centers = (each.image[64:-64, 64:-64, 1].astype(float) for each in (first_frame, frame))
        assert np.hypot(*cv2.phaseCorrelate(*centers, window)[0]) < 1.5
        assert not frame.invalid_reason
    zoomed_image = cv2.warpAffine(image, cv2.getRotationMatrix2D((280, 245), 0, 0.85), (640, 480))
    frame = rectifier(scope.make_raw_image(2, zoomed_image))
    assert not frame.invalid_reason
    assert frame.lens_prior.field_stop_motion[0] == pytest.approx(np.log(0.85), abs=0.005)
    assert np.abs(frame.image - first_frame.image.astype(float))[frame.mask].mean() < 3
    square_image = image[:, :480].copy()
    assert "another shape" in rectifier(scope.make_raw_image(3, square_image)).invalid_reason


@pytest.mark.parametrize(("colorspace", "color_range"), [(1, 1), (5, 1), (1, 2)])
@pytest.mark.parametrize("factor", [2, 4])
def test_halved_yuv_planes_match_ffmpeg(phantom_images, colorspace, color_range, factor):
    pixels = av.VideoFrame.from_ndarray(phantom_images[0], "rgb24").reformat(format="yuv420p")
    pixels.colorspace = colorspace
    pixels.color_range = color_range
    half_image, full_image = (
        ImageDownscaler(pixels, np.array([100, 60]), np.array([200, 200]), scale)(pixels)
        for scale in (1 / factor, 1.0)
    )
    expected = cv2.resize(full_image, (200 // factor,) * 2, interpolation=cv2.INTER_AREA)
    assert np.abs(half_image - expected.astype(float)).mean() < 1.3 + 0.1 * factor
