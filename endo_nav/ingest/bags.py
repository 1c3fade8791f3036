"""Images from a ROS 2 or ROS 1 bag, timed by their header stamps."""

from collections import Counter
from collections.abc import Collection, Iterator
from itertools import islice
from pathlib import Path
from typing import Any

from endo_nav.ingest.bag_files import BagFile
from endo_nav.ingest.messages import (
    COMPRESSED_TYPE,
    IMAGE_TYPE,
    INFO_TYPE,
    RgbdSynchronizer,
    get_camera_info_topic,
    get_stamp_ns,
    remove_transport_suffix,
    set_stamp_ns,
)
from endo_nav.ingest.raw_image import ImageSource, RawImage
from endo_nav.runtime.errors import InputError

_STAMP_SAMPLE_COUNT = 5


def select_topic(topics: Collection[str], requested_topic: str, setting_name: str) -> str:
    """Return the requested topic, or the only one. A raw topic is preferred to its transports."""
    choices = {remove_transport_suffix(topic): topic for topic in sorted(topics, reverse=True)}
    name = requested_topic.strip("/")
    matches = [topic for topic in topics if topic.strip("/") == name]
    matches += [topic for base_topic, topic in choices.items() if base_topic.strip("/") == name]
    if matches or (not requested_topic and len(choices) == 1):
        return (matches or list(choices.values()))[0]
    problem = f"no image topic '{requested_topic}'" if requested_topic else "several image topics"
    raise InputError(
        f"the bag has {problem}: choose one of {', '.join(sorted(choices.values()))} "
        f"with --set {setting_name}=TOPIC"
    )


class Bag:
    """The storage files of one recording."""

    def __init__(self, paths: list[Path]) -> None:
        self._name = paths[0].parent if len(paths) > 1 else paths[0]
        self._files = [BagFile(path) for path in paths]
        self.message_counts: Counter[tuple[str, str]] = sum(
            (file.count_messages() for file in self._files), Counter()
        )
        self._image_counts = {
            topic: count
            for (topic, message_type), count in self.message_counts.items()
            if message_type in (IMAGE_TYPE, COMPRESSED_TYPE)
        }

    def select_image_topics(self, image_topic: str, depth_topic: str) -> tuple[str, str]:
        """Resolve the two settings to topics. The depth topic is empty unless it is requested."""
        topics = list(self._image_counts)
        if depth_topic and topics:
            depth_topic = select_topic(topics, depth_topic, "depth_topic")
        color_topics = [
            topic
            for topic in topics
            if remove_transport_suffix(topic) != remove_transport_suffix(depth_topic)
            and not topic.endswith("/compressedDepth")
        ]
        if not color_topics:
            raise InputError(f"{self._name} has no image topic")
        return select_topic(color_topics, image_topic, "image_topic"), depth_topic

    def find_info_topic(self, image_topic: str) -> str | None:
        """Return the CameraInfo topic of `image_topic`, if the bag has one."""
        topics = [topic for topic, type_name in self.message_counts if type_name == INFO_TYPE]
        # A CameraInfo under another name is trusted only if there is one camera.
        if len(topics) == len(self._image_counts) == 1:
            return topics[0]
        return next(
            (topic for topic in topics if topic == get_camera_info_topic(image_topic)), None
        )

    def _iterate_messages(self, *topics: str) -> Iterator[tuple[str, int, Any]]:
        for file in self._files:
            yield from file.iterate_messages(topics)

    def _has_header_stamps(self, topic: str) -> bool:
        """Return False for a driver that leaves its stamps at zero or at another constant."""
        messages = islice(self._iterate_messages(topic), _STAMP_SAMPLE_COUNT)
        stamps_ns = [get_stamp_ns(message) for _, _, message in messages]
        return len(set(stamps_ns)) > 1 or (len(stamps_ns) == 1 and stamps_ns[0] != 0)

    def open_images(self, image_topic: str, depth_topic: str, require_info: bool) -> ImageSource:
        """Open two resolved topics. With `require_info`, images carry the bag's calibration."""
        info_topic = self.find_info_topic(image_topic) if require_info else ""
        if info_topic is None:
            raise InputError(
                f"{self._name} has no CameraInfo on {get_camera_info_topic(image_topic)}: "
                "give a calibration with --camera"
            )
        warnings = []
        if any(file.is_truncated for file in self._files):
            warnings.append("the bag is cut off: it was read up to the cut")
        use_record_times = not all(
            map(self._has_header_stamps, filter(None, (image_topic, depth_topic)))
        )
        if use_record_times:
            warnings.append(
                "the header stamps are zero or constant, so the bag's record times are used"
            )

        def iterate_images() -> Iterator[RawImage]:
            synchronizer = RgbdSynchronizer(require_info, bool(depth_topic), image_topic)
            # The first images can precede the first CameraInfo.
            for _, _, message in islice(self._iterate_messages(info_topic), int(require_info)):
                synchronizer.camera_info = message
            topics = (image_topic, depth_topic, info_topic)
            for topic, record_time_ns, message in self._iterate_messages(*topics):
                if use_record_times:
                    set_stamp_ns(message, record_time_ns)
                if topic == image_topic:
                    synchronizer.image_messages.append(message)
                elif topic == info_topic:
                    synchronizer.camera_info = message
                elif synchronizer.depth_messages is not None:
                    synchronizer.depth_messages.append(message)
                yield from self._pop_images(synchronizer, end_of_stream=False)
            yield from self._pop_images(synchronizer, end_of_stream=True)

        image_count = self._image_counts[image_topic]
        return ImageSource(iterate_images(), image_count, False, warnings, f"topic {image_topic}")

    def _pop_images(self, synchronizer: RgbdSynchronizer, end_of_stream: bool) -> list[RawImage]:
        try:
            return list(synchronizer.pop_synchronized_images(end_of_stream))
        except InputError as error:
            raise InputError(f"{self._name}: {error}") from error
        except (AttributeError, TypeError, ValueError) as error:
            raise InputError(f"{self._name} has a nonstandard image or CameraInfo type") from error
