import re

import cv2
import numpy as np
import pytest

from endo_nav.calibration.boards import Board
from endo_nav.geometry.camera import CameraCalibration, make_pixel_grid
from endo_nav.geometry.transforms import convert_rotvec_to_pose, invert_transform, make_transform
from endo_nav.io.calibration import read_calibration, write_calibration
from endo_nav.io.yaml_files import parse_mapping
from endo_nav.simulation.rig_simulator import RigSimulator, generate_tool_trajectory
from endo_nav.tools.rig import make_builtin_tool, read_rig

K = np.array([[330, 0, 324.0], [0, 330, 236], [0, 0, 1]])
FISHEYE = CameraCalibration(640, 480, K, "equidistant", np.array([0.05, -0.01, 0, 0]))
BOARD = Board.parse_specification("charuco:7x5", 20)
BOARD_ARGUMENTS = ("--board", "charuco:7x5", "--spacing-mm", 20)
T_CENTER_BOARD = make_transform(np.eye(3), np.array([-0.07, -0.05, 0]))


def generate_board_poses(count):
    """Return T_camera_board for a board about 160 mm in front of the camera."""
    motions = np.random.default_rng(0).normal(0, (0.02, 0.015, 0.01, 0.3, 0.3, 0.3), (count, 6))
    return convert_rotvec_to_pose(motions + np.eye(6)[2] * 0.16) @ T_CENTER_BOARD


def write_board_images(directory, board_poses):
    """Render BOARD through FISHEYE, inside a circular field stop."""
    directory.mkdir()
    pixels = make_pixel_grid(640, 480).reshape(-1, 2)
    texture = cv2.GaussianBlur(BOARD.make_charuco_board().generateImage((700, 500)), (0, 0), 1.2)
    field_mask = (np.linalg.norm(pixels - (324, 236), axis=1) < 290).reshape(480, 640)
    rays = np.c_[FISHEYE.unproject_pixels(pixels), np.ones(len(pixels))]
    for index, pose in enumerate(board_poses):
        points = rays @ np.linalg.inv(pose[:3, [0, 1, 3]]).T
        texels = (points[:, :2] / points[:, 2:] * 5000 - 0.5).astype(np.float32)
        image = cv2.remap(
            texture, texels.reshape(480, 640, 2), None, cv2.INTER_LINEAR, borderValue=255
        )
        cv2.imwrite(str(directory / f"{index}.png"), image * field_mask)


def test_a_fisheye_is_calibrated_from_images(tmp_path, run_cli):
    write_board_images(tmp_path / "images", generate_board_poses(10))
    output_path = tmp_path / "camera.yaml"
    report = run_cli(
        "calibrate", "camera", tmp_path / "images", *BOARD_ARGUMENTS[:2], "--out", output_path
    )
    assert "Held-out" in report
    sigmas = parse_mapping(output_path.read_bytes())["standard_deviations"]
    assert 0 < sigmas["fx"] < 5
    assert len(sigmas["distortion"]) == len(read_calibration(output_path).distortion)
    assert re.search(rf"^fx .* {sigmas['fx']:.4f}$", report, re.MULTILINE)
    rays = np.random.default_rng(0).uniform(-0.5, 0.5, (50, 2))
    pixels = read_calibration(output_path).project_normalized_points(rays)
    assert np.abs(pixels - FISHEYE.project_normalized_points(rays)).max() < 2.5


def test_a_real_endoscope_is_calibrated(tmp_path, run_cli, data):
    output_path = tmp_path / "camera.yaml"
    board_arguments = ("--board", "asymmetric-circles:3x11")
    report = run_cli(
        "calibrate", "camera", data / "calibration/circles", *board_arguments, "--out", output_path
    )
    # OpenCV's own fit leaves 0.276 px on the images that it was fitted to.
    assert min(map(float, re.findall(r"([\d.]+) px", report.splitlines()[0]))) < 0.276
    fx, _, cx, _, _, cy = read_calibration(output_path).K[:2].ravel()
    assert [fx, cx, cy] == pytest.approx([649.5, 420.1, 361.5], rel=0.07)


def test_the_rig_extrinsics_are_calibrated(tmp_path, run_cli):
    T_a_b = convert_rotvec_to_pose(np.array([0.06, 0, 0.01, 0, -0.35, 0]))
    board_poses = generate_board_poses(5)
    write_board_images(tmp_path / "a", board_poses)
    write_board_images(tmp_path / "b", invert_transform(T_a_b) @ board_poses)
    write_calibration(tmp_path / "lens.yaml", FISHEYE)
    (tmp_path / "rig.yaml").write_text(
        "cameras:\n"
        "  a: {source: a, calibration: lens.yaml}\n"
        "  b: {source: b, calibration: lens.yaml}\n"
    )
    run_cli(
        "calibrate", "rig", tmp_path / "rig.yaml", *BOARD_ARGUMENTS, "--out", tmp_path / "new.yaml"
    )
    cameras = read_rig(tmp_path / "new.yaml").cameras
    assert np.allclose(invert_transform(cameras["a"].pose) @ cameras["b"].pose, T_a_b, atol=0.002)


def test_pivot_calibration_corrects_a_wrong_tip(tmp_path, run_cli):
    rng = np.random.default_rng(3)
    tilts = 0.25 * np.cos(np.arange(60)[:, None] / 10 + (0, 1.5))
    rotations = convert_rotvec_to_pose(np.c_[np.zeros((60, 3)), tilts, np.zeros(60)])
    simulator = RigSimulator(rng, 3)
    poses = generate_tool_trajectory(rng, 1, (0, 0, 0), (0.1, 0, 1)) @ rotations
    mesh = make_builtin_tool("screwdriver").mesh
    simulator.write_recording(tmp_path, {"screwdriver": (mesh, poses)})
    rig_path = tmp_path / "rig.yaml"
    rig_path.write_text(rig_path.read_text().replace("tip: [0, 0, 0]", "tip: [0, 0, -3]"))
    run_cli("calibrate", "pivot", rig_path, "--tool", "screwdriver", "--out", tmp_path / "new.yaml")
    tool = read_rig(tmp_path / "new.yaml").tools["screwdriver"]
    assert np.linalg.norm(tool.T_tip_mesh[:3, 3]) < 0.0005


def test_the_hand_eye_transform_is_calibrated_from_recordings(tmp_path, run_cli):
    phases = np.arange(50)[:, None] / 8
    T_tip_optical = convert_rotvec_to_pose(np.array([0, 0.001, -0.001, 0.2, 0, 0.5]))
    motions = np.c_[np.zeros((50, 3)), 0.22 * np.cos(phases + (0, 1.5)), 0.1 * phases]
    T_center_optical = convert_rotvec_to_pose(motions) @ make_transform(
        np.eye(3), np.array([0, 0, -0.16])
    )
    write_board_images(tmp_path / "scope", invert_transform(T_center_optical) @ T_CENTER_BOARD)
    write_calibration(tmp_path / "lens.yaml", FISHEYE)
    T_rig_center = convert_rotvec_to_pose(np.array([0, 0, -0.2, np.pi, 0, 0]))
    T_rig_tip = T_rig_center @ T_center_optical @ invert_transform(T_tip_optical)
    tools = {"endoscope": (make_builtin_tool("endoscope").mesh, T_rig_tip)}
    simulator = RigSimulator(np.random.default_rng(0), 3)
    simulator.write_recording(tmp_path, tools, {"endoscope": np.eye(4)})
    inputs = (tmp_path / "rig.yaml", tmp_path / "scope", "--camera", tmp_path / "lens.yaml")
    run_cli("calibrate", "hand-eye", *inputs, *BOARD_ARGUMENTS, "--out", tmp_path / "new.yaml")
    estimate = read_rig(tmp_path / "new.yaml").tools["endoscope"].T_tip_optical
    error = np.abs(estimate - T_tip_optical)
    assert error[:3, 3].max() < 0.001
    assert error[:3, :3].max() < 0.02
