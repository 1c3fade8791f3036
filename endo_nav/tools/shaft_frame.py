"""The frame in which a tool is tracked: along its straight shaft, which a curved tip leaves."""

import numpy as np
from scipy.spatial.transform import Rotation

from endo_nav.geometry.mesh import Mesh
from endo_nav.geometry.transforms import make_transform
from endo_nav.runtime.arrays import Array

_SHELL_COUNT = 100
_MIN_SHAFT_SHELL_COUNT = 20
_MAX_SHAFT_RADIUS_RATIO = 0.05  # of the tool's length
_MIN_CURVE_RAD = np.radians(5)


def estimate_centerline(mesh: Mesh, shell_width: float) -> tuple[Array, Array]:
    """Return the centroid (n, 3) and RMS radius (n,) of the surface in shells around the tip."""
    points = mesh.sample_points(60_000)[0]
    shells = (np.linalg.norm(points, axis=1) / shell_width).astype(int)
    counts = np.maximum(np.bincount(shells), 1)
    centers = np.stack([np.bincount(shells, column) / counts for column in points.T], axis=1)
    squared_radii = np.sum((points - centers[shells]) ** 2, axis=1)
    return centers, np.sqrt(np.bincount(shells, squared_radii) / counts)


def find_shaft_frame(mesh: Mesh) -> Array | None:
    """Return T_tip_shaft for a curved tool, given its mesh in the tip frame; otherwise None.

    The shaft frame has z along the straight part of the shaft, and its origin where that ends.
    """
    length = float(np.linalg.norm(mesh.vertices, axis=1).max())
    centers, radii = estimate_centerline(mesh, length / _SHELL_COUNT)
    shaft_radius = np.median(radii[4:_MIN_SHAFT_SHELL_COUNT])
    body_shells = np.flatnonzero(radii[10:] > 2 * shaft_radius) + 10
    end = body_shells.min(initial=_SHELL_COUNT - 2) - 1
    if end < _MIN_SHAFT_SHELL_COUNT or shaft_radius > _MAX_SHAFT_RADIUS_RATIO * length:
        return None
    proximal_centers = centers[2 * end // 3 : end]
    origin = proximal_centers.mean(0)
    axis = np.linalg.svd(proximal_centers - origin)[2][0]
    axis *= np.sign(axis @ -origin)
    # Each shell's centroid is noisy, so the axis is refined as that of a cylinder's normals.
    face_shells = np.linalg.norm(mesh.vertices[mesh.faces], axis=2) / length * _SHELL_COUNT
    is_shaft_face = (face_shells.max(1) > 2 * end // 3) & (face_shells.min(1) < end)
    normals = mesh.compute_face_normals()[is_shaft_face]
    normals = normals[np.abs(normals @ axis) < 0.1 * np.linalg.norm(normals, axis=1)]
    if len(normals) < 3:
        return None
    refined_axis = np.linalg.eigh(normals.T @ normals)[1][:, 0]
    axis = refined_axis * np.sign(refined_axis @ axis)
    deviations = np.linalg.norm(np.cross(centers[:end] - origin, axis), axis=1)
    if (
        axis[2] > np.cos(_MIN_CURVE_RAD)
        and np.linalg.norm(np.cross(origin, axis)) < 2 * shaft_radius
    ):
        return None
    curve_shell = np.flatnonzero(deviations[: 2 * end // 3] > 0.5 * shaft_radius).max(initial=0)
    origin += axis * (axis @ (centers[curve_shell + 2] - origin))
    return make_transform(Rotation.align_vectors([axis], [[0, 0, 1]])[0].as_matrix(), origin)
