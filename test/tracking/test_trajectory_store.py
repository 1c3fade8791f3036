import numpy as np

from endo_nav.config.options.tracking import TrackingOptions
from endo_nav.geometry.transforms import convert_rotvec_to_pose, make_similarity, remove_scale
from endo_nav.tracking.pose_optimizer import PoseEstimate
from endo_nav.tracking.trajectory_store import TrajectoryStore


def test_optimized_poses_follow_the_map_and_online_poses_do_not(atlas, observe_landmarks):
    true_pose = convert_rotvec_to_pose(np.array([0.1, 0, 0, 0, 0.05, 0]))
    online_pose = true_pose @ convert_rotvec_to_pose(np.full(6, 0.003))
    estimate = PoseEstimate(online_pose, np.eye(6), observe_landmarks(atlas, true_pose), 1.0)
    store = TrajectoryStore()
    store.add_frame(atlas, 7, 1, estimate, np.zeros(5), 0.0, TrackingOptions())
    correction = make_similarity(convert_rotvec_to_pose(np.array([1, 2, 3, 0.1, 0.2, 0.3])), 2.0)
    atlas.apply_sim3_correction(np.arange(4), correction)

    (pose,) = store.get_optimized_trajectory(atlas, 0).poses
    np.testing.assert_allclose(pose, remove_scale(correction @ online_pose))
    np.testing.assert_allclose(store.get_optimized_trajectory(atlas, 0).median_depths, [2.0])
    store.refine_frame_poses(atlas, TrackingOptions())
    (pose,) = store.get_optimized_trajectory(atlas, 0).poses
    np.testing.assert_allclose(pose, remove_scale(correction @ true_pose), atol=1e-5)
    assert np.array_equal(store.get_online_trajectory(0).poses, [online_pose])
    assert len(store.get_optimized_trajectory(atlas, 1).poses) == 0
