"""The endoscope's image at source resolution, for the navigation display."""

from collections.abc import Callable
from typing import Any

from sensor_msgs.msg import CameraInfo, Image

from endo_nav.geometry.camera import CameraCalibration
from endo_nav.geometry.frames import Frame
from endo_nav.ingest.raw_image import RawImage
from endo_nav.nodes.base import StageNode
from endo_nav.nodes.bringup.frame_ids import OPTICAL_FRAME
from endo_nav.nodes.transport import conversions
from endo_nav.nodes.transport.frame_topics import subscribe_to_set
from endo_nav.nodes.transport.queues import MessageSet
from endo_nav.visualization.endoscope_image import EndoscopeImage, EndoscopeImageCropper

FIELD_TOPIC_PREFIX = "endoscope/field"
_QUEUE_DEPTH = 2


class FieldImagePublisher:
    """Crops and publishes only while there is a subscriber.

    It runs on the caller's thread: a thread of lower priority could be preempted while it holds
    the GIL, and would then delay the frames.
    """

    def __init__(self, node: StageNode) -> None:
        self._frame_id = node.get_frame_id(OPTICAL_FRAME)
        self._max_latency_ms = node.settings.nodes.max_full_rate_display_latency_ms
        self._image = node.create_publisher(Image, f"{FIELD_TOPIC_PREFIX}/image", _QUEUE_DEPTH)
        self._camera_info = node.create_publisher(
            CameraInfo, f"{FIELD_TOPIC_PREFIX}/camera_info", _QUEUE_DEPTH
        )
        self._cropper = EndoscopeImageCropper()
        self._was_published = False

    def publish_image(
        self,
        raw_image: RawImage,
        calibration: CameraCalibration | None,
        frame: Frame,
        latency_ms: float,
    ) -> None:
        """`frame` is `raw_image` rectified with `calibration`, and took `latency_ms` to publish.

        While frames are slow, every second image is skipped, which leaves time for tracking.
        """
        is_skipped = self._was_published and latency_ms > self._max_latency_ms
        self._was_published = not is_skipped and self._image.get_subscription_count() > 0
        if not self._was_published:
            return
        stamp_ns = frame.stamp_ns
        field = self._cropper.crop_image(raw_image, calibration, frame)
        camera_info = conversions.make_camera_info(stamp_ns, field.calibration, self._frame_id)
        self._camera_info.publish(camera_info)
        self._image.publish(conversions.make_image_message(stamp_ns, field.image, self._frame_id))


def subscribe_to_field_images(
    node: StageNode, on_image: Callable[[int, EndoscopeImage], None]
) -> list[Any]:
    """Call `on_image(stamp_ns, image)`. Returns the subscriptions."""

    def assemble_image(stamp_ns: int, parts: MessageSet) -> None:
        calibration = conversions.decode_calibration(parts["camera_info"])
        on_image(stamp_ns, EndoscopeImage(conversions.decode_image(parts["image"]), calibration))

    message_types = {"image": Image, "camera_info": CameraInfo}
    return subscribe_to_set(node, FIELD_TOPIC_PREFIX, message_types, assemble_image, _QUEUE_DEPTH)
