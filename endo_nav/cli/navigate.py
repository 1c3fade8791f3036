"""The commands that track: demo, run and track-tools."""

import json
import subprocess
import sys
from pathlib import Path
from typing import Annotated

import typer

from endo_nav.cli.launch import launch_graph, print_summary
from endo_nav.cli.options import (
    AssignmentsOption,
    CameraOption,
    ConfigOption,
    CtOption,
    InputArgument,
    OutputDirectoryOption,
    ResumeOption,
    SeedOption,
    ViewOption,
    WeightsOption,
    install_stop_handlers,
    parse_settings,
)
from endo_nav.nodes.bringup.graph import LaunchArguments
from endo_nav.runtime.errors import NoResultError
from endo_nav.runtime.logs import open_log_file

app = typer.Typer()


@app.command("demo")
def run_demo(
    output_directory: OutputDirectoryOption = Path("demo_out"),
    seed: SeedOption = 4,
    view: ViewOption = False,
    camera_count: Annotated[
        int,
        typer.Option("--cameras", min=0, max=8, help="Rig cameras that track a pointer; 0 is none"),
    ] = 2,
) -> None:
    """Run the whole ROS graph on a simulated patient."""
    from endo_nav.config.settings import Settings
    from endo_nav.evaluation.trajectory_metrics import evaluate_run
    from endo_nav.nodes.bringup.ros_runtime import require_ros

    require_ros()
    phantom_directory = output_directory / "phantom"
    # A subprocess, because the nodes are forked from this process, which must have no threads.
    options = [f"--out={phantom_directory}", f"--seed={seed}", f"--cameras={camera_count}"]
    if status := subprocess.call([sys.executable, "-m", "endo_nav", "simulate", *options]):
        raise typer.Exit(status)
    arguments = LaunchArguments(
        input=str(phantom_directory / "video.mp4"),
        camera=str(phantom_directory / "camera.yaml"),
        ct=str(phantom_directory / "ct.nrrd"),
        rig=str(phantom_directory / "rig" / "rig.yaml") if camera_count else "",
        out=str(output_directory),
        view=str(view),
    )
    status = launch_graph(arguments, Settings())
    if status == 0 and (output_directory / "trajectory.tum").exists():
        errors = evaluate_run(output_directory, phantom_directory)
        print("Against the simulator's ground truth:", json.dumps(errors, indent=1))
    raise typer.Exit(status)


@app.command("run")
def run_recording(
    source: InputArgument,
    output_directory: OutputDirectoryOption,
    camera: CameraOption = None,
    ct: CtOption = None,
    rig: Annotated[Path | None, typer.Option(help="A rig file, to track tools")] = None,
    save_depth: Annotated[
        bool, typer.Option("--save-depth", help="Write each frame's predicted depth")
    ] = False,
    save_video: Annotated[
        bool, typer.Option("--save-video", help="Write the navigation display to overlay.mp4")
    ] = False,
    weights: WeightsOption = None,
    resume: ResumeOption = None,
    config: ConfigOption = None,
    assignments: AssignmentsOption = None,
) -> None:
    """Process every frame of a recording, as fast as possible, without ROS."""
    settings = parse_settings(config, assignments, weights=weights, resume=resume)
    from endo_nav.io.calibration import read_calibration

    if camera is not None:
        read_calibration(camera)  # refuses a bad file before the slow imports
    from endo_nav.pipeline.offline import run
    from endo_nav.pipeline.output_writer import require_result
    from endo_nav.runtime.process import configure_process, freeze_gc
    from endo_nav.visualization.progress import show_frame_progress

    configure_process()
    with show_frame_progress() as update_progress:
        summary = run(
            source,
            camera,
            output_directory,
            settings,
            ct,
            save_depth,
            on_frame=update_progress,
            stop=install_stop_handlers(),
            rig=rig,
            save_video=save_video,
            on_ready=freeze_gc,
        )
    print_summary(output_directory, summary)
    require_result(summary)


@app.command("track-tools")
def track_rig_tools(
    rig_path: Annotated[
        Path, typer.Argument(metavar="RIG_YAML", help="Names the cameras' videos and the tools")
    ],
    output_directory: OutputDirectoryOption,
    views: Annotated[str, typer.Option(metavar="A,B", help="Use only these cameras")] = "",
    first_pose: Annotated[
        Path | None,
        typer.Option(
            help="The first tool's initial pose (TUM); default: first_pose.tum by the rig"
        ),
    ] = None,
    config: ConfigOption = None,
    assignments: AssignmentsOption = None,
) -> None:
    """Track tools in a rig's recorded videos."""
    from endo_nav.tools.rig import read_rig

    settings = parse_settings(config, assignments)
    rig = read_rig(rig_path, [name.strip() for name in views.split(",") if name.strip()])
    from endo_nav.pipeline.tool_navigator import track_tools
    from endo_nav.runtime.process import configure_process, freeze_gc
    from endo_nav.visualization.progress import show_progress

    configure_process()
    default_first_pose = rig_path.with_name("first_pose.tum")
    if first_pose is None and default_first_pose.exists():
        first_pose = default_first_pose
    with show_progress() as update_progress:
        summary = track_tools(
            rig,
            output_directory,
            settings,
            first_pose,
            lambda frame_count, total: update_progress("tracking", frame_count, total),
            install_stop_handlers(),
            on_ready=freeze_gc,
        )
    open_log_file(output_directory)  # only now, after an earlier run's log has been archived
    print(json.dumps(summary, indent=1))
    if not any(summary["frames_tracked"].values()):
        raise NoResultError("no tool was found")
