import gzip
import traceback

import nibabel
import numpy as np
import pytest
import SimpleITK as sitk

from endo_nav.io.ct import read_ct_surface, read_ct_volume
from endo_nav.io.meshes import write_mesh
from endo_nav.registration.airway import load_airway
from endo_nav.runtime.errors import InputError

NRRD_START = "NRRD0004\ntype: short\ndimension: 3\nendian: little\n"
ORIENTED = "space: left-posterior-superior\nspace directions: (1,0,0) (0,1,0) (0,0,1)\n"
SHEARED_AXES_MM = np.array([[0.5, 0, 0], [0, 0.6, 0.4], [0, 0, 1.5]])
VALUES = np.full((6, 7, 8), -1000, np.int16)
VALUES[3, 4, 5] = 900


def find_brightest_point(volume):
    index, row, column = np.unravel_index(volume.slices.argmax(), volume.slices.shape)
    return volume.slice_origins_mm[index] + (column, row) @ volume.pixel_axes_mm


@pytest.mark.parametrize(
    ("name", "qform_code", "unit", "unit_mm"),
    [("a.nii", 0, "mm", 1), ("a.nii.gz", 1, "unknown", 1), ("a.img", 1, "meter", 1000)],
)
def test_sheared_nifti_keeps_its_geometry(tmp_path, name, qform_code, unit, unit_mm):
    affine = nibabel.affines.from_matvec(SHEARED_AXES_MM / unit_mm, np.array([1, 2, 3]) / unit_mm)
    image = nibabel.Nifti1Image(VALUES, affine)
    image.set_qform(affine, qform_code)
    image.header.set_xyzt_units(unit)
    nibabel.save(image, tmp_path / name)
    expected = (SHEARED_AXES_MM @ (3, 4, 5) + (1, 2, 3)) * (-1, -1, 1)
    assert find_brightest_point(read_ct_volume(tmp_path / name)) == pytest.approx(expected)


def test_sheared_nrrd_in_ras_centimeters_keeps_its_geometry(tmp_path):
    directions = " ".join("({},{},{})".format(*axis) for axis in SHEARED_AXES_MM.T / 10)
    header = (
        f"{NRRD_START}sizes: 6 7 8\nencoding: raw\nspace: right-anterior-superior\n"
        f'space directions: {directions}\nspace origin: (1,2,3)\nspace units: "cm" "cm" "cm"\n\n'
    )
    (tmp_path / "a.nrrd").write_bytes(header.encode() + VALUES.T.tobytes())
    expected = (SHEARED_AXES_MM @ (3, 4, 5) + (10, 20, 30)) * (-1, -1, 1)
    assert find_brightest_point(read_ct_volume(tmp_path / "a.nrrd")) == pytest.approx(expected)


@pytest.mark.parametrize("name", ["a.nrrd", "a.nhdr", "a.mha", "a.mhd", "a.nii.gz"])
@pytest.mark.parametrize("is_compressed", [False, True])
def test_each_itk_format_is_read(tmp_path, name, is_compressed):
    sitk.WriteImage(sitk.GetImageFromArray(VALUES.T), tmp_path / name, is_compressed)
    assert find_brightest_point(read_ct_volume(tmp_path / name)).tolist() == [3, 4, 5]


@pytest.mark.parametrize(
    ("header", "data", "cause"),
    [
        ("sizes: 2 2 2\nspacings: 1 1 1\nencoding: raw", bytes(16), "left cannot be told"),
        (f"sizes: 9000 9000 900\n{ORIENTED}encoding: raw", bytes(16), "over the limit"),
        (f"sizes: 1024 1024 600\n{ORIENTED}encoding: raw", b"", "data is missing"),
        (f"sizes: 1024 1024 600\n{ORIENTED}encoding: gzip", gzip.compress(bytes(999)), "holds 999"),
    ],
    ids=["no orientation", "oversized", "header only", "truncated"],
)
def test_invalid_header_is_refused_before_allocation(tmp_path, header, data, cause):
    (tmp_path / "a.nrrd").write_bytes(f"{NRRD_START}{header}\n\n".encode() + data)
    with pytest.raises(InputError, match=cause):
        read_ct_volume(tmp_path / "a.nrrd")


@pytest.mark.parametrize("suffix", ["", ".nrrd", ".nii.gz", ".mhd", ".zip", ".dcm", ".ply"])
@pytest.mark.parametrize("exists", [False, True])
def test_no_error_or_cause_holds_the_path(tmp_path, capfd, suffix, exists):
    path = tmp_path / f"{'doe'.upper()}{suffix}"
    if exists:
        path.write_bytes(b"not a scan")
    with pytest.raises(InputError) as error:
        (read_ct_surface if suffix == ".ply" else read_ct_volume)(path)
    assert "DOE" not in "".join([*traceback.format_exception(error.value), *capfd.readouterr()])


def test_airway_and_nostrils_match_the_anatomy(airway, anatomy):
    points = np.concatenate(list(anatomy.routes.values()))[5::3] + np.array([1.5, 0, 0])
    errors_mm = airway.sdf_mm.interpolate_values(points) - anatomy.interpolate_sdf_mm(points)
    assert np.median(np.abs(errors_mm)) < 0.25
    for side, route in anatomy.routes.items():
        assert np.linalg.norm(airway.nostrils[side] - route[0]) < 7


def test_ras_surface_is_converted_and_its_units_are_stated(tmp_path, airway):
    ras_mesh = airway.surface_mesh.transform_vertices(np.diag([-1.0, -1, 1, 1]))
    write_mesh(tmp_path / "a.ply", ras_mesh, "SPACE=RAS")
    loaded_airway = load_airway(tmp_path / "a.ply")
    distances_mm = loaded_airway.sdf_mm.interpolate_values(airway.surface_mesh.vertices)
    assert np.median(np.abs(distances_mm)) < 0.05
    (note,) = loaded_airway.notes
    assert "millimeters" in note


def test_ct_that_is_not_a_head_has_no_airway(tmp_path):
    values = np.full((60, 60, 60), -1000, np.int16)
    values[10:50, 10:50, 10:50] = 40
    sitk.WriteImage(sitk.GetImageFromArray(values), tmp_path / "a.mha")
    assert "no nasal airway" in load_airway(tmp_path / "a.mha").invalid_reason
