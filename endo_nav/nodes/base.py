"""The base class of the nodes: parameters, services, diagnostics and threads."""

import logging
import os
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import count, takewhile
from pathlib import Path
from threading import Event, Thread
from typing import Any

import numpy as np
from diagnostic_msgs.msg import DiagnosticArray, DiagnosticStatus
from rclpy.clock import Clock, ClockType
from rclpy.event_handler import PublisherEventCallbacks, SubscriptionEventCallbacks
from rclpy.experimental.events_executor import EventsExecutor
from rclpy.node import Node
from rclpy.qos import DurabilityPolicy, QoSProfile
from std_srvs.srv import Trigger

from endo_nav.nodes.bringup.frame_ids import resolve_frame_prefix
from endo_nav.nodes.parameters import declare_parameters, read_parameters
from endo_nav.nodes.transport.log_handler import RosLogHandler
from endo_nav.nodes.transport.records import NodeDiagnostics, make_status_array
from endo_nav.runtime.errors import EndoNavError, InputError
from endo_nav.runtime.logs import configure_logging, open_log_file, redact_text
from endo_nav.runtime.process import (
    RealTimePriority,
    lower_thread_priority,
    measure_memory_mb,
    release_memory,
)

logger = logging.getLogger(__name__)

LATCHED_QOS = QoSProfile(depth=1, durability=DurabilityPolicy.TRANSIENT_LOCAL)
POLL_INTERVAL_S = 0.05
_MEMORY_INTERVAL_S = 3.0


class StageNode(Node):  # type: ignore[misc]
    """`run_main_loop` runs on the main thread until `stop` is set; callbacks run on another.

    `warning` and `dropped_count` are reported on `/diagnostics`.
    """

    requests_real_time = False  # true for the nodes between an image and its pose

    def __init__(self, name: str, stop: Event) -> None:
        super().__init__(name, enable_rosout=False)
        configure_logging(console_handler=RosLogHandler(self.get_logger()))
        self.stop = stop
        self.warning = ""
        self.dropped_count = 0
        self.arguments, self.settings = read_parameters(self)
        declare_parameters(self, self.arguments, self.settings)
        self.output_directory = self.get_path("out") or Path("out")
        if self.arguments.run_id:
            open_log_file(self.output_directory, self.arguments.run_id)
        self._frame_prefix = resolve_frame_prefix(self.settings.frame_prefix, self.get_namespace())
        self._latencies_ms: list[float] = []
        self._memory_mb = measure_memory_mb()
        self._launcher_pid = os.getppid()
        self._priority = RealTimePriority()
        self._failure: BaseException | None = None
        self._service_pool = ThreadPoolExecutor(1, "service", lower_thread_priority, (1,))
        self._diagnostics_publisher = self.create_publisher(DiagnosticArray, "/diagnostics", 10)
        self.create_steady_timer(1.0, self._publish_diagnostics)

    # rclpy's default QoS event handlers would triple the executor's work for each message.
    def create_publisher(self, *args: Any, **kwargs: Any) -> Any:
        kwargs.setdefault("event_callbacks", PublisherEventCallbacks(use_default_callbacks=False))
        return super().create_publisher(*args, **kwargs)

    def create_subscription(self, *args: Any, **kwargs: Any) -> Any:
        callbacks = SubscriptionEventCallbacks(use_default_callbacks=False)
        return super().create_subscription(*args, **{"event_callbacks": callbacks} | kwargs)

    def get_path(self, argument_name: str) -> Path | None:
        value = getattr(self.arguments, argument_name)
        return Path(value).expanduser() if value else None

    def require_path(self, argument_name: str) -> Path:
        if (path := self.get_path(argument_name)) is None:
            raise InputError(f"the {self.get_name()} node needs the parameter '{argument_name}'")
        return path

    def get_frame_id(self, frame_name: str) -> str:
        """Return the name of a frame as it appears in TF and in headers."""
        return self._frame_prefix + frame_name

    def create_steady_timer(self, period_s: float, callback: Callable[[], None]) -> None:
        """Create a timer that keeps running while a bag's `/clock` is paused."""
        self.create_timer(period_s, callback, clock=Clock(clock_type=ClockType.STEADY_TIME))

    def iterate_ticks(self, period_s: float) -> Iterator[int]:
        """Yield 0, 1, 2 and so on, each after `period_s`, until the node is stopped."""
        return takewhile(lambda _: not self.stop.wait(period_s), count())

    def create_trigger_service(self, name: str, action: Callable[[], str]) -> None:
        """Create a service that responds with the result of `action`, or with its EndoNavError.

        Actions run in order on a worker thread, so a slow one delays no message. EventsExecutor
        does not support coroutine callbacks, so it is the sending of the response that is deferred.
        """
        service = self.create_service(Trigger, name, lambda _request, response: response)
        send_response = service.send_response

        def run_action(response: Any, request_header: Any) -> None:
            try:
                response.message = action()
                response.success = True
            except EndoNavError as error:
                response.message = str(error)
            send_response(response, request_header)

        def defer_response(response: Any, request_header: Any) -> None:
            self._service_pool.submit(self._run_job, lambda: run_action(response, request_header))

        service.send_response = defer_response

    def has_publishers(self, topic_prefix: str) -> bool:
        """Check that every subscription under `topic_prefix` has matched a publisher."""
        resolved_prefix = self.resolve_topic_name(topic_prefix)
        return all(
            subscription.get_publisher_count()
            for subscription in list(self.subscriptions)
            if subscription.topic_name.startswith(resolved_prefix)
        )

    def get_subscriber_names(self, topic: str) -> set[str]:
        endpoints = self.get_subscriptions_info_by_topic(self.resolve_topic_name(topic))
        return {endpoint.node_name for endpoint in endpoints}

    def record_latency(self, latency_ms: float) -> None:
        self._latencies_ms.append(latency_ms)

    def _publish_diagnostics(self) -> None:
        latencies_ms = self._latencies_ms
        self._latencies_ms = []
        self._priority.update_policy(self.requests_real_time and not self.stop.is_set())
        diagnostics = NodeDiagnostics(
            rate_hz=len(latencies_ms),
            latency_ms=round(float(np.median(latencies_ms or [0])), 1),
            dropped_count=self.dropped_count,
            memory_mb=round(self._memory_mb),
        )
        status = diagnostics.encode_status(
            f"{self.get_name()}: work",
            DiagnosticStatus.WARN if self.warning else DiagnosticStatus.OK,
            redact_text(self.warning) or "running",
            hardware_id=self.get_namespace(),
        )
        stamp_ns = self.get_clock().now().nanoseconds
        self._diagnostics_publisher.publish(make_status_array(stamp_ns, status))
        if self.arguments.run_id and os.getppid() != self._launcher_pid:
            self.stop.set()  # the launcher was killed

    def _sample_memory(self) -> None:
        """Runs on its own thread, because the kernel takes milliseconds to compute the PSS."""
        lower_thread_priority(3)
        for _ in self.iterate_ticks(_MEMORY_INTERVAL_S):
            self._memory_mb = measure_memory_mb()
            release_memory()

    def _run_job(self, job: Callable[[], None]) -> None:
        try:
            job()
        except Exception as error:
            self._failure = self._failure or error
            self.stop.set()

    def start_thread(self, job: Callable[[], None]) -> Thread:
        """Run `job` on a new thread. An exception there stops the node, and `run` raises it."""
        thread = Thread(target=self._run_job, args=(job,), daemon=True)
        thread.start()
        return thread

    def run_main_loop(self) -> None:
        raise NotImplementedError

    def run(self) -> None:
        executor = EventsExecutor()
        executor.add_node(self)
        finished = Event()

        def spin_executor() -> None:
            while not finished.is_set():
                executor.spin_once(0.1)

        executor_thread = self.start_thread(spin_executor)
        self.start_thread(self._sample_memory)
        try:
            self.run_main_loop()
        finally:
            finished.set()
            executor_thread.join()
            self._service_pool.shutdown()
            # The executor can crash if a publisher with an event callback is destroyed under it.
            executor.remove_node(self)
        if self._failure is not None:
            raise self._failure


class OnDemandSubscriptions:
    """Subscriptions that exist only while they are enabled. Use it on the executor's thread."""

    def __init__(self, node: StageNode, subscribe: Callable[[], list[Any]]) -> None:
        self._node = node
        self._subscribe = subscribe
        self._subscriptions: list[Any] = []

    @property
    def is_enabled(self) -> bool:
        return bool(self._subscriptions)

    def set_enabled(self, is_enabled: bool) -> None:
        if is_enabled and not self._subscriptions:
            self._subscriptions = self._subscribe()
        while self._subscriptions and not is_enabled:
            self._node.destroy_subscription(self._subscriptions.pop())
