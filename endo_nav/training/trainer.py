"""A resumable training loop over a buffer of simulated examples that is continually refreshed."""

import hashlib
import io
import logging
import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from endo_nav.io.files import write_atomically
from endo_nav.networks.devices import enable_mixed_precision
from endo_nav.networks.weights import load_network, require_any_network, serialize_weights
from endo_nav.runtime.errors import InputError, NoResultError
from endo_nav.training.sample_buffer import Batch, SampleBuffer

logger = logging.getLogger(__name__)

_CHECKPOINT_INTERVAL_STEPS = 200
_MAX_GRADIENT_NORM = 1.0
_WARM_UP_FRACTION = 0.02
_DECAY_FRACTION = 0.4
_FINE_TUNING_LR_FACTOR = 0.1


@dataclass(frozen=True)
class TrainingConfig:
    make_network: Callable[[], nn.Module]
    generate_examples: Callable[[np.random.Generator], Iterable[Batch]]  # of one new scene
    compute_loss: Callable[[nn.Module, Batch, float], Tensor]  # the float is the progress, 0..1
    step_count: int
    batch_size: int
    steps_per_scene: int
    sample_buffer_size: int
    learning_rate: float


def make_fine_tuning_config(config: TrainingConfig, weights_path: Path | None) -> TrainingConfig:
    """Return a config that starts from the network in weights_path, or from the shipped one.

    The network stays in evaluation mode, which freezes its batch statistics.
    """
    network_type = type(config.make_network())
    require_any_network(weights_path, [network_type])
    return replace(
        config,
        make_network=lambda: load_network(network_type, weights_path),
        learning_rate=_FINE_TUNING_LR_FACTOR * config.learning_rate,
    )


def compute_lr_factor(progress: float) -> float:
    """Return the learning rate's factor at progress in 0..1: warm-up, plateau, linear decay."""
    return min(0.05 + progress / _WARM_UP_FRACTION, 1.0, (1.005 - progress) / _DECAY_FRACTION)


def run_optimizer_step(
    optimizer: torch.optim.Optimizer, loss: Tensor, learning_rate: float
) -> None:
    optimizer.zero_grad()
    loss.backward()  # type: ignore[no-untyped-call]
    for group in optimizer.param_groups:
        group["lr"] = learning_rate
        nn.utils.clip_grad_norm_(group["params"], _MAX_GRADIENT_NORM)
    optimizer.step()


def _hash_content(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


class _CheckpointStore:
    """Writes the weights file and the checkpoint beside it, and replaces no other file."""

    def __init__(
        self, output_path: Path, network: nn.Module, optimizer: torch.optim.Optimizer
    ) -> None:
        if output_path.is_dir() or output_path.suffix == ".checkpoint":
            raise InputError(f"--out {output_path} is a directory or ends in .checkpoint")
        self._output_path = output_path
        self._checkpoint_path = output_path.with_suffix(".checkpoint")
        self._network = network
        self._optimizer = optimizer
        self._output_hash: str | None = None

    def restore_state(self) -> int:
        """Load the checkpoint, if there is one, and return the count of completed steps."""
        step = 0
        own_hashes = []
        if self._checkpoint_path.exists():
            try:
                checkpoint = torch.load(self._checkpoint_path, "cpu", weights_only=True)
                self._network.load_state_dict(checkpoint["network"])
                self._optimizer.load_state_dict(checkpoint["optimiser"])
                step = int(checkpoint["step"])
            except Exception as error:  # torch.load has no error type of its own
                raise InputError(
                    f"{self._checkpoint_path} is not a checkpoint of this network: "
                    "remove it, or choose another --out"
                ) from error
            # After an interruption between the two writes, the weights are one checkpoint older.
            own_hashes = [
                _hash_content(serialize_weights(self._network)),
                checkpoint.get("previous_weights_sha256"),
            ]
        if self._output_path.exists():
            if own_hashes and self._output_path.is_file():
                with self._output_path.open("rb") as file:
                    self._output_hash = hashlib.file_digest(file, "sha256").hexdigest()
            if self._output_hash is None or self._output_hash not in own_hashes:
                raise InputError(
                    f"--out {self._output_path} exists and was not written with a checkpoint "
                    f"{self._checkpoint_path}: choose another name, or remove it"
                )
        return step

    def save_state(self, step: int) -> None:
        checkpoint = {
            "network": self._network.state_dict(),
            "optimiser": self._optimizer.state_dict(),
            "step": step,
            "previous_weights_sha256": self._output_hash,
        }
        buffer = io.BytesIO()
        torch.save(checkpoint, buffer)
        write_atomically(self._checkpoint_path, buffer.getvalue())
        content = serialize_weights(self._network)
        write_atomically(self._output_path, content)
        self._output_hash = _hash_content(content)


def train_network(
    config: TrainingConfig,
    output_path: Path,
    device: torch.device,
    seed: int = 0,
    on_step: Callable[[int, float], None] = lambda _step, _loss: None,
) -> None:
    """Train up to config.step_count, resuming from the checkpoint beside output_path.

    on_step gets the count of completed steps and the last loss.
    """
    torch.manual_seed(seed)
    network = config.make_network().to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]
    optimizer = torch.optim.AdamW(
        network.parameters(), betas=(0.9, 0.98), weight_decay=0.02, fused=True
    )
    checkpoints = _CheckpointStore(output_path, network, optimizer)
    first_step = checkpoints.restore_state()
    logger.info("Training on %s from step %d to %d", device, first_step, config.step_count)
    rng = np.random.default_rng([seed, first_step])
    torch.manual_seed(seed + first_step)
    samples = SampleBuffer(config.sample_buffer_size, device)
    remaining_step_count = config.step_count - first_step
    min_sample_count = min(samples.capacity // 10 + 1, remaining_step_count + config.batch_size)
    for step in range(first_step, config.step_count):
        if step > first_step and step % _CHECKPOINT_INTERVAL_STEPS == 0:
            checkpoints.save_state(step)
        if step % config.steps_per_scene == 0:
            samples.add_batches(config.generate_examples(rng))
        while len(samples) < min_sample_count:
            samples.add_batches(config.generate_examples(rng))
        progress = step / config.step_count
        batch = samples.sample_batch(config.batch_size)
        with enable_mixed_precision(device):
            loss = config.compute_loss(network, batch, progress)
        run_optimizer_step(optimizer, loss, config.learning_rate * compute_lr_factor(progress))
        loss_value = loss.item()
        if not math.isfinite(loss_value):
            raise NoResultError(f"training diverged: loss={loss_value} at step {step + 1}")
        on_step(step + 1, loss_value)
    checkpoints.save_state(max(first_step, config.step_count))
