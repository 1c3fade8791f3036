"""The layout, and the marker topics as RViz would apply them."""

import struct

import numpy as np
import pytest
from std_srvs.srv import Trigger
from visualization_msgs.msg import InteractiveMarkerFeedback, InteractiveMarkerUpdate
from visualization_msgs.srv import GetInteractiveMarkers

from endo_nav.geometry.mesh import Mesh
from endo_nav.geometry.transforms import convert_rotvec_to_pose, transform_points
from endo_nav.io.yaml_files import parse_mapping
from endo_nav.nodes.bringup.frame_ids import resolve_frame_prefix
from endo_nav.nodes.bringup.rviz import read_layout
from endo_nav.nodes.transport.conversions import decode_pose
from endo_nav.nodes.transport.ct_topics import CtPublisher
from endo_nav.nodes.transport.map_topics import MeshPublisher
from endo_nav.nodes.transport.rviz_controls import RvizControls
from endo_nav.nodes.transport.tool_topics import ToolMarkerPublisher

TRIANGLE = Mesh(np.eye(3), np.array([[0, 1, 2]]), np.full((3, 3), 200, np.uint8))


def repeat_until(listener, action, condition):
    """Call `action` as a node's loop would, until `condition` holds."""
    listener.wait_until(lambda: action() or condition())


@pytest.mark.parametrize(
    ("setting", "namespace", "expected"),
    [("", "/", ""), ("", "/or1", "or1/"), ("left", "/or1", "left/"), ("/", "/or1", "")],
)
def test_the_frame_prefix_defaults_to_the_namespace(setting, namespace, expected):
    assert resolve_frame_prefix(setting, namespace) == expected


def test_every_frame_of_the_layout_gets_the_prefix():
    manager = parse_mapping(read_layout("or1/").encode())["Visualization Manager"]
    assert manager["Global Options"]["Fixed Frame"] == "or1/map"
    assert manager["Views"]["Saved"][0]["Target Frame"] == "or1/endoscope_optical"
    assert manager["Views"]["Current"]["Target Frame"] == "<Fixed Frame>"


def test_the_window_state_gives_each_panel_a_size():
    """Qt stores a dock as its UTF-16 name, a visibility byte, its position and its size."""
    layout = parse_mapping(read_layout().encode())
    state = bytes.fromhex(layout["Window Geometry"]["QMainWindow State"])
    displays = layout["Visualization Manager"]["Displays"]
    images = [each for each in displays if each["Class"].endswith("/Image")]
    sizes_px = {}
    for panel in [*layout["Panels"], *images]:
        record = state.partition(panel["Name"].encode("utf-16-be"))[2]
        is_visible, _, sizes_px[panel["Name"]] = struct.unpack_from(">Bii", record)
        assert is_visible == panel.get("Enabled", True)  # showing a panel enables its display
        assert not is_visible or sizes_px[panel["Name"]] >= 300
    assert sizes_px["Navigation"] >= 675


def test_a_withdrawn_ct_leaves_the_screen(listener, stage_node, create_rviz, airway):
    display = create_rviz().enable_markers("CT")
    publisher = CtPublisher(stage_node, airway)
    similarity = convert_rotvec_to_pose(np.arange(6.0) / 10)
    repeat_until(
        listener, lambda: publisher.show_ct(1, similarity, np.eye(3)), lambda: display.markers
    )
    (marker,) = display.markers.values()
    assert np.allclose(
        transform_points(similarity @ decode_pose(marker.pose), np.eye(3)), np.eye(3)
    )
    message_count = display.message_count
    publisher.hide_ct()
    listener.wait_until(lambda: display.message_count > message_count and not display.markers)


def test_a_lost_tool_leaves_the_screen(listener, stage_node, create_rviz):
    rviz = create_rviz()
    publisher = ToolMarkerPublisher(stage_node, {"drill": TRIANGLE, "probe": TRIANGLE})
    display = rviz.enable_markers("Tools")
    for names in (["drill", "probe"], ["probe"], []):
        poses = dict.fromkeys(names, np.eye(4))
        repeat_until(
            listener,
            lambda poses=poses: publisher.show_in_map(poses),
            lambda names=names: display.namespaces == set(names),
        )
    rviz.fixed_frame = "drill"
    rig_display = rviz.enable_markers("Tools in the rig")
    publisher.show_in_rig(["drill"])
    listener.wait_until(lambda: rig_display.markers)
    publisher.show_in_rig([])
    listener.wait_until(lambda: not rig_display.markers)


def test_the_mesh_on_screen_follows_the_map(listener, stage_node, create_rviz):
    display = create_rviz().enable_markers("Surface")
    publisher = MeshPublisher(stage_node, "endo_nav/mesh")
    blocks = {"map": {10: TRIANGLE, 11: TRIANGLE, 12: TRIANGLE}}
    repeat_until(listener, lambda: publisher.publish_blocks(blocks), lambda: display.markers)
    assert len(display.markers) == 3
    publisher.publish_blocks({"map": {10: TRIANGLE, 11: TRIANGLE, 12: Mesh()}})
    listener.wait_until(lambda: len(display.markers) == 2)
    publisher.publish_blocks({"map": {10: TRIANGLE}}, scale=2.0)
    listener.wait_until(lambda: len(display.markers) == 1)
    (marker,) = display.markers.values()
    assert marker.points[0].x == 2 and marker.colors[0].r == pytest.approx(200 / 255)


def test_a_button_calls_its_service_and_shows_the_outcome(listener, stage_node, create_rviz):
    rviz = create_rviz()
    node = listener.node
    namespace = rviz.displays["Controls"]["Interactive Markers Namespace"]
    node.create_service(Trigger, "save", lambda _request, _: Trigger.Response(success=True))
    RvizControls(stage_node, {"Save": "save", "Clear": "absent"})
    client = node.create_client(GetInteractiveMarkers, f"{namespace}/get_interactive_markers")
    feedback = node.create_publisher(InteractiveMarkerFeedback, f"{namespace}/feedback", 100)
    updates = listener.collect_messages(InteractiveMarkerUpdate, f"{namespace}/update")
    listener.wait_until(lambda: client.service_is_ready() and feedback.get_subscription_count())
    future = client.call_async(GetInteractiveMarkers.Request())
    listener.wait_until(future.done)
    assert [button.name for button in future.result().markers] == ["Save", "Clear"]
    for button in future.result().markers:
        assert button.header.frame_id == rviz.fixed_frame
        for marker in button.controls[0].markers:
            rviz.check_marker(marker, button.header.frame_id)

    def list_labels():
        return [update.markers[0].controls[0].markers[1].text for update in updates]

    for name, expected_label in (("Save", "Save:OK"), ("Clear", "Clear:FAILED")):
        for event_type in (
            InteractiveMarkerFeedback.MOUSE_DOWN,
            InteractiveMarkerFeedback.BUTTON_CLICK,
        ):
            feedback.publish(InteractiveMarkerFeedback(marker_name=name, event_type=event_type))
        listener.wait_until(lambda label=expected_label: label in list_labels())
    assert list_labels()[:3] == ["Save:...", "Save:OK", "Clear:FAILED"]
    # RViz resets the display if a sequence number is skipped.
    numbers = [future.result().sequence_number, *(update.seq_num for update in updates)]
    assert set(np.diff(numbers)) == {1}
