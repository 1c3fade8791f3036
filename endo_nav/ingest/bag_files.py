"""The storage files of a ROS 2 or ROS 1 bag: whole, compressed with zstd, or truncated."""

import shutil
import tempfile
import weakref
from collections import Counter
from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

import zstandard
from mcap.reader import NonSeekingReader
from rosbags.highlevel import AnyReader

from endo_nav.ingest.file_series import list_files, make_natural_sort_key, validate_single_recording
from endo_nav.ingest.messages import load_typestore
from endo_nav.io.files import read_small_file
from endo_nav.io.yaml_files import parse_mapping
from endo_nav.runtime.errors import InputError

_ZSTD_SUFFIXES = (".zstd", ".zst")
_MCAP_MAGIC = b"\x89MCAP0\r\n"
_STORAGE_MAGICS = {".mcap": _MCAP_MAGIC, ".db3": b"SQLite format 3", ".bag": b"#ROSBAG"}
_BAG_SUFFIXES = tuple(name + end for name in _STORAGE_MAGICS for end in ("", *_ZSTD_SUFFIXES))
_ZSTD_MAGIC = b"\x28\xb5\x2f\xfd"
_MAX_MESSAGE_SIZE = 256 * 2**20
_MAX_RECORD_SIZE = 2**30


def _remove_zstd_suffix(path: Path) -> Path:
    return path.with_suffix("") if path.suffix.lower() in _ZSTD_SUFFIXES else path


def _validate_metadata(directory: Path, names: Collection[str]) -> None:
    """Refuse a bag that lacks a file of its metadata.yaml. Unreadable metadata is ignored."""
    try:
        metadata = parse_mapping(read_small_file(directory / "metadata.yaml"))
        paths = list(map(Path, metadata["rosbag2_bagfile_information"]["relative_file_paths"]))
    except (InputError, KeyError, TypeError):
        return
    if missing_names := [
        path.name for path in paths if _remove_zstd_suffix(path).name not in names
    ]:
        raise InputError(f"{directory} is incomplete: {missing_names[0]} is missing")


def list_bag_files(path: Path) -> list[Path]:
    """Return the storage files of a bag in order, or nothing if `path` is not a bag."""
    if not path.is_dir():
        return [path] if path.name.lower().endswith(_BAG_SUFFIXES) else []
    # A recorder that stops while it compresses leaves both files; the plain one is whole.
    files = {
        _remove_zstd_suffix(file): file
        for file in sorted(list_files(path, _BAG_SUFFIXES), key=lambda file: -len(file.name))
    }
    plain_paths = sorted(files, key=make_natural_sort_key)
    _validate_metadata(path, {plain_path.name for plain_path in plain_paths})
    validate_single_recording(plain_paths, "bags")
    return [files[plain_path] for plain_path in plain_paths]


def is_truncated(path: Path) -> bool:
    """Return whether `path` is an MCAP file that lacks its footer."""
    with path.open("rb") as file:
        start = file.read(len(_MCAP_MAGIC))
        file.seek(max(path.stat().st_size - len(_MCAP_MAGIC), 0))
        return start == _MCAP_MAGIC and file.read() != _MCAP_MAGIC


def _decompress_file(path: Path, directory: Path) -> Path:
    plain_path = directory / f"bag{_remove_zstd_suffix(path).suffix.lower()}"
    magic = _STORAGE_MAGICS[plain_path.suffix]
    decompressor = zstandard.ZstdDecompressor()
    with path.open("rb") as file, plain_path.open("wb") as plain_file:
        stream = decompressor.stream_reader(file, read_across_frames=True)
        if stream.read(len(magic)) != magic:
            raise ValueError(f"it does not decompress to a {plain_path.suffix} file")
        plain_file.write(magic)
        shutil.copyfileobj(stream, plain_file)
    return plain_path


def _decompress_message(data: bytes) -> bytes:
    """Undo rosbag2's compression of each message. CDR starts with a zero byte, unlike zstd."""
    if data[: len(_ZSTD_MAGIC)] != _ZSTD_MAGIC:
        return data
    if zstandard.frame_content_size(data) > _MAX_MESSAGE_SIZE:
        raise ValueError(f"a message is over the limit of {_MAX_MESSAGE_SIZE >> 20} MB")
    return zstandard.decompress(data, max_output_size=_MAX_MESSAGE_SIZE)


class BagFile:
    """One open storage file. It is closed when this object is collected."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._reader: AnyReader | None = None
        stack = ExitStack()
        weakref.finalize(self, stack.close)
        with self._report_errors(), ExitStack() as temporary_stack:
            if path.suffix.lower() in _ZSTD_SUFFIXES:
                # The copy is unlinked as soon as it is open, so no video is left if this is killed.
                directory = temporary_stack.enter_context(tempfile.TemporaryDirectory())
                path = _decompress_file(path, Path(directory))
            self.is_truncated = is_truncated(path)
            if self.is_truncated:
                self._file = stack.enter_context(path.open("rb"))
            else:
                reader = AnyReader([path], default_typestore=load_typestore())
                self._reader = stack.enter_context(reader)

    @contextmanager
    def _report_errors(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # rosbags lets the errors of its storage libraries through.
            reason = str(error)[:200] or type(error).__name__
            raise InputError(f"{self._path} is incomplete or not a bag: {reason}") from error

    def _scan_truncated_file(self) -> Iterator[tuple[str, str, int, bytes]]:
        """A truncated file has no index, so it is read from the start until reading fails."""
        self._file.seek(0)
        reader = NonSeekingReader(self._file, record_size_limit=_MAX_RECORD_SIZE)
        with suppress(Exception):
            for schema, channel, message in reader.iter_messages(log_time_order=False):
                yield channel.topic, schema.name if schema else "", message.log_time, message.data

    def count_messages(self) -> Counter[tuple[str, str]]:
        """Return the number of messages for each topic and message type."""
        if self._reader is None:
            return Counter(record[:2] for record in self._scan_truncated_file())
        counts = Counter[tuple[str, str]]()
        for connection in self._reader.connections:
            counts[connection.topic, connection.msgtype] += connection.msgcount
        return +counts

    def iterate_messages(self, topics: Collection[str]) -> Iterator[tuple[str, int, Any]]:
        """Yield the topic, the record time in nanoseconds and the message. Use one at a time."""
        with self._report_errors():
            if self._reader is None:
                for topic, message_type, time_ns, data in self._scan_truncated_file():
                    if topic in topics:
                        data = _decompress_message(data)
                        yield topic, time_ns, load_typestore().deserialize_cdr(data, message_type)
                return
            connections = [each for each in self._reader.connections if each.topic in topics]
            # rosbags takes an empty list to mean all connections.
            for connection, time_ns, data in (
                self._reader.messages(connections) if connections else ()
            ):
                data = _decompress_message(data) if self._reader.is2 else data
                yield connection.topic, time_ns, self._reader.deserialize(data, connection.msgtype)
