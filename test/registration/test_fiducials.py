import re

import numpy as np
import pytest

from endo_nav.config.options.registration import DEFAULT_OPTIONS
from endo_nav.geometry.transforms import convert_rotvec_to_pose, make_similarity, transform_points
from endo_nav.io.markups import Markup
from endo_nav.registration.fiducials import (
    cluster_axial_points,
    make_fiducial_matches,
    validate_fiducials,
)

POINTS_MM = np.array([[0, 0, 0], [20, 2, 1], [3, 25, 0], [6, 8, 18], [15, 20, 9.0]])
S_MAP_CT = make_similarity(convert_rotvec_to_pose(np.arange(6.0)), 0.002)


def make_matches(marked_mm, candidates_mm):
    fiducials = [Markup(str(index), point_mm[None]) for index, point_mm in enumerate(marked_mm)]
    candidates = [transform_points(S_MAP_CT, points_mm) for points_mm in candidates_mm]
    return make_fiducial_matches(fiducials, [S_MAP_CT] * 5, candidates, DEFAULT_OPTIONS)


@pytest.mark.parametrize(
    ("marked_mm", "observed_mm", "pattern"),
    [
        (POINTS_MM, POINTS_MM, "^$"),
        (POINTS_MM, POINTS_MM * (-1, 1, 1), "mirrored"),
        (POINTS_MM, POINTS_MM + np.eye(5)[:, 3:4] * 7, "'3' is an outlier"),
        (POINTS_MM * (1, 0.02, 0), POINTS_MM * (1, 0.02, 0), "collinear"),
    ],
)
def test_inconsistent_fiducials_are_diagnosed(marked_mm, observed_mm, pattern):
    matches = make_matches(marked_mm, [point_mm[None] for point_mm in observed_mm])
    assert re.search(pattern, validate_fiducials(matches))


def test_fiducial_on_an_occluding_edge_matches_either_surface():
    candidates_mm = [point_mm[None] for point_mm in POINTS_MM]
    candidates_mm[2] = POINTS_MM[2] + np.array([[0, 0, 15], [0, 0, 0]])
    matches = make_matches(POINTS_MM, candidates_mm)
    assert validate_fiducials(matches) == ""
    assert matches.compute_errors_mm(matches.fit_paired_points()).max() < 1e-6


def test_axial_points_are_split_at_a_depth_discontinuity():
    points = np.array([[0.05, 0, 6], [0.1, 0, 6], [0.3, 0, 6], [-0.4, 0, 20], [-0.6, 0, 20]])
    candidates = cluster_axial_points(np.eye(4), points)
    assert candidates == pytest.approx(np.array([[0, 0, 6], [0, 0, 20]]))
    assert cluster_axial_points(np.eye(4), points[:0]).shape == (0, 3)
