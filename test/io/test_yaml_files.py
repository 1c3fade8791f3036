import pytest

from endo_nav.io.yaml_files import dump_mapping, parse_mapping
from endo_nav.runtime.errors import InputError

NESTED_ALIASES = "a0: &a0 [1, 1]\n" + "".join(
    f"a{level}: &a{level} [{', '.join(f'*a{level - 1}' for _ in range(9))}]\n"
    for level in range(1, 10)
)


def test_aliases_and_exponents_are_read():
    fields = parse_mapping(b"%YAML 1.1\n---\na: &pose {x: 1e-3}\nb: {<<: *pose, y: 2}\n")
    assert fields == {"a": {"x": 0.001}, "b": {"x": 0.001, "y": 2}}
    assert parse_mapping(dump_mapping(fields).encode()) == fields


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (NESTED_ALIASES, r"'a\d' expands"),
        ("&root\nendo_nav: *root", "'endo_nav' contains itself"),
        ("a: " + "[" * 5000, "levels"),
        ("width: " + "9" * 5000, "line 1: 'width'"),
        ("side: left\nside: right", "line 2"),
        ("a: 1\n" * 100_000, "limit"),
    ],
    ids=["aliases", "recursion", "depth", "integer", "duplicate", "size"],
)
def test_unbounded_or_ambiguous_yaml_is_refused(text, cause):
    with pytest.raises(InputError, match=cause):
        parse_mapping(text.encode())
