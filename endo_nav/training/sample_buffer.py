"""A ring buffer of training examples, on the training device."""

from collections.abc import Iterable

import numpy as np
import torch
from torch import Tensor

from endo_nav.runtime.arrays import Array

type Batch = dict[str, Tensor]  # the first axis of each tensor indexes the examples


def make_single_batch(**arrays: Array) -> Batch:
    """Return a batch of one example."""
    return {name: torch.from_numpy(np.array(array))[None] for name, array in arrays.items()}


class SampleBuffer:
    """Holds the newest examples, up to capacity."""

    def __init__(self, capacity: int, device: torch.device) -> None:
        self.capacity = capacity
        self._device = device
        self._storage: Batch = {}
        self._added_count = 0

    def __len__(self) -> int:
        return min(self._added_count, self.capacity)

    def add_batches(self, batches: Iterable[Batch]) -> None:
        for batch in batches:
            count = min(len(next(iter(batch.values()))), self.capacity)
            indices = (torch.arange(count, device=self._device) + self._added_count) % self.capacity
            for name, values in batch.items():
                if name not in self._storage:
                    shape = (self.capacity, *values.shape[1:])
                    self._storage[name] = values.new_empty(shape, device=self._device)
                self._storage[name][indices] = values[:count].to(self._device)
            self._added_count += count

    def sample_batch(self, batch_size: int) -> Batch:
        """Return a copy of batch_size examples, drawn with replacement."""
        indices = torch.randint(len(self), (batch_size,), device=self._device)
        return {name: values[indices] for name, values in self._storage.items()}
