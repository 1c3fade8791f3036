"""Registration from three or more fiducials, refined on the surface.

It serves a CT without nostrils, such as that of a bench phantom, where the global search has no
entry point. Lengths are in LPS mm.
"""

import logging

import numpy as np

from endo_nav.geometry.transforms import convert_rotvec_to_pose, make_transform, transform_points
from endo_nav.geometry.voxel_grid import VoxelGrid
from endo_nav.registration.deformation import compute_displacement_jacobians
from endo_nav.registration.fiducials import (
    MIN_FIDUCIAL_COUNT,
    FiducialMatches,
    describe_outliers,
    validate_fiducials,
)
from endo_nav.registration.result import Registration, RegistrationState
from endo_nav.registration.uncertainty import RESIDUAL_QUANTILE, compute_cell_weights
from endo_nav.runtime.arrays import Array

logger = logging.getLogger(__name__)

_ITERATION_COUNT = 30


def _linearize_surface(
    sdf_mm: VoxelGrid, points_mm: Array, center_mm: Array
) -> tuple[Array, Array]:
    """Return the (n,) signed distances and their (n, 7) Jacobian about center_mm.

    The Jacobian is that of the distances over the scale, so that shrinking the map gains nothing.
    """
    steps_mm = sdf_mm.spacing * np.eye(3)
    forward_mm = sdf_mm.interpolate_values(points_mm[:, None] + steps_mm)
    backward_mm = sdf_mm.interpolate_values(points_mm[:, None] - steps_mm)
    gradients = (forward_mm - backward_mm) / (2 * sdf_mm.spacing)
    residuals_mm = sdf_mm.interpolate_values(points_mm).astype(float)
    jacobian = np.einsum(
        "ni,nij->nj", gradients, compute_displacement_jacobians(points_mm - center_mm)
    )
    jacobian[:, 6] -= residuals_mm
    return residuals_mm, jacobian


def _refine_on_surface(
    sdf_mm: VoxelGrid, matches: FiducialMatches, points: Array
) -> tuple[Array, Array, float]:
    """Minimize the surface and the fiducial errors together, with Cauchy weights.

    Returns the similarity to mm, its (7, 7) covariance about the centroid of points, and the
    RESIDUAL_QUANTILE of the distances to the surface.
    """
    options = matches.options
    similarity = matches.fit_paired_points()
    point_weights = compute_cell_weights(transform_points(similarity, points), options)
    for _ in range(_ITERATION_COUNT):
        points_mm = transform_points(similarity, points)
        center_mm = points_mm.mean(0)
        residuals_mm, jacobian = _linearize_surface(sdf_mm, points_mm, center_mm)
        residual_mm = float(np.quantile(np.abs(residuals_mm), RESIDUAL_QUANTILE))
        variance_mm2 = residual_mm**2 + options.ct_surface_sigma_mm**2
        weights = point_weights / (variance_mm2 + residuals_mm**2)

        fiducials_mm = transform_points(similarity, matches.select_nearest_candidates(similarity))
        errors_mm = fiducials_mm - matches.ct_points_mm
        variances_mm2 = options.fiducial_sigma_mm**2 + variance_mm2 + np.mean(errors_mm**2, axis=1)
        jacobian = np.r_[
            jacobian, compute_displacement_jacobians(fiducials_mm - center_mm).reshape(-1, 7)
        ]
        weights = np.r_[weights, np.repeat(1 / variances_mm2, 3)]

        covariance = np.linalg.inv((jacobian.T * weights) @ jacobian)
        step = -covariance @ (jacobian.T * weights) @ np.r_[residuals_mm, errors_mm.ravel()]
        linear = np.exp(step[6]) * convert_rotvec_to_pose(step[:6])[:3, :3]
        similarity = make_transform(linear, center_mm + step[:3] - linear @ center_mm) @ similarity
    return similarity, covariance, residual_mm


def register_paired_points(
    sdf_mm: VoxelGrid, matches: FiducialMatches, surface_points: Array
) -> Registration:
    """Register a map by its fiducials and its (n, 3) surface_points, both in map units."""
    options = matches.options
    if len(matches) < MIN_FIDUCIAL_COUNT or len(surface_points) < options.min_point_count:
        return Registration(
            RegistrationState.FAILED,
            f"{len(matches)} landmarks lie on a surface of {len(surface_points)} points, and a CT "
            f"without a nasal airway requires {MIN_FIDUCIAL_COUNT} on {options.min_point_count}: "
            "pick more landmarks, on tissue that the endoscope saw from several positions",
        )
    if reason := validate_fiducials(matches):
        return Registration(RegistrationState.FAILED, reason)
    points = np.random.default_rng(0).permutation(surface_points)[: options.max_point_count]
    similarity, covariance, residual_mm = _refine_on_surface(sdf_mm, matches, points)
    sigma_mm = np.hypot(residual_mm, options.ct_surface_sigma_mm)
    details = {
        "method": "paired_point",
        "residual_mm": round(residual_mm, 3),
        "landmarks_used": len(matches),
        "fiducial_errors_mm": dict(
            zip(
                matches.labels, matches.compute_errors_mm(similarity).round(2).tolist(), strict=True
            )
        ),
    }
    registration = Registration(
        RegistrationState.REGISTERED,
        similarity=np.diag([0.001, 0.001, 0.001, 1]) @ similarity,
        centre_mm=transform_points(similarity, points.mean(0)),
        covariance=covariance,
        floor_mm=float(options.noise_floor_ratio * sigma_mm),
        target=points.mean(0),
        details=details,
    )
    predicted_tre_mm = np.mean([registration.predict_tre_mm(point) for point in points[:100]])
    # The map's depth error grows with range, and both limits grow with it in the same ratio.
    range_factor = (
        np.median(matches.compute_tolerances_mm(similarity)) / options.fiducial_tolerance_mm
    )
    max_residual_mm = range_factor * options.max_residual_mm
    logger.info("Paired-point registration: predicted_tre_mm=%.2f, %s", predicted_tre_mm, details)
    state = RegistrationState.FAILED
    if residual_mm > max_residual_mm:
        reason = (
            f"the map does not fit this CT: the surface residual is {residual_mm:.2f} mm, over the "
            f"limit of {max_residual_mm:.2f} mm; check the CT, the landmarks and the calibration"
        )
    elif outliers := describe_outliers(matches, similarity):
        reason = outliers
    elif predicted_tre_mm > options.max_deformed_tre_mm:
        state = RegistrationState.AMBIGUOUS
        reason = (
            f"the predicted error is {predicted_tre_mm:.2f} mm, over the limit of "
            f"{options.max_deformed_tre_mm:g} mm: pick more landmarks, further apart"
        )
    else:
        return registration
    return Registration(state, reason, details=details)
