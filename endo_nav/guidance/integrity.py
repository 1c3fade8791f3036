"""Integrity monitoring: whether a frame's pose may be given in the CT, and its predicted error."""

import math
from dataclasses import dataclass, field

import numpy as np

from endo_nav.config.options.integrity import IntegrityOptions
from endo_nav.geometry.transforms import get_scale
from endo_nav.geometry.voxel_grid import VoxelGrid
from endo_nav.guidance.axis_error import compute_axis_errors_mm
from endo_nav.registration.result import Registration, RegistrationState
from endo_nav.registration.view_depth import measure_view_depths_mm
from endo_nav.runtime.arrays import Array
from endo_nav.tracking.estimate import Estimate

# Without the CT, the depth is that of the last registration's view, which may have changed since.
_MIN_UNTRACED_DEPTH_MM = 40.0


@dataclass(frozen=True)
class CtPose:
    """A camera pose in the CT that passed the integrity check."""

    registration: Registration
    T_ct_camera: Array  # (4, 4), metres
    predicted_tre_mm: float  # RMS target registration error at the point in view
    view_depth_mm: float = 0.0  # distance of the point in view along the optical axis


def select_map_registration(registration: Registration | None, map_id: int) -> Registration | None:
    """Return `registration` if it is in the registered state and belongs to `map_id`."""
    if registration is None or registration.state != RegistrationState.REGISTERED:
        return None
    return registration if registration.map_id == map_id else None


@dataclass
class IntegrityMonitor:
    """Applies a registration to an estimate only while it holds for that map and position."""

    _options: IntegrityOptions = field(default_factory=IntegrityOptions)
    _sdf_mm: VoxelGrid | None = None  # of the CT, if this process has it
    rejection_reason: str = ""  # why the last compute_ct_pose returned None

    def __post_init__(self) -> None:
        measure_view_depths_mm(self._sdf_mm, np.eye(4)[None])  # loads the kernel

    def compute_ct_pose(
        self,
        estimate: Estimate,
        registration: Registration | None,
        main_map_id: int,
        map_revision: int,
    ) -> CtPose | None:
        """Return the CT pose of `estimate`, or None with `rejection_reason` set.

        map_revision is Atlas.revision, which the registration must match.
        """
        result = self._check_integrity(estimate, registration, main_map_id, map_revision)
        self.rejection_reason = result if isinstance(result, str) else ""
        return None if isinstance(result, str) else result

    def _bound_view_depths_mm(
        self, registration: Registration, poses: Array, estimate: Estimate
    ) -> Array:
        if self._sdf_mm is None:
            depth_mm = registration.details.get("view_depth_mm", 0.0)
            return np.array([max(depth_mm, _MIN_UNTRACED_DEPTH_MM)])
        sigma = math.hypot(estimate.axis_sigma, estimate.drift_sigma)
        return measure_view_depths_mm(self._sdf_mm, poses, registration.surface_offset_mm, sigma)

    def _check_integrity(
        self,
        estimate: Estimate,
        registration: Registration | None,
        main_map_id: int,
        map_revision: int,
    ) -> CtPose | str:
        look_at_point = estimate.look_at_point
        if estimate.pose is None or estimate.covariance is None or look_at_point is None:
            return estimate.reason or "the frame is not tracked"
        if registration is None:
            return "no registration has been computed yet"
        if registration.state != RegistrationState.REGISTERED or registration.similarity is None:
            return registration.reason or f"the registration is {registration.state}"
        if not registration.map_id == main_map_id == estimate.map_id:
            return f"the scope is in map {estimate.map_id}, which is not registered"
        if registration.revision != map_revision:
            return "the registration is being updated after a loop closure or a map correction"

        mm_per_map_unit = 1000 * float(get_scale(registration.similarity))
        tracking_sigma_mm = mm_per_map_unit * np.sqrt(np.trace(estimate.covariance[:3, :3]))
        median_depth_mm = mm_per_map_unit * estimate.median_depth
        poses = registration.transform_poses_to_ct(estimate.pose)[None]
        (axis_error_mm,) = compute_axis_errors_mm(
            poses,
            self._bound_view_depths_mm(registration, poses, estimate),
            registration.center_mm,
            registration.covariance,
            estimate.axis_sigma,
            estimate.drift_sigma,
        )
        predicted_tre_mm = math.hypot(
            registration.predict_tre_mm(look_at_point), tracking_sigma_mm, axis_error_mm
        )
        alert_limit_mm = self._options.alert_limit_mm
        # Negated, so that NaN is rejected too.
        if not predicted_tre_mm <= alert_limit_mm:
            reason = (
                f"the predicted error of {predicted_tre_mm:.1f} mm exceeds "
                f"alert_limit_mm={alert_limit_mm:g}"
            )
            return f"{estimate.reason} ({reason})" if estimate.reason else reason
        return CtPose(registration, poses[0], predicted_tre_mm, median_depth_mm)
