"""The result of tool tracking at one stamp."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from endo_nav.runtime.arrays import Array
from endo_nav.tracking.estimate import State


@dataclass(frozen=True)
class ToolEstimate:
    """Only a tool whose state is TRACKING has a pose."""

    state: State
    reason: str = ""
    pose: Array | None = None  # T_rig_tip
    covariance: Array | None = None  # (6, 6) along the rig's axes: translation, then rotation
    view_count: int = 0
    roll_observed: bool = False

    @classmethod
    def create_lost(cls, reason: str) -> Self:
        return cls(State.LOST, reason)

    @property
    def error_mm(self) -> float:
        """The predicted RMS error of the tip's position."""
        if self.covariance is None:
            return np.inf
        return 1000 * float(np.sqrt(np.trace(self.covariance[:3, :3])))
