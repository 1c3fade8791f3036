"""The reflectance of mucosa, with vessels, mucus and blood, and instruments in front of it."""

import math
from dataclasses import dataclass, fields
from itertools import pairwise

import torch
from torch import Tensor

from endo_nav.simulation.batched.sampling import (
    ParameterSampler,
    compute_dot_product,
    normalize_vectors,
    sample_volume,
)

_INSTRUMENT_FRACTION = 0.16
_SHAFT_SEGMENT_COUNT = 6


@dataclass(frozen=True)
class SurfaceBatch:
    """What each pixel shows. Each field is (n, channel, h, w), in the optical frame."""

    ray_length_mm: Tensor
    normal: Tensor  # of the smooth surface
    diffuse_normal: Tensor
    specular_normal: Tensor  # of the mucus film
    albedo: Tensor
    gloss: Tensor
    metalness: Tensor
    instrument_mask: Tensor


def make_mucosa(
    noise_volume: Tensor,
    points_mm: Tensor,
    ray_length_mm: Tensor,
    normal: Tensor,
    footprint_mm: Tensor,
) -> SurfaceBatch:
    """Return tissue with a random appearance in each view.

    noise_volume is (4, z, y, x), with unit variance. points_mm is (n, h, w, 3), in the anatomy's
    frame. footprint_mm is the size of a pixel on the surface: finer detail fades out.
    """
    sampler = ParameterSampler(len(points_mm), points_mm.device)
    triangular = sampler.sample_triangular
    axes = sampler.sample_normal(1, 9).view(-1, 3, 3)
    axes = 0.25 * axes + torch.eye(3, device=axes.device)
    axes[:, 1] /= triangular(0.7, 1.1, 3).view(-1, 1)  # streaks run along the nasal passage
    texture_points = (points_mm.flatten(1, 2) @ axes).view_as(points_mm)

    def sample_noise(cell_size_mm: Tensor) -> Tensor:
        offsets = sampler.sample_uniform(-1, 1, 3).view(-1, 1, 1, 3)
        scale = 2 / noise_volume.shape[-1] / cell_size_mm
        coordinates = torch.addcmul(offsets, texture_points, scale)
        return sample_volume(noise_volume, coordinates, "reflection").transpose(0, 1)

    grain_mm = triangular(-3.3, -2.4, -1.4).exp()
    regional = sample_noise(triangular(1.5, 3.5, 7))
    coarse = sample_noise(triangular(0.8, 1.6, 3))
    medium = sample_noise(8.3 * grain_mm)
    small = sample_noise(2.9 * grain_mm) / (1 + (footprint_mm / (5 * grain_mm)) ** 2)
    fine = sample_noise(grain_mm) / (1 + (footprint_mm / (1.7 * grain_mm)) ** 2)

    def draw_vessels(field: Tensor, width: Tensor, density: Tensor) -> Tensor:
        """Vessels are the zero crossings of field, where density is positive."""
        return (1 - (field / width) ** 2).clamp_min(0) ** 2 * density.clamp(0, 1)

    width = 0.12 + 0.06 * footprint_mm / grain_mm
    veins = draw_vessels(medium[:, :1] + 0.25 * small[:, 1:2], width, coarse[:, 1:2] - 0.3)
    capillaries = draw_vessels(small[:, 2:3] + 0.3 * fine[:, 1:2], width, coarse[:, 2:3])
    arteries = draw_vessels(
        coarse[:, 3:] + 0.15 * medium[:, 3:] + 0.05 * small[:, 3:],
        triangular(0.02, 0.05, 0.15),
        regional[:, 3:] - 0.3,
    )
    spots = (small[:, :1] + 0.5 * fine[:, :1] - 1.7).clamp_min(0)
    mottle = 0.8 * medium[:, 1:2] + 0.7 * small[:, :1] + 0.6 * fine[:, :1]
    hemoglobin = (
        triangular(0, 0.1, 0.45) * regional[:, :1]
        + triangular(0, 0.05, 0.25) * coarse[:, :1]
        + triangular(0, 0.025, 0.13) * mottle
        + triangular(-0.2, 0.2, 0.9).clamp_min(0) * (0.18 * veins / width + 0.3 * capillaries)
        + triangular(-0.4, 0.1, 0.8).clamp_min(0) * arteries
        + triangular(-0.6, 0, 0.8).clamp_min(0) * spots
    )
    # Mucosa is pale where bone or cartilage lies close under it.
    pallor = triangular(-0.4, 0.3, 1.2).clamp_min(0) * (0.8 * regional[:, 1:2] + 0.2).clamp(0, 1)
    absorbance = triangular(0.15, 1, 1.9) * (1 - 0.75 * pallor) * (0.8 * hemoglobin).exp()
    spectrum = sampler.make_color(0, 1, 1) + sampler.make_color(1, 0, 0) * triangular(0, 0.12, 0.35)
    spectrum = spectrum + sampler.make_color(0, 0, 1) * triangular(-0.25, 0.1, 0.5)
    yellowing = sampler.make_color(0, 0.2, 1) * pallor * triangular(-0.4, 0.05, 0.5)
    tone = triangular(0, 0.03, 0.14) * regional[:, 2:3] + triangular(0, 0.01, 0.05) * small[:, 3:]
    log_albedo = triangular(-0.6, -0.15, -0.05) + tone - spectrum * absorbance - yellowing

    def sample_coverage(probability: float, field: Tensor) -> Tensor:
        opacity = (field - sampler.sample_uniform(0.5, 2)) * sampler.sample_uniform(1, 6)
        return sampler.sample_bernoulli(probability) * opacity.clamp(0, 1)

    blood = sample_coverage(0.15, coarse[:, 2:3] + 0.4 * medium[:, 2:3] + 0.15 * small[:, 1:2])
    log_albedo -= blood * sampler.make_color(0.3, 1.5, 1.5) * sampler.sample_uniform(0.5, 2)
    mucus = sample_coverage(0.12, 0.7 * medium[:, 3:] - 0.7 * coarse[:, 1:2])
    log_albedo = torch.lerp(log_albedo, sampler.make_color(-0.15, -0.25, -0.45), 0.7 * mucus)

    ridges = medium[:, 1:] + 0.7 * small[:, 1:]
    ripples = ridges + sampler.sample_uniform(0, 1) * fine[:, 1:]
    wetness = (sampler.sample_uniform(0, 0.7) * coarse[:, 3:]).exp()
    return SurfaceBatch(
        ray_length_mm=ray_length_mm,
        normal=normal,
        diffuse_normal=normalize_vectors(normal + triangular(-5.5, -3.5, -1.6).exp() * ridges),
        specular_normal=normalize_vectors(normal + triangular(-5, -3, -1.5).exp() * ripples),
        albedo=log_albedo.exp().clamp_max(0.95),
        gloss=wetness,
        metalness=torch.zeros_like(ray_length_mm),
        instrument_mask=torch.zeros_like(ray_length_mm),
    )


def _trace_shaft(directions: Tensor, joints_mm: list[Tensor], radius_mm: Tensor) -> list[Tensor]:
    """Return the ray length (infinite for a miss) and the normal of a chain of capsules.

    Each ray is intersected with the sphere at the segment's closest point, so the silhouette is
    exact and the ray length is approximate.
    """
    length_mm = torch.full_like(directions[:, :1], math.inf)
    normal = -directions
    for start, end in pairwise(joints_mm):
        axis = end - start
        axis_across = axis - compute_dot_product(axis, directions) * directions
        fraction = -compute_dot_product(start, axis_across)
        fraction = fraction / (compute_dot_product(axis_across, axis_across) + 1e-9)
        center = start + fraction.clamp(0, 1) * axis
        along_mm = compute_dot_product(center, directions)
        discriminant = radius_mm**2 - compute_dot_product(center, center) + along_mm**2
        hit_mm = along_mm - discriminant.clamp_min(0).sqrt()
        is_hit = (discriminant > 0) & (hit_mm > 0.3) & (hit_mm < length_mm)
        length_mm = torch.where(is_hit, hit_mm, length_mm)
        offset = hit_mm * directions - center
        axial = compute_dot_product(offset, axis) / compute_dot_product(axis, axis)
        is_tip = (fraction > 1) & (end is joints_mm[-1])
        normal = torch.where(is_hit, offset - axial * axis * ~is_tip, normal)
    return [length_mm, normalize_vectors(normal)]


def insert_instruments(surface: SurfaceBatch, directions: Tensor) -> None:
    """Draw a straight or curved instrument into the first views of surface, in place."""
    count = int(_INSTRUMENT_FRACTION * len(directions) + torch.rand(()))
    if count == 0:
        return
    sampler = ParameterSampler(count, directions.device)
    directions = directions[:count]
    tissue_mm = surface.ray_length_mm[:count]
    size = directions.shape[-1]
    rows, columns = torch.randint(size // 5, size - size // 5, (2, count), device=sampler.device)
    tip = (directions * tissue_mm)[torch.arange(count), :, rows, columns][..., None, None]
    tip_range_mm = tip.norm(dim=1, keepdim=True) * sampler.sample_uniform(0.5, 1)
    tip = normalize_vectors(tip) * tip_range_mm.clamp(3.5, 25)
    radius_mm = sampler.sample_triangular(0.4, 1, 2.2)
    lateral = sampler.make_color(1, 1, 0)
    base = normalize_vectors(sampler.sample_normal(1, 3) * lateral)
    base = base * (radius_mm + sampler.sample_uniform(1.5, 4)) - sampler.make_color(0, 0, 2)
    deflection = (
        sampler.sample_normal(0.15, 3) * sampler.sample_bernoulli(0.6) * lateral * tip[:, 2:]
    )
    fractions = [index / _SHAFT_SEGMENT_COUNT for index in range(_SHAFT_SEGMENT_COUNT + 1)]
    joints = [
        torch.lerp(base, tip, part) + 4 * part**2 * (1 - part) * deflection for part in fractions
    ]
    length_mm, normal = _trace_shaft(directions, joints, radius_mm)
    # In half of the views the shaft pushes tissue aside, so that tissue does not hide it.
    is_visible = length_mm < tissue_mm + 100 * sampler.sample_bernoulli(0.5)
    tint = sampler.sample_normal(0.06, 3)
    tint += sampler.sample_bernoulli(0.12) * sampler.make_color(-0.6, 0, 0.5)
    albedo = (sampler.sample_triangular(-3.3, -1, -0.2) + tint).exp().clamp_max(0.9)
    instrument = SurfaceBatch(
        ray_length_mm=length_mm,
        normal=normal,
        diffuse_normal=normal,
        specular_normal=normal,
        albedo=albedo,
        gloss=sampler.sample_uniform(0, 2),
        metalness=sampler.sample_uniform(-0.5, 1.2).clamp(0, 0.9),
        instrument_mask=torch.ones_like(radius_mm),
    )
    for field in fields(surface):
        values = getattr(surface, field.name)
        values[:count] = torch.where(is_visible, getattr(instrument, field.name), values[:count])
