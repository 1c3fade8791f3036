"""Records the endoscope's frames as an MCAP bag that replays without a calibration file."""

import logging
import shutil
from contextlib import closing
from itertools import count
from pathlib import Path
from queue import SimpleQueue
from threading import Thread

import cv2
import numpy as np
from rclpy.serialization import serialize_message
from rosbags.rosbag2 import StoragePlugin, Writer, WriterError

from endo_nav.geometry.frames import Frame
from endo_nav.ingest.messages import COMPRESSED_TYPE, INFO_TYPE, load_typestore
from endo_nav.nodes.transport.conversions import make_camera_info, make_compressed_message
from endo_nav.runtime.arrays import Array
from endo_nav.runtime.process import lower_thread_priority

logger = logging.getLogger(__name__)

_MAX_QUEUE_SIZE = 90


class Recorder:
    """Writes `directory/N` on a thread of its own, so that the disk cannot delay or stop tracking.

    After a failure `error` holds the cause, and later frames are ignored. Only the undistorted
    field is recorded, so on-screen text outside it, which may name the patient, is not.
    """

    def __init__(self, directory: Path, frame_id: str, min_free_disk_mb: float) -> None:
        self.error = ""
        self.dropped_count = 0
        self._directory = directory
        self._frame_id = frame_id
        self._min_free_disk_mb = min_free_disk_mb
        self._frames: SimpleQueue[Frame | None] = SimpleQueue()
        self._thread = Thread(target=self._run_writer, name="recorder", daemon=True)
        self._thread.start()

    def add_frame(self, frame: Frame) -> None:
        if self.error:
            return
        if self._frames.qsize() < _MAX_QUEUE_SIZE:
            self._frames.put(frame)
        else:
            self.dropped_count += 1

    def close(self) -> None:
        """Write the queued frames and finish the bag."""
        self._frames.put(None)
        self._thread.join()

    def get_warnings(self) -> list[str]:
        warnings = [self.error] if self.error else []
        if self.dropped_count:
            warnings.append(f"{self.dropped_count} frames were not recorded: the disk was too slow")
        return warnings

    def _run_writer(self) -> None:
        lower_thread_priority(5)
        try:
            self._write_bag()
        except (OSError, WriterError) as error:
            self.error = f"recording has stopped: {getattr(error, 'strerror', None) or error}"
            logger.warning("%s", self.error)

    def _write_bag(self) -> None:
        bag_paths = (self._directory / str(number) for number in count(1))
        bag_path = next(path for path in bag_paths if not path.exists())
        writer = Writer(bag_path, version=9, storage_plugin=StoragePlugin.MCAP)
        writer.open()
        with closing(writer):
            typestore = load_typestore()
            image_connection = writer.add_connection(
                "/endoscope/image_raw/compressed", COMPRESSED_TYPE, typestore=typestore
            )
            info_connection = writer.add_connection(
                "/endoscope/camera_info", INFO_TYPE, typestore=typestore
            )
            while (frame := self._frames.get()) is not None:
                self._check_free_space(bag_path)
                stamp_ns = frame.stamp_ns
                camera_info = make_camera_info(stamp_ns, frame.camera, self._frame_id)
                image = make_compressed_message(stamp_ns, _mask_image(frame), self._frame_id)
                writer.write(info_connection, stamp_ns, serialize_message(camera_info))
                writer.write(image_connection, stamp_ns, serialize_message(image))

    def _check_free_space(self, bag_path: Path) -> None:
        free_mb = shutil.disk_usage(bag_path).free / 2**20
        if free_mb < self._min_free_disk_mb:
            raise OSError(
                f"{free_mb:.0f} MB of disk space is left, "
                f"and nodes.min_free_disk_mb is {self._min_free_disk_mb:g}"
            )


def _mask_image(frame: Frame) -> Array:
    """Return the image, black outside the field, and all black if the frame is invalid."""
    if frame.invalid_reason:
        return np.zeros_like(frame.image)
    field_mask = cv2.dilate(frame.mask.view(np.uint8), np.ones((5, 5), np.uint8))
    return cv2.bitwise_and(frame.image, frame.image, mask=field_mask)
