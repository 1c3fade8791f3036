from dataclasses import replace

import numpy as np

from endo_nav.config.options.tracking import KeyframeOptions, TrackingOptions
from endo_nav.config.settings import read_settings
from endo_nav.evaluation.harness import SimulationHarness
from endo_nav.geometry.frames import SECOND_NS
from endo_nav.geometry.transforms import convert_rotvec_to_pose, make_similarity, remove_scale
from endo_nav.mapping.store import MapStore, load_map
from endo_nav.mapping.surface_mapper import SurfaceMapper
from endo_nav.tracking import tracker
from endo_nav.tracking.keyframe_culling import remove_keyframes, select_redundant_keyframes
from endo_nav.tracking.pose_optimizer import PoseEstimate
from endo_nav.tracking.trajectory_store import TrajectoryStore

OPTIONS = KeyframeOptions(max_keyframes_per_view=1, permanent_keyframe_count=1)


def cull_keyframes(atlas, *indices):
    atlas = atlas.copy()
    return atlas, remove_keyframes(atlas, np.isin(np.arange(len(atlas.keyframes)), indices))


def age_keyframes(atlas):
    atlas.keyframes[-1] = replace(atlas.keyframes[-1], stamp_ns=100 * SECOND_NS)


def test_only_old_surplus_keyframes_whose_landmarks_are_unused_are_selected(atlas):
    atlas.keyframe_states["pose"] = np.eye(4)
    atlas.set_observations(3, atlas.keyframes[3].observations[:25])
    assert not select_redundant_keyframes(atlas, OPTIONS).any()
    age_keyframes(atlas)
    assert select_redundant_keyframes(atlas, OPTIONS).tolist() == [False, False, True, False]
    atlas.keyframe_states["pose"][2, 0, 3] = 1
    assert not select_redundant_keyframes(atlas, OPTIONS).any()


def test_oldest_fragments_are_culled_with_their_frames(atlas):
    atlas.keyframe_states["map"] = np.arange(4)
    age_keyframes(atlas)
    culled_mask = select_redundant_keyframes(atlas, KeyframeOptions(max_fragment_count=2))
    assert culled_mask.tolist() == [True, False, False, False]
    atlas, _ = cull_keyframes(cull_keyframes(atlas, 0)[0], 0)
    assert atlas.locate_keyframes(np.arange(5))[0].tolist() == [-1, -1, 0, 1, -1]


def test_remaining_landmarks_keep_their_positions_and_observations(atlas):
    atlas.landmarks["alive"][0] = False
    atlas.keyframe_states["lens_step_sigmas"][1] = 0.1
    culled, new_ids = cull_keyframes(atlas, 1)
    remaining_ids = np.r_[1:10, 20:40]
    assert np.array_equal(np.flatnonzero(new_ids >= 0), remaining_ids)
    positions = atlas.compute_landmark_positions(atlas.landmarks)[remaining_ids]
    assert np.array_equal(culled.compute_landmark_positions(culled.landmarks), positions)
    observations = culled.keyframes[1].observations
    assert np.array_equal(observations["landmark"], np.arange(29))
    assert np.array_equal(
        observations["ray"], atlas.keyframes[2].observations["ray"][remaining_ids]
    )
    assert culled.keyframe_states["lens_step_sigmas"][:, 0].tolist() == [0, 0.1, 0]


def test_frames_of_culled_keyframes_follow_the_map(atlas, observe_landmarks):
    pose = convert_rotvec_to_pose(np.array([0.1, 0, 0, 0, 0.05, 0]))
    estimate = PoseEstimate(pose, np.eye(6), observe_landmarks(atlas, pose), 1.0)
    store = TrajectoryStore()
    for index in range(4):
        store.add_frame(atlas, index, index, estimate, np.zeros(5), 0.0, TrackingOptions())
    for index in (1, 1, 0):
        atlas, new_ids = cull_keyframes(atlas, index)
        store.renumber_landmarks(new_ids)
    correction = make_similarity(convert_rotvec_to_pose(np.array([1, 2, 3, 0.1, 0.2, 0.3])), 2.0)
    atlas.apply_sim3_correction(np.arange(1), correction)
    for _ in range(2):
        poses = store.get_optimized_trajectory(atlas, 0).poses
        np.testing.assert_allclose(poses, [remove_scale(correction @ pose)] * 4, atol=1e-4)
        store.refine_frame_poses(atlas, TrackingOptions())


def test_keyframe_count_has_no_limit(atlas):
    atlas.band_pass_images[0] = 7
    while len(atlas.keyframes) < 300:
        atlas.append_keyframe(atlas.keyframes[0], np.int8(1))
    assert atlas.band_pass_images[[0, 299], 0, 0].tolist() == [7, 1]
    assert len(atlas.global_descriptors) >= 300


def test_tracking_fusion_and_saving_continue_through_culling(
    tmp_path, monkeypatch, harness, networks, anatomy, poses
):
    """A path goes back and forth, and every view is treated as new."""
    monkeypatch.setattr(tracker, "is_keyframe_due", lambda *_: True)
    settings = read_settings(
        keyframes={
            "min_culling_age_s": 0.2,
            "max_keyframes_per_view": 1,
            "permanent_keyframe_count": 1,
        },
        loop_closing={"global_ba_min_new_keyframe_count": 3},
    )
    harness = SimulationHarness(harness.scope, networks, settings)
    store = MapStore(tmp_path / "map.sqlite")
    surface_mapper = SurfaceMapper(0, settings.voxel_share)
    with harness.navigator as navigator:
        for segment in (poses[20:35], poses[35:20:-1], poses[20:35]):
            harness.process_trajectory(anatomy, segment)
            store.save_map(navigator.atlas, navigator.tracker.trajectory_store.records)
            surface_mapper.update_surface(navigator.atlas, include_newest_keyframes=True)
        atlas = navigator.atlas
        assert len(atlas.culled_keyframes) > 3
        assert len(surface_mapper.depth_frames) <= len(atlas.keyframes)
        loaded, frame_records = load_map(store.path)
        assert np.array_equal(loaded.keyframe_ids, atlas.keyframe_ids)
        for index, keyframe in enumerate(atlas.keyframes):
            assert np.array_equal(loaded.band_pass_images[index], atlas.band_pass_images[index])
            loaded_ids = loaded.keyframes[index].descriptor_landmark_ids
            assert np.array_equal(loaded_ids, keyframe.descriptor_landmark_ids)
        loaded_poses = TrajectoryStore(frame_records).get_optimized_trajectory(loaded, 0).poses
        assert len(loaded_poses) > 40
        assert np.array_equal(loaded_poses, navigator.get_trajectory().poses)
        errors_mm = harness.compute_position_errors_mm(0, harness.fit_map_to_ground_truth())
        assert errors_mm[1:].max() < 0.3
