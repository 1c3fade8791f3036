"""The tools' TF frames, poses, state and meshes."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from diagnostic_msgs.msg import DiagnosticArray, DiagnosticStatus
from geometry_msgs.msg import PoseWithCovarianceStamped
from tf2_msgs.msg import TFMessage
from visualization_msgs.msg import MarkerArray

from endo_nav.geometry.mesh import Mesh
from endo_nav.nodes.base import StageNode
from endo_nav.nodes.bringup.frame_ids import CT_FRAME, MAP_FRAME, RIG_FRAME
from endo_nav.nodes.transport.conversions import (
    make_pose_message,
    make_pose_with_covariance,
    make_transform_message,
)
from endo_nav.nodes.transport.markers import (
    POSE_LIFETIME,
    MarkerPublisher,
    make_delete_all_marker,
    make_mesh_marker,
    serialize_markers,
)
from endo_nav.nodes.transport.records import TOOL_STATE_TOPIC, ToolState, make_status_array
from endo_nav.pipeline.tool_tips import ToolNavigationResult
from endo_nav.runtime.arrays import Array
from endo_nav.tools.rig import Rig
from endo_nav.tracking.estimate import State


def encode_tool_state(name: str, state: ToolState, alert_text: str) -> Any:
    level = DiagnosticStatus.WARN if alert_text else DiagnosticStatus.OK
    if state.state != State.TRACKING:
        level = DiagnosticStatus.ERROR
    return state.encode_status(f"tools: {name}", level, alert_text or state.state, name)


class ToolPublisher:
    def __init__(self, node: StageNode, rig: Rig) -> None:
        self._rig = rig
        self._get_frame_id = node.get_frame_id
        self._tf = node.create_publisher(TFMessage, "/tf", 100)
        self._state = node.create_publisher(DiagnosticArray, TOOL_STATE_TOPIC, 10)
        self._poses = {
            name: node.create_publisher(
                PoseWithCovarianceStamped, f"endo_nav/tools/{name}/pose", 10
            )
            for name in rig.tools
        }

    def publish_result(self, result: ToolNavigationResult, statuses: list[Any]) -> None:
        """`statuses` holds the result of encode_tool_state for each tool."""
        stamp_ns = result.stamp_ns
        rig_frame_id = self._get_frame_id(RIG_FRAME)
        for name, tool in result.tools.items():
            pose = tool.estimate.pose
            covariance = tool.estimate.covariance
            publisher = self._poses[name]
            if pose is not None and covariance is not None and publisher.get_subscription_count():
                publisher.publish(
                    make_pose_with_covariance(stamp_ns, rig_frame_id, pose, covariance)
                )
        if self._tf.get_subscription_count():
            self._publish_transforms(result)
        self._state.publish(make_status_array(stamp_ns, *statuses, frame_id=rig_frame_id))

    def _publish_transforms(self, result: ToolNavigationResult) -> None:
        links = [(RIG_FRAME, name, camera.pose) for name, camera in self._rig.cameras.items()]
        if result.T_ct_rig is not None:
            links.append((CT_FRAME, RIG_FRAME, result.T_ct_rig))
        for name, tool in result.tools.items():
            if tool.estimate.pose is not None:
                links += [(RIG_FRAME, name, tool.estimate.pose), (name, f"{name}_tip", np.eye(4))]
            elif tool.T_ct_tip is not None:  # tracked in the endoscope's image, not by the rig
                links += [(CT_FRAME, name, tool.T_ct_tip), (name, f"{name}_tip", np.eye(4))]
        transforms = [
            make_transform_message(
                result.stamp_ns, self._get_frame_id(parent), self._get_frame_id(child), transform
            )
            for parent, child, transform in links
        ]
        self._tf.publish(TFMessage(transforms=transforms))


class ToolMarkerPublisher:
    """Publishes the tools' meshes for a view of `rig`, and for a view of `map`.

    `map` has a topic of its own because `rig` is linked to it only part of the time, and RViz
    reports an error for a marker that it cannot transform.
    """

    def __init__(self, node: StageNode, meshes: Mapping[str, Mesh]) -> None:
        self._meshes = meshes
        self._get_frame_id = node.get_frame_id
        self._rig_markers = MarkerPublisher(node, "endo_nav/tools/markers")
        self._map_markers = node.create_publisher(MarkerArray, "endo_nav/tools/map_markers", 2)
        self._rig_tool_names: list[str] = []
        self._has_map_markers = False

    def show_in_rig(self, tool_names: list[str]) -> None:
        """Show the tools `tool_names`, each locked to its TF frame, and no others."""
        if tool_names == self._rig_tool_names and not self._rig_markers.needs_resend:
            return
        self._rig_tool_names = tool_names
        self._rig_markers.needs_resend = False
        markers = [make_delete_all_marker(self._get_frame_id(RIG_FRAME))]
        for name in tool_names:
            frame_id = self._get_frame_id(name)
            mesh = self._meshes[name]
            markers.append(make_mesh_marker(frame_id, name, 0, mesh, frame_locked=True))
        self._rig_markers.publish_markers(markers)

    def show_in_map(self, poses: Mapping[str, Array]) -> None:
        """Show the tools in `poses` (T_map_tip, metres), and no others."""
        if not (poses or self._has_map_markers) or not self._map_markers.get_subscription_count():
            return
        self._has_map_markers = bool(poses)
        frame_id = self._get_frame_id(MAP_FRAME)
        markers = [make_delete_all_marker(frame_id)]
        for name, pose in poses.items():
            fields = {"pose": make_pose_message(pose), "lifetime": POSE_LIFETIME}
            markers.append(make_mesh_marker(frame_id, name, 0, self._meshes[name], **fields))
        self._map_markers.publish(serialize_markers(markers))
