import numpy as np
import torch

from endo_nav.networks.edge_windows import HALF_WINDOW, MAX_WIDTH, extract_edge_windows
from endo_nav.networks.edges import EdgeNetwork
from endo_nav.networks.mlp import run_mlp
from endo_nav.networks.weights import load_network
from endo_nav.simulation.edge_profiles import generate_edge_profiles
from endo_nav.tools.edges import load_edge_weights


def test_edges_are_located_to_a_third_of_a_pixel():
    rng = np.random.default_rng(0)
    network = load_network(EdgeNetwork)
    batches = [generate_edge_profiles(rng, 40, 3 + HALF_WINDOW, MAX_WIDTH) for _ in range(10)]
    colors, widths, true_offsets = map(np.concatenate, zip(*batches, strict=True))
    inputs = extract_edge_windows(colors, widths)
    outputs = run_mlp(load_edge_weights(), np.concatenate(inputs))
    outputs = outputs.reshape(*inputs.shape[:2], 3)
    assert np.allclose(outputs, network(torch.from_numpy(inputs)).detach().numpy(), atol=1e-3)
    peak_indices = outputs[..., 0].argmax(1)
    offsets = peak_indices - 3 + outputs[np.arange(len(outputs)), peak_indices, 1]
    assert np.nanmedian(np.abs(offsets - true_offsets)) < 0.33
