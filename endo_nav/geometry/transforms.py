"""Rigid and similarity transforms as 4x4 matrices.

T_a_b maps points from frame b to frame a; S names a similarity. A pose vector or an increment is
(6,): a translation, then a rotation vector in radians. It is not an SE(3) twist.
"""

import cv2
import numpy as np
from scipy.spatial.transform import Rotation

from endo_nav.runtime.arrays import Array
from endo_nav.runtime.jit import jit_with_gil


def make_transform(linear: Array, translation: Array) -> Array:
    """Assemble (..., 4, 4) transforms from (..., 3, 3) linear parts and (..., 3) translations."""
    T = np.zeros((*linear.shape[:-2], 4, 4))
    T[..., :3, :3] = linear
    T[..., :3, 3] = translation
    T[..., 3, 3] = 1.0
    return T


@jit_with_gil
def invert_rigid_transform(T: Array) -> Array:
    """The kernel of invert_transform, for one float64 matrix."""
    inverse = np.eye(4)
    for i in range(3):
        for j in range(3):
            inverse[i, j] = T[j, i]
            inverse[i, 3] -= T[j, i] * T[j, 3]
    return inverse


def invert_transform(T: Array) -> Array:
    """Invert one rigid transform or a stack of them. Use np.linalg.inv for a similarity."""
    return (
        invert_rigid_transform(np.array(T, float, order="C")) if T.ndim == 2 else np.linalg.inv(T)
    )


def transform_points(T: Array, points: Array) -> Array:
    """Apply one (4, 4) transform to (..., 3) points."""
    return points @ T[:3, :3].T + T[:3, 3]


@jit_with_gil
def apply_left_increment(T: Array, increment: Array) -> Array:
    """Return convert_rotvec_to_pose(increment) @ T, by Rodrigues' formula on each column of T."""
    angle = np.sqrt(increment[3] ** 2 + increment[4] ** 2 + increment[5] ** 2) + 1e-150
    result = T.copy()
    x = increment[3] / angle
    y = increment[4] / angle
    z = increment[5] / angle
    sine = np.sin(angle)
    versine = 1 - np.cos(angle)
    for k in range(4):
        cross_x = y * T[2, k] - z * T[1, k]
        cross_y = z * T[0, k] - x * T[2, k]
        cross_z = x * T[1, k] - y * T[0, k]
        result[0, k] += (
            sine * cross_x + versine * (y * cross_z - z * cross_y) + increment[0] * T[3, k]
        )
        result[1, k] += (
            sine * cross_y + versine * (z * cross_x - x * cross_z) + increment[1] * T[3, k]
        )
        result[2, k] += (
            sine * cross_z + versine * (x * cross_y - y * cross_x) + increment[2] * T[3, k]
        )
    return result


def apply_right_increment(T: Array, increment: Array) -> Array:
    """Return T @ convert_rotvec_to_pose(increment): a motion in the pose's own frame."""
    return T @ convert_rotvec_to_pose(increment)


def convert_rotvec_to_pose(pose_vector: Array) -> Array:
    """Convert (..., 6) pose vectors to (..., 4, 4) rigid transforms."""
    if pose_vector.ndim == 1:  # Avoids SciPy's call overhead on the per-frame path.
        return apply_left_increment(np.eye(4), np.array(pose_vector, float))
    rotations = Rotation.from_rotvec(pose_vector[..., 3:6]).as_matrix()
    return make_transform(rotations, pose_vector[..., :3])


def convert_pose_to_rotvec(T: Array) -> Array:
    """Convert (..., 4, 4) rigid transforms to (..., 6) pose vectors."""
    if T.ndim == 2:
        return np.concatenate([T[:3, 3], cv2.Rodrigues(T[:3, :3])[0].ravel()])
    rotation_vectors = Rotation.from_matrix(T[..., :3, :3]).as_rotvec()
    return np.concatenate([T[..., :3, 3], rotation_vectors], axis=-1)


def convert_poses_to_tum(poses: Array) -> Array:
    """Convert (n, 4, 4) rigid transforms to (n, 7) rows of x y z qx qy qz qw, with qw >= 0."""
    if len(poses) == 0:
        return np.zeros((0, 7))
    return np.c_[poses[:, :3, 3], Rotation.from_matrix(poses[:, :3, :3]).as_quat(canonical=True)]


def convert_tum_to_poses(rows: Array) -> Array:
    """Convert (..., 7) rows of x y z qx qy qz qw to (..., 4, 4) rigid transforms."""
    if len(rows) == 0:
        return np.zeros((0, 4, 4))
    return make_transform(Rotation.from_quat(rows[..., 3:]).as_matrix(), rows[..., :3])


def rotate_covariance(pose: Array, covariance: Array) -> Array:
    """Express a (6, 6) covariance, given along the axes of pose, along its parent frame's axes."""
    rotation = np.zeros((6, 6))
    rotation[:3, :3] = pose[:3, :3]
    rotation[3:, 3:] = pose[:3, :3]
    return rotation @ covariance @ rotation.T


@jit_with_gil
def orthonormalize_rotation(T: Array) -> Array:
    """Remove rounding error from the rotation of T by one Newton step, in place. Returns T.

    The motion model would otherwise amplify that error from frame to frame.
    """
    rotation = T[:3, :3].copy()
    correction = rotation @ rotation.T @ rotation
    for i in range(3):
        for j in range(3):
            T[i, j] = 1.5 * rotation[i, j] - 0.5 * correction[i, j]
    return T


def get_scale(S: Array) -> Array:
    """Return the scale factors of (..., 4, 4) similarities."""
    return np.cbrt(np.linalg.det(S[..., :3, :3]))


def remove_scale(S: Array) -> Array:
    """Return the rigid transforms with the rotation and translation of (..., 4, 4) similarities."""
    return make_transform(S[..., :3, :3] / get_scale(S)[..., None, None], S[..., :3, 3])


def make_similarity(T: Array, scale: float | Array) -> Array:
    """Return the (..., 4, 4) similarities that multiply by scale and then apply T."""
    return make_transform(T[..., :3, :3] * np.asarray(scale)[..., None, None], T[..., :3, 3])


def convert_transform_to_mm(T: Array) -> Array:
    """Return the similarity that applies T and converts the result from meters to millimeters."""
    return np.asarray(np.diag([1000, 1000, 1000, 1]) @ T)


def fit_similarity(source: Array, target: Array) -> Array:
    """Return the least-squares S_target_source for (n, 3) point pairs (Umeyama 1991)."""
    centered_source = source - source.mean(0)
    centered_target = target - target.mean(0)
    rotation = Rotation.align_vectors(centered_target, centered_source)[0].as_matrix()
    covariance = np.sum(centered_target * (centered_source @ rotation.T))
    linear = rotation * covariance / np.sum(centered_source * centered_source)
    return make_transform(linear, target.mean(0) - linear @ source.mean(0))


def make_look_at_pose(position: Array, forward: Array, up: Array, roll: float = 0.0) -> Array:
    """Return the pose of an optical frame (x right, y down, z forward); roll is in radians."""
    z_axis = forward / np.linalg.norm(forward)
    x_axis = np.cross(z_axis, up)
    x_axis /= np.linalg.norm(x_axis)
    rotation = np.stack([x_axis, np.cross(z_axis, x_axis), z_axis], axis=1)
    return make_transform(rotation @ Rotation.from_rotvec([0, 0, roll]).as_matrix(), position)


def align_z_axes(directions: Array) -> Array:
    """Return (..., 3, 3) rotations whose z axes are the (..., 3) directions, at arbitrary roll."""
    z_axes = directions / np.linalg.norm(directions, axis=-1, keepdims=True)
    x_axes = np.cross(z_axes, [0.31, 0.17, 0.93])  # Any vector that is parallel to no usual axis.
    x_axes /= np.linalg.norm(x_axes, axis=-1, keepdims=True)
    return np.stack([x_axes, np.cross(z_axes, x_axes), z_axes], axis=-1)
