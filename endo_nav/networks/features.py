"""The dense descriptor network, and the augmentation network that removes the illumination."""

from torch import Tensor, nn
from torch.nn import functional as F

from endo_nav.networks.layers import (
    UNet,
    compute_local_contrast,
    compute_log_image,
    compute_masked_mean,
    concatenate_channels_last,
)

DESCRIPTOR_LENGTH = 32
RESPONSE_GAIN = 20.0  # converts cosine similarity to the logits of a response map
CONTRAST_CELL_SIZE_PX = 4


class DescriptorNetwork(nn.Module):
    """Computes unit descriptors at a quarter of the image's resolution."""

    def __init__(self) -> None:
        super().__init__()
        self.body = UNet(4, (16, 32, 64, 96), (0, 1, 2, 2), output_level=1)
        self.head = nn.Conv2d(32, DESCRIPTOR_LENGTH, 1)

    def forward(self, image: Tensor, mask: Tensor) -> Tensor:
        log_image = compute_log_image(image[:, :2])
        contrast = compute_local_contrast(log_image, mask, CONTRAST_CELL_SIZE_PX)
        log_green = log_image[:, 1:]
        centered_green = (log_green - compute_masked_mean(log_green, mask)) * mask
        inputs = concatenate_channels_last(F.softsign(25 * contrast), centered_green, mask)
        return F.normalize(self.head(self.body(inputs)).float(), dim=1)


class AugmentationNetwork(nn.Module):
    """Estimates the tissue's log reflectance less its local mean, as (n, 1, h, w)."""

    def __init__(self) -> None:
        super().__init__()
        self.body = nn.Sequential(
            nn.Conv2d(3, 16, 4, 2, 1),
            nn.ReLU(),
            nn.Conv2d(16, 16, 3, padding=1),
            nn.ReLU(),
            nn.Conv2d(16, 16, 3, padding=2, dilation=2),
            nn.ReLU(),
            nn.Conv2d(16, 4, 3, padding=1),
            nn.PixelShuffle(2),
        )

    def forward(self, image: Tensor, mask: Tensor) -> Tensor:
        contrast = compute_local_contrast(compute_log_image(image), mask, CONTRAST_CELL_SIZE_PX)
        contrast = F.softsign(10 * contrast)
        residual: Tensor = self.body(concatenate_channels_last(contrast))
        return (residual.float() + contrast[:, 1:2]) * mask / 10
