"""The TSDF update that one depth frame gives each voxel. All lengths are in voxels.

The formulas are written once: Numba compiles them for scalars, and torch runs them on tensors.
"""

from typing import Any

import numpy as np
from numba.extending import overload, register_jitable

from endo_nav.runtime.arrays import Array
from endo_nav.runtime.jit import jit_nogil

BLOCK = 8  # voxels along a block's edge
DISTANCE_UNITS = 32  # fixed-point steps per voxel
# These three bound the terms of the volume's int32 sums.
FRONT_TRUNCATION_VOX = 2.5
_MAX_BACK_TRUNCATION_VOX = 6.0
_MAX_WEIGHT = 2000.0
_HALF_WEIGHT_SIGMA_VOX = 0.35
_VOXEL_OFFSETS = np.ascontiguousarray(np.argwhere(np.ones((BLOCK,) * 3)).T, np.int32)


def _clip_values(values: Any, low: float, high: float) -> Any:
    return values.clip(low, high)


def _floor_to_int(values: Any) -> Any:
    return values.floor().int()


@overload(_clip_values, strict=False)  # type: ignore[untyped-decorator]
def _overload_clip_values(values: Any, low: Any, high: Any) -> Any:
    return lambda values, low, high: min(max(values, low), high)


@overload(_floor_to_int, strict=False)  # type: ignore[untyped-decorator]
def _overload_floor_to_int(values: Any) -> Any:
    return lambda values: np.int32(np.floor(values))


@register_jitable(inline="always")
def _project_voxel(P: Any, size: int, i: Any, j: Any, k: Any) -> tuple[Any, Any, Any, Any]:
    """Return the flat pixel index, the two bilinear fractions, and the depth (0 if out of view).

    P is the row-major 3x4 projection matrix.
    """
    z = _clip_values(P[8] * i + P[9] * j + P[10] * k + P[11], 1.0, 1e9)
    x = _clip_values((P[0] * i + P[1] * j + P[2] * k + P[3]) / z, 0.0, size - 1.001)
    y = _clip_values((P[4] * i + P[5] * j + P[6] * k + P[7]) / z, 0.0, size - 1.001)
    u = _floor_to_int(x)
    v = _floor_to_int(y)
    is_visible = (z > 1) & (x > 0) & (y > 0) & (x < size - 1.002) & (y < size - 1.002)
    return v * size + u, x - u, y - v, z * is_visible


@register_jitable(inline="always")
def _sample_planes(planes: Any, size: Any, pixel: Any, fx: Any, fy: Any) -> tuple[Any, Any, Any]:
    """Return the bilinear depth (0 next to an invalid pixel), the sigma and the distance factor."""
    a, b = planes[pixel, 0], planes[pixel + 1, 0]
    c, d = planes[pixel + size, 0], planes[pixel + size + 1, 0]
    depth = (a + fx * (b - a)) * (1 - fy) + (c + fx * (d - c)) * fy
    return depth * (a * b * c * d > 0), planes[pixel, 1], planes[pixel, 2]


@register_jitable(inline="always")
def _compute_voxel_update(z: Any, depth: Any, sigma: Any, distance_factor: Any) -> tuple[Any, Any]:
    """Return the integer weight, and the truncated signed distance in DISTANCE_UNITS."""
    distance = (depth - z) * distance_factor
    # Behind the surface, the weight falls linearly over the second half of the truncation band.
    back_truncation = _clip_values(3 * sigma, FRONT_TRUNCATION_VOX, _MAX_BACK_TRUNCATION_VOX)
    confidence = _clip_values(2 + 2 * distance / back_truncation, 0.0, 1.0) * (z * depth > 0)
    weight = confidence * _MAX_WEIGHT / (1 + (sigma / _HALF_WEIGHT_SIGMA_VOX) ** 2)
    truncated = _clip_values(distance, -_MAX_BACK_TRUNCATION_VOX, FRONT_TRUNCATION_VOX)
    return _floor_to_int(weight + 0.5), _floor_to_int(DISTANCE_UNITS * truncated + 0.5)


@jit_nogil
def _compute_updates_on_cpu(
    P: tuple[float, ...], size: int, planes: Array, block_origins: Array
) -> Array:
    """The gather has a pass of its own, so that the other two vectorize."""
    updates = np.empty((len(block_origins), 3, BLOCK**3), np.int32)
    fx, fy, z, depth, sigma, distance_factor = np.zeros((6, BLOCK**3), np.float32)
    for index in range(len(block_origins)):
        i, j, k = block_origins[index]
        weights, distances, pixels = updates[index]
        for voxel in range(BLOCK**3):
            pixels[voxel], fx[voxel], fy[voxel], z[voxel] = _project_voxel(
                P,
                size,
                i + _VOXEL_OFFSETS[0, voxel],
                j + _VOXEL_OFFSETS[1, voxel],
                k + _VOXEL_OFFSETS[2, voxel],
            )
        for voxel in range(BLOCK**3):
            if z[voxel] > 0:
                depth[voxel], sigma[voxel], distance_factor[voxel] = _sample_planes(
                    planes, np.uint32(size), np.uint32(pixels[voxel]), fx[voxel], fy[voxel]
                )
        for voxel in range(BLOCK**3):
            weights[voxel], distances[voxel] = _compute_voxel_update(
                z[voxel], depth[voxel], sigma[voxel], distance_factor[voxel]
            )
    return updates


def compute_tsdf_updates(
    projection: Array, planes: Array, block_origins: Array, device: str
) -> Array:
    """Return (n, 3, BLOCK**3) int32: each voxel's weight, signed distance and flat pixel index.

    projection is (3, 4), from voxel coordinates to pixels. planes is (size, size, 3): depth,
    sigma and the depth-to-distance factor. block_origins is (n, 3), in voxels.
    """
    P = tuple(projection.ravel().tolist())
    size = len(planes)
    planes = planes.reshape(-1, 3)
    if device == "cpu":
        return _compute_updates_on_cpu(P, size, planes, block_origins)
    import torch

    device_planes, origins, offsets = (
        torch.from_numpy(array).to(device) for array in (planes, block_origins, _VOXEL_OFFSETS)
    )
    pixels, fx, fy, z = _project_voxel(P, size, *(origins[..., None] + offsets).unbind(1))
    samples = _sample_planes(device_planes, size, pixels, fx, fy)
    weights, distances = _compute_voxel_update(z, *samples)
    return np.asarray(torch.stack([weights, distances, pixels], 1).cpu().numpy())
