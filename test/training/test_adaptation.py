import pytest
import torch

from endo_nav.config.settings import Settings
from endo_nav.networks.depth import DepthNetwork
from endo_nav.networks.weights import load_network
from endo_nav.runtime.errors import InputError
from endo_nav.training import adaptation


def test_adaptation_keeps_only_what_improves_on_validation_frames(tmp_path, phantom, monkeypatch):
    video = str(phantom / "video.mp4")
    camera = phantom / "camera.yaml"
    frames = adaptation.collect_training_frames(video, camera, Settings(), lambda *_: None)
    monkeypatch.setattr(adaptation, "collect_training_frames", lambda *_: frames)

    def adapt_depth(name, step_count):
        results = adaptation.adapt_networks(video, camera, tmp_path / name, Settings(), step_count)
        weights = next(load_network(DepthNetwork, tmp_path / name).parameters())
        is_changed = not torch.equal(weights, next(load_network(DepthNetwork).parameters()))
        return results[0].is_improved, is_changed

    assert adapt_depth("converged", 40) == (True, True)
    monkeypatch.setattr(adaptation, "_LEARNING_RATE", 1.0)
    assert adapt_depth("diverged", 4) == (False, False)


def test_an_existing_output_is_kept(tmp_path):
    (tmp_path / "weights").write_text("earlier weights")
    with pytest.raises(InputError, match="exists already"):
        adaptation.adapt_networks("video.mp4", None, tmp_path / "weights", Settings(), 1)
    assert (tmp_path / "weights").read_text() == "earlier weights"
