import json
import resource
from contextlib import contextmanager
from threading import Event

import numpy as np
import pytest

from endo_nav.api import EndoNavError, InputError, Navigator, OutputWriter, State, read_settings
from endo_nav.evaluation.harness import SimulationHarness
from endo_nav.geometry.frames import DepthMap
from endo_nav.io.trajectory import read_trajectory
from endo_nav.pipeline.registration_source import RegistrationReceiver
from endo_nav.pipeline.warm_up import make_synthetic_frames
from endo_nav.registration.result import Registration, RegistrationState
from endo_nav.runtime.logs import LOG_FILE
from endo_nav.simulation.motion import generate_scope_trajectory
from endo_nav.simulation.scope import SimulatedScope
from endo_nav.tracking.protocols import NetworkSet

FRAMES = make_synthetic_frames(24)
SETTINGS = read_settings(
    image_size=128, scheduling={"autosave_interval_s": 0.1, "flush_interval_s": 0.01}
)


def estimate_plane_depth(frame):
    depth = np.ones(frame.mask.shape, np.float32)
    return DepthMap(depth, depth / 20, frame.camera)


@contextmanager
def open_navigator(directory, run_id="", map_id=0):
    """Yield a navigator of the synthetic frames, registered by the identity, and its writer."""
    receiver = RegistrationReceiver(SETTINGS, None)
    receiver.receive_registration(
        Registration(RegistrationState.REGISTERED, "", map_id, 0, np.eye(4))
    )
    networks = NetworkSet(estimate_plane_depth)
    with (
        OutputWriter(directory, run_id=run_id) as writer,
        Navigator(
            SETTINGS, networks=networks, registration=receiver, output_writer=writer
        ) as navigator,
    ):
        yield navigator, writer


def process_frames(navigator, frames):
    results = []
    for frame in frames:
        results.append(navigator.process_rectified_frame(frame))
        navigator.run_deferred_jobs()
    return results


@contextmanager
def limit_file_size(size):
    """Every write beyond `size` bytes fails, as on a full disk."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


@pytest.mark.parametrize("size_limit", [0, 400])
def test_full_disk_stops_no_pose_and_loses_no_line(tmp_path, log_handlers, capsys, size_limit):
    (tmp_path / "trajectory.tum").write_text("earlier")
    with open_navigator(tmp_path, "run") as (navigator, writer):
        with limit_file_size(size_limit):
            results = process_frames(navigator, FRAMES[:16])
            save_error = navigator.save_map().exception()
        assert isinstance(save_error, EndoNavError)
        assert "cannot" in navigator.save_error
        results += process_frames(navigator, FRAMES[16:])
        writer.write_run(navigator.finish_mapping())
    assert all(result.T_ct_camera is not None for result in results[1:])
    assert len(read_trajectory(tmp_path / "trajectory_ct_live.tum")[0]) == len(FRAMES) - 1
    assert len(np.loadtxt(tmp_path / "predicted_tre_live.txt")) == len(FRAMES) - 1
    assert (tmp_path / "earlier/1/trajectory.tum").read_text() == "earlier"
    assert "Navigation continues" in (tmp_path / LOG_FILE).read_text()


def test_frames_are_tracked_while_a_snapshot_is_saved(tmp_path, monkeypatch):
    release = Event()
    with open_navigator(tmp_path) as (navigator, writer):
        with pytest.raises(EndoNavError, match="nothing is mapped"):
            navigator.save_map()
        write_snapshot = writer.write_snapshot
        monkeypatch.setattr(
            writer, "write_snapshot", lambda snapshot: release.wait(60) and write_snapshot(snapshot)
        )
        process_frames(navigator, FRAMES[:8])
        future = navigator.save_map()
        results = process_frames(navigator, FRAMES[8:])
        assert not future.done()
        release.set()
        assert future.result() == tmp_path
    assert all(result.state == State.TRACKING for result in results)
    assert len(read_trajectory(tmp_path / "trajectory.tum")[0]) == 7


def test_restart_continues_the_per_frame_files(tmp_path):
    with open_navigator(tmp_path, "run") as (navigator, _):
        process_frames(navigator, FRAMES[:8])
        navigator.save_map().result()
    expected_text = (tmp_path / "trajectory_ct_live.tum").read_text()
    (tmp_path / "trajectory_ct_live.tum").write_text(f"{expected_text}9 0 0 0 0 0 0 1\n9.1 0.")
    with open_navigator(tmp_path, "run") as (navigator, writer):
        process_frames(navigator, FRAMES[8:10])
        summary = writer.write_run(navigator.finish_mapping())
    assert (tmp_path / "trajectory_ct_live.tum").read_text() == expected_text
    assert len(np.loadtxt(tmp_path / "predicted_tre_live.txt")) == 7
    assert (summary["frames"], summary["frames_tracked"], summary["restarts"]) == (10, 7, 1)
    assert "restarted" in summary["warnings"][0]
    assert not (tmp_path / "earlier").exists()


def test_reset_archives_the_map_and_withdraws_the_ct_pose(tmp_path):
    with open_navigator(tmp_path) as (navigator, writer):
        assert navigator.reset_map() is None
        process_frames(navigator, FRAMES[:8])
        assert navigator.reset_map() == tmp_path / "earlier/1"
        result = process_frames(navigator, FRAMES[8:16])[-1]
        writer.write_run(navigator.finish_mapping())
    assert (result.state, result.map_frame_id, result.T_ct_camera) == (State.TRACKING, "map", None)
    assert len(read_trajectory(tmp_path / "earlier/1/trajectory_ct_live.tum")[0]) == 7
    assert (tmp_path / "earlier/1/map.sqlite").exists()
    assert (tmp_path / "run_settings.yaml").exists()
    assert json.loads((tmp_path / "summary.json").read_text())["frames"] == 8


@pytest.mark.parametrize(
    ("arguments", "expected_message"),
    [
        ((np.zeros((324, 432), np.uint8), 0), r"image has shape \(324, 432\)"),
        ((np.zeros((324, 432, 3)), 0), "dtype float64"),
        ((None, 0), "uint8 RGB"),
        ((np.zeros((8, 8, 3), np.uint8), 0), "8x8"),
        ((np.zeros((324, 432, 3), np.uint8), 0.033), "stamp_ns is 0.033"),
        ((np.zeros((324, 432, 3), np.uint8), 0, np.zeros((324, 432), np.uint16)), "metres"),
    ],
)
def test_malformed_frame_is_refused(phantom, arguments, expected_message):
    networks = NetworkSet(estimate_plane_depth)
    with (
        Navigator(camera=str(phantom / "camera.yaml"), networks=networks) as navigator,
        pytest.raises(InputError, match=expected_message),
    ):
        navigator.process_frame(*arguments)


def test_finished_navigator_refuses_frames_and_commands(tmp_path):
    with open_navigator(tmp_path) as (navigator, writer):
        assert writer.write_run(navigator.finish_mapping())["frames"] == 0
        with pytest.raises(EndoNavError, match="has finished"):
            navigator.process_rectified_frame(FRAMES[0])
        for command in (navigator.save_map, navigator.reset_map):
            with pytest.raises(EndoNavError, match="has finished"):
                command()


def test_restart_does_not_reuse_the_id_of_an_unsaved_map(tmp_path):
    with open_navigator(tmp_path, "run") as (navigator, _):
        assert process_frames(navigator, FRAMES[:3])[-1].T_ct_camera is not None
    (tmp_path / "map.sqlite").unlink(missing_ok=True)
    with open_navigator(tmp_path, "run") as (navigator, _):
        result = process_frames(navigator, FRAMES[8:12])[-1]
    assert (result.state, result.map_frame_id, result.T_ct_camera) == (State.TRACKING, "map", None)


def test_with_a_ct_the_map_in_use_becomes_the_main_map(networks, anatomy, poses, airway):
    settings = read_settings(scheduling={"min_navigable_keyframe_count": 3})
    scope = SimulatedScope(np.random.default_rng(2), 324)
    harness = SimulationHarness(scope, networks, settings=settings, airway=airway)
    left_poses = generate_scope_trajectory(np.random.default_rng(5), anatomy, "left", [6, 12], 1)
    with harness.navigator as navigator:
        for stage_poses, map_id in ((poses[:60], 0), (left_poses, 1), (poses[40:48], 0)):
            harness.process_black_frames(3)
            harness.process_trajectory(anatomy, stage_poses)
            assert navigator.main_map_id == map_id
