"""The descriptor and augmentation networks, applied to frames."""

import cv2
import numpy as np

from endo_nav.geometry.frames import Frame
from endo_nav.networks.constants import DESCRIPTOR_SIZE
from endo_nav.networks.runners import NetworkRunner, convert_image_to_input, convert_plane_to_input
from endo_nav.runtime.arrays import Array


def make_descriptor_inputs(frame: Frame) -> tuple[Array, Array]:
    """Return the frame's image and mask at DESCRIPTOR_SIZE, as batches of one."""
    image, mask = frame.resize_frame(DESCRIPTOR_SIZE)
    return convert_image_to_input(image), convert_plane_to_input(mask)


class DescriptorExtractor:
    """Computes a frame's dense descriptors, (h, w, DESCRIPTOR_LENGTH), zero outside its mask."""

    def __init__(self, run_network: NetworkRunner) -> None:
        self._run_network = run_network

    def __call__(self, frame: Frame) -> Array:
        (descriptors,) = self._run_network(*make_descriptor_inputs(frame))
        mask = cv2.resize(
            frame.mask.view(np.uint8), descriptors.shape[:2], interpolation=cv2.INTER_NEAREST_EXACT
        )
        return np.ascontiguousarray(descriptors * mask[..., None])


class NetworkAugmenter:
    """Computes a frame's illumination-invariant image, (h, w)."""

    def __init__(self, run_network: NetworkRunner) -> None:
        self._run_network = run_network

    def __call__(self, frame: Frame) -> Array:
        inputs = convert_image_to_input(frame.image), convert_plane_to_input(frame.mask)
        return self._run_network(*inputs)[0]
