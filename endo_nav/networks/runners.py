"""Runs the networks on arrays: with ONNX Runtime on a CPU, and with torch on a GPU.

Importing torch takes 2 s and 500 MB, so a machine without a GPU never does. Each shipped ONNX file
holds only a network's operators, and gets its weights from the weights file.
"""

import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from endo_nav.networks.weight_files import SHIPPED_DIRECTORY, read_weights
from endo_nav.runtime.arrays import Array
from endo_nav.runtime.process import count_cores

type NetworkRunner = Callable[..., Sequence[Array]]  # of float32 arrays

_FATAL_LOG_LEVEL = 4
_CORES_PER_THREAD = 3  # the depth, descriptor and pose networks may run at the same time
_MAX_THREAD_COUNT = 4
# A GPU's driver creates one of these: NVIDIA's on a PC, on a Jetson and under WSL, or AMD's.
_GPU_DEVICE_PATHS = ("/dev/nvidiactl", "/dev/nvmap", "/dev/dxg", "/dev/kfd")


def resolve_device(setting: str) -> str:
    """Return "cpu" or "cuda" for the setting `device`, as devices.select_device does."""
    has_gpu_driver = any(Path(path).exists() for path in _GPU_DEVICE_PATHS)
    if setting == "cpu" or (setting == "auto" and not has_gpu_driver):
        return "cpu"
    from endo_nav.networks.devices import select_device

    return select_device(setting).type


def create_session(model: bytes, weights: dict[str, Array] | None = None) -> Any:
    """Return a CPU session. weights are the model's external initializers."""
    # Otherwise the import creates a device ID and sends an event to Microsoft.
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import onnxruntime

    onnxruntime.disable_telemetry_events()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = min(
        max(count_cores() // _CORES_PER_THREAD, 1), _MAX_THREAD_COUNT
    )
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    options.enable_cpu_mem_arena = False  # one heap serves every session and stage
    options.log_severity_level = _FATAL_LOG_LEVEL
    values = [onnxruntime.OrtValue.ortvalue_from_numpy(each) for each in (weights or {}).values()]
    if weights:
        options.add_external_initializers(list(weights), values)
    return onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])


def select_graph_weights(weights: dict[str, Array]) -> dict[str, Array]:
    """Return the tensors that a network's ONNX file refers to, by their names there."""
    return {
        f"network.{key}": array
        for key, array in weights.items()
        if not key.startswith("scorers.") and not key.endswith("num_batches_tracked")
    }


class OnnxRunner:
    def __init__(self, name: str, weights: dict[str, Array]) -> None:
        self._weights = select_graph_weights(weights)  # the session may refer to their memory
        model = (SHIPPED_DIRECTORY / f"{name}.onnx").read_bytes()
        self._session = create_session(model, self._weights)
        self._input_names = [each.name for each in self._session.get_inputs()]

    def __call__(self, *inputs: Array) -> Sequence[Array]:
        return self._session.run(None, dict(zip(self._input_names, inputs, strict=True)))


def load_runner(name: str, weights_path: Path | None = None, device: str = "cpu") -> NetworkRunner:
    """Return the function of the network `name`, as its class in inference_modules defines it."""
    if device == "cpu":
        return OnnxRunner(name, read_weights(name, weights_path))
    from endo_nav.networks.inference_modules import load_torch_runner

    return load_torch_runner(name, weights_path, device)


def convert_image_to_input(image: Array) -> Array:
    """Convert (h, w, 3) bytes to (1, 3, h, w) floats in 0..1."""
    return np.moveaxis(image, 2, 0)[None].astype(np.float32, order="C") / np.float32(255)


def convert_plane_to_input(plane: Array) -> Array:
    """Convert (h, w) values to (1, 1, h, w) floats."""
    return plane[None, None].astype(np.float32)
