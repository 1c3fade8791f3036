"""Patient-specific weights. A network is replaced only if its validation error falls."""

from collections.abc import Callable
from copy import deepcopy
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from endo_nav.config.settings import Settings
from endo_nav.networks.depth import DepthNetwork
from endo_nav.networks.devices import enable_mixed_precision, select_device
from endo_nav.networks.features import DescriptorNetwork
from endo_nav.networks.inference import NetworkAugmenter, make_descriptor_inputs
from endo_nav.networks.runners import load_runner
from endo_nav.networks.weights import load_network, save_weights
from endo_nav.pipeline.network_loader import get_weights_path, load_depth_estimator
from endo_nav.runtime.arrays import Array
from endo_nav.runtime.errors import InputError
from endo_nav.training.color_jitter import apply_color_jitter
from endo_nav.training.dataset import (
    ProgressCallback,
    TrainingFrame,
    collect_training_frames,
    compute_grid_coordinates,
)
from endo_nav.training.features import compute_response_loss
from endo_nav.training.sample_buffer import Batch
from endo_nav.training.self_supervision import (
    compute_self_supervised_loss,
    make_depth_example,
    predict_scaled_depth,
)
from endo_nav.training.trainer import compute_lr_factor, run_optimizer_step

# The validation set is a block of consecutive frames in each period.
_VALIDATION_BLOCK_FRAMES = 6
_VALIDATION_PERIOD_FRAMES = 40
_MAX_VALIDATION_PAIRS = 40
_DEPTH_PAIRS_PER_STEP = 4
_DEPTH_FRAME_GAPS = range(2, 16, 3)
_DESCRIPTOR_PAIRS_PER_STEP = 2
_DESCRIPTOR_FRAME_GAPS = range(5, 60, 5)
_MATCHES_PER_PAIR = 48
_JITTER_STRENGTH = 0.3
_LEARNING_RATE = 4e-4


@dataclass(frozen=True)
class ValidationResult:
    name: str
    error_before: float
    error_after: float

    @property
    def is_improved(self) -> bool:
        return self.error_after < self.error_before


def _find_covisible_pairs(
    frames: list[TrainingFrame], first_indices: Array, second_indices: Array, gaps: range
) -> Array:
    """Return the (n, 2) indices of frames that are one of gaps apart and share enough landmarks."""
    second_index_set = set(second_indices.tolist())
    pairs = [
        (first, second)
        for first in first_indices
        for gap in gaps
        for second in (first - gap, first + gap)
        if second in second_index_set
        and np.isin(frames[first].landmark_ids, frames[second].landmark_ids).sum()
        >= _MATCHES_PER_PAIR // 2
    ]
    return np.array(pairs, int).reshape(-1, 2)


def _fine_tune_network[Network: nn.Module](
    network: Network,
    step_count: int,
    compute_loss: Callable[[Network], Tensor],
    on_step: Callable[[int, int], None],
) -> Network:
    """Return a trained copy. It stays in evaluation mode, to keep its batch statistics."""
    network = deepcopy(network)
    optimizer = torch.optim.Adam(network.parameters(), fused=True)
    for step in range(step_count):
        loss = compute_loss(network)
        if not loss.isfinite():
            break  # validation rejects the diverged network
        run_optimizer_step(optimizer, loss, _LEARNING_RATE * compute_lr_factor(step / step_count))
        on_step(step + 1, step_count)
    return network


class _PatientAdapter:
    """Fine-tunes each network on the training frames, and validates it on the others."""

    def __init__(
        self, frames: list[TrainingFrame], settings: Settings, on_progress: ProgressCallback
    ) -> None:
        self._frames = frames
        self._settings = settings
        self._on_progress = on_progress
        self._device = select_device(settings.device)
        self._weights_path = get_weights_path(settings)
        phases = (
            np.arange(len(frames)) + _VALIDATION_PERIOD_FRAMES // 2
        ) % _VALIDATION_PERIOD_FRAMES
        self._validation_indices = np.flatnonzero(phases < _VALIDATION_BLOCK_FRAMES)
        self._training_indices = np.flatnonzero(phases >= _VALIDATION_BLOCK_FRAMES)

    def _adapt_network[Network: nn.Module](
        self,
        name: str,
        network_type: type[Network],
        step_count: int,
        compute_loss: Callable[[Network], Tensor],
        compute_validation_error: Callable[[Network], float],
    ) -> tuple[nn.Module, ValidationResult]:
        initial = load_network(network_type, self._weights_path).to(self._device)
        on_step = partial(self._on_progress, name)
        adapted = _fine_tune_network(initial, step_count, compute_loss, on_step)
        with torch.no_grad():
            errors = compute_validation_error(initial), compute_validation_error(adapted)
        result = ValidationResult(name, *errors)
        return adapted if result.is_improved else initial, result

    def adapt_depth(self, step_count: int) -> tuple[nn.Module, ValidationResult]:
        rng = np.random.default_rng(0)
        estimate_depth = load_depth_estimator(self._settings)
        augmenter = NetworkAugmenter(
            load_runner("augmentation", self._weights_path, self._device.type)
        )
        examples = [make_depth_example(frame, estimate_depth, augmenter) for frame in self._frames]
        pairs = _find_covisible_pairs(
            self._frames, self._training_indices, self._training_indices, _DEPTH_FRAME_GAPS
        )

        def make_batch(indices: Array) -> Batch:
            return {
                name: torch.stack([examples[index][name] for index in indices]).to(self._device)
                for name in examples[0]
            }

        def compute_loss(network: DepthNetwork) -> Tensor:
            batch = make_batch(rng.choice(pairs, _DEPTH_PAIRS_PER_STEP).ravel())
            with enable_mixed_precision(self._device):
                output, error = predict_scaled_depth(network, batch, _JITTER_STRENGTH)
            return compute_self_supervised_loss(output, error, batch)

        def compute_abs_rel(network: DepthNetwork) -> float:
            _, error = predict_scaled_depth(network, make_batch(self._validation_indices))
            return float(error.expm1().abs().mean())

        step_count = step_count if len(pairs) else 0
        return self._adapt_network("depth", DepthNetwork, step_count, compute_loss, compute_abs_rel)

    def _compute_descriptor_loss(
        self, network: DescriptorNetwork, pairs: Array, rng: np.random.Generator, jitter: float
    ) -> Tensor:
        matches = []
        for pair in pairs:
            first, second = (self._frames[index] for index in pair)
            _, first_rows, second_rows = np.intersect1d(
                first.landmark_ids, second.landmark_ids, assume_unique=True, return_indices=True
            )
            selected = rng.integers(len(first_rows), size=_MATCHES_PER_PAIR)
            matches.append(compute_grid_coordinates(first)[first_rows[selected]])
            matches.append(compute_grid_coordinates(second)[second_rows[selected]])
        inputs = [make_descriptor_inputs(self._frames[index].frame) for index in pairs.ravel()]
        image, mask = (
            torch.from_numpy(np.concatenate(column)).to(self._device)
            for column in zip(*inputs, strict=True)
        )
        with enable_mixed_precision(self._device):
            descriptors = network(apply_color_jitter(image, jitter), mask)
            return compute_response_loss(
                descriptors, torch.tensor(np.array(matches)).to(self._device)
            )

    def adapt_descriptors(self, step_count: int) -> tuple[nn.Module, ValidationResult]:
        rng = np.random.default_rng(0)
        training_pairs, validation_pairs = (
            _find_covisible_pairs(
                self._frames, indices, self._training_indices, _DESCRIPTOR_FRAME_GAPS
            )
            for indices in (self._training_indices, self._validation_indices)
        )

        def compute_loss(network: DescriptorNetwork) -> Tensor:
            pairs = rng.choice(training_pairs, _DESCRIPTOR_PAIRS_PER_STEP)
            return self._compute_descriptor_loss(network, pairs, rng, _JITTER_STRENGTH)

        def compute_mean_loss(network: DescriptorNetwork) -> float:
            validation_rng = np.random.default_rng(1)  # both networks get the same matches
            losses = [
                float(self._compute_descriptor_loss(network, pair[None], validation_rng, 0.0))
                for pair in validation_rng.permutation(validation_pairs)[:_MAX_VALIDATION_PAIRS]
            ]
            return float(np.mean(losses)) if losses else 0.0

        step_count = step_count if len(training_pairs) else 0
        return self._adapt_network(
            "descriptors", DescriptorNetwork, step_count, compute_loss, compute_mean_loss
        )


def adapt_networks(
    source: str,
    camera: Path | None,
    output_path: Path,
    settings: Settings,
    step_count: int,
    on_progress: ProgressCallback = lambda *_: None,
) -> list[ValidationResult]:
    """Write depth and descriptor weights adapted to source. Descriptors get step_count / 4."""
    if output_path.exists():
        raise InputError(f"--out {output_path} exists already: choose another name, or remove it")
    torch.manual_seed(0)
    frames = collect_training_frames(source, camera, settings, on_progress)
    adapter = _PatientAdapter(frames, settings, on_progress)
    depth_network, depth_result = adapter.adapt_depth(step_count)
    descriptor_network, descriptor_result = adapter.adapt_descriptors(max(step_count // 4, 1))
    save_weights(output_path, depth_network, descriptor_network)
    return [depth_result, descriptor_result]
