import pytest

from endo_nav.guidance.state import SCOPE_NAME


def test_alert_of_a_lost_tool_stays_until_its_tip_is_measured_outside_the_limit(update_instruments):
    update_instruments(0.0, 13.0)
    (drill,) = update_instruments(60.0, None).tools
    assert drill.is_missing
    assert [(alert.label, alert.is_stale) for alert in drill.alerts] == [("carotid", True)]
    (drill,) = update_instruments(61.0, 16.8).tools
    assert [alert.is_stale for alert in drill.alerts] == [False]
    assert not update_instruments(61.1, 18.0).list_alerts()


def test_poses_expire(monitor, update_instruments):
    assert list(update_instruments(0.0, 30.0).get_ct_poses()) == ["drill", SCOPE_NAME]
    state = monitor.get_state(0.2)
    assert not state.is_tracking
    assert not state.get_ct_poses()
    assert state.select_focus() is None


def test_tool_is_withdrawn_while_the_scope_has_no_ct_pose(update_instruments):
    assert not update_instruments(0.0, 30.0, scope_x_mm=None).get_ct_poses()


@pytest.mark.parametrize(
    ("drill_x_mm", "scope_x_mm", "expected_label", "expected_position_mm"),
    [
        (30.0, 50.0, "drill tip", (30, 0, 0)),
        (None, 50.0, "Point in view", (50, 0, 10)),
        (30.0, 13.0, "Endoscope tip", (13, 0, 0)),
    ],
)
def test_focus_names_its_source(
    update_instruments, drill_x_mm, scope_x_mm, expected_label, expected_position_mm
):
    focus = update_instruments(0.0, drill_x_mm, scope_x_mm).select_focus()
    assert focus.label == expected_label
    assert focus.position_mm == pytest.approx(expected_position_mm)


def test_only_a_lost_tool_can_be_acknowledged(monitor, update_instruments):
    update_instruments(0.0, 13.0)
    assert monitor.acknowledge_lost_tools(0.0) == []
    assert update_instruments(0.1, None).list_alerts()
    assert monitor.acknowledge_lost_tools(0.1) == ["drill"]
    state = update_instruments(0.2, None)
    assert not state.list_alerts()
    assert not state.tools[0].is_missing
