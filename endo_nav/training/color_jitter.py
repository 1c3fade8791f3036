"""Random changes to training images that leave their labels valid."""

import torch
from torch import Tensor
from torch.nn import functional as F


def sample_normal_per_image(images: Tensor, channel_count: int = 1, cell_count: int = 1) -> Tensor:
    """Return standard normal values of shape (n, channel_count, cell_count, cell_count)."""
    return torch.randn(len(images), channel_count, cell_count, cell_count, device=images.device)


def apply_color_jitter(images: Tensor, strength: float = 1.0) -> Tensor:
    """Randomize the gamma, gain, white balance and illumination of (n, 3, h, w) images in 0..1."""
    illumination = F.interpolate(
        sample_normal_per_image(images, 1, 3),
        images.shape[-2:],
        mode="bilinear",
        align_corners=True,
    )
    log_gain = (
        0.1 * sample_normal_per_image(images)
        + 0.05 * sample_normal_per_image(images, 3)
        + 0.07 * illumination
    )
    gain = (strength * log_gain).exp()
    gamma = (0.13 * strength * sample_normal_per_image(images)).exp()
    return (((images + 1e-4).log() * gamma).exp() * gain).clamp(0, 1)


def sample_block_mask(images: Tensor, masked_ratio: float, blocks_per_side: int = 12) -> Tensor:
    """Return an (n, 1, h, w) mask whose square blocks cover about masked_ratio of each image."""
    shape = (len(images), 1, blocks_per_side, blocks_per_side)
    blocks = torch.rand(shape, device=images.device) < masked_ratio
    return F.interpolate(blocks.float(), images.shape[-2:])


def sample_flip_axes() -> list[int]:
    """Return a random subset of the row and column axes of (n, c, h, w) images."""
    return [axis for axis in (2, 3) if torch.rand(()) < 0.5]
