"""A substitute for RViz: subscribes to the topics that its layout shows, and draws nothing.

It prints the time of each display image and scope marker that it receives.
"""

import os
import time
from functools import partial
from pathlib import Path

import rclpy
from nav_msgs.msg import Path as PathMessage
from rclpy.signals import SignalHandlerOptions
from sensor_msgs.msg import Image
from visualization_msgs.msg import MarkerArray

from endo_nav.io.yaml_files import parse_mapping
from endo_nav.nodes.bringup.dds import get_loopback_dds_environment
from endo_nav.runtime.process import configure_process

LAYOUT_PATH = Path(__file__).resolve().parents[1] / "rviz" / "endo_nav.rviz"
MESSAGE_TYPES = {"Image": Image, "MarkerArray": MarkerArray, "Path": PathMessage}
TIMED_TOPICS = {"endo_nav/view/overlay": "display", "endo_nav/scope": "scope"}


def print_arrival(topic: str, _content: bytes) -> None:
    if topic in TIMED_TOPICS:
        print(TIMED_TOPICS[topic], time.time(), flush=True)


def main() -> None:
    configure_process()  # Sets the allocator's thresholds, as `endo-nav rviz` does.
    os.environ.update(get_loopback_dds_environment())  # As the launch files do for RViz.
    rclpy.init(signal_handler_options=SignalHandlerOptions.NO)  # SIGTERM ends the process.
    node = rclpy.create_node("viewer")
    for display in parse_mapping(LAYOUT_PATH.read_bytes())["Visualization Manager"]["Displays"]:
        if display["Enabled"] and "Topic" in display:
            message_type = MESSAGE_TYPES[display["Class"].split("/")[1]]
            topic = display["Topic"]["Value"]
            node.create_subscription(
                message_type, topic, partial(print_arrival, topic), 2, raw=True
            )
    rclpy.spin(node)


if __name__ == "__main__":
    main()
