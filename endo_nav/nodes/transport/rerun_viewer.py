"""The live views in the Rerun viewer, for a machine without RViz."""

import os
import signal
import socket
import subprocess
import sys
import tempfile
from contextlib import ExitStack
from typing import Any

import numpy as np

from endo_nav.geometry.transforms import convert_transform_to_mm, transform_points
from endo_nav.guidance.state import SCOPE_NAME, GuidanceState
from endo_nav.mapping.snapshot import MapSnapshot
from endo_nav.nodes.base import StageNode
from endo_nav.nodes.bringup.frame_ids import MAP_FRAME
from endo_nav.nodes.ct_cache import load_cached_airway
from endo_nav.nodes.transport.map_topics import SnapshotMessages, subscribe_to_snapshots
from endo_nav.nodes.transport.queues import DropOldestQueue
from endo_nav.nodes.transport.records import ScopeState
from endo_nav.nodes.transport.remote_registration import subscribe_to_registration
from endo_nav.registration.result import Registration
from endo_nav.runtime.arrays import Array
from endo_nav.runtime.errors import EndoNavError
from endo_nav.visualization.colors import make_heat_map

try:
    import rerun
    from rerun import blueprint
except ImportError as error:
    raise EndoNavError("--view needs Rerun: install endo_nav with its [view] extra") from error

_SHAFT_LENGTH_MM = 15.0


def _log_entity(path: str, archetype: Any) -> None:
    """Log as static data, so that the viewer keeps no history of the video."""
    rerun.log(path, archetype, static=True)


def _start_viewer(resources: ExitStack) -> int:
    """Start the viewer on loopback, with analytics off, and return its port."""
    if not (os.environ.get("DISPLAY") or os.environ.get("WAYLAND_DISPLAY")):
        raise EndoNavError("--view needs a display, but DISPLAY and WAYLAND_DISPLAY are unset")
    directory = resources.enter_context(tempfile.TemporaryDirectory(ignore_cleanup_errors=True))
    environment = os.environ | {"XDG_CONFIG_HOME": directory, "XDG_DATA_HOME": directory}
    program = [sys.executable, "-m", "rerun"]
    subprocess.run(
        [*program, "analytics", "disable"], env=environment, capture_output=True, check=True
    )
    with socket.create_server(("127.0.0.1", 0)) as free_socket:
        port = int(free_socket.getsockname()[1])
    options = ["--bind", "127.0.0.1", "--port", str(port), "--hide-welcome-screen"]
    options += ["--memory-limit", "300MB", "--server-memory-limit", "50MB"]
    viewer = subprocess.Popen(
        [*program, *options],
        env=environment,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        process_group=0,
    )
    os.setpriority(os.PRIO_PGRP, viewer.pid, 19)  # without a GPU it would starve tracking
    resources.callback(os.killpg, viewer.pid, signal.SIGTERM)
    return port


class RerunViewer:
    """The scene is in millimetres: in the CT while the map is registered, else in the map."""

    def __init__(self, node: StageNode) -> None:
        self._resources = ExitStack()
        self._ct_path = node.get_path("ct")
        self._settings = node.settings
        self._similarity: Array | None = None
        self._is_ct_shown = False
        self._snapshots = DropOldestQueue[SnapshotMessages]()
        rerun.init("endo_nav")
        rerun.connect_grpc(f"rerun+http://127.0.0.1:{_start_viewer(self._resources)}/proxy")
        side_column = blueprint.Vertical(
            blueprint.Spatial3DView(origin="scene", line_grid=False),
            blueprint.Spatial2DView(origin="depth"),
            row_shares=[3, 1],
        )
        layout = blueprint.Horizontal(
            blueprint.Spatial2DView(origin="display"), side_column, column_shares=[3, 1]
        )
        rerun.send_blueprint(blueprint.Blueprint(layout, collapse_panels=True))
        subscribe_to_snapshots(node, self._snapshots.put_item)
        subscribe_to_registration(node, self._store_registration)

    def close(self) -> None:
        rerun.disconnect()
        self._resources.close()

    def _store_registration(self, registration: Registration) -> None:
        self._similarity = registration.similarity

    def show_image(self, name: str, image: Array) -> None:
        """`name` is "display" or "depth". The caller may reuse `image`."""
        _log_entity(name, rerun.Image(image.copy()))

    def show_scene(self, state: GuidanceState, scope_state: ScopeState | None) -> None:
        similarity = self._similarity
        if (messages := self._snapshots.pop_item(0)) is not None:
            self._show_map(messages.decode_snapshot(), similarity)
        poses = {}
        if similarity is not None:
            poses = state.get_ct_poses()
        elif state.is_tracking and scope_state and scope_state.map_name == MAP_FRAME:
            T_map_camera = scope_state.T_map_camera
            poses = {} if T_map_camera is None else {SCOPE_NAME: T_map_camera}
        matrices = np.reshape(list(poses.values()), (-1, 4, 4))
        shafts_mm = _SHAFT_LENGTH_MM * matrices[:, :3, 2]
        arrows = rerun.Arrows3D(
            origins=1000 * matrices[:, :3, 3] - shafts_mm,
            vectors=shafts_mm,
            radii=0.5,
            labels=list(poses),
            colors=(80, 255, 120),
        )
        _log_entity("scene/tips", arrows)

    def _show_map(self, snapshot: MapSnapshot, similarity: Array | None) -> None:
        is_registered = similarity is not None
        T_scene_map = convert_transform_to_mm(np.eye(4) if similarity is None else similarity)
        ages = snapshot.host_indices[:, None] / max(len(snapshot.poses), 1)
        colors = make_heat_map(ages, ages >= 0)[:, 0] if len(ages) else None
        points = transform_points(T_scene_map, snapshot.points)
        _log_entity("scene/map", rerun.Points3D(points, colors=colors))
        path = transform_points(T_scene_map, snapshot.poses[:, :3, 3])
        _log_entity("scene/path", rerun.LineStrips3D([path], colors=(255, 255, 255)))
        if self._ct_path is not None and self._is_ct_shown != is_registered:
            self._is_ct_shown = is_registered
            vertices = load_cached_airway(self._ct_path, self._settings).display_mesh.vertices
            # As points, so that the map shows through the surface.
            shown_vertices = vertices if is_registered else vertices[:0]
            _log_entity(
                "scene/ct", rerun.Points3D(shown_vertices, colors=(130, 150, 190), radii=0.12)
            )
