"""MarkerArray messages for RViz.

A Python object for each point would take seconds. ROS therefore serializes each mesh marker with
one placeholder triangle, and the real points and colors are spliced into those bytes.
"""

import struct
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
from builtin_interfaces.msg import Duration
from geometry_msgs.msg import Point, Vector3
from rclpy.event_handler import PublisherEventCallbacks
from rclpy.qos import DurabilityPolicy, QoSProfile
from rclpy.serialization import serialize_message
from std_msgs.msg import ColorRGBA
from visualization_msgs.msg import Marker, MarkerArray

from endo_nav.geometry.mesh import Mesh
from endo_nav.nodes.transport.conversions import make_header
from endo_nav.runtime.arrays import Array

POSE_LIFETIME = Duration(nanosec=200_000_000)  # RViz removes the marker if its publisher dies
_PLACEHOLDER = -1.2345678912345e300
_PLACEHOLDER_POINT_BYTES = np.full(9, _PLACEHOLDER).tobytes()
_PLACEHOLDER_COLORS_SIZE = 4 + 3 * 16
_COUNT = struct.Struct("=I")


@dataclass(frozen=True)
class MeshMarker:
    """A TRIANGLE_LIST marker whose points, and colors if it has any, come from `mesh`."""

    marker: Any
    mesh: Mesh


def make_marker(frame_id: str, namespace: str, marker_id: int = 0, **fields: Any) -> Any:
    """Create a marker with a zero stamp, for which RViz uses the latest transform."""
    return Marker(header=make_header(0, frame_id), ns=namespace, id=marker_id, **fields)


def make_delete_all_marker(frame_id: str) -> Any:
    """Create a DELETEALL marker. With a namespace, RViz would delete only that namespace."""
    return make_marker(frame_id, "", action=Marker.DELETEALL)


def make_mesh_marker(
    frame_id: str, namespace: str, marker_id: int, mesh: Mesh, **fields: Any
) -> MeshMarker:
    """Create a mesh marker. RViz lights a mesh without vertex colors and gives it `color`."""
    marker = make_marker(
        frame_id,
        namespace,
        marker_id,
        type=Marker.TRIANGLE_LIST,
        scale=Vector3(x=1.0, y=1.0, z=1.0),
        points=[Point(x=_PLACEHOLDER, y=_PLACEHOLDER, z=_PLACEHOLDER)] * 3,
        colors=[ColorRGBA()] * 3,
        **{"color": ColorRGBA(r=1.0, g=1.0, b=1.0, a=1.0)} | fields,
    )
    if not len(mesh.faces):
        marker.action = Marker.DELETE  # an empty triangle list is an error in RViz
    return MeshMarker(marker, mesh)


def serialize_markers(markers: Iterable[Any]) -> bytes:
    """Serialize Marker messages and MeshMarkers, in order, as one MarkerArray."""
    markers = list(markers)
    meshes = [each.mesh for each in markers if isinstance(each, MeshMarker)]
    messages = [each.marker if isinstance(each, MeshMarker) else each for each in markers]
    template = bytes(serialize_message(MarkerArray(markers=messages)))
    prefix, *suffixes = template.split(_PLACEHOLDER_POINT_BYTES)
    parts: list[Any] = []
    for mesh, suffix in zip(meshes, suffixes, strict=True):
        vertex_indices = mesh.faces.ravel()
        if not len(vertex_indices):
            parts += [prefix, bytes(len(_PLACEHOLDER_POINT_BYTES))]
            prefix = suffix
            continue
        colors: Array = np.ones((len(mesh.colors), 4), np.float32)
        colors[:, :3] = mesh.colors / np.float32(255)
        colors = colors.take(vertex_indices, axis=0) if len(colors) else colors
        points = mesh.vertices.astype(np.float64).take(vertex_indices, axis=0)
        padding_size = 0 if prefix.endswith(_COUNT.pack(3)) else 4  # doubles are 8-byte aligned
        parts += [prefix[: -_COUNT.size - padding_size], _COUNT.pack(len(points))]
        parts += [bytes(padding_size), points, _COUNT.pack(len(colors)), colors]
        prefix = suffix[_PLACEHOLDER_COLORS_SIZE:]
    return b"".join([*parts, prefix])


class MarkerPublisher:
    """A latched MarkerArray publisher. `needs_resend` is set when a subscriber joins."""

    def __init__(self, node: Any, topic: str) -> None:
        self.needs_resend = False
        self._publisher = node.create_publisher(
            MarkerArray,
            topic,
            QoSProfile(depth=4, durability=DurabilityPolicy.TRANSIENT_LOCAL),
            event_callbacks=PublisherEventCallbacks(matched=self._handle_match),
        )

    def _handle_match(self, status: Any) -> None:
        if status.total_count_change > 0:
            self.needs_resend = True

    @property
    def has_subscribers(self) -> bool:
        return bool(self._publisher.get_subscription_count())

    def publish_markers(self, markers: Iterable[Any]) -> None:
        self._publisher.publish(serialize_markers(markers))
