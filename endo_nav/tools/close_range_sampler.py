"""The outer contour of a tool's distal part, for a camera that is millimetres from its shaft."""

import numpy as np

from endo_nav.geometry.mesh import Mesh
from endo_nav.runtime.arrays import Array
from endo_nav.tools.camera_view import CameraView
from endo_nav.tools.contour_sampler import (
    COLUMN_COUNT,
    OUTWARD,
    PART,
    PART_COUNT,
    POINT,
    TANGENT,
    prepare_mesh,
)
from endo_nav.tools.tool_model import ToolModel

TIP_PART = 0
MAX_VISIBLE_LENGTH_M = 0.06
_MAX_FACE_COUNT = 3000
_SAMPLE_SPACING_RAD = 0.02
_OCCLUSION_MARGIN_RAD = 0.001
_MASK_MARGIN_PX = 5
_TIP_PART_RADII = 3.0  # length of TIP_PART, in units of the shaft's radius


class CloseRangeSampler:
    """Works on rays, so that the shaft may pass behind the camera. The mesh is in the tip frame."""

    def __init__(self, mesh: Mesh, shaft_radius_m: float) -> None:
        distances = np.linalg.norm(mesh.vertices[mesh.faces], axis=2).min(1)
        distal_mesh = mesh.select_faces(distances < MAX_VISIBLE_LENGTH_M)
        self.model = ToolModel(distal_mesh)
        self._mesh, self._normals, self._edges = prepare_mesh(distal_mesh, _MAX_FACE_COUNT)
        self._plane_offsets = np.sum(self._normals * self._mesh.vertices[self._mesh.faces[:, 0]], 1)
        self._tip_length_m = _TIP_PART_RADII * shaft_radius_m

    def sample_view_contour(self, view: CameraView, pose: Array) -> Array:
        """Return the contour points (point, COLUMN_COUNT) that lie within view.valid_mask."""
        T_camera_tip = view.T_camera_rig @ pose
        camera_center = -T_camera_tip[:3, 3] @ T_camera_tip[:3, :3]
        vertices = self._mesh.vertices - camera_center
        is_front = self._normals @ camera_center > self._plane_offsets
        edges = self._edges[is_front[self._edges[:, 2]] != is_front[self._edges[:, 3]]]
        starts = vertices[edges[:, 0]]
        ends = vertices[edges[:, 1]]
        # Equal steps of angle along each edge, by the law of sines.
        outward = np.cross(starts, ends)
        sines = np.linalg.norm(outward, axis=1)
        angles = np.arctan2(sines, np.sum(starts * ends, axis=1))
        cumulative_angles = np.cumsum(angles)
        samples = np.arange(_SAMPLE_SPACING_RAD / 2, angles.sum() - 1e-9, _SAMPLE_SPACING_RAD)
        indices = np.searchsorted(cumulative_angles, samples)
        remaining = cumulative_angles[indices] - samples
        start_weights = np.sin(remaining) * np.linalg.norm(ends[indices], axis=1)
        end_weights = np.sin(angles[indices] - remaining) * np.linalg.norm(starts[indices], axis=1)
        fractions = end_weights / (start_weights + end_weights)
        tangents = (ends - starts)[indices]
        points = starts[indices] + fractions[:, None] * tangents
        signs = np.where(is_front[edges[indices, 2]], 1, -1)
        outward = outward[indices] * (signs / sines[indices])[:, None]
        rows = np.zeros((len(points), COLUMN_COUNT))
        rows[:, POINT] = points + camera_center
        rows[:, TANGENT] = tangents / np.linalg.norm(tangents, axis=1, keepdims=True)
        rows[:, OUTWARD] = outward
        rays = points / np.linalg.norm(points, axis=1, keepdims=True)
        is_valid = self._is_in_field(view, rays @ T_camera_tip[:3, :3].T)
        outer_rays = (rays + _OCCLUSION_MARGIN_RAD * outward)[is_valid]
        rows = rows[is_valid][~self._hits_faces(outer_rays, vertices[self._mesh.faces[is_front]])]
        self._label_parts(rows)
        return rows

    @staticmethod
    def _is_in_field(view: CameraView, rays: Array) -> Array:
        assert view.valid_mask is not None
        projected = rays @ view.projection.calibration.K.T
        pixels = (projected[:, :2] / np.maximum(projected[:, 2:], 1e-3)).round().astype(int)
        size = np.array(view.valid_mask.shape[::-1])
        is_valid = (rays[:, 2] > 1e-3) & ((pixels >= 0) & (pixels < size)).all(1)
        for offset in _MASK_MARGIN_PX * np.array([[1, 1], [1, -1], [-1, 1], [-1, -1]]):
            u, v = (pixels + offset).clip(0, size - 1).T
            is_valid &= view.valid_mask[v, u]
        return np.asarray(is_valid)

    @staticmethod
    def _hits_faces(rays: Array, triangles: Array) -> Array:
        """Test rays (n, 3) from the origin against triangles (m, 3, 3) that face the origin."""
        hits = np.ones((len(rays), len(triangles)), bool)
        for corner in range(3):
            hits &= rays @ np.cross(triangles[:, corner - 1], triangles[:, corner]).T < 0
        return np.asarray(hits.any(1))

    def _label_parts(self, rows: Array) -> None:
        """The tip is one part, and the others have equal shares of the remaining points."""
        distances = np.linalg.norm(rows[:, POINT], axis=1)
        shaft_indices = np.flatnonzero(distances > self._tip_length_m)
        ranks = np.arange(len(shaft_indices)) * (PART_COUNT - 1) // max(len(shaft_indices), 1)
        rows[shaft_indices[np.argsort(distances[shaft_indices])], PART] = TIP_PART + 1 + ranks
