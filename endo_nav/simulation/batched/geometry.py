"""Random deformations of an anatomy, camera poses inside it, and sphere tracing."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional as F

from endo_nav.simulation.batched.sampling import (
    ParameterSampler,
    normalize_vectors,
    sample_volume,
)

_MIN_CAMERA_CLEARANCE_MM = 0.9
_CANDIDATES_PER_VIEW = 24
_STEPS_PER_ROUND = 12
_HIT_TOLERANCE = 0.001  # distance to the surface over the ray's length


@dataclass(frozen=True)
class AnatomyVolume:
    """A signed distance field whose first voxel is at the origin, with LPS axes."""

    sdf_mm: Tensor  # (1, z, y, x), positive in air
    extent_mm: Tensor  # (3,) xyz from the first voxel to the last
    camera_positions_mm: Tensor  # (n, 3) positions that an endoscope's tip can reach
    shaft_directions: Tensor  # (n, 3) the direction of its shaft at each

    def compute_distances(self, points_mm: Tensor) -> Tensor:
        """Return the signed distances (...) of (..., 3) points."""
        return sample_volume(self.sdf_mm, points_mm * (2 / self.extent_mm) - 1)[0]

    def trace_rays(self, origins_mm: Tensor, directions: Tensor, round_count: int = 10) -> Tensor:
        """Return the lengths (...) of rays with (..., 3) unit directions to the surface.

        Rays that have converged are dropped after each round of steps.
        """
        shape = directions.shape[:-1]
        origins = (origins_mm * (2 / self.extent_mm) - 1).expand_as(directions).reshape(-1, 3)
        directions = (directions * (2 / self.extent_mm)).reshape(-1, 3)
        all_lengths = origins.new_zeros(len(origins))
        lengths = all_lengths.clone()
        indices = torch.arange(len(origins), device=origins.device)
        for _ in range(round_count):
            for _ in range(_STEPS_PER_ROUND):
                points = torch.addcmul(origins, directions, lengths[:, None])
                distances = sample_volume(self.sdf_mm, points)[0]
                lengths += distances
            all_lengths[indices] = lengths
            active = (distances.abs() > _HIT_TOLERANCE * lengths).nonzero()[:, 0]
            if len(active) == 0:
                break
            origins, directions, lengths, indices = (
                tensor[active] for tensor in (origins, directions, lengths, indices)
            )
        return all_lengths.view(shape)


def _sample_noise_volume(volume: AnatomyVolume, cell_size_voxels: int, channels: int) -> Tensor:
    """Return smooth (channels, z, y, x) noise of roughly unit variance."""
    shape = volume.sdf_mm.shape[1:]
    cell_counts = [side // cell_size_voxels + 3 for side in shape]
    cells = torch.randn(1, channels, *cell_counts, device=volume.sdf_mm.device)
    refined = F.interpolate(cells, scale_factor=3.0, mode="trilinear")
    return 2.2 * F.interpolate(F.avg_pool3d(refined, 3, 1), shape, mode="trilinear")[0]


def deform_anatomy(volume: AnatomyVolume, max_decongestion_mm: float) -> AnatomyVolume:
    """Return a copy that is warped, scaled along each axis, decongested and roughened."""
    device = volume.sdf_mm.device
    warp_mm, decongestion, relief, roughness = torch.rand(4).tolist()
    displacement_mm = 1.5 * warp_mm * _sample_noise_volume(volume, 36, 3)
    identity = F.affine_grid(
        torch.eye(3, 4, device=device)[None], [1, *volume.sdf_mm.shape], align_corners=True
    )[0]
    sdf_mm = sample_volume(
        volume.sdf_mm, identity + displacement_mm.permute(1, 2, 3, 0) * (2 / volume.extent_mm)
    )
    sdf_mm += decongestion * max_decongestion_mm * (1 + 0.4 * _sample_noise_volume(volume, 24, 1))
    sdf_mm += 0.3 * relief**2 * _sample_noise_volume(volume, 9, 1)
    sdf_mm += 0.08 * roughness**3 * _sample_noise_volume(volume, 4, 1)
    # Closing the volume's faces makes every ray end on a surface.
    sdf_mm = torch.minimum(sdf_mm, ((1 - identity.abs()) * volume.extent_mm / 2).amin(-1) - 1)
    coordinates = volume.camera_positions_mm * (2 / volume.extent_mm) - 1
    positions_mm = volume.camera_positions_mm - sample_volume(displacement_mm, coordinates).T
    scales = (0.1 * torch.randn(3, device=device) + 0.08 * torch.randn((), device=device)).exp()
    return AnatomyVolume(
        F.avg_pool3d(F.pad(sdf_mm, (1,) * 6), 3, 1) * scales.min(),
        volume.extent_mm * scales,
        positions_mm * scales,
        volume.shaft_directions,
    )


def sample_camera_poses(volume: AnatomyVolume, view_count: int) -> tuple[Tensor, Tensor]:
    """Return camera centers (n, 3) and camera-to-anatomy rotations (n, 3, 3).

    Of many random candidates, those that look along a passage are preferred, as by a surgeon.
    """
    device = volume.sdf_mm.device
    count = _CANDIDATES_PER_VIEW * view_count
    sampler = ParameterSampler(count, device)
    indices = torch.randint(len(volume.camera_positions_mm), (count,), device=device)
    centers = volume.camera_positions_mm[indices] + sampler.sample_normal(0.6, 3).flatten(1)
    deviations = sampler.sample_normal(1, 3) * sampler.sample_triangular(0.05, 0.2, 0.8)
    forward = normalize_vectors(volume.shaft_directions[indices] + deviations.flatten(1))
    # Half of the views are roughly upright, and the others have any roll.
    up = sampler.sample_normal(1, 3) * (0.3 + 10 * sampler.sample_bernoulli(0.5))
    up = (up + sampler.make_color(0, 0, 1)).flatten(1)
    right = normalize_vectors(torch.linalg.cross(forward, up))
    rotations = torch.stack([right, torch.linalg.cross(forward, right), forward], 2)
    angles = torch.arange(9, device=device) * math.pi * (3 - 5**0.5)
    radii = 0.6 * torch.linspace(0, 1, 9, device=device).sqrt()
    probes = torch.stack([radii * angles.cos(), radii * angles.sin(), torch.ones_like(radii)], 1)
    lengths = volume.trace_rays(centers[:, None], normalize_vectors(probes) @ rotations.mT, 2)
    gumbel_noise = -torch.empty(count, device=device).exponential_().log()
    scores = 3 * lengths.clamp(0.1, 7).log().mean(1) + gumbel_noise
    scores += 1.5 * lengths.clamp(0.1, 25).log().std(1)
    scores -= 100 * (volume.compute_distances(centers) < _MIN_CAMERA_CLEARANCE_MM)
    selected = scores.topk(view_count).indices
    return centers[selected], rotations[selected]


@dataclass(frozen=True)
class CameraBatch:
    """Cameras inside one anatomy. Points and vectors are (n, 3, h, w), in each optical frame."""

    volume: AnatomyVolume
    centers_mm: Tensor
    rotations: Tensor

    def rotate_to_anatomy(self, vectors: Tensor) -> Tensor:
        """Return the vectors along the anatomy's axes, as (n, h, w, 3)."""
        rotated = vectors.flatten(2).mT @ self.rotations.mT
        return rotated.unflatten(1, vectors.shape[2:])

    def transform_to_anatomy(self, points_mm: Tensor) -> Tensor:
        return self.rotate_to_anatomy(points_mm) + self.centers_mm[:, None, None]

    def trace_rays(self, directions: Tensor) -> Tensor:
        """Return the (n, 1, h, w) lengths of rays from the camera centers."""
        origins_mm = self.centers_mm[:, None, None]
        return self.volume.trace_rays(origins_mm, self.rotate_to_anatomy(directions))[:, None]

    def compute_normals(self, points_mm: Tensor) -> Tensor:
        """Return the unit gradient of the distance field, by central differences."""
        points_mm = self.transform_to_anatomy(points_mm)
        differences = [
            self.volume.compute_distances(points_mm + step)
            - self.volume.compute_distances(points_mm - step)
            for step in 0.4 * self.rotations.permute(2, 0, 1)[:, :, None, None]
        ]
        return normalize_vectors(torch.stack(differences, 1))
