"""Targets and structures in the CT, and distances to them. All lengths are LPS millimetres."""

from functools import cached_property

import numpy as np
from scipy import ndimage
from scipy.spatial import KDTree

from endo_nav.geometry.mesh import Mesh, extract_isosurface
from endo_nav.geometry.transforms import make_transform, transform_points
from endo_nav.runtime.arrays import Array

# Beyond this many voxel diagonals, the face with the nearest center is taken as the nearest face.
# The distance is then too long by less than 1/160 of a diagonal.
_EXACT_RANGE_DIAGONALS = 20
_MESH_PADDING_VOX = 2


def compute_segment_distances(point: Array, segments: Array) -> Array:
    """Return the distances (n,) from point (3,) to segments (n, 2, 3), which may have length 0."""
    offsets = point - segments[:, 0]
    directions = segments[:, 1] - segments[:, 0]
    squared_lengths = np.maximum(np.sum(directions**2, axis=1), 1e-30)
    fractions = (np.sum(offsets * directions, axis=1) / squared_lengths).clip(0, 1)
    return np.asarray(np.linalg.norm(offsets - fractions[:, None] * directions, axis=1))


class TargetRegion:
    """A point, or a polyline through points (n, 3)."""

    is_target = True

    def __init__(self, label: str, points: Array) -> None:
        self.label = label
        self.points = points
        vertices = points if len(points) > 1 else np.repeat(points, 2, axis=0)
        self.segments = np.stack([vertices[:-1], vertices[1:]], axis=1)

    def compute_signed_distance_mm(self, point_mm: Array) -> float:
        return float(compute_segment_distances(point_mm, self.segments).min())


class StructureRegion:
    """The union of the voxels of a binary mask.

    Distances are measured to the voxels' boundary faces. A distance map between voxel centers
    would place the surface half a voxel too deep, which is 1.5 mm with 3 mm slices.
    """

    is_target = False

    def __init__(self, label: str, mask: Array, voxel_axes_mm: Array, origin_mm: Array) -> None:
        """Column n of voxel_axes_mm is the step of index n; origin_mm is the center of voxel 0."""
        self.label = label
        self._mask = mask
        self._T_ct_voxel = make_transform(voxel_axes_mm, origin_mm)
        self._T_voxel_ct = np.linalg.inv(self._T_ct_voxel)
        self._diagonal_mm = float(np.linalg.norm(voxel_axes_mm))
        padded_mask = np.pad(mask, 1)
        self._face_centers_vox = np.concatenate(
            [
                np.argwhere(np.diff(padded_mask, axis=axis)) - 1 + np.eye(3)[axis] / 2
                for axis in range(3)
            ]
        )
        self._face_tree = KDTree(transform_points(self._T_ct_voxel, self._face_centers_vox))

    def compute_signed_distance_mm(self, point_mm: Array) -> float:
        """Return the distance from point_mm (3,) to the surface, negative inside."""
        center_distance_mm, face_indices = self._face_tree.query(point_mm)
        if center_distance_mm < _EXACT_RANGE_DIAGONALS * self._diagonal_mm:
            search_radius_mm = center_distance_mm + self._diagonal_mm / 2
            face_indices = self._face_tree.query_ball_point(point_mm, search_radius_mm)
        point_vox = transform_points(self._T_voxel_ct, point_mm)
        centers_vox = self._face_centers_vox[face_indices].reshape(-1, 3)
        # A face has a half-integer coordinate along its normal, and no extent in that direction.
        half_extents_vox = 0.5 - centers_vox % 1
        offsets_vox = point_vox - centers_vox
        offsets_vox -= offsets_vox.clip(-half_extents_vox, half_extents_vox)
        distance_mm = float(np.linalg.norm(offsets_vox @ self._T_ct_voxel[:3, :3].T, axis=1).min())
        index = np.rint(point_vox).astype(int)
        is_inside = np.all((index >= 0) & (index < self._mask.shape)) and self._mask[tuple(index)]
        return -distance_mm if is_inside else distance_mm

    @cached_property
    def mesh(self) -> Mesh:
        """A smoothed surface for display, which still separates the same voxel centers."""
        mask = np.pad(self._mask, _MESH_PADDING_VOX)
        values = 0.5 - ndimage.gaussian_filter(mask.astype(np.float32), 1.0)
        values = np.where(mask, np.minimum(values, -0.05), np.maximum(values, 0.05))
        mesh = extract_isosurface(values, np.full(3, -float(_MESH_PADDING_VOX)), 1.0)
        return mesh.transform_vertices(self._T_ct_voxel)


type Region = TargetRegion | StructureRegion
