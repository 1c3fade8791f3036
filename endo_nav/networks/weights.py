"""Converts between weights files and torch modules."""

from collections.abc import Iterable
from pathlib import Path

import torch
from safetensors.torch import save
from torch import nn

from endo_nav.io.files import write_atomically
from endo_nav.networks.depth import DepthNetwork
from endo_nav.networks.edges import EdgeNetwork
from endo_nav.networks.features import AugmentationNetwork, DescriptorNetwork
from endo_nav.networks.pose import PoseNetwork
from endo_nav.networks.weight_files import (
    FORMAT_VERSION,
    VERSION_KEY,
    read_weights,
    require_any_weights,
)

NETWORK_NAMES: dict[type[nn.Module], str] = {
    DepthNetwork: "depth",
    DescriptorNetwork: "descriptor",
    AugmentationNetwork: "augmentation",
    PoseNetwork: "pose",
    EdgeNetwork: "edges",
}


def serialize_weights(*networks: nn.Module) -> bytes:
    """Return the content of a weights file. Matrices and kernels are stored as float16."""
    tensors = {
        f"{NETWORK_NAMES[type(network)]}.{key}": (value.half() if value.dim() > 1 else value)
        .cpu()
        .contiguous()
        for network in networks
        for key, value in network.state_dict().items()
    }
    return save(tensors, {VERSION_KEY: FORMAT_VERSION})


def save_weights(path: Path, *networks: nn.Module) -> None:
    write_atomically(path, serialize_weights(*networks))


def require_any_network(path: Path | None, network_types: Iterable[type[nn.Module]]) -> None:
    """Raise InputError if path is given and holds none of network_types, the networks in use."""
    require_any_weights(path, (NETWORK_NAMES[network_type] for network_type in network_types))


def load_network[Network: nn.Module](
    network_type: type[Network], path: Path | None = None
) -> Network:
    """Return the network in path, or the shipped one if path is None or holds only others."""
    weights = read_weights(NETWORK_NAMES[network_type], path)
    network = network_type()
    network.load_state_dict({key: torch.from_numpy(array) for key, array in weights.items()})
    return network.eval().to(memory_format=torch.channels_last)  # type: ignore[call-overload, no-any-return]
