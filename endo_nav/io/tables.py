"""Rows and numbers of text tables, as programs and spreadsheets in any locale save them."""

import csv
import math
import re
import reprlib
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice

from endo_nav.runtime.errors import InputError

# In order of preference. A comma is late, since it can also be a decimal mark.
_SEPARATORS = ("\t", ";", "|", ",", " ")
_SAMPLE_LINE_COUNT = 30
_MAX_SAMPLE_LENGTH = 1000
_MAX_LINE_LENGTH = 100_000
_MAX_ROW_COUNT = 20_000


@dataclass(frozen=True)
class TableRow:
    """One non-empty row. `cells` are stripped, and trailing empty ones are removed."""

    line_number: int
    cells: list[str]

    @property
    def is_comment(self) -> bool:
        """Whether the row starts with `#`, other than in a spreadsheet's error value."""
        return self.cells[0][:1] == "#" and not re.fullmatch(r"#N/A|#[A-Z/0]+[!?]", self.cells[0])

    def parse_number(self, index: int, column_name: str) -> float:
        """Return cell `index` as a finite number, or raise `InputError` with the line."""
        text = self.cells[index] if index < len(self.cells) else ""
        number = parse_number(text)
        if number is None:
            raise InputError(
                f"line {self.line_number}: {column_name} is {reprlib.repr(text)}, "
                "which is not a finite number"
            )
        return number

    def parse_numbers(self) -> list[float]:
        """Return all cells as finite numbers."""
        return [self.parse_number(index, f"value {index + 1}") for index in range(len(self.cells))]


def parse_number(text: str) -> float | None:
    """Parse a finite number with a decimal point or a decimal comma, or return None."""
    if not text.isascii():
        text = unicodedata.normalize("NFKC", text).replace("\N{MINUS SIGN}", "-")
    try:
        number = float(text.replace(",", "."))
    except ValueError:
        return None
    return number if math.isfinite(number) and "_" not in text else None


def _split_rows(lines: Iterable[str], separator: str) -> Iterator[TableRow]:
    if separator == " ":
        # A spreadsheet keeps such a line in one cell, which it can quote and pad.
        lines = (" ".join(line.strip('",;\n').split()) for line in lines)
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True)
    try:
        for raw_cells in reader:
            cells = [cell.strip() for cell in raw_cells]
            while cells and not cells[-1]:
                cells.pop()
            if cells:
                yield TableRow(reader.line_num, cells)
    except csv.Error as error:
        raise InputError(f"line {reader.line_num} is not a table row: {error}") from error


def _score_separator(separator: str, lines: list[str]) -> int:
    """Count the cells that are numbers, less those that still hold several numbers."""
    score = 0
    for line in lines:
        for row in _split_rows([line], separator):
            for cell in row.cells:
                parts = cell.replace(";", " ").split()
                if parts and all(parse_number(part) is not None for part in parts):
                    score += 1 if len(parts) == 1 else -1
    return score


def iterate_rows(text: str) -> Iterator[TableRow]:
    """Split `text` at the tab, semicolon, bar, comma or space that yields the most numbers."""
    lines = (line[:_MAX_SAMPLE_LENGTH] for line in _iterate_lines(text) if line[0] != "#")
    sample = list(islice((line for line in lines if line.strip()), _SAMPLE_LINE_COUNT))
    separator = max(_SEPARATORS, key=lambda separator: _score_separator(separator, sample))
    return _split_rows(_iterate_lines(text), separator)


def _iterate_lines(text: str) -> Iterator[str]:
    """Yield the lines without a copy of `text`; each ends in one line feed."""
    for match in re.finditer(r"([^\r\n]*)(?:\r*\n|\r|$)", text):
        if len(match[1]) > _MAX_LINE_LENGTH:
            raise InputError(f"a line is over the limit of {_MAX_LINE_LENGTH} characters")
        yield match[1] + "\n"


def read_rows(text: str) -> list[TableRow]:
    """Return the rows of a small table."""
    return _collect_rows(iterate_rows(text))


def _collect_rows(row_iterator: Iterator[TableRow]) -> list[TableRow]:
    rows = list(islice(row_iterator, _MAX_ROW_COUNT + 1))
    if len(rows) > _MAX_ROW_COUNT:
        raise InputError(f"it has over {_MAX_ROW_COUNT} rows")
    return rows


def _split_at_header(text: str, required_names: Sequence[str]) -> tuple[list[str], list[TableRow]]:
    """Return the header's names and the rows below it. The header determines the separator."""
    for separator in _SEPARATORS:
        rows = _split_rows(_iterate_lines(text), separator)
        for row in islice(rows, _SAMPLE_LINE_COUNT):
            names = ["_".join(re.findall(r"[^\W_]+", cell.lower())) for cell in row.cells]
            if set(required_names) <= set(names):
                return names, _collect_rows(rows)
    raise InputError(f"it must have a header with the columns {','.join(required_names)}")


def read_named_columns(
    text: str, column_names: Sequence[str], max_row_count: int, optional_count: int = 0
) -> list[TableRow]:
    """Return the rows below the header, each with one cell for each of column_names.

    The table's columns may be in any order, and others are ignored. The last optional_count of
    column_names may be absent, unless an ignored column holds numbers: it may be a misspelled one.
    """
    names, rows = _split_at_header(text, column_names[: len(column_names) - optional_count])
    # A label may begin with "#", so only a shorter row is a comment.
    rows = [row for row in rows if not row.is_comment or len(row.cells) >= len(column_names)]
    if not 0 < len(rows) <= max_row_count:
        raise InputError(f"it has {len(rows)} rows: give from 1 to {max_row_count}")
    absent_names = [name for name in column_names if name not in names]
    selected_rows = []
    for row in rows:
        if len(row.cells) > len(names):
            raise InputError(
                f"line {row.line_number} has {len(row.cells)} values, and the header has "
                f"{len(names)}: use decimal points, and quote a text that has a separator"
            )
        cells = dict(zip(names, row.cells, strict=False))
        for name, cell in cells.items():
            if absent_names and name not in column_names and parse_number(cell) is not None:
                raise InputError(
                    f"the column {reprlib.repr(name)} holds numbers, and there is no column "
                    f"{absent_names[0]}: rename it, or add an empty {absent_names[0]}"
                )
        selected_cells = [cells.get(name, "") for name in column_names]
        selected_rows.append(TableRow(row.line_number, selected_cells))
    return selected_rows
