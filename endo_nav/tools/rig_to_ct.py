"""T_ct_rig by way of the endoscope: the rig tracks its body, and its video gives T_ct_camera.

The camera head rotates relative to the body about the optical axis, so that roll angle is
estimated from the motions of both.
"""

from collections import deque
from typing import NamedTuple

import numpy as np

from endo_nav.config.options.tools import ToolTrackingOptions
from endo_nav.geometry.frames import SECOND_NS
from endo_nav.geometry.transforms import (
    convert_pose_to_rotvec,
    convert_rotvec_to_pose,
    invert_transform,
)
from endo_nav.runtime.arrays import Array

_BASELINE_NS = 2 * SECOND_NS // 5
_MAX_GAP_NS = SECOND_NS // 2
_DISCREPANCY_HOLD_NS = SECOND_NS
_MAX_PENDING_COUNT = 150
_LEVER_ARM_M = 0.1  # converts a rotation to a comparable translation
_MOTION_SIGMA_M = 0.0012  # both trackers' noise, and the patient's motion, over one baseline
_ROLL_DRIFT_RAD = np.radians(0.15)  # for each frame
_ORIENTATION_SIGMA_RAD = np.radians(0.3)  # of T_ct_rig, apart from the roll


class ScopeMapPose(NamedTuple):
    """The endoscope in a map. Its motion is accurate even while its CT pose is not."""

    T_map_camera: Array  # map units
    scale: float | None  # metres for each map unit; None until the map is registered
    segment_id: str = ""  # motion is measured only between poses with the same one


class _PosePair(NamedTuple):
    stamp_ns: int
    T_rig_optical: Array  # without the camera head's roll
    T_map_camera: Array


def _compute_relative_motion(reference: Array, pose: Array) -> Array:
    return convert_pose_to_rotvec(invert_transform(reference) @ pose)


def _get_lateral_motion(motion: Array) -> Array:
    """Return the translation and the rotation normal to z, as complex numbers in metres."""
    return np.asarray((motion[[0, 3]] + 1j * motion[[1, 4]]) * (1, _LEVER_ARM_M))


class RigToCtEstimator:
    def __init__(self, T_tip_optical: Array, options: ToolTrackingOptions) -> None:
        self._T_tip_optical = T_tip_optical
        self._max_roll_sigma_rad = np.radians(options.max_roll_sigma_deg)
        self._scale = 1.0
        self._segment_id = ""
        self._pending_pairs: deque[_PosePair] = deque(maxlen=_MAX_PENDING_COUNT)  # without a scale
        self._history: deque[_PosePair] = deque()
        self._roll_information_vector = 0j  # argument: the roll; modulus: its information
        self._discrepancies_mm: deque[tuple[int, float]] = deque()  # by stamp

    @property
    def motion_discrepancy_mm(self) -> float:
        """The most by which the two sources have recently disagreed on the lens's translation.

        It shows a wrong hand-eye transform or latency, a frozen pose, or a motion of the patient.
        """
        return max((discrepancy_mm for _, discrepancy_mm in self._discrepancies_mm), default=0.0)

    @property
    def roll_sigma_rad(self) -> float:
        information = abs(self._roll_information_vector)
        return float(information**-0.5) if information else np.inf

    def update_roll(self, stamp_ns: int, T_rig_tip: Array, map_pose: ScopeMapPose) -> None:
        """Add the poses of the endoscope's body and of its lens at one stamp."""
        current = _PosePair(stamp_ns, T_rig_tip @ self._T_tip_optical, map_pose.T_map_camera)
        if map_pose.segment_id != self._segment_id:
            self._segment_id = map_pose.segment_id
            self._pending_pairs.clear()
            self._restart_history()
        self._pending_pairs.append(current)
        if map_pose.scale is not None:
            self._scale = map_pose.scale
            while self._pending_pairs:
                self._add_pair(self._pending_pairs.popleft())

    def _restart_history(self) -> None:
        self._history.clear()
        self._roll_information_vector = 0j

    def _add_pair(self, current: _PosePair) -> None:
        stamp_ns = current.stamp_ns
        if self._history and not 0 < stamp_ns - self._history[-1].stamp_ns < _MAX_GAP_NS:
            self._restart_history()  # the camera head may have rotated in the gap
        if self._history:
            self._predict_roll(self._history[-1], current)
        self._history.append(current)
        while stamp_ns - self._history[0].stamp_ns > _BASELINE_NS:
            self._measure_roll(self._history.popleft(), current)
        self._measure_discrepancy(self._history[0], current)

    def compute_transform(self, T_ct_camera: Array) -> Array | None:
        """Return T_ct_rig at the last update, or None until lateral motion determines the roll."""
        if self.roll_sigma_rad >= self._max_roll_sigma_rad:
            return None
        roll = convert_rotvec_to_pose(np.eye(6)[5] * float(np.angle(self._roll_information_vector)))
        return T_ct_camera @ invert_transform(self._history[-1].T_rig_optical @ roll)

    def _compute_camera_motion(self, reference: _PosePair, other: _PosePair) -> Array:
        motion = _compute_relative_motion(reference.T_map_camera, other.T_map_camera)
        motion[:3] *= self._scale
        return motion

    def _predict_roll(self, previous: _PosePair, current: _PosePair) -> None:
        roll_change = (
            self._compute_camera_motion(previous, current)[5]
            - _compute_relative_motion(previous.T_rig_optical, current.T_rig_optical)[5]
        )
        self._roll_information_vector *= np.exp(1j * roll_change) / (
            1 + abs(self._roll_information_vector) * _ROLL_DRIFT_RAD**2
        )

    def _measure_roll(self, previous: _PosePair, current: _PosePair) -> None:
        body_motion = _get_lateral_motion(
            _compute_relative_motion(current.T_rig_optical, previous.T_rig_optical)
        )
        camera_motion = _get_lateral_motion(self._compute_camera_motion(current, previous))
        # Motions of different magnitude mean that the patient moved.
        discrepancy = np.abs(np.abs(body_motion) - np.abs(camera_motion))
        variance = _MOTION_SIGMA_M**2 + 4 * discrepancy**2
        overlap_factor = max(len(self._history) / 3, 1)  # consecutive baselines are correlated
        self._roll_information_vector += (
            np.sum(body_motion * camera_motion.conj() / variance) / overlap_factor
        )

    def _measure_discrepancy(self, previous: _PosePair, current: _PosePair) -> None:
        body = _compute_relative_motion(current.T_rig_optical, previous.T_rig_optical)
        camera = self._compute_camera_motion(current, previous)
        roll = np.exp(1j * np.angle(self._roll_information_vector))
        lateral_m = abs(_get_lateral_motion(body)[0] - roll * _get_lateral_motion(camera)[0])
        discrepancies = self._discrepancies_mm
        if self.roll_sigma_rad < self._max_roll_sigma_rad:
            discrepancies.append(
                (current.stamp_ns, 1000 * np.hypot(lateral_m, body[2] - camera[2]))
            )
        while discrepancies and abs(current.stamp_ns - discrepancies[0][0]) > _DISCREPANCY_HOLD_NS:
            discrepancies.popleft()

    def predict_error_mm(self, T_rig_scope: Array, tip_position: Array) -> float:
        """Return the error that T_ct_rig's orientation adds at tip_position (3,), in the rig."""
        distance_m = np.linalg.norm(tip_position - (T_rig_scope @ self._T_tip_optical)[:3, 3])
        return 1000 * float(distance_m * np.hypot(self.roll_sigma_rad, _ORIENTATION_SIGMA_RAD))
