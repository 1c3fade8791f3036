"""What the review of a finished run shows for a frame."""

from dataclasses import dataclass, field

import numpy as np

from endo_nav.config.options.integrity import IntegrityOptions
from endo_nav.guidance.proximity import ProximityMonitor
from endo_nav.guidance.state import GuidanceMonitor, GuidanceState
from endo_nav.guidance.status import get_banner_status
from endo_nav.runtime.arrays import Array

_TIME_TOLERANCE_S = 1e-4  # a float of seconds since 1970 resolves 2.4e-7 s


@dataclass(frozen=True)
class CtTrajectory:
    times_s: Array = field(default_factory=lambda: np.zeros(0))
    poses: Array = field(default_factory=lambda: np.zeros((0, 4, 4)))  # T_ct_camera, metres
    predicted_tres_mm: Array = field(default_factory=lambda: np.zeros(0))

    def find_indices(self, times_s: Array) -> Array:
        """Return the index of the pose at each of times_s, or -1 where there is none."""
        order = np.append(np.argsort(self.times_s, kind="stable"), -1)
        sorted_times_s = np.append(self.times_s, np.inf)[order]
        positions = np.searchsorted(sorted_times_s, times_s - _TIME_TOLERANCE_S)
        return np.where(
            sorted_times_s[positions] - times_s < _TIME_TOLERANCE_S, order[positions], -1
        )


def replay_state(
    time_s: float,
    live_state: GuidanceState | None,
    final_trajectory: CtTrajectory,
    proximity_monitor: ProximityMonitor,
    options: IntegrityOptions,
) -> tuple[GuidanceState, str]:
    """Return the state to draw for the frame at time_s, and a caption that names its source.

    It is live_state, unless that is None or has neither a CT pose nor an alert. Then it is the
    final pose, if there is one within the alert limit.
    """
    (index,) = final_trajectory.find_indices(np.array([time_s]))
    is_usable = index >= 0 and final_trajectory.predicted_tres_mm[index] <= options.alert_limit_mm
    if live_state and (
        live_state.T_ct_camera is not None or live_state.list_alerts() or not is_usable
    ):
        return live_state, "As shown during navigation."
    monitor = GuidanceMonitor(proximity_monitor)
    monitor.update_scope(
        time_s,
        is_tracking=bool(index >= 0),
        reason="the final result has no CT pose within alert_limit_mm for this frame",
        T_ct_camera=final_trajectory.poses[index] if is_usable else None,
        predicted_tre_mm=float(final_trajectory.predicted_tres_mm[index]) if is_usable else None,
    )
    caption = "Drawn from the final registration."
    if live_state:
        caption += f' Navigation showed "{get_banner_status(live_state).text}".'
    return monitor.get_state(time_s), caption
