from pathlib import Path

import cv2
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import ExifTags, Image, ImageOps

from endo_nav.ingest.file_series import compute_frame_indices, make_natural_sort_key
from endo_nav.ingest.image_sequences import open_image_directory
from endo_nav.ingest.raw_image import decode_image_frame
from endo_nav.runtime.errors import InputError


@given(
    pattern=st.sampled_from(["{}.png", "cam2_{:05}.png", "{}_color.png", "{}.25.png"]),
    first_number=st.integers(0, 1000),
    stride=st.sampled_from([1, 5, 33_333_333]),
    missing_indices=st.sets(st.integers(2, 19), max_size=6),
)
def test_missing_files_keep_later_indices(pattern, first_number, stride, missing_indices):
    expected = [index for index in range(20) if index not in missing_indices]
    paths = [Path(pattern.format(first_number + index * stride)) for index in expected[::-1]]
    assert compute_frame_indices(sorted(paths, key=make_natural_sort_key)) == expected


def test_jittered_timestamps_are_consecutive_frames():
    paths = [Path(f"{time_s}.png") for time_s in (1.175, 1.211, 1.243, 1.275, 1.343)]
    assert compute_frame_indices(paths) == [0, 1, 2, 3, 5]


def test_depth_and_mask_files_are_not_frames(tmp_path, color_image):
    for number in (8, 9, 11):
        for name in (f"{number}_color.png", f"{number:04}_depth.tiff", f"mask{number}.png"):
            cv2.imwrite(str(tmp_path / name), color_image if "color" in name else color_image * 0)
    source = open_image_directory(tmp_path, 10)
    images = list(source.images)
    assert [image.stamp_ns for image in images] == [0, 100_000_000, 300_000_000]
    assert all(image.convert_to_rgb().any() for image in images)
    assert len(source.warnings) == 2


def test_two_color_series_are_refused(tmp_path):
    for name in ("left1.png", "left2.png", "right1.png", "right2.png"):
        (tmp_path / name).touch()
    with pytest.raises(InputError, match=r"leftN\.png, rightN\.png"):
        open_image_directory(tmp_path, 30)


@pytest.mark.parametrize("orientation", range(1, 9))
def test_exif_orientation_is_applied(tmp_path, color_image, orientation):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    Image.fromarray(color_image).save(tmp_path / "1.png", exif=exif)
    (image,) = open_image_directory(tmp_path, 30).images
    with Image.open(tmp_path / "1.png") as stored_image:
        assert np.array_equal(image.convert_to_rgb(), ImageOps.exif_transpose(stored_image))


@pytest.mark.parametrize("side", [7000, 60_000])
def test_small_file_that_declares_a_huge_image_is_refused(side):
    with pytest.raises(InputError, match=r"a\.pgm .*limits"):
        decode_image_frame(f"P5 {side} {side} 255\n".encode(), "a.pgm")
