"""The monocular depth network, and the exposure mask that trimming hides from it."""

from typing import NamedTuple

from torch import Tensor, nn
from torch.nn import functional as F

from endo_nav.networks.layers import (
    UNet,
    compute_log_image,
    compute_masked_mean,
    concatenate_channels_last,
)

# The weights are trained with these two limits, so they are not options.
_SATURATED_GREEN = 0.93
_UNDEREXPOSED_RED = 0.025


class DepthOutput(NamedTuple):
    """Each field is (n, 1, h, w)."""

    log_depth: Tensor  # up to an additive constant for each image
    log_sigma: Tensor  # of log_depth, so the sigma is a relative error
    log_masking_sigma: Tensor  # of log_depth under random input masks
    instrument_logit: Tensor
    recovered_image: Tensor  # the centered log of green, with trimmed regions inpainted


def compute_exposure_mask(image: Tensor) -> Tensor:
    """Return 1 where an (n, 3, h, w) image in 0..1 is saturated or underexposed, else 0."""
    return ((image[:, 1:2] > _SATURATED_GREEN) | (image[:, :1] < _UNDEREXPOSED_RED)).float()


def compute_centered_log_image(image: Tensor, valid_mask: Tensor) -> Tensor:
    """Return the log image less its mean over valid_mask, which removes the exposure."""
    log_image = compute_log_image(image)
    return log_image - compute_masked_mean(log_image, valid_mask).mean(1, keepdim=True)


class DepthNetwork(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.body = UNet(8, (16, 48, 80, 128, 160), (1, 1, 2, 2, 2), output_level=0)
        self.head = nn.Conv2d(16, len(DepthOutput._fields), 3, padding=1)

    def forward(
        self, image: Tensor, mask: Tensor, log_ray_length: Tensor, trimming_mask: Tensor
    ) -> DepthOutput:
        """mask is 1 inside the field stop, and trimming_mask is 1 where image is to be hidden."""
        valid_mask = mask * (1 - trimming_mask)
        log_image = compute_centered_log_image(image, valid_mask) * valid_mask
        redness = 3 * (log_image[:, :1] - log_image[:, 1:2])
        inputs = concatenate_channels_last(
            log_image,
            redness - compute_masked_mean(redness, valid_mask) * valid_mask,
            image[:, 1:2] * valid_mask,
            mask,
            valid_mask,
            3 * log_ray_length,
        )
        half_resolution = self.head(self.body(inputs)).float().contiguous()
        output = F.interpolate(half_resolution, scale_factor=2.0, mode="bilinear")
        log_range, log_sigma, log_masking_sigma, instrument_logit, recovered = output.split(1, 1)
        # The offsets are the outputs' typical values, so that the head starts near them.
        return DepthOutput(
            log_range - log_ray_length,
            log_sigma - 2,
            log_masking_sigma - 3,
            instrument_logit - 4,
            recovered,
        )
