"""The poses of an existing tracker, from TF or from one topic for each marker."""

from collections.abc import Callable
from typing import Any

import numpy as np
from geometry_msgs.msg import PoseStamped, PoseWithCovarianceStamped, TransformStamped
from rclpy.qos import DurabilityPolicy, QoSProfile, ReliabilityPolicy
from rclpy.time import Time
from tf2_msgs.msg import TFMessage

from endo_nav.nodes.base import StageNode
from endo_nav.runtime.arrays import Array
from endo_nav.tools.external_tracker import ExternalTracker

# Best effort matches publishers of either reliability.
_POSE_QOS = QoSProfile(depth=100, reliability=ReliabilityPolicy.BEST_EFFORT)
_STATIC_QOS = QoSProfile(depth=100, durability=DurabilityPolicy.TRANSIENT_LOCAL)
_DISCOVERY_INTERVAL_S = 0.25
_POSE_TYPES = {
    f"geometry_msgs/msg/{message_type.__name__}": message_type
    for message_type in (PoseStamped, PoseWithCovarianceStamped, TransformStamped)
}


def _decode_row(message: Any) -> Array:
    """Return x y z qx qy qz qw as sent, since a hidden marker may have no valid quaternion."""
    if isinstance(message, TransformStamped):
        position, rotation = message.transform.translation, message.transform.rotation
    else:
        pose = message.pose if isinstance(message, PoseStamped) else message.pose.pose
        position, rotation = pose.position, pose.orientation
    return np.array(
        [position.x, position.y, position.z, rotation.x, rotation.y, rotation.z, rotation.w]
    )


class TrackerSubscriber:
    """Adds the poses to tracker, and calls on_pose after each message that may hold a marker's."""

    def __init__(
        self, node: StageNode, tracker: ExternalTracker, on_pose: Callable[[], None]
    ) -> None:
        self._node = node
        self._tracker = tracker
        self._on_pose = on_pose
        if tracker.config.source == "tf":
            node.create_subscription(TFMessage, "/tf", self._receive_transforms, _POSE_QOS)
            node.create_subscription(TFMessage, "/tf_static", self._receive_static, _STATIC_QOS)
        else:
            self._pending_topics = set(tracker.markers.values())
            node.create_steady_timer(_DISCOVERY_INTERVAL_S, self._subscribe_to_new_topics)

    def _add_transform(self, child: str, message: Any, is_static: bool = False) -> None:
        self._tracker.transforms.add_transform(
            message.header.frame_id.removeprefix("/"),
            child,
            None if is_static else Time.from_msg(message.header.stamp).nanoseconds,
            _decode_row(message),
        )

    def _receive_static(self, message: Any) -> None:
        for transform in message.transforms:
            self._add_transform(transform.child_frame_id.removeprefix("/"), transform, True)

    def _receive_transforms(self, message: Any) -> None:
        for transform in message.transforms:
            self._add_transform(transform.child_frame_id.removeprefix("/"), transform)
        self._on_pose()

    def _subscribe_to_topic(self, topic: str, message_type: type) -> None:
        def receive_pose(message: Any) -> None:
            self._add_transform(topic, message)
            self._on_pose()

        self._node.create_subscription(message_type, topic, receive_pose, _POSE_QOS)

    def _subscribe_to_new_topics(self) -> None:
        """A subscription needs the topic's type, which is known once it has a publisher."""
        for topic in sorted(self._pending_topics):
            resolved_topic = self._node.resolve_topic_name(topic)
            for publisher in self._node.get_publishers_info_by_topic(resolved_topic)[:1]:
                self._pending_topics.remove(topic)
                if publisher.topic_type in _POSE_TYPES:
                    self._subscribe_to_topic(topic, _POSE_TYPES[publisher.topic_type])
                else:
                    self._node.get_logger().error(
                        f"{topic} has type {publisher.topic_type}; "
                        f"expected one of {', '.join(_POSE_TYPES)}"
                    )
