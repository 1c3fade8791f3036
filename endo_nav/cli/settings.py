"""The command that prints a settings file."""

from typing import Annotated

import typer

app = typer.Typer()


@app.command("settings")
def print_settings(
    include_options: Annotated[
        bool, typer.Option("--all", help="Include each stage's options")
    ] = False,
) -> None:
    """Print a settings file that holds every default."""
    from endo_nav.config.settings import format_default_settings

    print(format_default_settings(include_options), end="")
