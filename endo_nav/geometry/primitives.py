"""Meshes of simple closed solids."""

from functools import cache

import numpy as np

from endo_nav.geometry.mesh import Mesh
from endo_nav.geometry.transforms import convert_rotvec_to_pose
from endo_nav.runtime.arrays import Array

type Color = tuple[int, int, int] | Array


def make_solid_of_revolution(
    profile: list[tuple[float, float]],
    color: Color,
    offset: float = 0.0,
    tilt_deg: float = 0.0,
    sides: int = 24,
) -> Mesh:
    """Revolve a profile of (distance along -z, radius) pairs about z, and cap both ends.

    The solid is rotated by tilt_deg about y, then translated by offset along -z.
    """
    distances, radii = np.array([(profile[0][0], 0), *profile, (profile[-1][0], 0)], float).T
    rings = np.exp(2j * np.pi * np.arange(sides) / sides) * radii[:, None]
    z = np.broadcast_to(-distances[:, None], rings.shape)
    vertices = np.stack([rings.real, rings.imag, z], axis=-1).reshape(-1, 3)
    current = np.arange(len(vertices) - sides).reshape(-1, sides)
    adjacent = np.roll(current, -1, 1)
    faces = np.stack(
        [current, current + sides, adjacent, adjacent, current + sides, adjacent + sides], axis=-1
    ).reshape(-1, 3)
    pose = convert_rotvec_to_pose(np.array([0, 0, -offset, 0, np.radians(tilt_deg), 0]))
    return Mesh(vertices, faces.astype(np.int32)).set_colors(color).transform_vertices(pose)


@cache
def _make_unit_sphere(sides: int) -> Mesh:
    angles = np.linspace(0, np.pi, sides // 2 + 2)[1:-1]
    profile = [(-np.cos(angle), np.sin(angle)) for angle in angles]
    return make_solid_of_revolution(profile, (0, 0, 0), sides=sides)


def make_ellipsoid(
    center: Array | tuple[float, ...],
    radii: Array | tuple[float, ...],
    color: Color,
    sides: int = 14,
) -> Mesh:
    """Return an axis-aligned ellipsoid with sides vertices around its z axis."""
    sphere = _make_unit_sphere(sides)
    return Mesh(sphere.vertices * radii + center, sphere.faces).set_colors(color)
