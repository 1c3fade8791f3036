import resource
from dataclasses import replace

import numpy as np

from endo_nav.config.settings import Settings
from endo_nav.geometry.frames import Frame
from endo_nav.ingest.sources import open_source
from endo_nav.nodes.transport.recorder import Recorder


def record_frames(directory, frame_count, min_free_disk_mb=0):
    image = np.random.default_rng(0).integers(256, size=(256, 256, 3), dtype=np.uint8)
    frame = replace(Frame.make_blank(0, 256), image=image, mask=np.ones((256, 256), bool))
    recorder = Recorder(directory, "endoscope_optical", min_free_disk_mb)
    for index in range(frame_count):
        recorder.add_frame(replace(frame, stamp_ns=(index + 1) * 10**8))
    recorder.close()
    return recorder


def test_each_recording_is_a_new_bag_with_its_calibration(tmp_path):
    assert not record_frames(tmp_path, 2).get_warnings()
    record_frames(tmp_path, 3)
    images = list(open_source(str(tmp_path / "2"), None, Settings()).images)
    assert len(images) == 3 and images[0].calibration.width == 256


def test_a_failed_write_stops_only_the_recording(tmp_path):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (200_000, limits[1]))
    try:
        recorder = record_frames(tmp_path, 40)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert recorder.get_warnings() == ["recording has stopped: File too large"]


def test_recording_leaves_disk_space_for_the_map(tmp_path):
    assert "nodes.min_free_disk_mb is 1e+12" in record_frames(tmp_path, 2, 1e12).error
