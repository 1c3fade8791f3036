import pytest

from endo_nav.pipeline.frame_log import AppendOnlyFile
from endo_nav.runtime.errors import EndoNavError


def test_unwritable_file_keeps_its_items_and_formats_each_once(tmp_path):
    formatted_items = []

    def format_items(items):
        formatted_items.extend(items)
        return "".join(f"{item}\n" for item in items)

    file = AppendOnlyFile(tmp_path / "absent/items.txt", format_items, "header\n")
    for item in range(3):
        file.add_item(item)
        with pytest.raises(EndoNavError, match="cannot write"):
            file.flush()
    file.path.parent.mkdir()
    file.flush()
    file.add_item(3)
    file.flush()
    assert file.path.read_text() == "header\n0\n1\n2\n3\n"
    assert formatted_items == [0, 1, 2, 3]
