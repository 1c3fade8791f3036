import cv2
import numpy as np

from endo_nav.config.options.tracking import TrackingOptions
from endo_nav.geometry.camera import PinholeCamera
from endo_nav.geometry.frames import Frame
from endo_nav.tracking.lens_occlusion import LensOcclusionDetector

SIZE = 192
NOISE = np.random.default_rng(0).normal(size=(SIZE, SIZE)).astype(np.float32)
TISSUE = (1 + 1.5 * cv2.GaussianBlur(NOISE, (0, 0), 4))[..., None] * (170, 95, 85)
BLOOD = cv2.GaussianBlur(np.float32(np.arange(SIZE) % 64 < 24) * np.ones_like(NOISE), (0, 0), 3)


def detect_occlusion(detector, tissue_shifts, blood_shifts, absorption=(0.2, 0.9, 0.9)):
    """Return the last frame's masked fraction; a blood shift of None is a clean view."""
    for tissue_shift, blood_shift in zip(tissue_shifts, blood_shifts, strict=True):
        image = np.roll(TISSUE, tissue_shift, axis=1)
        if blood_shift is not None:
            image = image * (1 - np.roll(BLOOD, blood_shift, axis=1)[..., None] * absorption)
        camera = PinholeCamera(100.0, 95.5, 95.5, SIZE)
        frame = Frame(0, image.clip(0, 255).astype(np.uint8), np.ones((SIZE, SIZE), bool), camera)
        mask = detector.compute_clear_mask(frame)
    return 1 - mask.mean()


def test_blood_on_the_lens_is_masked_and_released_at_once():
    detector = LensOcclusionDetector(TrackingOptions())
    assert detect_occlusion(detector, range(0, 80, 8), [0] * 10) > 0.2
    assert detector.describe_occlusion() == "blood on the lens"
    assert detect_occlusion(detector, [72], [None]) == 0
    assert detector.describe_occlusion() == ""


def test_blood_that_moves_with_the_tissue_is_not_masked():
    shifts = range(0, 140, 14)
    assert detect_occlusion(LensOcclusionDetector(TrackingOptions()), shifts, shifts) < 0.03


def test_a_contour_against_dark_tissue_is_not_reported_as_blood():
    detector = LensOcclusionDetector(TrackingOptions())
    assert detect_occlusion(detector, range(0, 80, 8), [0] * 10, (0.7, 0.9, 0.9)) > 0.1
    assert detector.describe_occlusion() == ""
