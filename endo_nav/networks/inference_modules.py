"""Each network as inference calls it, from tensors to a tuple of tensors.

A GPU runs these modules, and scripts/export_onnx.py converts them to the files that a CPU runs.
"""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from endo_nav.networks.constants import BANK_COUNT
from endo_nav.networks.cuda_graphs import CudaGraphRunner
from endo_nav.networks.depth import DepthNetwork, compute_exposure_mask
from endo_nav.networks.devices import enable_mixed_precision, prepare_for_inference
from endo_nav.networks.features import AugmentationNetwork, DescriptorNetwork
from endo_nav.networks.pose import CameraFeatures, PoseNetwork, PoseScorer
from endo_nav.networks.pose_inference import CameraArrays, PoseModel
from endo_nav.networks.runners import NetworkRunner
from endo_nav.networks.weights import load_network
from endo_nav.runtime.arrays import Array


class _InferenceModule(nn.Module):
    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network = network


class _DepthInference(_InferenceModule):
    def forward(
        self, image: Tensor, mask: Tensor, log_ray_length: Tensor, is_trimming: Tensor
    ) -> tuple[Tensor]:
        """Return (3, h, w): the log depth, its standard deviation, and the instrument's logit."""
        # Test-time augmentation: average with the prediction for the image rotated by 180 degrees.
        image, mask, log_ray_length = (
            torch.cat([tensor, tensor.flip(2, 3)]) for tensor in (image, mask, log_ray_length)
        )
        trimming_mask = compute_exposure_mask(image) * is_trimming
        output = self.network(image, mask, log_ray_length, trimming_mask)
        # The predicted sigma, and the predicted sensitivity to masking.
        variance = (2 * output.log_sigma).exp() + (2 * output.log_masking_sigma).exp()
        planes = torch.cat([output.log_depth, variance.sqrt(), output.instrument_logit], 1)
        return ((planes[0] + planes[1].flip(1, 2)) / 2,)


class _DescriptorInference(_InferenceModule):
    def forward(self, image: Tensor, mask: Tensor) -> tuple[Tensor]:
        return (self.network(image, mask)[0].permute(1, 2, 0),)


class _AugmentationInference(_InferenceModule):
    def forward(self, image: Tensor, mask: Tensor) -> tuple[Tensor]:
        return (self.network(image, mask)[0, 0],)


class _PoseInference(_InferenceModule):
    def forward(self, image: Tensor, *states: Tensor) -> tuple[Tensor, ...]:
        """Return the feature maps of CameraArrays, then the next states."""
        with enable_mixed_precision(image.device) if image.is_cuda else nullcontext():
            banks, _, next_states = self.network(image, list(states))
        return (
            *(F.pad(bank, (1, 1, 1, 1))[0].permute(1, 2, 0) for bank in banks),
            *(state.float() for state in next_states),
        )


_MODULE_TYPES: dict[str, tuple[type[nn.Module], type[_InferenceModule]]] = {
    "depth": (DepthNetwork, _DepthInference),
    "descriptor": (DescriptorNetwork, _DescriptorInference),
    "augmentation": (AugmentationNetwork, _AugmentationInference),
    "pose": (PoseNetwork, _PoseInference),
}


def load_inference_module(name: str, weights_path: Path | None = None) -> nn.Module:
    network_type, module_type = _MODULE_TYPES[name]
    return module_type(load_network(network_type, weights_path)).eval()


def _make_tensor(values: Array | float, device: str) -> Tensor:
    return torch.tensor(values, dtype=torch.float32, device=device)


def _wrap_function(function: Callable[..., Any], device: str) -> NetworkRunner:
    @torch.inference_mode()
    def run_function(*inputs: Array) -> Sequence[Array]:
        outputs = function(*(_make_tensor(array, device) for array in inputs))
        return [tensor.contiguous().cpu().numpy() for tensor in outputs]

    return run_function


def load_torch_runner(name: str, weights_path: Path | None, device: str) -> NetworkRunner:
    module = load_inference_module(name, weights_path)
    return _wrap_function(prepare_for_inference(module, torch.device(device)), device)


class _TorchPoseScorer:
    def __init__(self, scorer: PoseScorer, device: str) -> None:
        self._bank_index = scorer.level.bank_index
        self._scorer = CudaGraphRunner(scorer)
        self._device = device

    @torch.inference_mode()
    def __call__(self, cameras: list[CameraArrays], keypoints: Array, poses: Array) -> Array:
        def make_batch(values: Array | float) -> Tensor:
            return _make_tensor(values, self._device)[None]

        features = []
        for feature_maps, projection, focal in cameras:
            bank = make_batch(feature_maps[self._bank_index])[:, 1:-1, 1:-1].permute(0, 3, 1, 2)
            banks = [bank.contiguous()] * BANK_COUNT
            features.append(CameraFeatures(banks, make_batch(projection), make_batch(focal)))
        return self._scorer(features, make_batch(keypoints), make_batch(poses))[0].cpu().numpy()


def create_torch_pose_model(network: PoseNetwork, device: str) -> PoseModel:
    network = network.to(device)
    return PoseModel(
        _wrap_function(CudaGraphRunner(_PoseInference(network)), device),
        [_TorchPoseScorer(cast(PoseScorer, scorer), device) for scorer in network.scorers],
    )
