"""Loads the networks that the settings select."""

from collections.abc import Callable
from pathlib import Path

from endo_nav.config.settings import Settings
from endo_nav.depth.estimator import DepthEstimator
from endo_nav.depth.onnx_model import OnnxDepthModel
from endo_nav.geometry.frames import DepthMap, Frame
from endo_nav.networks.inference import DescriptorExtractor, NetworkAugmenter
from endo_nav.networks.runners import load_runner, resolve_device
from endo_nav.networks.weight_files import require_any_weights
from endo_nav.tracking.protocols import NetworkSet


def get_weights_path(settings: Settings) -> Path | None:
    return Path(settings.weights) if settings.weights else None


def validate_weights(settings: Settings, *, tracks_tools: bool = False) -> None:
    """Raise InputError if `settings.weights` holds none of the networks that the command uses."""
    is_used = {
        "depth": not settings.depth_model,
        "descriptor": settings.descriptors,
        "augmentation": settings.augmentation,
        "pose": tracks_tools,
        "edges": tracks_tools,
    }
    require_any_weights(get_weights_path(settings), filter(is_used.get, is_used))


def load_depth_estimator(settings: Settings) -> Callable[[Frame], DepthMap]:
    """Return the user's ONNX model if `depth_model` is set, and otherwise the depth network."""
    if settings.depth_model:
        return OnnxDepthModel(Path(settings.depth_model))
    runner = load_runner("depth", get_weights_path(settings), resolve_device(settings.device))
    return DepthEstimator(runner, settings.trimming)


def load_networks(
    settings: Settings, depth_estimator: Callable[[Frame], DepthMap | None]
) -> NetworkSet:
    """Return `depth_estimator` with the descriptor and augmentation networks that are enabled."""
    weights_path = get_weights_path(settings)
    device = resolve_device(settings.device)
    extractor = None
    if settings.descriptors:
        extractor = DescriptorExtractor(load_runner("descriptor", weights_path, device))
    augmenter = None
    if settings.augmentation:
        augmenter = NetworkAugmenter(load_runner("augmentation", weights_path, device))
    return NetworkSet(depth_estimator, extractor, augmenter, device)
