"""A smooth displacement field that corrects a registered map's drift.

Each node carries a small similarity about its center, and a point blends those of the nodes near
it. The map itself is never changed, so it stays independent evidence against a wrong CT.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy.spatial.distance import cdist
from scipy.spatial.transform import Rotation

from endo_nav.geometry.transforms import make_transform
from endo_nav.runtime.arrays import Array

NODE_PARAMETER_COUNT = 7  # Translation in mm, rotation vector in radians, scale minus 1.
_BLEND_SIGMA_MM = 5.0


def compute_displacement_jacobians(offsets_mm: Array) -> Array:
    """Return the (..., 3, 7) displacements, per node parameter, of (..., 3) offsets from a node."""
    jacobians = np.zeros((*offsets_mm.shape, NODE_PARAMETER_COUNT))
    jacobians[..., :3] = np.eye(3)
    # The cross product's matrix, by index: np.cross is slow for the one offset of each frame.
    jacobians[..., [2, 0, 1], [3, 4, 5]] = offsets_mm[..., [1, 2, 0]]
    jacobians[..., [1, 2, 0], [3, 4, 5]] = -offsets_mm[..., [2, 0, 1]]
    jacobians[..., 6] = offsets_mm
    return jacobians


def compute_blend_weights(points_mm: Array, centers_mm: Array) -> Array:
    """Return (n, k) weights of the nodes at centers_mm; each row sums to 1."""
    squared_distances = cdist(points_mm, centers_mm, "sqeuclidean")
    excess = squared_distances - squared_distances.min(axis=1, keepdims=True)
    weights = np.exp(-excess / (2 * _BLEND_SIGMA_MM**2))
    return np.asarray(weights / weights.sum(axis=1, keepdims=True))


@dataclass(frozen=True)
class Deformation:
    """All positions are in LPS mm, after the registration's similarity."""

    centers_mm: Array  # (k, 3)
    corrections: Array  # (k, 7)
    covariances: Array  # (k, 7, 7)
    noise_floors_mm: Array  # (k,) the error that the surface residual around each node implies

    def displace_points(self, points_mm: Array) -> Array:
        """Return the corrected (n, 3) points."""
        weights = compute_blend_weights(points_mm, self.centers_mm)
        at_origin = np.einsum(
            "kij,kj->ki", compute_displacement_jacobians(-self.centers_mm), self.corrections
        )
        return np.asarray(
            points_mm
            + weights @ at_origin
            + np.cross(weights @ self.corrections[:, 3:6], points_mm)
            + weights @ self.corrections[:, 6:] * points_mm
        )

    def interpolate_corrections(self, points_mm: Array) -> Array:
        """Return the (n, 7) parameters that nodes at points_mm would have."""
        corrections = compute_blend_weights(points_mm, self.centers_mm) @ self.corrections
        corrections[:, :3] = self.displace_points(points_mm) - points_mm
        return np.asarray(corrections)

    def compute_local_similarities(self, points_mm: Array) -> Array:
        """Return the (n, 4, 4) similarities, in meters, that the field applies around points_mm."""
        corrections = self.interpolate_corrections(points_mm)
        scales = 1 + corrections[:, 6:]
        linear = Rotation.from_rotvec(corrections[:, 3:6] / scales).as_matrix() * scales[..., None]
        offsets_mm = points_mm + corrections[:, :3] - np.einsum("nij,nj->ni", linear, points_mm)
        return make_transform(linear, 0.001 * offsets_mm)

    def predict_tres_mm(self, points_mm: Array) -> Array:
        """Return the predicted RMS error of the (n, 3) points after their correction."""
        weights = compute_blend_weights(points_mm, self.centers_mm)
        variances_mm2 = weights @ self.noise_floors_mm**2
        for index, center_mm in enumerate(self.centers_mm):
            jacobians = compute_displacement_jacobians(points_mm - center_mm)
            traces = np.sum(jacobians @ self.covariances[index] * jacobians, axis=(1, 2))
            variances_mm2 += weights[:, index] * traces
        return np.asarray(np.sqrt(variances_mm2))

    def find_nearest_nodes(self, points_mm: Array) -> Array:
        """Return the index of the node nearest to each of the (n, 3) points."""
        return np.asarray(cdist(points_mm, self.centers_mm).argmin(axis=1))

    def to_dict(self) -> dict[str, Any]:
        return {name: values.tolist() for name, values in vars(self).items()}

    @staticmethod
    def from_dict(content: dict[str, Any]) -> "Deformation":
        return Deformation(**{name: np.array(values, float) for name, values in content.items()})
