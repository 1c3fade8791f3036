import numpy as np
import pytest

from endo_nav.tools.contour_sampler import IS_CREASE, OUTWARD, POINT, WIDTH, ContourSampler
from endo_nav.tools.rig import make_builtin_tool


def test_the_shaft_contour_matches_the_analytic_silhouette_of_a_cylinder():
    sampler = ContourSampler(make_builtin_tool("screwdriver").mesh)
    rows = sampler.sample_contour(np.array([0.7, 0, -0.1]))
    shaft = rows[rows[:, WIDTH] > 0]
    assert len(shaft) > 60
    assert not shaft[:, IS_CREASE].any()
    assert np.abs(shaft[:, POINT][:, 1]) == pytest.approx(0.0025, abs=5e-5)
    assert shaft[:, WIDTH] == pytest.approx(0.005, abs=1e-4)
    assert (shaft[:, POINT][:, 1] * shaft[:, OUTWARD][:, 1] > 0).all()
