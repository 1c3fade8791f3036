"""Training of the descriptor and augmentation networks, on pairs of simulated views."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from endo_nav.geometry.transforms import invert_transform, transform_points
from endo_nav.networks.constants import DESCRIPTOR_SIZE
from endo_nav.networks.depth import compute_exposure_mask
from endo_nav.networks.features import (
    CONTRAST_CELL_SIZE_PX,
    RESPONSE_GAIN,
    AugmentationNetwork,
    DescriptorNetwork,
)
from endo_nav.networks.layers import compute_local_contrast, compute_masked_mean
from endo_nav.runtime.arrays import Array
from endo_nav.simulation.views import SyntheticView, generate_view_pairs
from endo_nav.training.color_jitter import apply_color_jitter, sample_flip_axes
from endo_nav.training.sample_buffer import Batch, make_single_batch
from endo_nav.training.trainer import TrainingConfig

_PAIRS_PER_SCENE = 20
_CANDIDATE_MATCH_COUNT = 1500
_MATCHES_PER_PAIR = 384
_MATCHES_PER_STEP = 96
_MAX_RELATIVE_DEPTH_ERROR = 0.04  # a larger one is an occlusion
_MAX_SCALE_CHANGE = 2.5


class _ViewPairs(NamedTuple):
    """Rows 2i and 2i + 1 are the two views of pair i."""

    image: Tensor
    mask: Tensor
    log_albedo: Tensor
    matches: Tensor


def _compute_true_matches(
    rng: np.random.Generator, first: SyntheticView, second: SyntheticView
) -> Array:
    """Return the (2, n, 2) grid coordinates, in -1..1, of points that both views show."""
    camera = first.camera
    pixels = rng.permutation(np.argwhere(first.depth > 0))[:_CANDIDATE_MATCH_COUNT, ::-1]
    points = camera.unproject_pixels(pixels) * first.depth[pixels[:, 1], pixels[:, 0], None]
    T_second_first = invert_transform(second.T_ct_camera) @ first.T_ct_camera
    second_points = transform_points(T_second_first, points)
    second_pixels = camera.project_points(second_points)
    second_depths = second_points[:, 2]
    u, v = np.rint(second_pixels).clip(0, camera.size - 1).astype(int).T
    depth_ratios = second_depths / points[:, 2]
    is_visible = (
        camera.contains_pixels(second_pixels)
        & (np.abs(second.depth[v, u] - second_depths) < _MAX_RELATIVE_DEPTH_ERROR * second_depths)
        & (depth_ratios > 1 / _MAX_SCALE_CHANGE)
        & (depth_ratios < _MAX_SCALE_CHANGE)
    )
    matches = np.stack([pixels[is_visible], second_pixels[is_visible]])
    return np.asarray((matches + 0.5) * 2 / camera.size - 1, np.float32)


def _generate_examples(rng: np.random.Generator) -> Iterator[Batch]:
    for pair in generate_view_pairs(rng, DESCRIPTOR_SIZE, _PAIRS_PER_SCENE):
        matches = _compute_true_matches(rng, *pair)
        if matches.shape[1] >= _MATCHES_PER_PAIR:
            yield make_single_batch(
                image=np.stack([np.moveaxis(view.image, -1, 0) for view in pair]),
                mask=np.stack([view.mask[None] for view in pair]),
                log_albedo=np.stack([view.albedo[None] for view in pair]).astype(np.float16),
                matches=matches[:, :_MATCHES_PER_PAIR],
            )


def sample_feature_maps(feature_maps: Tensor, grid_coordinates: Tensor) -> Tensor:
    """Interpolate (n, c, h, w) maps at (n, k, 2) coordinates in -1..1. Return (n, k, c)."""
    grid = grid_coordinates[:, None].nan_to_num()
    return F.grid_sample(feature_maps, grid, align_corners=False, padding_mode="border")[:, :, 0].mT


def swap_pair_views(tensor: Tensor) -> Tensor:
    """Exchange rows 2i and 2i + 1."""
    return tensor.unflatten(0, (-1, 2)).flip(1).flatten(0, 1)


def compute_response_loss(descriptors: Tensor, matches: Tensor) -> Tensor:
    """Return the relative response loss of Liu et al. 2020, in both directions of each pair."""
    other_descriptors = swap_pair_views(descriptors)
    queries = F.normalize(sample_feature_maps(descriptors, matches), dim=-1)
    response_maps = (RESPONSE_GAIN * queries @ other_descriptors.flatten(2)).float()
    matched_descriptors = sample_feature_maps(other_descriptors, swap_pair_views(matches))
    match_responses = RESPONSE_GAIN * (queries * matched_descriptors).sum(-1)
    return (response_maps.logsumexp(-1) - match_responses).mean()


def _augment_pairs(batch: Batch) -> _ViewPairs:
    """Mirror and color-jitter the views, and select a random subset of their matches."""
    pairs = _ViewPairs(*(batch[name].flatten(0, 1).float() for name in _ViewPairs._fields))
    flip_axes = sample_flip_axes()
    signs = pairs.matches.new_tensor([-1 if axis in flip_axes else 1 for axis in (3, 2)])
    return _ViewPairs(
        apply_color_jitter(pairs.image.flip(flip_axes) / 255, 0.7),
        pairs.mask.flip(flip_axes),
        pairs.log_albedo.flip(flip_axes),
        pairs.matches[:, torch.randperm(_MATCHES_PER_PAIR)[:_MATCHES_PER_STEP]] * signs,
    )


def _compute_descriptor_loss(network: nn.Module, batch: Batch, _progress: float) -> Tensor:
    pairs = _augment_pairs(batch)
    return compute_response_loss(network(pairs.image, pairs.mask), pairs.matches)


def _compute_augmentation_loss(network: nn.Module, batch: Batch, _progress: float) -> Tensor:
    image, mask, log_albedo, matches = _augment_pairs(batch)
    output = network(image, mask)
    weight = mask * (1 - compute_exposure_mask(image))
    # The tone curve roughly halves the contrast, by a factor that the network cannot observe.
    error = output - 0.5 * compute_local_contrast(log_albedo, mask, CONTRAST_CELL_SIZE_PX)
    reconstruction_loss = compute_masked_mean(error.abs(), weight).mean()
    gradient_loss = (
        compute_masked_mean(error.diff(dim=3).abs(), weight[..., 1:]).mean()
        + compute_masked_mean(error.diff(dim=2).abs(), weight[..., 1:, :]).mean()
    )
    matched_values = sample_feature_maps(output, matches)
    stability_loss = (matched_values - swap_pair_views(matched_values)).abs().mean()
    return 100 * (reconstruction_loss + gradient_loss + 0.1 * stability_loss)


DESCRIPTOR_TRAINING_CONFIG = TrainingConfig(
    DescriptorNetwork,
    _generate_examples,
    _compute_descriptor_loss,
    step_count=4000,
    batch_size=4,
    steps_per_scene=25,
    sample_buffer_size=2500,
    learning_rate=3e-3,
)
AUGMENTATION_TRAINING_CONFIG = TrainingConfig(
    AugmentationNetwork,
    _generate_examples,
    _compute_augmentation_loss,
    step_count=1200,
    batch_size=2,
    steps_per_scene=60,
    sample_buffer_size=600,
    learning_rate=4e-3,
)
