"""Meshes of tools, gloved hands and rods, in meters, and images of the drape under them."""

from dataclasses import replace

import cv2
import numpy as np

from endo_nav.geometry.mesh import Mesh, concatenate_meshes
from endo_nav.geometry.primitives import Color, make_ellipsoid, make_solid_of_revolution
from endo_nav.geometry.transforms import align_z_axes, make_transform
from endo_nav.runtime.arrays import Array

STEEL_COLOR = (190, 195, 200)
GLOVE_COLOR = (225, 215, 180)
SKIN_COLOR = (215, 170, 150)
_BLOOD_COLOR = (140, 25, 25)
_WOUND_COLOR = (190, 75, 65)
_SIDE_COUNT = 10
# The other two of the four handle types are straight.
_ANGLED_HANDLE = 0
_HANDLE_WITH_POST = 1


def sample_color(rng: np.random.Generator) -> Array:
    return np.asarray(rng.uniform(15, 255, 3) * rng.uniform(0.3, 1), np.uint8)


def generate_tool_mesh(rng: np.random.Generator) -> Mesh:
    """Generate a shaft along -z with its tip at the origin, a collar and a random handle."""
    # The dimensions are in mm, and the angles in degrees.
    radius = np.exp(rng.uniform(0, 1.6))
    length = rng.uniform(50, 190)
    handle_type = rng.integers(4)
    collar_radius = radius * rng.uniform(1.7, 2.6) + rng.uniform(0, 3)
    collar_length = rng.uniform(8, 30)
    shaft_profile = [
        (0, radius * min(rng.uniform(0.2, 1.8), 1)),
        (rng.uniform(3, 10), radius),
        (length - 10 * rng.random() ** 4, radius),
        (length, collar_radius),
        (length + collar_length, collar_radius),
    ]
    parts = [make_solid_of_revolution(shaft_profile, STEEL_COLOR, sides=_SIDE_COUNT)]

    handle_radius = max(rng.uniform(7, 17), collar_radius)
    handle_radii = handle_radius * np.exp(rng.normal(0, 0.25 * rng.random(), 5))
    handle_distances = np.r_[0, np.sort(rng.random(3)), 1] * rng.uniform(35, 120)
    color = STEEL_COLOR if rng.random() < 0.2 else sample_color(rng)
    is_angled = handle_type == _ANGLED_HANDLE
    offset = length + collar_length * (0.5 if is_angled else 1)
    handle_angle = rng.uniform(25, 110) * is_angled
    stem_length = rng.uniform(15, 60) * is_angled
    handle_profile = list(zip(handle_distances + stem_length, handle_radii, strict=True))
    parts.append(make_solid_of_revolution(handle_profile, color, offset, handle_angle, _SIDE_COUNT))

    if handle_type in (_ANGLED_HANDLE, _HANDLE_WITH_POST):
        stem_radius = rng.uniform(2.5, 6)
        stem_angle = handle_angle
        if not is_angled:
            stem_length = rng.uniform(20, 50)
            stem_angle = rng.uniform(50, 100)
            offset -= collar_length / 2
        stem_profile = [(0, stem_radius), (stem_length, stem_radius)]
        parts.append(
            make_solid_of_revolution(stem_profile, STEEL_COLOR, offset, stem_angle, _SIDE_COUNT)
        )
    return concatenate_meshes(parts).transform_vertices(np.diag([0.001, 0.001, 0.001, 1]))


def make_hand_mesh(
    tool: Mesh,
    color: Color = GLOVE_COLOR,
    grip_fraction: float = 0.85,
    roll_angle: float = 0.0,
    finger_count: int = 3,
) -> Mesh:
    """Return a hand in the tool's frame, grip_fraction of the way from its tip to its far end."""
    tip_distances = np.linalg.norm(tool.vertices, axis=1)
    tool_length = tip_distances.max()
    handle_end = tool.vertices[tip_distances > 0.92 * tool_length].mean(0)
    handle_start = np.zeros(3)
    if np.hypot(*handle_end[:2]) > 0.01:  # An angled handle starts at the end of the shaft.
        on_axis_mask = np.hypot(*tool.vertices[:, :2].T) < 1e-6
        handle_start[2] = tool.vertices[on_axis_mask, 2].min(initial=0)
    handle_axis = handle_end - handle_start

    palm_direction = np.array([np.sin(roll_angle), np.cos(roll_angle), 0])
    fingers = [
        make_ellipsoid(
            0.008 * palm_direction + (0, 0, 0.019 * (index - (finger_count - 1) / 2)),
            (0.021, 0.015, 0.009),
            color,
        )
        for index in range(finger_count)
    ]
    palm = make_ellipsoid(0.036 * palm_direction, (0.03, 0.026, 0.04), color)
    wrist = make_ellipsoid(0.06 * palm_direction + (0, 0, 0.04), (0.025, 0.025, 0.045), color)
    grip_offset = (1 - grip_fraction) * tool_length * handle_axis / np.linalg.norm(handle_axis)
    T_tool_hand = make_transform(align_z_axes(handle_axis), handle_end - grip_offset)
    return concatenate_meshes([*fingers, palm, wrist]).transform_vertices(T_tool_hand)


def add_blood_stains(mesh: Mesh, rng: np.random.Generator, stained_ratio: float) -> Mesh:
    """Return a copy in which each vertex is blood red with probability stained_ratio."""
    stain_mask = rng.random((len(mesh.colors), 1)) < stained_ratio
    return replace(mesh, colors=np.where(stain_mask, _BLOOD_COLOR, mesh.colors).astype(np.uint8))


def make_rod_mesh(length: float, radius: float) -> Mesh:
    """Return a steel cylinder from the origin along -z."""
    return make_solid_of_revolution([(0, radius), (length, radius)], STEEL_COLOR, sides=_SIDE_COUNT)


def generate_drape_image(
    rng: np.random.Generator,
    size: int,
    color: Color,
    contrast: float = 0.13,
    wound_ratio: float = 0.0,
) -> Array:
    """Return a (size, size, 3) uint8 image of folded cloth, wound_ratio of which is tissue."""

    def generate_noise(row_count: int, column_count: int, channel_count: int = 1) -> Array:
        noise = rng.standard_normal((row_count, column_count, channel_count), np.float32)
        return cv2.resize(noise, (size, size), interpolation=cv2.INTER_CUBIC).reshape(
            size, size, -1
        )

    folds = (
        generate_noise(*rng.integers(3, 30, 2))
        + rng.random() * generate_noise(*rng.integers(10, 70, 2))
        + 0.15 * generate_noise(5, 5, 3)
    )
    image = np.exp(contrast * folds) * np.asarray(color, np.float32)
    if wound_ratio:
        wound_scores = generate_noise(4, 4) + 0.15 * generate_noise(14, 14)
        wound_mask = wound_scores > np.quantile(wound_scores[::8, ::8], 1 - wound_ratio)
        wound_texture = np.exp(0.25 * generate_noise(size // 5, size // 5))
        image = np.where(wound_mask, wound_texture * np.array(_WOUND_COLOR, np.float32), image)
    return cv2.warpAffine(
        image.clip(0, 255).astype(np.uint8),
        cv2.getRotationMatrix2D((size / 2, size / 2), rng.uniform(0, 180), 1),
        (size, size),
        borderMode=cv2.BORDER_REFLECT,
    )
