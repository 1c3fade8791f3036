import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from endo_nav.io.markups import read_fiducials, read_markups
from endo_nav.runtime.errors import InputError

FCSV = (
    "# CoordinateSystem = RAS\n"
    "# columns = id,x,y,z,ow,ox,oy,oz,vis,sel,lock,label,desc,associatedNodeID\n"
    "1,1.5,2,-3,0,0,0,1,1,1,0,Höhle,,\n"
)
TABLE = "label,r,a,s,defined,selected,visible,locked,description\nHöhle,1.5,2,-3,1,1,1,0,\n"
VERTICES = [[0, 0, 0], [20, 0, 0], [20, 5, 0]]


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    return tmp_path_factory.mktemp("markups")


def write_json_markup(path, markup_type, positions):
    points = [
        {"label": f"nerve-{number}", "position": position}
        for number, position in enumerate(positions, 1)
    ]
    markup = {"type": markup_type, "coordinateSystem": "LPS", "controlPoints": points}
    path.write_text(json.dumps({"markups": [markup]}))
    return path


@pytest.mark.parametrize("text", [FCSV, TABLE], ids=["fcsv", "table"])
@given(
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "cp1252"]),
    line_end=st.sampled_from(["\n", "\r\n", "\r", "\n\n"]),
    marks=st.sampled_from([(",", "."), (";", "."), (";", ","), ("\t", ","), (", ", ".")]),
    title=st.sampled_from(["", "Landmarks\n"]),
)
def test_resaved_table_gives_the_same_point(directory, text, encoding, line_end, marks, title):
    text = (title + text).replace(",", marks[0]).replace(".", marks[1]).replace("\n", line_end)
    (path := directory / "points.fcsv").write_bytes(text.encode(encoding))
    (markup,) = read_markups(path)
    assert (markup.label, markup.points.tolist()) == ("Höhle", [[-1.5, -2, -3]])


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (FCSV.replace("# CoordinateSystem = RAS\n", ""), "LPS or RAS"),
        (FCSV.replace("1.5", "1,5"), "line 3 .*decimal points"),
        (TABLE.replace("1.5", "1,5"), "line 2 .*decimal points"),
        (TABLE.replace("1.5", "nan"), "line 2: column r"),
        (TABLE.replace("1.5", "105420"), "line 2: .*5000 mm"),
    ],
)
def test_ambiguous_table_is_refused(tmp_path, text, cause):
    (tmp_path / "a.fcsv").write_text(text)
    with pytest.raises(InputError, match=cause):
        read_markups(tmp_path / "a.fcsv")


def test_valid_utf8_is_not_taken_for_windows_1252(tmp_path):
    text = FCSV.replace("-3", "\N{MINUS SIGN}3").replace("1,1,0,", "1.0,1.0,0.0,")
    (tmp_path / "a.fcsv").write_text(text.replace("Höhle", "Ziel <1>"))
    assert read_markups(tmp_path / "a.fcsv")[0].points.tolist() == [[-1.5, -2, -3]]


def test_undefined_points_are_skipped(tmp_path):
    points = [
        {"label": "a", "position": [1, 2, 3]},
        {"label": "b", "position": "", "positionStatus": "undefined"},
    ]
    markup = {"coordinateSystem": "LPS", "controlPoints": points}
    (tmp_path / "a.mrk.json").write_text(json.dumps({"markups": [markup]}))
    (tmp_path / "a.csv").write_text(TABLE + "b,0,0,0,0,1,1,0,\n")
    assert [markup.label for markup in read_markups(tmp_path / "a.mrk.json")] == ["a"]
    assert [markup.label for markup in read_markups(tmp_path / "a.csv")] == ["Höhle"]


@pytest.mark.parametrize(
    ("markup_type", "indices"),
    [("Line", [0, 1]), ("Curve", [0, 1, 2]), ("ClosedCurve", [0, 1, 2, 0])],
)
def test_lines_and_curves_are_polylines(tmp_path, markup_type, indices):
    positions = VERTICES[: max(indices) + 1]
    path = write_json_markup(tmp_path / "a.mrk.json", markup_type, positions)
    (markup,) = read_markups(path)
    assert markup.label == "nerve"
    assert np.array_equal(markup.points, np.array(VERTICES)[indices])
    assert [fiducial.points[0].tolist() for fiducial in read_fiducials(path)] == positions


@pytest.mark.parametrize("markup_type", ["Plane", "ROI", "Angle"])
def test_unsupported_type_is_refused_by_name(tmp_path, markup_type):
    with pytest.raises(InputError, match=f"type '{markup_type}'"):
        read_markups(write_json_markup(tmp_path / "a.mrk.json", markup_type, VERTICES))
