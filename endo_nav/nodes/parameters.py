"""A node's ROS parameters: its launch arguments, and every setting."""

from pathlib import Path
from typing import Any

from pydantic import BaseModel, ConfigDict, ValidationError
from rcl_interfaces.msg import ParameterDescriptor
from rclpy.parameter import Parameter

from endo_nav.config.settings import (
    Settings,
    flatten_settings,
    get_setting_descriptions,
    read_settings,
)
from endo_nav.nodes.bringup.graph import LaunchArguments
from endo_nav.runtime.errors import InputError
from endo_nav.runtime.logs import redact_text, register_ct_path

_ROS_PARAMETERS = ("use_sim_time", "start_type_description_service")
# The CT and the files drawn on it are often named after the patient.
_PRIVATE_PARAMETERS = ("ct", "landmarks", "targets", "structures")
_REDACTED = "(redacted)"


class NodeArguments(BaseModel):
    """The parameters that are not settings. `graph.LaunchArguments` describes most of them."""

    model_config = ConfigDict(frozen=True, coerce_numbers_to_str=True)

    input: str = ""
    camera: str = ""
    ct: str = ""
    rig: str = ""
    out: str = "out"
    params_file: str = ""
    record: bool = False
    view: bool = False
    save_video: bool = False
    progress: bool = False  # show a progress bar
    run_id: str = ""  # the same for all nodes of a launch, and after a restart
    graph_nodes: str = ""  # the names of those nodes, separated by commas

    def get_graph_nodes(self) -> set[str]:
        """Return the names of the graph's nodes. Without a launcher, `ct` and `rig` imply them."""
        if self.graph_nodes:
            return set(self.graph_nodes.split(","))
        return set(LaunchArguments(ct=self.ct, rig=self.rig).get_node_names())


def read_parameters(node: Any) -> tuple[NodeArguments, Settings]:
    """Read the overrides without declaring them, which would publish them on /parameter_events."""
    overrides = {
        name: parameter.value
        for name, parameter in node.handle.get_parameters(Parameter).items()
        if name not in _ROS_PARAMETERS
    }
    values = {name: overrides.pop(name) for name in NodeArguments.model_fields.keys() & overrides}
    try:
        arguments = NodeArguments(**values)
    except ValidationError as error:
        problem = error.errors()[0]
        raise InputError(f"parameter '{problem['loc'][0]}': {problem['msg']}") from None
    register_ct_path(arguments.ct)
    settings_path = Path(arguments.params_file).expanduser() if arguments.params_file else None
    return arguments, read_settings(settings_path, **overrides)


def declare_parameters(node: Any, arguments: NodeArguments, settings: Settings) -> None:
    """Declare every value as a read-only parameter, without passwords or patient file names."""
    descriptions = get_setting_descriptions()
    declarations = []
    for name, value in (flatten_settings(settings) | arguments.model_dump()).items():
        if value and isinstance(value, str):
            value = _REDACTED if name in _PRIVATE_PARAMETERS else redact_text(value)
        descriptor = ParameterDescriptor(description=descriptions.get(name, ""), read_only=True)
        declarations.append((name, value, descriptor))
    node.declare_parameters("", declarations, ignore_override=True)
