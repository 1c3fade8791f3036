"""Smooth random fields and signals."""

from functools import cache

import numpy as np
from scipy.ndimage import gaussian_filter

from endo_nav.runtime.arrays import Array
from endo_nav.runtime.jit import jit_inline

_PERIOD = 64  # A power of two.


@cache
def get_noise_table() -> Array:
    """Return (64, 64, 64, 4): four periodic unit-variance fields with features 4 cells wide."""
    white_noise = np.random.default_rng(0).standard_normal((_PERIOD, _PERIOD, _PERIOD, 4))
    table = gaussian_filter(white_noise, (1.3, 1.3, 1.3, 0), mode="wrap")
    return np.asarray(table / table.std(), np.float32)


@jit_inline
def sample_noise(table: Array, x: float, y: float, z: float) -> tuple[float, float, float, float]:
    """Interpolate the four fields of the noise table trilinearly at (x, y, z), in cells."""
    i = int(np.floor(x))
    j = int(np.floor(y))
    k = int(np.floor(z))
    u = x - i
    v = y - j
    w = z - k
    a = b = c = d = 0.0
    for corner in range(8):
        di = corner >> 2
        dj = (corner >> 1) & 1
        dk = corner & 1
        weight = (u if di else 1 - u) * (v if dj else 1 - v) * (w if dk else 1 - w)
        p = (i + di) & (_PERIOD - 1)
        q = (j + dj) & (_PERIOD - 1)
        r = (k + dk) & (_PERIOD - 1)
        a += weight * table[p, q, r, 0]
        b += weight * table[p, q, r, 1]
        c += weight * table[p, q, r, 2]
        d += weight * table[p, q, r, 3]
    return a, b, c, d


def generate_smooth_noise(
    rng: np.random.Generator, count: int, sigma_samples: float, channel_count: int
) -> Array:
    """Return (count, channel_count) unit-variance noise, low-pass filtered by a Gaussian."""
    margin = int(4 * sigma_samples) + 1
    white_noise = rng.standard_normal((count + 2 * margin, channel_count))
    signals = gaussian_filter(white_noise, (sigma_samples, 0))[margin:-margin]
    return np.asarray(signals * np.sqrt(2 * np.sqrt(np.pi) * sigma_samples))
