"""The command that describes an input file."""

from pathlib import Path
from typing import Annotated

import typer

from endo_nav.cli.options import AssignmentsOption, CameraOption, ConfigOption, parse_settings

app = typer.Typer()


@app.command("inspect")
def inspect_file(
    file: Annotated[
        str, typer.Argument(help="A CT, recording, calibration, rig, settings or planning file")
    ],
    camera: CameraOption = None,
    output_path: Annotated[
        Path, typer.Option("--out", help="The PNG of a CT or recording; never overwritten")
    ] = Path("inspect.png"),
    config: ConfigOption = None,
    assignments: AssignmentsOption = None,
) -> None:
    """Show how an input is read, before a procedure depends on it."""
    settings = parse_settings(config, assignments)
    from endo_nav.pipeline.inspection.dispatch import inspect_input

    inspection = inspect_input(file, camera, settings)
    for name, value in inspection.rows:
        # Labels and topic names are users' text, which must not control the terminal.
        print(f"{name:<16}{''.join(each if each.isprintable() else ' ' for each in value)}")
    if inspection.image is not None:
        print(f"{'Image':<16}{inspection.write_image(output_path)}")
