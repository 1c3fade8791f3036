"""Training data for the edge network: color profiles across the edge of a matte or metal rod.

A scene is two parallel lines, (2, length, 3) RGB in [0, 1]. Positions are in profile samples from
the middle of a line, and increase from the rod's interior outward.
"""

import numpy as np
from scipy.ndimage import gaussian_filter1d

from endo_nav.runtime.arrays import Array
from endo_nav.runtime.jit import jit_nogil
from endo_nav.simulation.sensor import LUMA_WEIGHTS

_SUPERSAMPLING_FACTOR = 4
_HALF_LENGTH_SAMPLES = 40
_WIDE_ROD_SAMPLES = 60.0


@jit_nogil
def _sample_color(is_gray: bool) -> Array:
    tint = np.random.random(3) * np.random.random() * (not is_gray)
    return (0.08 + 0.9 * np.random.random()) * (1 - tint)


@jit_nogil
def _draw_rod(
    lines: Array,
    edge_position: float,
    width: float,
    skew: float,
    background_color: Array,
    is_gray: bool,
    is_metal: bool,
) -> None:
    """Draw a randomly shaded cylinder over [edge_position - width, edge_position].

    skew shifts it by -skew on the first line and by +skew on the second.
    """
    color = _sample_color(is_gray or is_metal) * (0.85 + 0.3 * np.random.random(3) * (not is_gray))
    reflected_color = background_color * np.random.uniform(0.35, 1.15)
    light_angle = np.random.uniform(-1.2, 1.2)
    specular_angle = np.random.uniform(-1, 1)
    specular_strength = np.random.random() ** 3
    horizon_offset = np.random.uniform(-1.2, 1.2)
    horizon_sharpness = np.random.uniform(1, 8)
    horizon_phase = np.random.uniform(-np.pi, np.pi)
    ambient = np.random.uniform(0.3, 1)
    rim_darkening = np.random.random() ** 2
    band_angle = np.random.uniform(-1, 1)
    band_darkening = np.random.random() ** 2
    for line in range(2):
        for k in range(lines.shape[1]):
            position = k / _SUPERSAMPLING_FACTOR - _HALF_LENGTH_SAMPLES
            edge_distance = edge_position + skew * (2 * line - 1) - position
            inside_distance = min(edge_distance, width - edge_distance)
            coverage = min(max(inside_distance * _SUPERSAMPLING_FACTOR + 0.5, 0.0), 1.0)
            if coverage > 0:
                angle = np.arcsin(min(max(1 - 2 * edge_distance / width, -1.0), 1.0))
                # Below its horizon, metal reflects the background.
                color_weight = 1.0
                if is_metal:
                    elevation = np.cos(2 * angle + horizon_phase) + horizon_offset
                    color_weight = 1 / (1 + np.exp(-horizon_sharpness * elevation))
                shading = (ambient + (1 - ambient) * max(np.cos(angle - light_angle), 0.0)) * (
                    1 - 0.7 * rim_darkening * (1 - np.cos(angle))
                )
                shading *= 1 - is_metal * 0.8 * band_darkening * np.exp(
                    -(((angle - band_angle) / 0.3) ** 2)
                )
                for c in range(3):
                    value = shading * (
                        color_weight * color[c] + (1 - color_weight) * reflected_color[c]
                    ) + specular_strength * np.exp(-(((angle - specular_angle) / 0.2) ** 2))
                    lines[line, k, c] += coverage * (value - lines[line, k, c])


@jit_nogil
def _render_scenes(
    seed: int, edge_positions: Array, widths: Array, textures: Array, is_gray: bool
) -> tuple[Array, Array]:
    """Return (n, 2, length, 3) unblurred scenes, and the (n,) mask of visible tool edges."""
    np.random.seed(seed)
    scenes = np.empty(textures.shape)
    visible_mask = np.random.random(len(edge_positions)) < 0.85
    for n in range(len(edge_positions)):
        lines = scenes[n]
        background = _sample_color(is_gray)
        lines[:] = background * np.exp(textures[n] * 0.3 * np.random.random() ** 3)
        for _ in range(np.random.randint(3)):  # Distractors behind the tool.
            skew = np.random.normal(0, 1.2)
            is_thin = np.random.random() < 0.5
            width = np.random.uniform(2, 14) if is_thin else _WIDE_ROD_SAMPLES
            position = np.random.uniform(-16, 10) + width * (np.random.random() < 0.5)
            _draw_rod(lines, position, width, skew, background, is_gray, is_thin)
        if visible_mask[n]:
            skew = np.random.normal(0, 0.08)
            is_metal = np.random.random() < (0.9 if widths[n] < 18 else 0.4)
            _draw_rod(lines, edge_positions[n], widths[n], skew, background, is_gray, is_metal)
        if np.random.random() < 0.2:  # An occluder in front of it.
            position = edge_positions[n] + np.random.uniform(-12, 8)
            position += _WIDE_ROD_SAMPLES * (np.random.random() < 0.5)
            skew = np.random.normal(0, 1.5)
            _draw_rod(lines, position, _WIDE_ROD_SAMPLES, skew, background, is_gray, False)
            is_occluded = position - (_WIDE_ROD_SAMPLES + 0.5) < edge_positions[n] < position + 0.5
            visible_mask[n] &= not is_occluded
    return scenes, visible_mask


def _apply_camera_response(rng: np.random.Generator, scenes: Array) -> Array:
    """Apply lens blur, luma sharpening and chroma subsampling along the lines."""
    gamma = rng.choice([1, 1, 2.2])
    pixel_size = _SUPERSAMPLING_FACTOR * rng.choice([1, 1, 1, 0.5])
    blur_sigma = pixel_size * (0.5 + 0.7 * rng.random() ** 2)
    blurred = gaussian_filter1d(scenes.clip(0, 1) ** gamma, blur_sigma, axis=2) ** (1 / gamma)
    luma = (blurred @ LUMA_WEIGHTS)[..., None]
    detail = luma - gaussian_filter1d(luma, pixel_size, axis=2)
    sharpened_luma = luma + 0.6 * rng.random() ** 2 * detail
    chroma = gaussian_filter1d(blurred - luma, pixel_size * rng.uniform(0.05, 1.2), axis=2)
    return sharpened_luma + chroma


def generate_edge_profiles(
    rng: np.random.Generator, count: int, half_length: int, max_width: float
) -> tuple[Array, Array, Array]:
    """Return the profiles, the (count,) expected rod widths and the (count,) edge positions.

    The profiles are (count, 2 edges, 2 lines, 2 * half_length + 1, 3) float32 RGB in [0, 255]:
    around the near edge, and one expected width further inward. That width is 0 for a wide part.
    An edge position is NaN if the edge is not visible.
    """
    thin_mask = rng.random(count) < 0.6
    is_gray = bool(rng.random() < 0.1)
    edge_positions = rng.uniform(-2.5, 2.5, count)
    thin_widths = rng.uniform(2, max_width, count) * rng.uniform(0.6, 1, count)
    widths = np.where(thin_mask, thin_widths, rng.uniform(6, 60, count))
    length = 2 * _HALF_LENGTH_SAMPLES
    shared_noise = rng.normal(0, 1, (count, 1, length, 1))
    noise = shared_noise + 0.4 * rng.normal(0, 1, (count, 2, length, 1 if is_gray else 3))
    textures = gaussian_filter1d(noise, rng.uniform(1, 4), axis=2).repeat(_SUPERSAMPLING_FACTOR, 2)
    scenes, visible_mask = _render_scenes(
        int(rng.integers(2**31)), edge_positions, widths, 2 * textures * np.ones(3), is_gray
    )
    scenes = _apply_camera_response(rng, scenes)

    expected_widths = thin_mask * widths * rng.normal(1, 0.04, count)
    edge_offsets = np.stack([np.zeros(count), expected_widths], axis=1)[..., None]
    positions = _HALF_LENGTH_SAMPLES + np.arange(-half_length, half_length + 1) - edge_offsets
    coordinates = positions * _SUPERSAMPLING_FACTOR
    indices = coordinates.astype(int)[:, :, None]
    fractions = (coordinates % 1)[:, :, None, :, None]
    scene_indices = np.arange(count)[:, None, None, None]
    line_indices = np.arange(2)[:, None]
    profiles = 255 * (
        (1 - fractions) * scenes[scene_indices, line_indices, indices]
        + fractions * scenes[scene_indices, line_indices, indices + 1]
    )
    noise_sigma = rng.uniform(0.3, 2.5)
    luma_noise = rng.normal(0, 1, (*profiles.shape[:-1], 1))
    chroma_noise = rng.normal(0, 0.4, profiles.shape)
    profiles += noise_sigma * (luma_noise if is_gray else luma_noise + chroma_noise)
    return (
        profiles.clip(0, 255).astype(np.float32),
        expected_widths,
        np.where(visible_mask, edge_positions, np.nan),
    )
