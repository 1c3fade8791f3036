"""The command that writes a simulated recording."""

from enum import StrEnum
from typing import Annotated

import typer

from endo_nav.cli.options import CtOption, OutputDirectoryOption, SeedOption

app = typer.Typer()


class Side(StrEnum):
    LEFT = "left"
    RIGHT = "right"


@app.command()
def simulate(
    out: OutputDirectoryOption,
    seed: SeedOption = 0,
    seconds: Annotated[float, typer.Option(min=0.1, max=3600)] = 12.0,
    side: Side = Side.RIGHT,
    viewing_angle: Annotated[
        float, typer.Option(min=0, max=120, help="Degrees between shaft and view")
    ] = 0.0,
    height: Annotated[int, typer.Option(min=96, max=2160, help="Of the video, in pixels")] = 432,
    cameras: Annotated[
        int,
        typer.Option(
            min=0, max=8, help="Also film the scope and a pointer from a rig of this many cameras"
        ),
    ] = 0,
    save_depth: Annotated[
        bool, typer.Option("--save-depth", help="Write each frame's true depth")
    ] = False,
    ct: CtOption = None,
    decongestion: Annotated[
        float, typer.Option(min=0, max=2, help="Shrink the mucosa by up to this many mm")
    ] = 0.0,
) -> None:
    """Simulate a nasal endoscopy, with its true poses, depth, wall and CT.

    The patient is random, or that of --ct.
    """
    from endo_nav.pipeline.simulation import write_simulation
    from endo_nav.visualization.progress import show_progress

    with show_progress() as update:
        write_simulation(
            out,
            seed,
            seconds,
            side,
            viewing_angle,
            height,
            cameras,
            save_depth,
            update,
            ct,
            decongestion,
        )
