"""Picks: where named points appear in the source video, as a table `label,time_s,u,v`."""

from dataclasses import dataclass
from pathlib import Path

from endo_nav.io.files import decode_text, prefix_errors, read_small_file
from endo_nav.io.tables import TableRow, read_named_columns
from endo_nav.runtime.errors import InputError

COLUMN_NAMES = ("label", "time_s", "u", "v")
_MAX_PICK_COUNT = 200


@dataclass(frozen=True)
class Pick:
    label: str
    time_s: float  # on the clock of the run's trajectory files
    u: float  # source pixels to the right of the center of the top left pixel
    v: float  # source pixels below it


def _parse_pick(row: TableRow) -> Pick:
    if not row.cells[0]:
        raise InputError(f"line {row.line_number} has no label")
    time_s, u, v = map(row.parse_number, (1, 2, 3), COLUMN_NAMES[1:])
    return Pick(row.cells[0], time_s, u, v)


def read_picks(path: Path) -> list[Pick]:
    content = read_small_file(path)
    with prefix_errors(path):
        rows = read_named_columns(decode_text(content), COLUMN_NAMES, _MAX_PICK_COUNT)
        return [_parse_pick(row) for row in rows]
