"""The commands that work on a finished run."""

import json
import math
from pathlib import Path
from typing import Annotated

import typer

from endo_nav.cli.options import (
    AssignmentsOption,
    CameraOption,
    ConfigOption,
    RequiredCtOption,
    RunDirectoryArgument,
    parse_settings,
)
from endo_nav.runtime.errors import NoResultError

app = typer.Typer()

_LANDMARKS_OPTION = typer.Option(help="3D Slicer markups of fiducials in the CT")
_PICKS_OPTION = typer.Option(
    metavar="CSV", help="Where the fiducials are in the video: label,time_s,u,v"
)
SourceCameraOption = Annotated[
    Path | None, typer.Option(help="The calibration for the picks; default: the run's copy")
]


@app.command("register")
def register_run_to_ct(
    run_directory: RunDirectoryArgument,
    ct: RequiredCtOption,
    landmarks: Annotated[Path | None, _LANDMARKS_OPTION] = None,
    picks: Annotated[Path | None, _PICKS_OPTION] = None,
    camera: SourceCameraOption = None,
    aimed_at: Annotated[
        list[float] | None,
        typer.Option(
            metavar="SECONDS", help="When a fiducial was in the centre of the view; once for each"
        ),
    ] = None,
    region: Annotated[
        tuple[float, float, float, float] | None,
        typer.Option(metavar="X Y Z RADIUS", help="A region to register locally, in LPS mm"),
    ] = None,
    config: ConfigOption = None,
    assignments: AssignmentsOption = None,
) -> None:
    """Register a finished run to a CT. The run's saved settings are the defaults."""
    settings = parse_settings(config, assignments, landmarks=landmarks)
    from endo_nav.pipeline.offline_registration import register_run
    from endo_nav.runtime.process import configure_process

    configure_process()
    registration = register_run(run_directory, ct, settings, aimed_at or (), region, picks, camera)
    from endo_nav.pipeline.resection_output import VOLUMES_FILE
    from endo_nav.visualization.report_sections import format_resection_summary

    for note in registration.details["ct_notes"]:
        print(f"Note: {note}")
    if registration.similarity is None:
        raise NoResultError(f"not registered ({registration.state}): {registration.reason}")
    predicted_tre_mm = registration.predict_tre_mm(registration.look_at_point)
    print(f"Registered, with a predicted error of {predicted_tre_mm:.2f} mm")
    if (volumes_path := run_directory / VOLUMES_FILE).exists():
        volumes = json.loads(volumes_path.read_text())
        if volumes["removed_volume_ml"]:
            print(format_resection_summary(volumes))


@app.command("check")
def check_registration(
    run_directory: RunDirectoryArgument,
    landmarks: Annotated[Path, _LANDMARKS_OPTION],
    picks: Annotated[Path, _PICKS_OPTION],
    camera: SourceCameraOption = None,
) -> None:
    """Measure a registered run's error at picked points, beside the predicted error."""
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    from endo_nav.pipeline.registration_check import CHECK_FILE, check_run
    from endo_nav.visualization.report_sections import (
        CHECK_COLUMNS,
        format_check_rows,
        format_check_summary,
    )

    check = check_run(run_directory, landmarks, picks, camera)
    table = Table(*CHECK_COLUMNS, box=None, pad_edge=False)
    for row in format_check_rows(check):
        table.add_row(*map(Text, row))
    Console(width=200).print(table)
    print(format_check_summary(check))
    print(f"The figures are in {run_directory / CHECK_FILE} and in the report")


@app.command("pick")
def pick_fiducials(
    recording: Annotated[
        Path, typer.Argument(metavar="INPUT", help="The video, image directory or bag of the run")
    ],
    landmarks: Annotated[Path, _LANDMARKS_OPTION],
    camera: CameraOption = None,
    output_path: Annotated[Path, typer.Option("--out", help="The page")] = Path("picks.html"),
    start: Annotated[float, typer.Option(min=0, help="Seconds from the first frame")] = 0.0,
    end: Annotated[float, typer.Option(min=0, help="Seconds from the first frame")] = math.inf,
    config: ConfigOption = None,
    assignments: AssignmentsOption = None,
) -> None:
    """Write an offline page on which to click fiducials in the video, for --picks."""
    settings = parse_settings(config, assignments)
    from endo_nav.pipeline.picking import write_pick_page

    frame_count = write_pick_page(recording, camera, landmarks, output_path, settings, start, end)
    print(f"Open {output_path} in a browser. It holds {frame_count} frames of the patient's video")


@app.command("compare")
def compare_surfaces(
    run_directory: RunDirectoryArgument,
    other: Annotated[Path, typer.Argument(help="A CT, or the output directory of another run")],
) -> None:
    """Compare a run's surface and airway cross-sections with a CT or another run."""
    from endo_nav.evaluation.comparison import compare_run
    from endo_nav.runtime.process import configure_process

    configure_process()
    print(json.dumps(compare_run(run_directory, other), indent=1))
    print(f"Tables and plots are in {run_directory / 'compare'}")


@app.command("evaluate")
def evaluate_trajectory(
    run_directory: RunDirectoryArgument,
    reference: Annotated[
        Path, typer.Argument(help="A reference trajectory, or a directory that simulate wrote")
    ],
) -> None:
    """Print a run's errors against a reference."""
    from endo_nav.evaluation.trajectory_metrics import evaluate_run

    print(json.dumps(evaluate_run(run_directory, reference), indent=1))
