"""Files as users bring them: each row of the evaluation data's table of inputs."""

import shutil
from itertools import islice

import cv2
import numpy as np
import pytest

from endo_nav.config.settings import Settings, read_settings
from endo_nav.evaluation.trajectory_metrics import evaluate_run
from endo_nav.ingest.rectifier import Rectifier
from endo_nav.ingest.sources import open_source
from endo_nav.io.calibration import read_calibration
from endo_nav.io.ct import read_ct_volume
from endo_nav.io.markups import read_markups
from endo_nav.io.meshes import read_mesh
from endo_nav.io.segmentation import read_structures
from endo_nav.io.trajectory import read_trajectory, read_trajectory_file
from endo_nav.pipeline.offline import run
from endo_nav.pipeline.output_writer import require_result
from endo_nav.registration.airway import load_airway
from endo_nav.runtime.errors import InputError, NoResultError

LANDMARK_MM = [-105.42, -287.17, -525.3]


@pytest.fixture(scope="module")
def inputs(data):
    return data / "inputs"


@pytest.fixture(scope="module")
def camera(data):
    return data / "phantom/camera.yaml"


def make_thumbnail(image):
    return cv2.resize(image.convert_to_rgb(), (160, 90), interpolation=cv2.INTER_AREA).astype(int)


@pytest.fixture(scope="module")
def clean_images(inputs, camera):
    return list(open_source(str(inputs / "video/clean.mp4"), camera, Settings()).images)


@pytest.mark.parametrize(
    ("name", "frame_count"), [("clean.mp4", 90), ("variable_rate.mp4", 67), ("interlaced.ts", 90)]
)
def test_video_is_tracked_at_its_own_times(data, inputs, camera, tmp_path, name, frame_count):
    summary = run(inputs / "video" / name, camera, tmp_path)
    assert summary["frames"] == frame_count
    assert summary["frames_tracked"] >= frame_count - 2
    assert evaluate_run(tmp_path, data / "phantom")["final_error"] < 0.0002


@pytest.mark.parametrize(
    ("name", "frame_count", "note"),
    [
        ("video/ten_bit.MOV", 90, ""),
        ("video/mjpeg.avi", 90, ""),
        ("video/double_size.mkv", 90, ""),
        ("video/jpeg_frames.dcm", 90, ""),
        ("video/anamorphic.mp4", 90, ""),
        ("video/rotation_180.mp4", 90, ""),
        ("video/long_audio.mkv", 90, ""),
        ("video/parts", 90, ""),
        ("images/one_missing", 89, "missing"),
        ("bags/mcap", 90, ""),
        ("bags/sqlite", 90, ""),
        ("bags/standalone.mcap.zstd", 90, ""),
        ("bags/zero_stamps", 90, "record times"),
        ("bags/bayer_jpeg", 45, ""),
        ("bags/cut_off.mcap", None, "cut off"),
    ],
)
def test_source_gives_the_clean_frames(
    inputs, camera, clean_images, tmp_path, name, frame_count, note
):
    path = inputs / name
    if path.is_file():
        path = shutil.copy(path, tmp_path / f"Nase é 1: {path.name}")
    source = open_source(str(path), None if name.startswith("bags") else camera, Settings())
    images = list(source.images)
    indices = np.array([image.stamp_ns - images[0].stamp_ns for image in images]) * 30 / 1e9
    assert len(images) == frame_count if frame_count else 20 < len(images) < 90
    assert indices == pytest.approx(np.rint(indices), abs=0.01)
    assert note in "".join(source.warnings)
    assert len(source.warnings) == bool(note)

    last_index = round(indices[-1])
    errors = [
        np.abs(make_thumbnail(images[-1]) - make_thumbnail(image)).mean()
        for image in clean_images[last_index - 2 : last_index + 3]
    ]
    assert np.argmin(errors) == 2
    assert min(errors) < 3
    images[-1].validate_size()
    K = images[-1].calibration.resize_to(960, 540).K
    assert np.allclose(K, read_calibration(camera).K)


def test_bag_is_timed_by_its_header_stamps(inputs, tmp_path):
    summary = run(inputs / "bags/mcap", None, tmp_path)
    assert summary["frames_tracked"] >= 88
    times_s = read_trajectory(tmp_path / "trajectory.tum")[0]
    assert np.diff(times_s) == pytest.approx(1 / 30, abs=1e-4)


@pytest.mark.parametrize("has_camera_file", [False, True])
def test_rectified_topic_is_not_undistorted_twice(inputs, camera, has_camera_file):
    source = open_source(
        str(inputs / "bags/image_rect"), camera if has_camera_file else None, Settings()
    )
    calibration = next(source.images).calibration.resize_to(480, 270)
    assert calibration.model == "plumb_bob"
    assert not calibration.distortion.any()
    assert calibration.K[0].tolist() == [165, 0, 234]


def test_compressed_depth_gives_metric_frames(inputs):
    settings = Settings(depth_topic="/scope/depth/compressedDepth")
    images = list(open_source(str(inputs / "bags/compressed_depth"), None, settings).images)
    assert len(images) == 10
    assert all(0.5 < np.median(image.depth[image.depth > 0]) < 2 for image in images)


def test_real_scope_held_still_is_not_frozen(data):
    source = open_source(str(data / "static/video.mp4"), data / "static/camera.yaml", Settings())
    frames = map(Rectifier(384), islice(source.images, 60))
    assert not any(frame.invalid_reason for frame in frames)


@pytest.mark.parametrize("name", ["video/black.mp4", "bags/ros1_one_frame.bag"])
def test_nothing_tracked_is_no_result(inputs, camera, tmp_path, name):
    with pytest.raises(NoResultError):
        require_result(run(inputs / name, camera if name.startswith("video") else None, tmp_path))
    assert (tmp_path / "trajectory.tum").read_text() == ""
    assert not (tmp_path / "mesh.ply").exists()


@pytest.mark.parametrize(
    ("name", "camera_name", "cause"),
    [
        ("video/cut_off.mp4", "camera/windows.yaml", "incomplete"),
        ("video/clean.mp4", "camera/no_model.yaml", "ambiguous"),
        ("video/clean.mp4", "camera/other_shape.yaml", r"\d+x\d+ .* \d+x\d+"),
        ("video/clean.mp4", "camera/uncalibrated.yaml", "matrix is empty"),
        ("video/clean.mp4", "camera/nested_aliases.yaml", "'camera_matrix' expands"),
        ("video/clean.mp4", "camera/huge_integer.yaml", "image_width"),
        ("bags/ros1_several_topics.bag", None, "hand_color/image.*--set image_topic"),
        ("bags/no_images", None, "no image topic"),
    ],
)
def test_bad_input_names_its_cause_and_writes_nothing(inputs, tmp_path, name, camera_name, cause):
    with pytest.raises(InputError, match=cause):
        run(inputs / name, camera_name and inputs / camera_name, tmp_path / "out")
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("read_file", "name", "cause"),
    [
        (read_ct_volume, "ct/header_only.nrrd", "voxel data is missing"),
        (read_structures, "structures/no_orientation.nii", "orientation"),
        (read_settings, "settings/recursive.yaml", "endo_nav"),
        (read_settings, "settings/unknown_home.yaml", "targets"),
        (read_trajectory, "trajectories/one_nan.tum", "line 41"),
    ],
)
def test_bad_file_names_its_cause(inputs, read_file, name, cause):
    with pytest.raises(InputError, match=cause):
        read_file(inputs / name)


@pytest.mark.parametrize("name", ["windows.yaml", "kalibr.yaml", "orb_slam3.yaml"])
def test_calibration_equals_the_clean_one(inputs, camera, name):
    assert repr(read_calibration(inputs / "camera" / name)) == repr(read_calibration(camera))


@pytest.mark.parametrize(("name", "fx"), [("opencv.xml", 649.505), ("usb_cam.yaml", 438.783)])
def test_other_programs_calibration_is_read(inputs, name, fx):
    assert read_calibration(inputs / "camera" / name).K[0, 0] == pytest.approx(fx, abs=1e-3)


@pytest.fixture(scope="module")
def wall_points_mm(data):
    return 1000 * read_mesh(data / "phantom/wall.ply").vertices


@pytest.mark.parametrize(
    ("name", "max_error_mm"),
    [
        ("../../phantom/ct.nrrd", 0.06),
        ("../../phantom/wall.ply", 0.06),
        ("ras.nii.gz", 0.06),
        ("dicom_tilted", 0.06),
        ("enhanced_descending", 0.1),
        ("enhanced_tilted", 0.1),
        ("dicom.zip", 0.1),
        ("dicomdir_two_series", 0.1),
        ("cbct_air_at_0", 0.1),
    ],
)
def test_each_form_of_the_ct_gives_the_same_airway(inputs, wall_points_mm, name, max_error_mm):
    airway = load_airway(inputs / "ct" / name)
    assert np.median(np.abs(airway.sdf_mm.interpolate_values(wall_points_mm))) < max_error_mm
    assert np.linalg.norm(airway.nostrils["right"] - (-114, -313, -543)) < 9
    assert not airway.invalid_reason


def test_dicomdir_selects_and_reports_the_sinus_series(inputs):
    volume = read_ct_volume(inputs / "ct/dicomdir_two_series/DICOMDIR")
    assert "series 1 of 2" in volume.notes[0]
    assert "1.5 mm apart" in volume.notes[0]
    assert "phantom" not in str(volume.notes).lower()


def test_coarse_ct_is_reported(inputs):
    assert "too coarse" in load_airway(inputs / "ct/dicom_ge").invalid_reason


def test_sheared_sform_positions_the_bright_voxel(inputs):
    volume = read_ct_volume(inputs / "ct/sheared_sform.nii")
    index, row, column = np.unravel_index(volume.slices.argmax(), volume.slices.shape)
    position_mm = volume.slice_origins_mm[index] + (column, row) @ volume.pixel_axes_mm
    assert position_mm == pytest.approx([-1, -6.02, 15], abs=0.01)


@pytest.mark.parametrize(
    ("name", "label"),
    [
        ("lps.mrk.json", "Ziel <1>"),
        ("ras.fcsv", "Ziel <1>"),
        ("table.csv", "target"),
        ("semicolons.fcsv", "target"),
    ],
)
def test_landmark_is_read_in_lps(inputs, name, label):
    (markup,) = read_markups(inputs / "landmarks" / name)
    assert (markup.label, markup.points.tolist()) == (label, [LANDMARK_MM])


def test_line_is_one_segment_through_the_landmark(inputs):
    (markup,) = read_markups(inputs / "landmarks/line.mrk.json")
    assert np.linalg.norm(np.diff(markup.points, axis=0)) == pytest.approx(30)
    assert markup.points.mean(0) == pytest.approx(LANDMARK_MM)


def test_endoscope_passes_near_the_orbit(data, inputs):
    (orbit, carotid), _ = read_structures(inputs / "structures/two_structures.seg.nrrd")
    assert (orbit.label, carotid.label) == ("Orbit", "Carotid")
    voxels_mm = np.argwhere(orbit.mask) @ orbit.voxel_axes_mm.T + orbit.origin_mm
    positions_mm = 1000 * read_trajectory(data / "phantom/reference.tum")[1][::3, :3, 3]
    distance_mm = min(np.linalg.norm(voxels_mm - point, axis=1).min() for point in positions_mm)
    assert distance_mm == pytest.approx(1.5, abs=0.5)


def test_c3vd_poses_equal_the_reference(data, inputs):
    trajectory = read_trajectory_file(inputs / "trajectories/c3vd_pose.txt")
    times_s, poses = read_trajectory(data / "phantom/reference.tum")
    assert (trajectory.format_name, trajectory.units) == ("C3VD", "mm")
    assert np.allclose(trajectory.poses, poses[:90], atol=1e-5)
    assert np.allclose(trajectory.times_s, times_s[:90], atol=1e-6)
