"""The calibration commands. Each imports its implementation late, so that --help is fast."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

if TYPE_CHECKING:
    from endo_nav.calibration.boards import Board

app = typer.Typer(
    help="Calibrate a camera, a rig, a tracker, a tool's tip, or the lens on the scope's body.",
    no_args_is_help=True,
)
Recording = Annotated[
    Path, typer.Argument(metavar="INPUT", help="A video, image directory or bag of the board")
]
RigPath = Annotated[
    Path,
    typer.Argument(metavar="RIG_YAML", help="Its cameras' sources are the recordings to use"),
]
BoardSpecification = Annotated[
    str,
    typer.Option(
        "--board",
        help="chessboard:7x6 (inner corners), circles:5x4, asymmetric-circles:3x11 "
        "or charuco:8x6 (squares)",
    ),
]
Spacing = Annotated[float, typer.Option(min=0.1, help="The side of a square, as printed")]
ToolName = Annotated[str, typer.Option("--tool", help="Its name in the rig file")]
OutputPath = Annotated[Path, typer.Option("--out", help="The file to write")]


def _parse_board(specification: str, spacing_mm: float = 10.0) -> "Board":
    from endo_nav.calibration.boards import Board

    return Board.parse_specification(specification, spacing_mm)


@app.command("camera")
def calibrate_camera(source: Recording, board: BoardSpecification, output_path: OutputPath) -> None:
    """Fit pinhole and fisheye models, and write the best as ROS YAML."""
    from endo_nav.pipeline import calibration

    print(calibration.calibrate_camera(source, _parse_board(board), output_path))


@app.command("rig")
def calibrate_rig(
    rig_path: RigPath, board: BoardSpecification, spacing_mm: Spacing, output_path: OutputPath
) -> None:
    """Estimate the poses of the rig's cameras, from a ChArUco board that they saw together."""
    from endo_nav.pipeline import calibration

    print(calibration.calibrate_rig(rig_path, _parse_board(board, spacing_mm), output_path))


@app.command("pivot")
def calibrate_pivot(
    rig_path: RigPath,
    tool_name: ToolName,
    output_path: OutputPath,
    run_directory: Annotated[
        Path | None,
        typer.Option("--run", help="Use the poses that run or launch wrote with this rig file"),
    ] = None,
) -> None:
    """Estimate a tool's tip, from a recording in which the tool pivots about it."""
    from endo_nav.pipeline import calibration

    print(calibration.calibrate_pivot(rig_path, tool_name, output_path, run_directory))


@app.command("tracker")
def calibrate_tracker(
    rig_path: Annotated[Path, typer.Argument(metavar="RIG_YAML", help="It has a tracker section")],
    run_directory: Annotated[
        Path,
        typer.Argument(metavar="RUN", help="The output of run or launch, with it and with a CT"),
    ],
    output_path: OutputPath,
    tool_name: ToolName = "endoscope",
) -> None:
    """Estimate an existing tracker's latency and hand-eye transform, with no board."""
    from endo_nav.pipeline import calibration

    print(calibration.calibrate_tracker(rig_path, tool_name, run_directory, output_path))


@app.command("hand-eye")
def calibrate_hand_eye(
    rig_path: RigPath,
    source: Recording,
    camera: Annotated[Path, typer.Option(help="The scope's calibration")],
    board: BoardSpecification,
    spacing_mm: Spacing,
    output_path: OutputPath,
    tool_name: ToolName = "endoscope",
) -> None:
    """Estimate the endoscope's optical frame on its body, from its view of a ChArUco board."""
    from endo_nav.pipeline import calibration

    print(
        calibration.calibrate_hand_eye(
            rig_path, tool_name, source, camera, _parse_board(board, spacing_mm), output_path
        )
    )


@app.command("board")
def draw_board(output_path: OutputPath, board: BoardSpecification = "charuco:8x6") -> None:
    """Draw a calibration board as a PNG."""
    from endo_nav.pipeline import calibration

    print(calibration.draw_board(_parse_board(board), output_path))
