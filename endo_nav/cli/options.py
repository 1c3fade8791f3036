"""The options and the error handling that several commands share."""

import logging
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from threading import Event
from typing import TYPE_CHECKING, Annotated

import typer

from endo_nav.runtime.errors import EndoNavError, InputError
from endo_nav.runtime.logs import register_ct_path

if TYPE_CHECKING:
    from endo_nav.config.settings import Settings

logger = logging.getLogger(__name__)


def _register_ct_option(path: Path | None) -> Path | None:
    register_ct_path(path)
    return path


_CT_OPTION = typer.Option(
    callback=_register_ct_option,
    readable=False,  # the check's message would contain the path
    help="The patient's CT: DICOM, NIfTI, NRRD, MetaImage or a surface mesh",
)

InputArgument = Annotated[
    str, typer.Argument(metavar="INPUT", help="A video, image directory, RGB-D directory or bag")
]
RunDirectoryArgument = Annotated[
    Path, typer.Argument(metavar="RUN_DIR", help="The output directory of run or launch")
]
CameraOption = Annotated[
    Path | None, typer.Option(help="The calibration file; default: a bag's CameraInfo")
]
OutputDirectoryOption = Annotated[Path, typer.Option("--out", help="The output directory")]
CtOption = Annotated[Path | None, _CT_OPTION]
RequiredCtOption = Annotated[Path, _CT_OPTION]
WeightsOption = Annotated[Path | None, typer.Option(help="Network weights from adapt or train")]
ResumeOption = Annotated[Path | None, typer.Option(help="A saved map.sqlite to continue from")]
ConfigOption = Annotated[
    Path | None, typer.Option("--config", "--params-file", help="A settings file")
]
AssignmentsOption = Annotated[
    list[str] | None,
    typer.Option("--set", metavar="NAME=VALUE", help="A setting or GROUP.OPTION; may be repeated"),
]
ViewOption = Annotated[bool, typer.Option("--view", help="Show the live views in Rerun")]
NetworkOption = Annotated[
    bool, typer.Option("--network", help="Let other hosts see the topics, patient video included")
]
SeedOption = Annotated[int, typer.Option(min=0, help="Seed of the random anatomy and motion")]


def parse_settings(
    config: Path | None, assignments: list[str] | None, **files: Path | None
) -> "Settings":
    """Return the settings of the `config` file, overridden by `assignments` and then `files`."""
    from endo_nav.config.settings import merge_settings, read_settings

    overrides = {}
    for assignment in assignments or []:
        name, separator, value = assignment.partition("=")
        if not separator:
            raise InputError(f"--set takes NAME=VALUE, not '{assignment}'")
        overrides[name.strip()] = value.strip()
    overrides |= {name: str(path) for name, path in files.items() if path}
    return merge_settings(read_settings(config), overrides)


@contextmanager
def report_errors() -> Iterator[None]:
    """Turn an EndoNavError into one line on stderr and its exit status."""
    try:
        yield
    except EndoNavError as error:
        message = " ".join(str(error).splitlines())
        logger.info("Exit status %d: %s", error.exit_status, message)
        print(f"endo-nav: {message}", file=sys.stderr)
        sys.exit(error.exit_status)


def install_stop_handlers() -> Event:
    """Return an event that SIGINT, SIGTERM and SIGHUP set, so that the results are kept."""
    stop = Event()
    for signal_number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(signal_number, lambda *_: stop.set())
    return stop
