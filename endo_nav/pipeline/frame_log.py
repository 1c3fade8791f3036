"""The files that grow with each frame, so that a restarted process continues them."""

import csv
import io
import logging
from collections import deque
from collections.abc import Callable
from decimal import Decimal
from pathlib import Path
from threading import Lock

import numpy as np

from endo_nav.io.trajectory import format_stamp, format_trajectory
from endo_nav.pipeline.statistics import FrameRecord
from endo_nav.runtime.arrays import Array
from endo_nav.runtime.errors import EndoNavError
from endo_nav.tracking.estimate import State

logger = logging.getLogger(__name__)

FRAMES_FILE = "frames.csv"
_FRAMES_HEADER = "time_s,state,reason,latency_ms,landmark_count,dropped_count\n"


class AppendOnlyFile[Item]:
    """Queues items on one thread, and appends them as lines of text on another."""

    def __init__(
        self, path: Path, format_items: Callable[[list[Item]], str], header: str = ""
    ) -> None:
        self.path = path
        self._format_items = format_items
        self._header = header
        self._items: deque[Item] = deque()
        self._pending_content = bytearray()  # formatted, and not yet written
        self._lock = Lock()

    def add_item(self, item: Item) -> None:
        self._items.append(item)

    def flush(self) -> None:
        """Append the queued items. On failure the file is unchanged and they stay queued."""
        with self._lock:
            if items := [self._items.popleft() for _ in range(len(self._items))]:
                self._pending_content += self._format_items(items).encode()
            if not self._pending_content:
                return
            try:
                self._append_pending_content()
            except OSError as error:
                raise EndoNavError(f"cannot write {self.path}: {error.strerror}") from error
            self._pending_content = bytearray()

    def _append_pending_content(self) -> None:
        with self.path.open("ab", buffering=0) as file:
            original_size = file.tell()
            content = (b"" if original_size else self._header.encode()) + self._pending_content
            try:
                while content:
                    content = content[file.write(content) :]
            except OSError:
                file.truncate(original_size)
                raise


class FrameLog:
    """frames.csv, trajectory_ct_live.tum and predicted_tre_live.txt of one run."""

    def __init__(self, directory: Path) -> None:
        self._frames = AppendOnlyFile(directory / FRAMES_FILE, _format_records, _FRAMES_HEADER)
        self._ct_poses = AppendOnlyFile(directory / "trajectory_ct_live.tum", format_stamped_poses)
        self._predicted_tres = AppendOnlyFile(
            directory / "predicted_tre_live.txt", format_predicted_tres
        )

    def add_frame(self, record: FrameRecord) -> None:
        self._frames.add_item(record)

    def add_ct_pose(self, stamp_ns: int, T_ct_camera: Array, predicted_tre_mm: float) -> None:
        self._ct_poses.add_item((stamp_ns, T_ct_camera))
        self._predicted_tres.add_item(predicted_tre_mm)

    def flush(self) -> None:
        for file in (self._ct_poses, self._predicted_tres, self._frames):
            file.flush()

    def repair_files(self) -> None:
        """After a crash, drop incomplete lines, and poses or predictions without a counterpart."""
        for files in ((self._frames,), (self._ct_poses, self._predicted_tres)):
            contents = {file.path: _read_complete_lines(file.path) for file in files}
            line_count = min(map(len, contents.values()))
            for path, lines in contents.items():
                if path.exists():
                    with path.open("r+b") as file:
                        file.truncate(sum(map(len, lines[:line_count])))


def format_predicted_tres(predicted_tres_mm: list[float]) -> str:
    return "".join(f"{predicted_tre_mm:.3f}\n" for predicted_tre_mm in predicted_tres_mm)


def read_frame_records(directory: Path) -> list[FrameRecord]:
    """Return the rows of frames.csv in `directory`; none if it is missing or damaged."""
    lines = _read_complete_lines(directory / FRAMES_FILE)[1:]
    try:
        return [
            FrameRecord(
                int(Decimal(time_s).scaleb(9)),
                State(state),
                reason,
                float(latency_ms),
                int(landmark_count),
                int(dropped_count),
            )
            for time_s, state, reason, latency_ms, landmark_count, dropped_count in csv.reader(
                line.decode() for line in lines
            )
        ]
    except (ValueError, ArithmeticError, csv.Error):
        logger.warning("%s is damaged and is ignored", FRAMES_FILE)
        return []


def _read_complete_lines(path: Path) -> list[bytes]:
    if not path.exists():
        return []
    with path.open("rb") as file:
        return [line for line in file if line.endswith(b"\n")]


def format_stamped_poses(stamped_poses: list[tuple[int, Array]]) -> str:
    stamps_ns, poses = zip(*stamped_poses, strict=True)
    return format_trajectory(stamps_ns, np.array(poses))


def _format_records(records: list[FrameRecord]) -> str:
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows(
        (
            format_stamp(record.stamp_ns),
            record.state,
            record.reason,
            f"{record.latency_ms:.2f}",
            record.landmark_count,
            record.dropped_count,
        )
        for record in records
    )
    return text.getvalue()
