"""The array type, and uniform subsampling."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]


def subsample_uniformly(items: Array, max_count: int) -> Array:
    """Return at most max_count evenly spaced rows of items."""
    if len(items) <= max_count:
        return items
    return items.take(np.linspace(0, len(items) - 1, max_count).astype(int), axis=0)
