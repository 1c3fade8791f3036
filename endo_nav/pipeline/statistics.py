"""Per-frame records of a run, and their totals."""

import time
from array import array
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from endo_nav.geometry.frames import SECOND_NS
from endo_nav.tracking.estimate import State


class FrameRecord(NamedTuple):
    """One row of frames.csv."""

    stamp_ns: int
    state: State
    reason: str
    latency_ms: float
    landmark_count: int
    dropped_count: int  # frames dropped just before this one


class RunStatistics:
    def __init__(self, restored_records: Iterable[FrameRecord] = ()) -> None:
        """`restored_records` are the frames that were processed before a restart."""
        self.frame_count = 0  # including dropped frames
        self.tracked_frame_count = 0
        self.stamps_ns = array("q")
        self.latencies_ms = array("f")
        self.landmark_counts = array("i")
        self.state_changes: list[tuple[int, State, str]] = []
        self.warnings: list[str] = []
        self.peak_memory_mb = 0.0
        self.other_memory_mb = 0.0  # of the other processes of the ROS graph
        for record in restored_records:
            self._add_record(record)
        self._restored_count = len(self.stamps_ns)
        self._start_time_ns = 0
        self._end_time_ns = 0

    def record_frame(self, record: FrameRecord) -> None:
        """Count a frame whose pose has just been published."""
        self._end_time_ns = time.time_ns()
        if not self._start_time_ns:
            self._start_time_ns = self._end_time_ns - round(1e6 * record.latency_ms)
        self._add_record(record)

    def add_dropped_frames(self, dropped_count: int) -> None:
        self.frame_count += dropped_count

    def record_memory(self, memory_mb: float) -> None:
        """Update the peak with this process's `memory_mb` plus `other_memory_mb`."""
        self.peak_memory_mb = max(self.peak_memory_mb, memory_mb + self.other_memory_mb)

    def get_summary(self) -> dict[str, Any]:
        """Return this object's part of summary.json."""
        p50_ms, p95_ms = np.percentile(self.latencies_ms or [0.0], (50, 95)).round(1).tolist()
        elapsed_s = max(self._end_time_ns - self._start_time_ns, 1) / SECOND_NS
        fps = (len(self.stamps_ns) - self._restored_count) / elapsed_s
        if len(self.stamps_ns) == self._restored_count > 1:
            # A restart after the last frame. A live run's stamps advance in real time.
            intervals_ns = np.diff(self.stamps_ns)
            fps = SECOND_NS / max(float(intervals_ns.clip(0).mean()), 1)
        reasons = [reason for _, _, reason in self.state_changes if reason]
        return {
            "frames": self.frame_count,
            "frames_tracked": self.tracked_frame_count,
            "frames_dropped": self.frame_count - len(self.stamps_ns),
            "fps": round(fps, 1),
            "latency_ms": {"p50": p50_ms, "p95": p95_ms},
            "peak_memory_mb": round(self.peak_memory_mb),
            "warnings": self.warnings,
            "last_fault": reasons[-1] if reasons else "",
        }

    def _add_record(self, record: FrameRecord) -> None:
        self.frame_count += 1 + record.dropped_count
        if record.state == State.TRACKING:
            self.tracked_frame_count += 1
        self.stamps_ns.append(record.stamp_ns)
        self.latencies_ms.append(record.latency_ms)
        self.landmark_counts.append(record.landmark_count)
        if not self.state_changes or self.state_changes[-1][1:] != (record.state, record.reason):
            self.state_changes.append((record.stamp_ns, record.state, record.reason))
