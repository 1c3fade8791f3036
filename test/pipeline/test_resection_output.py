import json
import shutil
from dataclasses import replace

import numpy as np
import pytest
import SimpleITK as sitk

from endo_nav.config.settings import Settings
from endo_nav.io.trajectory import read_trajectory
from endo_nav.pipeline.final_outputs import write_final_outputs
from endo_nav.pipeline.finished_run import FinishedRun
from endo_nav.pipeline.results import FinalMap
from endo_nav.registration.result import read_registration


def test_unchanged_patient_has_no_removed_tissue(registered_run_directory):
    directory = registered_run_directory / "resection"
    assert json.loads((directory / "resection.json").read_text())["removed_volume_ml"] == 0
    assert not (directory / "ct_updated.nrrd").exists()


def test_tissue_across_the_path_is_removed_from_the_ct(
    tmp_path, registered_run_directory, phantom, airway
):
    center_mm = 1000 * read_trajectory(phantom / "reference.tum")[1][90, :3, 3]
    grid = airway.sdf_mm
    points_mm = grid.convert_indices_to_points(np.moveaxis(np.indices(grid.values.shape), 0, -1))
    ball_sdf_mm = np.linalg.norm(points_mm - center_mm, axis=-1) - 4
    preoperative = replace(
        airway,
        sdf_mm=replace(grid, values=np.minimum(grid.values, ball_sdf_mm)),
        hounsfield=replace(grid, values=np.where(ball_sdf_mm <= 0, 40, airway.hounsfield.values)),
    )
    for name in ("report.html", "mesh_watertight.ply"):
        shutil.copy(registered_run_directory / name, tmp_path)
    run = FinishedRun(registered_run_directory)
    registration = read_registration(run.directory)
    final_map = FinalMap(run.atlas, 0, run.trajectory, run.mesh, registration, preoperative)
    write_final_outputs(
        tmp_path, Settings(), final_map, None, (run.directory / "mesh.glb").read_bytes()
    )

    volumes = json.loads((tmp_path / "resection/resection.json").read_text())
    expected_ml = np.sum((ball_sdf_mm <= 0) & (grid.values > 0)) / 8000
    # 0.1 mm of surface error on both walls of this 4 mm passage is 5%.
    assert volumes["observed_volume_ml"] == pytest.approx(expected_ml, rel=0.15)
    assert volumes["unobserved_volume_ml"] < 0.15 * expected_ml
    for name, expected in (("ct_updated.nrrd", -1000), ("removed_tissue.seg.nrrd", 1)):
        image = sitk.ReadImage(tmp_path / "resection" / name)
        assert image[image.TransformPhysicalPointToIndex(center_mm)] == expected
    assert image.GetMetaData("Segment1_Name") == "Removed, unobserved"
    assert f"{volumes['removed_volume_ml']:.2f} ml" in (tmp_path / "report.html").read_text()
