import pytest

from endo_nav.api import InputError, Navigator, read_settings
from endo_nav.networks.edges import EdgeNetwork
from endo_nav.networks.weights import save_weights
from endo_nav.pipeline.network_loader import validate_weights


def test_weights_of_no_network_in_use_are_refused(tmp_path):
    save_weights(tmp_path / "edges.safetensors", EdgeNetwork())
    settings = read_settings(weights=tmp_path / "edges.safetensors")
    validate_weights(settings, tracks_tools=True)
    with pytest.raises(InputError, match="only edges, and the networks in use are depth, descr"):
        Navigator(settings)
