import pytest
import torch

from endo_nav.networks import devices
from endo_nav.networks.depth import DepthNetwork
from endo_nav.networks.features import AugmentationNetwork, DescriptorNetwork
from endo_nav.networks.weights import load_network
from endo_nav.runtime.errors import InputError

requires_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")


@pytest.fixture
def unsupported_gpu(monkeypatch):
    """A GPU that the driver lists, and for which torch has no kernels."""

    def fail_kernel(*_arguments, **_keywords):
        raise RuntimeError("CUDA error: no kernel image is available\nCompile with DSA")

    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch, "ones", fail_kernel)


@pytest.mark.usefixtures("unsupported_gpu")
def test_auto_falls_back_to_the_cpu_with_a_warning(caplog):
    assert devices.select_device("auto").type == "cpu"
    assert caplog.messages[-1].endswith("no kernel image is available")


@pytest.mark.usefixtures("unsupported_gpu")
def test_cuda_is_rejected_if_its_kernels_fail():
    with pytest.raises(InputError, match=r"device=cuda.*no kernel image is available$"):
        devices.select_device("cuda")


def test_cuda_is_rejected_without_a_gpu(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert devices.select_device("auto").type == "cpu"
    with pytest.raises(InputError, match="finds no CUDA device"):
        devices.select_device("cuda")


def test_emulated_bfloat16_is_not_used(monkeypatch):
    def is_bf16_supported(including_emulation=True):
        return including_emulation

    monkeypatch.setattr(torch.cuda, "is_bf16_supported", is_bf16_supported)
    with devices.enable_mixed_precision(torch.device("cuda")):
        assert not torch.is_autocast_enabled("cuda")


@requires_cuda
def test_auto_selects_a_working_gpu():
    assert devices.select_device("auto").type == "cuda"


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=requires_cuda)])
@pytest.mark.parametrize("network_type", [DepthNetwork, DescriptorNetwork, AugmentationNetwork])
@torch.inference_mode()
def test_a_prepared_network_matches_float32(network_type, device):
    prepared = devices.prepare_for_inference(load_network(network_type), torch.device(device))
    generator = torch.Generator().manual_seed(0)
    for _ in range(2):  # on a GPU, the second call reuses the graph
        cells = 0.2 + 0.6 * torch.rand(1, 3, 12, 12, generator=generator)
        mask = torch.ones(1, 1, 64, 64)
        inputs = [torch.nn.functional.interpolate(cells, 64, mode="bicubic"), mask]
        if network_type is DepthNetwork:
            inputs += [0.1 * mask, 0 * mask]
        expected = load_network(network_type)(*inputs)[0]
        output = prepared(*(tensor.to(device) for tensor in inputs))[0]
        assert (output.cpu() - expected).abs().mean() < 0.02 * expected.abs().mean() + 0.005
