import socket
from contextlib import closing

import numpy as np
import pyigtl
import pytest

from endo_nav.geometry.transforms import make_transform
from endo_nav.guidance.status import format_igtl_status
from endo_nav.visualization.openigtlink import IgtlServer


def receive_messages(monitor):
    state = monitor.get_state(0.0)
    with closing(IgtlServer("127.0.0.1", 0)) as server:
        client = socket.create_connection(("127.0.0.1", server.port))
        image = np.zeros((8, 8, 3), np.uint8)
        server.send_frame(1.0, format_igtl_status(state), image, state.get_ct_poses())
    messages = {}
    with client, client.makefile("rb") as stream:
        while header := stream.read(pyigtl.MessageBase.IGTL_HEADER_SIZE):
            fields = pyigtl.MessageBase.parse_header(header)
            message = pyigtl.MessageBase.create_message(fields["message_type"])
            message.unpack(fields, stream.read(fields["body_size"]))
            messages[message.device_name] = message
    return messages


def test_status_names_a_tool_whose_transform_has_stopped(monitor):
    T_ct_tip = make_transform(np.eye(3), np.array([0.01, 0.02, -0.03]))
    monitor.update_tool(0.0, "drill", T_ct_tip, 0.8)
    messages = receive_messages(monitor)
    assert set(messages) == {"Status", "Video", "EndoscopeToRas", "drillToRas"}
    assert messages["drillToRas"].matrix[:3, 3] == pytest.approx([-10, -20, -30])
    assert messages["Status"].string.startswith("Registered")

    monitor.update_tool(0.0, "drill", None, None, "occluded")
    messages = receive_messages(monitor)
    assert "drillToRas" not in messages
    assert messages["Status"].string.startswith("TOOL LOST: drill is lost (occluded)")


def test_long_tool_names_get_distinct_transforms(monitor):
    for name in ("straight_suction_1", "straight_suction_2", "fifteen_letters"):
        monitor.update_tool(0.0, name, np.eye(4), 0.8)
    device_names = set(receive_messages(monitor))
    assert "fifteen_lettersToRas" in device_names
    assert sum(name.startswith("straight_s") for name in device_names) == 2
