"""Integrity monitoring of tools: whether a tip may be given in the CT, and its predicted error."""

import math
from collections.abc import Iterable

from endo_nav.config.options.integrity import IntegrityOptions


def check_tip_integrity(errors_mm: Iterable[float], options: IntegrityOptions) -> float | str:
    """Return the predicted error of a tip in the CT, or the reason why it may not be shown.

    errors_mm are the independent RMS errors of the transforms between the CT and the tip.
    """
    predicted_tre_mm = math.hypot(*errors_mm)
    if predicted_tre_mm <= options.tip_alert_limit_mm:
        return predicted_tre_mm
    return (
        f"the predicted error of {predicted_tre_mm:.1f} mm exceeds "
        f"tip_alert_limit_mm={options.tip_alert_limit_mm:g}"
    )
