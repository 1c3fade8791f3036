"""Inference of a three-layer perceptron with ReLUs, without the overhead of a runtime."""

import numpy as np

from endo_nav.runtime.arrays import Array
from endo_nav.runtime.jit import jit_no_alloc, jit_nogil

_BATCH_SIZE = 256  # the activations of one batch fit the CPU's cache


def select_mlp_weights(arrays: dict[str, Array], prefix: str) -> tuple[Array, ...]:
    """Return the transposed matrices and the biases of the nn.Sequential that is named prefix."""
    return tuple(
        np.ascontiguousarray(arrays[f"{prefix}.{index}.{kind}"].T)
        for index in (0, 2, 4)
        for kind in ("weight", "bias")
    )


@jit_no_alloc
def _add_bias_and_clamp(activations: Array, biases: Array, lower_bound: float) -> None:
    """Update activations (n, channel) in place."""
    minimum = np.float32(lower_bound)
    for index in range(len(activations)):
        for channel in range(len(biases)):
            value = activations[index, channel] + biases[channel]
            activations[index, channel] = value if value > minimum else minimum


@jit_nogil
def run_mlp(weights: tuple[Array, ...], inputs: Array) -> Array:
    """Return (n, output) for float32 inputs (n, input). weights is from select_mlp_weights."""
    outputs = np.empty((len(inputs), len(weights[5])), np.float32)
    for start in range(0, len(inputs), _BATCH_SIZE):
        first = inputs[start : start + _BATCH_SIZE] @ weights[0]
        _add_bias_and_clamp(first, weights[1], 0.0)
        second = first @ weights[2]
        _add_bias_and_clamp(second, weights[3], 0.0)
        np.dot(second, weights[4], outputs[start : start + _BATCH_SIZE])
    _add_bias_and_clamp(outputs, weights[5], -np.inf)
    return outputs
