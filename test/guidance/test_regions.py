import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.spatial.transform import Rotation

from endo_nav.guidance.regions import StructureRegion, TargetRegion


@pytest.mark.parametrize("radius_mm", [0, 7, 11, 13, 20, 80])
def test_distance_to_a_sphere_is_signed(sphere, radius_mm):
    point_mm = radius_mm * np.array([2, -1, 2]) / 3
    assert sphere.compute_signed_distance_mm(point_mm) == pytest.approx(radius_mm - 12, abs=0.44)


@settings(max_examples=40, deadline=None, derandomize=True)
@given(st.integers(0, 2**32 - 1))
def test_distance_matches_all_voxel_boxes_on_an_oblique_anisotropic_grid(seed):
    rng = np.random.default_rng(seed)
    mask = rng.random((4, 5, 3)) < 0.6
    mask[0, 0, 0] = True
    spacing_mm = rng.uniform(0.3, 3, 3)
    axes_mm = Rotation.random(rng=rng).as_matrix() * spacing_mm * rng.choice([-1, 1], 3)
    origin_mm = rng.normal(0, 50, 3)
    point_vox = rng.uniform(-2, 6, 3)

    def measure_boxes(centers_vox):
        gaps_mm = (np.abs(centers_vox - point_vox) - 0.5).clip(0) * spacing_mm
        return np.linalg.norm(gaps_mm, axis=1).min()

    expected_mm = measure_boxes(np.argwhere(mask)) - measure_boxes(
        np.argwhere(~np.pad(mask, 4)) - 4
    )
    region = StructureRegion("", mask, axes_mm, origin_mm)
    distance_mm = region.compute_signed_distance_mm(axes_mm @ point_vox + origin_mm)
    assert distance_mm == pytest.approx(expected_mm, abs=1e-9)


def test_display_mesh_keeps_a_structure_of_one_voxel():
    region = StructureRegion("", np.ones((1, 1, 1), bool), np.eye(3), np.array([5.0, 6, 7]))
    assert region.mesh.vertices.mean(axis=0) == pytest.approx([5, 6, 7])


@pytest.mark.parametrize(
    ("point_mm", "expected_mm"),
    [((10, 0, 0), 0), ((10, 0, 2), 2), ((-3, 4, 0), 5), ((21, 9, 0), 1)],
)
def test_distance_to_a_polyline_is_measured_to_its_segments(point_mm, expected_mm):
    region = TargetRegion("path", np.array([[0.0, 0, 0], [20, 0, 0], [20, 20, 0]]))
    assert region.compute_signed_distance_mm(np.array(point_mm)) == pytest.approx(expected_mm)
