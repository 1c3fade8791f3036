"""Unit rays from vectors and from points of an image plane."""

import numpy as np

from endo_nav.runtime.arrays import Array


def normalize_vectors(vectors: Array) -> Array:
    """Scale vectors (..., n) to unit length. A zero vector stays zero."""
    return np.asarray(
        vectors / np.sqrt(np.einsum("...i,...i", vectors, vectors) + 1e-20)[..., None]
    )


def make_homogeneous(points: Array) -> Array:
    """Append a column of ones to points (n, 2)."""
    return np.c_[points, np.ones(len(points))]
