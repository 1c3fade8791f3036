"""Light from an endoscope's fibers: shadows, interreflection, subsurface scattering, highlights.

The light is beside the lens, so the lit surface is nearly the visible one. Indirect light is
therefore exchanged between patches of the image (screen-space radiosity).
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional as F

from endo_nav.simulation.batched.geometry import CameraBatch
from endo_nav.simulation.batched.materials import SurfaceBatch
from endo_nav.simulation.batched.sampling import (
    ParameterSampler,
    compute_dot_product,
    normalize_vectors,
)

PATCH_SIZE_PX = 8
_BOUNCE_COUNT = 4
_SHADOW_SAMPLE_FRACTIONS = (0.12, 0.25, 0.4, 0.55, 0.7, 0.82, 0.92)  # from the surface to the light


@dataclass(frozen=True)
class FiberArc:
    """Light fibers on an arc around the lens. Each field is (n, channel, 1, 1)."""

    radius_mm: Tensor
    azimuth_rad: Tensor  # of the arc's middle
    half_angle_rad: Tensor  # pi for a ring
    setback_mm: Tensor  # behind the camera center
    axis: Tensor
    spot_exponent: Tensor
    falloff_exponent: Tensor

    @staticmethod
    def sample_parameters(sampler: ParameterSampler) -> "FiberArc":
        tilt = sampler.sample_normal(1, 3) * sampler.sample_uniform(0, 0.16)
        return FiberArc(
            radius_mm=sampler.sample_triangular(0.1, 1.2, 2.2),
            azimuth_rad=sampler.sample_uniform(-math.pi, math.pi),
            half_angle_rad=sampler.sample_uniform(0.5, 4).clamp_max(math.pi),
            setback_mm=sampler.sample_triangular(-0.4, 0.2, 2.5),
            axis=normalize_vectors(tilt + sampler.make_color(0, 0, 1)),
            spot_exponent=sampler.sample_triangular(-0.3, 2, 5.5),
            falloff_exponent=sampler.sample_triangular(1.7, 2, 2.15),
        )

    def get_position(self, angle_rad: Tensor) -> Tensor:
        """Return the point of the arc at angle_rad from its middle."""
        azimuth = self.azimuth_rad + angle_rad
        height = -self.setback_mm.expand_as(azimuth)
        return torch.cat(
            [self.radius_mm * azimuth.cos(), self.radius_mm * azimuth.sin(), height], 1
        )


def _compute_visibility(cameras: CameraBatch, points_mm: Tensor, light_mm: Tensor) -> Tensor:
    """Return the unoccluded fraction of a small light, with a soft edge."""
    start = cameras.transform_to_anatomy(points_mm)
    end = cameras.transform_to_anatomy(light_mm)
    clearances = [
        cameras.volume.compute_distances(torch.lerp(start, end, fraction)) / (0.1 + 0.5 * fraction)
        for fraction in _SHADOW_SAMPLE_FRACTIONS
    ]
    return torch.sigmoid(3 * torch.stack(clearances, 1).amin(1, keepdim=True) + 1)


def _compute_direct_light(
    cameras: CameraBatch, surface: SurfaceBatch, points_mm: Tensor, arc: FiberArc
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the irradiance, the shadowed beam's intensity, and the unshadowed beam's."""
    sampler = ParameterSampler(len(points_mm), points_mm.device)
    # Scattering under the surface makes tissue less dependent on the incidence angle than Lambert.
    incidence_exponent = sampler.sample_triangular(0.1, 0.8, 1.3)
    shadow_strength = sampler.sample_uniform(-0.3, 2).clamp(0, 0.95)
    irradiance, shadowed_beam, beam = torch.zeros(3, *surface.gloss.shape, device=sampler.device)
    for fraction in (-2 / 3, 0, 2 / 3):
        light_mm = arc.get_position(fraction * arc.half_angle_rad)
        offset = light_mm - points_mm
        squared_distance = compute_dot_product(offset, offset) + 0.3
        to_light = normalize_vectors(offset)
        intensity = (100 / squared_distance) ** (arc.falloff_exponent / 2) / 3
        intensity *= (-compute_dot_product(to_light, arc.axis)).clamp_min(0.1) ** arc.spot_exponent
        visibility = _compute_visibility(cameras, points_mm[..., ::2, ::2], light_mm)
        visibility = F.interpolate(visibility, scale_factor=2.0, mode="bilinear")
        shadowed = intensity * (1 - shadow_strength * (1 - visibility))
        cosine = compute_dot_product(surface.diffuse_normal, to_light).clamp_min(0)
        irradiance += shadowed * (0.03 + cosine) ** incidence_exponent
        shadowed_beam += shadowed
        beam += intensity
    return irradiance, shadowed_beam, beam


def _sample_patches(image: Tensor) -> Tensor:
    return image[..., PATCH_SIZE_PX // 2 :: PATCH_SIZE_PX, PATCH_SIZE_PX // 2 :: PATCH_SIZE_PX]


def _upsample_patches(values: Tensor, ray_length_mm: Tensor) -> Tensor:
    """Interpolate positive patch values to pixels, but not across depth edges (joint bilateral)."""
    log_length = ray_length_mm.log()
    patches = torch.cat([_sample_patches(log_length), (values + 1e-6).log()], 1)
    count, channel_count, side, _ = patches.shape
    neighbors = F.unfold(F.pad(patches, (1, 1, 1, 1), "replicate"), 3)
    neighbors = neighbors.view(count, channel_count, 9, side * side).permute(0, 3, 1, 2)
    offsets = (torch.arange(PATCH_SIZE_PX, device=values.device) + 0.5) / PATCH_SIZE_PX
    spline = torch.stack([(1 - offsets) ** 2 / 2, 0.75 - (offsets - 0.5) ** 2, offsets**2 / 2])
    pixels = F.pixel_unshuffle(log_length, PATCH_SIZE_PX).flatten(2).mT
    differences = (pixels[:, :, None] - neighbors[:, :, 0, :, None]) / 0.25
    weights = torch.kron(spline, spline) / (1 + differences**2) ** 2
    interpolated = neighbors[:, :, 1:] @ weights / weights.sum(2, keepdim=True)
    interpolated = interpolated.flatten(2).mT.unflatten(2, (side, side))
    return F.pixel_shuffle(interpolated, PATCH_SIZE_PX).exp()


def _compute_indirect_light(
    surface: SurfaceBatch, directions: Tensor, irradiance: Tensor, pixel_solid_angle: Tensor
) -> tuple[Tensor, Tensor]:
    """Return the interreflected RGB irradiance, and the irradiance diffused under the surface."""
    sampler = ParameterSampler(len(directions), directions.device)
    direction, length, normal, direct, solid_angle = (
        _sample_patches(image).flatten(2)
        for image in (
            directions,
            surface.ray_length_mm,
            surface.normal,
            irradiance,
            pixel_solid_angle,
        )
    )
    albedo = F.avg_pool2d(surface.albedo, PATCH_SIZE_PX)
    points = direction * length
    cosine = (-compute_dot_product(normal, direction)).clamp_min(0.15)
    area = PATCH_SIZE_PX**2 * solid_angle * length**2 / cosine
    squared_distances = (length**2 + length.mT**2 - 2 * points.mT @ points).clamp_min(1e-3)
    heights = (normal.mT @ points - compute_dot_product(normal, points).mT).clamp_min(0)
    form_factors = heights * heights.mT * area
    form_factors /= squared_distances * (math.pi * squared_distances + area)
    # The gain stands for the lit surface outside the image. Occlusion between patches is ignored.
    form_factors *= sampler.sample_triangular(-0.2, 1.1, 2).clamp_min(0)[..., 0]
    form_factors /= (form_factors.sum(2, keepdim=True) / 0.9).clamp_min(1)
    reflected = torch.zeros_like(points)
    for _ in range(_BOUNCE_COUNT):
        reflected = (albedo.flatten(2) * (direct + reflected)) @ form_factors.mT
    scattering_length_mm = sampler.sample_triangular(0.3, 0.9, 2.5)[..., 0]
    diffusion = area * (-squared_distances.sqrt() / scattering_length_mm).exp()
    diffused = direct @ diffusion.mT / diffusion.sum(2)[:, None]
    patches = torch.cat([reflected, diffused], 1).unflatten(2, albedo.shape[2:])
    pixels = _upsample_patches(patches, surface.ray_length_mm)
    return pixels[:, :3], pixels[:, 3:]


def _compute_highlights(
    surface: SurfaceBatch, directions: Tensor, points_mm: Tensor, arc: FiberArc
) -> Tensor:
    """Return the mirror image of the arc and a broad sheen, relative to the beam's intensity."""
    sampler = ParameterSampler(len(directions), directions.device)
    cosine = -compute_dot_product(surface.specular_normal, directions)
    reflected = directions + 2 * cosine * surface.specular_normal
    distance_mm = (points_mm[:, 2:] + arc.setback_mm) / (-reflected[:, 2:]).clamp_min(0.05)
    x, y = (points_mm[:, :2] + distance_mm * reflected[:, :2]).split(1, 1)
    angle = (torch.atan2(y, x) - arc.azimuth_rad + math.pi) % (2 * math.pi) - math.pi
    closest = arc.get_position(angle.clamp(-arc.half_angle_rad, arc.half_angle_rad))
    alignment = compute_dot_product(normalize_vectors(closest - points_mm), reflected)
    sharpness = sampler.sample_triangular(3, 5.5, 7.5).exp()
    mirror = (sharpness * (alignment - 1)).exp() * sampler.sample_triangular(-2, 4, 12).clamp_min(0)
    sheen = (sampler.sample_triangular(0.5, 2, 3.5).exp() * (alignment - 1)).exp()
    sheen_strength = sampler.sample_triangular(-0.1, 0, 0.2).clamp_min(0)
    sheen_strength = sheen_strength + surface.instrument_mask * sampler.sample_uniform(0, 1.2)
    return surface.gloss * (mirror + sheen_strength * sheen)


def compute_radiance(
    cameras: CameraBatch, surface: SurfaceBatch, directions: Tensor, pixel_solid_angle: Tensor
) -> Tensor:
    """Return linear RGB radiance (n, 3, h, w), up to a factor, along unit ray directions."""
    sampler = ParameterSampler(len(directions), directions.device)
    arc = FiberArc.sample_parameters(sampler)
    points_mm = directions * surface.ray_length_mm
    direct, shadowed_beam, beam = _compute_direct_light(cameras, surface, points_mm, arc)
    reflected, diffused = _compute_indirect_light(surface, directions, direct, pixel_solid_angle)
    # Red light travels furthest in tissue.
    translucency = sampler.sample_triangular(-0.1, 0.35, 0.9).clamp_min(0)
    translucency = translucency * sampler.make_color(1, 0.4, 0.35) ** sampler.sample_uniform(
        0.3, 1.5
    )
    transmitted = torch.lerp(direct, diffused, translucency * (1 - surface.instrument_mask))
    ambient = sampler.sample_triangular(-0.15, 0.03, 0.4).clamp_min(0)
    ambient = ambient * (10 * beam / (surface.ray_length_mm + 1)).sqrt()
    ambient = ambient * sampler.make_color(1, 0.5, 0.45) ** sampler.sample_uniform(0, 1.5)
    # Narrow gaps are darker or brighter than the patches can show.
    probes_mm = cameras.transform_to_anatomy(points_mm + 2 * surface.normal)
    enclosure = (1 - cameras.volume.compute_distances(probes_mm)[:, None] / 2).clamp(0, 1.5)
    occlusion = (-sampler.sample_triangular(-0.4, 0, 0.6) * enclosure).exp()
    radiance = surface.albedo * (transmitted + reflected + ambient) * occlusion
    # Polished metal mirrors the tissue around it.
    surroundings = F.interpolate(
        F.adaptive_avg_pool2d(radiance, 3), radiance.shape[2:], mode="bilinear"
    )
    mirrored = (
        surroundings
        * surface.albedo.sqrt()
        * (0.8 + 0.6 * (5 * surface.normal[:, :1] + 3 * surface.normal[:, 1:2]).sin())
    )
    radiance = torch.lerp(radiance, mirrored, surface.metalness)
    return radiance + shadowed_beam * _compute_highlights(surface, directions, points_mm, arc)
