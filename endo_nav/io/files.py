"""Atomic writes, size-limited reads and text decoding."""

import io
import json
import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

import charset_normalizer
import numpy as np

from endo_nav.runtime.arrays import Array
from endo_nav.runtime.errors import EndoNavError, InputError

_TEXT_ENCODINGS = ["utf_8", "utf_16", "utf_32", "cp1252"]


def write_atomically(path: Path, content: bytes | str, durable: bool = True) -> None:
    """Replace `path` with `content`, or leave it unchanged. `durable` waits for the disk."""
    temporary_path = path.with_name(f".{path.name}.partial")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with temporary_path.open("wb") as file:
            file.write(content.encode() if isinstance(content, str) else content)
            if durable:
                file.flush()
                os.fsync(file.fileno())
        temporary_path.replace(path)
    except OSError as error:
        if temporary_path.exists():
            temporary_path.unlink()
        raise EndoNavError(f"cannot write {path}: {error.strerror}") from error


def read_small_file(path: Path, limit_mb: float = 16) -> bytes:
    """Read at most `limit_mb`, so that a video given by mistake is not loaded into memory."""
    limit_bytes = int(limit_mb * 2**20)
    try:
        with path.open("rb") as file:
            is_oversized = os.fstat(file.fileno()).st_size > limit_bytes
            content = b"" if is_oversized else file.read(limit_bytes + 1)
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from error
    if is_oversized or len(content) > limit_bytes:
        raise InputError(f"{path} is over the limit of {limit_mb:g} MB for this kind of file")
    return content


@contextmanager
def prefix_errors(prefix: object) -> Iterator[None]:
    """Put `prefix`, usually a path, in front of the message of an `InputError`."""
    try:
        yield
    except InputError as error:
        raise InputError(f"{prefix}: {error}") from error


@contextmanager
def capture_native_stderr() -> Iterator[IO[bytes]]:
    """Redirect file descriptor 2 to a temporary file, for C libraries that print their errors.

    This affects every thread, so it is for short calls only.
    """
    with tempfile.TemporaryFile(buffering=0) as file:
        original_descriptor = os.dup(2)
        os.dup2(file.fileno(), 2)
        try:
            yield file
        finally:
            os.dup2(original_descriptor, 2)
            os.close(original_descriptor)


def serialize_arrays(**arrays: Array) -> bytes:
    """Return the content of an .npz file."""
    buffer = io.BytesIO()
    np.savez(buffer, **arrays)  # type: ignore[arg-type]
    return buffer.getvalue()


def write_arrays(path: Path, **arrays: Array) -> None:
    write_atomically(path, serialize_arrays(**arrays), durable=False)


def write_json(path: Path, fields: dict[str, Any]) -> None:
    write_atomically(path, json.dumps(fields, indent=1) + "\n")


def decode_text(content: bytes) -> str:
    """Decode UTF-8, UTF-16 or UTF-32 with a byte order mark, or Windows-1252."""
    matches = charset_normalizer.from_bytes(content, threshold=1.0, cp_isolation=_TEXT_ENCODINGS)
    # Its ranking can prefer Windows-1252 for valid UTF-8, which would garble labels.
    match = min(matches, key=lambda match: "utf_8" not in match.could_be_from_charset, default=None)
    if match is None:
        raise InputError("it is not text in UTF-8, UTF-16 or Windows-1252")
    return str(match)
