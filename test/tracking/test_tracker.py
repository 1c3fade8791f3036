"""The tracker on simulated video."""

import logging
from dataclasses import replace

import cv2
import numpy as np
import pytest

from endo_nav.geometry.frames import SECOND_NS, make_sensor_depth_map
from endo_nav.geometry.transforms import (
    apply_right_increment,
    convert_rotvec_to_pose,
    get_scale,
    invert_transform,
)
from endo_nav.ingest.rectifier import Rectifier
from endo_nav.simulation.motion import generate_scope_trajectory
from endo_nav.simulation.renderer import Instrument, render_anatomy
from endo_nav.simulation.scope import SimulatedScope
from endo_nav.tracking.estimate import State


def rotate_pose(pose, rotation_vector):
    return apply_right_increment(pose, np.r_[0, 0, 0, rotation_vector])


def get_tracked_map_ids(estimates):
    return {estimate.map_id for estimate in estimates if estimate.pose is not None}


def process_frame(harness, frame):
    result = harness.navigator.process_rectified_frame(frame)
    harness.navigator.run_deferred_jobs()
    return result.estimate


def test_pure_rotation_gives_no_translation(harness, anatomy, poses):
    rotation_per_frame = np.array([0.006, -0.004, 0.01])
    trajectory = [rotate_pose(poses[40], rotation_per_frame * max(n - 8, 0)) for n in range(45)]
    for estimate in harness.process_trajectory(anatomy, trajectory)[1:]:
        assert estimate.state == State.TRACKING
        assert np.linalg.norm(estimate.pose[:3, 3]) / estimate.median_depth < 0.005


def test_frozen_black_and_noise_images_get_no_pose(harness, anatomy, poses):
    harness.process_trajectory(anatomy, poses[:10])
    image, _ = harness.scope.render_frame(anatomy, poses[10])
    frozen_estimates = [harness.process_image(image, poses[10]) for _ in range(12)]
    assert frozen_estimates[0].pose is not None
    for estimate in frozen_estimates[9:]:
        assert estimate.pose is None
        assert "frozen" in estimate.reason
    assert all(estimate.pose is None for estimate in harness.process_black_frames(4))
    for seed in range(16):
        noise = np.random.default_rng(seed).integers(60, 200, image.shape, np.uint8) * (image > 0)
        assert harness.process_image(noise, poses[10]).pose is None


def test_repeated_stamp_gets_no_pose_and_state_changes_are_logged(harness, anatomy, poses, caplog):
    caplog.set_level(logging.INFO, "endo_nav.tracking.tracker")
    harness.process_trajectory(anatomy, poses[:5])
    harness.ground_truth_poses.pop()
    assert "stamp" in harness.process_trajectory(anatomy, poses[5:6])[0].reason
    assert harness.process_trajectory(anatomy, poses[6:7])[0].state == State.TRACKING
    states = [record.args[0] for record in caplog.records if record.name.endswith(".tracker")]
    assert states == [State.INITIALIZING, State.TRACKING, State.LOST, State.TRACKING]


def test_relocalization_succeeds_with_roll_and_an_instrument_in_view(harness, anatomy, poses):
    harness.process_trajectory(anatomy, poses[:70])
    T_world_map = harness.fit_map_to_ground_truth()
    harness.process_black_frames(10)
    harness.process_trajectory(
        anatomy,
        [rotate_pose(pose, [0, 0, 1.0]) for pose in poses[20:40]],
        Instrument((3.0, 2.0, -2.0), (0.8, 0.5, 6.0), 0.7),
    )
    errors_mm = harness.compute_position_errors_mm(80, T_world_map)
    assert np.isfinite(errors_mm[8:]).all()
    assert np.nanmax(errors_mm) < 0.5


def test_moving_instrument_does_not_bias_the_pose(harness, anatomy, poses):
    harness.process_trajectory(anatomy, poses[:40])
    T_world_map = harness.fit_map_to_ground_truth()
    for n in range(25):
        instrument = Instrument((3.0, 2.0, -2.0), (1.5 - 0.12 * n, 0.5, 5.0), 0.9)
        harness.process_trajectory(anatomy, poses[39:40], instrument)
    assert harness.compute_position_errors_mm(40, T_world_map).max() < 0.15


def test_other_nostril_starts_another_map(harness, anatomy, poses):
    harness.process_trajectory(anatomy, poses[:50])
    harness.process_black_frames(3)
    trajectory = generate_scope_trajectory(np.random.default_rng(5), anatomy, "left", [6, 14], 1.3)
    estimates = harness.process_trajectory(anatomy, trajectory)
    assert get_tracked_map_ids(estimates) == {1}
    assert estimates[-1].drift_sigma < 0.008  # Its initialization does not count as drift.
    assert harness.navigator.get_map_frame_id(1) == "map_1"


def test_overlapping_sub_map_is_merged(harness, anatomy, poses, caplog):
    caplog.set_level(logging.INFO, "endo_nav.tracking.loop_closing")
    harness.process_trajectory(anatomy, poses[:50])
    harness.process_black_frames(3)
    assert get_tracked_map_ids(harness.process_trajectory(anatomy, poses[:20:-2])) != {0}
    harness.navigator.finish_mapping()
    atlas = harness.navigator.atlas
    frame_indices = [round(keyframe.stamp_ns * 30e-9) for keyframe in atlas.keyframes]
    true_poses = np.array(harness.ground_truth_poses)[frame_indices]
    world_poses = harness.fit_map_to_ground_truth() @ atlas.keyframe_states["pose"]
    assert len(set(atlas.keyframe_states["map"])) == 1
    assert np.linalg.norm((world_poses - true_poses)[:, :3, 3], axis=1).max() < 0.001
    assert "Merged map" in caplog.text


def test_another_endoscope_continues_in_the_same_map(harness, anatomy, poses):
    harness.process_trajectory(anatomy, poses[:40])
    T_world_map = harness.fit_map_to_ground_truth()
    harness.process_black_frames(3)
    appearance = harness.scope.appearance
    harness.scope = SimulatedScope(np.random.default_rng(9), 360)
    harness.scope.appearance = appearance
    tilt = convert_rotvec_to_pose(np.array([0, 0, 0, np.radians(30), 0, 0]))
    harness.process_trajectory(anatomy, poses[15:35] @ tilt)
    assert harness.compute_position_errors_mm(-10, T_world_map).max() < 0.3
    assert len(set(harness.navigator.atlas.keyframe_states["calibration_id"])) == 2


def test_sensor_depth_gives_a_metric_map_and_tracks_without_texture(harness, anatomy, poses):
    rectifier = Rectifier(384)
    scope = harness.scope
    for index, pose in enumerate(poses[:55]):
        image, _ = scope.render_frame(anatomy, pose)
        frame = rectifier(scope.make_raw_image(index * SECOND_NS // 30, image))
        rays = frame.camera.resize_to(192).make_ray_grid()
        _, mask = frame.resize_frame(192)
        depth = render_anatomy(anatomy, pose, rays, scope.appearance).depth * mask
        frame = replace(frame, sensor_depth=make_sensor_depth_map(depth, frame.camera))
        if index >= 49:
            frame = replace(frame, image=cv2.randn(frame.image.copy(), (150, 100, 90), (2, 2, 2)))
        estimate = process_frame(harness, frame)
        harness.ground_truth_poses.append(pose)
    assert estimate.metric
    assert estimate.inlier_count == 0
    assert get_scale(harness.fit_map_to_ground_truth()) == pytest.approx(1, abs=0.02)
    true_pose = invert_transform(poses[0]) @ poses[54]
    assert np.linalg.norm((true_pose - estimate.pose)[:3, 3]) < 0.0003


def test_nan_depth_images_are_reported_and_tracking_continues(harness, anatomy, poses):
    nan_indices = [0, 1, 7, 8]
    rectifier = Rectifier(384)
    estimates = []
    for index, pose in enumerate(poses[:12]):
        image, rendering = harness.scope.render_frame(anatomy, pose)
        raw_image = harness.scope.make_raw_image(index * SECOND_NS // 30, image)
        depth = rendering.depth * (np.nan if index in nan_indices else 1)
        estimates.append(process_frame(harness, rectifier(replace(raw_image, depth=depth))))
    reported_mask = ["no valid depth" in estimate.reason for estimate in estimates]
    assert np.flatnonzero(reported_mask).tolist() == nan_indices
    assert all(estimate.metric and np.isfinite(estimate.pose).all() for estimate in estimates[3:])
