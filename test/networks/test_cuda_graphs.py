from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from endo_nav.networks.cuda_graphs import CudaGraphRunner
from endo_nav.networks.devices import enable_mixed_precision
from endo_nav.networks.pose import CameraFeatures, PoseNetwork
from endo_nav.networks.weights import load_network

requires_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=requires_cuda)])
def test_results_survive_later_calls_of_any_shape(device):
    runner = CudaGraphRunner(lambda values, offsets: [2 * values + offsets[0], None])
    inputs = [torch.full((1 + index // 2,), index, device=device) for index in range(40)]
    outputs = [runner(values, (values,))[0] for values in inputs]
    assert all(
        torch.equal(output, 3 * values) for output, values in zip(outputs, inputs, strict=True)
    )


@requires_cuda
def test_threads_capture_while_others_use_the_gpu():
    def run_stage(seed):
        weight = torch.full((8, 3, 3, 3), float(seed), device="cuda")
        runner = CudaGraphRunner(lambda images: torch.conv2d(images, weight))
        images = [torch.ones(1, 3, 8 + index % 8, 8) for index in range(64)]
        return all((runner(image.cuda()).cpu() == 27 * seed).all() for image in images)

    with ThreadPoolExecutor(4) as executor:
        assert all(executor.map(run_stage, range(4)))


@requires_cuda
@torch.inference_mode()
def test_pose_scores_on_a_gpu_match_the_cpu():
    torch.manual_seed(0)
    clip = torch.nn.functional.interpolate(torch.rand(3, 3, 24, 32), (96, 128), mode="bilinear")
    projection = torch.tensor([[[400.0, 0, 64, 45], [0, 400, 48, 34], [0, 0, 1, 0.7]]])
    keypoints = torch.cat([0.03 * torch.randn(1, 12, 6), torch.full((1, 12, 1), 0.003)], 2)
    poses = torch.eye(4).repeat(1, 200, 1, 1)
    poses[..., :3, 3] = 0.03 * torch.randn(1, 200, 3)

    def compute_scores(device):
        network = load_network(PoseNetwork).to(device)
        run_network = CudaGraphRunner(network)
        states = None
        for image in clip.to(device).split(1):
            with enable_mixed_precision(device):
                banks, _, states = run_network(image, states)
        cameras = [CameraFeatures(banks, projection.to(device), torch.tensor([400.0]).to(device))]
        arguments = cameras, keypoints.to(device), poses.to(device)
        return torch.cat([CudaGraphRunner(scorer)(*arguments) for scorer in network.scorers]).cpu()

    expected = compute_scores(torch.device("cpu"))
    scores = compute_scores(torch.device("cuda"))
    assert (scores - expected).abs().mean() < 0.05 * expected.std(1).mean()
