"""From radiance to video: the lens and its contamination, exposure, tone mapping, compression."""

import math

import torch
from torch import Tensor
from torch.nn import functional as F

from endo_nav.simulation.batched.sampling import ParameterSampler

_BLUR_RADIUS_PX = 4
_DCT_SIZE = 8


def make_pixel_grid(size: int, device: torch.device) -> Tensor:
    """Return the xy of the pixel centers as (1, 2, size, size), from -1 to 1 across the image."""
    steps = (torch.arange(size, device=device) + 0.5) * 2 / size - 1
    return torch.stack(torch.meshgrid(steps, steps, indexing="xy"))[None]


def sample_field_radius(sampler: ParameterSampler, size: int) -> Tensor:
    """Return each pixel's distance from the center over the field stop's: valid up to 1.

    The field is a circle, or a rectangular sensor with the pincushion shape of undistortion.
    """
    x, y = (make_pixel_grid(size, sampler.device) + sampler.sample_normal(0.02, 2)).split(1, 1)
    is_overfilled = sampler.sample_bernoulli(0.3)
    radius = sampler.sample_uniform(0.92, 1.04) + is_overfilled * sampler.sample_uniform(0.05, 0.7)
    pincushion = is_overfilled * sampler.sample_uniform(0, 0.25)
    half_height = sampler.sample_uniform(0.72, 1.3) + pincushion * x**2
    half_width = sampler.sample_uniform(1, 1.2) - pincushion * (1 - y**2)
    sensor = torch.maximum(y.abs() / half_height, x.abs() / half_width)
    return torch.hypot(x, y) / radius + 10 * (sensor > 1)


def _blur_broadly(images: Tensor, cell_count: int) -> Tensor:
    """Low-pass filter images to about cell_count values a side."""
    cells = F.adaptive_avg_pool2d(images, 2 * cell_count)
    cells = F.avg_pool2d(F.avg_pool2d(F.pad(cells, (2,) * 4, "replicate"), 3, 1), 3, 1)
    return F.interpolate(cells, images.shape[2:], mode="bilinear")


def _blur_optically(images: Tensor, sampler: ParameterSampler) -> Tensor:
    """Convolve each view with its own Gaussian of defocus and motion blur."""
    side = 2 * _BLUR_RADIUS_PX + 1
    x, y = (make_pixel_grid(side, sampler.device) * side / 2).split(1, 1)
    angle = sampler.sample_uniform(0, math.pi)
    defocus_px = sampler.sample_uniform(0.1, 0.42)
    defocus_px += sampler.sample_bernoulli(0.15) * sampler.sample_uniform(0, 1.2)
    motion_px = defocus_px + sampler.sample_bernoulli(0.2) * sampler.sample_uniform(0, 2.5)
    along = (x * angle.cos() + y * angle.sin()) / motion_px
    across = (y * angle.cos() - x * angle.sin()) / defocus_px
    kernels = (-0.5 * (along**2 + across**2)).exp()
    kernels /= kernels.sum((2, 3), keepdim=True)
    padded = F.pad(images, (_BLUR_RADIUS_PX,) * 4, "replicate").transpose(0, 1).contiguous()
    return F.conv2d(padded, kernels, groups=len(images)).transpose(0, 1)


def _contaminate_lens(light: Tensor, sampler: ParameterSampler) -> Tensor:
    """Add out-of-focus films of blood or mucus, and fog, to some views."""
    size = light.shape[-1]
    field = sampler.sample_smooth_field(5, size) + 0.3 * sampler.sample_smooth_field(12, size)
    thickness = (field - sampler.sample_uniform(0.3, 1.5)) * sampler.sample_uniform(1, 4)
    thickness = thickness.clamp(0, 1) * sampler.sample_bernoulli(0.1)
    absorbance = sampler.make_color(0.3, 1.6, 1.7) * sampler.sample_uniform(-0.7, 2).clamp_min(0)
    scattered = _blur_broadly(light, 8)
    light = torch.lerp(light, scattered, thickness * sampler.sample_uniform(0.3, 1))
    fog = sampler.sample_bernoulli(0.06) * sampler.sample_uniform(0, 0.4)
    haze = scattered.mean((1, 2, 3), keepdim=True)
    return torch.lerp(light * (-absorbance * thickness).exp(), haze, fog)


def _map_tones(light: Tensor, sampler: ParameterSampler) -> Tensor:
    """Apply a camera controller's local contrast, knee, gamma, color and sharpening."""
    triangular = sampler.sample_triangular
    local_mean = _blur_broadly((light.mean(1, keepdim=True) + 0.01).log(), 6)
    compression = sampler.sample_bernoulli(0.25) * sampler.sample_uniform(0, 0.5)
    light = light * (compression * (local_mean.mean((2, 3), keepdim=True) - local_mean)).exp()
    knee = sampler.sample_uniform(0, 1)
    light = (light * (1 + 0.4 * knee) / (1 + knee * light)).clamp(0, 1)
    # Video gamma curves have a linear segment near black.
    toe = triangular(-0.02, 0.005, 0.06).clamp_min(1e-5)
    exponent = 1 / triangular(1.2, 2.1, 2.8)
    image = ((light + toe) ** exponent - toe**exponent) / ((1 + toe) ** exponent - toe**exponent)
    image += triangular(-0.5, 0.1, 0.9).clamp_min(0) * image * (1 - image) * (2 * image - 1)
    bleaching = triangular(-0.5, 0.3, 1.1).clamp_min(0)
    image += bleaching * image[:, :1] ** 4 * (image[:, :1] - image) * image[:, 1:2]
    smoothed = F.avg_pool2d(image, 3, 1, 1, count_include_pad=False)
    image += triangular(-0.8, 0, 1.2).clamp_min(0) * (image - smoothed)
    luma = (image * sampler.make_color(0.3, 0.59, 0.11)).sum(1, keepdim=True)
    shadow_saturation = 1 - triangular(-0.6, 0, 1).clamp_min(0) * (1 - 2 * luma).clamp(0, 1)
    image = torch.lerp(luma, image, triangular(0.6, 1, 1.4) * shadow_saturation)
    black_level = triangular(-0.06, 0, 0.06) + sampler.sample_normal(0.005, 3)
    return (image - black_level) / (1 - black_level) * triangular(0.85, 1, 1.15).clamp_max(1)


def _compress_blocks(images: Tensor, sampler: ParameterSampler) -> Tensor:
    """Quantize the DCT of blocks of luma and color differences, as video codecs do."""
    indices = torch.arange(_DCT_SIZE, device=sampler.device)
    basis = F.normalize((indices[:, None] * (indices + 0.5) * math.pi / _DCT_SIZE).cos(), dim=1)
    basis = torch.kron(basis, basis)
    green = images[:, 1:2]
    is_chroma = sampler.make_color(1, 0, 1)
    blocks = F.pixel_unshuffle((images - is_chroma * green)[:, :, None], _DCT_SIZE)
    steps = (1 + 0.4 * (indices[:, None] + indices)).view(-1, 1) * (1 + is_chroma)
    steps = steps * sampler.sample_triangular(-8, -6.5, -3.8).exp()
    coefficients = (basis @ blocks.flatten(3) / steps).round() * steps
    decoded = F.pixel_shuffle((basis.T @ coefficients).view_as(blocks), _DCT_SIZE)[:, :, 0]
    return decoded + is_chroma * decoded[:, 1:2]


def apply_camera_response(radiance: Tensor, field_radius: Tensor) -> Tensor:
    """Return RGB bytes at the size of field_radius, from supersampled radiance."""
    sampler = ParameterSampler(len(radiance), radiance.device)
    triangular = sampler.sample_triangular
    size = field_radius.shape[-1]
    mask = field_radius < 1
    # Automatic exposure meters between the image's mean and its highlights.
    metering = triangular(0.4, 0.8, 2)
    luminance = F.adaptive_avg_pool2d(radiance.mean(1, keepdim=True), size) + 1e-6
    level = (luminance**metering * mask).sum((2, 3), keepdim=True) / mask.sum((2, 3), keepdim=True)
    gain = triangular(-3.1, -1.3, -0.4).exp() / level ** (1 / metering)
    light = radiance * (gain * sampler.sample_normal(0.09, 3).exp())
    glare = _blur_broadly(light.clamp_max(8), 4) * triangular(-0.01, 0.005, 0.06).clamp_min(0)
    light = F.interpolate(light.clamp_max(2) + glare, (size, size), mode="bilinear", antialias=True)
    radius = field_radius % 10
    vignetting = -triangular(-0.5, 0.1, 1.2).clamp_min(0) * radius ** sampler.sample_uniform(2, 8)
    # The field stop's edge is dark or, where it reflects light, bright.
    rim = ((radius.clamp_max(1) - 1) / sampler.sample_uniform(0.005, 0.03)).exp()
    light *= (vignetting + rim * triangular(-1.2, 0, 1.2)).exp()
    image = _map_tones(_blur_optically(_contaminate_lens(light, sampler), sampler), sampler)
    image += torch.randn_like(image[:, :1]) * triangular(-7.5, -6, -4).exp()
    image = _compress_blocks(image.clamp(0, 1), sampler)
    return (255 * image.clamp(0, 1) * mask).round().byte()
