import numpy as np
import pytest

from endo_nav.config.options.fusion import DEFAULT_OPTIONS
from endo_nav.geometry.mesh import extract_isosurface
from endo_nav.geometry.voxel_grid import VoxelGrid
from endo_nav.registration.resection import (
    OBSERVED_LABEL,
    UNOBSERVED_LABEL,
    compute_volume_ml,
    find_resection,
)

ORIGIN_MM = np.full(3, -20.2)
POINTS_MM = np.moveaxis(np.indices((81, 81, 81)), 0, -1) * 0.5 + ORIGIN_MM
CAVITY_SDF_MM = 9 - np.linalg.norm(POINTS_MM, axis=-1)
BALL_SDF_MM = 5 - np.linalg.norm(POINTS_MM - (9, 0, 0), axis=-1)


def measure_volumes_ml(ct_sdf_mm, patient_sdf_mm, max_observed_x_mm=np.inf, viewing_depth_mm=10):
    watertight = extract_isosurface(patient_sdf_mm, ORIGIN_MM, 0.5)
    mesh = watertight.select_faces(
        watertight.vertices[watertight.faces, 0].max(1) < max_observed_x_mm
    )
    labels = find_resection(
        VoxelGrid(ct_sdf_mm, ORIGIN_MM, 0.5), mesh, watertight, viewing_depth_mm, DEFAULT_OPTIONS
    )
    return [compute_volume_ml(labels, label) for label in (OBSERVED_LABEL, UNOBSERVED_LABEL)]


def test_decongestion_is_not_a_resection():
    assert measure_volumes_ml(CAVITY_SDF_MM, CAVITY_SDF_MM + 1) == [0, 0]


def test_error_of_a_distant_surface_is_not_a_resection():
    assert measure_volumes_ml(CAVITY_SDF_MM, CAVITY_SDF_MM + 3, viewing_depth_mm=60) == [0, 0]


@pytest.mark.parametrize("offset_mm", [0, 0.2])
def test_volume_of_an_observed_ball_is_within_ten_percent(offset_mm):
    patient_sdf_mm = np.maximum(CAVITY_SDF_MM + offset_mm, BALL_SDF_MM)
    expected_ml = np.sum((BALL_SDF_MM > 0) & (CAVITY_SDF_MM <= 0)) / 8000
    volumes_ml = measure_volumes_ml(CAVITY_SDF_MM, patient_sdf_mm)
    assert volumes_ml == [pytest.approx(expected_ml, rel=0.1), 0]


def test_removed_thin_septum_is_found():
    ct_sdf_mm = np.minimum(CAVITY_SDF_MM, np.abs(POINTS_MM[..., 0]) - 0.5)
    observed_ml, _ = measure_volumes_ml(ct_sdf_mm, CAVITY_SDF_MM)
    assert observed_ml == pytest.approx(np.pi * 9**2 / 1000, rel=0.1)


def test_tissue_behind_an_unobserved_boundary_is_marked_separately():
    visible_sdf_mm = np.maximum(CAVITY_SDF_MM, np.minimum(BALL_SDF_MM, 13 - POINTS_MM[..., 0]))
    observed_ml, unobserved_ml = measure_volumes_ml(CAVITY_SDF_MM, visible_sdf_mm, 12.9)
    expected_ml = np.sum((visible_sdf_mm > 0) & (CAVITY_SDF_MM <= 0)) / 8000
    assert observed_ml == pytest.approx(expected_ml, rel=0.03)
    assert 0 < unobserved_ml < 0.08
