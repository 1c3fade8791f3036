import numpy as np

from endo_nav.config.options.tracking import SlamOptions
from endo_nav.geometry.transforms import convert_rotvec_to_pose, make_similarity
from endo_nav.tracking.loop_closing import apply_global_ba_result

CORRECTION = make_similarity(convert_rotvec_to_pose(np.array([0.1, 0, 0, 0, 0.2, 0])), 1.3)


def make_global_ba_result(atlas):
    """Return a snapshot from before the last keyframe, moved by CORRECTION."""
    result = atlas.copy()
    result.keyframes = result.keyframes[:3]
    result.keyframe_states = result.keyframe_states[:3]
    result.landmarks = result.landmarks[:30]
    result.apply_sim3_correction(np.arange(3), CORRECTION)
    return result


def test_keyframes_newer_than_a_global_ba_result_move_with_it(atlas):
    expected_poses = CORRECTION @ atlas.get_sim3_pose(np.arange(4))
    expected_log_depths = atlas.landmarks["log_depth"] + np.log(1.3)
    apply_global_ba_result(atlas, make_global_ba_result(atlas), SlamOptions())
    np.testing.assert_allclose(atlas.get_sim3_pose(np.arange(4)), expected_poses)
    np.testing.assert_allclose(atlas.landmarks["log_depth"], expected_log_depths)


def test_global_ba_result_from_before_a_loop_closure_is_discarded(atlas):
    result = make_global_ba_result(atlas)
    expected_poses = atlas.keyframe_states["pose"].copy()
    atlas.loop_closure_count += 1
    apply_global_ba_result(atlas, result, SlamOptions())
    assert np.array_equal(atlas.keyframe_states["pose"], expected_poses)
