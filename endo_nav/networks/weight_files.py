"""Reads weights files: safetensors, which hold numbers and never code. Does not import torch."""

import logging
from collections.abc import Iterable
from pathlib import Path

import numpy as np
from safetensors import SafetensorError, safe_open

from endo_nav.runtime.arrays import Array
from endo_nav.runtime.errors import InputError

logger = logging.getLogger(__name__)

FORMAT_VERSION = "1"
VERSION_KEY = "endo_nav_weights"
SHIPPED_DIRECTORY = Path(__file__).parents[1] / "weights"
# The prefixes of the tensor keys, and the names of the shipped files.
_NETWORK_NAMES = ("depth", "descriptor", "augmentation", "pose", "edges")

type Weights = dict[str, Array]  # a network's state dict


def _read_networks(path: Path) -> dict[str, Weights]:
    """Return the weights of each network in the file, by name. There is at least one."""
    networks: dict[str, Weights] = {}
    if not path.is_file():
        raise InputError(f"weights={path} is not an existing file")
    try:
        with safe_open(path, "numpy") as file:
            version = (file.metadata() or {}).get(VERSION_KEY)
            if version != FORMAT_VERSION:
                raise InputError(
                    f"weights={path} has {VERSION_KEY}={version} in its metadata, "
                    f"and this release reads format {FORMAT_VERSION}"
                )
            for key in file.keys():  # noqa: SIM118 (safe_open is not iterable)
                name, _, tensor_name = key.partition(".")
                if name not in _NETWORK_NAMES:
                    continue
                array = file.get_tensor(key).astype(np.float32)
                if not np.isfinite(array).all():
                    raise InputError(f"weights={path} is damaged: {key} holds NaN or infinity")
                networks.setdefault(name, {})[tensor_name] = array
    except (OSError, SafetensorError, TypeError, AttributeError) as error:  # or an unknown dtype
        raise InputError(f"weights={path} cannot be read as safetensors: {error}") from error
    if not networks:
        raise InputError(f"weights={path} holds none of the networks {', '.join(_NETWORK_NAMES)}")
    return networks


def require_any_weights(path: Path | None, required_names: Iterable[str]) -> None:
    """Raise InputError if path is given and holds none of required_names, the networks in use."""
    if path is None:
        return
    stored_names = _read_networks(path).keys()
    required_names = list(required_names)
    if stored_names.isdisjoint(required_names):
        raise InputError(
            f"weights={path} holds only {', '.join(stored_names)}, "
            f"and the networks in use are {', '.join(required_names) or 'none'}"
        )


def read_weights(name: str, path: Path | None = None) -> Weights:
    """Return the weights in path, or the shipped ones if path is None or holds only others."""
    shipped = _read_networks(SHIPPED_DIRECTORY / f"{name}.safetensors")[name]
    weights = _read_networks(path).get(name) if path else None
    if weights and not (
        weights.keys() == shipped.keys()
        and all(weights[key].shape == array.shape for key, array in shipped.items())
    ):
        raise InputError(f"weights={path} has other tensor names or shapes than the {name} network")
    # The path is not logged: adapted weights are often named after the patient.
    source = "the weights file" if weights else "the shipped weights"
    logger.info("Loaded the %s network from %s", name, source)
    return weights or shipped
