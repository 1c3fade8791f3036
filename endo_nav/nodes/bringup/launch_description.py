"""The graph as `ros2 launch` actions. Like `graph`, this runs under the system Python."""

from dataclasses import fields
from pathlib import Path
from typing import Any

from ament_index_python.packages import get_package_prefix
from launch import LaunchDescription  # type: ignore[attr-defined]
from launch.actions import DeclareLaunchArgument, ExecuteProcess, OpaqueFunction, Shutdown

from endo_nav.nodes.bringup.graph import (
    SHUTDOWN_TIMEOUT_S,
    LaunchArguments,
    RestartPolicy,
    build_node_commands,
    convert_exit_status,
    convert_shutdown_status,
    parse_boolean,
)
from endo_nav.runtime.errors import EndoNavError


def _make_node_action(name: str, command: list[str], restart_policy: RestartPolicy) -> Any:
    def handle_exit(event: Any, context: Any) -> Any:
        if context.is_shutdown:
            exit_status = convert_shutdown_status(event.returncode)
        elif restart_policy.should_restart(event.returncode):
            return _make_node_action(name, command, restart_policy)
        else:
            exit_status = convert_exit_status(event.returncode)
        if exit_status:
            # After a Shutdown action `ros2 launch` exits with 0; after an exception, with 1.
            raise EndoNavError(f"the {name} node failed with exit status {exit_status}")
        return None if context.is_shutdown else Shutdown(reason=f"the {name} node has finished")

    return ExecuteProcess(
        cmd=command,
        name=name,
        output="screen",
        on_exit=handle_exit,
        sigterm_timeout=str(SHUTDOWN_TIMEOUT_S),
    )


def _make_rviz_action(program: str, arguments: LaunchArguments) -> Any:
    command = [program, "rviz", f"--namespace={arguments.namespace}"]
    for name in ("network", "use_sim_time"):
        if arguments.get_flag(name):
            command.append(f"--{name.replace('_', '-')}")
    environment = {"ENDO_NAV_CONFIG": arguments.params_file}  # a command line would be logged
    return ExecuteProcess(cmd=command, name="rviz", output="screen", additional_env=environment)


def _make_actions(context: Any) -> list[Any]:
    values = context.launch_configurations
    arguments = LaunchArguments(
        **{each.name: values[each.name] for each in fields(LaunchArguments)}
    )
    prefix = Path(get_package_prefix("endo_nav"))
    colcon_program = prefix / "lib/endo_nav/endo-nav"
    program = str(colcon_program if colcon_program.exists() else prefix / "bin/endo-nav")
    restart_policy = RestartPolicy()
    actions = [
        _make_node_action(name, [program, "node", name, *argv], restart_policy)
        for name, argv in build_node_commands(arguments).items()
    ]
    if parse_boolean("rviz", values["rviz"]):
        actions.append(_make_rviz_action(program, arguments))
    return actions


def build_launch_description(required_arguments: tuple[str, ...] = ()) -> Any:
    declarations = [
        DeclareLaunchArgument(
            each.name,
            default_value=None if each.name in required_arguments else each.default,
            description=each.metadata["description"],
        )
        for each in fields(LaunchArguments)
    ]
    declarations.append(
        DeclareLaunchArgument("rviz", default_value="true", description="Start RViz")
    )
    return LaunchDescription([*declarations, OpaqueFunction(function=_make_actions)])
