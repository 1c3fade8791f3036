"""3D Slicer markups: JSON, FCSV and the control point table. Results are in LPS millimeters."""

import json
import re
import reprlib
import unicodedata
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import numpy as np
from pydantic import BaseModel, BeforeValidator, ConfigDict, ValidationError, model_validator

from endo_nav.io.files import decode_text, prefix_errors, read_small_file
from endo_nav.io.tables import TableRow, parse_number, read_rows
from endo_nav.runtime.arrays import Array
from endo_nav.runtime.errors import InputError

_MAX_FILE_SIZE_MB = 4
_MAX_POINT_COUNT = 2000
_MAX_COORDINATE_MM = 5000
# FCSV files from before Slicer 4.11 write 0 for RAS and 1 for LPS.
_AXIS_SIGNS = {"LPS": (1, 1, 1), "1": (1, 1, 1), "RAS": (-1, -1, 1), "0": (-1, -1, 1)}
_UNITS_MM = {"mm": 1.0, "um": 0.001}
_POLYLINE_TYPES = ("line", "curve", "closedcurve")
_FCSV_COLUMNS = ["id", "x", "y", "z", "ow", "ox", "oy", "oz", "vis", "sel", "lock", "label"]
_FLAG_WORDS = {"": 1, "true": 1, "false": 0}
_FLAG_COLUMNS = ("vis", "sel", "lock", "defined", "selected", "visible", "locked")


@dataclass(frozen=True)
class Markup:
    """A point, `points` (1, 3), or the vertices (n, 3) of a polyline, in LPS millimeters.

    A closed curve repeats its first vertex.
    """

    label: str
    points: Array


@dataclass(frozen=True)
class _ControlPoints:
    """The control points of one markups node; `markup_type` is in lower case."""

    markup_type: str
    name: str
    points: list[Markup]


class _JsonObject(BaseModel):
    """A JSON object whose keys match in any letter case. A null value counts as absent."""

    model_config = ConfigDict(
        alias_generator=lambda name: name.replace("_", ""), coerce_numbers_to_str=True
    )

    @model_validator(mode="before")
    @classmethod
    def normalize_keys(cls, fields: Any) -> Any:
        if not isinstance(fields, dict):
            return fields
        return {key.strip().lower(): value for key, value in fields.items() if value is not None}


class _JsonControlPoint(_JsonObject):
    label: str = ""
    # Slicer writes an empty string for a point that was never placed.
    position: Annotated[list[float], BeforeValidator(lambda value: value or [])] = []
    position_status: str = "defined"


class _JsonMarkup(_JsonObject):
    type: str = "Fiducial"
    name: str = ""
    coordinate_system: str = ""
    # Either a unit or a coded entry: [code, scheme, meaning].
    coordinate_units: str | tuple[str, str, str] = "mm"
    control_points: list[_JsonControlPoint] = []


class _JsonFile(_JsonObject):
    markups: list[_JsonMarkup]


def _make_point(
    label: str, position: list[float], coordinate_system: str, unit: str, location: str
) -> Markup:
    """Convert `position` to LPS millimeters. `location` names the line or the field."""
    signs = _AXIS_SIGNS.get(coordinate_system.strip().upper())
    if signs is None:
        raise InputError(f"the coordinate system is {coordinate_system!r}: it must be LPS or RAS")
    if (unit_mm := _UNITS_MM.get(unit.strip().lower())) is None:
        raise InputError(f"coordinateUnits is {unit!r}: it must be mm or um")
    point = np.array(position, float) * unit_mm
    if point.shape != (3,) or not (np.abs(point) <= _MAX_COORDINATE_MM).all():
        raise InputError(
            f"{location}: the position is {reprlib.repr(position)}, "
            f"but must be three numbers within {_MAX_COORDINATE_MM} mm"
        )
    return Markup(unicodedata.normalize("NFC", label), point[None] * signs)


def _parse_json(text: str) -> list[_ControlPoints]:
    try:
        file = _JsonFile.model_validate(json.loads(text))
    except json.JSONDecodeError as error:
        raise InputError(f"line {error.lineno} is not valid JSON: {error.msg}") from error
    except ValidationError as error:
        problem = error.errors()[0]
        field = ".".join(map(str, problem["loc"])) or "markups"
        raise InputError(f"field '{field}' is not 3D Slicer markups: {problem['msg']}") from error
    except (RecursionError, ValueError) as error:
        raise InputError("the JSON is nested too deeply or holds an oversized number") from error
    nodes = []
    for markup_index, markup in enumerate(file.markups):
        markup_type = markup.type.strip().lower()
        if markup_type not in ("fiducial", *_POLYLINE_TYPES):
            raise InputError(
                f"markups.{markup_index} has the type {markup.type!r}, which is not supported: "
                "use a point list, a line or a curve, or a segmentation for a region"
            )
        units = markup.coordinate_units
        points = [
            _make_point(
                point.label,
                point.position,
                markup.coordinate_system,
                units if isinstance(units, str) else units[0],
                f"markups.{markup_index}.controlPoints.{index}",
            )
            for index, point in enumerate(markup.control_points)
            if point.position_status.strip().lower() == "defined"
        ]
        nodes.append(_ControlPoints(markup_type, markup.name, points))
    return nodes


def _parse_comments(rows: list[TableRow]) -> dict[str, list[str]]:
    """Return the `# name = values` comments. A spreadsheet splits, pads and quotes them."""
    comments = (",".join(row.cells).lstrip("#").partition("=") for row in rows if row.is_comment)
    return {
        name.strip(" ,").lower(): re.findall(r"\w+", values.lower()) for name, _, values in comments
    }


def _find_axis_columns(columns: list[str]) -> str:
    return next((axes for axes in ("lps", "ras", "xyz") if set(axes) <= set(columns)), "")


def _parse_flag(text: str) -> float | None:
    return _FLAG_WORDS.get(text.lower(), parse_number(text))


def _validate_row(row: TableRow, columns: list[str]) -> None:
    """Detect shifted columns, which unquoted decimal commas in a comma-separated file cause."""
    cells = dict(zip(columns, row.cells, strict=False))
    is_valid = all(_parse_flag(cells.get(name, "")) in (0, 1) for name in _FLAG_COLUMNS)
    if "oz" in cells:
        # Slicer has written both a quaternion and an angle with a unit axis.
        orientation = [parse_number(cells.get(name, "")) or 0 for name in ("ow", "ox", "oy", "oz")]
        norms = np.array([np.hypot.reduce(orientation), np.hypot.reduce(orientation[1:])])
        is_valid &= bool(np.abs(norms - 1).min() < 0.01)
    # Newer FCSV files append two flags that the header does not list.
    if not is_valid or ("oz" not in cells and len(row.cells) > len(columns)):
        raise InputError(
            f"line {row.line_number} does not match the columns {','.join(columns)}: "
            "between commas, numbers need decimal points"
        )


def _parse_table(text: str) -> list[_ControlPoints]:
    rows = read_rows(text)
    comments = _parse_comments(rows)
    columns = comments.get("columns", _FCSV_COLUMNS)
    rows = [row for row in rows if not row.is_comment]
    headers = [[cell.lower() for cell in row.cells] for row in rows]
    header = next(filter(_find_axis_columns, headers), None)
    if header is not None:
        columns = header
        first_index = headers.index(header) + 1
        rows = [row for row, cells in zip(rows, headers, strict=True) if cells != header][
            first_index - 1 :
        ]
    if not (axes := _find_axis_columns(columns)):
        raise InputError("the header names no coordinate columns: l,p,s or r,a,s or x,y,z")
    coordinate_system = "".join(comments.get("coordinatesystem", [])) if axes == "xyz" else axes

    points: list[Markup] = []
    for row in rows:
        cells = dict(zip(columns, row.cells, strict=False))
        has_number = any(parse_number(cell) is not None for cell in row.cells)
        is_title = not points and not has_number and row is not rows[-1]
        if is_title or _parse_flag(cells.get("defined", "")) == 0:
            continue
        position = [row.parse_number(columns.index(axis), f"column {axis}") for axis in axes]
        _validate_row(row, columns)
        label = cells.get("label", cells.get("name", ""))
        location = f"line {row.line_number}"
        points.append(_make_point(label, position, coordinate_system, "mm", location))
    return [_ControlPoints("fiducial", "", points)]


def _read_control_points(path: Path) -> list[_ControlPoints]:
    content = read_small_file(path, _MAX_FILE_SIZE_MB)
    with prefix_errors(path):
        text = decode_text(content)
        is_json = path.suffix.lower() == ".json" or text.lstrip().startswith("{")
        nodes = _parse_json(text) if is_json else _parse_table(text)
        point_count = sum(len(node.points) for node in nodes)
        if not 0 < point_count <= _MAX_POINT_COUNT:
            raise InputError(f"it holds {point_count} points: give from 1 to {_MAX_POINT_COUNT}")
    return nodes


def _fill_labels(markups: list[Markup]) -> list[Markup]:
    return [
        Markup(markup.label or f"point {number}", markup.points)
        for number, markup in enumerate(markups, 1)
    ]


def read_markups(path: Path) -> list[Markup]:
    """Read each point of a point list, and each line or curve as one polyline."""
    markups = []
    for node in _read_control_points(path):
        if node.markup_type not in _POLYLINE_TYPES or len(node.points) < 2:
            markups += node.points
            continue
        vertices = [point.points for point in node.points]
        if node.markup_type == "closedcurve":
            vertices.append(vertices[0])
        # Slicer labels the control points of the node NAME as NAME-1, NAME-2 and so on.
        label = node.name or re.sub(r"[-_ ]\d+$", "", node.points[0].label) or "line"
        markups.append(Markup(label, np.concatenate(vertices)))
    return _fill_labels(markups)


def read_fiducials(path: Path) -> list[Markup]:
    """Read every control point as a point of its own, in the file's order."""
    return _fill_labels([point for node in _read_control_points(path) for point in node.points])
