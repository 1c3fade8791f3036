"""Random parameters with one value for each view, and tensor operations that the stages share."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional as F


@dataclass(frozen=True)
class ParameterSampler:
    """Draws tensors of shape (view_count, channel_count, 1, 1), which broadcast over images."""

    view_count: int
    device: torch.device

    def sample_uniform(self, low: float, high: float, channel_count: int = 1) -> Tensor:
        return torch.empty(self.view_count, channel_count, 1, 1, device=self.device).uniform_(
            low, high
        )

    def sample_normal(self, sigma: float, channel_count: int = 1) -> Tensor:
        return torch.empty(self.view_count, channel_count, 1, 1, device=self.device).normal_(
            0, sigma
        )

    def sample_bernoulli(self, probability: float) -> Tensor:
        return (self.sample_uniform(0, 1) < probability).float()

    def sample_triangular(self, low: float, mode: float, high: float) -> Tensor:
        quantile = self.sample_uniform(0, 1)
        below = low + (quantile * ((high - low) * (mode - low))).sqrt()
        above = high - ((1 - quantile) * ((high - low) * (high - mode))).sqrt()
        return torch.where(below < mode, below, above)

    def sample_smooth_field(self, cell_count: int, size: int) -> Tensor:
        """Return (view_count, 1, size, size) noise with cell_count independent values a side."""
        cells = torch.randn(self.view_count, 1, cell_count, cell_count, device=self.device)
        return F.interpolate(cells, (size, size), mode="bicubic", align_corners=True)

    def make_color(self, red: float, green: float, blue: float) -> Tensor:
        return torch.tensor([red, green, blue]).to(self.device, non_blocking=True).view(1, 3, 1, 1)


def compute_dot_product(first: Tensor, second: Tensor) -> Tensor:
    """Return the dot product along the channel axis, which is kept."""
    return (first * second).sum(1, keepdim=True)


def normalize_vectors(vectors: Tensor) -> Tensor:
    return vectors * (compute_dot_product(vectors, vectors) + 1e-12).rsqrt()


def sample_volume(volume: Tensor, coordinates: Tensor, padding_mode: str = "border") -> Tensor:
    """Interpolate a (channel, z, y, x) volume at (..., 3) xyz in -1..1. Return (channel, ...)."""
    values = F.grid_sample(
        volume[None], coordinates.reshape(1, 1, 1, -1, 3), "bilinear", padding_mode, True
    )
    return values.view(len(volume), *coordinates.shape[:-1])
