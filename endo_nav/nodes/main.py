"""The entry point of a node's process."""

import importlib
import re
from contextlib import AbstractContextManager, nullcontext
from itertools import pairwise
from pathlib import Path
from threading import Event

from endo_nav.ingest.sources import is_topic
from endo_nav.nodes.bringup import dds
from endo_nav.nodes.bringup.ros_runtime import require_ros
from endo_nav.runtime.errors import InputError
from endo_nav.runtime.process import configure_process, freeze_gc, lower_thread_priority

NICENESS_BY_NODE = {
    "camera": 0,
    "depth": 1,
    "mapping": 0,
    "registration": 3,
    "tools": 1,
    "view": 5,
}
# Each node's shared memory holds its largest message, as it is sent to its usual subscribers.
_SEGMENT_MB_BY_NODE = dict.fromkeys(NICENESS_BY_NODE, 12) | {
    "depth": 2,
    "registration": 6,
    "tools": 2,
}


def _find_parameter(node_name: str, name: str, ros_arguments: list[str]) -> str:
    """Return a text parameter from the arguments, which is needed before a node exists."""
    value = ""
    for option, argument in pairwise(ros_arguments):
        is_file = option == "--params-file"
        text = Path(argument).read_text(errors="replace") if is_file else argument
        if match := re.search(rf"^\s*(?:{node_name}:)?{name}:[= ]\s*(.*)", text, re.MULTILINE):
            value = match.group(1).strip("\"' ")
    return value


def _receives_raw_video(name: str, ros_arguments: list[str]) -> bool:
    """Check whether the node may subscribe to a camera driver, which selects its DDS transport."""
    if name == "camera":
        source = _find_parameter(name, "input", ros_arguments)
        return not source or is_topic(source)
    if name != "tools":
        return False
    from endo_nav.tools.rig import read_rig

    try:
        rig = read_rig(Path(_find_parameter(name, "rig", ros_arguments)).expanduser())
    except InputError:  # the node reports it, or finds the file by its unescaped name
        return True
    return any(is_topic(camera.source) for camera in rig.cameras.values())


def run_node(name: str, ros_arguments: list[str], allow_network: bool, stop: Event) -> None:
    """Run the node `name` until it finishes or `stop` is set."""
    if name not in NICENESS_BY_NODE:
        raise InputError(f"there is no node '{name}': choose one of {', '.join(NICENESS_BY_NODE)}")
    require_ros()
    if not allow_network:
        dds.confine_environment()
    import rclpy
    from rclpy.signals import SignalHandlerOptions

    configure_process()
    # The threads of DDS inherit it.
    lower_thread_priority(NICENESS_BY_NODE[name], may_preempt=name == "tools")
    try:
        rclpy.init(args=[name, *ros_arguments], signal_handler_options=SignalHandlerOptions.NO)
    except RuntimeError as error:
        raise InputError(f"invalid ROS arguments: {str(error).splitlines()[0][:200]}") from error
    confinement: AbstractContextManager[None] = nullcontext()
    if not allow_network:
        profile = dds.build_node_profile(
            _receives_raw_video(name, ros_arguments), _SEGMENT_MB_BY_NODE[name]
        )
        confinement = dds.confine_participant(profile)
    with confinement:
        # The first node creates the process's DDS participant. This one has no data to disclose.
        probe_node = rclpy.create_node(
            f"_{name}_probe",
            use_global_arguments=False,
            enable_rosout=False,
            start_parameter_services=False,
        )
    module = importlib.import_module(f"endo_nav.nodes.{name}")
    node = getattr(module, f"{name.capitalize()}Node")(stop)
    probe_node.destroy_node()
    freeze_gc()
    try:
        node.run()
    finally:
        node.destroy_node()
        rclpy.shutdown()
