"""The covariance of a registration.

The errors of neighboring map points are correlated, so the points of one grid cell together count
as about one measurement.
"""

from dataclasses import dataclass

import numpy as np

from endo_nav.config.options.registration import RegistrationOptions
from endo_nav.geometry.transforms import get_scale
from endo_nav.registration.airway import Airway
from endo_nav.registration.sdf_alignment import MovingPoints, SdfGrid, linearize_residuals
from endo_nav.runtime.arrays import Array

RESIDUAL_QUANTILE = 0.7
INVALID_RESIDUAL = 9.0  # in viewing depths: assigned to a point or a search without a match


@dataclass(frozen=True)
class RegistrationUncertainty:
    residual: float  # the RESIDUAL_QUANTILE of point-to-surface distances, in viewing depths
    viewing_depth_mm: float
    covariance: Array  # (7, 7) about the points' centroid: mm, radians, log scale
    noise_floor_mm: float

    @property
    def residual_mm(self) -> float:
        return self.residual * self.viewing_depth_mm


def compute_residual_quantile(
    airway: Airway, moving: MovingPoints, S: Array, surface_offset_mm: float
) -> float:
    """Return the RESIDUAL_QUANTILE of absolute point-to-surface distances, in viewing depths."""
    sdf = SdfGrid.from_voxel_grid(airway.sdf_mm)
    residuals = np.abs(linearize_residuals(sdf, S, surface_offset_mm, moving)[0])
    residuals = np.nan_to_num(residuals, nan=INVALID_RESIDUAL)
    return float(np.quantile(residuals, RESIDUAL_QUANTILE, method="nearest"))


def compute_cell_weights(points_mm: Array, options: RegistrationOptions) -> Array:
    """Return weights for (n, 3) points that sum to less than 1 in each grid cell."""
    cells = np.floor(points_mm / options.correlation_length_mm)
    _, cell_indices, cell_counts = np.unique(
        cells @ (1e6, 1e3, 1), return_inverse=True, return_counts=True
    )
    return np.asarray(1 / (cell_counts[cell_indices] + 4))


def estimate_uncertainty(
    airway: Airway,
    moving: MovingPoints,
    S: Array,
    surface_offset_mm: float,
    options: RegistrationOptions,
) -> RegistrationUncertainty:
    """Linearize at S (normalized map coordinates to mm), and marginalize the surface offset."""
    depth_mm = float(get_scale(S))
    residual = compute_residual_quantile(airway, moving, S, surface_offset_mm)
    sdf = SdfGrid.from_voxel_grid(airway.sdf_mm)
    residuals, jacobian = linearize_residuals(sdf, S, surface_offset_mm, moving)
    inlier_mask = np.abs(residuals) < 3 * residual
    jacobian = jacobian[inlier_mask]
    jacobian[:, 3:7] *= depth_mm  # residuals in mm, per radian and per unit of log scale
    weights = compute_cell_weights(moving.points[inlier_mask] * depth_mm, options)
    sigma_mm = float(np.hypot(residual * depth_mm, options.ct_surface_sigma_mm))
    prior_information = np.diag([*np.full(7, 1e-6), options.surface_offset_sigma_mm**-2])
    information = (jacobian.T * weights) @ jacobian / sigma_mm**2
    covariance = np.linalg.inv(information + prior_information)[:7, :7]
    return RegistrationUncertainty(
        residual, depth_mm, covariance, options.noise_floor_ratio * sigma_mm
    )
