import numpy as np

from endo_nav.evaluation.trajectory_metrics import (
    associate_trajectories,
    compute_target_errors_mm,
    evaluate_run,
)
from endo_nav.io.trajectory import read_trajectory, write_trajectory


def test_run_is_accurate_in_the_ct_and_its_live_error_is_predicted(
    registered_run_directory, phantom
):
    metrics = evaluate_run(registered_run_directory, phantom)
    assert metrics["final_target_error_mm"] < 0.5
    assert metrics["live_target_error_mm"] < 0.6
    assert metrics["live_registered"] > 0.2
    indices, reference_poses, poses = associate_trajectories(
        phantom / "reference.tum", registered_run_directory / "trajectory_ct_live.tum"
    )
    depths = np.loadtxt(phantom / "target_depth.txt")[indices]
    errors_mm = compute_target_errors_mm(reference_poses, poses, depths)
    assert (
        np.mean(errors_mm < 2 * np.loadtxt(registered_run_directory / "predicted_tre_live.txt"))
        > 0.95
    )


def test_reference_without_timestamps_is_matched_by_frame(tmp_path, phantom):
    """The run's frame rate is not the default, its clock starts late, and it misses a frame."""
    poses = read_trajectory(phantom / "reference.tum")[1]
    indices = np.delete(np.arange(len(poses)), 40)
    for name in ("trajectory.tum", "trajectory_live.tum"):
        write_trajectory(tmp_path / name, 10**12 + indices * 40_000_000, poses[indices])
    poses[:, :3, 3] *= 1000
    np.savetxt(tmp_path / "pose.txt", poses.swapaxes(1, 2).reshape(-1, 16), delimiter=",")
    metrics = evaluate_run(tmp_path, tmp_path / "pose.txt")
    assert (metrics["reference_format"], metrics["reference_units"]) == ("C3VD", "mm")
    assert metrics["alignment"].startswith("Sim(3)")
    assert metrics["final_error"] < 1e-8
    assert metrics["final_tracked"] > 0.99
