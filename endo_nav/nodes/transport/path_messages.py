"""Serialized Path messages. A Python object for each pose would hold the GIL for too long.

In CDR each PoseStamped is a stamp, a frame name, padding to a multiple of 8 bytes, and 7 doubles.
Every pose ends on such a multiple, so only the padding of the first one differs.
"""

import struct
from typing import Any

import numpy as np

from endo_nav.geometry.frames import SECOND_NS
from endo_nav.geometry.transforms import convert_poses_to_tum, convert_tum_to_poses
from endo_nav.runtime.arrays import Array

_ENCAPSULATION = b"\x00\x01\x00\x00"  # little-endian CDR; alignment is counted from its end
_HEADER = struct.Struct("<iII")  # seconds, nanoseconds, and the length of the frame name
_POSE_SIZE = 7 * 8


def _round_up(size: int, alignment: int) -> int:
    return size + -size % alignment


def _get_layout(name_size: int) -> tuple[np.dtype[Any], int, int]:
    """Return the dtype of one pose, and the offsets of the pose count and of the first doubles."""
    header_size = _HEADER.size + name_size
    padded_name = f"S{_round_up(header_size, 8) - _HEADER.size}"
    fields = [("sec", "<i4"), ("nanosec", "<u4"), ("name_size", "<u4"), ("name", padded_name)]
    count_offset = _round_up(header_size, 4)
    pose_offset = _round_up(count_offset + 4 + header_size, 8)
    return np.dtype([*fields, ("pose", "<f8", 7)]), count_offset, pose_offset


def serialize_path(stamp_ns: int, frame_id: str, stamps_ns: Array, poses: Array) -> bytes:
    """Serialize (N,) stamps and (N, 4, 4) poses, all in `frame_id`."""
    name = frame_id.encode() + b"\0"
    dtype, count_offset, pose_offset = _get_layout(len(name))
    content = _HEADER.pack(*divmod(stamp_ns, SECOND_NS), len(name)) + name
    content = content.ljust(count_offset, b"\0") + struct.pack("<I", len(poses))
    if len(poses):
        records = np.zeros(len(poses), dtype)
        records["sec"], records["nanosec"] = np.divmod(stamps_ns, SECOND_NS)
        records["name_size"] = len(name)
        records["name"] = name
        records["pose"] = convert_poses_to_tum(poses)
        record_bytes = records.tobytes()
        content += record_bytes[: _HEADER.size + len(name)]
        content = content.ljust(pose_offset, b"\0") + record_bytes[dtype.itemsize - _POSE_SIZE :]
    return _ENCAPSULATION + content


def deserialize_path(message: bytes) -> tuple[Array, Array]:
    """Invert serialize_path: return the stamps and the poses. Raises ValueError on other input."""
    content = message[len(_ENCAPSULATION) :]
    name_size = int.from_bytes(content[8:12], "little")
    if message[:2] != _ENCAPSULATION[:2] or name_size > len(content):
        raise ValueError("the Path message is not little-endian CDR")
    dtype, count_offset, pose_offset = _get_layout(name_size)
    pose_count = int.from_bytes(content[count_offset : count_offset + 4], "little")
    first_header = content[count_offset + 4 :][: _HEADER.size].ljust(
        dtype.itemsize - _POSE_SIZE, b"\0"
    )
    records = np.frombuffer(first_header + content[pose_offset:], dtype, pose_count)
    if np.any(records["name_size"] != name_size):
        raise ValueError("the poses of the Path message are not all in its frame")
    stamps_ns = records["sec"].astype(np.int64) * SECOND_NS + records["nanosec"]
    return stamps_ns, convert_tum_to_poses(records["pose"].copy())
