"""The depth node: depth for requested keyframes, and for other frames while it is watched."""

import math
import time
from collections import deque
from threading import Event
from typing import Any

from std_msgs.msg import Header

from endo_nav.geometry.frames import SECOND_NS, Frame
from endo_nav.nodes.base import POLL_INTERVAL_S, StageNode
from endo_nav.nodes.transport.frame_topics import (
    DEPTH_REQUEST_TOPIC,
    RELATIVE_DEPTH_TOPIC,
    DepthPublisher,
    FramePacket,
    subscribe_to_frames,
)
from endo_nav.pipeline.network_loader import load_depth_estimator

_BUFFERED_FRAME_COUNT = 24
_BACKOFF_S = 0.5  # after a late result, only requests are served for this long
_VIEW_INTERVAL_S = 0.25  # the view node's image of the depth needs no higher rate


class DepthNode(StageNode):
    def __init__(self, stop: Event) -> None:
        super().__init__("depth", stop)
        self._estimate_depth = load_depth_estimator(self.settings)
        self._estimate_depth(Frame.make_blank(0, self.settings.image_size))
        self._packets: deque[FramePacket] = deque(maxlen=_BUFFERED_FRAME_COUNT)
        self._requested_stamps_ns: deque[int] = deque(maxlen=2)
        # By arrival time, because a looped bag repeats its stamps.
        self._processed_times_ns: deque[int] = deque(maxlen=_BUFFERED_FRAME_COUNT)
        self._wake_event = Event()
        self._unrequested_interval_s = math.inf
        self._publisher = DepthPublisher(self)
        self.create_subscription(Header, DEPTH_REQUEST_TOPIC, self._receive_request, 5)
        subscribe_to_frames(self, self._receive_frame)
        self.create_steady_timer(_VIEW_INTERVAL_S, self._update_interval)

    def _receive_request(self, request: Any) -> None:
        self._requested_stamps_ns.append(request.stamp.sec * SECOND_NS + request.stamp.nanosec)
        self._wake_event.set()

    def _receive_frame(self, packet: FramePacket) -> None:
        self._packets.append(packet)
        self._wake_event.set()

    def _update_interval(self) -> None:
        """Set the interval between frames that were not requested, by who subscribes."""
        subscriber_names = self.get_subscriber_names(RELATIVE_DEPTH_TOPIC) - {"mapping"}
        if subscriber_names - {"view"}:
            self._unrequested_interval_s = 0.0
        else:
            self._unrequested_interval_s = _VIEW_INTERVAL_S if subscriber_names else math.inf

    def _select_packet(self, allow_unrequested: bool) -> FramePacket | None:
        packets = list(self._packets)
        requested_stamps_ns = list(self._requested_stamps_ns)
        candidates = [each for each in packets if each.frame.stamp_ns in requested_stamps_ns]
        if allow_unrequested:
            candidates += packets[-1:]
        for packet in candidates:
            if packet.arrival_time_ns not in self._processed_times_ns:
                return packet
        return None

    def run_main_loop(self) -> None:
        backoff_end_s = 0.0
        last_result_s = 0.0
        next_sequence_number = 0
        while not self.stop.is_set():
            self._wake_event.clear()
            next_unrequested_s = max(backoff_end_s, last_result_s + self._unrequested_interval_s)
            packet = self._select_packet(time.monotonic() > next_unrequested_s)
            if packet is None:
                self._wake_event.wait(POLL_INTERVAL_S)
                continue
            stamp_ns = packet.frame.stamp_ns
            self._publisher.publish_depth(stamp_ns, self._estimate_depth(packet.frame))
            self._processed_times_ns.append(packet.arrival_time_ns)
            last_result_s = time.monotonic()
            self.dropped_count += max(packet.sequence_number - next_sequence_number, 0)
            next_sequence_number = packet.sequence_number + 1
            latency_ms = (time.time_ns() - packet.arrival_time_ns) / 1e6
            self.record_latency(latency_ms)
            is_late = latency_ms > self.settings.nodes.max_depth_latency_ms
            if is_late and stamp_ns not in self._requested_stamps_ns:
                backoff_end_s = last_result_s + _BACKOFF_S
