import numpy as np
import pytest

from endo_nav.config.options.guidance import GuidanceOptions
from endo_nav.visualization.slice_renderer import PLANES, SLICE_SIZE_PX, MeshSlicer, SliceRenderer


def draw_slice(volume, plane, position_mm, state=None, **options):
    panel = np.zeros((SLICE_SIZE_PX, SLICE_SIZE_PX, 3), np.uint8)
    SliceRenderer(volume, GuidanceOptions(**options)).draw_slice(panel, plane, position_mm, state)
    return panel


@pytest.mark.parametrize("plane", PLANES, ids=lambda plane: plane.name)
def test_letters_match_the_anatomy(tube_airway, plane):
    panel = draw_slice(tube_airway.hounsfield, plane, np.zeros(3))
    bone_mask = panel[60:360, 60:360, 0] == 255
    row, column = np.argwhere(bone_mask).mean(axis=0)
    assert plane.letters[1 if column > 150 else 0] in "LPS"
    assert plane.letters[3 if row > 150 else 2] in "LPS"


@pytest.mark.parametrize("slice_width_mm", [40, 80])
def test_scale_and_window_follow_the_options(tube_airway, slice_width_mm):
    options = {"slice_width_mm": slice_width_mm, "window_hu": 400, "level_hu": 40}
    row = draw_slice(tube_airway.hounsfield, PLANES[2], np.zeros(3), **options)[210, 60:360, 0]
    assert row[0] == 128
    assert np.sum(row < 64) * slice_width_mm / SLICE_SIZE_PX == pytest.approx(9.5, abs=0.8)


def test_error_circle_has_the_radius_of_the_protection_level(tube_airway, monitor):
    monitor.update_scope(0.0, is_tracking=True, T_ct_camera=np.eye(4), predicted_tre_mm=1.5)
    panel = draw_slice(tube_airway.hounsfield, PLANES[2], np.zeros(3), monitor.get_state(0.0))
    offsets_px = np.argwhere(panel[150:270, 150:270, 1] == 255) - 59.5
    assert np.linalg.norm(offsets_px, axis=1).max() * 80 / 420 == pytest.approx(3, abs=0.3)


def test_position_beyond_the_volume_shows_no_anatomy(tube_airway):
    assert not draw_slice(tube_airway.hounsfield, PLANES[2], np.array([0, 0, 90.0]))[100:180].any()


def test_slice_of_a_sphere_is_a_circle(proximity_monitor):
    segments = MeshSlicer(proximity_monitor.regions[0].mesh).intersect_plane(2, 21.5)
    assert len(segments) > 20
    assert segments[..., 2] == pytest.approx(21.5)
    radii_mm = np.linalg.norm(segments[..., :2] - (10, 0), axis=-1)
    assert radii_mm == pytest.approx(np.sqrt(9 - 1.5**2), abs=0.3)
