from threading import Event
from types import SimpleNamespace

import pytest

from endo_nav.ingest.raw_image import RawImage
from endo_nav.nodes import playback

INTERVAL_NS = 10**9 // 30


class SimulatedClock(Event):
    """A stop event whose waits advance the time instead of taking it."""

    now_ns = 10**18

    def wait(self, timeout):
        self.now_ns += round(timeout * 1e9)
        return False


@pytest.fixture
def clock(monkeypatch):
    clock = SimulatedClock()
    monkeypatch.setattr(playback, "time", SimpleNamespace(time_ns=lambda: clock.now_ns))
    return clock


def decode_images(clock, durations_ms):
    for index, duration_ms in enumerate(durations_ms):
        clock.now_ns += duration_ms * 10**6
        yield RawImage(index * INTERVAL_NS, None)


def test_a_stall_drops_images_and_keeps_real_time(clock):
    player = playback.RecordingPlayer(clock, 0.067)
    arrivals = list(player.play_images(decode_images(clock, [1] * 5 + [150] + [1] * 14)))
    assert [each.sequence_number for each in arrivals] == [*range(5), *range(8, 20)]
    assert arrivals[-1].arrival_time_ns - arrivals[0].arrival_time_ns == 19 * INTERVAL_NS
    assert player.stamp_offset_ns == arrivals[0].arrival_time_ns
    assert (player.image_count, player.warnings) == (20, [])


def test_a_recording_that_decodes_too_slowly_is_played_more_slowly(clock):
    player = playback.RecordingPlayer(clock, 0.067)
    arrivals = list(player.play_images(decode_images(clock, [45] * 100)))
    assert len(arrivals) > 90 and "played more slowly" in player.warnings[0]


def test_no_image_is_dropped_when_the_decoding_buffer_runs_empty(clock):
    player = playback.RecordingPlayer(clock, 0.067)
    arrivals = list(player.play_images(decode_images(clock, [45] * 100), is_buffered=True))
    assert len(arrivals) == 100 and "played more slowly" in player.warnings[0]


def test_playback_continues_after_a_restart(clock):
    arrivals = playback.RecordingPlayer(clock, 0.067).play_images(decode_images(clock, [1] * 9), 6)
    assert [each.sequence_number for each in arrivals] == [6, 7, 8]


def test_a_rig_recording_follows_the_clock_of_the_endoscope(clock):
    start_ns = clock.now_ns - 10**9
    playback_clock = playback.PlaybackClock(start_ns, start_ns, start_ns)
    results = (
        playback_clock.wait_for_image(each, clock) for each in decode_images(clock, [0] * 60)
    )
    images = [image for image in results if image is not None]
    assert images[0].stamp_ns - start_ns == 19 * INTERVAL_NS  # older ones are over 0.4 s late
    assert images[-1].stamp_ns == clock.now_ns
