"""The interfaces through which tracking calls the networks, so that it need not import torch."""

from collections.abc import Callable
from dataclasses import dataclass

from endo_nav.geometry.frames import DepthMap, Frame
from endo_nav.tracking.band_pass import Augmenter
from endo_nav.tracking.descriptors import DescriptorExtractor


@dataclass(frozen=True)
class NetworkSet:
    """The learned components of tracking."""

    estimate_depth: Callable[[Frame], DepthMap | None]  # None if the depth node times out.
    extract_descriptors: DescriptorExtractor | None = None  # None disables place recognition.
    augment_features: Augmenter | None = None  # Replaces the band-pass filter.
    device: str = "cpu"  # The torch device of the networks; TSDF fusion uses it too.
