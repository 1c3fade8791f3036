from types import SimpleNamespace

import numpy as np
import pytest
from tf2_msgs.msg import TFMessage

from endo_nav.nodes.transport.tool_topics import ToolPublisher
from endo_nav.pipeline.tool_tips import ToolNavigationResult, ToolResult
from endo_nav.tools.estimate import ToolEstimate
from endo_nav.tracking.estimate import State


@pytest.mark.parametrize("ros_arguments", [["-p", "frame_prefix:=or1"]])
def test_a_tool_in_the_endoscope_image_is_a_child_of_the_ct(listener, stage_node):
    publisher = ToolPublisher(stage_node, SimpleNamespace(cameras={}, tools={"drill": None}))
    tool = ToolResult(ToolEstimate(State.TRACKING), T_ct_tip=np.eye(4), predicted_tre_mm=0.5)
    result = ToolNavigationResult(1, {"drill": tool}, None, {})
    messages = listener.collect_messages(TFMessage, "/tf")
    listener.wait_until(lambda: publisher.publish_result(result, []) or messages)
    links = [(link.header.frame_id, link.child_frame_id) for link in messages[0].transforms]
    assert links == [("or1/ct", "or1/drill"), ("or1/drill", "or1/drill_tip")]
