import cv2
import numpy as np
import pytest
import SimpleITK as sitk
from typer.testing import CliRunner

from endo_nav.cli import inspect
from endo_nav.config.settings import Settings
from endo_nav.pipeline.inspection.dispatch import inspect_input
from endo_nav.pipeline.inspection.documents import inspect_rig
from endo_nav.runtime.errors import InputError


def get_rows(path, camera=None):
    return dict(inspect_input(str(path), camera, Settings()).rows)


def test_ct_is_described_and_drawn_without_its_path(phantom, tmp_path):
    (tmp_path / "Doe_Jane.nrrd").symlink_to(phantom / "ct.nrrd")
    (tmp_path / "slices.png").write_text("earlier")
    argv = [str(tmp_path / "Doe_Jane.nrrd"), "--out", str(tmp_path / "slices.png")]
    output = CliRunner().invoke(inspect.app, argv, catch_exceptions=False).output
    assert all(text in output for text in ("axial", "left nostril", "Usable          yes"))
    assert "Doe" not in output
    assert (tmp_path / "slices.png").read_text() == "earlier"
    height, width, _ = cv2.imread(str(tmp_path / "slices-2.png")).shape
    assert width == 3 * height


def test_video_is_checked_against_a_calibration(phantom, tmp_path):
    rows = get_rows(phantom / "video.mp4", phantom / "camera.yaml")
    assert rows["Size"].startswith("432x324")
    assert rows["Rate"].startswith("30.00 fps")
    assert "radius" in rows["Field stop"]
    assert "aspect ratios match" in rows["Agreement"]
    (tmp_path / "cameras.txt").write_text("1 PINHOLE 432 324 200 200 100 100")
    assert "doubtful" in get_rows(phantom / "video.mp4", tmp_path / "cameras.txt")["Agreement"]
    (tmp_path / "cameras.txt").write_text("1 PINHOLE 324 324 200 200 162 162")
    assert "324x324" in get_rows(phantom / "video.mp4", tmp_path / "cameras.txt")["Agreement"]


def test_bag_lists_its_topics_even_if_none_can_be_selected(data):
    path = data / "inputs/bags/ros1_several_topics.bag"
    rows = inspect_input(str(path), None, Settings()).rows
    assert sum(name == "Topic" for name, _ in rows) > 2
    assert "--set image_topic" in dict(rows)["Usable"]


@pytest.mark.parametrize(
    ("name", "text", "kind"),
    [
        ("a.yaml", "side: left", "settings"),
        ("a.csv", "label,l,p,s\ntarget,1,2,3", "markups"),
        ("a.txt", "0 1 2 3 0 0 0 1", "trajectory"),
        ("a.txt", "1 PINHOLE 64 64 50 50 32 32", "calibration"),
    ],
)
def test_text_file_is_recognized_by_its_content(tmp_path, name, text, kind):
    (tmp_path / name).write_text(text)
    assert get_rows(tmp_path / name)["Kind"] == kind


def test_label_volume_is_a_segmentation(tmp_path):
    labels = np.pad(np.ones((2, 2, 2), np.uint8), 2)
    sitk.WriteImage(sitk.GetImageFromArray(labels), tmp_path / "a.nii.gz")
    assert get_rows(tmp_path / "a.nii.gz")["Structure"].startswith("label 1: 8 mm3")


def test_missing_file_is_not_named(tmp_path):
    with pytest.raises(InputError) as error:
        get_rows(tmp_path / "Doe_Jane")
    assert "Doe" not in str(error.value)


def test_a_marker_tool_is_listed_without_its_placeholder_mesh(tmp_path):
    (tmp_path / "rig.yaml").write_text(
        "tracker: {source: tf}\ntools: {pointer: {marker: probe, tip: [0, 0, 150]}}\n"
    )
    assert inspect_rig(tmp_path / "rig.yaml").rows[-1][1] == "pointer: tracked by the marker probe"
