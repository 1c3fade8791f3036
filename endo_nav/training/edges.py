"""Training of the edge network: the edge's position in a simulated profile, and its variance."""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from endo_nav.networks.edge_windows import HALF_WINDOW, MAX_WIDTH, extract_edge_windows
from endo_nav.networks.edges import EdgeNetwork
from endo_nav.simulation.edge_profiles import generate_edge_profiles
from endo_nav.training.sample_buffer import Batch
from endo_nav.training.trainer import TrainingConfig

_EXAMPLES_PER_SCENE = 6
_PROFILES_PER_EXAMPLE = 16
_SEARCH_RADIUS_SAMPLES = 6
_NO_EDGE_OFFSET_SAMPLES = 9
# The label falls linearly from 1 to 0 between these distances from the edge.
_POSITIVE_DISTANCE_SAMPLES = 0.6
_NEGATIVE_DISTANCE_SAMPLES = 1.0


def _generate_examples(rng: np.random.Generator) -> Iterator[Batch]:
    profiles, widths, edge_positions = generate_edge_profiles(
        rng,
        _EXAMPLES_PER_SCENE * _PROFILES_PER_EXAMPLE,
        _SEARCH_RADIUS_SAMPLES + HALF_WINDOW,
        MAX_WIDTH,
    )
    positions = np.arange(-_SEARCH_RADIUS_SAMPLES, _SEARCH_RADIUS_SAMPLES + 1)
    offsets = np.nan_to_num(edge_positions[:, None] - positions, nan=_NO_EDGE_OFFSET_SAMPLES)
    windows = extract_edge_windows(profiles, widths)
    shape = (_EXAMPLES_PER_SCENE, _PROFILES_PER_EXAMPLE)
    yield {
        "windows": torch.from_numpy(windows).half().unflatten(0, shape),
        "offsets": torch.from_numpy(offsets).float().unflatten(0, shape),
    }


def _compute_loss(network: nn.Module, batch: Batch, _progress: float) -> Tensor:
    logits, offsets, log_variances = network(batch["windows"].float()).unbind(-1)
    distances = batch["offsets"].abs()
    ramp_width = _NEGATIVE_DISTANCE_SAMPLES - _POSITIVE_DISTANCE_SAMPLES
    labels = ((_NEGATIVE_DISTANCE_SAMPLES - distances) / ramp_width).clamp(0, 1)
    is_near_edge = distances < _NEGATIVE_DISTANCE_SAMPLES
    squared_errors = (offsets - batch["offsets"])[is_near_edge].square()
    log_variances = log_variances[is_near_edge]
    likelihood = squared_errors.detach() * (-log_variances).exp() + log_variances
    loss: Tensor = (
        4 * F.binary_cross_entropy_with_logits(logits, labels)
        + 3 * squared_errors.mean()
        + 0.1 * likelihood.mean()
    )
    return loss


TRAINING_CONFIG = TrainingConfig(
    EdgeNetwork,
    _generate_examples,
    _compute_loss,
    step_count=30_000,
    batch_size=24,
    steps_per_scene=6,
    sample_buffer_size=12_000,
    learning_rate=4e-3,
)
