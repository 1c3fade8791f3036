"""The tracker's result for one frame."""

from dataclasses import dataclass
from enum import StrEnum

from endo_nav.runtime.arrays import Array


class State(StrEnum):
    """The tracking state. Its values appear in output files and ROS messages."""

    INITIALISING = "initialising"
    INITIALIZING = INITIALISING
    TRACKING = "tracking"
    LOST = "lost"


@dataclass(frozen=True)
class Estimate:
    """A frame's tracking result. pose and covariance are None unless state is TRACKING.

    landmarks, reach and target are aliases of inlier_count, median_depth and look_at_point.
    """

    stamp_ns: int
    state: State
    reason: str = ""  # Why there is no pose, or a warning about this one.
    map_id: int = 0
    pose: Array | None = None  # (4, 4) T_map_camera, in map units.
    # (6, 6) along the map's axes, translation first; relative to the observed landmarks.
    covariance: Array | None = None
    landmarks: int = 0
    reach: float = 0.0
    metric: bool = False  # Whether map units are meters.
    # (4,) how the lens differs from the calibration: see geometry/lens.py. It includes the field
    # stop's motion, and is 0 while the calibration holds.
    lens_errors: Array | None = None
    axis_sigma: float = 0.0  # RMS error of the optical axis in radians, from the calibration.
    drift_sigma: float = 0.0  # The same from weakly tracked keyframes; see DriftMonitor.

    @property
    def inlier_count(self) -> int:
        """The number of landmarks that support the pose."""
        return self.landmarks

    @property
    def median_depth(self) -> float:
        """The median depth of the inlier landmarks, in map units."""
        return self.reach

    @property
    def look_at_point(self) -> Array | None:
        """The (3,) map point on the optical axis at median_depth."""
        return None if self.pose is None else self.pose[:3] @ (0, 0, self.median_depth, 1)

    target = look_at_point
