import numpy as np
import pytest

from endo_nav.config.options.registration import DEFAULT_OPTIONS
from endo_nav.geometry.transforms import convert_rotvec_to_pose, make_similarity, transform_points
from endo_nav.geometry.voxel_grid import VoxelGrid
from endo_nav.io.markups import Markup
from endo_nav.registration.fiducials import make_fiducial_matches
from endo_nav.registration.paired_point import register_paired_points

HALF_EXTENTS_MM = np.array([18.0, 12, 8])
S_MAP_CT = make_similarity(convert_rotvec_to_pose(np.arange(6.0)), 0.002)
FIDUCIALS_MM = np.array([[18, 3, 2], [-18, -6, 0], [4, 12, -3], [9, -12, 5], [-5, 2, 8.0]])


def register_in_box(marking_errors_mm, surface_noise_mm=0.2, fiducial_count=5):
    points_mm = np.moveaxis(np.indices((60, 60, 60)), 0, -1) - 30.0
    sdf_mm = VoxelGrid((HALF_EXTENTS_MM - np.abs(points_mm)).min(-1), np.full(3, -30.0), 1.0)
    rng = np.random.default_rng(0)
    directions = rng.normal(size=(1500, 3))
    surface_mm = directions / np.abs(directions / HALF_EXTENTS_MM).max(1, keepdims=True)
    surface = transform_points(S_MAP_CT, rng.normal(surface_mm, surface_noise_mm))
    marked_mm = (FIDUCIALS_MM + marking_errors_mm)[:fiducial_count]
    fiducials = [Markup(f"P{index}", point_mm[None]) for index, point_mm in enumerate(marked_mm)]
    candidates = list(transform_points(S_MAP_CT, FIDUCIALS_MM)[:, None])
    matches = make_fiducial_matches(fiducials, [S_MAP_CT] * 5, candidates, DEFAULT_OPTIONS)
    return register_paired_points(sdf_mm, matches, surface)


def test_surface_removes_the_marking_error():
    registration = register_in_box(np.random.default_rng(1).normal(0.5, 0.6, (5, 3)))
    points = transform_points(S_MAP_CT, FIDUCIALS_MM)
    errors_mm = 1000 * transform_points(registration.similarity, points) - FIDUCIALS_MM
    assert np.linalg.norm(errors_mm, axis=1).max() < 0.15 < registration.predict_tre_mm(points[0])


@pytest.mark.parametrize("error_mm", [4, 12])
def test_one_wrong_fiducial_is_named(error_mm):
    registration = register_in_box(np.outer(np.arange(5) == 1, [0, error_mm, 0]))
    assert registration.similarity is None
    assert registration.reason.startswith("landmark 'P1' is an outlier")


def test_consistent_fiducials_on_a_different_surface_are_refused():
    assert "surface residual" in register_in_box(0, surface_noise_mm=2).reason


def test_two_fiducials_are_refused():
    assert "2 landmarks" in register_in_box(0, fiducial_count=2).reason
