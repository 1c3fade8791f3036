"""Writes a running navigator's files in the background. A failed write never reaches tracking."""

import logging
from collections.abc import Callable
from concurrent.futures import Future
from pathlib import Path

from endo_nav.config.options.scheduling import SchedulingOptions
from endo_nav.geometry.frames import SECOND_NS
from endo_nav.pipeline.output_writer import OutputWriter
from endo_nav.pipeline.results import MappingSnapshot
from endo_nav.runtime.errors import EndoNavError
from endo_nav.runtime.workers import BackgroundWorker, Scheduler

logger = logging.getLogger(__name__)


class AutosaveWorker:
    def __init__(
        self, output_writer: OutputWriter, options: SchedulingOptions, scheduler: Scheduler
    ) -> None:
        self._output_writer = output_writer
        self._options = options
        self._worker: BackgroundWorker[None] = scheduler.create_worker("saving", niceness=3)
        self._errors = {"map": "", "frame log": ""}
        self._pending_job: Future[None] | None = None
        self._last_save_stamp_ns = 0
        self._last_flush_stamp_ns = 0

    @property
    def save_error(self) -> str:
        """The message of a write that failed and has not succeeded since; otherwise empty."""
        return next(filter(None, self._errors.values()), "")

    def run_deferred_jobs(
        self, stamp_ns: int, take_snapshot: Callable[[], MappingSnapshot]
    ) -> None:
        """Start a save of the map or of the frame log, if one is due and none is in progress."""
        if self._pending_job is not None:
            if not self._pending_job.done():
                return
            self._pending_job.result()  # raises anything but a failed write
        writer = self._output_writer
        if (
            abs(stamp_ns - self._last_save_stamp_ns)
            >= self._options.autosave_interval_s * SECOND_NS
        ):
            self._last_save_stamp_ns = stamp_ns
            snapshot = take_snapshot()
            self._submit_write("map", lambda: writer.write_map(snapshot))
        elif (
            abs(stamp_ns - self._last_flush_stamp_ns) >= self._options.flush_interval_s * SECOND_NS
        ):
            self._last_flush_stamp_ns = stamp_ns
            self._submit_write("frame log", writer.flush_frame_log)

    def save_snapshot(self, snapshot: MappingSnapshot) -> Future[Path]:
        """Write the map, trajectories and mesh of `snapshot` after any write in progress."""
        return self._worker.enqueue_job(lambda: self._output_writer.write_snapshot(snapshot))

    def wait_until_idle(self) -> None:
        self._worker.enqueue_job(lambda: None).result()

    def close(self) -> None:
        self._worker.close()

    def _submit_write(self, name: str, write: Callable[[], None]) -> None:
        def run_write() -> None:
            try:
                write()
                self._errors[name] = ""
            except EndoNavError as error:
                if not self.save_error:
                    logger.warning("Navigation continues without saving: %s", error)
                self._errors[name] = str(error)

        self._pending_job = self._worker.enqueue_job(run_write)
