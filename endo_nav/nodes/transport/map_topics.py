"""The map's topics: the mesh in blocks, the path, and the snapshots that registration uses."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from nav_msgs.msg import Path
from sensor_msgs.msg import PointCloud2
from visualization_msgs.msg import Marker

from endo_nav.geometry.mesh import Mesh
from endo_nav.mapping.snapshot import MapSnapshot
from endo_nav.nodes.base import LATCHED_QOS, StageNode
from endo_nav.nodes.bringup.frame_ids import MAP_FRAME
from endo_nav.nodes.transport.conversions import decode_point_cloud, make_point_cloud
from endo_nav.nodes.transport.markers import (
    MarkerPublisher,
    make_delete_all_marker,
    make_marker,
    make_mesh_marker,
)
from endo_nav.nodes.transport.path_messages import deserialize_path, serialize_path
from endo_nav.nodes.transport.queues import StampSynchronizer
from endo_nav.tracking.trajectory_store import Trajectory

_POINTS_TOPIC = "endo_nav/map/points"
_KEYFRAMES_TOPIC = "endo_nav/map/keyframes"
_NORMAL_FIELDS = ("normal_x", "normal_y", "normal_z")
_RESEND_SCALE_CHANGE = 0.005  # relative; after it a block is sent again
_DELETE_SCALE_CHANGE = 0.05  # relative; after it the blocks on screen are too wrong to keep
_MAX_MESSAGE_FACES = 15_000  # 2 MB: a larger message holds the GIL for too long

type _MarkerKey = tuple[str, int]  # frame name and marker id


class MeshPublisher:
    """Publishes the blocks of a mesh that have changed, or all of them for a new subscriber."""

    def __init__(self, node: StageNode, topic: str) -> None:
        self._get_frame_id = node.get_frame_id
        self._publisher = MarkerPublisher(node, topic)
        self._marker_ids: dict[int, int] = {}
        self._sent_blocks: dict[_MarkerKey, tuple[Mesh, float]] = {}  # with their scale
        self._scale = 1.0

    def request_resend(self) -> None:
        self._publisher.needs_resend = True

    def publish_blocks(self, blocks: Mapping[str, Mapping[int, Mesh]], scale: float = 1.0) -> None:
        """`blocks` holds the meshes in map units, by frame name and block key."""
        if not self._publisher.has_subscribers:
            return
        meshes = {
            (frame_name, self._marker_ids.setdefault(key, len(self._marker_ids))): mesh
            for frame_name, frame_blocks in blocks.items()
            for key, mesh in frame_blocks.items()
        }
        # A new subscriber gets everything in one message, however short its queue is.
        face_budget = np.inf if self._publisher.needs_resend else _MAX_MESSAGE_FACES
        markers: list[Any] = []
        if self._publisher.needs_resend or abs(scale / self._scale - 1) > _DELETE_SCALE_CHANGE:
            self._publisher.needs_resend = False
            self._sent_blocks = {}
            self._scale = scale
            markers.append(make_delete_all_marker(self._get_frame_id(MAP_FRAME)))
        for key in self._sent_blocks.keys() - meshes.keys():
            del self._sent_blocks[key]
            markers.append(make_marker(self._get_frame_id(key[0]), *key, action=Marker.DELETE))
        # The blocks that were sent longest ago come first, so that none starves.
        new_keys = [key for key in meshes if key not in self._sent_blocks]
        for key in [*new_keys, *self._sent_blocks]:
            mesh = meshes[key]
            sent_mesh, sent_scale = self._sent_blocks.get(key, (None, scale))
            is_rescaled = abs(scale / sent_scale - 1) > _RESEND_SCALE_CHANGE
            if face_budget > 0 and (sent_mesh is not mesh or is_rescaled):
                self._sent_blocks.pop(key, None)
                self._sent_blocks[key] = (mesh, scale)
                face_budget -= len(mesh.faces)
                scaled_mesh = mesh.transform_vertices(np.diag([scale, scale, scale, 1]))
                markers.append(make_mesh_marker(self._get_frame_id(key[0]), *key, scaled_mesh))
        if markers:
            self._publisher.publish_markers(markers)


class PathPublisher:
    def __init__(self, node: StageNode) -> None:
        self._frame_id = node.get_frame_id(MAP_FRAME)
        self._publisher = node.create_publisher(Path, "endo_nav/path", 2)

    @property
    def has_subscribers(self) -> bool:
        return bool(self._publisher.get_subscription_count())

    def publish_path(
        self, stamp_ns: int, trajectory: Trajectory, stamp_offset_ns: int, scale: float
    ) -> None:
        poses = trajectory.poses.copy()
        poses[:, :3, 3] *= scale
        stamps_ns = trajectory.stamps_ns + stamp_offset_ns
        self._publisher.publish(serialize_path(stamp_ns, self._frame_id, stamps_ns, poses))


class SnapshotPublisher:
    """Publishes a MapSnapshot, in map units, as a point cloud and a path with the same stamp."""

    def __init__(self, node: StageNode) -> None:
        self._frame_id = node.get_frame_id(MAP_FRAME)
        self._points = node.create_publisher(PointCloud2, _POINTS_TOPIC, LATCHED_QOS)
        self._keyframes = node.create_publisher(Path, _KEYFRAMES_TOPIC, LATCHED_QOS)

    def publish_snapshot(self, stamp_ns: int, snapshot: MapSnapshot, stamp_offset_ns: int) -> None:
        messages = encode_snapshot(stamp_ns, self._frame_id, snapshot, stamp_offset_ns)
        self._keyframes.publish(messages.keyframes)
        self._points.publish(messages.points)


@dataclass(frozen=True)
class SnapshotMessages:
    """A snapshot that has not been decoded yet: most are dropped while a search runs."""

    stamp_ns: int
    points: Any
    keyframes: bytes

    def decode_snapshot(self) -> MapSnapshot:
        records = decode_point_cloud(self.points)
        stamps_ns, poses = deserialize_path(self.keyframes)
        return MapSnapshot(
            map_id=int(records["map"].max(initial=0)),
            map_revision=int(records["revision"].max(initial=0)),
            metric=bool(records["metric"].any()),
            points=np.column_stack([records[name] for name in "xyz"]).astype(float),
            normals=np.column_stack([records[name] for name in _NORMAL_FIELDS]).astype(float),
            sigmas=records["sigma"].astype(float),
            host_indices=records["keyframe"].astype(int),
            poses=poses,
            stamps_ns=stamps_ns,
            keyframe_count=int(records["keyframe_count"].max(initial=len(poses))),
        )


def encode_snapshot(
    stamp_ns: int, frame_id: str, snapshot: MapSnapshot, stamp_offset_ns: int
) -> SnapshotMessages:
    columns = dict(zip("xyz", snapshot.points.T, strict=True))
    columns |= dict(zip(_NORMAL_FIELDS, snapshot.normals.T, strict=True))
    columns |= {"sigma": snapshot.sigmas, "keyframe": snapshot.host_indices}
    scalars = {
        "map": snapshot.map_id,
        "revision": snapshot.map_revision,
        "metric": int(snapshot.metric),
        "keyframe_count": snapshot.keyframe_count,
    }
    columns |= {name: np.full(len(snapshot.points), value) for name, value in scalars.items()}
    stamps_ns = snapshot.stamps_ns + stamp_offset_ns
    return SnapshotMessages(
        stamp_ns,
        make_point_cloud(stamp_ns, frame_id, **columns),
        serialize_path(stamp_ns, frame_id, stamps_ns, snapshot.poses),
    )


def subscribe_to_snapshots(
    node: StageNode, on_snapshot: Callable[[SnapshotMessages], None]
) -> None:
    synchronizer = StampSynchronizer(
        lambda parts: len(parts) == 2,
        lambda stamp_ns, parts: on_snapshot(SnapshotMessages(stamp_ns, **parts)),
    )
    add_points = partial(synchronizer.add_message, "points")
    add_keyframes = partial(synchronizer.add_message, "keyframes")
    node.create_subscription(PointCloud2, _POINTS_TOPIC, add_points, LATCHED_QOS)
    node.create_subscription(Path, _KEYFRAMES_TOPIC, add_keyframes, LATCHED_QOS, raw=True)
