"""Random views of one anatomy, with their true depth."""

import math
from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from endo_nav.simulation.batched.camera import (
    apply_camera_response,
    make_pixel_grid,
    sample_field_radius,
)
from endo_nav.simulation.batched.geometry import AnatomyVolume, CameraBatch, sample_camera_poses
from endo_nav.simulation.batched.lighting import compute_radiance
from endo_nav.simulation.batched.materials import insert_instruments, make_mucosa
from endo_nav.simulation.batched.sampling import (
    ParameterSampler,
    compute_dot_product,
    normalize_vectors,
)
from endo_nav.simulation.noise import get_noise_table

_SUPERSAMPLING = 1.5
_MIN_RAY_LENGTH_MM = 0.4


class ViewBatch(NamedTuple):
    """Each field is (n, channel, size, size)."""

    image: Tensor  # RGB bytes
    mask: Tensor  # True inside the field stop
    log_ray_length: Tensor  # log of range over depth
    depth_mm: Tensor  # along the optical axis; 0 outside the mask
    instrument_mask: Tensor


@cache
def _load_noise_volume(device: torch.device) -> Tensor:
    return torch.from_numpy(get_noise_table()).permute(3, 0, 1, 2).contiguous().to(device)


def render_views(volume: AnatomyVolume, view_count: int, size: int) -> ViewBatch:
    """Render up to view_count views, each with its own pose, tissue, light and camera.

    size is a multiple of 16. Views from inside tissue, or pressed against it, are dropped.
    """
    sampler = ParameterSampler(view_count, volume.sdf_mm.device)
    cameras = CameraBatch(volume, *sample_camera_poses(volume, view_count))
    render_size = round(_SUPERSAMPLING * size)
    half_width = (sampler.sample_triangular(25, 40, 57) * math.pi / 180).tan()
    pixels = make_pixel_grid(render_size, sampler.device) + sampler.sample_normal(0.04, 2)
    directions = normalize_vectors(F.pad(pixels * half_width, (0, 0, 0, 0, 0, 1), value=1.0))
    pixel_angle = 2 * half_width / render_size

    ray_length_mm = cameras.trace_rays(directions).clamp(_MIN_RAY_LENGTH_MM / 2, 200)
    points_mm = directions * ray_length_mm
    normal = cameras.compute_normals(points_mm)
    cosine = (-compute_dot_product(normal, directions)).clamp_min(0.1)
    surface = make_mucosa(
        _load_noise_volume(sampler.device),
        cameras.transform_to_anatomy(points_mm),
        ray_length_mm,
        normal,
        ray_length_mm * pixel_angle * cosine.rsqrt(),
    )
    insert_instruments(surface, directions)
    pixel_solid_angle = pixel_angle**2 * directions[:, 2:] ** 3
    radiance = compute_radiance(cameras, surface, directions, pixel_solid_angle)

    field_radius = sample_field_radius(sampler, size)
    mask = field_radius < 1
    labels = torch.cat(
        [surface.ray_length_mm.log(), directions[:, 2:].log(), surface.instrument_mask], 1
    )
    log_range, log_cosine, instrument = F.interpolate(labels, (size, size), mode="bilinear").split(
        1, 1
    )
    views = ViewBatch(
        apply_camera_response(radiance, field_radius),
        mask,
        -log_cosine,
        (log_range + log_cosine).exp() * mask,
        (instrument > 0.5) & mask,
    )
    is_valid = (
        (surface.ray_length_mm.amin((1, 2, 3)) > _MIN_RAY_LENGTH_MM)
        & (log_range.mean((1, 2, 3)) > math.log(2.5))
        & (instrument.mean((1, 2, 3)) < 0.6)
        & radiance.sum((1, 2, 3)).isfinite()
    )
    indices = is_valid.nonzero()[:, 0]
    return ViewBatch(*(tensor[indices] for tensor in views))
