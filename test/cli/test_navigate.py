import json
import shutil
import signal
import subprocess
import sys
import time

import pytest

from endo_nav.io.trajectory import read_trajectory


def test_second_run_is_identical_and_archives_the_first(
    tmp_path, run_cli, registered_run_directory, phantom
):
    directory = shutil.copytree(registered_run_directory, tmp_path / "out")
    stdout = run_cli(
        "run",
        phantom / "video.mp4",
        f"--camera={phantom / 'camera.yaml'}",
        f"--ct={phantom / 'ct.nrrd'}",
        f"--out={directory}",
        "--set=scheduling.flush_interval_s=0.1",
    )
    assert "earlier/1" in stdout
    for name in (
        "trajectory_live.tum",
        "trajectory.tum",
        "trajectory_ct_live.tum",
        "registration.json",
        "events.csv",
    ):
        assert (directory / name).read_text() == (directory / "earlier/1" / name).read_text()
    assert not (directory / "depth").exists()
    summary = json.loads((directory / "summary.json").read_text())
    assert summary["settings"] == {"scheduling.flush_interval_s": 0.1}
    log_text = (directory / "endo_nav.log").read_text()
    assert "state=registered" in log_text
    assert phantom.name not in log_text


@pytest.mark.parametrize("command", ["run", "launch"])
def test_invalid_input_gives_one_line_and_no_output(tmp_path, run_cli, phantom, command):
    options = "--camera", phantom / "camera.yaml", "--out", tmp_path / "out"
    video_path = phantom / "video.mp4"
    assert "does not exist" in run_cli(command, tmp_path / "none.mp4", *options, status=2)
    assert "did you mean 'side'" in run_cli(
        command, video_path, *options, "--set", "sid=left", status=2
    )
    assert not (tmp_path / "out").exists()


def test_ctrl_c_keeps_the_results(tmp_path, phantom):
    argv = ["run", phantom / "video.mp4", "--camera", phantom / "camera.yaml", "--out", tmp_path]
    with subprocess.Popen([sys.executable, "-m", "endo_nav", *argv, "--save-depth"]) as process:
        while not (tmp_path / "depth/000030.npz").exists() and process.poll() is None:
            time.sleep(0.01)
        process.send_signal(signal.SIGINT)
        assert process.wait(120) == 0
    assert 30 <= len(read_trajectory(tmp_path / "trajectory.tum")[0]) < 149
