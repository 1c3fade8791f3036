"""Fits a Deformation to point-to-surface residuals, under a random-walk model of the map's drift.

The rate of that drift is estimated too, so a map from poor video predicts a larger error wherever
the CT does not constrain it.
"""

from dataclasses import dataclass

import numpy as np
from scipy.sparse.csgraph import minimum_spanning_tree
from scipy.spatial.distance import cdist

from endo_nav.config.options.registration import RegistrationOptions
from endo_nav.geometry.transforms import get_scale, transform_points
from endo_nav.registration.airway import Airway
from endo_nav.registration.deformation import (
    NODE_PARAMETER_COUNT,
    Deformation,
    compute_blend_weights,
    compute_displacement_jacobians,
)
from endo_nav.registration.sdf_alignment import MovingPoints, SdfGrid, linearize_residuals
from endo_nav.registration.soft_tissue import compute_offset_basis_mm
from endo_nav.registration.uncertainty import RESIDUAL_QUANTILE, compute_cell_weights
from endo_nav.runtime.arrays import Array

_LOSS_SCALES_MM = (1.2, 0.9, 0.7, 0.5, 0.4, 0.4, 0.4, 0.4)  # Of the Cauchy loss, by iteration.
_MAX_RESIDUAL_MM = 2.5  # Also assigned to a point whose normal opposes the surface's.
# The drift of translation in mm and of rotation in radians, relative to that of the log scale.
_RELATIVE_DRIFT_SIGMAS = np.repeat([1.5, 0.2, 1.0], [3, 3, 1])
_POINT_VARIANCE_FACTOR = 9.0  # A landmark's variance leaves out its host's error.
_MEASUREMENTS_PER_CELL = 6.0  # Independent ones; calibrated on simulated and rendered runs.
# The prior holds the drift back wherever the surface is smooth, so its estimate is too low.
_DRIFT_FACTOR = 1.7
# Nearer to the wall, landmarks leave the view sooner, so the map drifts more for each millimeter.
_NOMINAL_RANGE_MM = 8.0


@dataclass(frozen=True)
class DeformationFit:
    deformation: Deformation
    residual_mm: float  # The RESIDUAL_QUANTILE of the distances that remain.
    surface_offset_mm: float
    drift_sigma: float  # See RegistrationOptions.min_drift_sigma.


def _select_node_centers(points_mm: Array, spacing_mm: float) -> Array:
    """Farthest point sampling, from the last point, until all are within spacing_mm of a node."""
    indices = [len(points_mm) - 1]
    distances_mm = np.linalg.norm(points_mm - points_mm[-1], axis=1)
    while distances_mm.max() > spacing_mm:
        indices.append(int(distances_mm.argmax()))
        new_distances_mm = np.linalg.norm(points_mm - points_mm[indices[-1]], axis=1)
        distances_mm = np.minimum(distances_mm, new_distances_mm)
    return points_mm[indices]


def _build_drift_prior(centers_mm: Array, rates: Array) -> Array:
    """Return the information of the node parameters, and of a last one, at a drift_sigma of 1.

    Neighbors on the minimum spanning tree differ by a drift whose variance grows with distance.
    rates (k,) multiply that variance around each node.
    """
    size = NODE_PARAMETER_COUNT
    information = np.zeros((size * len(centers_mm) + 1,) * 2)
    tree = minimum_spanning_tree(cdist(centers_mm, centers_mm)).tocoo()
    for first, second, length_mm in zip(tree.row, tree.col, tree.data, strict=True):
        half_edge_mm = (centers_mm[second] - centers_mm[first]) / 2
        # The difference of the two similarities, expressed at the edge's midpoint.
        jacobian = np.hstack([np.eye(size), -np.eye(size)])
        jacobian[:3, :size] = compute_displacement_jacobians(half_edge_mm)
        jacobian[:3, size:] = -compute_displacement_jacobians(-half_edge_mm)
        rows = np.r_[size * first + np.arange(size), size * second + np.arange(size)]
        variances = _RELATIVE_DRIFT_SIGMAS**2 * length_mm * rates[[first, second]].mean()
        information[np.ix_(rows, rows)] += jacobian.T / variances @ jacobian
    return information


def _compute_jacobian(
    residuals_mm: Array, rigid_rows: Array, offsets_mm: Array, blend_weights: Array, basis_mm: Array
) -> Array:
    """Extend (n, 8) rows of linearize_residuals to k nodes, at (n, k, 3) offsets from them.

    The residuals are relative to the local scale. Otherwise the fit would shrink a noisy map, and
    explain the gap to the wall as swelling.
    """
    gradients = np.broadcast_to(rigid_rows[:, None, :3], offsets_mm.shape)
    scale_rows = np.sum(offsets_mm * gradients, axis=-1) - residuals_mm[:, None]
    node_rows = np.dstack([gradients, np.cross(offsets_mm, gradients), scale_rows])
    node_rows *= blend_weights[..., None]
    return np.asarray(np.c_[node_rows.reshape(len(rigid_rows), -1), -basis_mm, rigid_rows[:, -1]])


def fit_deformation(
    airway: Airway,
    moving: MovingPoints,
    S: Array,
    poses: Array,
    targets: Array,
    initial_guess: DeformationFit | None,
    options: RegistrationOptions,
) -> DeformationFit:
    """Refine S (normalized map coordinates to mm) non-rigidly.

    poses (k, 4, 4) are the keyframes' and targets (k + 1, 3) their look-at points, followed by the
    current one. The nodes lie among the targets, and the first node is the last of them.
    initial_guess must have been fitted on top of the same map-to-CT similarity.
    """
    scale = float(get_scale(S))
    points_mm = transform_points(S, moving.points)
    normals = moving.normals @ S[:3, :3].T / scale
    targets_mm = transform_points(S, targets)
    centers_mm = _select_node_centers(targets_mm, options.node_spacing_mm)
    blend_weights = compute_blend_weights(points_mm, centers_mm)
    offsets_mm = points_mm[:, None] - centers_mm
    cell_weights = _MEASUREMENTS_PER_CELL * compute_cell_weights(points_mm, options)
    point_variances_mm2 = _POINT_VARIANCE_FACTOR * moving.variances * scale**2
    basis_mm = compute_offset_basis_mm(points_mm, blend_weights, (S @ poses)[:, :3, 3], options)
    basis_size = basis_mm.shape[1]
    node_size = NODE_PARAMETER_COUNT * len(centers_mm)
    ranges_mm = scale * np.linalg.norm(moving.points - moving.camera_centers, axis=1)
    drift_rates = (_NOMINAL_RANGE_MM / ranges_mm) @ blend_weights / (blend_weights.sum(0) + 1e-9)
    drift_prior = np.pad(_build_drift_prior(centers_mm, drift_rates.clip(min=1)), (0, basis_size))
    fixed_prior = np.diag(
        np.repeat([1e-4, 1, options.surface_offset_sigma_mm**-2], [node_size, basis_size, 1])
    )
    sdf = SdfGrid.from_voxel_grid(airway.sdf_mm)

    parameters = np.zeros(len(drift_prior))  # Of the nodes, of basis_mm, and the surface offset.
    corrections = parameters[:node_size].reshape(-1, NODE_PARAMETER_COUNT)  # A view.
    drift_sigma = options.min_drift_sigma
    if initial_guess is not None:
        corrections[:] = initial_guess.deformation.interpolate_corrections(centers_mm)
        parameters[-1] = initial_guess.surface_offset_mm
        drift_sigma = initial_guess.drift_sigma
    field = Deformation(centers_mm, corrections, np.zeros(0), np.zeros(0))
    for loss_scale_mm in _LOSS_SCALES_MM:
        displaced = moving._replace(points=field.displace_points(points_mm), normals=normals)
        residuals_mm, rows = linearize_residuals(sdf, np.eye(4), float(parameters[-1]), displaced)
        residuals_mm -= basis_mm @ parameters[node_size:-1]
        distances_mm = np.fmin(np.abs(residuals_mm), _MAX_RESIDUAL_MM)
        residual_mm = float(np.quantile(distances_mm, RESIDUAL_QUANTILE))
        weights = np.isfinite(residuals_mm) * cell_weights
        weights /= 1 + point_variances_mm2 / loss_scale_mm**2
        weights /= 1 + (distances_mm / loss_scale_mm) ** 2
        weights /= residual_mm**2 + options.ct_surface_sigma_mm**2
        residuals_mm = np.nan_to_num(residuals_mm)
        jacobian = _compute_jacobian(residuals_mm, rows, offsets_mm, blend_weights, basis_mm)
        weighted_jacobian = jacobian.T * weights
        prior = drift_prior / drift_sigma**2 + fixed_prior
        covariance = np.linalg.inv(weighted_jacobian @ jacobian + prior)
        parameters -= covariance @ (weighted_jacobian @ residuals_mm + prior @ parameters)
        # MacKay's update: the drift's squared size over the number of its determined directions.
        determined_count = corrections[1:].size - np.sum(covariance * drift_prior) / drift_sigma**2
        variance = parameters @ drift_prior @ parameters / max(determined_count, 1.0)
        drift_sigma = float(
            np.clip(
                _DRIFT_FACTOR * np.sqrt(abs(variance)),
                options.min_drift_sigma,
                options.max_drift_sigma,
            )
        )

    node_rows = np.arange(corrections.size).reshape(corrections.shape)
    order = np.argsort(distances_mm)
    cumulative_weights = np.cumsum(blend_weights[order] + 1e-9, axis=0)
    quantile_indices = np.argmax(
        cumulative_weights >= RESIDUAL_QUANTILE * cumulative_weights[-1], axis=0
    )
    node_sigmas_mm = np.hypot(distances_mm[order[quantile_indices]], options.ct_surface_sigma_mm)
    deformation = Deformation(
        centers_mm,
        corrections,
        covariance[node_rows[:, :, None], node_rows[:, None]],
        options.noise_floor_ratio * node_sigmas_mm,
    )
    return DeformationFit(deformation, residual_mm, float(parameters[-1]), drift_sigma)
