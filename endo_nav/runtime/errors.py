"""The exceptions that users see as one line, with the exit status of each."""

from endo_nav.runtime.logs import redact_text


class EndoNavError(Exception):
    """The base class. Its message never contains URL credentials or a registered CT path."""

    exit_status = 1

    def __init__(self, message: str = "") -> None:
        super().__init__(redact_text(message))


class InputError(EndoNavError):
    """A file, setting or device cannot be used."""

    exit_status = 2


class NoResultError(EndoNavError):
    """The input was read, but gave no reliable result."""

    exit_status = 3
