"""Detects a CT whose voxel spacing is wrong along one axis, from a registered map.

The map drifts along its length, so each segment of it gets a similarity and a surface offset of its
own. All segments share one stretch, which drift cannot imitate.
"""

from dataclasses import dataclass

import numpy as np

from endo_nav.config.options.registration import RegistrationOptions
from endo_nav.geometry.transforms import get_scale, transform_points
from endo_nav.geometry.voxel_grid import VoxelGrid
from endo_nav.registration.sdf_alignment import (
    PARAMETER_COUNT,
    MovingPoints,
    SdfGrid,
    linearize_residuals,
)
from endo_nav.registration.uncertainty import RESIDUAL_QUANTILE, compute_cell_weights
from endo_nav.runtime.arrays import Array

_AXIS_NAMES = ("left-right", "anterior-posterior", "inferior-superior")
_MAX_POINT_COUNT = 1000
_SEGMENT_LENGTH_MM = 25.0
_LOSS_SCALES_MM = (1.0, 0.7, 0.5, 0.4, 0.3, 0.3, 0.3)  # Of the Cauchy loss, by iteration.
_DAMPING = 1e-3


@dataclass(frozen=True)
class Anisotropy:
    axis: int  # of LPS
    log_stretch: float  # of the CT along that axis, relative to the map
    log_stretch_sigma: float
    residual_mm: float  # with the stretch
    isotropic_residual_mm: float

    def describe_error(self) -> str:
        percent = 100 * np.expm1(self.log_stretch)
        return (
            f"the CT is anisotropic: along its {_AXIS_NAMES[self.axis]} axis it is "
            f"{abs(percent):.0f}% {'longer' if percent > 0 else 'shorter'} than the map, and "
            f"correcting that lowers the residual from {self.isotropic_residual_mm:.2f} to "
            f"{self.residual_mm:.2f} mm; check the CT's voxel spacing, the patient and the "
            "calibration"
        )


class _SegmentedAlignment:
    def __init__(
        self, sdf_mm: VoxelGrid, moving: MovingPoints, options: RegistrationOptions
    ) -> None:
        """moving is in LPS mm."""
        self._sdf = SdfGrid.from_voxel_grid(sdf_mm)
        self._moving = moving
        self._surface_sigma_mm = options.ct_surface_sigma_mm
        self._cell_weights = compute_cell_weights(moving.points, options)
        centered_mm = moving.points - moving.points.mean(0)
        positions_mm = centered_mm @ np.linalg.eigh(centered_mm.T @ centered_mm)[1][:, -1]
        length_mm = np.ptp(np.quantile(positions_mm, [0.02, 0.98]))
        segment_count = max(int(length_mm / _SEGMENT_LENGTH_MM), 1)
        segment_indices = positions_mm.argsort().argsort() * segment_count // len(positions_mm)
        self._membership = np.eye(segment_count)[segment_indices]
        sums_mm = self._membership.T @ moving.points
        self._centers_mm = self._membership @ (sums_mm / self._membership.sum(0)[:, None])

    def fit_stretch(self, axis_mask: Array) -> tuple[float, float, float]:
        """Return the log stretch along the (3,) axis_mask, its sigma, and the residual in mm."""
        points_mm = self._moving.points
        surface_offsets_mm = np.zeros(len(points_mm))
        log_stretch = 0.0
        for loss_scale_mm in _LOSS_SCALES_MM:
            moving = self._moving._replace(points=points_mm)
            residuals_mm, rows = linearize_residuals(self._sdf, np.eye(4), 0.0, moving)
            residuals_mm -= surface_offsets_mm
            distances_mm = np.nan_to_num(np.abs(residuals_mm), nan=1e3)
            weights = self._cell_weights / (1 + (distances_mm / loss_scale_mm) ** 2)
            levers_mm = points_mm - self._centers_mm
            stretch_rows = levers_mm * rows[:, :3]
            rows[:, 3:6] = np.cross(levers_mm, rows[:, :3])
            rows[:, 6] = stretch_rows.sum(1)
            segment_rows = (self._membership[..., None] * rows[:, None]).reshape(len(rows), -1)
            jacobian = np.c_[segment_rows, stretch_rows @ axis_mask]
            weighted_jacobian = jacobian.T * weights
            inverse_hessian = np.linalg.inv(
                weighted_jacobian @ jacobian + _DAMPING * np.eye(jacobian.shape[1])
            )
            step = -inverse_hessian @ (weighted_jacobian @ np.nan_to_num(residuals_mm))
            steps = self._membership @ step[:-1].reshape(-1, PARAMETER_COUNT)
            scales = steps[:, 6:7] + step[-1] * axis_mask
            points_mm = points_mm + steps[:, :3] + np.cross(steps[:, 3:6], levers_mm)
            points_mm += scales * levers_mm
            surface_offsets_mm += steps[:, 7]
            log_stretch += step[-1]
        residual_mm = float(np.quantile(distances_mm, RESIDUAL_QUANTILE))
        sigma = np.hypot(residual_mm, self._surface_sigma_mm) * np.sqrt(inverse_hessian[-1, -1])
        return float(log_stretch), float(sigma), residual_mm


def find_anisotropy(
    sdf_mm: VoxelGrid, moving: MovingPoints, S: Array, options: RegistrationOptions
) -> Anisotropy | None:
    """Return the stretch that fits best near S (normalized coordinates to mm), if significant."""
    moving = MovingPoints(*(array[:_MAX_POINT_COUNT] for array in moving))
    points_mm = transform_points(S, moving.points)
    normals = moving.normals @ S[:3, :3].T / get_scale(S)
    alignment = _SegmentedAlignment(
        sdf_mm, moving._replace(points=points_mm, normals=normals), options
    )
    isotropic_residual_mm = alignment.fit_stretch(np.zeros(3))[2]
    best = min(
        (
            Anisotropy(axis, *alignment.fit_stretch(axis_mask), isotropic_residual_mm)
            for axis, axis_mask in enumerate(np.eye(3))
        ),
        key=lambda candidate: candidate.residual_mm,
    )
    # An error of the focal length stretches the map along the viewing direction, which is y.
    max_stretch = options.max_axial_anisotropy if best.axis == 1 else options.max_anisotropy
    min_stretch = max(max_stretch, options.min_anisotropy_sigmas * best.log_stretch_sigma)
    is_significant = (
        abs(best.log_stretch) > min_stretch
        and isotropic_residual_mm > options.min_anisotropy_residual_ratio * best.residual_mm
    )
    return best if is_significant else None
