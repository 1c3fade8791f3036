import nibabel
import numpy as np
import pytest
import SimpleITK as sitk

from endo_nav.io.segmentation import read_structures
from endo_nav.runtime.errors import InputError

LABELS = np.zeros((9, 9, 9), np.uint8)
LABELS[1:4, 3:5, 5:9] = 2


def write_segmentation(path, labels, segments):
    image = sitk.GetImageFromArray(labels, isVector=labels.ndim == 4)
    image.SetOrigin((10, 20, 30))
    image.SetSpacing((0.5, 1, 2))
    image.SetDirection((0, -1, 0, 1, 0, 0, 0, 0, 1))
    for index, segment in enumerate(segments):
        for key, value in zip(("Name", "Layer", "LabelValue"), segment, strict=True):
            image.SetMetaData(f"Segment{index}_{key}", str(value))
    sitk.WriteImage(image, path, useCompression=True)
    return image


@pytest.mark.parametrize("layer", [0, 1])
def test_structure_keeps_its_name_and_voxel_positions(tmp_path, layer):
    labels = np.stack([0 * LABELS, LABELS], axis=-1) if layer else LABELS
    image = write_segmentation(tmp_path / "a.seg.nrrd", labels, [("Höhle", layer, 2)])
    (structure,), notes = read_structures(tmp_path / "a.seg.nrrd")
    points = np.argwhere(structure.mask) @ structure.voxel_axes_mm.T + structure.origin_mm
    expected = [image.TransformIndexToPhysicalPoint(ijk) for ijk in np.argwhere(LABELS.T).tolist()]
    assert (structure.label, notes) == ("Höhle", [])
    assert np.allclose(points, expected)


def test_empty_segment_is_reported_by_name(tmp_path):
    write_segmentation(tmp_path / "a.seg.nrrd", LABELS, [("orbit", 0, 2), ("carotid", 0, 3)])
    structures, (note,) = read_structures(tmp_path / "a.seg.nrrd")
    assert [structure.label for structure in structures] == ["orbit"]
    assert "'carotid' is empty" in note


def test_label_volume_without_orientation_is_refused(tmp_path):
    nibabel.Nifti1Image(LABELS, None).to_filename(tmp_path / "a.nii")
    with pytest.raises(InputError, match=r"a\.nii: .*orientation"):
        read_structures(tmp_path / "a.nii")
