import numpy as np
import pytest

from endo_nav.config.options.registration import DEFAULT_OPTIONS
from endo_nav.geometry.voxel_grid import VoxelGrid
from endo_nav.registration.removed_points import find_removed_points


@pytest.mark.parametrize(
    ("radius_mm", "shift_mm", "expected_ratio"),
    [(6, 0, 1), (2.8, 0, 0), (2, 3, 0)],
    ids=["cavity", "decongestion", "drift"],
)
def test_only_surface_behind_the_wall_is_a_cavity(radius_mm, shift_mm, expected_ratio):
    x, _, z = np.indices((21, 61, 21)) - 10
    tube_sdf_mm = VoxelGrid(2 - np.hypot(x, z), np.array([-10.0, 0, -10]), 1.0)
    rng = np.random.default_rng(0)
    y_mm, angles = rng.uniform((0, 0), (60, 2 * np.pi), (3000, 2)).T
    changed_mask = y_mm > 40
    radii_mm = np.where(changed_mask, radius_mm, 2)
    points_mm = np.c_[
        radii_mm * np.cos(angles) + shift_mm * changed_mask, y_mm, radii_mm * np.sin(angles)
    ]
    removed_mask = find_removed_points(tube_sdf_mm, points_mm, y_mm.astype(int), DEFAULT_OPTIONS)
    assert removed_mask[changed_mask].mean() == expected_ratio
    assert not removed_mask[y_mm < 37].any()
