import numpy as np
import pytest

from endo_nav.geometry.primitives import make_solid_of_revolution
from endo_nav.tools.contour_sampler import POINT, WIDTH, ContourSampler


def test_decimation_keeps_the_radius_of_a_thin_shaft():
    shaft = [(distance, 0.001) for distance in np.linspace(0, 0.15, 100)]
    handle = [(distance, 0.01) for distance in np.linspace(0.15, 0.25, 100)]
    mesh = make_solid_of_revolution(shaft + handle, (0, 0, 0), 0.0, 0.0, 100)
    assert len(mesh.faces) > 40_000
    rows = ContourSampler(mesh).sample_contour(np.array([0.7, 0, -0.1]))
    shaft_points = rows[rows[:, WIDTH] > 0, POINT]
    assert len(shaft_points) > 80
    assert np.abs(shaft_points[:, 1]) == pytest.approx(0.001, rel=0.02)
