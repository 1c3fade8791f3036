"""The U-Net that the networks share, and their image operations.

Attributes of modules are the tensor keys of weights files: renaming one breaks stored files.
"""

from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn import functional as F

_LOG_OFFSET = 0.03  # keeps the noise of dark pixels from dominating a log image


class Conv(nn.Module):
    """Convolution, batch normalization and ReLU."""

    def __init__(
        self, in_channels: int, out_channels: int, kernel_size: int = 3, stride: int = 1
    ) -> None:
        super().__init__()
        padding = (kernel_size - stride + 1) // 2
        self.conv = nn.Conv2d(in_channels, out_channels, kernel_size, stride, padding, bias=False)
        self.norm: nn.Module = nn.BatchNorm2d(out_channels)

    def forward(self, features: Tensor) -> Tensor:
        return F.relu(self.norm(self.conv(features)), inplace=True)


class Residual(nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()
        self.conv = Conv(channels, channels)

    def forward(self, features: Tensor) -> Tensor:
        return features + self.conv.forward(features)


class UNet(nn.Module):
    """Level i has widths[i] channels and depths[i] residual blocks, at a stride of 2 ** (i + 1).

    The decoder stops at output_level. use_global_context adds a projection of the coarsest
    level's spatial mean to each of its cells.
    """

    def __init__(
        self,
        in_channels: int,
        widths: Sequence[int],
        depths: Sequence[int],
        output_level: int,
        use_global_context: bool = True,
    ) -> None:
        super().__init__()
        input_widths = [in_channels, *widths]
        self.down = nn.ModuleList(
            nn.Sequential(
                Conv(input_widths[level], width, 4 if level < 2 else 2, stride=2),
                *(Residual(width) for _ in range(depth)),
            )
            for level, (width, depth) in enumerate(zip(widths, depths, strict=True))
        )
        self.context = nn.Linear(widths[-1], widths[-1]) if use_global_context else None
        decoder_widths = list(pairwise(reversed(widths[output_level:])))
        self.narrow = nn.ModuleList(nn.Conv2d(coarse, fine, 1) for coarse, fine in decoder_widths)
        self.up = nn.ModuleList(Conv(fine, fine) for _, fine in decoder_widths)

    def encode_levels(self, inputs: Tensor) -> list[Tensor]:
        """Return the features of each level, the finest first."""
        levels = []
        features = inputs.to(next(self.parameters()).dtype)
        for stage in self.down:
            features = stage(features)
            levels.append(features)
        return levels

    def decode_levels(self, levels: list[Tensor]) -> Tensor:
        *skip_connections, features = levels
        if self.context is not None:
            features = features + self.context(features.mean((2, 3)))[..., None, None]
        for projection, convolution in zip(self.narrow, self.up, strict=True):
            upsampled = F.interpolate(projection(features), scale_factor=2.0, mode="bilinear")
            features = convolution(upsampled + skip_connections.pop())
        return features

    def forward(self, inputs: Tensor) -> Tensor:
        features = self.decode_levels(self.encode_levels(inputs))
        if torch.is_autocast_enabled(inputs.device.type):
            return features
        return features.to(inputs.dtype)


def compute_masked_mean(values: Tensor, weight: Tensor) -> Tensor:
    """Return the weighted spatial mean of (n, c, h, w) values, as (n, c, 1, 1)."""
    total_weight = weight.sum((2, 3), keepdim=True).clamp_min(1e-3)
    return (values * weight).sum((2, 3), keepdim=True) / total_weight


def compute_log_image(image: Tensor) -> Tensor:
    return torch.log(image + _LOG_OFFSET)


def compute_local_contrast(values: Tensor, mask: Tensor, cell_size_px: int) -> Tensor:
    """Subtract from values their mean over 3 x 3 cells, which excludes pixels outside mask."""
    cell_sums = F.avg_pool2d(torch.cat([values * mask, mask], 1), cell_size_px)
    sums = F.avg_pool2d(cell_sums, 3, 1, 1)
    means = sums[:, :-1] / (sums[:, -1:] + 1e-4)
    return (values - F.interpolate(means, scale_factor=float(cell_size_px), mode="bilinear")) * mask


def concatenate_channels_last(*planes: Tensor) -> Tensor:
    return torch.cat(planes, 1).contiguous(memory_format=torch.channels_last)
