import numpy as np

from endo_nav.guidance.state import NO_CT_REASON
from endo_nav.guidance.status import StatusLevel, format_igtl_status, get_banner_status


def test_registered_status_gives_the_predicted_error(update_instruments):
    state = update_instruments(0.0, None)
    status = get_banner_status(state)
    assert (status.level, status.text) == (StatusLevel.OK, "Registered. Predicted error 0.5 mm")
    assert format_igtl_status(state).endswith("drill has no pose (occluded)")


def test_near_and_inside_are_distinguished(update_instruments):
    status = get_banner_status(update_instruments(0.0, 13.25))
    assert (status.level, status.text) == (StatusLevel.ERROR, "NEAR: drill is 1.0 mm from carotid")
    assert get_banner_status(update_instruments(0.1, 11.5)).text.startswith("INSIDE: drill is 0.")


def test_losing_a_tool_keeps_its_alert(update_instruments):
    update_instruments(0.0, 13.25)
    status = get_banner_status(update_instruments(0.1, None))
    assert status.level == StatusLevel.ERROR
    assert status.details == ("drill was last 1.0 mm from carotid", "drill is lost (occluded)")


def test_losing_the_scope_keeps_the_alert(update_instruments):
    update_instruments(0.0, 13.25)
    status = get_banner_status(update_instruments(0.1, None, scope_x_mm=None))
    assert status.text == "NO POSE: the image is dark; drill was last 1.0 mm from carotid"
    assert "light source" in status.advice


def test_lost_tool_is_named_until_it_is_tracked_steadily(update_instruments):
    update_instruments(0.0, 30.0)
    state = update_instruments(0.1, None)
    assert get_banner_status(state).level == StatusLevel.WARN
    assert "drill is lost" in format_igtl_status(state)
    assert "Registered" not in format_igtl_status(state)
    levels = [get_banner_status(update_instruments(n / 10, 30.0)).level for n in range(2, 10)]
    assert (levels[0], levels[-1]) == (StatusLevel.WARN, StatusLevel.OK)


def test_tool_at_a_low_rate_never_gives_an_ok_status(monitor):
    pose = np.eye(4)
    pose[0, 3] = 0.05
    levels = set()
    for frame_index in range(60):
        time_s = frame_index / 30
        monitor.update_scope(time_s, is_tracking=True, T_ct_camera=pose, predicted_tre_mm=0.5)
        if frame_index % 8 == 0:
            monitor.update_tool(time_s, "drill", pose, 0.5)
        if frame_index > 5:
            levels.add(get_banner_status(monitor.get_state(time_s)).level)
    assert levels == {StatusLevel.WARN}


def test_status_without_a_ct_says_what_to_do(monitor):
    monitor.update_scope(0.0, is_tracking=True, reason=NO_CT_REASON)
    status = get_banner_status(monitor.get_state(0.0))
    assert status.text == "Tracking, NOT REGISTERED: no CT was given"
    assert (status.level, status.advice) == (StatusLevel.WARN, "Start with --ct to navigate")
