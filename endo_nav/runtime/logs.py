"""Log handlers for the entry points, and the redaction of credentials and CT paths.

Library code only calls `logging.getLogger(__name__)`. It installs no handler.
"""

import logging
import os
import re
import sys
from collections import deque
from contextlib import suppress
from pathlib import Path

LOG_FILE = "endo_nav.log"
RUN_ID_FILE = ".run_id"

_MAX_BUFFERED_RECORDS = 1000
_FILE_FORMAT = "%(asctime)s %(levelname)s %(name)s: %(message)s"
_CONSOLE_FORMAT = "endo-nav: %(levelname)s: %(message)s"

# One slash also matches, because `Path` collapses "scheme://" to "scheme:/".
_URL_PREFIX = r"\b[A-Za-z][A-Za-z0-9+.-]{1,15}:/{1,2}"
_NOT_A_PORT = r"(?!\d+\b[^\s@]*(?:\s|$))"
# Greedy up to the last "@", because an unescaped password can contain "@", "/", "?" and spaces.
_URL_USER_INFO = re.compile(rf"({_URL_PREFIX})(?:[^\s/:@\[]*:{_NOT_A_PORT}[^@\n]*@)?(?:\S*@)?")
_URL = re.compile(rf"{_URL_PREFIX}\S+")
_URL_PARAMETER_VALUE = re.compile(r"(?<==)[^&\s]*[^&\s:,'\")]")

_ct_paths: set[str] = set()
_package_logger = logging.getLogger("endo_nav")


def register_ct_path(path: str | os.PathLike[str] | None) -> None:
    """Make `redact_text` replace `path`, and any path below it, with "the CT"."""
    if not path:
        return
    given_path = Path(path)
    expanded_path = Path(os.path.expanduser(given_path))  # noqa: PTH111 (Path.expanduser raises)
    spellings = {given_path, expanded_path.absolute(), Path(os.path.realpath(expanded_path))}
    # A bare "ct" identifies nobody, and would match the frame name and the option.
    _ct_paths.update(str(each) for each in spellings if each.name and str(each).lower() != "ct")


def redact_text(text: str) -> str:
    """Remove URL credentials, URL parameter values and registered CT paths from `text`."""
    for path in sorted(_ct_paths, key=len, reverse=True):
        if path in text:
            pattern = rf"(?<![\w/.-]){re.escape(path)}(?:/\S*[^\s:,'\")])?(?![\w-]|\.\w)"
            text = re.sub(pattern, "the CT", text)
    text = _URL_USER_INFO.sub(r"\1", text)
    return _URL.sub(lambda url: _URL_PARAMETER_VALUE.sub("***", url.group()), text)


class RedactionFilter(logging.Filter):
    """Applies `redact_text` to each record's message, including its traceback."""

    def filter(self, record: logging.LogRecord) -> bool:
        record.msg = redact_text(logging.Formatter().format(record))
        record.args = None
        record.exc_info = None
        record.exc_text = None
        record.stack_info = None
        return True


class _StderrHandler(logging.Handler):
    """Looks up `sys.stderr` for each record, because a progress bar replaces it."""

    def emit(self, record: logging.LogRecord) -> None:
        with suppress(OSError):
            print(self.format(record), file=sys.stderr)


class _LogFileHandler(logging.Handler):
    """Appends to the log file of a run, and buffers records while that is not possible.

    The file is opened for each write, so several processes can share it and it can be archived.
    """

    def __init__(self) -> None:
        super().__init__()
        self.directory: Path | None = None
        self.run_id = ""
        self._lines: deque[str] = deque(maxlen=_MAX_BUFFERED_RECORDS)

    def emit(self, record: logging.LogRecord) -> None:
        self._lines.append(self.format(record) + "\n")
        self.flush()

    def flush(self) -> None:
        assert self.lock is not None
        # A full disk must not stop navigation: the lines stay buffered.
        with self.lock, suppress(OSError):
            if self.directory is None or not self._lines:
                return
            if self.run_id and (self.directory / RUN_ID_FILE).read_text() != self.run_id:
                return
            self.run_id = ""
            path = self.directory / LOG_FILE
            with path.open("a", encoding="utf-8", errors="backslashreplace") as file:
                file.writelines(self._lines)
            self._lines.clear()


_file_handler = _LogFileHandler()


def configure_logging(
    level: str | None = None, console_handler: logging.Handler | None = None
) -> None:
    """Install the console and file handlers. Only entry points call this.

    `level` applies to both handlers. Until one is given, the console shows WARNING and the file
    INFO. `console_handler` replaces the handler that writes to stderr.
    """
    if console_handler is None:
        console_handler = _StderrHandler()
        console_handler.setFormatter(logging.Formatter(_CONSOLE_FORMAT))
    if level is not None:
        _file_handler.setLevel(level.upper())
    console_handler.setLevel(_file_handler.level or logging.WARNING)
    _file_handler.setFormatter(logging.Formatter(_FILE_FORMAT))
    _package_logger.setLevel(_file_handler.level or logging.INFO)
    _package_logger.propagate = False
    _package_logger.handlers = [console_handler, _file_handler]
    for handler in _package_logger.handlers:
        handler.filters = [RedactionFilter()]


def open_log_file(output_directory: Path | None, run_id: str = "") -> None:
    """Append the buffered and all later records to the log file in `output_directory`.

    With a `run_id`, records stay buffered until the directory belongs to that run, so that they
    are not mixed with an earlier run's log. None closes the file.
    """
    _file_handler.directory = output_directory
    _file_handler.run_id = run_id
    _file_handler.flush()
