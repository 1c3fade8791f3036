"""Sphere tracing of wet mucosa, lit by a source that moves with the camera. Lengths are in mm."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from endo_nav.geometry.voxel_grid import interpolate_trilinear
from endo_nav.runtime.arrays import Array
from endo_nav.runtime.jit import jit_inline, jit_nogil
from endo_nav.simulation.anatomy import VOXEL_MM, Anatomy
from endo_nav.simulation.noise import get_noise_table, sample_noise

type Vector = tuple[float, float, float]

_MAX_RANGE_MM = 110.0
_TILE_SIZE_PX = 4  # One cone trace gives the start distance of all rays in a tile.
_ORIGIN = (0.0, 0.0, 0.0)


class AppearanceParameters(NamedTuple):
    """The tissue's material and the light source."""

    log_red: float  # The mean log albedo of each channel.
    log_green: float
    log_blue: float
    noise_offset: float  # In cells of the noise table.
    texture_scale_mm: float  # Of the finest texture.
    texture_elongation: float  # Along the passage.
    patch_contrast: float  # Of the coarsest texture.
    texture_contrast: float
    vessel_contrast: float
    specular_bump: float  # The perturbation of the mucus film's normal.
    diffuse_bump: float  # The perturbation of the tissue's normal.
    specular_strength: float
    shininess: float
    diffuse_exponent: float  # 1 is Lambertian; subsurface scattering lowers it.
    falloff_exponent: float  # Of the distance to the light.
    spot_exponent: float  # Of the cosine to the optical axis.
    indirect_strength: float
    light_x_mm: float  # The light's position in the optical frame.
    light_y_mm: float
    light_setback_mm: float
    shadow_strength: float
    pallor: float  # The contrast of pale regions, where the mucosa is thin.
    yellowing: float  # Of the pale regions.
    ambient_occlusion: float  # Darkens narrow gaps; a negative value brightens them.
    light_occlusion: float  # The fraction of the light that tissue at the scope's tip blocks.
    light_occlusion_x: float  # The direction and sharpness of that shadow's edge.
    light_occlusion_y: float


def sample_appearance(rng: np.random.Generator, variation: float = 1.0) -> AppearanceParameters:
    """Sample an appearance. variation is 1 for the training range, 0 for typical healthy mucosa."""

    def sample_value(low: float, mode: float, high: float) -> float:
        return float(mode + variation * (rng.triangular(low, mode, high) - mode))

    log_green = sample_value(-2.0, -1.15, -0.3)
    light_offset = sample_value(0, 0.5, 2.2) * np.exp(1j * rng.uniform(0, 2 * np.pi))
    occlusion_direction = rng.uniform(1.5, 7) * np.exp(1j * rng.uniform(0, 2 * np.pi))
    return AppearanceParameters(
        log_red=-0.15,
        log_green=log_green,
        log_blue=log_green + sample_value(-0.8, -0.2, 0.3),
        noise_offset=float(rng.uniform(0, 64)),
        texture_scale_mm=sample_value(0.06, 0.11, 0.25),
        texture_elongation=sample_value(0.7, 1.2, 3),
        patch_contrast=sample_value(0, 0.1, 0.35),
        texture_contrast=sample_value(0, 0.05, 0.12),
        vessel_contrast=sample_value(0, 0.35, 0.8),
        specular_bump=sample_value(0.01, 0.06, 0.2),
        diffuse_bump=sample_value(0, 0.03, 0.2),
        specular_strength=sample_value(0, 3, 8),
        shininess=float(np.exp(sample_value(4, 6, 7.5))),
        diffuse_exponent=sample_value(0, 0.5, 1.3),
        falloff_exponent=sample_value(1.6, 2, 2.2),
        spot_exponent=sample_value(-0.3, 2.8, 5.8),
        indirect_strength=sample_value(0, 0.1, 0.5),
        light_x_mm=float(light_offset.real),
        light_y_mm=float(light_offset.imag),
        light_setback_mm=sample_value(0, 0.5, 3),
        shadow_strength=sample_value(-0.5, 0.2, 1),
        pallor=sample_value(-0.5, 0.2, 1.3),
        yellowing=sample_value(-0.4, 0.1, 0.6),
        ambient_occlusion=sample_value(-0.5, 0, 0.8),
        light_occlusion=min(sample_value(-1, 0, 1.6), 0.92),
        light_occlusion_x=float(occlusion_direction.real),
        light_occlusion_y=float(occlusion_direction.imag),
    )


class Instrument(NamedTuple):
    """A capsule between two points of the optical frame, in mm. Radius 0 is no instrument."""

    base: Vector = (0.0, 0.0, 0.0)
    tip: Vector = (0.0, 0.0, 1.0)
    radius: float = 0.0
    color: Vector = (0.3, 0.3, 0.3)  # Linear albedo.


def sample_instrument(rng: np.random.Generator, tip_depth_mm: float) -> Instrument:
    """Sample a gray or bluish shaft that enters the view from beside the camera."""
    base = np.exp(1j * rng.uniform(0, 2 * np.pi)) * rng.uniform(2.5, 5)
    tip_x, tip_y = rng.normal(0, 0.2 * tip_depth_mm, 2)
    log_color = rng.uniform(-3, -0.5) + rng.normal(0, 0.08, 3)
    if rng.random() < 0.2:
        log_color += (-0.5, 0, 0.4)
    red, green, blue = np.exp(log_color)
    return Instrument(
        (float(base.real), float(base.imag), -2.0),
        (tip_x, tip_y, float(tip_depth_mm)),
        float(rng.uniform(0.5, 1.6)),
        (red, green, blue),
    )


@dataclass(frozen=True)
class RenderResult:
    radiance: Array  # (h, w, 3) linear RGB.
    albedo: Array  # (h, w) log albedo of the green channel.
    depth: Array  # (h, w) meters along z; 0 where no ray was cast or nothing was hit.
    instrument_mask: Array  # (h, w) bool.


@jit_inline
def _compute_dot(a: Vector, b: Vector) -> float:
    return a[0] * b[0] + a[1] * b[1] + a[2] * b[2]


@jit_inline
def _add_scaled(a: Vector, b: Vector, t: float) -> Vector:
    """Return a + t * b."""
    return a[0] + t * b[0], a[1] + t * b[1], a[2] + t * b[2]


@jit_inline
def _normalize_vector(a: Vector) -> Vector:
    scale = 1 / np.sqrt(_compute_dot(a, a) + 1e-18)
    return a[0] * scale, a[1] * scale, a[2] * scale


@jit_inline
def _rotate_vector(T: Array, a: Vector) -> Vector:
    return (
        _compute_dot((T[0, 0], T[0, 1], T[0, 2]), a),
        _compute_dot((T[1, 0], T[1, 1], T[1, 2]), a),
        _compute_dot((T[2, 0], T[2, 1], T[2, 2]), a),
    )


@jit_nogil
def _sample_sdf(sdf_mm: Array, point: Vector) -> float:
    return interpolate_trilinear(
        sdf_mm, point[0] / VOXEL_MM, point[1] / VOXEL_MM, point[2] / VOXEL_MM
    )


@jit_inline
def _compute_surface_normal(sdf_mm: Array, point: Vector) -> Vector:
    x, y, z = point
    step = 0.8 * VOXEL_MM
    return _normalize_vector(
        (
            _sample_sdf(sdf_mm, (x + step, y, z)) - _sample_sdf(sdf_mm, (x - step, y, z)),
            _sample_sdf(sdf_mm, (x, y + step, z)) - _sample_sdf(sdf_mm, (x, y - step, z)),
            _sample_sdf(sdf_mm, (x, y, z + step)) - _sample_sdf(sdf_mm, (x, y, z - step)),
        )
    )


@jit_inline
def _trace_surface(
    sdf_mm: Array, origin: Vector, direction: Vector, start: float, cone_slope: float
) -> float:
    """Return the distance to the surface; if cone_slope > 0, a distance the cone is free up to."""
    t = start
    previous_gap = 0.0
    step = 0.0
    while t < _MAX_RANGE_MM:
        gap = _sample_sdf(sdf_mm, _add_scaled(origin, direction, t)) - cone_slope * t
        if gap < 0:
            if cone_slope > 0 or step == 0:
                return t - step
            return t + step * gap / (previous_gap - gap)
        previous_gap = gap
        step = max(0.9 * gap, 0.08 + 0.012 * t)
        t += step
    return _MAX_RANGE_MM


@jit_inline
def _compute_shaft_offset(instrument: Instrument, point: Vector) -> Vector:
    """Return the vector to point from the nearest point of the instrument's axis segment."""
    axis = _add_scaled(instrument.tip, instrument.base, -1.0)
    offset = _add_scaled(point, instrument.base, -1.0)
    fraction = min(max(_compute_dot(offset, axis) / _compute_dot(axis, axis), 0.0), 1.0)
    return _add_scaled(offset, axis, -fraction)


@jit_inline
def _trace_instrument(instrument: Instrument, direction: Vector, max_distance: float) -> float:
    """Return the distance from the camera to the instrument, or max_distance if it is missed."""
    t = 0.3
    while t < max_distance:
        offset = _compute_shaft_offset(instrument, _add_scaled(_ORIGIN, direction, t))
        gap = np.sqrt(_compute_dot(offset, offset)) - instrument.radius
        if gap < 0.02:
            return t
        t += gap
    return max_distance


@jit_inline
def _sample_mucosa_texture(
    table: Array, appearance: AppearanceParameters, point: Vector, footprint_mm: float
) -> tuple[float, float, Vector, Vector]:
    """Return the blood absorbance, the log brightness, and the diffuse and specular bump vectors.

    Octaves that are finer than the pixel's footprint_mm are attenuated to avoid aliasing.
    """
    x = 0.8 * point[0] + 0.6 * point[2]
    y = point[1] / appearance.texture_elongation
    z = 0.8 * point[2] - 0.6 * point[0]
    scale = appearance.texture_scale_mm
    offset = appearance.noise_offset
    coarse = sample_noise(table, point[0] / 2.9 + offset, point[1] / 3.7, point[2] / 2.9)
    medium = sample_noise(table, x / (8.3 * scale), y / (8.3 * scale) + offset, z / (8.3 * scale))
    small = sample_noise(table, z / (2.9 * scale), x / (2.9 * scale), y / (2.9 * scale) + offset)
    fine = sample_noise(table, y / scale + offset, z / scale, x / scale)
    small_weight = 1 / (1 + (footprint_mm / (4 * scale)) ** 2)
    fine_weight = 1 / (1 + (footprint_mm / (1.4 * scale)) ** 2)
    # Vessels follow the zero level sets of the noise.
    vein_width = 0.07 + 0.05 * footprint_mm / scale
    vein = (
        max(1 - ((medium[0] + 0.22 * small[1]) / (2 * vein_width)) ** 2, 0.0) ** 2
        * min(max(coarse[1] - 0.1, 0.0), 1.0)
        * 0.09
        / vein_width
    )
    capillary = (
        max(1 - (4 * (small[2] + 0.25 * fine[1])) ** 2, 0.0)
        * min(max(coarse[2] + 0.5 * medium[3], 0.0), 1.0)
        * fine_weight
    )
    texture = 0.8 * medium[1] + 0.7 * small[0] * small_weight + 0.6 * fine[0] * fine_weight
    absorbance = (
        appearance.patch_contrast * coarse[0]
        + appearance.texture_contrast * texture
        + appearance.vessel_contrast * (vein + 0.25 * capillary)
    )
    log_brightness = (
        0.4 * appearance.patch_contrast * coarse[3]
        + 0.3 * appearance.texture_contrast * small[3] * small_weight
    )
    diffuse_bump = _add_scaled(
        (medium[2], medium[3], medium[1]), (small[3], small[1], small[2]), 0.7 * small_weight
    )
    specular_bump = _add_scaled(diffuse_bump, (fine[2], fine[3], fine[1]), 0.6 * fine_weight)
    return absorbance, log_brightness, diffuse_bump, specular_bump


@jit_nogil
def _render_pixels(
    sdf_mm: Array,
    noise_table: Array,
    T: Array,
    rays: Array,
    appearance: AppearanceParameters,
    instrument: Instrument,
    output: Array,
) -> None:
    """Fill output (h, w, 6) with linear RGB, log albedo, depth in meters and the instrument mask.

    T is T_ct_camera in mm. rays is (h, w, 3); those with z = 0 are skipped.
    """
    height, width = rays.shape[:2]
    camera_center = (T[0, 3], T[1, 3], T[2, 3])
    light_position = _add_scaled(
        camera_center, _rotate_vector(T, (appearance.light_x_mm, appearance.light_y_mm, 0.0)), 1.0
    )
    optical_axis = _rotate_vector(T, (0.0, 0.0, 1.0))
    pixel_angle = abs(rays[height // 2, width // 2 + 1, 0] - rays[height // 2, width // 2, 0])
    start_distances = np.zeros((height // _TILE_SIZE_PX + 1, width // _TILE_SIZE_PX + 1))
    for v in range(_TILE_SIZE_PX // 2, height, _TILE_SIZE_PX):
        for u in range(_TILE_SIZE_PX // 2, width, _TILE_SIZE_PX):
            if rays[v, u, 2] > 0:
                ray = _rotate_vector(T, _normalize_vector((rays[v, u, 0], rays[v, u, 1], 1.0)))
                start_distances[v // _TILE_SIZE_PX, u // _TILE_SIZE_PX] = _trace_surface(
                    sdf_mm, camera_center, ray, 0.0, _TILE_SIZE_PX * pixel_angle
                )

    for v in range(height):
        for u in range(width):
            if rays[v, u, 2] == 0:
                continue
            camera_ray = _normalize_vector((rays[v, u, 0], rays[v, u, 1], 1.0))
            ray = _rotate_vector(T, camera_ray)
            start = start_distances[v // _TILE_SIZE_PX, u // _TILE_SIZE_PX]
            surface_distance = _trace_surface(sdf_mm, camera_center, ray, start, 0.0)
            t = (
                _trace_instrument(instrument, camera_ray, surface_distance)
                if instrument.radius > 0
                else surface_distance
            )
            if t >= _MAX_RANGE_MM:
                continue
            point = _add_scaled(camera_center, ray, t)

            # The material.
            if t < surface_distance:
                offset = _compute_shaft_offset(instrument, _add_scaled(_ORIGIN, camera_ray, t))
                normal = _rotate_vector(T, _normalize_vector(offset))
                specular_normal = normal
                albedo = instrument.color
                specular_strength = 1.5
                shininess = 25.0
                output[v, u, 5] = 1
            else:
                normal = _compute_surface_normal(sdf_mm, point)
                footprint_mm = t * pixel_angle / np.sqrt(max(-_compute_dot(normal, ray), 0.1))
                absorbance, log_brightness, diffuse_bump, specular_bump = _sample_mucosa_texture(
                    noise_table, appearance, point, footprint_mm
                )
                specular_normal = _normalize_vector(
                    _add_scaled(normal, specular_bump, appearance.specular_bump)
                )
                normal = _normalize_vector(
                    _add_scaled(normal, diffuse_bump, appearance.diffuse_bump)
                )
                region = sample_noise(
                    noise_table,
                    point[0] / 2.7,
                    point[1] / 6.1 + appearance.noise_offset,
                    point[2] / 4.3,
                )
                pallor = max(appearance.pallor, 0.0) * min(max(0.8 * region[0] + 0.2, 0.0), 1.0)
                log_green = appearance.log_green * (1 - 0.75 * pallor) + log_brightness - absorbance
                log_blue = (
                    appearance.log_blue * (1 - 0.75 * pallor)
                    + log_brightness
                    - 0.9 * absorbance
                    - pallor * (appearance.yellowing + 0.15 * region[1])
                )
                output[v, u, 3] = log_green
                occlusion_factor = np.exp(
                    -appearance.ambient_occlusion
                    * max(1 - _sample_sdf(sdf_mm, _add_scaled(point, normal, 2.0)) / 2, 0.0)
                )
                albedo = (
                    occlusion_factor
                    * np.exp(appearance.log_red + log_brightness - 0.25 * absorbance),
                    occlusion_factor * np.exp(log_green),
                    occlusion_factor * np.exp(log_blue),
                )
                specular_strength = appearance.specular_strength
                shininess = appearance.shininess

            # The lighting.
            light_direction = _add_scaled(light_position, point, -1.0)
            light_distance = np.sqrt(_compute_dot(light_direction, light_direction))
            light_direction = _normalize_vector(light_direction)
            visibility = 1.0
            if appearance.shadow_strength > 0:
                for fraction in (0.15, 0.35, 0.6):
                    sample = _add_scaled(point, light_direction, fraction * light_distance)
                    visibility = min(
                        visibility,
                        max(1 + 2.5 * _sample_sdf(sdf_mm, sample), 1 - appearance.shadow_strength),
                    )
            if appearance.light_occlusion > 0:
                visibility *= 1 - appearance.light_occlusion / (
                    1
                    + np.exp(
                        1
                        - appearance.light_occlusion_x * camera_ray[0]
                        - appearance.light_occlusion_y * camera_ray[1]
                    )
                )
            inverse_distance = 10 / (light_distance + appearance.light_setback_mm)
            intensity = np.exp(
                appearance.falloff_exponent * np.log(inverse_distance)
                + appearance.spot_exponent
                * np.log(max(-_compute_dot(light_direction, optical_axis), 0.05))
            )
            direct = (
                intensity
                * visibility
                * (0.04 + max(_compute_dot(normal, light_direction), 0.0))
                ** appearance.diffuse_exponent
            )
            indirect = appearance.indirect_strength * np.sqrt(intensity * inverse_distance)
            half_vector = _normalize_vector(_add_scaled(light_direction, ray, -1.0))
            specular_cosine = _compute_dot(specular_normal, half_vector)
            specular = (
                intensity
                * visibility
                * specular_strength
                * np.exp(shininess * (specular_cosine - 1))
                if specular_cosine > 1 - 8 / shininess
                else 0.0
            )
            output[v, u, 0] = albedo[0] * (direct + indirect) + specular
            output[v, u, 1] = albedo[1] * (direct + 0.5 * indirect) + specular
            output[v, u, 2] = albedo[2] * (direct + 0.45 * indirect) + specular
            output[v, u, 4] = t * camera_ray[2] / 1000


def render_anatomy(
    anatomy: Anatomy,
    T_ct_camera: Array,
    rays: Array,
    appearance: AppearanceParameters,
    instrument: Instrument | None = None,
) -> RenderResult:
    """Render from T_ct_camera, in meters. rays is (h, w, 3) with z = 1, or 0 to skip the pixel."""
    T_mm = T_ct_camera.copy()
    T_mm[:3, 3] *= 1000
    output = np.zeros((*rays.shape[:2], 6), np.float32)
    instrument = instrument or Instrument()
    _render_pixels(anatomy.sdf_mm, get_noise_table(), T_mm, rays, appearance, instrument, output)
    return RenderResult(
        radiance=np.ascontiguousarray(output[..., :3]),
        albedo=output[..., 3].copy(),
        depth=output[..., 4].copy(),
        instrument_mask=output[..., 5] > 0,
    )
