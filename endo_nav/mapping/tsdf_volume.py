"""A spatially hashed TSDF. Its sums are integers, so de-integration is exact."""

from dataclasses import dataclass

import numpy as np

from endo_nav.geometry.camera import PinholeCamera
from endo_nav.geometry.transforms import invert_transform
from endo_nav.mapping.tsdf_integration import (
    BLOCK,
    DISTANCE_UNITS,
    FRONT_TRUNCATION_VOX,
    compute_tsdf_updates,
)
from endo_nav.runtime.arrays import Array
from endo_nav.runtime.jit import jit_inline, jit_nogil

# A voxel's channels. DISTANCE, and RED with the two that follow it, are weighted sums.
WEIGHT, DISTANCE, COLOR_WEIGHT, RED = range(4)
_CHANNEL_COUNT = 6
MIN_WEIGHT = 60  # of an observed voxel: one depth sample with a sigma of two voxels
_MAX_BLOCK_COUNT = 40_000  # 490 MB
_CPU_BATCH_SIZE = 128  # blocks whose updates fit in the CPU cache
_GPU_BATCH_SIZE = 4096
_KEY_BIAS = 2**20  # a key packs three biased 21-bit block coordinates


@dataclass(frozen=True)
class DepthFrame:
    """A keyframe's filtered depth, in map units. The images are (size, size)."""

    pose: Array  # T_map_camera
    camera: PinholeCamera
    depth: Array  # 0 where invalid
    sigma: Array  # along the surface normal
    depth_to_distance_factor: Array  # converts a depth difference to a distance from the surface
    color: Array  # RGB uint8


def encode_block_keys(coordinates: Array) -> Array:
    return np.asarray((coordinates.astype(np.int64) + _KEY_BIAS) @ np.array([2**42, 2**21, 1]))


def decode_block_keys(keys: Array) -> Array:
    return np.asarray((keys[:, None] >> np.array([42, 21, 0])) % 2**21 - _KEY_BIAS)


@jit_inline
def encode_block_key(i: int, j: int, k: int) -> int:
    return ((i + _KEY_BIAS) << 42) + ((j + _KEY_BIAS) << 21) + k + _KEY_BIAS


@jit_nogil
def _find_surface_block_keys(
    T: Array,
    intrinsics: tuple[float, float, float],
    depth: Array,
    distance_factor: Array,
    voxel_size: float,
) -> Array:
    """Return the keys of the blocks within two voxels of the surface. T is T_map_camera."""
    focal, cx, cy = intrinsics
    keys = np.empty(3 * depth.size, np.int64)
    key_count = 0
    for side in (-1, 0, 1):
        for v in range(0, depth.shape[0], 2):
            for u in range(0, depth.shape[1], 2):
                if depth[v, u] > 0:
                    z = depth[v, u] + side * 2 * voxel_size / distance_factor[v, u]
                    key = 0
                    for axis in range(3):
                        ray = T[axis, 0] * (u - cx) / focal + T[axis, 1] * (v - cy) / focal
                        position = (ray + T[axis, 2]) * z + T[axis, 3]
                        coordinate = int(np.floor(position / (voxel_size * BLOCK)))
                        key = (key << 21) + coordinate + _KEY_BIAS
                    if key_count == 0 or keys[key_count - 1] != key:
                        keys[key_count] = key
                        key_count += 1
    return np.unique(keys[:key_count])


@jit_nogil
def _accumulate_updates(
    voxels: Array, block_indices: Array, updates: Array, colors: Array, sign: int
) -> Array:
    """Add (sign 1) or subtract (sign -1) updates, and return the mask of changed blocks."""
    changed_mask = np.zeros(len(block_indices), np.bool_)
    for index in range(len(block_indices)):
        block = voxels[block_indices[index]]
        for voxel in range(BLOCK**3):
            weight = sign * updates[index, 0, voxel]
            distance = updates[index, 1, voxel]
            pixel = updates[index, 2, voxel]
            if weight:
                block[voxel, WEIGHT] += weight
                block[voxel, DISTANCE] += weight * distance
                if distance < DISTANCE_UNITS * FRONT_TRUNCATION_VOX:
                    block[voxel, COLOR_WEIGHT] += weight
                    for channel in range(3):
                        block[voxel, RED + channel] += weight * colors[pixel, channel]
                changed_mask[index] = True
    return changed_mask


class TsdfVolume:
    def __init__(self, voxel_size: float, device: str = "cpu") -> None:
        self.voxel_size = voxel_size
        # The operating system commits these pages only when they are written.
        self.voxels = np.zeros((_MAX_BLOCK_COUNT, BLOCK**3, _CHANNEL_COUNT), np.int32)
        self.block_indices: dict[int, int] = {}  # by block key: the row of voxels
        self._coordinates = np.zeros((_MAX_BLOCK_COUNT, 3), np.int64)
        self._device = device
        self._batch_size = _CPU_BATCH_SIZE if device == "cpu" else _GPU_BATCH_SIZE

    @property
    def block_coordinates(self) -> Array:
        """The (n, 3) coordinates of the allocated blocks, in blocks."""
        return self._coordinates[: len(self.block_indices)]

    @property
    def is_full(self) -> bool:
        return len(self.block_indices) == _MAX_BLOCK_COUNT

    def allocate_blocks(self, frame: DepthFrame) -> None:
        """Allocate the blocks around the frame's surface, until the volume is full."""
        keys = _find_surface_block_keys(
            frame.pose,
            frame.camera.intrinsics,
            frame.depth,
            frame.depth_to_distance_factor,
            self.voxel_size,
        )
        start = len(self.block_indices)
        new_keys = [key for key in keys.tolist() if key not in self.block_indices]
        new_keys = new_keys[: _MAX_BLOCK_COUNT - start]
        stop = start + len(new_keys)
        self._coordinates[start:stop] = decode_block_keys(np.array(new_keys, np.int64))
        self.block_indices.update(zip(new_keys, range(start, stop), strict=True))

    def integrate_depth(self, frame: DepthFrame) -> Array:
        """Update every allocated block in the frustum, and return the changed blocks' indices."""
        T = invert_transform(frame.pose)
        centers = (self.block_coordinates * BLOCK + 3.5) * self.voxel_size @ T[:3, :3].T + T[:3, 3]
        radius = 0.87 * BLOCK * self.voxel_size
        max_tangent = frame.camera.size * 0.6 / frame.camera.focal
        half_widths = max_tangent * centers[:, 2] + radius * np.hypot(1, max_tangent)
        block_indices = np.flatnonzero(
            (np.abs(centers[:, :2]).max(1, initial=0) < half_widths)
            & (centers[:, 2] > -radius)
            & (centers[:, 2] < frame.depth.max() + radius)
        )
        return block_indices[self._apply_frame(frame, block_indices, 1)]

    def deintegrate_depth(self, frame: DepthFrame, block_indices: Array) -> None:
        """Undo the integrate_depth call that returned block_indices."""
        self._apply_frame(frame, block_indices, -1)

    def _apply_frame(self, frame: DepthFrame, block_indices: Array, sign: int) -> Array:
        T = invert_transform(frame.pose)
        T[:3, 3] /= self.voxel_size
        projection = frame.camera.K @ T[:3]
        depth_vox = frame.depth / self.voxel_size
        sigma_vox = frame.sigma / self.voxel_size
        planes = np.stack(
            [depth_vox, sigma_vox, frame.depth_to_distance_factor], axis=-1, dtype=np.float32
        )
        colors = frame.color.reshape(-1, 3)
        changed_masks = []
        batch_starts = range(self._batch_size, len(block_indices), self._batch_size)
        for batch in np.split(block_indices, batch_starts):
            origins = BLOCK * self._coordinates[batch]
            updates = compute_tsdf_updates(projection, planes, origins, self._device)
            changed_masks.append(_accumulate_updates(self.voxels, batch, updates, colors, sign))
        return np.concatenate(changed_masks)
