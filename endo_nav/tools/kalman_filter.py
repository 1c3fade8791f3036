"""A constant-velocity Kalman filter over a hand-held tool's pose and velocity, in the tip frame."""

from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np

from endo_nav.geometry.transforms import (
    apply_right_increment,
    convert_pose_to_rotvec,
    convert_rotvec_to_pose,
    invert_transform,
)
from endo_nav.runtime.arrays import Array

_INITIAL_SIGMAS = np.repeat([0.01, 0.1, 0.1, 1.0], 3)  # m, rad, m/s, rad/s


def make_lever_arm(point: Array) -> Array:
    """Return (6, 6), from a small motion of a frame to that of its `point` (3,)."""
    x, y, z = point.tolist()
    lever_arm = np.eye(6)
    lever_arm[:3, 3:] = ((0, z, -y), (-z, 0, x), (y, -x, 0))
    return lever_arm


@dataclass(frozen=True)
class KalmanState:
    pose: Array  # T_rig_tip
    velocity: Array  # (6,) in m/s and rad/s
    covariance: Array  # (12, 12): pose, then velocity

    @classmethod
    def create_at_rest(cls, pose: Array) -> Self:
        return cls(pose, np.zeros(6), np.diag(_INITIAL_SIGMAS**2))

    @cached_property
    def information(self) -> Array:
        """The inverse of the pose's marginal covariance."""
        return np.linalg.inv(self.covariance[:6, :6])

    def predict_state(
        self, interval_s: float, rotation_center: Array, velocity_random_walk: Array
    ) -> "KalmanState":
        """Advance by interval_s.

        velocity_random_walk (6,) is the standard deviation of the change of velocity in one
        second. Its rotation is about rotation_center (3,), so it also moves the tip.
        """
        adjoint = make_lever_arm(-rotation_center)
        transition = np.eye(12) + interval_s * np.eye(12, k=6)
        noise = interval_s * (adjoint * velocity_random_walk**2 @ adjoint.T)
        process_noise = np.empty((12, 12))
        process_noise[:6, :6] = interval_s**2 / 3 * noise
        process_noise[:6, 6:] = process_noise[6:, :6] = interval_s / 2 * noise
        process_noise[6:, 6:] = noise
        return KalmanState(
            apply_right_increment(self.pose, self.velocity * interval_s),
            self.velocity,
            transition @ self.covariance @ transition.T + process_noise,
        )

    def rotate_about_axis(self, roll_rad: float) -> "KalmanState":
        """Return the same motion, in a tip frame that is rotated about its z axis."""
        roll = convert_rotvec_to_pose(np.eye(6)[5] * roll_rad)
        rotation = np.kron(np.eye(4), roll[:3, :3].T)
        return KalmanState(
            self.pose @ roll,
            rotation[:6, :6] @ self.velocity,
            rotation @ self.covariance @ rotation.T,
        )

    def correct_state(self, pose: Array, measurement_information: Array) -> "KalmanState":
        """Adopt pose, which was optimized with this state as its prior."""
        velocity_gain = self.covariance[6:, :6] @ self.information
        information = np.linalg.inv(self.covariance)
        information[:6, :6] += measurement_information
        covariance = np.linalg.inv(information)
        innovation = convert_pose_to_rotvec(invert_transform(self.pose) @ pose)
        return KalmanState(
            pose, self.velocity + velocity_gain @ innovation, (covariance + covariance.T) / 2
        )
