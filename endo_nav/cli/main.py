"""The `endo-nav` program. Each command imports what it needs, so that `--help` is instant."""

import atexit
import gc
import logging
import os
import sys
from enum import StrEnum
from types import TracebackType
from typing import Annotated, Any

import typer

from endo_nav.cli import calibrate, evaluate, inspect, launch, navigate, settings, simulate, train
from endo_nav.cli.options import report_errors
from endo_nav.runtime.logs import configure_logging

logger = logging.getLogger(__name__)

# These pass their arguments on to other programs, and ROS has its own --log-level.
_COMMANDS_WITHOUT_LOG_LEVEL = ("node", "env", "rviz")


class LogLevel(StrEnum):
    DEBUG = "debug"
    INFO = "info"
    WARNING = "warning"
    ERROR = "error"


def _set_log_level(level: LogLevel | None) -> None:
    if level is not None:
        configure_logging(level)


app = typer.Typer(no_args_is_help=True, add_completion=False, rich_markup_mode=None)
for module in (navigate, launch, evaluate, inspect, simulate, train, settings):
    app.add_typer(module.app)
app.add_typer(calibrate.app, name="calibrate")


@app.callback()
def parse_global_options(
    log_level: Annotated[
        LogLevel | None,
        typer.Option(
            case_sensitive=False,
            callback=_set_log_level,
            expose_value=False,
            help="For the terminal (default: warning) and OUT/endo_nav.log (default: info)",
        ),
    ] = None,
) -> None:
    """Real-time navigation for endoscopic surgery. Research software, not a medical device."""


def create_program() -> Any:
    """Return the root command. --log-level is accepted before or after a command's name."""
    program: Any = typer.main.get_command(app)
    commands = list(program.commands.values())
    while commands:
        command = commands.pop()
        if hasattr(command, "commands"):
            commands += command.commands.values()
        elif command.name not in _COMMANDS_WITHOUT_LOG_LEVEL:
            command.params += program.params
    return program


def _log_uncaught_exception(
    _kind: type[BaseException], error: BaseException, _traceback: TracebackType | None
) -> None:
    logger.critical("Internal error", exc_info=error)  # redacted, and kept in the log file


def _skip_final_gc() -> None:
    """Keep the exit from scanning every library's objects several times."""
    if "triton" not in sys.modules:  # torch's training loads it, and it prints uncollected objects
        gc.freeze()


def main() -> None:
    # NumPy and OpenCV read these when they are imported.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # each stage has its own thread
    os.environ.setdefault("NUMPY_MADVISE_HUGEPAGE", "0")  # the map's arrays are mostly untouched
    os.environ.setdefault("OPENCV_LOG_LEVEL", "SILENT")
    gc.set_threshold(1_000_000)  # until freeze_gc: collecting slows the imports by a quarter
    atexit.register(_skip_final_gc)
    configure_logging()
    sys.excepthook = _log_uncaught_exception
    with report_errors():
        create_program()(prog_name="endo-nav")
