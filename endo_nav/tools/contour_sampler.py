"""Points on the silhouette and the sharp creases of a tool, as seen from a camera center."""

import math
from collections import deque

import numpy as np

from endo_nav.geometry.mesh import Mesh
from endo_nav.geometry.rasterizer import rasterize_faces
from endo_nav.runtime.arrays import Array
from endo_nav.runtime.jit import jit_nogil
from endo_nav.tools.camera_view import CameraView
from endo_nav.tools.decimation import decimate_mesh
from endo_nav.tools.tool_model import ToolModel

# Columns of a contour point, in the tip frame.
POINT = slice(0, 3)
TANGENT = slice(3, 6)
OUTWARD = slice(6, 9)
IS_CREASE = 9
PART = 10
WIDTH = 11  # the shaft's diameter across the point; 0 off the shaft
COLUMN_COUNT = 12
PART_COUNT = 5
SHAFT_PART_COUNT = 2  # the other parts are concentric shells of the body around the shaft base
CURVED_TIP_PART = PART_COUNT - 1  # of a curved tool; it replaces the outermost shell
_DEPTH_BUFFER_SIZE = 400
_MAX_POINT_COUNT = 4096
_MAX_FACE_COUNT = 20_000
_CREASE_COSINE = 0.5
_SAMPLES_PER_TOOL_LENGTH = 100
# A contour is reused while the camera center moves by less than this fraction of its distance.
_MAX_REUSE_ANGLE_RAD = 0.025
_CACHED_CONTOUR_COUNT = 16


@jit_nogil
def _sample_visible_edges(
    vertices: Array,
    faces: Array,
    planes: Array,
    edges: Array,
    camera_center: Array,
    camera_axes: Array,
    bounding_radius: float,
    spacing: float,
) -> Array:
    """Sample the visible silhouette and crease edges of a mesh centered on the origin.

    planes is (face, 4), edges is as _find_mesh_edges returns it, and the columns of camera_axes
    are those of a camera that faces the origin. Fills the columns up to IS_CREASE.
    """
    distance = np.sqrt(np.sum(camera_center * camera_center))
    focal_px = (
        0.48
        * _DEPTH_BUFFER_SIZE
        * np.sqrt(max(distance**2 - bounding_radius**2, 1e-4))
        / bounding_radius
    )
    points = (vertices - camera_center) @ camera_axes
    pixels = np.empty((len(points), 2))
    depths = points[:, 2].copy()
    for n in range(len(points)):
        x_px = focal_px * points[n, 0] / depths[n] + _DEPTH_BUFFER_SIZE / 2
        y_px = focal_px * points[n, 1] / depths[n] + _DEPTH_BUFFER_SIZE / 2
        pixels[n, 0] = x_px
        pixels[n, 1] = y_px
    is_front = (
        planes[:, 0] * camera_center[0]
        + planes[:, 1] * camera_center[1]
        + planes[:, 2] * camera_center[2]
        > planes[:, 3]
    )
    inverse_depth = np.zeros((_DEPTH_BUFFER_SIZE, _DEPTH_BUFFER_SIZE), np.float32)
    no_colors = np.zeros((0, 3), np.uint8)
    no_image = np.zeros((0, 0, 3), np.uint8)
    rasterize_faces(
        pixels, depths, faces[is_front], no_colors, np.zeros(0), no_image, inverse_depth
    )
    rows = np.empty((_MAX_POINT_COUNT, COLUMN_COUNT))
    count = 0
    next_sample = spacing / 2  # arc length from the start of the current edge
    pixel_size = distance / focal_px
    for n in range(len(edges)):
        a = edges[n, 0]
        b = edges[n, 1]
        first_face = edges[n, 2]
        second_face = edges[n, 3]
        is_crease = is_front[first_face] and is_front[second_face] and edges[n, 4] == 1
        if is_front[first_face] == is_front[second_face] and not is_crease:
            continue
        du = pixels[b, 0] - pixels[a, 0]
        dv = pixels[b, 1] - pixels[a, 1]
        length_px = np.sqrt(du * du + dv * dv) + 1e-9
        # Faces wind counterclockwise from outside, so the front face gives the outward side.
        nu, nv = (
            (-dv / length_px, du / length_px)
            if is_front[first_face]
            else (dv / length_px, -du / length_px)
        )
        # Axial edges are sampled more densely: they alone constrain motion along the shaft.
        tangent = (vertices[b] - vertices[a]) / np.sqrt(np.sum((vertices[b] - vertices[a]) ** 2))
        arc_length = length_px * pixel_size * (1 + 0.8 * (abs(tangent[2]) < 0.3))
        while next_sample < arc_length and count < len(rows):
            t = next_sample / arc_length
            next_sample = next_sample + spacing
            depth = depths[a] + t * (depths[b] - depths[a])
            outward_px = 0.0 if is_crease else 1.0
            image_t = t * depths[b] / depth
            u = int(pixels[a, 0] + image_t * du + outward_px * nu + 0.5)
            v = int(pixels[a, 1] + image_t * dv + outward_px * nv + 0.5)
            if (
                0 <= u < _DEPTH_BUFFER_SIZE
                and 0 <= v < _DEPTH_BUFFER_SIZE
                and inverse_depth[v, u] * (depth + (-2.5 if is_crease else 1.0) * pixel_size) < 1
            ):
                rows[count, :3] = vertices[a] + t * (vertices[b] - vertices[a])
                rows[count, 3:6] = tangent
                rows[count, 6:9] = nu * camera_axes[:, 0] + nv * camera_axes[:, 1]
                rows[count, IS_CREASE] = is_crease
                count += 1
        next_sample = max(next_sample - arc_length, 0.0)
    return rows[:count].copy()


def _find_mesh_edges(mesh: Mesh, normals: Array) -> Array:
    """Return (edge, 5) for non-coplanar faces: two vertices, two faces and a crease flag.

    The vertices are in the winding order of the first face.
    """
    starts = mesh.faces.ravel()
    ends = np.roll(mesh.faces, -1, 1).ravel()
    face_indices = np.arange(mesh.faces.size) // 3
    keys = np.minimum(starts, ends).astype(np.int64) * len(mesh.vertices) + np.maximum(starts, ends)
    order = np.argsort(keys, kind="stable")
    pair_starts = np.flatnonzero(np.diff(keys[order]) == 0)
    first = order[pair_starts]
    second = order[pair_starts + 1]
    cosines = np.sum(normals[face_indices[first]] * normals[face_indices[second]], axis=1)
    columns = [
        starts[first],
        ends[first],
        face_indices[first],
        face_indices[second],
        cosines < _CREASE_COSINE,
    ]
    return np.stack(columns, axis=1)[cosines < 0.99999]


def prepare_mesh(mesh: Mesh, max_face_count: int) -> tuple[Mesh, Array, Array]:
    """Return the welded and decimated mesh with outward faces, its unit normals, and its edges."""
    mesh = decimate_mesh(mesh.cluster_vertices(2e-6), max_face_count)
    normals = mesh.compute_face_normals()
    if np.sum(normals * (mesh.vertices[mesh.faces[:, 0]] - mesh.vertices.mean(0))) <= 0:
        mesh = Mesh(mesh.vertices, mesh.faces[:, ::-1].copy(), mesh.colors)
        normals = -normals
    normals = normals / (np.linalg.norm(normals, axis=1)[:, None] + 1e-30)
    return mesh, normals, _find_mesh_edges(mesh, normals)


class ContourSampler:
    """Samples the contour of a mesh, which is given as for ToolModel."""

    def __init__(self, mesh: Mesh, is_curved: bool = False) -> None:
        self.model = ToolModel(mesh, is_curved=is_curved)
        mesh, normals, self._edges = prepare_mesh(mesh, _MAX_FACE_COUNT)
        self.center = (mesh.vertices.min(0) + mesh.vertices.max(0)) / 2
        self._vertices = mesh.vertices - self.center
        self._faces = mesh.faces
        self._planes = np.c_[normals, np.sum(normals * self._vertices[mesh.faces[:, 0]], axis=1)]
        self.bounding_radius = float(np.linalg.norm(self._vertices, axis=1).max())
        shaft_base = self.model.shaft_base
        body = (mesh.vertices - shaft_base)[mesh.vertices[:, 2] <= shaft_base[2] + 1e-6]
        self._body_radius = float(np.linalg.norm(body, axis=1).max(initial=1e-3))
        # Each entry is a camera center and its contour. The search thread shares them.
        self._contours: deque[tuple[list[float], Array]] = deque(maxlen=_CACHED_CONTOUR_COUNT)

    def sample_view_contour(self, view: CameraView, pose: Array) -> Array:
        """Return the contour points of a tool at pose (T_rig_tip). Do not modify them."""
        camera_center = (view.camera_center - pose[:3, 3]) @ pose[:3, :3]
        coordinates = camera_center.tolist()
        tolerance_m = _MAX_REUSE_ANGLE_RAD * math.hypot(*coordinates)
        for cached_coordinates, contour in self._contours.copy():
            if math.dist(coordinates, cached_coordinates) < tolerance_m:
                return contour
        contour = self.sample_contour(camera_center)
        self._contours.appendleft((coordinates, contour))
        return contour

    def sample_contour(self, camera_center: Array) -> Array:
        """Return contour points (point, 12) for camera_center (3,), both in the tip frame."""
        camera_center = camera_center - self.center
        forward = -camera_center / np.linalg.norm(camera_center)
        if abs(forward[2]) < 0.9:
            right = np.array([forward[1], -forward[0], 0])
        else:
            right = np.array([0, forward[2], -forward[1]])
        right /= np.linalg.norm(right)
        rows = _sample_visible_edges(
            self._vertices,
            self._faces,
            self._planes,
            self._edges,
            camera_center,
            np.stack([right, np.cross(forward, right), forward], axis=1),
            self.bounding_radius,
            self.model.length / _SAMPLES_PER_TOOL_LENGTH,
        )
        rows[:, POINT] += self.center
        self._label_parts(rows)
        return rows

    def _label_parts(self, rows: Array) -> None:
        """Fill the PART and WIDTH columns."""
        shaft_base = self.model.shaft_base
        radii = np.hypot(rows[:, 0], rows[:, 1])
        is_distal = rows[:, 2] > shaft_base[2]
        body_distances = np.linalg.norm(rows[:, POINT] - shaft_base, axis=1) / self._body_radius
        parts = np.where(
            is_distal & (radii < 3 * self.model.shaft_radius),
            rows[:, 2] / shaft_base[2] * SHAFT_PART_COUNT,
            SHAFT_PART_COUNT + body_distances * (PART_COUNT - SHAFT_PART_COUNT),
        )
        if self.model.is_curved:
            parts = np.where(
                rows[:, 2] > 0, CURVED_TIP_PART, np.minimum(parts, CURVED_TIP_PART - 1)
            )
        rows[:, PART] = parts.clip(0, PART_COUNT - 1).astype(int)
        is_shaft_side = (
            is_distal
            & (np.abs(rows[:, TANGENT][:, 2]) > 0.99)
            & (np.abs(radii / (self.model.shaft_radius + 1e-9) - 1) < 0.2)
            & (rows[:, IS_CREASE] == 0)
        )
        widths = 2 * np.abs(np.sum(rows[:, :2] * rows[:, OUTWARD][:, :2], axis=1))
        rows[:, WIDTH] = np.where(is_shaft_side, widths, 0.0)
