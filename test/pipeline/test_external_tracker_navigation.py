"""A simulated existing tracker, from its calibration to its pointer in the CT."""

import numpy as np
import pytest

from endo_nav.config.settings import Settings
from endo_nav.geometry.transforms import convert_rotvec_to_pose, invert_transform
from endo_nav.io.trajectory import write_trajectory
from endo_nav.pipeline.calibration import calibrate_pivot, calibrate_tracker
from endo_nav.pipeline.tool_navigator import ToolNavigator
from endo_nav.pipeline.tool_tips import ScopeCtPose
from endo_nav.runtime.errors import InputError, NoResultError
from endo_nav.tools.rig import read_rig

RIG_TEXT = """\
tracker: {source: file}
tools:
  endoscope: {marker: scope.tum, tip: [0, 0, 0]}
  pointer: {marker: pointer.tum, tip: [0, 0, 0]}
"""
T_TRACKER_CT = convert_rotvec_to_pose(np.array([0.3, -0.2, 1.2, 1, 2, 0.5]))
T_MARKER_OPTICAL = convert_rotvec_to_pose(np.array([0.03, 0.2, -0.02, -1.5, 0.4, 2]))
T_MARKER_TIP = convert_rotvec_to_pose(np.array([0.01, -0.02, 0.15, 0, 0, 0]))
TIP_POSITION = np.array([-0.1, -0.3, -0.49])  # in the CT
LATENCY_S = 0.08
STAMPS_NS = np.arange(240) * 10**9 // 30


def compute_scope_poses(times_s):
    phases = np.outer(times_s, (1.9, 2.3, 1.1, 1.7, 2.6, 0.7)) + np.arange(6)
    poses = convert_rotvec_to_pose(np.sin(phases) * (0.006, 0.006, 0.005, 0.25, 0.25, 0.2))
    poses[:, :3, 3] += TIP_POSITION - (0, 0, 0.012)
    return poses


def write_marker_poses(path, times_s, T_ct_marker):
    noise = np.random.default_rng(0).normal(0, 1, (len(times_s), 6)) * np.repeat([1e-4, 5e-4], 3)
    poses = T_TRACKER_CT @ T_ct_marker @ convert_rotvec_to_pose(noise)
    write_trajectory(path, np.rint((times_s + LATENCY_S) * 1e9).astype(int), poses)


def run_navigator(rig_path, output_directory=None):
    """Return the pointer's result at each stamp."""
    T_ct_camera = compute_scope_poses(STAMPS_NS / 1e9)
    with ToolNavigator(
        read_rig(rig_path), Settings(), output_directory=output_directory
    ) as navigator:
        return [
            navigator.process_stamp(int(stamp_ns), ScopeCtPose(pose, 0.3)).tools["pointer"]
            for stamp_ns, pose in zip(STAMPS_NS, T_ct_camera, strict=True)
        ]


def compute_errors_mm(results):
    poses = [result.T_ct_tip for result in results if result.T_ct_tip is not None]
    return np.array([1000 * np.linalg.norm(pose[:3, 3] - TIP_POSITION) for pose in poses])


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    """Holds the tracker's recording, a run with rig.yaml, and calibrated.yaml from that run."""
    directory = tmp_path_factory.mktemp("tracker")
    times_s = np.arange(480) / 60
    T_ct_marker = compute_scope_poses(times_s) @ invert_transform(T_MARKER_OPTICAL)
    write_marker_poses(directory / "scope.tum", times_s, T_ct_marker)
    T_ct_tip = compute_scope_poses(1.3 * times_s)
    T_ct_tip[:, :3, 3] = TIP_POSITION
    is_visible = np.abs(times_s - 5) > 0.25
    T_ct_marker = T_ct_tip[is_visible] @ invert_transform(T_MARKER_TIP)
    write_marker_poses(directory / "pointer.tum", times_s[is_visible], T_ct_marker)
    (directory / "rig.yaml").write_text(RIG_TEXT)
    run_navigator(directory / "rig.yaml", directory)
    T_ct_camera = compute_scope_poses(STAMPS_NS / 1e9)
    write_trajectory(directory / "trajectory_ct.tum", STAMPS_NS, T_ct_camera)
    calibrate_pivot(directory / "rig.yaml", "pointer", directory / "pivot.yaml", directory)
    calibrate_tracker(
        directory / "pivot.yaml", "endoscope", directory, directory / "calibrated.yaml"
    )
    return directory


def test_the_hand_eye_transform_the_latency_and_the_tip_are_calibrated(directory):
    rig = read_rig(directory / "calibrated.yaml")
    assert rig.tracker.latency_ms == pytest.approx(1000 * LATENCY_S, abs=2)
    error = np.abs(rig.tools["endoscope"].T_tip_optical - T_MARKER_OPTICAL)
    assert error[:3, 3].max() < 2e-4
    assert error[:3, :3].max() < np.radians(0.2)
    assert np.allclose(rig.tools["pointer"].T_marker_tip, T_MARKER_TIP, atol=2e-4)


def test_the_pointer_is_in_the_ct_except_while_its_marker_is_hidden(directory):
    results = run_navigator(directory / "calibrated.yaml")
    errors_mm = compute_errors_mm(results)
    assert len(errors_mm) > 0.85 * len(results)
    assert errors_mm.max() < 1
    assert results[150].reason == "the tracker has no pose of its marker at this stamp"
    assert errors_mm.mean() < results[100].predicted_tre_mm < 1.5


@pytest.mark.parametrize(
    ("old", "new"), [("latency_ms: ", "latency_ms: -2"), ("scope.tum", "pointer.tum")]
)
def test_a_wrong_calibration_gives_no_misleading_tip(directory, old, new):
    path = directory / "wrong.yaml"
    path.write_text((directory / "calibrated.yaml").read_text().replace(old, new))
    assert compute_errors_mm(run_navigator(path)).max(initial=0) < 2


def test_a_run_without_rotation_does_not_calibrate(directory, tmp_path):
    (tmp_path / "tools").mkdir()
    poses = np.tile(np.eye(4), (len(STAMPS_NS), 1, 1))
    for name in ("trajectory_ct.tum", "tools/endoscope.tum"):
        write_trajectory(tmp_path / name, STAMPS_NS, poses)
    with pytest.raises(NoResultError, match="tilted about two axes"):
        calibrate_tracker(directory / "rig.yaml", "endoscope", tmp_path, directory / "new.yaml")


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("file", "igtl://localhost:99999", "expected tf, topic, file or igtl"),
        ("file", "topic", "not a topic name"),
        ("file", "tf", "only endo-nav launch"),
        (
            "file}\ntools:\n  endoscope: {marker: scope.tum",
            "tf}\ntools:\n  a: {marker: a",
            "rename",
        ),
        ("tracker: {source: file}", "", "each need the other"),
        ("pointer.tum, tip: [0, 0, 0]", "pointer.tum, tip: [0, 0, 900]", "900 mm from its marker"),
        ("scope.tum", "missing.tum", "missing.tum"),
    ],
)
def test_an_invalid_tracker_is_refused(directory, old, new, message):
    (directory / "invalid.yaml").write_text(RIG_TEXT.replace(old, new))
    with pytest.raises(InputError, match=message):
        run_navigator(directory / "invalid.yaml")
