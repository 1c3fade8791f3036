import numpy as np

from endo_nav.api import Estimate, Settings, State
from endo_nav.pipeline.calibration_changes import CalibrationChangeDetector

OPTIONS = Settings().scheduling


def detect_changes(detector, focal_ratios):
    """One frame every half second."""
    return [
        detector.detect_change(
            Estimate(index * 500_000_000, State.TRACKING, lens_errors=np.log([ratio, 1, 1, 1])),
            OPTIONS,
        )[:18]
        for index, ratio in enumerate(focal_ratios)
    ]


def test_small_lens_error_is_not_reported():
    detector = CalibrationChangeDetector()
    assert detect_changes(detector, [1, 1.01, 0.99]) == ["", "", ""]
    assert detector.get_correction(OPTIONS) is None


def test_zoom_is_reported_at_most_once_a_second():
    detector = CalibrationChangeDetector()
    changes = detect_changes(detector, [1.05, 1.1, 1.1, 1.1, 1.105])
    assert changes == ["focal length x1.05", "", "focal length x1.10", "", ""]
    assert detector.get_correction(OPTIONS)["focal_length_ratio"] == 1.105
