import numpy as np
import pytest
from scipy.spatial.transform import Rotation

from endo_nav.config.options.tools import ToolTrackingOptions
from endo_nav.geometry.transforms import apply_right_increment, make_look_at_pose
from endo_nav.tools.extrinsics import ExtrinsicsMonitor, PairMatches

CENTERS = {"left": np.array([-0.35, 0.45, 0.5]), "right": np.array([0.35, 0.45, 0.5])}
TRUE_POSES = {
    name: make_look_at_pose(center, -center, np.array([0, 0, 1.0]))
    for name, center in CENTERS.items()
}


def check_rig(rotations_deg):
    """Return the monitor of a rig whose file is wrong by the given rotation of each camera."""
    rng = np.random.default_rng(0)
    points = rng.uniform(-0.35, 0.35, (250, 3)) * (1, 1, 0.02)
    poses = {}
    rays = []
    for name, true_pose in TRUE_POSES.items():
        increment = np.radians([0, 0, 0, *rotations_deg.get(name, (0, 0, 0))])
        poses[name] = apply_right_increment(true_pose, increment)
        directions = (points - CENTERS[name]) @ true_pose[:3, :3] @ poses[name][:3, :3].T
        directions /= np.linalg.norm(directions, axis=1, keepdims=True)
        directions[:20] += rng.normal(0, 0.005, (20, 3))  # mismatches
        rays.append(directions + rng.normal(0, 1e-4, directions.shape))
    monitor = ExtrinsicsMonitor(poses, np.zeros(3), ToolTrackingOptions())
    baseline = CENTERS["right"] - CENTERS["left"]
    monitor.correct_extrinsics([PairMatches(("left", "right"), baseline, tuple(rays))])
    return monitor


@pytest.mark.parametrize("camera_name", CENTERS)
@pytest.mark.parametrize("rotation_deg", [(0.5, 0, 0), (0, 0.2, 0), (0, 0, -0.5)])
def test_a_rotated_camera_is_named_and_corrected(camera_name, rotation_deg):
    monitor = check_rig({camera_name: rotation_deg})
    (warning,) = monitor.list_warnings()
    assert warning.startswith(f"camera {camera_name} has rotated")
    for name, pose in monitor.camera_poses.items():
        error = Rotation.from_matrix(pose[:3, :3].T @ TRUE_POSES[name][:3, :3])
        assert np.degrees(error.magnitude()) < 0.04


def test_a_calibrated_rig_is_not_changed():
    monitor = check_rig({})
    assert all(np.allclose(monitor.camera_poses[name], TRUE_POSES[name]) for name in CENTERS)
    assert not monitor.list_warnings()


def test_a_rotation_about_the_baseline_names_both_cameras_and_counts_as_error():
    monitor = check_rig({"left": 0.5 * TRUE_POSES["left"][0, :3]})
    assert "left or right" in monitor.list_warnings()[0]
    assert np.degrees(monitor.rotation_sigma_rad) == pytest.approx(0.5, abs=0.05)


@pytest.mark.parametrize("angle_deg", [0.3, 1, 3])
@pytest.mark.parametrize("axes", [[(0, 1, 1), (0, -1, 1)], [(1, 0, 1), (0, 1, 0)]])
def test_a_rig_in_which_both_cameras_have_rotated_gives_no_pose(angle_deg, axes):
    monitor = check_rig(dict(zip(CENTERS, angle_deg * np.array(axes), strict=True)))
    assert "calibrate rig" in monitor.invalid_reason
