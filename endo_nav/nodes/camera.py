"""The camera node: reads any source, and publishes rectified frames."""

import math
import time
from collections.abc import Iterator
from dataclasses import replace
from itertools import chain, islice
from threading import Event

from endo_nav.ingest.messages import is_rectified_topic
from endo_nav.ingest.raw_image import ImageSource, RawImage
from endo_nav.ingest.rectifier import Rectifier
from endo_nav.ingest.scope_selector import ScopeSelector
from endo_nav.ingest.sources import is_topic, open_source
from endo_nav.io.calibration import read_calibration
from endo_nav.nodes.base import POLL_INTERVAL_S, StageNode
from endo_nav.nodes.bringup.graph import LaunchArguments
from endo_nav.nodes.playback import ImageArrival, RecordingPlayer
from endo_nav.nodes.transport.field_topics import FieldImagePublisher
from endo_nav.nodes.transport.frame_topics import FRAME_STATUS_TOPIC, FramePacket, FramePublisher
from endo_nav.nodes.transport.image_subscriber import ImageSubscriber
from endo_nav.nodes.transport.queues import DropOldestQueue
from endo_nav.nodes.transport.records import EndOfStream, ScopeState, subscribe_to_scope_state
from endo_nav.pipeline.warm_up import warm_up_kernels
from endo_nav.runtime.workers import prefetch_items

_END_OF_STREAM_INTERVAL_S = 0.2
# Some larger frames take longer than a frame interval to decode, so they are decoded in advance.
_MAX_UNBUFFERED_PIXELS = 2560 * 1440
_PREFETCH_COUNT = 8
_MATCHING_DELAY_S = 0.3  # from the discovery of an endpoint until it has matched


class CameraNode(StageNode):
    requests_real_time = True

    def __init__(self, stop: Event) -> None:
        super().__init__("camera", stop)
        self._rectifier = Rectifier(self.settings.image_size, self.settings.ingest)
        self._frame_publisher = FramePublisher(self)
        self._field_publisher = FieldImagePublisher(self)
        self._next_sequence_number = 0
        self._scope_state: ScopeState | None = None

    def run_main_loop(self) -> None:
        name = self.arguments.input or LaunchArguments.input
        scope_selector = ScopeSelector(self.settings)
        source = None
        if is_topic(name):
            scope_selector.configure_source(None, is_rectified_topic(name))
        else:
            source = open_source(name, self.get_path("camera"), self.settings, scope_selector)
        self.create_trigger_service("endo_nav/next_scope", scope_selector.select_next_scope)
        if source is None:
            self._relay_topic(name, scope_selector)
        elif source.is_live:
            self._relay_device(source)
        else:
            self._play_recording(source)

    def _publish_image(self, arrival: ImageArrival, stamp_offset_ns: int = 0) -> None:
        sequence_number, arrival_time_ns, image = arrival
        frame = replace(self._rectifier(image), stamp_ns=image.stamp_ns + stamp_offset_ns)
        packet = FramePacket(frame, sequence_number, arrival_time_ns, stamp_offset_ns)
        self._frame_publisher.publish_frame(packet)
        latency_ms = (time.time_ns() - arrival_time_ns) / 1e6
        self.record_latency(latency_ms)
        calibration = self._rectifier.source_calibration
        self._frame_publisher.publish_source_calibration(calibration)
        self._field_publisher.publish_image(image, calibration, frame, latency_ms)
        self.dropped_count += max(sequence_number - self._next_sequence_number, 0)
        self._next_sequence_number = sequence_number + 1

    def _relay_topic(self, topic: str, scope_selector: ScopeSelector) -> None:
        calibration = None
        if (camera_path := self.get_path("camera")) is not None:
            calibration = read_calibration(camera_path, rectified=is_rectified_topic(topic))
        warm_up_kernels(image_size=self.settings.image_size)
        subscriber = ImageSubscriber(self, topic, calibration, self.settings.depth_topic)
        for arrival in subscriber.iterate_images():
            image = scope_selector.assign_calibration(arrival.image)
            self._publish_image(arrival._replace(image=image))

    def _relay_device(self, source: ImageSource) -> None:
        arrivals = DropOldestQueue[ImageArrival]()

        def read_device() -> None:
            for index, image in enumerate(source.images):
                arrivals.put_item(ImageArrival(index, time.time_ns(), image))

        warm_up_kernels(image_size=self.settings.image_size)
        self.start_thread(read_device)
        while not self.stop.is_set():
            if (arrival := arrivals.pop_item(POLL_INTERVAL_S)) is not None:
                self._publish_image(arrival)

    def _play_recording(self, source: ImageSource) -> None:
        first_images = list(islice(source.images, 1))
        for image in first_images:
            self._rectifier(image)  # detects the field stop before the clock starts
        # After a restart of this node, playback continues from the mapping node's last frame.
        self._next_sequence_number = self._wait_for_graph()
        player = RecordingPlayer(self.stop, self.settings.nodes.max_playback_delay_s)
        images: Iterator[RawImage] = chain(first_images, source.images)
        is_buffered = any(
            each.pixels.width * each.pixels.height > _MAX_UNBUFFERED_PIXELS for each in first_images
        )
        if is_buffered:
            images = prefetch_items(images, _PREFETCH_COUNT)
        for arrival in player.play_images(images, self._next_sequence_number, is_buffered):
            self._publish_image(arrival, player.stamp_offset_ns)
        warnings = [*source.warnings, *player.warnings]
        end_of_stream = EndOfStream(frame_count=player.image_count, warnings=warnings)
        # Repeated, in case the mapping node is restarting. That node ends the graph.
        for _ in self.iterate_ticks(_END_OF_STREAM_INTERVAL_S):
            self._frame_publisher.publish_end_of_stream(end_of_stream)

    def _store_scope_state(self, _stamp_ns: int, state: ScopeState) -> None:
        self._scope_state = state

    def _wait_for_graph(self) -> int:
        """Wait until every node is ready for frames, and return how many mapping has had."""
        required_nodes = self.arguments.get_graph_nodes() - {"camera"}
        if not self.arguments.save_video:
            required_nodes.discard("view")  # it subscribes only while it is watched
        self.warning = "waiting for the other nodes"
        subscription = subscribe_to_scope_state(self, self._store_scope_state)
        matched_time_s = math.inf
        for _ in self.iterate_ticks(POLL_INTERVAL_S / 2):
            if not (
                self._frame_publisher.has_min_subscribers(2)
                and required_nodes <= self.get_subscriber_names(FRAME_STATUS_TOPIC)
            ):
                matched_time_s = math.inf
                continue
            matched_time_s = min(matched_time_s, time.monotonic() + _MATCHING_DELAY_S)
            is_ready = self._scope_state is not None and self._scope_state.is_ready
            if is_ready and time.monotonic() >= matched_time_s:
                break
        self.destroy_subscription(subscription)
        self.warning = ""
        return 0 if self._scope_state is None else self._scope_state.frame_count
