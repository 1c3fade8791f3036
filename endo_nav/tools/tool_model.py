"""Properties of a tool's mesh: its shaft, its symmetry and its keypoints for the pose network."""

from functools import cached_property

import numpy as np
from scipy.spatial import KDTree

from endo_nav.geometry.mesh import Mesh
from endo_nav.geometry.transforms import convert_rotvec_to_pose, transform_points
from endo_nav.networks.constants import BODY_KEYPOINTS, SHAFT_KEYPOINTS
from endo_nav.runtime.arrays import Array

_SYMMETRY_TOLERANCE_M = 0.0006
_MIN_FACET_DEPTH_M = 0.00035
_MAX_SHAFT_RADIUS_RATIO = 0.1  # of the tool's length


class ToolModel:
    """Analyzes a mesh in metres, with z along the shaft and the origin at its distal end.

    If is_curved, the part at z > 0 is the curved tip, which the pose network is not told about.
    """

    def __init__(self, mesh: Mesh, sample_count: int = 60_000, is_curved: bool = False) -> None:
        self._samples = mesh.sample_points(sample_count)[0]
        self.is_curved = is_curved
        if is_curved:
            self._samples = self._samples[self._samples[:, 2] <= 0]
        area = np.linalg.norm(mesh.compute_face_normals(), axis=1).sum()
        self._sample_spacing = np.sqrt(area / sample_count)
        self._radii = np.hypot(*self._samples[:, :2].T)
        tip_distances = -self._samples[:, 2]
        self.length = float(np.linalg.norm(np.ptp(mesh.vertices, axis=0)))
        distal_mask = (tip_distances > 0.04 * self.length) & (tip_distances < 0.15 * self.length)
        self.shaft_radius = (
            float(np.quantile(self._radii[distal_mask], 0.9)) if distal_mask.any() else 0.0
        )
        self.has_shaft = 0 < self.shaft_radius < _MAX_SHAFT_RADIUS_RATIO * self.length
        body_mask = (self._radii > 1.5 * self.shaft_radius) & (tip_distances > 0.1 * self.length)
        shaft_length = tip_distances[body_mask].min(initial=0.9 * tip_distances.max())
        self.shaft_base = np.array([0, 0, -max(shaft_length, 0.001)])  # where it meets the body

    @property
    def is_axisymmetric(self) -> bool:
        return self.has_axisymmetric_body and not self.is_curved

    @cached_property
    def has_axisymmetric_body(self) -> bool:
        rotation = convert_rotvec_to_pose(np.eye(6)[5] * 1.1)
        distances = KDTree(self._samples).query(transform_points(rotation, self._samples[:1500]))[0]
        return bool(np.quantile(distances, 0.98) < _SYMMETRY_TOLERANCE_M + 2 * self._sample_spacing)

    @cached_property
    def is_faceted(self) -> bool:
        """Whether the silhouette of an axisymmetric tool still changes with its roll.

        That of an octagonal handle changes by 8% of its radius, which would tilt a round model.
        """
        angles_rad = np.linspace(0, 2 * np.pi, 61)
        directions = np.array([np.cos(angles_rad), np.sin(angles_rad)])
        slabs = np.array_split(self._samples[np.argsort(self._samples[:, 2]), :2], 4)
        variation_m = max(np.ptp((slab @ directions).max(0)) for slab in slabs)
        return self.is_axisymmetric and bool(variation_m > _MIN_FACET_DEPTH_M)

    @cached_property
    def keypoints(self) -> Array:
        """(SHAFT_KEYPOINTS + BODY_KEYPOINTS, 7): position from shaft_base, direction, radius.

        The keypoints lie along the shaft, then through the body, then in its two outermost parts.
        """
        radius = max(self.shaft_radius, 0.0005)
        rows = [
            np.r_[-fraction * self.shaft_base, 0, 0, 1, radius]
            for fraction in np.linspace(0, 1, SHAFT_KEYPOINTS)
        ]
        body_mask = (self._samples[:, 2] <= self.shaft_base[2]) | (self._radii > 3 * radius)
        body = self._samples[body_mask] - self.shaft_base
        if len(body) < 50:
            body = self._samples - self.shaft_base
        distances = np.linalg.norm(body, axis=1)
        previous_center = np.array([0, 0, 0.005])
        shell_count = BODY_KEYPOINTS - 2
        for shell_radius in (np.arange(shell_count) + 0.4) / shell_count * distances.max():
            deviations = np.abs(distances - shell_radius)
            shell = body[deviations <= max(0.1 * distances.max(), np.sort(deviations)[10])]
            center = shell.mean(0)
            direction = previous_center - center
            direction /= np.linalg.norm(direction) + 1e-9
            axis_distances = np.linalg.norm(np.cross(shell - center, direction), axis=1)
            rows.append(np.r_[center, direction, np.median(axis_distances) + 1e-4])
            previous_center = center
        radii = np.hypot(*body[:, :2].T)
        for quantile in (0.97, 0.85):
            part = body[radii >= np.quantile(radii, quantile)]
            outward = (part[:, :2] / (np.hypot(*part[:, :2].T)[:, None] + 1e-9)).mean(0)
            rows.append(np.r_[part.mean(0), outward, 0, np.sqrt(part.var(0).sum()) + 1e-4])
        return np.array(rows)
