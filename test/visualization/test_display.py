from dataclasses import replace

import numpy as np
import pytest

from endo_nav.geometry.transforms import make_transform
from endo_nav.guidance.state import GuidanceMonitor
from endo_nav.visualization import colors
from endo_nav.visualization.display import GRID_VIEWS, SLICE_VIEW, VIDEO_VIEW, NavigationDisplay
from endo_nav.visualization.panels import format_figure


@pytest.fixture
def display(proximity_monitor, tube_airway):
    return NavigationDisplay(proximity_monitor, tube_airway)


def count_pixels(image, color):
    return np.all(image == color, axis=-1).sum()


def test_regions_are_projected_through_the_lens_model(display, monitor, fisheye_image):
    canvas = display.draw_frame(fisheye_image, monitor.get_state(0.0))
    assert canvas.shape == (1080, 1920, 3)
    x, y = fisheye_image.calibration.project_normalized_points(np.array([[-0.25, 0.25]]))[0]
    assert tuple(canvas[round(y), round(x)]) == colors.TARGET_COLOR
    # Along the row of the principal point, an equidistant lens maps the angle linearly.
    half_angle = np.arcsin(3 / np.hypot(10, 20))
    expected_columns = 520 + 640 * (np.arctan(0.5) + np.array([-half_angle, half_angle]))
    columns = 600 + np.flatnonzero(canvas[550, 600:1080, 1] > 60)
    assert columns[[0, -1]] == pytest.approx(expected_columns, abs=8)


def test_overlay_applies_the_estimated_focal_length(display, monitor, fisheye_image):
    lens = np.array([0, np.log(1.2), 0, 0, 0])
    canvas = display.draw_frame(fisheye_image, replace(monitor.get_state(0.0), lens=lens))
    x, y = fisheye_image.calibration.project_normalized_points(np.array([[-0.3, 0.3]]))[0]
    assert tuple(canvas[round(y), round(x)]) == colors.TARGET_COLOR


def test_source_pixels_are_shown_unchanged(proximity_monitor, monitor, fisheye_image):
    pixels = np.random.default_rng(0).integers(0, 255, (1080, 1080, 3), np.uint8)
    display = NavigationDisplay(proximity_monitor, None)
    canvas = display.draw_frame(replace(fisheye_image, image=pixels), monitor.get_state(0.0))
    assert np.array_equal(canvas[100:300, :1080], pixels[100:300])


def test_nothing_from_the_ct_remains_once_the_pose_is_stale(display, monitor, fisheye_image):
    canvas = display.draw_frame(fisheye_image, monitor.get_state(0.0))
    assert tuple(canvas[1, -1]) == colors.OK_COLOR
    assert all(count_pixels(canvas[view], colors.SCOPE_COLOR) for view in GRID_VIEWS[:3])
    canvas = display.draw_frame(fisheye_image, monitor.get_state(0.2))
    assert tuple(canvas[1, -1]) == colors.ERROR_COLOR
    assert not any(count_pixels(canvas[view], colors.SCOPE_COLOR) for view in GRID_VIEWS[:3])
    for color in (colors.TARGET_COLOR, colors.STRUCTURE_COLORS[0]):
        assert not count_pixels(canvas[VIDEO_VIEW], color)


def test_cached_panels_match_a_new_display(
    display, proximity_monitor, tube_airway, monitor, fisheye_image
):
    states = [GuidanceMonitor(proximity_monitor).get_state(0.0), monitor.get_state(0.0)]
    for T_ct_tip in (make_transform(np.eye(3), np.array([0.008, 0, 0.02])), None):
        monitor.update_tool(0.0, "颈 <b>\0" + "long " * 80, T_ct_tip, 0.8, "occluded")
        states.append(monitor.get_state(0.0))
    for state, image in zip([*states, states[0]], [None, *[fisheye_image] * 4], strict=True):
        expected = NavigationDisplay(proximity_monitor, tube_airway).draw_frame(image, state)
        assert np.array_equal(display.draw_frame(image, state)[SLICE_VIEW], expected[SLICE_VIEW])


def test_number_beside_an_alert_is_the_distance(monitor):
    assert format_figure(monitor.get_state(0.0)) == ("±0.5", "predicted error")
    monitor.update_tool(0.0, "drill", make_transform(np.eye(3), np.array([-3, 3, 10]) / 1000), 0.8)
    assert format_figure(monitor.get_state(0.0)) == ("2.0", "error ±0.8 mm")


def test_status_levels_differ_in_luminance():
    luma = np.array([colors.OK_COLOR, colors.ERROR_COLOR, colors.WARN_COLOR]) @ (0.3, 0.59, 0.11)
    assert np.diff(luma).min() > 30
