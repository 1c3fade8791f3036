import numpy as np
import pytest
from geometry_msgs.msg import PoseStamped
from tf2_msgs.msg import TFMessage

from endo_nav.config.settings import Settings
from endo_nav.geometry.transforms import convert_rotvec_to_pose
from endo_nav.nodes.base import LATCHED_QOS
from endo_nav.nodes.transport.conversions import (
    make_header,
    make_pose_message,
    make_pose_with_covariance,
    make_transform_message,
)
from endo_nav.nodes.transport.tracker_topics import TrackerSubscriber
from endo_nav.pipeline.tool_navigator import ToolNavigator
from endo_nav.tools.rig import read_rig

POSE = convert_rotvec_to_pose(np.array([0.1, 0.2, 1, 0.3, 0, 0]))
STAMP_NS = 10**18


def make_messages(kind):
    """Return the messages, by topic, that say that the marker is at POSE."""
    if kind == "tf":
        return {
            "/tf": TFMessage(transforms=[make_transform_message(STAMP_NS, "base", "body", POSE)]),
            "/tf_static": TFMessage(
                transforms=[make_transform_message(0, "body", "marker", np.eye(4))]
            ),
        }
    if kind == "pose":
        header = make_header(STAMP_NS, "base")
        return {"marker": PoseStamped(header=header, pose=make_pose_message(POSE))}
    return {"marker": make_pose_with_covariance(STAMP_NS, "base", POSE, np.eye(6))}


@pytest.mark.parametrize(("source", "kind"), [("tf", "tf"), ("topic", "pose"), ("topic", "other")])
def test_a_marker_pose_becomes_a_tip(tmp_path, listener, stage_node, source, kind):
    (tmp_path / "rig.yaml").write_text(
        f"tracker: {{source: {source}, frame: base, latency_ms: 40}}\n"
        "tools: {probe: {marker: marker, tip: [0, 0, 100]}}"
    )
    messages = make_messages(kind)
    publishers = {
        topic: listener.node.create_publisher(type(message), topic, LATCHED_QOS)
        for topic, message in messages.items()
    }
    with ToolNavigator(read_rig(tmp_path / "rig.yaml"), Settings(), live=True) as navigator:
        TrackerSubscriber(stage_node, navigator.external_tracker, lambda: None)

        def publish_and_select_stamp():
            for topic, message in messages.items():
                publishers[topic].publish(message)
            return navigator.select_live_stamp(None)

        listener.wait_until(publish_and_select_stamp)
        video_stamp_ns = STAMP_NS - 40_000_000
        # The scope's newest frame is ahead of the tracker, so the one before it is selected.
        assert navigator.select_live_stamp(video_stamp_ns) == video_stamp_ns
        assert navigator.select_live_stamp(video_stamp_ns + 33_000_000) == video_stamp_ns
        estimate = navigator.process_stamp(video_stamp_ns).tools["probe"].estimate
        assert navigator.select_live_stamp(video_stamp_ns + 33_000_000) is None
    assert np.allclose(estimate.pose[:, 3], POSE @ (0, 0, 0.1, 1))
    assert 0.5 < estimate.error_mm < 5
