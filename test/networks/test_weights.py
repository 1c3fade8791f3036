import gzip
import json
import logging
import pickle
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from endo_nav.networks.depth import DepthNetwork
from endo_nav.networks.edges import EdgeNetwork
from endo_nav.networks.pose import PoseNetwork
from endo_nav.networks.weights import (
    NETWORK_NAMES,
    load_network,
    require_any_network,
    save_weights,
)
from endo_nav.runtime.errors import InputError

STORED_DIRECTORY = Path(__file__).parents[1] / "stored" / "1"
METADATA = {"endo_nav_weights": "1"}


@pytest.fixture(scope="module")
def stored_path(tmp_path_factory):
    """All five networks, written by release 1. Their values are periodic, so they compress."""
    path = tmp_path_factory.mktemp("stored") / "weights.safetensors"
    path.write_bytes(gzip.decompress((STORED_DIRECTORY / "weights.safetensors.gz").read_bytes()))
    return path


@pytest.fixture
def edges_path(tmp_path):
    save_weights(tmp_path / "edges.safetensors", EdgeNetwork())
    return tmp_path / "edges.safetensors"


def test_format_1_opens_whole(stored_path):
    tensors = {
        f"{name}.{key}": tensor
        for network_type, name in NETWORK_NAMES.items()
        for key, tensor in load_network(network_type, stored_path).state_dict().items()
    }
    expected = load_file(stored_path)
    assert tensors.keys() == expected.keys()
    assert all(torch.equal(tensors[key].float(), expected[key].float()) for key in expected)


@pytest.mark.parametrize(("network_type", "name"), NETWORK_NAMES.items())
def test_format_1_gives_the_outputs_of_release_1(stored_path, network_type, name):
    image = (0.5 + 0.4 * (torch.arange(3 * 64 * 64) * 0.37).sin()).view(1, 3, 64, 64)
    mask = torch.ones(1, 1, 64, 64)
    run_network = {
        "depth": lambda network: torch.cat(network(image, mask, 0.1 * mask, 0 * mask), 1),
        "descriptor": lambda network: network(image, mask),
        "augmentation": lambda network: network(image, mask),
        "pose": lambda network: torch.cat(network(image)[0], 1),
        "edges": lambda network: network(image.flatten()[:660].view(10, 66)),
    }[name]
    output = run_network(load_network(network_type, stored_path)).flatten()
    samples = output[torch.linspace(0, len(output) - 1, 12).long()].tolist()
    expected = json.loads((STORED_DIRECTORY / "weights_outputs.json").read_text())[name]
    assert samples == pytest.approx(expected, rel=1e-3, abs=1e-3)


def test_each_network_logs_its_source(edges_path, caplog):
    with caplog.at_level(logging.INFO, "endo_nav.networks.weight_files"):
        load_network(EdgeNetwork, edges_path)
        load_network(PoseNetwork, edges_path)
    assert caplog.messages == [
        "Loaded the edges network from the weights file",
        "Loaded the pose network from the shipped weights",
    ]


def test_a_file_without_a_network_in_use_is_rejected(edges_path):
    require_any_network(None, [DepthNetwork])
    require_any_network(edges_path, [PoseNetwork, EdgeNetwork])
    with pytest.raises(InputError, match=r"holds only edges.* in use are depth"):
        require_any_network(edges_path, [DepthNetwork])


@pytest.mark.parametrize(
    ("tensors", "metadata", "message"),
    [
        ({"encoder.weight": torch.ones(1)}, METADATA, "holds none of the networks"),
        ({"edges.weight": torch.ones(1)}, METADATA, "other tensor names or shapes"),
        ({"edges.weight": torch.ones(1)}, {"endo_nav_weights": "2"}, "endo_nav_weights=2"),
        ({"edges.weight": torch.ones(1)}, None, "endo_nav_weights=None"),
        ({"edges.weight": torch.tensor([torch.nan])}, METADATA, "edges.weight holds NaN"),
    ],
)
def test_an_unusable_file_is_rejected(tmp_path, tensors, metadata, message):
    save_file(tensors, tmp_path / "weights", metadata)
    with pytest.raises(InputError, match=message):
        load_network(EdgeNetwork, tmp_path / "weights")


@pytest.mark.parametrize("name", ["missing.safetensors", "."])
def test_a_path_that_is_no_file_is_rejected(tmp_path, name):
    with pytest.raises(InputError, match="is not an existing file"):
        load_network(EdgeNetwork, tmp_path / name)


def test_loading_a_pickle_runs_none_of_its_code(tmp_path):
    class Payload:
        def __reduce__(self):
            return (tmp_path / "executed").touch, ()

    (tmp_path / "model.pt").write_bytes(pickle.dumps(Payload()))
    with pytest.raises(InputError, match="cannot be read as safetensors"):
        load_network(DepthNetwork, tmp_path / "model.pt")
    assert not (tmp_path / "executed").exists()
