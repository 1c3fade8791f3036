"""Picks, from the command line: `register --picks`, `check` and `pick`."""

import csv
import json
import re
import shutil

import numpy as np
import pytest
from typer.testing import CliRunner

from endo_nav.cli.main import app
from endo_nav.config.settings import Settings
from endo_nav.evaluation.trajectory_metrics import evaluate_run
from endo_nav.geometry.mesh import Mesh
from endo_nav.geometry.surface_query import SurfaceQuery
from endo_nav.geometry.transforms import make_look_at_pose, transform_points
from endo_nav.io.calibration import read_calibration
from endo_nav.io.trajectory import read_trajectory
from endo_nav.pipeline.finished_run import FinishedRun
from endo_nav.pipeline.offline import run
from endo_nav.pipeline.offline_registration import register_run
from endo_nav.pipeline.registration_check import check_run, measure_surface_distance
from endo_nav.runtime.errors import InputError

LABELS = ["A", "<b>[red]B</script>", "C", "D"]
FRAME_INDICES = [30, 60, 90, 120]
RAYS = np.array([[0.6, 0.1, 1], [-0.6, 0.2, 1], [0.5, -0.4, 1], [-0.4, 0.5, 1]])


@pytest.fixture
def run_directory(tmp_path, registered_run_directory):
    ignore = shutil.ignore_patterns("depth")
    return shutil.copytree(registered_run_directory, tmp_path / "run", ignore=ignore)


@pytest.fixture(scope="module")
def true_picks(phantom, anatomy):
    """Rows of picks, and the true surface points in mm that they show."""
    times_s, poses = read_trajectory(phantom / "reference.tum")
    pixels = read_calibration(phantom / "camera.yaml").project_normalized_points(RAYS[:, :2])
    points_mm = []
    for index, ray in zip(FRAME_INDICES, RAYS, strict=True):
        samples_mm = 1000 * transform_points(poses[index], np.outer(np.arange(0, 0.05, 1e-5), ray))
        points_mm.append(samples_mm[np.argmax(anatomy.interpolate_sdf_mm(samples_mm) < 0)])
    return list(zip(LABELS, times_s[FRAME_INDICES], *pixels.T, strict=True)), np.array(points_mm)


def write_inputs(directory, rows, points_mm):
    points = [
        {"label": label, "position": position.tolist()}
        for label, position in zip(LABELS, points_mm, strict=True)
    ]
    markup = {"type": "Fiducial", "coordinateSystem": "LPS", "controlPoints": points}
    (directory / "points.mrk.json").write_text(json.dumps({"markups": [markup]}))
    with (directory / "picks.csv").open("w", newline="") as file:
        csv.writer(file).writerows([("label", "time_s", "u", "v"), *rows])
    return directory / "points.mrk.json", directory / "picks.csv"


def invoke_cli(*argv):
    return CliRunner().invoke(app, list(map(str, argv)), catch_exceptions=False).output


def test_check_measures_a_known_displacement(tmp_path, run_directory, true_picks):
    rows, points_mm = true_picks
    rows = [*rows, ("A", 99, 200, 150), ("other", 1, 200, 150)]
    landmarks, picks = write_inputs(tmp_path, rows, points_mm + np.outer([0, 0, 1, 0], [0, 0, 4]))
    check_run(str(run_directory), str(landmarks), str(picks))
    output = invoke_cli("check", run_directory, "--landmarks", landmarks, "--picks", picks)

    points = json.loads((run_directory / "check.json").read_text())["points"]
    assert [point["measured_tre_mm"] for point in points[:4]] == pytest.approx(
        [0, 0, 4, 0], abs=1.2
    )
    assert points[2]["error_lps_mm"] == pytest.approx([0, 0, -4], abs=1.2)
    assert max(points[index]["lateral_error_mm"] for index in (0, 1, 3)) < 0.7
    assert max(points[index]["surface_distance_mm"] for index in (0, 1, 3)) < 0.7
    assert all(0 < point["predicted_tre_mm"] < 1.5 for point in points[:4])
    assert (len(points), points[4]["measured_tre_mm"]) == (5, None)
    assert "no frame was tracked at 99.000 s" in output
    assert LABELS[1] in output
    report = (run_directory / "report.html").read_text()
    assert report.count("Measured target registration error") == 1
    assert f"<td>{points[2]['measured_tre_mm']:.2f}</td>" in report
    assert LABELS[1] not in report


@pytest.mark.parametrize(("elevation_deg", "expected_note"), [(9, "at 9 degrees"), (40, "^$")])
def test_grazing_pick_is_flagged(elevation_deg, expected_note):
    plane = Mesh(np.array([[-1.0, -1, 0], [1, -1, 0], [0, 1, 0]]), np.array([[0, 1, 2]]))
    direction = np.array([1, 0, -np.tan(np.radians(elevation_deg))])
    view_pose = make_look_at_pose(-direction, direction, np.array([0, 1.0, 0]))
    row = measure_surface_distance(
        SurfaceQuery(plane), np.diag([10.0, 10, 10, 1]), np.array([0, 0, 0.3]), view_pose
    )
    assert row["surface_distance_mm"] == pytest.approx(0.3)
    assert re.search(expected_note, row["note"])


def test_register_uses_picks_and_archives_the_check(tmp_path, run_directory, phantom, true_picks):
    landmarks, picks = write_inputs(tmp_path, *true_picks)
    check_run(run_directory, landmarks, picks)
    options = "--ct", phantom / "ct.nrrd", "--landmarks", landmarks, "--picks", picks
    assert "Registered" in invoke_cli("register", run_directory, *options)
    assert (run_directory / "earlier/1/registration.json").exists()
    assert not (run_directory / "check.json").exists()
    assert "Measured target" not in (run_directory / "report.html").read_text()
    points = check_run(run_directory, landmarks, picks)["points"]
    assert all(point["used_for_registration"] for point in points)


@pytest.mark.parametrize(
    ("row", "pattern"),
    [(("A", 1, 5000, 10), r"\(5000, 10\) is outside the 432x324"), (("Z", 1, 9, 9), "no pick has")],
)
def test_unusable_pick_is_refused(tmp_path, run_directory, true_picks, row, pattern):
    with pytest.raises(InputError, match=pattern):
        check_run(run_directory, *write_inputs(tmp_path, [row], true_picks[1]))


def test_pick_page_holds_the_frames_of_the_interval(tmp_path, phantom, true_picks):
    landmarks, _ = write_inputs(tmp_path, *true_picks)
    argv = [
        *("pick", phantom / "video.mp4", "--camera", phantom / "camera.yaml"),
        *("--landmarks", landmarks, "--out", tmp_path / "picks.html", "--start", 1, "--end", 1.25),
    ]
    assert "8 frames" in invoke_cli(*argv)
    page = (tmp_path / "picks.html").read_text()
    assert '"time_s": 1.0, "width": 432, "height": 324' in page
    assert LABELS[1] not in page
    with pytest.raises(InputError, match="exists"):
        invoke_cli(*argv)


def test_real_colon_video_is_registered_within_a_millimetre(tmp_path, data):
    colon = data / "colon"
    run(colon / "video.mp4", colon / "camera.yaml", tmp_path)
    settings = Settings(landmarks=str(colon / "fiducials.mrk.json"))
    register_run(tmp_path, colon / "ct.nrrd", settings, picks=colon / "picks.csv")
    metrics = evaluate_run(tmp_path, colon)
    assert metrics["final_registered"] > 0.9
    assert metrics["final_target_error_mm"] < 1
    assert not (tmp_path / "resection/ct_updated.nrrd").exists()


def test_pick_is_corrected_by_the_estimated_lens(tmp_path, registered_run_directory, true_picks):
    finished_run = FinishedRun(registered_run_directory)
    finished_run.atlas.keyframe_states["lens"] = 0, np.log(1.25), 0, 0, 0
    picked = finished_run.read_picked_fiducials(*write_inputs(tmp_path, *true_picks))[0]
    ray = finished_run.find_pose(picked.pick.time_s, 0.01)[:3, :3].T @ picked.view_pose[:3, 2]
    assert ray[:2] / ray[2] == pytest.approx(RAYS[0, :2] / 1.25, abs=1e-3)
