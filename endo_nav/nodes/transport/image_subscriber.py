"""Images from a camera driver's topics."""

import logging
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

from rclpy.qos import QoSProfile, ReliabilityPolicy
from sensor_msgs.msg import CameraInfo, CompressedImage, Image

from endo_nav.geometry.camera import CameraCalibration
from endo_nav.ingest.messages import (
    COMPRESSED_TYPE,
    IMAGE_TYPE,
    INFO_TYPE,
    RgbdSynchronizer,
    get_camera_info_topic,
    get_stamp_ns,
    load_typestore,
    set_stamp_ns,
)
from endo_nav.nodes.base import POLL_INTERVAL_S, StageNode
from endo_nav.nodes.playback import ImageArrival
from endo_nav.nodes.transport.queues import DropOldestQueue

logger = logging.getLogger(__name__)

_MESSAGE_TYPES = {IMAGE_TYPE: Image, COMPRESSED_TYPE: CompressedImage, INFO_TYPE: CameraInfo}
_DISCOVERY_INTERVAL_S = 0.2
_DEPTH_POLL_INTERVAL_S = 0.005  # while an image waits for its depth
_SILENCE_TIMEOUT_S = 2.0


class QosMatchingSubscription:
    """Subscribes to the first of `topics` that has a publisher, with that one's type and QoS."""

    def __init__(
        self, node: StageNode, topics: list[str], on_message: Callable[[Any], None]
    ) -> None:
        self._node = node
        self._topics = [node.resolve_topic_name(topic) for topic in topics]
        self._on_message = on_message
        self._typestore = load_typestore()
        self._subscription: Any = None
        self._endpoint_key: tuple[Any, ...] = ()
        node.create_steady_timer(_DISCOVERY_INTERVAL_S, self._update_subscription)

    def _update_subscription(self) -> None:
        for topic in self._topics:
            for endpoint in self._node.get_publishers_info_by_topic(topic):
                if endpoint.topic_type in _MESSAGE_TYPES:
                    self._match_publisher(topic, endpoint.topic_type, endpoint.qos_profile)
                    return

    def _match_publisher(self, topic: str, type_name: str, offered_qos: Any) -> None:
        endpoint_key = (topic, type_name, offered_qos.reliability, offered_qos.durability)
        if endpoint_key == self._endpoint_key:
            return
        self._endpoint_key = endpoint_key
        if self._subscription is not None:
            self._node.destroy_subscription(self._subscription)
        is_reliable = offered_qos.reliability == ReliabilityPolicy.RELIABLE
        reliability = ReliabilityPolicy.RELIABLE if is_reliable else ReliabilityPolicy.BEST_EFFORT
        qos = QoSProfile(depth=3, reliability=reliability, durability=offered_qos.durability)

        def deserialize_message(content: bytes) -> None:
            """Unlike rclpy, rosbags does not copy the pixels."""
            message = self._typestore.deserialize_cdr(content, type_name)
            if get_stamp_ns(message) == 0:  # some drivers leave the stamp unset
                set_stamp_ns(message, time.time_ns())
            self._on_message(message)

        self._subscription = self._node.create_subscription(
            _MESSAGE_TYPES[type_name], topic, deserialize_message, qos, raw=True
        )
        logger.info("Subscribed to %s (%s, %s)", topic, type_name, reliability.name)


class ImageSubscriber:
    """Receives `topic`, raw or compressed, with its CameraInfo unless `calibration` is given."""

    def __init__(
        self,
        node: StageNode,
        topic: str,
        calibration: CameraCalibration | None,
        depth_topic: str = "",
    ) -> None:
        self._node = node
        self._topic = topic
        self._calibration = calibration
        self._synchronizer = RgbdSynchronizer(
            calibration is None, bool(depth_topic), image_topic=node.resolve_topic_name(topic)
        )
        self._messages = DropOldestQueue[tuple[int, int, Any]](max_size=2)
        self._message_count = 0
        QosMatchingSubscription(node, [topic, f"{topic}/compressed"], self._receive_image)
        if calibration is None:
            QosMatchingSubscription(node, [get_camera_info_topic(topic)], self._receive_camera_info)
        if (depth_messages := self._synchronizer.depth_messages) is not None:
            depth_topics = [depth_topic, f"{depth_topic}/compressedDepth"]
            QosMatchingSubscription(node, depth_topics, depth_messages.append)

    def _receive_image(self, message: Any) -> None:
        self._messages.put_item((self._message_count, time.time_ns(), message))
        self._message_count += 1

    def _receive_camera_info(self, message: Any) -> None:
        self._synchronizer.camera_info = message

    def iterate_images(self) -> Iterator[ImageArrival]:
        """Yield images until the node stops. Those that are not taken in time are dropped."""
        node = self._node
        pending_messages = self._synchronizer.image_messages
        timings: list[tuple[int, int]] = []  # its last entries belong to pending_messages
        last_image_time_s = time.monotonic()
        while not node.stop.is_set():
            timeout_s = _DEPTH_POLL_INTERVAL_S if pending_messages else POLL_INTERVAL_S
            if (item := self._messages.pop_item(timeout_s)) is not None:
                timings = [*timings[len(timings) - len(pending_messages) :], item[:2]]
                pending_messages.append(item[2])
            for image in self._synchronizer.pop_synchronized_images():
                last_image_time_s = time.monotonic()
                node.warning = ""
                image = replace(image, calibration=self._calibration or image.calibration)
                yield ImageArrival(*timings[-1 - len(pending_messages)], image)
            if time.monotonic() - last_image_time_s > _SILENCE_TIMEOUT_S and not node.warning:
                node.warning = f"waiting for images on {self._topic}"
                if pending_messages:
                    node.warning = f"waiting for CameraInfo on {get_camera_info_topic(self._topic)}"
                logger.warning("%s", node.warning)
