"""Training of the depth network: supervised on renderings, with trimming and inpainting."""

from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from endo_nav.depth.estimator import compute_log_ray_length
from endo_nav.networks.constants import DEPTH_SIZE
from endo_nav.networks.depth import (
    DepthNetwork,
    DepthOutput,
    compute_centered_log_image,
    compute_exposure_mask,
)
from endo_nav.networks.layers import compute_masked_mean
from endo_nav.simulation.batched.geometry import AnatomyVolume
from endo_nav.simulation.batched.views import render_views
from endo_nav.simulation.views import generate_views
from endo_nav.training.anatomies import AnatomySampler
from endo_nav.training.color_jitter import apply_color_jitter, sample_block_mask, sample_flip_axes
from endo_nav.training.sample_buffer import Batch, make_single_batch
from endo_nav.training.trainer import TrainingConfig

DEFAULT_BATCH_SIZE = 16
_MASKING_START_PROGRESS = 0.7
_MASKS_PER_IMAGE = 3
_MIN_SAMPLE_BUFFER_SIZE = 12_000
# The two simulators model light differently. Training on one alone raises the error on the other.
_VIDEO_SIMULATOR_PROBABILITY = 0.4


def _compute_gradient_loss(error: Tensor, weight: Tensor) -> Tensor:
    """Return the L1 norm of the error's gradient at two scales, which keeps edges sharp."""
    loss = error.new_zeros(())
    for stride in (2, 8):
        errors = error[..., ::stride, ::stride]
        weights = weight[..., ::stride, ::stride]
        for axis in (2, 3):
            length = weights.shape[axis] - 1
            pair_weights = weights.narrow(axis, 1, length) * weights.narrow(axis, 0, length)
            loss = loss + compute_masked_mean(errors.diff(dim=axis).abs(), pair_weights).mean()
    return loss


def compute_laplace_loss(error: Tensor, log_sigma: Tensor) -> Tensor:
    """Return the negative log likelihood of error, given its standard deviation's log."""
    return 2**0.5 * error.abs() * (-log_sigma).exp() + log_sigma


def compute_supervised_loss(
    output: DepthOutput, depth_mm: Tensor, instrument_mask: Tensor, mask: Tensor
) -> Tensor:
    """Return the scale-invariant depth loss, plus those of the sigma and the instrument mask."""
    tissue_mask = (depth_mm > 0) * (1 - instrument_mask)
    target = depth_mm.clamp_min(0.1).log()
    target = target - compute_masked_mean(target, tissue_mask)
    # Far crevices are few, dark and never fused, so they get less weight.
    weight = tissue_mask * torch.sigmoid(3 * (1.2 - target))
    error = output.log_depth - target
    offset = compute_masked_mean(error, weight)
    error = error - offset
    likelihood = compute_laplace_loss(error.detach(), output.log_sigma)
    segmentation_loss = F.binary_cross_entropy_with_logits(
        output.instrument_logit, instrument_mask, weight=mask
    )
    return (
        compute_masked_mean(error.abs(), weight).mean()
        + 0.5 * _compute_gradient_loss(error, weight)
        + 0.04 * compute_masked_mean(likelihood, tissue_mask).mean()
        + 0.3 * segmentation_loss
        + 0.01 * offset.square().mean()
    )


@torch.no_grad()
def compute_masking_sigma(
    network: nn.Module, image: Tensor, mask: Tensor, log_ray_length: Tensor
) -> Tensor:
    """Return the standard deviation of log depth under _MASKS_PER_IMAGE random masks."""
    was_training = network.training
    image, mask, log_ray_length = (
        tensor.repeat_interleave(_MASKS_PER_IMAGE, 0) for tensor in (image, mask, log_ray_length)
    )
    trimming_mask = torch.maximum(compute_exposure_mask(image), sample_block_mask(image, 0.25))
    log_depth: Tensor = network.eval()(image, mask, log_ray_length, trimming_mask).log_depth
    network.train(was_training)
    log_depth = log_depth - compute_masked_mean(log_depth, mask)
    return log_depth.unflatten(0, (-1, _MASKS_PER_IMAGE)).std(1)


def _compute_loss(network: nn.Module, batch: Batch, progress: float) -> Tensor:
    flip_axes = sample_flip_axes()
    mask, log_ray_length, depth_mm, instrument_mask = (
        batch[name].flip(flip_axes).float()
        for name in ("mask", "log_ray_length", "depth_mm", "instrument_mask")
    )
    image = apply_color_jitter(batch["image"].flip(flip_axes) / 255, 0.5)
    exposure_mask = compute_exposure_mask(image)
    # One eighth of the batch trains the masking sigma, one has blocks hidden, and one is untrimmed.
    group_size = max(len(image) // 8, 1)
    sigma_group, block_group, untrimmed_group = (
        slice(index * group_size, (index + 1) * group_size) for index in range(3)
    )
    block_mask = torch.zeros_like(mask)
    block_mask[block_group] = sample_block_mask(image, 0.2)[block_group]
    trimming_mask = torch.maximum(exposure_mask, block_mask)
    trimming_mask[untrimmed_group] = 0
    output: DepthOutput = network(image, mask, log_ray_length, trimming_mask)
    loss = compute_supervised_loss(output, depth_mm, instrument_mask, mask)
    if progress < _MASKING_START_PROGRESS:
        return loss
    valid_mask = mask * (1 - exposure_mask)
    inpainting_error = (
        output.recovered_image - compute_centered_log_image(image, valid_mask)[:, 1:2]
    )
    inpainting_loss = compute_masked_mean(inpainting_error.abs(), valid_mask * (0.1 + block_mask))
    masking_sigma = compute_masking_sigma(
        network, image[sigma_group], mask[sigma_group], log_ray_length[sigma_group]
    )
    likelihood = compute_laplace_loss(masking_sigma, output.log_masking_sigma[sigma_group])
    distillation_loss = compute_masked_mean(likelihood, mask[sigma_group])
    return loss + 0.05 * inpainting_loss.mean() + 0.02 * distillation_loss.mean()


def _simulate_video_views(rng: np.random.Generator, view_count: int) -> Iterator[Batch]:
    """Yield views of one anatomy from the video simulator, with the fields of ViewBatch."""
    for view in generate_views(rng, DEPTH_SIZE, view_count):
        yield make_single_batch(
            image=np.moveaxis(view.image, -1, 0),
            mask=view.mask[None],
            log_ray_length=compute_log_ray_length(view.camera)[None].astype(np.float16),
            depth_mm=(1000 * view.depth[None]).astype(np.float16),
            instrument_mask=view.instrument_mask[None],
        )


def make_training_config(
    device: torch.device,
    ct_volumes: Sequence[AnatomyVolume] = (),
    batch_size: int = DEFAULT_BATCH_SIZE,
) -> TrainingConfig:
    """Return a config that simulates batch_size views of each new anatomy.

    Without ct_volumes, all views come from the video simulator. With them, most are rendered on
    device by the batched renderer.
    """
    anatomies = AnatomySampler(ct_volumes, device)

    def generate_examples(rng: np.random.Generator) -> Iterator[Batch]:
        if not ct_volumes or rng.random() < _VIDEO_SIMULATOR_PROBABILITY:
            yield from _simulate_video_views(rng, batch_size)
            return
        views = render_views(anatomies.sample_volume(rng), batch_size, DEPTH_SIZE)
        yield {
            name: values.half() if values.is_floating_point() else values
            for name, values in views._asdict().items()
        }

    return TrainingConfig(
        DepthNetwork,
        generate_examples,
        _compute_loss,
        step_count=26_000,
        batch_size=batch_size,
        steps_per_scene=8,
        sample_buffer_size=max(_MIN_SAMPLE_BUFFER_SIZE, 160 * batch_size),
        learning_rate=3e-3,
    )
