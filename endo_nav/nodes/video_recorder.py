"""Writes the navigation display to a video file, beside the view node's drawing."""

from contextlib import ExitStack
from itertools import chain, count
from pathlib import Path
from threading import Event

from endo_nav.nodes.transport.queues import DropOldestQueue
from endo_nav.runtime.arrays import Array
from endo_nav.runtime.process import lower_thread_priority
from endo_nav.visualization.video import VIDEO_FILE, DisplayVideoWriter

_QUEUE_SIZE = 4
_STOP_POLL_INTERVAL_S = 0.1


class VideoRecorder:
    """Drops frames when the encoder is too slow. `error` holds the cause of a failed write."""

    def __init__(self, output_directory: Path, stop: Event) -> None:
        self.error = ""
        self._output_directory = output_directory
        self._stop = stop
        self._frames = DropOldestQueue[tuple[int, int, Array]](_QUEUE_SIZE)

    def add_frame(self, output_generation: int, stamp_ns: int, display_image: Array) -> None:
        """A new `output_generation` starts a new file: the old one has been archived."""
        if output_generation:
            self._frames.put_item((output_generation, stamp_ns, display_image.copy()))

    def _select_path(self) -> Path:
        """After a restart of the node, the first file exists and is kept."""
        later_paths = (Path("recording", f"overlay_{number}.mp4") for number in count(2))
        paths = (self._output_directory / each for each in chain([Path(VIDEO_FILE)], later_paths))
        path = next(each for each in paths if not each.exists())
        path.parent.mkdir(exist_ok=True)
        return path

    def write_frames(self) -> None:
        """Run until `stop` is set and the queue is empty."""
        lower_thread_priority(4)
        current_generation = 0
        with ExitStack() as stack:
            while (item := self._frames.pop_item(_STOP_POLL_INTERVAL_S)) or not self._stop.is_set():
                if item is None:
                    continue
                generation, stamp_ns, display_image = item
                if generation != current_generation:
                    current_generation = generation
                    stack.close()
                    try:
                        writer = stack.enter_context(DisplayVideoWriter(self._select_path()))
                    except OSError as error:
                        self.error = f"cannot write {VIDEO_FILE}: {error.strerror}"
                        return
                writer.add_frame(stamp_ns, display_image)
                self.error = writer.error
