"""Fixtures that talk to real ROS nodes. DDS stays on loopback, in a domain of this process."""

import os
import subprocess
import sys
import time
from contextlib import contextmanager
from threading import Event

import pytest

rclpy = pytest.importorskip("rclpy", reason="ROS 2 is not installed")
from endo_nav.nodes.bringup.dds import get_loopback_dds_environment
from endo_nav.nodes.bringup.ros_runtime import require_ros

require_ros()
import numpy as np
from nav_msgs.msg import Path
from rclpy.executors import SingleThreadedExecutor
from rclpy.qos import DurabilityPolicy, QoSProfile
from rclpy.serialization import deserialize_message
from sensor_msgs.msg import Image
from std_srvs.srv import Trigger
from tf2_msgs.msg import TFMessage
from visualization_msgs.msg import Marker, MarkerArray

from endo_nav.io.yaml_files import parse_mapping
from endo_nav.nodes.base import StageNode
from endo_nav.nodes.bringup.rviz import read_layout

TIMEOUT_S = 150


class TopicListener:
    """A plain rclpy node, spun by the test's thread."""

    def __init__(self):
        self.node = rclpy.create_node("listener")
        self.executor = SingleThreadedExecutor()
        self.executor.add_node(self.node)
        self.process = None  # waiting fails at once if this exits

    def collect_messages(self, message_type, topic, qos=300, **options):
        messages = []
        self.node.create_subscription(message_type, topic, messages.append, qos, **options)
        return messages

    def wait_until(self, condition):
        deadline_s = time.monotonic() + TIMEOUT_S
        while not condition():
            assert time.monotonic() < deadline_s, "timeout"
            assert self.process is None or self.process.poll() is None or condition()
            self.executor.spin_once(0.02)

    def spin_for(self, duration_s):
        deadline_s = time.monotonic() + duration_s
        self.wait_until(lambda: time.monotonic() > deadline_s)

    def start_call(self, service):
        client = self.node.create_client(Trigger, service)
        self.wait_until(client.service_is_ready)
        return client.call_async(Trigger.Request())

    def call_service(self, service):
        future = self.start_call(service)
        self.wait_until(future.done)
        return future.result()

    @contextmanager
    def run_program(self, *arguments):
        command = [sys.executable, "-m", "endo_nav", *map(str, arguments)]
        with subprocess.Popen(command) as self.process:
            try:
                yield self.process
            finally:
                self.process.terminate()
        self.process = None


class MarkerDisplay:
    """The state of RViz's MarkerArray display, by the rules of its marker_common.cpp."""

    def __init__(self, rviz):
        self.markers = {}
        self.message_count = 0
        self._rviz = rviz

    def apply_message(self, message):
        self.message_count += 1
        keys = [(marker.ns, marker.id) for marker in message.markers]
        assert len(set(keys)) == len(keys), "duplicate namespace and id"
        for key, marker in zip(keys, message.markers, strict=True):
            if marker.action == Marker.DELETEALL:
                kept_keys = [each for each in self.markers if marker.ns and each[0] != marker.ns]
                self.markers = {each: self.markers[each] for each in kept_keys}
            elif marker.action == Marker.DELETE:
                self.markers.pop(key, None)
            else:
                self._rviz.check_marker(marker)
                self.markers[key] = marker

    @property
    def namespaces(self):
        return {namespace for namespace, _ in self.markers}


class RvizModel:
    """Subscribes as the shipped layout does, and fails on whatever RViz would show as an error."""

    def __init__(self, listener, namespace=""):
        frame_prefix = f"{namespace}/" if namespace else ""
        manager = parse_mapping(read_layout(frame_prefix).encode())["Visualization Manager"]
        self.fixed_frame = manager["Global Options"]["Fixed Frame"]
        self.displays = {display["Name"]: display for display in manager["Displays"]}
        self._node = listener.node
        self._topic_prefix = f"/{frame_prefix}"
        self._parents = {}
        self._subscriptions = {}
        self._latest_images = {}
        latched = QoSProfile(depth=100, durability=DurabilityPolicy.TRANSIENT_LOCAL)
        self._node.create_subscription(TFMessage, "/tf", self._add_transforms, 100)
        self._node.create_subscription(TFMessage, "/tf_static", self._add_transforms, latched)

    def _add_transforms(self, message):
        for link in message.transforms:
            self._parents[link.child_frame_id] = link.header.frame_id

    def _find_root(self, frame_id):
        while frame_id in self._parents:
            frame_id = self._parents[frame_id]
        return frame_id

    @property
    def frame_ids(self):
        return {*self._parents, *self._parents.values()}

    def check_marker(self, marker, frame_id=""):
        frame_id = frame_id or marker.header.frame_id
        assert self._find_root(frame_id) == self._find_root(self.fixed_frame), "no transform"
        position = marker.pose.position
        assert np.isfinite([position.x, position.y, position.z, marker.pose.orientation.w]).all()
        assert marker.color.a > 0 and marker.scale.z > 0
        if marker.type == Marker.TRIANGLE_LIST:
            assert marker.points and len(marker.points) % 3 == 0
            assert len(marker.colors) in (0, len(marker.points))
            assert np.isfinite([(point.x, point.y, point.z) for point in marker.points]).all()

    def _subscribe(self, name, message_type, callback, **options):
        topic = self.displays[name]["Topic"]
        assert topic["Reliability Policy"] == "Reliable"
        durability = DurabilityPolicy[topic["Durability Policy"].upper().replace(" ", "_")]
        qos = QoSProfile(depth=topic["Depth"], durability=durability)
        self._subscriptions[name] = self._node.create_subscription(
            message_type, self._topic_prefix + topic["Value"], callback, qos, **options
        )

    def enable_markers(self, name):
        display = MarkerDisplay(self)
        self._subscribe(name, MarkerArray, display.apply_message)
        return display

    def enable_path(self, name):
        paths = []
        self._subscribe(name, Path, paths.append)
        return paths

    def enable_image(self, name):
        self._subscribe(
            name, Image, lambda content: self._latest_images.update({name: content}), raw=True
        )

    def pop_image(self, name):
        """Return the newest image since the last call, or None."""
        content = self._latest_images.pop(name, None)
        return content and deserialize_message(content, Image)

    def disable_display(self, name):
        self._node.destroy_subscription(self._subscriptions.pop(name))


@pytest.fixture
def ros_arguments():
    """The arguments of rclpy.init. A test overrides this fixture by parametrizing it."""
    return []


@pytest.fixture
def listener(monkeypatch, ros_arguments):
    environment = get_loopback_dds_environment() | {"ROS_DOMAIN_ID": str(20 + os.getpid() % 80)}
    for name, value in environment.items():
        monkeypatch.setenv(name, value)
    rclpy.init(args=["test", "--ros-args", "--disable-external-lib-logs", *ros_arguments])
    listener = TopicListener()
    yield listener
    listener.executor.shutdown()
    listener.node.destroy_node()
    rclpy.shutdown()


@pytest.fixture
def stage_node(listener, log_handlers):
    """A StageNode in this process, spun with the listener."""
    stop = Event()
    stop.set()  # keeps it from requesting real-time scheduling for the test process
    node = StageNode("stage", stop)
    listener.executor.add_node(node)
    yield node
    listener.executor.remove_node(node)
    node.destroy_node()


@pytest.fixture
def create_rviz(listener):
    return lambda namespace="": RvizModel(listener, namespace)
