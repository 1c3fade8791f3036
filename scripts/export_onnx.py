"""Writes endo_nav/weights/NAME.onnx: each network's operators, without its weights.

Run it after changing a network's architecture. It needs the package `onnx`.
"""

import io

import onnx
import torch

from endo_nav.networks.constants import DEPTH_SIZE, DESCRIPTOR_SIZE, RECURRENT_STATES
from endo_nav.networks.inference_modules import load_inference_module
from endo_nav.networks.runners import select_graph_weights
from endo_nav.networks.weight_files import SHIPPED_DIRECTORY, read_weights

_EXAMPLE_SIZE = 64  # of an input whose size is dynamic


def make_planes(size: int, **channel_counts: int) -> dict[str, torch.Tensor]:
    return {name: torch.rand(1, count, size, size) for name, count in channel_counts.items()}


def export_network(name: str, inputs: dict[str, torch.Tensor], is_size_dynamic: bool) -> None:
    content = io.BytesIO()
    dynamic_axes = {key: {2: f"{key}_height", 3: f"{key}_width"} for key in inputs}
    torch.onnx.export(
        load_inference_module(name),
        tuple(inputs.values()),
        content,
        input_names=list(inputs),
        dynamic_axes=dynamic_axes if is_size_dynamic else None,
        do_constant_folding=False,  # keeps each tensor as the weights file has it
        dynamo=False,
    )
    model = onnx.load_from_string(content.getvalue())
    names = {tensor.name for tensor in model.graph.initializer}
    assert names == select_graph_weights(read_weights(name)).keys()
    for tensor in model.graph.initializer:
        onnx.external_data_helper.set_external_data(tensor, f"{name}.safetensors")
        tensor.ClearField("raw_data")
    (SHIPPED_DIRECTORY / f"{name}.onnx").write_bytes(model.SerializeToString())


if __name__ == "__main__":
    depth_inputs = make_planes(DEPTH_SIZE, image=3, mask=1, log_ray_length=1)
    export_network("depth", depth_inputs | {"is_trimming": torch.ones(1)}, False)
    export_network("descriptor", make_planes(DESCRIPTOR_SIZE, image=3, mask=1), False)
    export_network("augmentation", make_planes(_EXAMPLE_SIZE, image=3, mask=1), True)
    pose_inputs = make_planes(_EXAMPLE_SIZE, image=3)
    for index, (channel_count, stride) in enumerate(RECURRENT_STATES):
        pose_inputs |= make_planes(_EXAMPLE_SIZE // stride, **{f"state_{index}": channel_count})
    export_network("pose", pose_inputs, True)
