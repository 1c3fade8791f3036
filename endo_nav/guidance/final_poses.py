"""Integrity monitoring of a finished run: which optimized poses may be given in the CT."""

from dataclasses import dataclass

import numpy as np

from endo_nav.config.options.integrity import IntegrityOptions
from endo_nav.geometry.transforms import get_scale, remove_scale, transform_points
from endo_nav.geometry.voxel_grid import VoxelGrid
from endo_nav.guidance.axis_error import compute_axis_errors_mm
from endo_nav.registration.result import Registration
from endo_nav.registration.view_depth import measure_view_depths_mm
from endo_nav.runtime.arrays import Array
from endo_nav.tracking.trajectory_store import Trajectory


@dataclass(frozen=True)
class CtTrajectory:
    """The final poses in the CT that passed the integrity check."""

    stamps_ns: Array  # (n,)
    poses: Array  # (n, 4, 4) T_ct_camera, metres
    predicted_tres_mm: Array  # (n,)


def compute_ct_trajectory(
    trajectory: Trajectory,
    registration: Registration,
    sdf_mm: VoxelGrid | None,
    options: IntegrityOptions,
) -> CtTrajectory:
    """Move an optimized trajectory into the CT, without the poses beyond the alert limit."""
    assert registration.similarity is not None
    targets = (
        trajectory.poses[:, :3, 3] + trajectory.poses[:, :3, 2] * trajectory.median_depths[:, None]
    )
    poses = registration.transform_poses_to_ct(trajectory.poses)
    deformation = registration.deformation
    if deformation is None or len(poses) == 0:
        errors_mm = np.array([registration.predict_tre_mm(target) for target in targets])
    else:
        targets_mm = 1000 * transform_points(registration.similarity, targets)
        poses = remove_scale(deformation.compute_local_similarities(targets_mm) @ poses)
        node_indices = deformation.find_nearest_nodes(targets_mm)
        sigmas = np.hypot(trajectory.axis_sigmas, trajectory.drift_sigmas)
        axis_errors_mm = compute_axis_errors_mm(
            poses,
            measure_view_depths_mm(sdf_mm, poses, registration.surface_offset_mm, sigmas),
            deformation.centers_mm[node_indices],
            deformation.covariances[node_indices],
            trajectory.axis_sigmas,
            trajectory.drift_sigmas,
        )
        errors_mm = np.hypot(deformation.predict_tres_mm(targets_mm), axis_errors_mm)
    mm_per_map_unit = 1000 * get_scale(registration.similarity)
    errors_mm = np.hypot(errors_mm, mm_per_map_unit * trajectory.target_sigmas)
    valid_mask = errors_mm <= options.alert_limit_mm
    return CtTrajectory(trajectory.stamps_ns[valid_mask], poses[valid_mask], errors_mm[valid_mask])
