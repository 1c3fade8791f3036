import os
import subprocess
import sys

import numpy as np
import pytest
import torch

from endo_nav.geometry.transforms import make_transform
from endo_nav.networks.constants import DEPTH_SIZE, DESCRIPTOR_SIZE
from endo_nav.networks.inference_modules import create_torch_pose_model, load_inference_module
from endo_nav.networks.pose import PoseNetwork
from endo_nav.networks.pose_inference import CameraArrays, load_pose_model
from endo_nav.networks.runners import load_runner
from endo_nav.networks.weights import load_network, save_weights
from endo_nav.tools.pose_pyramid import sample_sphere_rotations

INPUT_SHAPES = {
    "depth": [(1, count, DEPTH_SIZE, DEPTH_SIZE) for count in (3, 1, 1)] + [(1,)],
    "descriptor": [(1, count, DESCRIPTOR_SIZE, DESCRIPTOR_SIZE) for count in (3, 1)],
    "augmentation": [(1, count, 96, 96) for count in (3, 1)],
    "pose": [(1, 3, 48, 80), (1, 16, 6, 10), (1, 32, 3, 5)],
}


@pytest.mark.parametrize("name", INPUT_SHAPES)
@torch.no_grad()
def test_each_onnx_file_matches_torch_with_a_users_weights(tmp_path, name):
    """If an architecture has changed, run scripts/export_onnx.py."""
    network = load_inference_module(name).network
    for tensor in network.state_dict().values():
        if tensor.is_floating_point():
            tensor *= 0.9
    save_weights(tmp_path / "weights", network)
    rng = np.random.default_rng(0)
    inputs = [rng.random(shape, np.float32) for shape in INPUT_SHAPES[name]]
    expected = load_inference_module(name, tmp_path / "weights")(*map(torch.from_numpy, inputs))
    outputs = load_runner(name, tmp_path / "weights")(*inputs)
    for output, tensor in zip(outputs, expected, strict=True):
        np.testing.assert_allclose(output, tensor.numpy(), rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("device", ["cpu", "cuda"][: 1 + torch.cuda.is_available()])
def test_the_scoring_kernel_matches_torch(device):
    rng = np.random.default_rng(0)
    border = ((0, 0), (1, 1), (1, 1), (0, 0))
    cameras = [
        CameraArrays(
            list(np.pad(rng.normal(size=(3, 20, 30, 12)).astype(np.float32), border)),
            np.array([[300, 0, 60, x], [0, 300, 40, 20], [0, 0, 1, 0.6]]),
            300.0,
        )
        for x in (20, 50)
    ]
    keypoints = np.c_[rng.normal(0, 0.03, (12, 3)), rng.normal(size=(12, 3)), np.full(12, 0.004)]
    poses = make_transform(sample_sphere_rotations(50), rng.normal(0, 0.08, (50, 3)))
    references = create_torch_pose_model(load_network(PoseNetwork), device).scorers
    for scorer, reference in zip(load_pose_model().scorers, references, strict=True):
        expected = reference(cameras, keypoints, poses)
        np.testing.assert_allclose(scorer(cameras, keypoints, poses), expected, 1e-3, 1e-2)


def test_the_thread_count_follows_the_cores_and_keeps_the_result(monkeypatch):
    inputs = [np.random.default_rng(0).random(shape, np.float32) for shape in INPUT_SHAPES["depth"]]
    outputs = []
    for core_count, thread_count in ((2, 1), (8, 2)):
        monkeypatch.setattr("endo_nav.networks.runners.count_cores", lambda n=core_count: n)
        runner = load_runner("depth")
        assert runner._session.get_session_options().intra_op_num_threads == thread_count
        outputs += runner(*inputs)
    np.testing.assert_allclose(*outputs, atol=1e-5)


def test_navigation_on_a_cpu_does_not_import_torch():
    script = (
        "import sys, endo_nav.pipeline.offline, endo_nav.pipeline.tool_navigator;"
        "from endo_nav.pipeline.network_loader import *;"
        "load_networks(settings := Settings(device='cpu'), load_depth_estimator(settings));"
        "print('torch' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "False\n"


def test_onnx_runtime_stores_no_telemetry(tmp_path):
    code = "from endo_nav.networks.runners import load_runner; load_runner('augmentation')"
    environment = os.environ | {"HOME": str(tmp_path), "XDG_CACHE_HOME": str(tmp_path)}
    environment |= {"ORT_DISABLE_TELEMETRY": "", "CI": ""}
    subprocess.run([sys.executable, "-c", code], env=environment, check=True)
    assert not list(tmp_path.rglob(".onnxruntime"))
