"""The Rerun view, logged to a file because the tests have no display."""

import numpy as np
import pytest

rerun = pytest.importorskip("rerun", reason="the view extra is not installed")
from endo_nav.guidance.state import GuidanceState, InstrumentState
from endo_nav.mapping.snapshot import MapSnapshot
from endo_nav.nodes.transport import rerun_viewer
from endo_nav.nodes.transport.map_topics import SnapshotPublisher
from endo_nav.nodes.transport.remote_registration import RegistrationPublisher
from endo_nav.registration.result import Registration, RegistrationState
from endo_nav.runtime.errors import EndoNavError


def test_the_viewer_needs_a_display(stage_node, monkeypatch):
    for name in ("DISPLAY", "WAYLAND_DISPLAY"):
        monkeypatch.delenv(name, raising=False)
    with pytest.raises(EndoNavError, match="needs a display"):
        rerun_viewer.RerunViewer(stage_node)


def test_the_scene_is_drawn_in_the_ct(listener, stage_node, monkeypatch, tmp_path):
    entities = {}
    monkeypatch.setattr(rerun_viewer, "_start_viewer", lambda _: 0)
    monkeypatch.setattr(rerun_viewer, "_log_entity", entities.__setitem__)
    monkeypatch.setattr(rerun, "connect_grpc", lambda _: rerun.save(tmp_path / "view.rrd"))
    viewer = rerun_viewer.RerunViewer(stage_node)
    points = np.eye(3)
    indices = np.zeros(3, int)
    snapshot = MapSnapshot(
        0, 0, False, points, points, np.ones(3), indices, np.eye(4)[None], indices[:1], 1
    )
    registration = Registration(RegistrationState.REGISTERED, similarity=np.diag([2.0, 2, 2, 1]))
    RegistrationPublisher(stage_node).publish_registration(1, registration)
    snapshot_publisher = SnapshotPublisher(stage_node)
    state = GuidanceState(True, InstrumentState("Endoscope", np.eye(4), 0.5))

    def is_map_in_ct():
        snapshot_publisher.publish_snapshot(1, snapshot, 0)
        listener.spin_for(0.05)
        viewer.show_scene(state, None)
        cloud = entities.get("scene/map")
        return cloud and cloud.positions.as_arrow_array().to_pylist()[0] == [2000, 0, 0]

    listener.wait_until(is_map_in_ct)
    viewer.show_image("display", np.zeros((4, 4, 3), np.uint8))
    viewer.close()
    assert entities["scene/tips"].labels.as_arrow_array().to_pylist() == ["Endoscope"]
