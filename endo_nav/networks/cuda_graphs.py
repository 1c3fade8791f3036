"""CUDA graphs for inference. The networks are so small that kernel launches dominate their time."""

import threading
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

_MAX_GRAPH_COUNT = 16  # for each function; further input shapes run without a graph
# torch supports one capture at a time in a process.
_CAPTURE_LOCK = threading.Lock()


def _map_tensors(function: Callable[[Tensor], Any], value: Any) -> Any:
    """Apply function to each tensor in nested lists and tuples, and keep their structure."""
    if isinstance(value, Tensor):
        return function(value)
    if not isinstance(value, list | tuple):
        return value
    items = [_map_tensors(function, item) for item in value]
    return value._make(items) if hasattr(value, "_make") else type(value)(items)


def _list_tensors(value: Any) -> list[Tensor]:
    tensors: list[Tensor] = []
    _map_tensors(tensors.append, value)
    return tensors


@dataclass(frozen=True)
class _CapturedCall:
    graph: torch.cuda.CUDAGraph
    inputs: list[Tensor]
    outputs: Any


class CudaGraphRunner:
    """Calls a function of tensors, by replaying a CUDA graph if they are on a GPU.

    Each combination of input shapes is captured at its first call. The function must not
    synchronize with the host, and results on a GPU carry no gradient.
    """

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function
        self._captured_calls: dict[str, _CapturedCall] = {}
        self._replay_lock = threading.Lock()

    def __call__(self, *arguments: Any) -> Any:
        tensors = _list_tensors(arguments)
        if not tensors[0].is_cuda:
            return self._function(*arguments)
        signature = repr(_map_tensors(lambda tensor: (tensor.shape, tensor.dtype), arguments))
        with self._replay_lock, torch.inference_mode():
            if signature not in self._captured_calls:
                if len(self._captured_calls) == _MAX_GRAPH_COUNT:
                    return self._function(*arguments)
                self._captured_calls[signature] = self._capture_call(arguments)
            call = self._captured_calls[signature]
            for destination, source in zip(call.inputs, tensors, strict=True):
                destination.copy_(source)
            call.graph.replay()
            # The next replay overwrites the graph's outputs.
            return _map_tensors(Tensor.clone, call.outputs)

    def _capture_call(self, arguments: tuple[Any, ...]) -> _CapturedCall:
        inputs = _map_tensors(Tensor.clone, arguments)
        graph = torch.cuda.CUDAGraph()
        stream = torch.cuda.Stream()  # type: ignore[no-untyped-call]
        stream.wait_stream(torch.cuda.current_stream())
        with _CAPTURE_LOCK:
            # Libraries allocate their workspaces in the first call, which a graph cannot hold.
            with torch.cuda.stream(stream):
                self._function(*inputs)
            # Other stages keep using the GPU from their own threads.
            with torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):
                outputs = self._function(*inputs)
        return _CapturedCall(graph, _list_tensors(inputs), outputs)
