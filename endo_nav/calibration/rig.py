"""Calibration of the rig extrinsics, a tool tip, and the hand-eye transform of the endoscope."""

import numpy as np
from scipy.optimize import least_squares
from scipy.spatial.transform import Rotation

from endo_nav.calibration.boards import BoardDetection
from endo_nav.calibration.intrinsics import estimate_board_pose, project_board_points
from endo_nav.geometry.camera import CameraCalibration
from endo_nav.geometry.transforms import (
    convert_pose_to_rotvec,
    convert_rotvec_to_pose,
    invert_transform,
)
from endo_nav.runtime.arrays import Array, subsample_uniformly
from endo_nav.runtime.errors import NoResultError

_FRAME_INTERVAL_NS = 33_333_333
_MAX_FRAME_COUNT = 25
_MIN_ROTATION_SIGMA_RAD = 0.08
_MAX_RIG_ERROR_PX = 2.0
_MAX_TOOL_ERROR_MM = 2.0
_MIN_PIVOT_POSE_COUNT = 10
_MIN_HAND_EYE_POSE_COUNT = 6
_HAND_EYE_LEVER_ARM_M = 0.02  # converts a rotation error to a comparable translation

type _Node = str | int  # a camera's name, or the frame index of a board pose


def _select_common_frames(
    detections: dict[str, list[BoardDetection]],
) -> dict[tuple[str, int], BoardDetection]:
    """Index the detections by camera and frame; keep a subset of those that two cameras share."""
    indexed = {
        (name, round(detection.stamp_ns / _FRAME_INTERVAL_NS)): detection
        for name, camera_detections in detections.items()
        for detection in camera_detections
    }
    frames, camera_counts = np.unique([frame for _, frame in indexed], return_counts=True)
    common_frames = frames[camera_counts >= min(2, len(detections))]
    selected_frames: set[int] = set()
    for name in detections:
        camera_frames = np.array([frame for frame in common_frames if (name, frame) in indexed])
        max_count = _MAX_FRAME_COUNT // len(detections) + 2
        selected_frames.update(map(int, subsample_uniformly(camera_frames, max_count)))
    return {key: detection for key, detection in indexed.items() if key[1] in selected_frames}


def _chain_poses(
    board_poses: dict[tuple[str, int], Array], camera_count: int
) -> dict[_Node, Array]:
    """Return T_rig_node for every node connected to the first board pose, which is the origin."""
    poses: dict[_Node, Array] = {min((frame for _, frame in board_poses), default=0): np.eye(4)}
    for _ in range(2 * camera_count):
        for (name, frame), T_camera_board in board_poses.items():
            if frame in poses:
                poses.setdefault(name, poses[frame] @ invert_transform(T_camera_board))
            elif name in poses:
                poses[frame] = poses[name] @ T_camera_board
    return poses


def calibrate_extrinsics(
    calibrations: dict[str, CameraCalibration], detections: dict[str, list[BoardDetection]]
) -> tuple[dict[str, Array], float]:
    """Return each T_rig_camera and the RMS reprojection error in pixels.

    The rig frame is the board's at the first frame that two cameras share.
    """
    observations = _select_common_frames(detections)
    board_poses = {
        (name, frame): estimate_board_pose(calibrations[name], detection)[0]
        for (name, frame), detection in observations.items()
    }
    initial_poses = _chain_poses(board_poses, len(calibrations))
    for name in calibrations:
        if name not in initial_poses:
            raise NoResultError(f"{name} never saw the board at the same time as the other cameras")
    fixed_node, *variable_nodes = initial_poses

    def unpack_poses(parameters: Array) -> dict[_Node, Array]:
        poses = convert_rotvec_to_pose(parameters.reshape(-1, 6))
        return {fixed_node: np.eye(4)} | dict(zip(variable_nodes, poses, strict=True))

    def compute_residuals(parameters: Array) -> Array:
        poses = unpack_poses(parameters)
        residuals = []
        for (name, frame), detection in observations.items():
            if frame in poses:
                T_camera_board = invert_transform(poses[name]) @ poses[frame]
                pixels = project_board_points(calibrations[name], T_camera_board, detection.points)
                residuals.append((pixels - detection.pixels).ravel())
        return np.concatenate(residuals)

    initial_guess = np.concatenate(
        [convert_pose_to_rotvec(initial_poses[node]) for node in variable_nodes]
    )
    result = least_squares(
        compute_residuals, initial_guess, loss="soft_l1", x_scale="jac", max_nfev=30
    )
    error_px = float(np.sqrt(2 * np.mean(result.fun**2)))
    if error_px > _MAX_RIG_ERROR_PX:
        raise NoResultError(
            f"the reprojection error is {error_px:.1f} px, over the limit of "
            f"{_MAX_RIG_ERROR_PX:g} px: hold the board still at each position, and check each "
            "camera's calibration"
        )
    poses = unpack_poses(result.x)
    return {name: poses[name] for name in calibrations}, error_px


def _varies_about_two_axes(vectors: Array) -> bool:
    """Check the second principal standard deviation of directions or rotation vectors (n, 3)."""
    singular_values = np.linalg.svd(vectors - vectors.mean(0), compute_uv=False)
    return bool(singular_values[1] >= _MIN_ROTATION_SIGMA_RAD * np.sqrt(len(vectors)))


def solve_pivot_calibration(poses: Array, is_axisymmetric: bool) -> tuple[Array, float]:
    """Return the point in the tool frame that poses (n, 4, 4) keep fixed, and the RMS error in mm.

    The point of an axisymmetric tool is constrained to its axis.
    """
    if len(poses) < _MIN_PIVOT_POSE_COUNT or not _varies_about_two_axes(poses[:, :3, 2]):
        raise NoResultError(
            f"the tool has {len(poses)} poses; it needs {_MIN_PIVOT_POSE_COUNT} or more in which "
            "it pivots about its tip, in two directions and by 20 degrees or more"
        )
    variable_mask = np.array([not is_axisymmetric, not is_axisymmetric, True])
    blocks = [poses[:, :3, :3] * variable_mask, np.broadcast_to(-np.eye(3), (len(poses), 3, 3))]
    design = np.concatenate(blocks, axis=2).reshape(-1, 6)
    translations = poses[:, :3, 3].ravel()
    solution = np.linalg.lstsq(design, -translations, rcond=None)[0]
    error_mm = 1000 * float(np.sqrt(3 * np.mean((design @ solution + translations) ** 2)))
    if error_mm > _MAX_TOOL_ERROR_MM:
        raise NoResultError(
            f"the pivot point moved by {error_mm:.1f} mm RMS, over the limit of "
            f"{_MAX_TOOL_ERROR_MM:g} mm: keep the tip in one position"
        )
    return solution[:3], error_mm


def compute_hand_eye_residuals_mm(T_rig_board: Array) -> Array:
    """Return the deviations of a fixed board's poses (n, 4, 4) from their mean."""
    column_scales = np.r_[np.full(3, _HAND_EYE_LEVER_ARM_M), 1]
    return np.asarray((T_rig_board - T_rig_board.mean(0))[:, :3] * column_scales).ravel() * 1000


def solve_hand_eye(T_rig_body: Array, T_camera_board: Array) -> tuple[Array, float]:
    """Return T_body_optical and the RMS error in mm, from poses (n, 4, 4) around a fixed board."""
    pose_count = len(T_rig_body)
    body_rotvecs = convert_pose_to_rotvec(invert_transform(T_rig_body[:1]) @ T_rig_body)[:, 3:]
    if pose_count < _MIN_HAND_EYE_POSE_COUNT or not _varies_about_two_axes(body_rotvecs):
        raise NoResultError(
            f"the scope has a pose from both sources in {pose_count} frames; it needs "
            f"{_MIN_HAND_EYE_POSE_COUNT} or more, tilted about two axes by 20 degrees or more"
        )

    def compute_residuals_mm(parameters: Array) -> Array:
        T_body_optical = convert_rotvec_to_pose(parameters)
        return compute_hand_eye_residuals_mm(T_rig_body @ T_body_optical @ T_camera_board)

    # Both frames rotate about the same axes, which gives their relative orientation.
    rotation = Rotation.align_vectors(
        body_rotvecs,
        convert_pose_to_rotvec(T_camera_board[0] @ invert_transform(T_camera_board))[:, 3:],
    )[0]
    initial_guess = np.r_[np.zeros(3), rotation.as_rotvec()]
    result = least_squares(compute_residuals_mm, initial_guess, loss="soft_l1", x_scale="jac")
    error_mm = float(np.sqrt(np.sum(result.fun**2) / pose_count))
    if error_mm > _MAX_TOOL_ERROR_MM:
        raise NoResultError(
            f"the hand-eye error is {error_mm:.1f} mm, over the limit of {_MAX_TOOL_ERROR_MM:g} "
            "mm: keep the camera head from rotating, and check --spacing-mm"
        )
    return convert_rotvec_to_pose(result.x), error_mm
