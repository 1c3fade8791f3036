"""Reports how the lens that tracking estimates differs from the user's calibration."""

import math
from typing import Any

import numpy as np

from endo_nav.config.options.scheduling import SchedulingOptions
from endo_nav.geometry.frames import SECOND_NS
from endo_nav.geometry.lens import LENS_ERROR_COUNT
from endo_nav.runtime.arrays import Array
from endo_nav.tracking.estimate import Estimate


class CalibrationChangeDetector:
    def __init__(self) -> None:
        self._reported_errors: Array = np.zeros(LENS_ERROR_COUNT)
        self._latest_errors: Array = np.zeros(LENS_ERROR_COUNT)
        self._report_stamp_ns: int | None = None

    def detect_change(self, estimate: Estimate, options: SchedulingOptions) -> str:
        """Describe the lens if it has changed since the last report; otherwise return ""."""
        if estimate.lens_errors is None:
            return ""
        self._latest_errors = estimate.lens_errors
        if self._report_stamp_ns is not None:
            elapsed_s = abs(estimate.stamp_ns - self._report_stamp_ns) / SECOND_NS
            if elapsed_s < options.calibration_report_interval_s:
                return ""
        change = np.abs(estimate.lens_errors - self._reported_errors).max()
        if change <= options.min_reported_lens_change:
            return ""
        self._reported_errors = estimate.lens_errors.copy()
        self._report_stamp_ns = estimate.stamp_ns
        return format_correction(_convert_lens_errors(estimate.lens_errors))

    def get_correction(self, options: SchedulingOptions) -> dict[str, Any] | None:
        """Return `calibration_correction` of summary.json; None if the calibration holds."""
        if np.abs(self._latest_errors).max() <= options.min_reported_lens_change:
            return None
        return _convert_lens_errors(self._latest_errors)


def format_correction(correction: dict[str, Any]) -> str:
    x_deg, y_deg = correction["principal_point_shift_deg"]
    return (
        f"focal length x{correction['focal_length_ratio']:.2f}, "
        f"principal point moved ({x_deg:.1f}, {y_deg:.1f}) deg, "
        f"radial distortion {correction['division_coefficient_change']:+.3f}"
    )


def _convert_lens_errors(lens_errors: Array) -> dict[str, Any]:
    log_focal_ratio, shift_x, shift_y, coefficient_change = lens_errors.tolist()
    return {
        "focal_length_ratio": round(math.exp(log_focal_ratio), 4),
        "principal_point_shift_deg": [
            round(math.degrees(math.atan(shift)), 2) for shift in (shift_x, shift_y)
        ],
        "division_coefficient_change": round(coefficient_change, 4),
    }
