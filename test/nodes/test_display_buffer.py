import numpy as np
import pytest

from endo_nav.geometry.frames import Frame
from endo_nav.guidance.state import GuidanceState, InstrumentState
from endo_nav.nodes.display_buffer import DisplayBuffer
from endo_nav.visualization.endoscope_image import EndoscopeImage

REGISTERED = GuidanceState(True, InstrumentState("Endoscope", 3 * np.eye(4), 0.5))
LOST = GuidanceState(False, InstrumentState("Endoscope"))
FIELD_IMAGE = EndoscopeImage.from_frame(Frame.make_blank(0, 32))


@pytest.fixture
def buffer():
    buffer = DisplayBuffer()
    for stamp_ns in (1, 2, 3):
        buffer.add_frame(Frame.make_blank(stamp_ns, 16))
        buffer.add_pose(stamp_ns, stamp_ns * np.eye(4))
    buffer.add_frame(Frame.make_blank(4, 16))
    return buffer


def test_an_image_is_shown_with_its_own_pose(buffer):
    buffer.add_field_image(2, FIELD_IMAGE)
    buffer.add_field_image(4, FIELD_IMAGE)  # its pose has not arrived
    stamp_ns, image, state = buffer.select_content(REGISTERED)
    assert stamp_ns == 2 and image is FIELD_IMAGE and state.T_ct_camera[0, 0] == 2


def test_a_pose_that_was_withdrawn_is_not_shown(buffer):
    buffer.add_field_image(3, FIELD_IMAGE)
    assert buffer.select_content(LOST).state.T_ct_camera is None


def test_the_rectified_frame_replaces_a_missing_field_image(buffer):
    stamp_ns, image, _ = buffer.select_content(REGISTERED)
    assert stamp_ns == 3 and image.image.shape == (16, 16, 3)
    buffer.clear_frames()
    assert buffer.select_content(REGISTERED).image is None


def test_field_images_are_shown_without_frames_or_a_ct_pose(buffer):
    buffer.clear_frames()
    buffer.add_field_image(4, FIELD_IMAGE)
    assert buffer.select_content(LOST).image is FIELD_IMAGE
