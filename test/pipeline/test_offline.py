from threading import Event

import av
import numpy as np

from endo_nav.api import run
from endo_nav.evaluation.trajectory_metrics import evaluate_run
from endo_nav.io.meshes import read_mesh


def test_run_is_accurate(registered_run_directory, phantom, anatomy):
    errors = evaluate_run(registered_run_directory, phantom)
    assert errors["live_tracked"] > 0.98
    assert max(errors["live_error_pct_of_path"], errors["final_error_pct_of_path"]) < 0.6
    vertices_mm = 1000 * read_mesh(registered_run_directory / "mesh_ct.ply").vertices
    assert np.abs(anatomy.interpolate_sdf_mm(vertices_mm)).mean() < 0.35
    with np.load(registered_run_directory / "depth/000149.npz") as arrays:
        assert set(arrays) == {"depth", "sigma", "K"}


def test_stopped_run_on_string_paths_saves_a_video_of_its_frames(tmp_path, phantom):
    stop = Event()
    paths = map(str, (phantom / "video.mp4", phantom / "camera.yaml", tmp_path))

    def stop_at_third_frame(estimate, _frame_count):
        if estimate.stamp_ns > 50_000_000:
            stop.set()

    summary = run(*paths, on_frame=stop_at_third_frame, stop=stop, save_video=True)
    with av.open(tmp_path / "overlay.mp4") as video:
        sizes = [(frame.width, frame.height) for frame in video.decode(video=0)]
    assert summary["frames"] == 3
    assert sizes == [(1920, 1080)] * 3


def test_run_tracks_tools_with_a_rig_without_cameras(tmp_path, phantom):
    rig_path = tmp_path / "rig.yaml"
    rig_path.write_text("tools:\n  suction:\n    shape: straight_suction\n")
    stop = Event()
    stop.set()
    paths = phantom / "video.mp4", phantom / "camera.yaml", tmp_path / "out"
    summary = run(*paths, stop=stop, rig=rig_path)
    assert summary["tools"]["frames"] == 1
    assert summary["tools"]["frames_tracked"] == {"suction": 0}
