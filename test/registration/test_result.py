import json

import numpy as np
import pytest
import SimpleITK as sitk

from endo_nav.geometry.transforms import transform_points
from endo_nav.io.meshes import read_mesh
from endo_nav.registration.result import Registration, RegistrationState, Verdict, read_registration
from endo_nav.runtime.errors import InputError


def test_output_files_are_consistent(registered_run_directory):
    content = json.loads((registered_run_directory / "registration.json").read_text())
    assert (
        Registration.from_dict(content).to_dict()["predicted_tre_mm"] == content["predicted_tre_mm"]
    )
    vertices = read_mesh(registered_run_directory / "mesh.ply").vertices
    expected = transform_points(np.array(content["T_ct_map"]), content["scale"] * vertices)
    ct_vertices = read_mesh(registered_run_directory / "mesh_ct.ply").vertices
    corrected_mm = Registration.from_dict(content).deformation.displace_points(1000 * expected)
    assert np.allclose(ct_vertices.mean(0), corrected_mm.mean(0) / 1000, atol=1e-6)
    slicer_vertices_mm = read_mesh(registered_run_directory / "slicer/surface.ply").vertices
    assert np.allclose(slicer_vertices_mm.mean(0), corrected_mm.mean(0), atol=0.01)
    transform = sitk.ReadTransform(registered_run_directory / "slicer/map_to_ct.tfm")
    assert np.allclose(transform.TransformPoint(1000 * expected[0]), vertices[0])


def test_released_names_equal_the_standard_names(registration):
    assert Verdict is RegistrationState
    assert registration.fields() == registration.to_dict()
    assert registration.error_mm(registration.target) == registration.predict_tre_mm(
        registration.look_at_point
    )
    assert np.array_equal(
        registration.in_ct(np.eye(4)), registration.transform_poses_to_ct(np.eye(4))
    )
    assert registration.centre_mm is registration.center_mm
    assert registration.bends is registration.local_deviations_mm
    assert registration.floor_mm == registration.noise_floor_mm
    assert registration.growth == registration.error_growth_per_mm
    assert registration.revision == registration.map_revision
    assert registration.details["swelling_mm"] == registration.details["surface_offset_mm"]
    assert registration.details["rival_ratio"] == registration.details["second_best_ratio"]


@pytest.mark.parametrize(
    ("content", "pattern"), [('{"format": 99}', "format 99"), ('{"format": 1', "damaged")]
)
def test_unreadable_file_is_refused(tmp_path, content, pattern):
    (tmp_path / "registration.json").write_text(content)
    with pytest.raises(InputError, match=pattern):
        read_registration(tmp_path)
