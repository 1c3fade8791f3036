"""Starts RViz with the shipped layout, in the graph's namespace and frames."""

import os
import re
import shutil
import subprocess
import tempfile
from pathlib import Path
from threading import Event

from endo_nav.nodes.bringup.graph import build_namespace_arguments, convert_shutdown_status
from endo_nav.runtime.errors import EndoNavError
from endo_nav.runtime.process import ALLOCATOR_ENVIRONMENT

_LAYOUT_PATHS = ("rviz/endo_nav.rviz", "share/endo_nav/rviz/endo_nav.rviz")
_POLL_INTERVAL_S = 0.1


def read_layout(frame_prefix: str = "") -> str:
    """Return the layout, from the checkout or the install prefix, with prefixed frame names."""
    for directory in Path(__file__).parents:
        for layout_path in (directory / name for name in _LAYOUT_PATHS):
            if layout_path.is_file():
                frame_key = r"(?:Fixed|Target) Frame: (?=\w)"
                return re.sub(frame_key, rf"\g<0>{frame_prefix}", layout_path.read_text())
    raise EndoNavError(f"{_LAYOUT_PATHS[1]} is not installed: reinstall endo_nav")


def run_rviz(namespace: str, frame_prefix: str, use_sim_time: bool, stop: Event) -> int:
    """Run RViz until it is closed or `stop` is set, and return the exit status."""
    ros_arguments = ["--ros-args", *build_namespace_arguments(namespace)]
    ros_arguments += ["-p", f"use_sim_time:={str(use_sim_time).lower()}"]
    if shutil.which("rviz2") is None:
        raise EndoNavError("rviz2 is not on PATH: source a ROS 2 Jazzy setup file that includes it")
    with tempfile.TemporaryDirectory(prefix="endo_nav_") as directory:
        layout_path = Path(directory, "endo_nav.rviz")
        layout_path.write_text(read_layout(frame_prefix))
        command = ["rviz2", "-d", str(layout_path), *ros_arguments]
        # By default, the page faults of each new display image take longer than receiving it.
        with subprocess.Popen(command, env=ALLOCATOR_ENVIRONMENT | dict(os.environ)) as process:
            while process.poll() is None and not stop.wait(_POLL_INTERVAL_S):
                pass
            process.terminate()
    return convert_shutdown_status(process.returncode)
