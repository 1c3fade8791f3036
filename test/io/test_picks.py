import csv

import pytest
from hypothesis import given
from hypothesis import strategies as st

from endo_nav.io.picks import COLUMN_NAMES, Pick, read_picks
from endo_nav.runtime.errors import InputError

labels = st.text('ab1 ,;"#<é', min_size=1).map(str.strip).filter(bool)
numbers = st.floats(0, 4000).map(lambda value: round(value, 4))


@given(st.lists(st.builds(Pick, labels, numbers, numbers, numbers), min_size=1, max_size=5))
def test_picks_round_trip(tmp_path_factory, picks):
    path = tmp_path_factory.getbasetemp() / "picks.csv"
    with path.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([COLUMN_NAMES, *(vars(pick).values() for pick in picks)])
    assert read_picks(path) == picks


def test_spreadsheet_export_with_other_columns_is_read(tmp_path):
    path = tmp_path / "picks.csv"
    path.write_text("U;V;Label;Time_s;Remark\r\n10,5;20;Tip, left;1,25;\r\n", encoding="utf-8-sig")
    assert read_picks(path) == [Pick("Tip, left", 1.25, 10.5, 20)]


@pytest.mark.parametrize(
    ("content", "pattern"),
    [
        ("A,1,2,3\n", "must have a header"),
        ("label,time_s,u,v\n", "it has 0 rows"),
        ("label,time_s,u,v\nA,1,nan,3\n", "line 2: u is 'nan'"),
        ("label,time_s,u,v\nA,1,2\n", "line 2: v is ''"),
        ("label,time_s,u,v\nA,1,5,2,3\n", "line 2 has 5 values"),
        ("label,time_s,u,v\n,1,2,3\n", "line 2 has no label"),
    ],
)
def test_malformed_picks_are_refused(tmp_path, content, pattern):
    (tmp_path / "picks.csv").write_text(content)
    with pytest.raises(InputError, match=pattern):
        read_picks(tmp_path / "picks.csv")
