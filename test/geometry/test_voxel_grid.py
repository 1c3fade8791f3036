import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from scipy.ndimage import map_coordinates

from endo_nav.geometry.voxel_grid import (
    compute_signed_distance,
    interpolate_trilinear,
    interpolate_with_gradient,
)

GRID = np.random.default_rng(0).normal(size=(5, 5, 5))


@given(radius=st.floats(5, 14))
def test_signed_distance_is_subvoxel_accurate(voxel_radii, radius):
    expected = radius - voxel_radii
    errors = compute_signed_distance(np.tanh(expected / 4)) - expected
    assert np.abs(errors[np.abs(expected) < 3]).max() < 0.35
    assert np.abs(errors[np.abs(expected) < 15]).max() < 1.2


@given(arrays(float, 3, elements=st.floats(0.01, 0.99)), arrays(int, 3, elements=st.integers(0, 3)))
def test_interpolation_matches_scipy_and_finite_differences(fraction, voxel_index):
    index = voxel_index + fraction
    steps = 1e-4 * np.eye(3)
    expected = map_coordinates(GRID, np.array([index, *(index + steps)]).T, order=1)
    value, *gradient = interpolate_with_gradient(GRID, *index)
    assert value == pytest.approx(expected[0])
    assert interpolate_trilinear(GRID, *index) == pytest.approx(expected[0])
    assert np.allclose(gradient, (expected[1:] - expected[0]) / 1e-4)


def test_indices_outside_the_grid_are_clamped_or_give_nan():
    assert interpolate_trilinear(GRID, -3.0, 0.0, 0.0) == pytest.approx(GRID[0, 0, 0])
    assert np.isnan(interpolate_with_gradient(GRID, -3.0, 0.0, 0.0)[0])
