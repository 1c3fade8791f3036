import json
import shutil

import pytest

from endo_nav.api import InputError, OutputWriter, Settings, register_run
from endo_nav.config.settings import format_run_settings
from endo_nav.pipeline.run_files import read_run_settings
from endo_nav.registration.registrar import Registrar
from endo_nav.registration.result import Registration, RegistrationState


@pytest.fixture
def run_directory(tmp_path, registered_run_directory):
    ignore = shutil.ignore_patterns("depth")
    return shutil.copytree(registered_run_directory, tmp_path / "run", ignore=ignore)


@pytest.fixture
def failed_registrars(monkeypatch, airway):
    """Makes each final registration fail without a search, and collects its registrar."""
    registrars = []

    def fail_registration(registrar, _snapshot):
        registrars.append(registrar)
        return Registration(RegistrationState.FAILED, "no hypothesis fits")

    monkeypatch.setattr(Registrar, "register_final_map", fail_registration)
    monkeypatch.setattr("endo_nav.registration.airway.load_airway", lambda *_, **__: airway)
    return registrars


def test_failed_registration_replaces_the_summary_and_the_report(
    run_directory, phantom, failed_registrars
):
    earlier_summary = json.loads((run_directory / "summary.json").read_text())
    register_run(str(run_directory), str(phantom / "ct.nrrd"))
    expected = {"state": "failed", "reason": "no hypothesis fits", "predicted_tre_mm": None}
    summary = json.loads((run_directory / "summary.json").read_text())
    assert summary == earlier_summary | {"registration": expected}
    report = (run_directory / "report.html").read_text()
    assert "failed: no hypothesis fits" in report
    assert "registered: predicted error" not in report
    for name in ("trajectory_ct.tum", "mesh_ct.ply", "slicer"):
        assert not (run_directory / name).exists()
    assert json.loads((run_directory / "earlier/1/summary.json").read_text()) == earlier_summary


def test_saved_settings_are_the_defaults(run_directory, phantom, failed_registrars):
    saved_settings = Settings(viewing_angle=70, side="left")
    (run_directory / "run_settings.yaml").write_text(format_run_settings(saved_settings))
    register_run(run_directory, phantom / "ct.nrrd", Settings(side="unknown"))
    assert (failed_registrars[0].viewing_angle, failed_registrars[0].side) == (70, "unknown")


def test_selected_series_is_saved_for_compare(run_directory, phantom, failed_registrars):
    register_run(run_directory, phantom / "ct.nrrd", Settings(ct_series=2, side="left"))
    assert read_run_settings(run_directory) == Settings(ct_series=2)


def test_missing_gltf_file_is_built_again(run_directory, phantom, failed_registrars):
    size = (run_directory / "mesh.glb").stat().st_size
    (run_directory / "mesh.glb").unlink()
    register_run(run_directory, phantom / "ct.nrrd")
    assert (run_directory / "mesh.glb").stat().st_size == pytest.approx(size, rel=0.02)


def test_run_without_saved_settings_or_frame_log_is_registered(run_directory, phantom):
    for name in ("run_settings.yaml", "frames.csv", "events.csv", "source_camera.yaml"):
        (run_directory / name).unlink()
    assert register_run(run_directory, phantom / "ct.nrrd").state == RegistrationState.REGISTERED
    assert "registered: predicted error" in (run_directory / "report.html").read_text()


def test_running_run_is_not_registered(run_directory, phantom):
    with OutputWriter(run_directory), pytest.raises(InputError, match="another run"):
        register_run(run_directory, phantom / "ct.nrrd")
