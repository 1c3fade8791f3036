"""Access to DICOM files in a directory or a zip archive. Nothing is extracted to disk."""

import logging
import warnings
import zipfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import islice
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any

from endo_nav.runtime.errors import InputError

if TYPE_CHECKING:
    from pydicom import Dataset

type FileOpener = Callable[[], IO[bytes]]

_MAX_FILE_COUNT = 20_000
_PREAMBLE_SIZE = 128
# pydicom's warnings and log records quote attribute values, which can identify the patient.
warnings.filterwarnings("ignore", module="pydicom")
logging.getLogger("pydicom").disabled = True
logging.getLogger("pydicom").propagate = False


def has_dicom_preamble(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(_PREAMBLE_SIZE + 4)[_PREAMBLE_SIZE:] == b"DICM"


def _limit_file_count(openers: Iterator[FileOpener], truncate: bool) -> list[FileOpener]:
    limited_openers = list(islice(openers, _MAX_FILE_COUNT + 1))
    if len(limited_openers) > _MAX_FILE_COUNT and not truncate:
        raise InputError(f"it holds over {_MAX_FILE_COUNT} files: give the files of one study")
    return limited_openers


def _open_binary(path: Path) -> IO[bytes]:
    return path.open("rb")


def _raise_error(error: OSError) -> None:
    raise error


def _iterate_directory(directory: Path) -> Iterator[FileOpener]:
    """Yield every file. An unreadable subdirectory is an error, since it could hold slices."""
    for parent, directory_names, file_names in directory.walk(on_error=_raise_error):
        # These are the file system's own, and are often unreadable on removable media.
        directory_names[:] = sorted(
            name for name in directory_names if name != "lost+found" and name[0] != "."
        )
        paths = (parent / name for name in sorted(file_names))
        yield from (partial(_open_binary, path) for path in paths if path.is_file())


@contextmanager
def open_dicom_files(path: Path, truncate: bool = False) -> Iterator[list[FileOpener]]:
    """Provide an opener for each file of a directory, a DICOMDIR's directory or a zip archive.

    Too many files raise `InputError`, unless `truncate` asks for a sample of them.
    """
    if path.is_dir() or path.name.upper() == "DICOMDIR":
        yield _limit_file_count(
            _iterate_directory(path if path.is_dir() else path.parent), truncate
        )
    elif has_dicom_preamble(path) or not zipfile.is_zipfile(path):
        yield [partial(_open_binary, path)]
    else:
        try:
            archive = zipfile.ZipFile(path)
        except (zipfile.BadZipFile, NotImplementedError, ValueError):
            raise InputError("the zip archive is incomplete or damaged") from None
        with archive:
            members = sorted(archive.infolist(), key=lambda member: member.filename)
            if any(member.flag_bits & 1 for member in members):
                raise InputError("the zip archive is encrypted: extract it first")
            openers = (partial(archive.open, member) for member in members if not member.is_dir())
            yield _limit_file_count(openers, truncate)


def read_dataset(file: IO[bytes], stop_before_pixels: bool) -> "Dataset | None":
    """Read a DICOM file, with or without its preamble. Return None for any other file."""
    import pydicom

    start = file.read(_PREAMBLE_SIZE + 4)
    # Without a preamble, the first attribute is in group 0002 or 0008.
    if start[_PREAMBLE_SIZE:] != b"DICM" and start[:2] not in (b"\x02\x00", b"\x08\x00"):
        return None
    file.seek(0)
    dataset = pydicom.dcmread(file, stop_before_pixels=stop_before_pixels, force=True)  # type: ignore[arg-type]
    if "TransferSyntaxUID" not in dataset.file_meta:
        dataset.file_meta.TransferSyntaxUID = pydicom.uid.ImplicitVRLittleEndian
    return dataset


def get_decoder_options(dataset: "Dataset") -> dict[str, Any]:
    """Prefer Pillow and pydicom's own decoder: GDCM can abort the process on damaged data."""
    from pydicom import uid

    plugins = {
        uid.JPEGBaseline8Bit: "pillow",
        uid.JPEG2000: "pillow",
        uid.JPEG2000Lossless: "pillow",
        uid.RLELossless: "pydicom",
    }
    return {"decoding_plugin": plugins.get(dataset.file_meta.TransferSyntaxUID, "")}
