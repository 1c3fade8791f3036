"""The description of the graph, for `endo-nav launch` and for the launch files.

`ros2 launch` imports this module under the system Python, so it uses only the standard library.
"""

import json
import os
import re
import signal
import tempfile
import time
import uuid
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from endo_nav.runtime.errors import InputError

CRASH_EXIT_STATUS = 70
SHUTDOWN_TIMEOUT_S = 600.0  # for the results of a long procedure to be written
_MAX_RESTART_COUNT = 5
_RESTART_WINDOW_S = 60.0

# A node receives only the launch arguments that it uses.
_NODE_ARGUMENTS = {
    "camera": ("input", "camera", "save_video"),
    "depth": (),
    "mapping": ("input", "ct", "record"),
    "view": ("ct", "view", "save_video"),
    "registration": ("ct",),
    "tools": ("ct", "rig"),
}
_COMMON_ARGUMENTS = ("out", "params_file", "use_sim_time")
_BOOLEAN_ARGUMENTS = ("record", "view", "save_video", "use_sim_time")


def _declare_argument(description: str, default: str = "") -> Any:
    return field(default=default, metadata={"description": description})


@dataclass(frozen=True)
class LaunchArguments:
    """The launch arguments, as text, which is how `ros2 launch` passes them."""

    input: str = _declare_argument(
        "A video, image directory, RGB-D directory, bag, device, stream or image topic",
        "endoscope/image_raw",
    )
    camera: str = _declare_argument("The calibration file; default: the input's CameraInfo")
    ct: str = _declare_argument("The patient's CT, to register to")
    rig: str = _declare_argument("A rig file, to track tools")
    out: str = _declare_argument("The output directory", "out")
    params_file: str = _declare_argument("A settings file")
    namespace: str = _declare_argument("The namespace of all nodes, topics, services and frames")
    record: str = _declare_argument("Record the endoscope's frames as an MCAP bag", "false")
    view: str = _declare_argument("Show the live views in Rerun", "false")
    network: str = _declare_argument("Let other hosts see the topics, video included", "false")
    use_sim_time: str = _declare_argument("Follow /clock, as under ros2 bag play --clock", "false")
    save_video: str = _declare_argument("Write the navigation display to overlay.mp4", "false")

    def get_flag(self, name: str) -> bool:
        return parse_boolean(name, getattr(self, name))

    def get_node_names(self) -> list[str]:
        names = ["camera", "depth", "mapping", "view"]
        if self.ct:
            names.append("registration")
        if self.rig:
            names.append("tools")
        return names


def parse_boolean(name: str, text: str) -> bool:
    if text.lower() not in ("true", "false", "1", "0"):
        raise InputError(f"{name} is '{text}': expected true or false")
    return text.lower() in ("true", "1")


def build_namespace_arguments(namespace: str) -> list[str]:
    """Return the ROS arguments that put a node in `namespace`."""
    name = namespace.strip("/")
    if not re.fullmatch(r"([A-Za-z_]\w*(/[A-Za-z_]\w*)*)?", name, re.ASCII):
        raise InputError(
            f"namespace is '{namespace}': each part must be letters, digits and underscores, "
            "and must not start with a digit"
        )
    return ["-r", f"__ns:=/{name}"]


def _format_yaml_scalar(name: str, value: Any) -> str:
    """Quote text, so that ROS reads a file named `0` or `yes` as a string."""
    text = json.dumps(value, ensure_ascii=False)
    if re.search(r"[\ud800-\udfff]", text):
        raise InputError(f"the value of '{name}' is not valid UTF-8, which ROS requires")
    return re.sub(r"[^ -~]", lambda match: f"\\U{ord(match.group()):08x}", text)


def write_parameter_file(parameters: Mapping[str, Any]) -> str:
    """Write a ROS parameter file that only this user can read, and return its path.

    Values may hold a password or a patient's name. The file has no directory entry, only a
    descriptor in this process, so it disappears however the process ends.
    """
    lines = ["/**:", "  ros__parameters:"]
    for name, value in parameters.items():
        lines.append(f"    {name}: {_format_yaml_scalar(name, value)}")
    with tempfile.TemporaryFile("w") as file:  # mode 0600
        file.write("\n".join([*lines, ""]))
        descriptor = os.dup(file.fileno())
    return f"/proc/{os.getpid()}/fd/{descriptor}"


def build_node_commands(
    arguments: LaunchArguments, overrides: Mapping[str, Any] | None = None
) -> dict[str, list[str]]:
    """Return, for each node, what follows `endo-nav node NAME` on its command line.

    `overrides` are further parameters for every node. No value appears on a command line.
    """
    node_names = arguments.get_node_names()
    prefix = ["--network"] if arguments.get_flag("network") else []
    prefix += ["--ros-args", "--disable-external-lib-logs"]
    prefix += build_namespace_arguments(arguments.namespace)
    run_id = uuid.uuid4().hex
    commands = {}
    for node_name in node_names:
        parameters: dict[str, Any] = {"run_id": run_id, "graph_nodes": ",".join(node_names)}
        for name in (*_COMMON_ARGUMENTS, *_NODE_ARGUMENTS[node_name]):
            is_flag = name in _BOOLEAN_ARGUMENTS
            parameters[name] = arguments.get_flag(name) if is_flag else getattr(arguments, name)
        if node_name != "camera" and "://" in arguments.input:
            parameters.pop("input", None)  # the mapping node needs only a file's path
        parameters.update(overrides or {})
        commands[node_name] = [*prefix, "--params-file", write_parameter_file(parameters)]
    return commands


def convert_exit_status(return_code: int) -> int:
    """Map a node's return code to the documented exit statuses: 0, 2, 3, and otherwise 1."""
    return return_code if return_code in (0, 2, 3) else 1


def convert_shutdown_status(return_code: int) -> int:
    """As convert_exit_status, for a node that was asked to stop.

    A node that the request kills was still loading, and has lost nothing.
    """
    was_loading = -return_code in (signal.SIGINT, signal.SIGTERM)
    return 0 if was_loading else convert_exit_status(return_code)


@dataclass
class RestartPolicy:
    """Restarts a node that was killed or has crashed, at a limited rate for the whole graph."""

    _exit_times_s: list[float] = field(default_factory=list)

    def should_restart(self, return_code: int) -> bool:
        now_s = time.monotonic()
        recent_times_s = [each for each in self._exit_times_s if now_s - each < _RESTART_WINDOW_S]
        self._exit_times_s = [*recent_times_s, now_s]
        has_crashed = return_code < 0 or return_code == CRASH_EXIT_STATUS
        return has_crashed and len(self._exit_times_s) <= _MAX_RESTART_COUNT
