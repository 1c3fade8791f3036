from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from endo_nav.config.settings import (
    Settings,
    flatten_settings,
    format_default_settings,
    format_run_settings,
    get_setting_descriptions,
    merge_settings,
    read_settings,
    validate_settings,
)
from endo_nav.runtime.errors import InputError

DEFAULT_FILE = Path(__file__).parents[2] / "config" / "default.yaml"


@pytest.fixture
def read_text(tmp_path):
    def read_settings_text(text, **overrides):
        (tmp_path / "settings.yaml").write_text(text)
        return read_settings(tmp_path / "settings.yaml", **overrides)

    return read_settings_text


def test_default_file_matches_the_code():
    assert DEFAULT_FILE.read_text() == format_default_settings()
    assert read_settings(str(DEFAULT_FILE)) == Settings()


def test_every_option_is_described_and_reachable_by_its_dotted_name(read_text):
    values = flatten_settings(Settings())
    assert all(get_setting_descriptions()[name] for name in values)
    assert validate_settings({name: str(value) for name, value in values.items()}) == Settings()
    assert read_text(format_default_settings(include_options=True)) == Settings()


@pytest.mark.parametrize(
    "text",
    [
        "scheduling.fusion_interval_s: 2\nside: left",
        "scheduling:\n  fusion_interval_s: 2\nside: left\ntracking:",
        "Scheduling:\n  Fusion Interval s: '2'\nSIDE: ' Left'",
        "/**:\n  ros__parameters:\n    side: left\n    scheduling:\n      fusion_interval_s: 2",
        "registration:\n  ros__parameters:\n    side: left\n    scheduling.fusion_interval_s: 2",
        "room:\n  mapping:\n    ros__parameters: {side: left, use_sim_time: true}\n"
        "  view:\n    ros__parameters: {side: left, scheduling: {fusion_interval_s: 2}}",
    ],
)
def test_options_are_read_from_plain_and_ros_parameter_files(read_text, text):
    changes = flatten_settings(read_text(text), exclude_defaults=True)
    assert changes == {"side": "left", "scheduling.fusion_interval_s": 2.0}


def test_an_override_keeps_the_other_options_of_its_group(read_text):
    text = "scheduling: {fusion_interval_s: 2, fusion_delay_frames: 5}"
    options = read_text(text, **{"scheduling.fusion_delay_frames": "7"}).scheduling
    assert (options.fusion_interval_s, options.fusion_delay_frames) == (2, 7)


def test_only_explicit_values_override_the_defaults():
    defaults = Settings(side="left", viewing_angle=70)
    merged = merge_settings(defaults, read_settings(viewing_angle=0))
    assert (merged.side, merged.viewing_angle) == ("left", 0)


def test_run_settings_hold_no_file_path(read_text):
    changes = {"side": "left", "scheduling.fusion_interval_s": 2}
    text = format_run_settings(read_settings(targets=Path("Doe_Jane/targets.json"), **changes))
    assert "Doe_Jane" not in text
    assert read_text(text) == read_settings(**changes)


def format_nested_aliases(template):
    lines = ["a0: &a0 {side: left}"]
    for level in range(1, 10):
        entries = ", ".join(f"k{index}: *a{level - 1}" for index in range(9))
        lines.append(f"a{level}: &a{level} {{{entries}}}")
    return "\n".join([*lines, template])


@pytest.mark.parametrize(
    ("text", "expected_message"),
    [
        ("sid: left", "did you mean 'side'"),
        ("fusion_interval_s: 2", "did you mean 'scheduling.fusion_interval_s'"),
        ("scheduling: {fusion_interval: 2}", "did you mean 'scheduling.fusion_interval_s'"),
        ("scheduling: 2", "'scheduling' is a group"),
        ("scheduling: {fusion_interval_s: -1}", "'scheduling.fusion_interval_s' is -1.*than 0"),
        ("warn_within_mm: 2,5", "'warn_within_mm' is '2,5'"),
        ("side: [left]", r"'side' is \['left'\]"),
        ("a: {side: left}\nb: {side: right}", "'side' is given two different values"),
        ("weights: ~no_such_user/weights", "'weights'.*user does not exist"),
        ("a: &a {b: *a}", "settings.yaml"),
        (format_nested_aliases("side: *a9"), "settings.yaml"),
    ],
)
def test_invalid_file_is_refused_with_its_cause(read_text, text, expected_message):
    with pytest.raises(InputError, match=expected_message):
        read_text(text)


@given(
    st.sampled_from(sorted(get_setting_descriptions())) | st.text(),
    st.text() | st.floats() | st.integers() | st.lists(st.integers()) | st.booleans(),
)
def test_any_assignment_is_accepted_or_named_in_an_input_error(name, value):
    try:
        assert isinstance(validate_settings({name: value}), Settings)
    except InputError as error:
        assert "setting" in str(error) or "group" in str(error)
