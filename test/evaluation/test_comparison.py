import shutil

from endo_nav.evaluation.comparison import compare_run


def test_registered_run_is_compared_with_the_ct(tmp_path, registered_run_directory, phantom):
    run_directory = shutil.copytree(registered_run_directory, tmp_path / "run")
    metrics = compare_run(str(run_directory), str(phantom / "ct.nrrd"))
    assert metrics["distance"]["mean"] < 0.35
    assert metrics["area_error_pct"] < 15
    assert metrics["cross_sections"] > 10


def test_unregistered_run_is_aligned_to_another_run(tmp_path, registered_run_directory):
    run_directory = shutil.copytree(registered_run_directory, tmp_path / "run")
    (run_directory / "registration.json").unlink()
    metrics = compare_run(run_directory, registered_run_directory)
    assert metrics["unit"] != "mm"
    assert metrics["distance"]["median"] < 0.1
