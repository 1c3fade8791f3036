from dataclasses import replace

import numpy as np
import pytest

from endo_nav.config.settings import Settings
from endo_nav.geometry.transforms import convert_rotvec_to_pose, invert_transform, make_transform
from endo_nav.pipeline.tool_tips import ScopeCtPose, TipLocalizer
from endo_nav.simulation.noise import generate_smooth_noise
from endo_nav.tools.estimate import ToolEstimate
from endo_nav.tools.rig import Rig, make_builtin_tool
from endo_nav.tools.rig_to_ct import ScopeMapPose
from endo_nav.tracking.estimate import State


def test_the_tip_follows_a_moving_patient_and_expires_with_the_scope_pose(poses):
    rng = np.random.default_rng(0)
    T_tip_optical = convert_rotvec_to_pose(np.array([0, 0.001, 0, 0.5, 0, 0]))
    patient_motion = generate_smooth_noise(rng, len(poses), 50, 6) * np.repeat([0.002, 0.012], 3)
    T_rig_ct = convert_rotvec_to_pose(patient_motion + (0.1, 0, 0, 1, 0, 0))
    roll_angles = 2 + 0.25 * generate_smooth_noise(rng, len(poses), 40, 1)
    rolls = convert_rotvec_to_pose(np.outer(roll_angles, np.eye(6)[5]))
    tools = {
        "scope": replace(make_builtin_tool("endoscope"), T_tip_optical=T_tip_optical),
        "pointer": make_builtin_tool("pointer"),
    }
    localizer = TipLocalizer(Rig({}, tools), Settings())
    errors_mm = []
    for index, T_ct_camera in enumerate(poses):
        T_ct_tip = T_ct_camera @ convert_rotvec_to_pose(np.array([0.005, 0.003, 0.008, 0, 0, 0]))
        true_poses = {
            "scope": T_rig_ct[index] @ T_ct_camera @ invert_transform(T_tip_optical @ rolls[index]),
            "pointer": T_rig_ct[index] @ T_ct_tip,
        }
        estimates = {}
        for name, pose in true_poses.items():
            noise = convert_rotvec_to_pose(rng.normal(0, np.repeat([1e-4, 1e-3], 3)))
            estimates[name] = ToolEstimate(State.TRACKING, "", pose @ noise, 1e-8 * np.eye(6))
        scope_pose = ScopeCtPose(T_ct_camera, 0.3)
        _, results = localizer.localize_tips(index * 10**9 // 30, estimates, scope_pose)
        assert results.keys() == tools.keys()
        if results["pointer"].T_ct_tip is not None:
            errors_mm.append(1000 * np.linalg.norm((results["pointer"].T_ct_tip - T_ct_tip)[:3, 3]))
    assert len(errors_mm) > 90
    assert np.mean(errors_mm) < 0.7
    assert localizer.localize_tips(6 * 10**9, estimates, None)[0] is None


@pytest.mark.parametrize(
    ("earlier_scale", "earlier_segment_id"), [(3.0, "map"), (None, "map"), (None, "map_1")]
)
def test_the_first_scope_pose_in_the_ct_gives_a_tip_if_the_same_map_gave_the_roll(
    poses, earlier_scale, earlier_segment_id
):
    tools = {"scope": replace(make_builtin_tool("endoscope"), T_tip_optical=np.eye(4))}
    localizer = TipLocalizer(Rig({}, tools), Settings())
    roll = convert_rotvec_to_pose(np.eye(6)[5])
    T_camera_tip = convert_rotvec_to_pose(np.array([0.005, 0, 0.008, 0, 0, 0]))
    for index, pose in enumerate(poses):
        estimates = {
            name: ToolEstimate(State.TRACKING, "", pose @ offset, 1e-8 * np.eye(6))
            for name, offset in (("scope", roll), ("probe", T_camera_tip))
        }
        map_pose = ScopeMapPose(make_transform(pose[:3, :3], pose[:3, 3] / 3), 3.0, "map")
        scope_pose = ScopeCtPose(pose, 0.3)
        if index < len(poses) - 1:
            map_pose = ScopeMapPose(map_pose.T_map_camera, earlier_scale, earlier_segment_id)
            scope_pose = None
        _, results = localizer.localize_tips(
            index * 10**9 // 30, estimates, scope_pose, None, map_pose
        )
    if earlier_segment_id == "map":
        np.testing.assert_allclose(results["probe"].T_ct_tip, pose @ T_camera_tip, atol=1e-3)
    else:
        assert "roll" in results["probe"].reason


@pytest.mark.parametrize(("offset_mm", "is_fused"), [(0.4, True), (5, False)])
def test_the_rig_and_the_endoscope_are_fused_only_if_they_agree(poses, offset_mm, is_fused):
    tools = {"scope": replace(make_builtin_tool("endoscope"), T_tip_optical=np.eye(4))}
    localizer = TipLocalizer(Rig({}, tools), Settings())
    T_camera_tip = convert_rotvec_to_pose(np.array([0, 0, 0.008, 0, 0, 0]))
    offset = convert_rotvec_to_pose(np.eye(6)[0] * offset_mm / 1000)
    in_image = {"probe": ToolEstimate(State.TRACKING, "", T_camera_tip @ offset, 3e-8 * np.eye(6))}
    for index, pose in enumerate(poses):
        in_rig = {
            "scope": ToolEstimate(State.TRACKING, "", pose, 1e-8 * np.eye(6)),
            "probe": ToolEstimate(State.TRACKING, "", pose @ T_camera_tip, 1e-8 * np.eye(6)),
        }
        stamp_ns = index * 10**9 // 30
        _, results = localizer.localize_tips(stamp_ns, in_rig, ScopeCtPose(pose, 0.3), in_image)
    if is_fused:
        distance_mm = 1000 * np.linalg.norm(
            (results["probe"].T_ct_tip - pose @ T_camera_tip)[:3, 3]
        )
        assert 0.1 < distance_mm < 0.35
    else:
        assert results["probe"].T_ct_tip is None
        assert "disagree" in results["probe"].reason
