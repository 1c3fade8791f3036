"""The TRANSFORM messages of an OpenIGTLink server, such as PLUS. Nothing is sent to it."""

import logging
import socket
import struct
import time
from collections.abc import Iterator
from threading import Event
from typing import NamedTuple

import numpy as np
from pyigtl.messages import CRC64, MessageBase, TransformMessage

from endo_nav.geometry.frames import SECOND_NS
from endo_nav.geometry.transforms import convert_poses_to_tum
from endo_nav.runtime.arrays import Array

logger = logging.getLogger(__name__)

_RECEIVE_TIMEOUT_S = 2.0
_RECONNECT_INTERVAL_S = 0.5
_MAX_TRANSFORM_SIZE = 65_536  # bytes, with metadata
_MAX_MESSAGE_SIZE = 2**28  # bytes; a larger size means that the stream is not OpenIGTLink
_ROTATION_TOLERANCE = 0.01
_MAX_CLOCK_DRIFT_RATIO = 1e-4


class MarkerPose(NamedTuple):
    device_name: str
    stamp_ns: int  # on this host's wall clock
    row: Array  # x y z qx qy qz qw, in metres


class ClockMapper:
    """Converts a server's stamps to this host's clock, by the message with the least delay."""

    def __init__(self) -> None:
        self._offset_ns = 0
        self._last_stamp_ns: int | None = None

    def convert_stamp(self, stamp_ns: int, arrival_ns: int) -> int:
        if stamp_ns == 0:  # the server does not stamp its messages
            return arrival_ns
        if self._last_stamp_ns is None or stamp_ns < self._last_stamp_ns - SECOND_NS:
            self._offset_ns = arrival_ns - stamp_ns
            self._last_stamp_ns = stamp_ns
        drift_ns = round(_MAX_CLOCK_DRIFT_RATIO * max(stamp_ns - self._last_stamp_ns, 0))
        self._offset_ns = min(self._offset_ns + drift_ns, arrival_ns - stamp_ns)
        self._last_stamp_ns = max(stamp_ns, self._last_stamp_ns)
        return stamp_ns + self._offset_ns


def _receive_bytes(connection: socket.socket, size: int) -> bytes:
    content = b""
    while len(content) < size:
        if not (chunk := connection.recv(size - len(content))):
            raise ConnectionError("the server closed the connection")
        content += chunk
    return content


def _decode_pose(message: TransformMessage) -> Array | None:
    """Return the row of a valid rigid transform. The identity stands for a hidden marker."""
    pose = np.array(message.matrix, float)
    rotation = pose[:3, :3]
    if (
        message.metadata.get("TransformStatus", "OK") != "OK"
        or not np.isfinite(pose).all()
        or np.array_equal(pose, np.eye(4))
        or np.abs(rotation.T @ rotation - np.eye(3)).max() > _ROTATION_TOLERANCE
        or np.linalg.det(rotation) < 0
    ):
        return None
    pose[:3, 3] /= 1000
    return np.asarray(convert_poses_to_tum(pose[None])[0])


def _receive_poses(connection: socket.socket, stop: Event) -> Iterator[MarkerPose]:
    clock = ClockMapper()
    while not stop.is_set():
        header = _receive_bytes(connection, MessageBase.IGTL_HEADER_SIZE)
        arrival_ns = time.time_ns()
        fields = MessageBase.parse_header(header)
        size = fields["body_size"]
        is_transform = fields["message_type"] == "TRANSFORM"
        max_size = _MAX_TRANSFORM_SIZE if is_transform else _MAX_MESSAGE_SIZE
        if size > max_size:
            raise ValueError(f"a message has {size} bytes, over the limit of {max_size}")
        if not (is_transform and size):
            for start in range(0, size, _MAX_TRANSFORM_SIZE):
                _receive_bytes(connection, min(size - start, _MAX_TRANSFORM_SIZE))
            continue
        body = _receive_bytes(connection, size)
        if int.from_bytes(header[-8:]) not in (0, CRC64(body)):  # some senders leave it 0
            raise ValueError("a message has a wrong CRC")
        message = TransformMessage()
        message.unpack(fields, body)
        if (row := _decode_pose(message)) is not None:
            stamp_ns = clock.convert_stamp(round(fields["timestamp"] * SECOND_NS), arrival_ns)
            yield MarkerPose(fields["device_name"], stamp_ns, row)


def iterate_marker_poses(host: str, port: int, stop: Event) -> Iterator[MarkerPose]:
    """Yield each valid transform until `stop` is set, and reconnect after any failure."""
    last_failure = ""
    while not stop.is_set():
        try:
            with socket.create_connection((host, port), _RECEIVE_TIMEOUT_S) as connection:
                for pose in _receive_poses(connection, stop):
                    last_failure = ""
                    yield pose
        # pyigtl raises TypeError for metadata in an unknown encoding.
        except (OSError, ValueError, TypeError, struct.error) as error:
            if str(error) != last_failure:
                logger.warning("No poses from the OpenIGTLink server on port %d: %s", port, error)
            last_failure = str(error)
            stop.wait(_RECONNECT_INTERVAL_S)
