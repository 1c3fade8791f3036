import numpy as np

from endo_nav.io.trajectory import read_trajectory
from endo_nav.pipeline.tool_output_writer import ToolOutputWriter
from endo_nav.pipeline.tool_tips import ToolNavigationResult, ToolResult
from endo_nav.runtime.logs import RUN_ID_FILE
from endo_nav.tools.estimate import ToolEstimate
from endo_nav.tracking.estimate import State


def add_pose(writer, time_s):
    tool = ToolResult(ToolEstimate(State.TRACKING, "", np.eye(4), np.eye(6)), np.eye(4), 0.5)
    writer.add_result(time_s * 10**9, ToolNavigationResult(0, {"probe": tool}, np.eye(4), {}))
    writer.try_write_poses()


def read_times_s(path):
    return read_trajectory(path)[0].tolist()


def test_a_restarted_writer_continues_the_trajectories(tmp_path):
    (tmp_path / RUN_ID_FILE).write_text("run")
    for time_s in (1, 2):
        add_pose(ToolOutputWriter(tmp_path, ["probe"], "run"), time_s)
    assert read_times_s(tmp_path / "tools/probe.tum") == [1, 2]
    assert read_times_s(tmp_path / "tools_ct/probe.tum") == [1, 2]


def test_poses_are_never_appended_to_an_earlier_run(tmp_path):
    add_pose(ToolOutputWriter(tmp_path, ["probe"]), 1)
    writer = ToolOutputWriter(tmp_path, ["probe"], "run")
    add_pose(writer, 2)
    assert read_times_s(tmp_path / "tools/probe.tum") == [1]
    writer.write_poses()
    assert read_times_s(tmp_path / "tools/probe.tum") == [2]
    assert read_times_s(tmp_path / "earlier/1/tools/probe.tum") == [1]


def test_poses_are_kept_while_they_cannot_be_written(tmp_path):
    (tmp_path / RUN_ID_FILE).write_text("run")
    (tmp_path / "tools").touch()
    writer = ToolOutputWriter(tmp_path, ["probe"], "run")
    add_pose(writer, 1)
    (tmp_path / "tools").unlink()
    add_pose(writer, 2)
    assert read_times_s(tmp_path / "tools/probe.tum") == [1, 2]
