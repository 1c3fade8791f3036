"""The calibration commands as functions. Each returns a report of its result's quality."""

from pathlib import Path
from typing import Any

import cv2
import numpy as np

from endo_nav.calibration.boards import Board, BoardDetection
from endo_nav.calibration.intrinsics import calibrate_intrinsics, estimate_board_pose
from endo_nav.calibration.rig import calibrate_extrinsics, solve_hand_eye, solve_pivot_calibration
from endo_nav.calibration.tracker import TrackerCalibration, solve_tracker_calibration
from endo_nav.config.settings import Settings
from endo_nav.geometry.camera import CameraCalibration
from endo_nav.geometry.frames import SECOND_NS
from endo_nav.geometry.transforms import invert_transform, make_transform, transform_points
from endo_nav.ingest.sources import open_recording
from endo_nav.io.calibration import read_calibration, write_calibration
from endo_nav.io.files import write_atomically
from endo_nav.io.trajectory import read_trajectory, serialize_pose
from endo_nav.io.yaml_files import dump_mapping
from endo_nav.pipeline.tool_navigator import ToolNavigator
from endo_nav.runtime.arrays import Array
from endo_nav.runtime.errors import InputError, NoResultError
from endo_nav.tools.rig import Rig, Tool, read_rig, read_rig_fields
from endo_nav.tools.tool_model import ToolModel

_SYNC_TOLERANCE_S = 0.017
# A calibration's residuals do not show a tracker's distortion, nor the jitter of its latency.
_MIN_TRACKER_SIGMA_MM = 0.3
_MIN_LATENCY_SIGMA_MS = 3.0
_PINHOLE_NAMES = ("fx", "fy", "cx", "cy")
_FISHEYE_NAMES = ("k1", "k2", "k3", "k4")
_RADIAL_TANGENTIAL_NAMES = ("k1", "k2", "p1", "p2", "k3", "k4", "k5", "k6")


def _validate_output_path(output_path: Path, rig_path: Path | None = None) -> None:
    if output_path.exists():
        raise InputError(f"{output_path} exists already: choose another --out, or remove it")
    if rig_path is not None and output_path.resolve().parent != rig_path.resolve().parent:
        raise InputError(
            f"--out is {output_path}; it must be in the directory of {rig_path}, since the paths "
            "in a rig file are relative"
        )


def _detect_board(source: Path, board: Board) -> tuple[list[BoardDetection], tuple[int, int]]:
    recording = open_recording(source, Settings())
    return board.detect_in_images(recording.images, recording.image_count)


def _detect_oriented_board(
    source: Path, board: Board, calibration: CameraCalibration
) -> tuple[list[BoardDetection], CameraCalibration]:
    """Also returns calibration, scaled to the recording's image size."""
    if board.kind != "charuco":
        raise InputError(
            f"--board is of kind {board.kind}; it must be charuco, the only kind with a unique "
            "orientation"
        )
    detections, size = _detect_board(source, board)
    return detections, calibration.resize_to(*size)


def _require_tool(rig: Rig, tool_name: str) -> Tool:
    if tool_name not in rig.tools:
        raise InputError(f"there is no tool '{tool_name}': choose from {', '.join(rig.tools)}")
    return rig.tools[tool_name]


def _read_ordered_poses(path: Path) -> tuple[Array, Array]:
    times_s, poses = read_trajectory(path)
    if len(times_s) < 2:
        raise NoResultError(f"{path} has {len(times_s)} poses")
    times_s, indices = np.unique(times_s, return_index=True)
    return times_s, poses[indices]


def _track_tool(rig: Rig, tool_name: str, run_directory: Path | None = None) -> tuple[Array, Array]:
    """Return the times in seconds and T_rig_tip, from a run's output or the rig's recordings."""
    tool = _require_tool(rig, tool_name)
    if run_directory is not None:
        return _read_ordered_poses(run_directory / "tools" / f"{tool_name}.tum")
    if rig.tracker is not None:
        if not rig.tracker.is_recording:
            raise InputError(
                "the tracker's source is live: record with launch --rig, and give its output "
                "directory to calibrate pivot --run or calibrate tracker"
            )
        times_s, poses = _read_ordered_poses(Path(tool.marker))
        return times_s - rig.tracker.latency_ms / 1000, poses @ tool.T_marker_tip
    rig.require_cameras()
    poses_by_time = {}
    with ToolNavigator(Rig(rig.cameras, {tool_name: tool}), Settings()) as navigator:
        for stamp_ns in navigator.read_recordings():
            pose = navigator.process_stamp(stamp_ns).tools[tool_name].estimate.pose
            if pose is not None:
                poses_by_time[stamp_ns / SECOND_NS] = pose
    return np.array(list(poses_by_time)), np.reshape(list(poses_by_time.values()), (-1, 4, 4))


def _write_updated_rig(
    rig_path: Path,
    output_path: Path,
    section: str,
    updates: dict[str, dict[str, Any]],
    tracker_update: dict[str, float] | None = None,
) -> None:
    fields = read_rig_fields(rig_path)
    for name, update in updates.items():
        fields[section][name] = fields[section][name] | update
    if tracker_update:
        fields["tracker"] = {key.lower(): value for key, value in fields["tracker"].items()}
        fields["tracker"] |= tracker_update
    write_atomically(output_path, dump_mapping(fields))


def draw_board(board: Board, output_path: Path) -> str:
    _validate_output_path(output_path)
    write_atomically(output_path, cv2.imencode(".png", board.draw_image())[1].tobytes())
    if board.kind == "charuco":
        return "Print it without distortion, and measure a square for --spacing-mm"
    return "Print it without distortion"


def calibrate_camera(source: Path, board: Board, output_path: Path) -> str:
    _validate_output_path(output_path)
    result = calibrate_intrinsics(*_detect_board(source, board))
    calibration = result.calibration
    sigmas = result.standard_deviations.tolist()
    stored_sigmas = dict(zip(_PINHOLE_NAMES, sigmas[:4], strict=True)) | {"distortion": sigmas[4:]}
    write_calibration(output_path, calibration, stored_sigmas)
    errors = "; ".join(
        f"{model} {error_px:.3f} px" for model, error_px in result.validation_errors_px.items()
    )
    is_fisheye = calibration.model == "equidistant"
    names = (*_PINHOLE_NAMES, *(_FISHEYE_NAMES if is_fisheye else _RADIAL_TANGENTIAL_NAMES))
    values = (*calibration.K[[0, 1, 0, 1], [0, 1, 2, 2]], *calibration.distortion)
    lines = [
        f"{calibration.model}, from {result.view_count} views. Held-out error: {errors}",
        f"{'parameter':<9}  {'value':>10}  standard deviation",
    ]
    for name, value, sigma in zip(names, values, sigmas, strict=False):
        lines.append(f"{name:<9}  {value:10.4f}  {f'{sigma:.4f}' if sigma else 'fixed'}")
    return "\n".join(lines)


def calibrate_rig(rig_path: Path, board: Board, output_path: Path) -> str:
    _validate_output_path(output_path, rig_path)
    detections = {}
    calibrations = {}
    rig = read_rig(rig_path, require_extrinsics=False)
    rig.require_cameras()
    for name, camera in rig.cameras.items():
        detections[name], calibrations[name] = _detect_oriented_board(
            Path(camera.source), board, camera.calibration
        )
    poses, error_px = calibrate_extrinsics(calibrations, detections)
    updates = {name: serialize_pose(pose) for name, pose in poses.items()}
    _write_updated_rig(rig_path, output_path, "cameras", updates)
    return f"Calibrated {len(poses)} cameras, with a reprojection error of {error_px:.2f} px"


def calibrate_pivot(
    rig_path: Path, tool_name: str, output_path: Path, run_directory: Path | None = None
) -> str:
    _validate_output_path(output_path, rig_path)
    rig = read_rig(rig_path)
    _, poses = _track_tool(rig, tool_name, run_directory)
    tool = rig.tools[tool_name]
    is_axisymmetric = not tool.marker and ToolModel(tool.mesh).is_axisymmetric
    tip, error_mm = solve_pivot_calibration(poses, is_axisymmetric)
    update = {"tip": transform_points(np.linalg.inv(tool.T_tip_mesh), tip).round(7).tolist()}
    if tool.marker:
        update["sigma_mm"] = round(max(error_mm, _MIN_TRACKER_SIGMA_MM), 2)
    _write_updated_rig(rig_path, output_path, "tools", {tool_name: update})
    return f"The tip moved by {1000 * np.linalg.norm(tip):.2f} mm; RMS error {error_mm:.2f} mm"


def _write_tracker_calibration(
    rig_path: Path, tool_name: str, result: TrackerCalibration, output_path: Path
) -> str:
    tracker = read_rig(rig_path).tracker
    assert tracker is not None
    # The poses were already corrected by the latency in the file.
    latency_ms = round(tracker.latency_ms + result.latency_ms, 1)
    latency_sigma_ms = round(max(result.latency_sigma_ms, _MIN_LATENCY_SIGMA_MS), 1)
    sigma_mm = round(max(result.sigma_mm, _MIN_TRACKER_SIGMA_MM), 2)
    _write_updated_rig(
        rig_path,
        output_path,
        "tools",
        {tool_name: {"optical": serialize_pose(result.T_body_optical), "sigma_mm": sigma_mm}},
        {"latency_ms": latency_ms, "latency_sigma_ms": latency_sigma_ms},
    )
    return (
        f"Calibrated the optical frame to {sigma_mm:g} mm from {result.pose_count} poses; "
        f"the tracker's latency is {latency_ms:g} ms, with a standard deviation of "
        f"{latency_sigma_ms:g} ms"
    )


def calibrate_tracker(
    rig_path: Path, tool_name: str, run_directory: Path, output_path: Path
) -> str:
    """Calibrate hand-eye and latency from a run in which the registered anatomy was fixed."""
    _validate_output_path(output_path, rig_path)
    rig = read_rig(rig_path)
    if rig.tracker is None:
        raise InputError(f"{rig_path} has no 'tracker' section: use calibrate hand-eye")
    body_times_s, T_rig_body = _track_tool(rig, tool_name, run_directory)
    times_s, T_ct_camera = _read_ordered_poses(run_directory / "trajectory_ct.tum")
    T_ct_target = make_transform(np.eye(3), T_ct_camera[:, :3, 3].mean(0))
    result = solve_tracker_calibration(
        body_times_s, T_rig_body, times_s, invert_transform(T_ct_camera) @ T_ct_target
    )
    return _write_tracker_calibration(rig_path, tool_name, result, output_path)


def calibrate_hand_eye(
    rig_path: Path, tool_name: str, source: Path, camera_path: Path, board: Board, output_path: Path
) -> str:
    _validate_output_path(output_path, rig_path)
    detections, calibration = _detect_oriented_board(source, board, read_calibration(camera_path))
    rig = read_rig(rig_path)
    body_times_s, T_rig_body = _track_tool(rig, tool_name)
    times_s = np.array([detection.stamp_ns / SECOND_NS for detection in detections])
    board_poses = [estimate_board_pose(calibration, detection)[0] for detection in detections]
    if rig.tracker is not None:
        result = solve_tracker_calibration(body_times_s, T_rig_body, times_s, np.array(board_poses))
        return _write_tracker_calibration(rig_path, tool_name, result, output_path)
    pose_pairs = []
    for time_s, T_camera_board in zip(times_s, board_poses, strict=True):
        delays_s = np.abs(body_times_s - time_s)
        if delays_s.min(initial=_SYNC_TOLERANCE_S) < _SYNC_TOLERANCE_S:
            pose_pairs.append((T_rig_body[delays_s.argmin()], T_camera_board))
    T_tip_optical, error_mm = solve_hand_eye(*np.reshape(pose_pairs, (-1, 2, 4, 4)).swapaxes(0, 1))
    updates = {tool_name: {"optical": serialize_pose(T_tip_optical)}}
    _write_updated_rig(rig_path, output_path, "tools", updates)
    return f"Calibrated the optical frame from {len(pose_pairs)} views; RMS error {error_mm:.2f} mm"
