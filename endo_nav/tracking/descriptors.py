"""Wide-baseline matching with dense descriptors: a point's match is its response map's peak."""

from collections.abc import Callable
from functools import cached_property

import numpy as np

from endo_nav.geometry.camera import PinholeCamera
from endo_nav.geometry.frames import Frame
from endo_nav.runtime.arrays import Array

# Returns (size, size, channels) unit descriptors; those of masked pixels are zero.
type DescriptorExtractor = Callable[[Frame], Array]


class DescriptorMap:
    """The dense descriptors of one frame, at any resolution of that frame's camera."""

    def __init__(self, descriptor_image: Array, camera: PinholeCamera) -> None:
        self._image = descriptor_image
        self._camera = camera.resize_to(len(descriptor_image))
        self._descriptors = descriptor_image.reshape(-1, descriptor_image.shape[-1])

    def sample_descriptors(self, normalized_points: Array) -> Array:
        """Interpolate (n, channels) unit descriptors bilinearly at (n, 2) normalized points."""
        image = self._image
        pixels = self._camera.denormalize_points(normalized_points)
        pixels = pixels.clip(0, self._camera.size - 1.001)
        u, v = pixels.astype(int).T
        fraction_u, fraction_v = (pixels % 1).T[..., None].astype(np.float32)
        top = image[v, u] * (1 - fraction_u) + image[v, u + 1] * fraction_u
        bottom = image[v + 1, u] * (1 - fraction_u) + image[v + 1, u + 1] * fraction_u
        descriptors = top * (1 - fraction_v) + bottom * fraction_v
        return descriptors / (np.linalg.norm(descriptors, axis=1, keepdims=True) + 1e-6)

    @cached_property
    def global_descriptor(self) -> Array:
        """A unit vector for image retrieval: the power-normalized covariance of the descriptors."""
        descriptors = self._descriptors[self._descriptors.any(1)]
        centered = descriptors - descriptors.sum(0) / max(len(descriptors), 1)
        covariance = (centered.T @ centered)[np.triu_indices(descriptors.shape[1], 1)]
        covariance = np.sign(covariance) * np.sqrt(np.abs(covariance))
        return np.asarray(covariance / (np.linalg.norm(covariance) + 1e-9))

    def match_descriptors(self, queries: Array, min_similarity: float) -> tuple[Array, Array]:
        """Return the (n, 2) normalized point of each query's peak, and an (n,) validity mask.

        queries is (n, channels). A peak is refined to sub-pixel accuracy by a parabola fit. It is
        valid if it is a mutual nearest neighbor, is not on the border and exceeds min_similarity.
        """
        size = self._camera.size
        rows = np.arange(len(queries))
        responses = queries @ self._descriptors.T
        peak_indices = responses.argmax(1)
        peaks = responses[rows, peak_indices]
        pixels = np.c_[peak_indices % size, peak_indices // size].astype(float)
        mutual_mask = responses[:, peak_indices].argmax(0) == rows
        interior_mask = ((pixels > 0) & (pixels < size - 1)).all(1)
        for axis, stride in enumerate((1, size)):
            offsets = np.where(interior_mask, stride, 0)
            before = responses[rows, peak_indices - offsets]
            after = responses[rows, peak_indices + offsets]
            pixels[:, axis] += 0.5 * (after - before) / np.maximum(2 * peaks - before - after, 1e-6)
        valid_mask = mutual_mask & interior_mask & (peaks > min_similarity)
        return self._camera.normalize_pixels(pixels), valid_mask
