"""The encoders of nodes/transport against ROS's own serialization."""

import numpy as np
import pytest
from diagnostic_msgs.msg import DiagnosticStatus
from nav_msgs.msg import Path
from rclpy.serialization import deserialize_message, serialize_message
from visualization_msgs.msg import Marker, MarkerArray

from endo_nav.geometry.mesh import Mesh
from endo_nav.geometry.transforms import convert_rotvec_to_pose
from endo_nav.ingest.messages import get_stamp_ns
from endo_nav.mapping.snapshot import MapSnapshot
from endo_nav.nodes.transport.conversions import decode_pose, make_pose_message
from endo_nav.nodes.transport.map_topics import encode_snapshot
from endo_nav.nodes.transport.markers import (
    make_delete_all_marker,
    make_mesh_marker,
    serialize_markers,
)
from endo_nav.nodes.transport.path_messages import deserialize_path, serialize_path
from endo_nav.nodes.transport.records import FrameMetadata, ScopeState, decode_status_values
from endo_nav.nodes.transport.remote_registration import decode_registration, encode_registration
from endo_nav.registration.result import Registration, RegistrationState

POSES = convert_rotvec_to_pose(np.arange(18.0).reshape(3, 6))
STATE_FIELDS = {
    "state": "tracking",
    "reason": "",
    "map_name": "map",
    "is_metric": False,
    "scale": 1.0,
    "frame_count": 3,
    "is_ready": True,
}


@pytest.mark.parametrize("angle_rad", [0, 1e-4, 1, 3.14, np.pi, 5])
def test_a_pose_message_keeps_its_rotation(angle_rad):
    pose = convert_rotvec_to_pose(np.r_[1, 2, 3, angle_rad * np.array([2, -3, 6]) / 7])
    assert decode_pose(make_pose_message(pose)) == pytest.approx(pose, abs=1e-7)


def test_spliced_markers_deserialize_to_their_meshes():
    rng = np.random.default_rng(0)
    frame_ids = ("map", "or1/map_12345", "empty", "ct")
    meshes = [
        Mesh(rng.random((5, 3)), rng.integers(5, size=(count, 3)), rng.integers(256, size=(5, 3)))
        for count in (1, 2, 0, 3)
    ]
    markers = [
        make_mesh_marker(frame_id, frame_id, 7, mesh)
        for frame_id, mesh in zip(frame_ids, meshes, strict=True)
    ]
    content = serialize_markers([make_delete_all_marker("map"), *markers])
    _, *messages = deserialize_message(content, MarkerArray).markers
    assert tuple(message.header.frame_id for message in messages) == frame_ids
    assert messages.pop(2).action == Marker.DELETE
    for message, mesh in zip(messages, [*meshes[:2], meshes[3]], strict=True):
        indices = mesh.faces.ravel()
        assert (message.id, message.scale.x, message.color.a) == (7, 1, 1)
        assert np.allclose([(p.x, p.y, p.z) for p in message.points], mesh.vertices[indices])
        assert np.allclose([(c.r, c.g, c.b) for c in message.colors], mesh.colors[indices] / 255)


@pytest.mark.parametrize("pose_count", [0, 1, 3])
def test_serialized_paths_match_ros_for_every_frame_name_length(pose_count):
    stamps_ns = 10**18 + 7 * np.arange(pose_count)
    poses = POSES[:pose_count]
    for frame_id in ("r" * length + "/map" for length in range(9)):
        path = deserialize_message(serialize_path(5, frame_id, stamps_ns, poses), Path)
        assert (get_stamp_ns(path), path.header.frame_id) == (5, frame_id)
        assert [get_stamp_ns(each) for each in path.poses] == stamps_ns.tolist()
        assert all(each.header.frame_id == frame_id for each in path.poses)
        matrices = [decode_pose(each.pose) for each in path.poses]
        assert np.allclose(np.reshape(matrices, (-1, 4, 4)), poses)
        decoded_stamps_ns, decoded_poses = deserialize_path(serialize_message(path))
        assert np.array_equal(decoded_stamps_ns, stamps_ns) and np.allclose(decoded_poses, poses)


def test_a_snapshot_keeps_the_keyframe_count_of_the_whole_map():
    points = np.arange(6.0).reshape(2, 3)
    snapshot = MapSnapshot(
        2, 5, True, points, -points, np.ones(2), np.array([0, 2]), POSES, np.arange(3), 2000
    )
    decoded = encode_snapshot(9, "or1/map", snapshot, 0).decode_snapshot()
    assert decoded.keyframe_count == 2000
    for name, value in vars(snapshot).items():
        assert np.allclose(getattr(decoded, name), value), name


def test_records_use_the_released_keys():
    metadata = FrameMetadata(
        sequence_number=1, arrival_time_ns=2, stamp_offset_ns=3, has_depth=False
    )
    values = decode_status_values(metadata.encode_status("", DiagnosticStatus.OK, ""))
    assert values.items() >= {"number": 1, "due_ns": 2, "epoch_ns": 3, "has_depth": False}.items()
    status = ScopeState(**STATE_FIELDS).encode_status("", DiagnosticStatus.OK, "")
    values = decode_status_values(status)
    assert values.keys() >= {"state", "reason", "map", "metric", "scale", "frames", "ready"}
    assert "T_ct_camera" not in values


def test_text_that_looks_like_json_stays_text():
    state = ScopeState(**STATE_FIELDS | {"reason": "404", "T_map_camera": POSES[1]})
    decoded = ScopeState.decode_status(state.encode_status("", DiagnosticStatus.OK, ""))
    assert decoded.reason == "404" and np.array_equal(decoded.T_map_camera, POSES[1])


@pytest.mark.parametrize("value", ["[[1, 0], [0, 1]]", "text", "{}", str([["NaN"] * 4] * 4)])
def test_an_invalid_matrix_is_refused(value):
    state = ScopeState(**STATE_FIELDS, T_ct_camera=np.eye(4))
    status = state.encode_status("", DiagnosticStatus.OK, "")
    (pair,) = [pair for pair in status.values if pair.key == "T_ct_camera"]
    pair.value = value.replace("'", "")
    with pytest.raises(ValueError, match="T_ct_camera"):
        ScopeState.decode_status(status)


def test_the_registration_topic_mirrors_the_file_and_refuses_a_negative_scale():
    registration = Registration(RegistrationState.REGISTERED, similarity=POSES[1])
    status = encode_registration(registration)
    assert decode_status_values(status).keys() == registration.to_dict().keys()
    assert np.allclose(decode_registration(status).similarity, POSES[1])
    next(pair for pair in status.values if pair.key == "scale").value = "-1"
    with pytest.raises(ValueError, match="positive determinant"):
        decode_registration(status)
