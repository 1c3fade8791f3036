"""Timestamped transforms between named frames, interpolated as TF does it."""

from bisect import bisect_left
from collections import deque
from dataclasses import dataclass
from threading import Lock

import numpy as np

from endo_nav.geometry.frames import SECOND_NS
from endo_nav.geometry.transforms import convert_tum_to_poses, invert_transform
from endo_nav.runtime.arrays import Array

_MAX_FRAME_COUNT = 1024
_QUATERNION_NORM_TOLERANCE = 0.02
_STAMP_TOLERANCE_NS = SECOND_NS // 1000
_CLOCK_RESET_NS = SECOND_NS  # a stamp this far before the previous one starts a new history


@dataclass(frozen=True)
class _Edge:
    parent: str
    is_static: bool
    stamps_ns: deque[int]
    rows: deque[Array]  # x y z qx qy qz qw


def interpolate_rows(first: Array, second: Array, weight: float | Array) -> Array:
    """Interpolate (..., 7) rows of x y z qx qy qz qw; weight (..., 1) is that of second."""
    is_opposite = np.sum(first[..., 3:] * second[..., 3:], axis=-1, keepdims=True) < 0
    second = np.where(is_opposite & (np.arange(7) >= 3), -second, second)
    return np.asarray(first + weight * (second - first))


class TransformTree:
    """Keeps up to history_length transforms of each frame; None is no limit. Thread-safe.

    A transform is never extrapolated, nor interpolated across more than max_gap_ns.
    """

    def __init__(self, max_gap_ns: int, history_length: int | None) -> None:
        self._max_gap_ns = max_gap_ns
        self._history_length = history_length
        self._edges: dict[str, _Edge] = {}  # by child
        self._lock = Lock()

    def add_transform(self, parent: str, child: str, stamp_ns: int | None, row: Array) -> None:
        """row (7,) is T_parent_child; stamp_ns is None if it is static.

        A row that is no pose is ignored: drivers send NaN or zeros for a hidden marker.
        """
        is_unit = abs(np.linalg.norm(row[3:]) - 1) < _QUATERNION_NORM_TOLERANCE
        if not (is_unit and np.isfinite(row).all()):
            return
        with self._lock:
            edge = self._edges.get(child)
            if edge is None and len(self._edges) >= _MAX_FRAME_COUNT:
                return
            if (
                edge is None
                or edge.parent != parent
                or edge.is_static
                or stamp_ns is None
                or stamp_ns < edge.stamps_ns[-1] - _CLOCK_RESET_NS
            ):
                length = self._history_length
                edge = _Edge(parent, stamp_ns is None, deque(maxlen=length), deque(maxlen=length))
                self._edges[child] = edge
            elif stamp_ns <= edge.stamps_ns[-1]:
                return
            edge.stamps_ns.append(stamp_ns or 0)
            edge.rows.append(row)

    def _find_ancestors(self, frame: str) -> list[str]:
        frames = [frame]
        while (edge := self._edges.get(frames[-1])) and edge.parent not in frames:
            frames.append(edge.parent)
        return frames

    def _find_paths(self, target: str, source: str) -> list[list[_Edge]] | None:
        """Return the edges from target and from source up to their nearest common ancestor."""
        paths = [self._find_ancestors(target), self._find_ancestors(source)]
        ancestor = next((frame for frame in paths[0] if frame in paths[1]), None)
        if ancestor is None:
            return None
        return [[self._edges[frame] for frame in path[: path.index(ancestor)]] for path in paths]

    def _interpolate_edge(self, edge: _Edge, stamp_ns: int) -> Array | None:
        index = bisect_left(edge.stamps_ns, stamp_ns - _STAMP_TOLERANCE_NS)
        if edge.is_static:
            return edge.rows[0]
        if index == len(edge.rows):
            return None
        end_ns = edge.stamps_ns[index]
        if end_ns <= stamp_ns + _STAMP_TOLERANCE_NS:
            return edge.rows[index]
        if index == 0 or (gap_ns := end_ns - edge.stamps_ns[index - 1]) > self._max_gap_ns:
            return None
        weight = (end_ns - stamp_ns) / gap_ns
        return interpolate_rows(edge.rows[index], edge.rows[index - 1], weight)

    def get_latest_stamp_ns(self, target: str, source: str) -> int | None:
        """Return the newest stamp that all edges between the frames have reached.

        Returns None if they are not connected, or only by static transforms.
        """
        with self._lock:
            edges = [edge for path in self._find_paths(target, source) or () for edge in path]
            return min((edge.stamps_ns[-1] for edge in edges if not edge.is_static), default=None)

    def lookup_transform(self, target: str, source: str, stamp_ns: int) -> Array | None:
        """Return T_target_source at stamp_ns, or None if it is not known."""
        with self._lock:
            paths = self._find_paths(target, source)
            if paths is None:
                return None
            poses = [np.eye(4), np.eye(4)]
            for index, path in enumerate(paths):
                for edge in path:
                    if (row := self._interpolate_edge(edge, stamp_ns)) is None:
                        return None
                    poses[index] = convert_tum_to_poses(row) @ poses[index]
        return np.asarray(invert_transform(poses[0]) @ poses[1])
