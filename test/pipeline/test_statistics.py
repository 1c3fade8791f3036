from endo_nav.pipeline.statistics import FrameRecord, RunStatistics
from endo_nav.tracking.estimate import State


def test_restart_after_the_last_frame_reports_the_rate_of_the_restored_frames():
    records = [FrameRecord(index * 40_000_000, State.TRACKING, "", 9, 99, 0) for index in range(9)]
    assert RunStatistics(records).get_summary()["fps"] == 25
