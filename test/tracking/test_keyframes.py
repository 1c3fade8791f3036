from dataclasses import replace

import numpy as np
import pytest

from endo_nav.config.options.tracking import KeyframeOptions
from endo_nav.geometry.frames import SECOND_NS, Frame
from endo_nav.tracking.keyframes import KeyframeCandidate, is_keyframe_due


def check_keyframe_due(atlas, inlier_count, stamp_ns=0, nearby_keyframes=(0,)):
    """Decide on a frame at the pose of keyframe 0 that tracks inlier_count of its 40 landmarks."""
    frame = replace(Frame.make_blank(stamp_ns, 128), camera=atlas.get_camera(0))
    observations = atlas.keyframes[0].observations[:inlier_count]
    candidate = KeyframeCandidate(
        frame, None, 0, atlas.keyframe_states["pose"][0], observations, np.zeros(5), np.zeros(4)
    )
    return is_keyframe_due(atlas, np.array(nearby_keyframes), candidate, KeyframeOptions())


def test_keyframe_is_due_for_a_new_view_or_weak_tracking(atlas):
    assert not check_keyframe_due(atlas, 40)
    assert check_keyframe_due(atlas, 40, nearby_keyframes=())
    assert check_keyframe_due(atlas, 15)


@pytest.mark.parametrize(
    ("stamp_s", "recording_index", "expected"), [(1, 0, False), (10, 0, True), (1, 1, True)]
)
def test_missing_landmarks_count_unless_the_keyframe_is_recent_in_this_recording(
    atlas, stamp_s, recording_index, expected
):
    atlas.recording_index = recording_index
    assert check_keyframe_due(atlas, 20, stamp_s * SECOND_NS) == expected
