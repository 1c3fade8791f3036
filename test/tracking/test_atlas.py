import numpy as np

from endo_nav.geometry.transforms import convert_rotvec_to_pose, make_similarity, transform_points


def test_sim3_correction_moves_hosted_landmarks_of_the_copy_only(atlas):
    similarity = make_similarity(convert_rotvec_to_pose(np.array([1, 2, 3, 0.1, 0.2, 0.3])), 2.5)
    corrected = atlas.copy()
    corrected.apply_sim3_correction(np.array([1]), similarity)
    expected = atlas.compute_landmark_positions(atlas.landmarks)
    hosted_mask = atlas.landmarks["host"] == 1
    expected[hosted_mask] = transform_points(similarity, expected[hosted_mask])
    np.testing.assert_allclose(corrected.compute_landmark_positions(corrected.landmarks), expected)
    np.testing.assert_allclose(corrected.get_sim3_pose(1), similarity @ atlas.get_sim3_pose(1))


def test_observed_landmarks_are_unique_and_exclude_culled_ones(atlas):
    atlas.landmarks["alive"][5:] = False
    assert atlas.get_observed_landmarks(np.array([2, 0])).tolist() == [0, 1, 2, 3, 4]


def test_a_landmark_is_observed_once_per_keyframe(atlas):
    observations = atlas.keyframes[0].observations
    atlas.set_observations(0, observations[:3])
    atlas.add_observations(0, observations[1:5])
    assert atlas.keyframes[0].observations["landmark"].tolist() == [0, 1, 2, 3, 4]


def test_nearest_keyframes_are_sorted_and_belong_to_the_map(atlas):
    atlas.keyframe_states["map"][1] = 1
    indices, distances = atlas.find_nearest_keyframes(0, atlas.keyframe_states["pose"][2], 10)
    assert indices[0] == 2
    assert sorted(indices) == [0, 2, 3]
    assert (np.diff(distances) > 0).all()
