import zipfile

import gdcm
import numpy as np
import pytest
from pydicom import Dataset, uid
from pydicom.dataset import FileMetaDataset

from endo_nav.io import dicom_files
from endo_nav.io.ct import read_ct_volume
from endo_nav.io.dicom import describe_dicom_series
from endo_nav.runtime.errors import InputError

TILT = np.radians(20)
TILTED = np.array([[1.0, 0, 0], [0, np.cos(TILT), -np.sin(TILT)]])
AXIAL = np.eye(3)[:2]
SYNTAX_NAMES = [
    "ImplicitVRLittleEndian",
    "RLELossless",
    "JPEGLosslessProcess14_1",
    "JPEGLSLossless",
    "JPEG2000Lossless",
]
UNEVEN_Z = [0, 1, 2, 3, 4, 7, 8, 9, 10, 12, 14, 16, 18]


def compute_ramp(points):
    return points @ (3.0, -5.0, 7.0)


def make_item(**attributes):
    dataset = Dataset()
    for keyword, value in attributes.items():
        setattr(dataset, keyword, value)
    return dataset


def make_image(z_values, directions, intercepts=-1024, **attributes):
    """Return a CT file of the ramp with one frame for each z, and no geometry attributes."""
    rows, columns = np.indices((30, 24))[..., None]
    offsets = 0.9 * columns * directions[0] + 0.7 * rows * directions[1]
    values = np.array([compute_ramp(offsets + (-10, -12, z)) for z in z_values])
    values -= np.reshape(intercepts, (-1, 1, 1))
    defaults = {"Modality": "CT", "PatientID": "P1", "SeriesInstanceUID": "1.2.3"}
    dataset = make_item(SOPClassUID=uid.CTImageStorage, **defaults | attributes)
    dataset.file_meta = FileMetaDataset()
    dataset.file_meta.TransferSyntaxUID = uid.ExplicitVRLittleEndian
    dataset.set_pixel_data(np.rint(values).astype(np.uint16).squeeze(), "MONOCHROME2", 16)
    return dataset


def make_legacy_image(z_values, directions=TILTED, **attributes):
    return make_image(
        z_values,
        directions,
        ImagePositionPatient=[-10, -12, float(z_values[0])],
        ImageOrientationPatient=directions.round(6).ravel().tolist(),
        PixelSpacing=[0.7, 0.9],
        RescaleIntercept=-1024,
        RescaleSlope=1,
        **attributes,
    )


def write_series(directory, z_values, **attributes):
    directory.mkdir(exist_ok=True)
    for index, z in enumerate(np.random.default_rng(0).permutation(z_values)):
        image = make_legacy_image([z], **attributes)
        image.save_as(directory / f"IM{index}", enforce_file_format=True)


def assert_ramp(volume):
    grid = volume.resample_region(np.array([[-8, -9, 0], [8, 4, 10]]), 0.5)
    points = grid.convert_indices_to_points(np.moveaxis(np.indices(grid.values.shape), 0, -1))
    assert np.abs(grid.values - compute_ramp(points)).max() < 1


def compress_file(path, syntax_name):
    reader = gdcm.ImageReader()
    reader.SetFileName(str(path))
    assert reader.Read()
    converter = gdcm.ImageChangeTransferSyntax()
    converter.SetTransferSyntax(gdcm.TransferSyntax(getattr(gdcm.TransferSyntax, syntax_name)))
    converter.SetInput(reader.GetImage())
    assert converter.Change()
    writer = gdcm.ImageWriter()
    writer.SetFileName(str(path))
    writer.SetFile(reader.GetFile())
    writer.SetImage(converter.GetOutput())
    assert writer.Write()


@pytest.mark.parametrize("syntax_name", SYNTAX_NAMES)
def test_tilted_uneven_series_is_read_in_each_transfer_syntax(tmp_path, syntax_name):
    write_series(tmp_path, UNEVEN_Z)
    for path in tmp_path.iterdir():
        compress_file(path, syntax_name)
    (tmp_path / "README.txt").write_text("not DICOM")
    volume = read_ct_volume(tmp_path)
    assert_ramp(volume)
    assert volume.notes == ["slices are missing between z = 4.0 and 7.0 mm"]


@pytest.mark.parametrize("syntax_name", SYNTAX_NAMES)
@pytest.mark.parametrize("bit_count", [12, 16])
def test_signed_multi_frame_values_are_decoded(tmp_path, syntax_name, bit_count):
    image = make_legacy_image(range(19), AXIAL, SliceThickness=1)
    image.set_pixel_data(image.pixel_array.astype(np.int16) - 1124, "MONOCHROME2", bit_count)
    image.RescaleIntercept = 100
    image.save_as(tmp_path / "ct.dcm", enforce_file_format=True)
    compress_file(tmp_path / "ct.dcm", syntax_name)
    assert_ramp(read_ct_volume(tmp_path))


@pytest.mark.parametrize("order", ["ascending", "descending", "shuffled"])
def test_enhanced_ct_uses_each_frames_position_and_rescale(tmp_path, order):
    z_values = np.arange(30) * 0.625
    indices = {
        "ascending": np.arange(30),
        "descending": np.arange(30)[::-1],
        "shuffled": np.random.default_rng(0).permutation(30),
    }[order]
    intercepts = -1024 - 10 * np.arange(30)
    image = make_image(z_values[indices], TILTED, intercepts)
    image.SharedFunctionalGroupsSequence = [
        make_item(
            PlaneOrientationSequence=[
                make_item(ImageOrientationPatient=TILTED.round(2).ravel().tolist())
            ],
            PixelMeasuresSequence=[make_item(PixelSpacing=[0.7, 0.9], SliceThickness=3)],
        )
    ]
    image.PerFrameFunctionalGroupsSequence = [
        make_item(
            PlanePositionSequence=[make_item(ImagePositionPatient=[-10, -12, round(z, 2)])],
            PixelValueTransformationSequence=[
                make_item(RescaleIntercept=intercept, RescaleSlope=1)
            ],
        )
        for z, intercept in zip(z_values[indices].tolist(), intercepts.tolist(), strict=True)
    ]
    image.save_as(tmp_path / "ct.dcm", enforce_file_format=True)
    assert_ramp(read_ct_volume(tmp_path))
    assert_ramp(read_ct_volume(tmp_path / "ct.dcm"))


@pytest.mark.parametrize(
    ("z_values", "attributes"),
    [
        (np.arange(10) * 1.5, {"SliceThickness": 1.5}),
        (np.arange(10) * 1.5, {"SliceThickness": 3, "SpacingBetweenSlices": 1.5}),
        (14 - np.arange(10) * 2, {"SpacingBetweenSlices": -2}),
        (UNEVEN_Z[::-1], {"SliceLocationVector": UNEVEN_Z[::-1], "SliceThickness": 1}),
    ],
)
def test_older_multi_frame_ct_uses_the_stated_spacing(tmp_path, z_values, attributes):
    image = make_legacy_image(z_values, AXIAL, **attributes)
    image.save_as(tmp_path / "ct.dcm", enforce_file_format=True)
    volume = read_ct_volume(tmp_path)
    assert_ramp(volume)
    assert "one position only" in volume.notes[0]


@pytest.mark.parametrize(
    ("attributes", "cause"),
    [
        ({}, "SliceThickness"),
        ({"SliceThickness": 1, "GantryDetectorTilt": 20}, "GantryDetectorTilt"),
    ],
)
def test_multi_frame_ct_without_usable_positions_is_refused(tmp_path, attributes, cause):
    make_legacy_image(range(10), **attributes).save_as(tmp_path / "a", enforce_file_format=True)
    with pytest.raises(InputError, match=cause):
        read_ct_volume(tmp_path)


def test_zip_archive_is_read_without_extracting_it(tmp_path, monkeypatch):
    write_series(tmp_path / "series", range(19))
    with zipfile.ZipFile(tmp_path / "export.ZIP", "w", zipfile.ZIP_DEFLATED) as archive:
        for path in (tmp_path / "series").iterdir():
            archive.write(path, f"../study/{path.name}")
    monkeypatch.chdir(tmp_path)
    paths = set(tmp_path.rglob("*"))
    assert_ramp(read_ct_volume(tmp_path / "export.ZIP"))
    assert set(tmp_path.rglob("*")) == paths


def test_padding_becomes_air(tmp_path):
    for z in range(10):
        image = make_legacy_image([z])
        values = image.pixel_array.copy()
        values[0] = 4095
        image.set_pixel_data(values, "MONOCHROME2", 16)
        image.add_new("PixelPaddingValue", "US", 4095)
        image.save_as(tmp_path / f"IM{z}", enforce_file_format=True)
    assert (read_ct_volume(tmp_path).slices[:, 0] == -1000).all()


def test_thin_original_series_that_covers_the_sinuses_is_selected(tmp_path):
    all_series = [
        (np.arange(70) * 3, "ORIGINAL"),
        (np.arange(45), "DERIVED"),
        (np.arange(30) * 1.5, "ORIGINAL"),
        (np.arange(44) - 200, "ORIGINAL"),
    ]
    for number, (z_values, image_type) in enumerate(all_series, 1):
        attributes = {"SeriesNumber": number, "SeriesInstanceUID": f"1.{number}"}
        attributes |= {
            "ImageType": [image_type, "PRIMARY"],
            "SpacingBetweenSlices": z_values[1] - z_values[0],
        }
        image = make_legacy_image(z_values, AXIAL, **{"SeriesDescription": "Alpha"} | attributes)
        image.save_as(tmp_path / str(number), enforce_file_format=True)
    volume = read_ct_volume(tmp_path, 0, lambda volume: volume.slice_origins_mm[0, 2] >= 0)
    assert len(volume.slices) == 30
    assert "series 3 of 4" in volume.notes[0]
    assert len(read_ct_volume(tmp_path, 1).slices) == 70
    assert "Alpha" not in str(describe_dicom_series(tmp_path))
    with pytest.raises(InputError, match="ct_series is 5"):
        read_ct_volume(tmp_path, 5)


def test_two_patients_are_refused_without_naming_them(tmp_path):
    for patient in ("Alpha", "Beta"):
        write_series(tmp_path / patient, range(10), PatientID=patient)
    with pytest.raises(InputError, match="more than one patient") as error:
        read_ct_volume(tmp_path)
    assert "Alpha" not in str(error.value)


def test_oversized_export_is_refused_and_not_truncated(tmp_path, monkeypatch):
    monkeypatch.setattr(dicom_files, "_MAX_FILE_COUNT", 20)
    for index in range(3):
        write_series(tmp_path / str(index), range(10 * index, 10 * index + 10))
    with pytest.raises(InputError, match="over 20 files"):
        read_ct_volume(tmp_path)


def test_damaged_jpeg_slice_is_refused_silently(tmp_path, capfd):
    write_series(tmp_path, range(10))
    compress_file(tmp_path / "IM3", "JPEGLosslessProcess14_1")
    content = (tmp_path / "IM3").read_bytes()
    (tmp_path / "IM3").write_bytes(content[:-100] + b"\xff\xd9" + content[-98:])
    with pytest.raises(InputError, match="cannot be decoded"):
        read_ct_volume(tmp_path)
    assert not capfd.readouterr().err


def test_truncated_slice_is_refused_by_its_position(tmp_path):
    write_series(tmp_path, range(10))
    (tmp_path / "IM3").write_bytes((tmp_path / "IM3").read_bytes()[:-100])
    with pytest.raises(InputError, match=r"slice at z = \d.0 mm is incomplete"):
        read_ct_volume(tmp_path)
