import socket
from itertools import islice
from threading import Event, Thread

import numpy as np
import pyigtl
import pytest

from endo_nav.geometry.transforms import convert_poses_to_tum, convert_rotvec_to_pose
from endo_nav.tools.igtl_client import ClockMapper, iterate_marker_poses
from endo_nav.tools.transform_tree import TransformTree


def make_pose(x_m, angle_rad=0.0):
    return convert_rotvec_to_pose(np.array([x_m, 0, 0, 0, 0, angle_rad]))


def make_row(*arguments):
    return convert_poses_to_tum(make_pose(*arguments)[None])[0]


def test_transforms_are_interpolated_and_chained_through_a_common_ancestor():
    tree = TransformTree(50_000_000, 10)
    tree.add_transform("room", "tracker", None, make_row(1, 0.5))
    tree.add_transform("room", "marker", 0, make_row(2, 0.1))
    tree.add_transform("room", "marker", 40_000_000, make_row(3, 0.2) * [1, 1, 1, -1, -1, -1, -1])
    expected = np.linalg.inv(make_pose(1, 0.5)) @ make_pose(2.25, 0.125)
    assert np.allclose(tree.lookup_transform("tracker", "marker", 10_000_000), expected, atol=1e-4)
    assert tree.get_latest_stamp_ns("tracker", "marker") == 40_000_000
    assert tree.lookup_transform("tracker", "other", 0) is None


@pytest.mark.parametrize("stamp_ms", [-5, 50, 105])
def test_a_transform_is_not_extrapolated_nor_interpolated_across_invalid_poses(stamp_ms):
    tree = TransformTree(60_000_000, 10)
    rows = {0: make_row(0), 30: np.zeros(7), 50: make_row(1) * np.nan, 100: make_row(1)}
    for time_ms, row in rows.items():
        tree.add_transform("tracker", "marker", time_ms * 10**6, row)
    assert tree.lookup_transform("tracker", "marker", stamp_ms * 10**6) is None


def test_a_cycle_of_frames_ends_the_lookup():
    tree = TransformTree(1, 10)
    tree.add_transform("a", "b", None, make_row(1))
    tree.add_transform("b", "a", None, make_row(-1))
    assert tree.lookup_transform("c", "a", 0) is None


def test_server_stamps_keep_their_intervals_when_messages_are_delayed():
    clock = ClockMapper()
    pairs_ms = [(5000, 102), (5010, 110), (5020, 180), (5030, 181), (1, 190), (0, 200)]
    stamps_ms = [clock.convert_stamp(a * 10**6, b * 10**6) / 1e6 for a, b in pairs_ms]
    assert stamps_ms == pytest.approx([102, 110, 120, 130, 190, 200], abs=0.01)


def pack_transform(pose_mm, status=None):
    message = pyigtl.TransformMessage(pose_mm, 10.0, "PointerToTracker")
    if status is not None:
        message.header_version = 2
        message.metadata = {"TransformStatus": status}
    return message.pack()


def test_only_valid_transforms_are_received_and_a_damaged_stream_is_reconnected(caplog):
    first_stream = [
        pyigtl.StringMessage("x" * 60_000, 10.0, "Status").pack(),
        pack_transform(np.eye(4)),
        pack_transform(make_pose(1), "MISSING"),
        pack_transform(np.diag([2.0, 2, 2, 1])),
        pack_transform(make_pose(100, 0.3), "OK"),
        pack_transform(make_pose(2))[:-1] + b"?",
    ]
    with socket.create_server(("127.0.0.1", 0)) as server:

        def serve_streams():
            for stream in (first_stream, [pack_transform(make_pose(200))]):
                with server.accept()[0] as connection:
                    connection.sendall(b"".join(stream))

        thread = Thread(target=serve_streams, daemon=True)
        thread.start()
        poses = iterate_marker_poses(*server.getsockname(), Event())
        rows = [pose.row for pose in islice(poses, 2)]
        poses.close()
        thread.join()
    assert np.allclose(rows, [make_row(0.1, 0.3), make_row(0.2)], atol=1e-6)
    assert "wrong CRC" in caplog.text
