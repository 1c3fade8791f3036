"""Ray casting of the TSDF, for frame-to-model tracking."""

import numpy as np

from endo_nav.geometry.camera import PinholeCamera
from endo_nav.mapping.tsdf_integration import BLOCK, DISTANCE_UNITS
from endo_nav.mapping.tsdf_volume import (
    DISTANCE,
    MIN_WEIGHT,
    WEIGHT,
    TsdfVolume,
    encode_block_key,
    encode_block_keys,
)
from endo_nav.runtime.arrays import Array
from endo_nav.runtime.jit import jit_inline, jit_nogil


@jit_inline
def _interpolate_distance(
    voxels: Array, sorted_keys: Array, block_indices: Array, x: float, y: float, z: float
) -> float:
    """Return the signed distance at a position, both in voxels; NaN if a corner is unobserved."""
    a, b, c = int(np.floor(x)), int(np.floor(y)), int(np.floor(z))
    total = 0.0
    previous_key = block_index = -1
    for corner in range(8):
        i, j, k = a + (corner >> 2), b + ((corner >> 1) & 1), c + (corner & 1)
        key = encode_block_key(i // BLOCK, j // BLOCK, k // BLOCK)
        if key != previous_key:
            previous_key = key
            index = min(int(np.searchsorted(sorted_keys, key)), len(sorted_keys) - 1)
            block_index = block_indices[index] if sorted_keys[index] == key else -1
        sums = voxels[max(block_index, 0), (i % BLOCK * BLOCK + j % BLOCK) * BLOCK + k % BLOCK]
        if block_index < 0 or sums[WEIGHT] < MIN_WEIGHT:
            return np.nan
        weight = (1 - abs(x - i)) * (1 - abs(y - j)) * (1 - abs(z - k))
        total += weight * sums[DISTANCE] / sums[WEIGHT]
    return total / DISTANCE_UNITS


@jit_nogil
def _march_rays(
    voxels: Array,
    sorted_keys: Array,
    block_indices: Array,
    origin: Array,
    directions: Array,
    max_range: float,
) -> Array:
    """Return the range in voxels to the first zero crossing of (n, 3) unit directions, or NaN."""
    ranges = np.full(len(directions), np.nan)
    for index in range(len(directions)):
        t = 1.0
        step = 0.0
        previous_distance = np.nan
        while t < max_range:
            x = origin[0] + t * directions[index, 0]
            y = origin[1] + t * directions[index, 1]
            z = origin[2] + t * directions[index, 2]
            distance = _interpolate_distance(voxels, sorted_keys, block_indices, x, y, z)
            if distance < 0:
                ranges[index] = t + step * distance / (previous_distance - distance)
                break
            previous_distance = distance
            step = 2.0 if np.isnan(distance) else max(0.8 * distance, 0.5)
            t += step
    return ranges


def raycast_volume(
    volume: TsdfVolume, pose: Array, camera: PinholeCamera, max_range: float
) -> tuple[Array, Array]:
    """Return (size, size, 3) points and normals in the map frame; NaN where a ray has no hit."""
    directions = camera.make_ray_grid() @ pose[:3, :3].T
    directions /= np.linalg.norm(directions, axis=-1, keepdims=True)
    keys = np.r_[encode_block_keys(volume.block_coordinates), -1]  # never empty
    order = np.argsort(keys)
    ranges_vox = _march_rays(
        volume.voxels,
        keys[order],
        order,
        pose[:3, 3] / volume.voxel_size,
        directions.reshape(-1, 3),
        max_range / volume.voxel_size,
    ).reshape(*directions.shape[:2], 1)
    points = pose[:3, 3] + directions * ranges_vox * volume.voxel_size
    normals = np.cross(*np.gradient(points, axis=(0, 1)))
    return points, normals / np.linalg.norm(normals, axis=-1, keepdims=True)
