"""A run's trajectory errors against a reference."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from scipy.spatial.transform import Rotation

from endo_nav.geometry.frames import SECOND_NS
from endo_nav.geometry.transforms import fit_similarity, transform_points
from endo_nav.io.trajectory import TrajectoryFile, read_trajectory, read_trajectory_file
from endo_nav.pipeline.frame_log import read_frame_records
from endo_nav.runtime.arrays import Array
from endo_nav.runtime.errors import NoResultError

_TIME_TOLERANCE_S = 0.005
_MIN_POSE_COUNT = 3


def _associate_poses(reference: TrajectoryFile, estimate_path: Path) -> tuple[Array, Array, Array]:
    times_s, poses = read_trajectory(estimate_path)
    if len(reference.times_s) == 0:
        return np.zeros(0, int), reference.poses, reference.poses
    order = np.argsort(reference.times_s)
    sorted_indices = np.searchsorted(reference.times_s[order], times_s - _TIME_TOLERANCE_S)
    indices = order[sorted_indices.clip(max=len(order) - 1)]
    match_mask = np.abs(reference.times_s[indices] - times_s) <= _TIME_TOLERANCE_S
    return indices[match_mask], reference.poses[indices[match_mask]], poses[match_mask]


def associate_trajectories(reference_path: Path, estimate_path: Path) -> tuple[Array, Array, Array]:
    """Return the reference's row indices, its poses and the estimated poses at the same times."""
    return _associate_poses(read_trajectory_file(reference_path), estimate_path)


def compute_target_errors_mm(reference_poses: Array, poses: Array, depths: Array) -> Array:
    """Return the (n,) errors at depths (metres) on the optical axes, without any alignment."""
    differences = poses - reference_poses
    errors = differences[:, :3, 3] + differences[:, :3, 2] * depths[:, None]
    return np.asarray(1000 * np.linalg.norm(errors, axis=1))


def _compute_frame_times(run_directory: Path, frame_count: int) -> Array:
    """Return the times in seconds of the source's first frames; infinite beyond the run's end."""
    times_s = (
        np.array([record.stamp_ns for record in read_frame_records(run_directory)]) / SECOND_NS
    )
    if len(times_s) == 0:  # the run has no frames.csv
        times_s = read_trajectory(run_directory / "trajectory.tum")[0]
    times_s = np.unique(times_s)
    if len(times_s) < 2:
        return np.full(frame_count, np.inf)
    intervals_s = np.diff(times_s)
    frame_indices = np.r_[0, np.rint(intervals_s / np.median(intervals_s)).clip(1).cumsum()]
    return np.interp(np.arange(frame_count), frame_indices, times_s, right=np.inf)


def _compute_aligned_errors(reference_poses: Array, poses: Array) -> tuple[float, float]:
    """Return the RMS position error after a Sim(3) fit, and the RMS rotation error in degrees."""
    positions = poses[:, :3, 3]
    reference_positions = reference_poses[:, :3, 3]
    aligned = transform_points(fit_similarity(positions, reference_positions), positions)
    position_error = np.sqrt(np.mean(np.sum((aligned - reference_positions) ** 2, axis=1)))
    rotations = Rotation.from_matrix(reference_poses[:, :3, :3] @ poses[:, :3, :3].swapaxes(1, 2))
    angles = (rotations * rotations.mean().inv()).magnitude()
    return float(position_error), float(np.degrees(np.sqrt(np.mean(angles**2))))


def _evaluate_trajectory(
    run_directory: Path, suffix: str, reference: TrajectoryFile, depth_path: Path
) -> dict[str, float]:
    indices, reference_poses, poses = _associate_poses(
        reference, run_directory / f"trajectory{suffix}.tum"
    )
    path_length = np.linalg.norm(np.diff(reference.poses[:, :3, 3], axis=0), axis=1).sum()
    if len(indices) < _MIN_POSE_COUNT:
        raise NoResultError(
            f"{len(indices)} of the run's poses are within {1000 * _TIME_TOLERANCE_S:g} ms of a "
            f"reference pose, and {_MIN_POSE_COUNT} are required: check the reference's timestamps"
        )
    if path_length == 0:
        raise NoResultError("the reference does not move, so no Sim(3) alignment exists")
    position_error, rotation_error_deg = _compute_aligned_errors(reference_poses, poses)
    metrics = {
        "tracked": len(indices) / len(reference.poses),
        "error": position_error,
        "error_pct_of_path": 100 * position_error / path_length,
        "rotation_deg": rotation_error_deg,
    }
    ct_path = run_directory / f"trajectory_ct{suffix}.tum"
    if ct_path.exists() and depth_path.exists():
        indices, reference_poses, poses = _associate_poses(reference, ct_path)
        metrics["registered"] = len(indices) / len(reference.poses)
        if len(indices):
            depths = np.loadtxt(depth_path)[indices]
            errors_mm = compute_target_errors_mm(reference_poses, poses, depths)
            metrics["target_error_mm"] = errors_mm.mean()
    return metrics


def _evaluate_tools(
    run_directory: Path, reference_directory: Path, frame_count: int
) -> dict[str, float]:
    metrics = {}
    for reference_path in sorted(reference_directory.glob("rig/tools_ct/*.tum")):
        path = run_directory / "tools_ct" / reference_path.name
        if not path.exists():
            continue
        indices, reference_poses, poses = associate_trajectories(reference_path, path)
        metrics[f"{path.stem}_in_ct"] = len(indices) / frame_count
        if len(indices):
            errors_mm = compute_target_errors_mm(reference_poses, poses, np.zeros(len(indices)))
            metrics[f"{path.stem}_tip_error_mm"] = errors_mm.mean()
    return metrics


def evaluate_run(run_directory: Path, reference_path: Path) -> dict[str, Any]:
    """Return the errors of the live and the final poses, and how the reference was interpreted.

    reference_path is a trajectory file, or a directory that holds reference.tum.
    """
    if reference_path.is_dir():
        reference_path = reference_path / "reference.tum"
    reference = read_trajectory_file(reference_path)
    if not reference.has_timestamps:
        times_s = _compute_frame_times(run_directory, len(reference.poses))
        reference = replace(reference, times_s=times_s)
    depth_path = reference_path.with_name("target_depth.txt")
    metrics = {
        f"{prefix}_{name}": value
        for prefix, suffix in (("live", "_live"), ("final", ""))
        for name, value in _evaluate_trajectory(
            run_directory, suffix, reference, depth_path
        ).items()
    }
    metrics |= _evaluate_tools(run_directory, reference_path.parent, len(reference.poses))
    return {name: float(f"{value:.4g}") for name, value in metrics.items()} | {
        "reference_format": reference.format_name,
        "reference_units": reference.units,
        "error_units": "m",
        "association": "by timestamp" if reference.has_timestamps else "one row per frame",
        "alignment": "Sim(3), by Umeyama's method; none for the errors in the CT",
    }
