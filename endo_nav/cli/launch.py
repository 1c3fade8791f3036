"""The commands that start ROS processes: the graph, one node, RViz, or any confined program."""

import json
import logging
import os
import shlex
import sys
import time
import traceback
from contextlib import nullcontext
from pathlib import Path
from threading import Event
from typing import TYPE_CHECKING, Annotated, Any

import typer
from setproctitle import setproctitle

from endo_nav.cli.options import (
    AssignmentsOption,
    CameraOption,
    ConfigOption,
    CtOption,
    NetworkOption,
    OutputDirectoryOption,
    ResumeOption,
    ViewOption,
    WeightsOption,
    install_stop_handlers,
    parse_settings,
    report_errors,
)
from endo_nav.nodes.bringup.graph import CRASH_EXIT_STATUS, LaunchArguments, build_node_commands
from endo_nav.runtime.errors import InputError
from endo_nav.runtime.logs import redact_text, register_ct_path

if TYPE_CHECKING:
    from endo_nav.config.settings import Settings

logger = logging.getLogger(__name__)

app = typer.Typer()

_PASS_ARGUMENTS = {"allow_extra_args": True, "ignore_unknown_options": True}
NamespaceOption = Annotated[
    str, typer.Option(help="The namespace of all nodes, topics, services and frames")
]
SimTimeOption = Annotated[bool, typer.Option("--use-sim-time", help="Follow /clock")]


def print_summary(output_directory: Path, summary: dict[str, Any]) -> None:
    from endo_nav.visualization.summary import format_summary_rows

    rows = [*format_summary_rows(summary), ("Report", output_directory / "report.html")]
    for name, value in rows:
        print(f"{name:<16}{value}")


def _validate_inputs(arguments: LaunchArguments, settings: "Settings") -> None:
    """Check the inputs here, so that a mistake gives one message and not one from each node."""
    from endo_nav.ingest.sources import is_device, is_topic, open_source
    from endo_nav.io.calibration import read_calibration
    from endo_nav.tools.rig import read_rig

    camera_path = Path(arguments.camera) if arguments.camera else None
    if camera_path is not None:
        read_calibration(camera_path)
    if not is_topic(arguments.input) and not is_device(arguments.input):
        first_image = next(open_source(arguments.input, camera_path, settings).images, None)
        if first_image is not None:
            first_image.validate_size()
    paths = {"--ct": arguments.ct, "--rig": arguments.rig}
    paths |= {f"setting '{name}'": path for name, path in settings.files().items()}
    for name, path in paths.items():
        if path and not Path(path).exists():
            raise InputError(f"the path given for {name} does not exist")
    if arguments.rig:
        read_rig(Path(arguments.rig))
    if settings.weights:
        from endo_nav.pipeline.network_loader import validate_weights

        validate_weights(settings, tracks_tools=bool(arguments.rig))


def run_node_process(name: str, argv: list[str], stop: Event) -> None:
    """Run one node in this process. `argv` is `--network`, if allowed, and the ROS arguments."""
    from endo_nav.nodes.main import run_node

    setproctitle(f"endo-nav node {name}")
    ros_arguments = [argument for argument in argv if argument != "--network"]
    try:
        with report_errors():
            run_node(name, ros_arguments, "--network" in argv, stop)
    except Exception:
        logger.info("The %s node crashed", name, exc_info=True)  # for the log file
        print(redact_text(traceback.format_exc()), file=sys.stderr, flush=True)
        os._exit(CRASH_EXIT_STATUS)


def launch_graph(arguments: LaunchArguments, settings: "Settings") -> int:
    """Run the graph until it ends, print the summary, and return the exit status."""
    from endo_nav.config.settings import flatten_settings
    from endo_nav.nodes.bringup.dds import confine_environment
    from endo_nav.nodes.bringup.ros_runtime import require_ros
    from endo_nav.nodes.bringup.supervisor import preload_nodes, supervise_nodes
    from endo_nav.nodes.ct_cache import preload_airway
    from endo_nav.pipeline.warm_up import ensure_compiled
    from endo_nav.runtime.process import configure_process, freeze_gc, release_memory

    register_ct_path(arguments.ct)
    configure_process()  # no library may start a thread before the nodes are forked
    if not arguments.get_flag("network"):
        confine_environment()
    overrides = flatten_settings(settings, exclude_defaults=True) | {"progress": True}
    commands = build_node_commands(arguments, overrides)
    _validate_inputs(arguments, settings)
    ensure_compiled()  # or each node would compile the kernels, and keep the memory that it took
    ct_path = Path(arguments.ct).expanduser()
    with preload_airway(ct_path, settings) if arguments.ct else nullcontext():
        require_ros()
        preload_nodes(commands)
    freeze_gc()
    release_memory()
    start_time_s = time.time()
    stop = install_stop_handlers()
    status = supervise_nodes(commands, lambda name, argv: run_node_process(name, argv, stop), stop)
    summary_path = Path(arguments.out) / "summary.json"
    if summary_path.exists() and summary_path.stat().st_mtime >= start_time_s:
        print_summary(summary_path.parent, json.loads(summary_path.read_text()))
    return status


@app.command("launch")
def launch_nodes(
    source: Annotated[
        str, typer.Argument(metavar="INPUT", help="As for run, or a device, stream or image topic")
    ],
    out: OutputDirectoryOption,
    camera: CameraOption = None,
    ct: CtOption = None,
    rig: Annotated[Path | None, typer.Option(help="A rig file, to track tools")] = None,
    record: Annotated[
        bool, typer.Option("--record", help="Record the endoscope's frames as an MCAP bag")
    ] = False,
    save_video: Annotated[
        bool, typer.Option("--save-video", help="Write the navigation display to overlay.mp4")
    ] = False,
    namespace: NamespaceOption = "",
    use_sim_time: SimTimeOption = False,
    view: ViewOption = False,
    network: NetworkOption = False,
    weights: WeightsOption = None,
    resume: ResumeOption = None,
    config: ConfigOption = None,
    assignments: AssignmentsOption = None,
) -> None:
    """Process an input in real time, through the ROS nodes."""
    setproctitle("endo-nav launch")  # hides a stream's password and the CT's path from `ps`
    arguments = LaunchArguments(
        input=source,
        camera=str(camera or ""),
        ct=str(ct or ""),
        rig=str(rig or ""),
        out=str(out),
        namespace=namespace,
        record=str(record),
        view=str(view),
        network=str(network),
        use_sim_time=str(use_sim_time),
        save_video=str(save_video),
    )
    settings = parse_settings(config, assignments, weights=weights, resume=resume)
    raise typer.Exit(launch_graph(arguments, settings))


@app.command("node", context_settings=_PASS_ARGUMENTS)
def start_node(
    context: typer.Context,
    name: Annotated[
        str, typer.Argument(help="camera, depth, mapping, registration, tools or view")
    ],
    network: NetworkOption = False,
) -> None:
    """Run one node. ROS's own arguments follow --ros-args."""
    argv = ["--network", *context.args] if network else context.args
    run_node_process(name, argv, install_stop_handlers())


@app.command("rviz")
def start_rviz(
    namespace: NamespaceOption = "",
    use_sim_time: SimTimeOption = False,
    network: NetworkOption = False,
    config: Annotated[
        Path | None,
        typer.Option(envvar="ENDO_NAV_CONFIG", help="The graph's settings, for frame_prefix"),
    ] = None,
    assignments: AssignmentsOption = None,
) -> None:
    """Open RViz with the navigation layout."""
    from endo_nav.nodes.bringup.dds import confine_environment
    from endo_nav.nodes.bringup.frame_ids import resolve_frame_prefix
    from endo_nav.nodes.bringup.rviz import run_rviz

    if not network:
        confine_environment()
    frame_prefix = resolve_frame_prefix(parse_settings(config, assignments).frame_prefix, namespace)
    raise typer.Exit(run_rviz(namespace, frame_prefix, use_sim_time, install_stop_handlers()))


@app.command("env", context_settings=_PASS_ARGUMENTS | {"allow_interspersed_args": False})
def run_confined(
    command: Annotated[
        list[str] | None, typer.Argument(help="A ROS program and its arguments")
    ] = None,
) -> None:
    """Run COMMAND with DDS confined to this host; or print the shell variables that do so."""
    from endo_nav.nodes.bringup.dds import get_loopback_dds_environment

    environment = get_loopback_dds_environment()
    if not command:
        for name, value in environment.items():
            print(f"export {name}={shlex.quote(value)}")
        return
    try:
        os.execvpe(command[0], command, os.environ | environment)
    except OSError as error:
        raise InputError(f"cannot run '{command[0]}': {error.strerror}") from error
