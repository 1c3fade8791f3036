"""The saved map: an SQLite table of NumPy archives, with one row per (kind, number).

A save is one transaction, and writes only the rows that changed. Kinds and array keys are part of
the format. Record fields are matched by position: they may be renamed or appended, not reordered.
"""

import io
import sqlite3
import zlib
from collections.abc import Iterator, Mapping
from contextlib import closing
from itertools import chain, product
from pathlib import Path
from threading import Lock

import numpy as np

from endo_nav.geometry.frames import DepthMap
from endo_nav.io.files import serialize_arrays
from endo_nav.runtime.arrays import Array
from endo_nav.runtime.errors import EndoNavError, InputError
from endo_nav.tracking.atlas import (
    CULLED_KEYFRAME,
    KEYFRAME_STATE,
    LANDMARK,
    OBSERVATION,
    Atlas,
    Keyframe,
)
from endo_nav.tracking.trajectory_store import FRAME_RECORD, MAX_PENDING_FRAMES

# Format 2 adds the kinds "atlas", "carved" and "culled", and each keyframe's recording_index. It
# stores descriptors with the observations, since culling renumbers the landmarks of both.
FORMAT_VERSION = 2
_APPLICATION_ID = 0x454E4156
_RECORDS_PER_PAGE = 2048
_KEYFRAME_KINDS = ("keyframe", "sightings", "carved")  # Their rows are numbered by keyframe ID.
_CREATE_TABLE = (
    "CREATE TABLE IF NOT EXISTS parts "
    "(kind TEXT, number INTEGER, arrays BLOB, PRIMARY KEY (kind, number))"
)

type _Row = tuple[str, int, bytes]


class MapStore:
    """Saves successive states of one atlas to path. Any thread may call save_map."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._saved_keyframes: dict[int, Keyframe] = {}
        self._saved_culled_keyframes: Array | None = None
        self._saved_frame_count = 0
        self._saved_checksums: dict[tuple[str, int], int] = {}
        self._saved_masks: dict[int, Array] = {}
        self._lock = Lock()

    def save_map(self, atlas: Atlas, frame_records: Array) -> None:
        with self._lock:
            self._save_changes(atlas, frame_records)

    def _save_changes(self, atlas: Atlas, frame_records: Array) -> None:
        has_culled = atlas.culled_keyframes is not self._saved_culled_keyframes
        final_frame_count = min(self._saved_frame_count, len(frame_records)) - MAX_PENDING_FRAMES
        # Each table's records, and the first one that can have changed since the last save.
        tables = {
            "views": (atlas.keyframe_states, 0),
            "landmarks": (atlas.landmarks, 0),
            "history": (frame_records, max(final_frame_count, 0)),
            "culled": (atlas.culled_keyframes, 0 if has_culled else len(atlas.culled_keyframes)),
        }
        pages = {
            (kind, page): records[page * _RECORDS_PER_PAGE : (page + 1) * _RECORDS_PER_PAGE]
            for kind, (records, start) in tables.items()
            for page in range(start // _RECORDS_PER_PAGE, len(records) // _RECORDS_PER_PAGE + 1)
        }
        checksums = {key: zlib.crc32(page.view(np.uint8).data) for key, page in pages.items()}
        row_counts = {kind: page_index + 1 for kind, page_index in pages}
        row_counts |= dict.fromkeys(_KEYFRAME_KINDS, atlas.created_keyframe_count)
        keyframes = dict(zip(atlas.keyframe_ids.tolist(), atlas.keyframes, strict=True))
        # Fusion adds masks on its own thread, also for keyframes that are newer than atlas.
        masks = {key: mask for key, mask in atlas.carved_masks.copy().items() if key in keyframes}
        counters = serialize_arrays(
            loop_closure_count=np.array(atlas.loop_closure_count),
            large_correction_count=np.array(atlas.large_correction_count),
        )
        page_rows = (
            (*key, serialize_arrays(records=page))
            for key, page in pages.items()
            if self._saved_checksums.get(key) != checksums[key]
        )
        mask_rows = (
            ("carved", key, serialize_arrays(index=np.array(key), bits=np.packbits(mask)))
            for key, mask in masks.items()
            if self._saved_masks.get(key) is not mask
        )
        keyframe_rows = self._serialize_keyframes(atlas, keyframes)
        rows = chain([("atlas", 0, counters)], page_rows, mask_rows, keyframe_rows)
        culled_ids = atlas.culled_keyframes["keyframe_id"].tolist() if has_culled else []
        self._write_rows(rows, row_counts, culled_ids)
        self._saved_masks = masks
        self._saved_keyframes = keyframes
        self._saved_checksums = checksums
        self._saved_culled_keyframes = atlas.culled_keyframes
        self._saved_frame_count = len(frame_records)

    def _write_rows(
        self, rows: Iterator[_Row], row_counts: dict[str, int], culled_ids: list[int]
    ) -> None:
        """Truncate each kind to its row count, delete culled rows and write rows, atomically."""
        try:
            with closing(sqlite3.connect(self.path, isolation_level=None)) as database:
                database.execute("BEGIN")
                database.execute(f"PRAGMA application_id = {_APPLICATION_ID}")
                database.execute(f"PRAGMA user_version = {FORMAT_VERSION}")
                database.execute(_CREATE_TABLE)
                database.executemany(
                    "DELETE FROM parts WHERE kind = ? AND number >= ?", row_counts.items()
                )
                database.executemany(
                    "DELETE FROM parts WHERE kind = ? AND number = ?",
                    product(_KEYFRAME_KINDS, culled_ids),
                )
                database.executemany("INSERT OR REPLACE INTO parts VALUES (?, ?, ?)", rows)
                database.execute("COMMIT")
        except sqlite3.Error as error:
            raise EndoNavError(f"cannot save the map to {self.path}: {error}") from error

    def _serialize_keyframes(self, atlas: Atlas, keyframes: dict[int, Keyframe]) -> Iterator[_Row]:
        """Yield the changed rows. Keyframes are immutable, so identity shows a change."""
        for index, (keyframe_id, keyframe) in enumerate(keyframes.items()):
            saved = self._saved_keyframes.get(keyframe_id)
            if saved is None or saved.observations is not keyframe.observations:
                content = serialize_arrays(
                    records=keyframe.observations,
                    described=keyframe.descriptor_landmark_ids,
                    descriptors=keyframe.descriptors,
                )
                yield "sightings", keyframe_id, content
            if saved is None or saved.depth_map is not keyframe.depth_map:
                content = serialize_arrays(
                    stamp_ns=np.array(keyframe.stamp_ns),
                    recording_index=np.array(keyframe.recording_index),
                    depth=keyframe.depth_map.depth,
                    sigma=keyframe.depth_map.sigma,
                    colour=keyframe.color_image,
                    pattern=atlas.band_pass_images[index],
                    signature=atlas.global_descriptors[index],
                )
                yield "keyframe", keyframe_id, content


def load_map(path: Path, include_keyframe_data: bool = True) -> tuple[Atlas, Array]:
    """Return the atlas, and the FRAME_RECORD of each tracked frame.

    Keyframes that are added to the atlas belong to a new recording. Without include_keyframe_data,
    which is most of the time and memory, a keyframe has only its stamp and recording index.
    """
    try:
        # Write access lets SQLite roll back a save that a crash interrupted.
        with closing(sqlite3.connect(f"{path.resolve().as_uri()}?mode=rw", uri=True)) as database:
            if database.execute("PRAGMA application_id").fetchone()[0] != _APPLICATION_ID:
                raise InputError(f"{path} is not a saved endo_nav map")
            version = database.execute("PRAGMA user_version").fetchone()[0]
            if not 1 <= version <= FORMAT_VERSION:
                raise InputError(
                    f"{path} has map format {version}, "
                    f"and this release reads formats up to {FORMAT_VERSION}"
                )
            atlas = _read_atlas(database, include_keyframe_data)
            return atlas, _read_table(database, "history", FRAME_RECORD)
    except InputError:
        raise
    except Exception as error:  # SQLite, zipfile and NumPy each raise their own types
        raise InputError(f"{path} is missing, damaged or not a saved map: {error}") from error


def _read_rows(database: sqlite3.Connection, kind: str) -> Iterator[Mapping[str, Array]]:
    """Each array is parsed when it is accessed."""
    query = "SELECT arrays FROM parts WHERE kind = ? ORDER BY number"
    for (content,) in database.execute(query, (kind,)):
        yield np.load(io.BytesIO(content))


def _convert_records(stored: Array, dtype: np.dtype[np.void]) -> Array:
    """Copy the fields by position. Trailing fields that the file does not have are zero."""
    records = np.zeros(len(stored), dtype)
    stored_names = stored.dtype.names or ()
    names = (dtype.names or ())[: len(stored_names)]
    for name, stored_name in zip(names, stored_names, strict=True):
        records[name] = stored[stored_name]
    return records


def _read_table(database: sqlite3.Connection, kind: str, dtype: np.dtype[np.void]) -> Array:
    pages = [row["records"] for row in _read_rows(database, kind)]
    return _convert_records(np.concatenate(pages or [np.zeros(0, dtype)]), dtype)


def _read_recording_index(row: Mapping[str, Array], earlier_keyframes: list[Keyframe]) -> int:
    """Format 1 does not store the index, so a new recording is inferred from a decreasing stamp."""
    if "recording_index" in row:
        return int(row["recording_index"])
    if not earlier_keyframes:
        return 0
    previous = earlier_keyframes[-1]
    return previous.recording_index + int(row["stamp_ns"] < previous.stamp_ns)


def _read_atlas(database: sqlite3.Connection, include_keyframe_data: bool) -> Atlas:
    atlas = Atlas.make_empty(len(next(_read_rows(database, "keyframe"))["pattern"]))
    atlas.keyframe_states = _read_table(database, "views", KEYFRAME_STATE)
    atlas.landmarks = _read_table(database, "landmarks", LANDMARK)
    atlas.culled_keyframes = _read_table(database, "culled", CULLED_KEYFRAME)
    if include_keyframe_data:
        _read_keyframes(database, atlas)
    else:
        empty = np.zeros((0, 0))
        depth_map = DepthMap(empty, empty, atlas.get_camera(0))
        for row in _read_rows(database, "keyframe"):
            keyframe = Keyframe(
                int(row["stamp_ns"]),
                depth_map,
                empty,
                np.zeros(0, OBSERVATION),
                recording_index=_read_recording_index(row, atlas.keyframes),
            )
            atlas.keyframes.append(keyframe)
    atlas.recording_index = 1 + max(keyframe.recording_index for keyframe in atlas.keyframes)
    for row in _read_rows(database, "atlas"):
        atlas.loop_closure_count = int(row["loop_closure_count"])
        atlas.large_correction_count = int(row["large_correction_count"])
    return atlas


def _read_keyframes(database: sqlite3.Connection, atlas: Atlas) -> None:
    rows = zip(_read_rows(database, "keyframe"), _read_rows(database, "sightings"), strict=True)
    for index, (keyframe_row, observation_row) in enumerate(rows):
        row = {**keyframe_row, **observation_row}
        camera = atlas.get_camera(index).resize_to(len(row["depth"]))
        is_metric = bool(atlas.keyframe_states["metric"][index])
        keyframe = Keyframe(
            stamp_ns=int(row["stamp_ns"]),
            depth_map=DepthMap(row["depth"], row["sigma"], camera, is_metric),
            color_image=row["colour"],
            observations=_convert_records(row["records"], OBSERVATION),
            descriptor_landmark_ids=row["described"],
            descriptors=row["descriptors"],
            recording_index=_read_recording_index(row, atlas.keyframes),
        )
        atlas.append_keyframe(keyframe, row["pattern"])
        atlas.global_descriptors[index] = row["signature"]
    keyframes = dict(zip(atlas.keyframe_ids.tolist(), atlas.keyframes, strict=True))
    for mask_row in _read_rows(database, "carved"):
        depth = keyframes[int(mask_row["index"])].depth_map.depth
        bits = np.unpackbits(mask_row["bits"], count=depth.size)
        atlas.carved_masks[int(mask_row["index"])] = bits.reshape(depth.shape).astype(bool)
