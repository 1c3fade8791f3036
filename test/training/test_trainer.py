import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch

from endo_nav.networks.devices import select_device
from endo_nav.networks.edges import EdgeNetwork
from endo_nav.networks.weights import load_network
from endo_nav.runtime.errors import EndoNavError, InputError, NoResultError
from endo_nav.training import depth, edges, features, pose, trainer
from endo_nav.training.trainer import make_fine_tuning_config, train_network

DEVICE = select_device("auto")
STORED_DIRECTORY = Path(__file__).parents[1] / "stored" / "1"
EDGES_CONFIG = replace(edges.TRAINING_CONFIG, step_count=2, batch_size=4, sample_buffer_size=40)


@pytest.fixture
def output_path(tmp_path):
    return tmp_path / "edges.safetensors"


def get_first_parameter(network_type, path):
    return next(load_network(network_type, path).parameters())


@pytest.mark.parametrize(
    "config",
    [
        depth.make_training_config(DEVICE, batch_size=3),
        features.DESCRIPTOR_TRAINING_CONFIG,
        features.AUGMENTATION_TRAINING_CONFIG,
        pose.TRAINING_CONFIG,
        edges.TRAINING_CONFIG,
    ],
    ids=lambda config: config.make_network.__name__,
)
def test_training_resumes_and_changes_the_weights(output_path, config):
    losses = {}
    config = replace(config, sample_buffer_size=8, batch_size=3)
    train_network(replace(config, step_count=2), output_path, DEVICE, on_step=losses.__setitem__)
    first_weights = get_first_parameter(config.make_network, output_path)
    losses.clear()
    train_network(replace(config, step_count=8), output_path, DEVICE, on_step=losses.__setitem__)
    assert list(losses) == [3, 4, 5, 6, 7, 8]
    assert np.isfinite(list(losses.values())).all()
    assert not torch.equal(first_weights, get_first_parameter(config.make_network, output_path))


@pytest.mark.parametrize("has_checkpoint", [False, True])
def test_a_file_that_training_did_not_write_is_kept(output_path, has_checkpoint):
    if has_checkpoint:
        train_network(EDGES_CONFIG, output_path, DEVICE)
    output_path.write_text("adapted weights")
    with pytest.raises(InputError, match="exists and was not written with a checkpoint"):
        train_network(replace(EDGES_CONFIG, step_count=4), output_path, DEVICE)
    assert output_path.read_text() == "adapted weights"


def test_another_networks_checkpoint_is_kept(output_path):
    train_network(EDGES_CONFIG, output_path, DEVICE)
    content = output_path.with_suffix(".checkpoint").read_bytes()
    with pytest.raises(InputError, match="is not a checkpoint of this network"):
        train_network(features.AUGMENTATION_TRAINING_CONFIG, output_path, DEVICE)
    assert output_path.with_suffix(".checkpoint").read_bytes() == content


@pytest.mark.parametrize("name", ["", "edges.checkpoint"])
def test_an_output_path_that_cannot_hold_weights_is_rejected(tmp_path, name):
    with pytest.raises(InputError, match="is a directory or ends in"):
        train_network(EDGES_CONFIG, tmp_path / name, DEVICE)


def test_a_finished_checkpoint_restores_missing_weights(output_path):
    train_network(EDGES_CONFIG, output_path, DEVICE)
    expected = output_path.read_bytes()
    output_path.unlink()
    train_network(EDGES_CONFIG, output_path, DEVICE)
    assert output_path.read_bytes() == expected


def test_training_resumes_after_a_failed_write_of_the_weights(output_path, monkeypatch):
    train_network(EDGES_CONFIG, output_path, DEVICE)
    older_content = output_path.read_bytes()
    write_atomically = trainer.write_atomically

    def write_checkpoint_only(path, content):
        if path == output_path:
            raise EndoNavError("the disk is full")
        write_atomically(path, content)

    with monkeypatch.context() as patch, pytest.raises(EndoNavError, match="disk is full"):
        patch.setattr(trainer, "write_atomically", write_checkpoint_only)
        train_network(replace(EDGES_CONFIG, step_count=4), output_path, DEVICE)
    train_network(replace(EDGES_CONFIG, step_count=4), output_path, DEVICE)
    assert output_path.read_bytes() != older_content


def test_a_checkpoint_of_release_1_resumes(output_path):
    for name in ("edges.safetensors", "edges.checkpoint"):
        shutil.copy(STORED_DIRECTORY / name, output_path.parent)
    losses = {}
    train_network(replace(EDGES_CONFIG, step_count=3), output_path, DEVICE, 0, losses.__setitem__)
    assert list(losses) == [3]
    stored_weights = get_first_parameter(EdgeNetwork, STORED_DIRECTORY / "edges.safetensors")
    assert torch.allclose(get_first_parameter(EdgeNetwork, output_path), stored_weights, atol=0.01)


@pytest.mark.parametrize("is_shipped", [True, False])
def test_fine_tuning_starts_from_existing_weights(output_path, is_shipped):
    weights_path = None if is_shipped else STORED_DIRECTORY / "edges.safetensors"
    train_network(make_fine_tuning_config(EDGES_CONFIG, weights_path), output_path, DEVICE)
    initial_weights = get_first_parameter(EdgeNetwork, weights_path)
    change = (get_first_parameter(EdgeNetwork, output_path) - initial_weights).abs().max()
    assert 0 < change < 0.003


def test_fine_tuning_rejects_a_file_of_other_networks():
    with pytest.raises(InputError, match="holds only edges"):
        make_fine_tuning_config(pose.TRAINING_CONFIG, STORED_DIRECTORY / "edges.safetensors")


def test_diverged_weights_are_not_written(output_path):
    def compute_loss(network, *_arguments):
        return next(network.parameters()).sum() * torch.nan

    with pytest.raises(NoResultError, match="loss=nan at step 1"):
        train_network(replace(EDGES_CONFIG, compute_loss=compute_loss), output_path, DEVICE)
    assert not output_path.exists()
