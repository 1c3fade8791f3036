"""The topics of rectified frames, of their depth, and of the image at source resolution."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from diagnostic_msgs.msg import DiagnosticArray, DiagnosticStatus
from sensor_msgs.msg import CameraInfo, CompressedImage, Image

from endo_nav.geometry.camera import CameraCalibration
from endo_nav.geometry.frames import DepthMap, Frame, make_sensor_depth_map
from endo_nav.geometry.lens import LensPrior
from endo_nav.nodes.base import LATCHED_QOS, StageNode
from endo_nav.nodes.bringup.frame_ids import OPTICAL_FRAME
from endo_nav.nodes.transport import conversions
from endo_nav.nodes.transport.queues import MessageSet, StampSynchronizer
from endo_nav.nodes.transport.records import (
    EndOfStream,
    FrameMetadata,
    make_status_array,
    subscribe_to_statuses,
)
from endo_nav.visualization.endoscope_image import get_calibration_key

_RECT = "endoscope/rect"
_DEPTH = "endoscope/depth"
FRAME_STATUS_TOPIC = f"{_RECT}/status"
RELATIVE_DEPTH_TOPIC = f"{_DEPTH}/relative"
DEPTH_REQUEST_TOPIC = f"{_DEPTH}/request"
_SOURCE_INFO_TOPIC = "endoscope/source/camera_info"
_END_OF_STREAM = "camera: end"
_QUEUE_DEPTH = 5


@dataclass(frozen=True)
class FramePacket:
    """A frame, whose stamp is on the ROS clock, and its timing."""

    frame: Frame
    sequence_number: int  # counts dropped frames too
    arrival_time_ns: int  # on the wall clock, before decoding
    stamp_offset_ns: int  # the stamp of a video's time 0; otherwise 0


class FramePublisher:
    def __init__(self, node: StageNode) -> None:
        self._frame_id = node.get_frame_id(OPTICAL_FRAME)
        self._raw_publishers = {}
        self._compressed_publishers = {}
        for name in ("image", "mask"):
            topic = f"{_RECT}/{name}"
            self._raw_publishers[name] = node.create_publisher(Image, topic, _QUEUE_DEPTH)
            self._compressed_publishers[name] = node.create_publisher(
                CompressedImage, f"{topic}/compressed", _QUEUE_DEPTH
            )
        self._depth = node.create_publisher(Image, f"{_RECT}/depth", _QUEUE_DEPTH)
        self._camera_info = node.create_publisher(CameraInfo, f"{_RECT}/camera_info", _QUEUE_DEPTH)
        self._status = node.create_publisher(DiagnosticArray, FRAME_STATUS_TOPIC, _QUEUE_DEPTH)
        self._source_info = node.create_publisher(CameraInfo, _SOURCE_INFO_TOPIC, LATCHED_QOS)
        self._source_key: tuple[object, ...] = ()

    def publish_source_calibration(self, calibration: CameraCalibration | None) -> None:
        """Publish the calibration at the source's image size, if it has changed."""
        if (
            calibration is not None
            and (key := get_calibration_key(calibration)) != self._source_key
        ):
            self._source_key = key
            self._source_info.publish(conversions.make_camera_info(0, calibration, self._frame_id))

    def publish_frame(self, packet: FramePacket) -> None:
        frame = packet.frame
        stamp_ns = frame.stamp_ns
        metadata = FrameMetadata(
            sequence_number=packet.sequence_number,
            arrival_time_ns=packet.arrival_time_ns,
            stamp_offset_ns=packet.stamp_offset_ns,
            has_depth=frame.sensor_depth is not None,
            lens_prior=frame.lens_prior.to_array().tolist(),
        )
        level = DiagnosticStatus.WARN if frame.invalid_reason else DiagnosticStatus.OK
        status = metadata.encode_status("camera: frame", level, frame.invalid_reason)
        self._status.publish(make_status_array(stamp_ns, status))
        camera_info = conversions.make_camera_info(stamp_ns, frame.camera, self._frame_id)
        self._camera_info.publish(camera_info)
        if frame.sensor_depth is not None:
            depth = frame.sensor_depth.depth
            self._depth.publish(conversions.make_depth_message(stamp_ns, depth, self._frame_id))
        images = {"image": frame.image, "mask": frame.mask.view(np.uint8) * np.uint8(255)}
        for publishers, make_message in (
            (self._raw_publishers, conversions.make_image_message),
            (self._compressed_publishers, conversions.make_compressed_message),
        ):
            for name, publisher in publishers.items():
                if publisher.get_subscription_count():
                    publisher.publish(make_message(stamp_ns, images[name], self._frame_id))

    def has_min_subscribers(self, min_count: int) -> bool:
        """Check that each part of a frame has matched at least `min_count` subscribers."""
        counts = [self._camera_info.get_subscription_count(), self._status.get_subscription_count()]
        for name, publisher in self._raw_publishers.items():
            compressed_count = self._compressed_publishers[name].get_subscription_count()
            counts.append(publisher.get_subscription_count() + compressed_count)
        return min(counts) >= min_count

    def publish_end_of_stream(self, end_of_stream: EndOfStream) -> None:
        status = end_of_stream.encode_status(_END_OF_STREAM, DiagnosticStatus.OK, "")
        self._status.publish(make_status_array(0, status))


def decode_frame_status(status: Any) -> FrameMetadata | EndOfStream:
    record_type = EndOfStream if status.name == _END_OF_STREAM else FrameMetadata
    return record_type.decode_status(status)


def subscribe_to_frames(
    node: StageNode,
    on_frame: Callable[[FramePacket], None],
    on_end_of_stream: Callable[[EndOfStream], None] | None = None,
) -> list[Any]:
    """Reassemble what FramePublisher sends. Returns the subscriptions."""

    def is_complete(parts: MessageSet) -> bool:
        if not parts.keys() >= {"image", "mask", "camera_info", "status"}:
            return False
        metadata, _ = parts["status"]
        return "depth" in parts or not metadata.has_depth

    def assemble_frame(stamp_ns: int, parts: MessageSet) -> None:
        metadata, invalid_reason = parts["status"]
        camera = conversions.decode_pinhole_camera(parts["camera_info"])
        sensor_depth = None
        if "depth" in parts:
            depth = conversions.decode_depth_plane(parts["depth"])
            sensor_depth = make_sensor_depth_map(depth, camera)
        image = conversions.decode_image(parts["image"])
        mask = conversions.decode_image(parts["mask"]) > 0
        lens_prior = LensPrior.from_array(np.array(metadata.lens_prior))
        frame = Frame(stamp_ns, image, mask, camera, sensor_depth, invalid_reason, lens_prior)
        on_frame(
            FramePacket(
                frame, metadata.sequence_number, metadata.arrival_time_ns, metadata.stamp_offset_ns
            )
        )

    def handle_status(stamp_ns: int, status: Any, record: FrameMetadata | EndOfStream) -> None:
        if isinstance(record, FrameMetadata):
            synchronizer.add_part("status", stamp_ns, (record, status.message))
        elif on_end_of_stream is not None:
            on_end_of_stream(record)

    def subscribe_to_part(name: str, message_type: Any, suffix: str = "") -> Any:
        callback = partial(synchronizer.add_message, name)
        topic = f"{_RECT}/{name}{suffix}"
        return node.create_subscription(message_type, topic, callback, _QUEUE_DEPTH)

    synchronizer = StampSynchronizer(is_complete, assemble_frame)
    image_format = (CompressedImage, "/compressed") if node.settings.compressed else (Image, "")
    return [
        subscribe_to_part("image", *image_format),
        subscribe_to_part("mask", *image_format),
        subscribe_to_part("depth", Image),
        subscribe_to_part("camera_info", CameraInfo),
        subscribe_to_statuses(
            node, FRAME_STATUS_TOPIC, decode_frame_status, handle_status, _QUEUE_DEPTH
        ),
    ]


def subscribe_to_source_calibration(
    node: StageNode, on_calibration: Callable[[CameraCalibration], None]
) -> None:
    node.create_subscription(
        CameraInfo,
        _SOURCE_INFO_TOPIC,
        lambda message: on_calibration(conversions.decode_calibration(message)),
        LATCHED_QOS,
    )


def announce_readiness(node: StageNode) -> None:
    """Subscribe to the frame status. The camera node plays a recording once every node has."""
    node.create_subscription(DiagnosticArray, FRAME_STATUS_TOPIC, lambda _: None, 1, raw=True)


def subscribe_to_set(
    node: StageNode,
    topic_prefix: str,
    message_types: dict[str, Any],
    on_complete: Callable[[int, MessageSet], None],
    qos: Any = _QUEUE_DEPTH,
) -> list[Any]:
    """Subscribe to `topic_prefix/NAME` for each name, and synchronize the messages by stamp."""
    synchronizer = StampSynchronizer(lambda parts: len(parts) == len(message_types), on_complete)
    return [
        node.create_subscription(
            message_type, f"{topic_prefix}/{name}", partial(synchronizer.add_message, name), qos
        )
        for name, message_type in message_types.items()
    ]


class DepthPublisher:
    def __init__(self, node: StageNode) -> None:
        self._frame_id = node.get_frame_id(OPTICAL_FRAME)
        self._depth = node.create_publisher(Image, RELATIVE_DEPTH_TOPIC, _QUEUE_DEPTH)
        self._sigma = node.create_publisher(Image, f"{_DEPTH}/sigma", _QUEUE_DEPTH)
        self._camera_info = node.create_publisher(CameraInfo, f"{_DEPTH}/camera_info", _QUEUE_DEPTH)

    def publish_depth(self, stamp_ns: int, depth_map: DepthMap) -> None:
        for publisher, plane in ((self._depth, depth_map.depth), (self._sigma, depth_map.sigma)):
            publisher.publish(conversions.make_depth_message(stamp_ns, plane, self._frame_id))
        camera_info = conversions.make_camera_info(stamp_ns, depth_map.camera, self._frame_id)
        self._camera_info.publish(camera_info)


def subscribe_to_depth(node: StageNode, on_depth: Callable[[int, DepthMap], None]) -> list[Any]:
    """Reassemble what DepthPublisher sends. Returns the subscriptions."""

    def assemble_depth_map(stamp_ns: int, parts: MessageSet) -> None:
        depth = conversions.decode_depth_plane(parts["relative"])
        sigma = conversions.decode_depth_plane(parts["sigma"])
        camera = conversions.decode_pinhole_camera(parts["camera_info"])
        if depth.shape == sigma.shape == (camera.size, camera.size):
            on_depth(stamp_ns, DepthMap(depth * (sigma > 0), sigma * (depth > 0), camera))

    message_types = {"relative": Image, "sigma": Image, "camera_info": CameraInfo}
    return subscribe_to_set(node, _DEPTH, message_types, assemble_depth_map)
