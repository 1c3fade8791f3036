"""Estimates the error of the optical axis that a frame's own covariance cannot show.

That covariance is relative to the landmarks in view. Weak tracking puts errors into the landmarks
themselves, and the registration sees them only once enough surface has been mapped beyond. The
factors are fitted to simulated runs with random degradations.
"""

import math

import numpy as np

from endo_nav.geometry.frames import SECOND_NS
from endo_nav.runtime.arrays import Array
from endo_nav.tracking.pose_optimizer import PoseEstimate

# Keyframes with an uncertain rotation. The registration's drift model covers the nominal sigma.
_NOMINAL_AXIS_SIGMA = 0.004
_KEYFRAME_FACTOR = 2.4  # Successive keyframes share their landmarks, so their errors add up.
_DECAY_PER_KEYFRAME = 0.93  # Of the variance, as the CT constrains the newer surface.
_DECAY_PER_FRAME = 0.99  # The same while tracking is strong, so that a resting scope recovers.

# Motion on few confirmed landmarks, where occluders and sliding contours can outvote the tissue.
_MIN_CONFIRMED_COUNT = 40  # The first frame with so many ends a map's initialization.
_SUPPORT_OFFSET = 10
_WEAK_VARIANCE_PER_DEPTH = 110.0  # In rad^2, over (confirmed_count + _SUPPORT_OFFSET)^4.
_DECAY_DISTANCE_DEPTHS = 5.0
# Assumed after a gap in tracking: a pose that rests on droplets shows no motion of its own.
_GAP_DISTANCE_DEPTHS = 1.0

# Jitter of the axis shows a rolling shutter, motion blur, pulsating tissue or an unsettled map.
_JITTER_FACTOR = 6.0
_JITTER_WEIGHT = 0.1  # Of each frame in the moving average.
_MAX_SQUARED_JITTER = 1e-3
_MAX_JITTER_INTERVAL_S = 1 / 30


class DriftMonitor:
    def __init__(self) -> None:
        self._keyframe_variance = 0.0
        self._weak_variance = 0.0
        self._squared_jitter = 0.0
        self._is_initialized = False
        self._last_stamp_ns = 0
        self._last_pose: Array | None = None
        self._axis_velocity: Array | None = None

    @property
    def axis_sigma(self) -> float:
        """The RMS error of the optical axis, in radians."""
        jitter_variance = _JITTER_FACTOR * self._squared_jitter
        return math.sqrt(self._keyframe_variance + self._weak_variance + jitter_variance)

    def add_frame(self, stamp_ns: int, estimate: PoseEstimate, is_continuous: bool) -> None:
        """is_continuous is false if the previous tracked frame is old or of another map."""
        if estimate.axis_variance < _NOMINAL_AXIS_SIGMA**2:
            self._keyframe_variance *= _DECAY_PER_FRAME
            self._weak_variance *= math.sqrt(_DECAY_PER_FRAME)
        self._is_initialized |= estimate.confirmed_count >= _MIN_CONFIRMED_COUNT
        axis_velocity = None
        distance_depths = _GAP_DISTANCE_DEPTHS
        if is_continuous and self._last_pose is not None:
            change = (estimate.pose - self._last_pose)[:3]
            elapsed_s = (stamp_ns - self._last_stamp_ns) / SECOND_NS
            axis_velocity = change[:, 2] / elapsed_s
            if self._axis_velocity is not None:
                interval_s = min(elapsed_s, _MAX_JITTER_INTERVAL_S)
                self._add_jitter((axis_velocity - self._axis_velocity) * interval_s)
            distance_depths = float(np.linalg.norm(change[:, 3])) / estimate.median_depth
        if self._is_initialized and estimate.inlier_count:
            self._add_motion(distance_depths, estimate.confirmed_count)
        self._axis_velocity = axis_velocity
        self._last_pose = estimate.pose
        self._last_stamp_ns = stamp_ns

    def add_keyframe(self, estimate: PoseEstimate) -> None:
        excess_variance = max(estimate.axis_variance - _NOMINAL_AXIS_SIGMA**2, 0)
        self._keyframe_variance *= _DECAY_PER_KEYFRAME
        self._keyframe_variance += _KEYFRAME_FACTOR * excess_variance

    def _add_jitter(self, jitter: Array) -> None:
        squared_jitter = min(float(jitter @ jitter), _MAX_SQUARED_JITTER)
        self._squared_jitter += _JITTER_WEIGHT * (squared_jitter - self._squared_jitter)

    def _add_motion(self, distance_depths: float, confirmed_count: int) -> None:
        rate = _WEAK_VARIANCE_PER_DEPTH / (confirmed_count + _SUPPORT_OFFSET) ** 4
        self._weak_variance *= math.exp(-distance_depths / _DECAY_DISTANCE_DEPTHS)
        self._weak_variance += rate * distance_depths
