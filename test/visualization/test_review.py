import numpy as np
import pytest

from endo_nav.geometry.camera import PinholeCamera
from endo_nav.geometry.frames import SECOND_NS, Frame
from endo_nav.geometry.transforms import make_transform
from endo_nav.runtime.errors import InputError
from endo_nav.visualization import review

CAMERA = PinholeCamera(16.0, 15.5, 15.5, 32)


def make_frame(time_s):
    mask = np.ones((32, 32), bool)
    mask[:, :16] = False
    return Frame(time_s * SECOND_NS, np.full((32, 32, 3), (200, 90, 60), np.uint8), mask, CAMERA)


def test_long_run_keeps_a_bounded_sample_with_its_events(monitor):
    recorder = review.ReviewRecorder()
    distant_state = monitor.get_state(0.0)
    tip_z_mm = {1001: 10.0, 1002: 10.5, 1003: 11.5, 1004: 10.0}
    for time_s in range(3600):
        state = distant_state
        if time_s in tip_z_mm:
            tip = make_transform(np.eye(3), np.array([-3, 3, tip_z_mm[time_s]]) / 1000)
            monitor.update_scope(0.0, is_tracking=True, T_ct_camera=tip, predicted_tre_mm=0.5)
            state = monitor.get_state(0.0)
        recorder.add_frame(make_frame(time_s), state)
    times_s = [frame.stamp_ns // SECOND_NS for frame in recorder.get_frames()]
    assert len(times_s) <= review.MAX_PERIODIC_FRAME_COUNT + 3
    assert np.diff([*times_s, 3600]).max() <= 26
    assert {1001, 1003, 1005} <= set(times_s)


def test_saved_frames_are_masked_and_can_be_read(tmp_path, monitor):
    assert review.read_review_frames(tmp_path) == []
    frames = [review.ReviewFrame.from_frame(make_frame(n), monitor.get_state(0.0)) for n in (1, 2)]
    review.write_review_frames(tmp_path, frames)
    _, frame = review.read_review_frames(tmp_path)
    assert (frame.stamp_ns, frame.camera) == (2 * SECOND_NS, CAMERA)
    image = frame.decode_image().image
    assert image[16, 24] == pytest.approx([200, 90, 60], abs=4)
    assert not image[:, :14].any()

    (tmp_path / review.REVIEW_FILE).write_bytes(b"PK\x03\x04")
    with pytest.raises(InputError, match="damaged"):
        review.read_review_frames(tmp_path)
