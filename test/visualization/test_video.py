from pathlib import Path

import av
import numpy as np
import pytest

from endo_nav.visualization.video import DisplayVideoWriter

IMAGE = np.full((1080, 1920, 3), (208, 24, 36), np.uint8)


def test_frames_keep_their_times_and_colors(tmp_path):
    with DisplayVideoWriter(tmp_path / "overlay.mp4") as writer:
        for time_s in (5.0, 5.04, 5.2, 1.0):
            writer.add_frame(round(time_s * 1e9), IMAGE)
    with av.open(tmp_path / "overlay.mp4") as container:
        frames = list(container.decode(video=0))
    assert [frame.time for frame in frames] == pytest.approx([0, 0.04, 0.2, 0.2333], abs=1e-3)
    assert frames[0].to_ndarray(format="rgb24")[540, 1900] == pytest.approx(IMAGE[0, 0], abs=4)


@pytest.mark.parametrize("path", ["/dev/full", "absent/overlay.mp4"])
def test_write_failure_is_reported_and_not_raised(tmp_path, path):
    with DisplayVideoWriter(tmp_path / Path(path)) as writer:
        for index in range(2):
            writer.add_frame(index * 10**8, IMAGE)
    assert "is incomplete" in writer.error
