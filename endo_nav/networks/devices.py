"""The device that runs a network, and its floating-point precision."""

import logging
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.nn.utils.fusion import fuse_conv_bn_eval

from endo_nav.networks.cuda_graphs import CudaGraphRunner
from endo_nav.networks.layers import Conv, UNet
from endo_nav.runtime.errors import InputError

logger = logging.getLogger(__name__)


def _has_native_bfloat16(device: torch.device) -> bool:
    """Emulated bfloat16 is slower than float32, so it does not count."""
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return bool(torch.cpu.get_capabilities().get("avx512_bf16"))


def enable_mixed_precision(device: torch.device) -> torch.autocast:
    """Return a context that computes in bfloat16 if device has it, and otherwise in float32."""
    # A CUDA graph must not capture autocast's cached weights, which are freed on exit.
    return torch.autocast(
        device.type,
        torch.bfloat16,
        enabled=_has_native_bfloat16(device),
        cache_enabled=device.type == "cpu",
    )


def prepare_for_inference(network: nn.Module, device: torch.device) -> Callable[..., Any]:
    """Return a function that runs network on device. network is modified in place.

    Each batch normalization is folded into its convolution. U-Nets run in float16 on a GPU, and
    in bfloat16 on a CPU that has it. On a GPU, calls replay a CUDA graph.
    """
    for layer in network.eval().modules():
        if isinstance(layer, Conv) and isinstance(layer.norm, nn.BatchNorm2d):
            layer.conv = fuse_conv_bn_eval(layer.conv, layer.norm)
            layer.norm = nn.Identity()
    for layer in network.modules():
        if isinstance(layer, UNet) and device.type == "cuda":
            layer.half()
        elif isinstance(layer, UNet) and _has_native_bfloat16(device):
            layer.bfloat16()
    return CudaGraphRunner(network.to(device))


def _run_test_kernel() -> None:
    """Raise RuntimeError if the GPU cannot run this build of torch, or has no free memory."""
    images = torch.ones(1, 1, 4, 4, device="cuda")
    torch.conv2d(images, images).item()


def select_device(setting: str) -> torch.device:
    """Return the device for the setting "auto", "cpu" or "cuda".

    This initializes CUDA, after which a forked child process cannot use it.
    """
    if setting == "cpu" or (setting == "auto" and not torch.cuda.is_available()):
        return torch.device("cpu")
    if not torch.cuda.is_available():
        raise InputError("device=cuda, but torch finds no CUDA device: use device=cpu or auto")
    try:
        _run_test_kernel()
    except RuntimeError as error:
        reason = str(error).partition("\n")[0]
        if setting == "cuda":
            raise InputError(f"device=cuda, but a test kernel failed: {reason}") from error
        logger.warning("device=auto selects the CPU, since a CUDA test kernel failed: %s", reason)
        return torch.device("cpu")
    return torch.device("cuda")
