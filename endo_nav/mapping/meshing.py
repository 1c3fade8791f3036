"""Surface nets: one vertex in each TSDF cell that the surface crosses, one chunk at a time.

A chunk is a cube of blocks. Its grid includes two further voxel layers from the next chunks.
"""

import numpy as np

from endo_nav.geometry.mesh import Mesh
from endo_nav.mapping.tsdf_integration import BLOCK, DISTANCE_UNITS
from endo_nav.mapping.tsdf_volume import (
    COLOR_WEIGHT,
    DISTANCE,
    MIN_WEIGHT,
    RED,
    WEIGHT,
    TsdfVolume,
    decode_block_keys,
    encode_block_keys,
)
from endo_nav.runtime.arrays import Array
from endo_nav.runtime.jit import jit_inline, jit_nogil

_CHUNK_BLOCKS = 3
_GRID_SIZE = _CHUNK_BLOCKS * BLOCK + 2
_BLOCK_OFFSETS = np.argwhere(np.ones((_CHUNK_BLOCKS + 1,) * 3))
_CORNER_OFFSETS = np.argwhere(np.ones((2, 2, 2)))


@jit_nogil
def _gather_distances(voxels: Array, block_indices: Array, min_weight: int) -> Array:
    """Return a chunk's signed distances in voxels; NaN where the weight is below min_weight.

    block_indices has one entry per row of _BLOCK_OFFSETS, -1 for an unallocated block.
    """
    grid = np.full((_GRID_SIZE, _GRID_SIZE, _GRID_SIZE), np.nan, np.float32)
    for index in range(len(block_indices)):
        if block_indices[index] >= 0:
            block = voxels[block_indices[index]]
            a, b, c = _BLOCK_OFFSETS[index] * BLOCK
            for i in range(min(BLOCK, _GRID_SIZE - a)):
                for j in range(min(BLOCK, _GRID_SIZE - b)):
                    for k in range(min(BLOCK, _GRID_SIZE - c)):
                        sums = block[(i * BLOCK + j) * BLOCK + k]
                        if sums[WEIGHT] >= min_weight:
                            # The half unit keeps every distance nonzero.
                            grid[a + i, b + j, c + k] = (sums[DISTANCE] + 0.5) / (
                                sums[WEIGHT] * DISTANCE_UNITS
                            )
    return grid


@jit_nogil
def _compute_cell_vertex(grid: Array, i: int, j: int, k: int, vertex: Array) -> bool:
    """Write the mean zero crossing of a cell's edges to vertex; return whether there is one."""
    x = y = z = crossing_count = 0.0
    for corner in range(8):
        a, b, c = corner >> 2, (corner >> 1) & 1, corner & 1
        start = grid[i + a, j + b, k + c]
        for da, db, dc in ((1, 0, 0), (0, 1, 0), (0, 0, 1)):
            end = grid[i + (a | da), j + (b | db), k + (c | dc)]
            if start * end < 0:
                t = start / (start - end)
                x = x + a + t * da
                y = y + b + t * db
                z = z + c + t * dc
                crossing_count += 1
    if crossing_count > 0:
        vertex[0] = i + x / crossing_count
        vertex[1] = j + y / crossing_count
        vertex[2] = k + z / crossing_count
    return crossing_count > 0


@jit_nogil
def _compute_vertex_colors(voxels: Array, block_indices: Array, vertices: Array) -> Array:
    """Return the weighted mean RGB of the cell corners around (n, 3) vertices, given in voxels."""
    colors = np.empty((len(vertices), 3), np.uint8)
    width = _CHUNK_BLOCKS + 1
    for index in range(len(vertices)):
        red = green = blue = weight = 1e-9
        for corner in range(8):
            i = int(vertices[index, 0]) + (corner >> 2)
            j = int(vertices[index, 1]) + ((corner >> 1) & 1)
            k = int(vertices[index, 2]) + (corner & 1)
            block_index = block_indices[(i // BLOCK * width + j // BLOCK) * width + k // BLOCK]
            if block_index >= 0:
                sums = voxels[block_index, (i % BLOCK * BLOCK + j % BLOCK) * BLOCK + k % BLOCK]
                red += sums[RED]
                green += sums[RED + 1]
                blue += sums[RED + 2]
                weight += sums[COLOR_WEIGHT]
        colors[index, 0] = red / weight
        colors[index, 1] = green / weight
        colors[index, 2] = blue / weight
    return colors


@jit_nogil
def _pack_sign_bits(grid: Array, sign: float) -> Array:
    """Return integers whose bit k at [i, j] is set if grid[i, j, k] has this sign."""
    rows = np.empty((_GRID_SIZE, _GRID_SIZE), np.int64)
    for i in range(_GRID_SIZE):
        for j in range(_GRID_SIZE):
            bits = 0
            for k in range(_GRID_SIZE):
                bits |= int(sign * grid[i, j, k] > 0) << k
            rows[i, j] = bits
    return rows


@jit_inline
def _merge_corner_bits(rows: Array, i: int, j: int) -> int:
    """Return an integer whose bit k is set if that of any corner of cell (i, j, k) is."""
    bits = rows[i, j] | rows[i + 1, j] | rows[i, j + 1] | rows[i + 1, j + 1]
    return bits | bits >> 1


@jit_nogil
def _extract_surface_net(grid: Array) -> tuple[Array, Array]:
    """Return (n, 3) vertices in voxels, and (m, 3) faces whose normals point into the air."""
    size = _GRID_SIZE - 1
    vertex_indices = np.full((size, size, size), -1, np.int32)
    vertices = np.empty((size**3, 3))
    faces = np.empty((6 * size**3, 3), np.int32)
    vertex_count = face_count = 0
    air_bits = _pack_sign_bits(grid, 1.0)
    tissue_bits = _pack_sign_bits(grid, -1.0)
    for i in range(size):
        for j in range(size):
            mixed_bits = _merge_corner_bits(air_bits, i, j) & _merge_corner_bits(tissue_bits, i, j)
            for k in range(size if mixed_bits else 0):
                if not mixed_bits >> k & 1:
                    continue
                if not _compute_cell_vertex(grid, i, j, k, vertices[vertex_count]):
                    continue
                vertex_indices[i, j, k] = vertex_count
                vertex_count += 1
                for a, b, c in ((1, 0, 0), (0, 1, 0), (0, 0, 1)):
                    # A crossed edge from the cell's first corner joins the four cells around it.
                    start = grid[i, j, k]
                    if not start * grid[i + a, j + b, k + c] < 0 or min(i, j, k) == 0:
                        continue
                    first = vertex_indices[i, j, k]
                    second = vertex_indices[i - c, j - a, k - b]
                    third = vertex_indices[i - c - b, j - a - c, k - b - a]
                    fourth = vertex_indices[i - b, j - c, k - a]
                    if min(second, third, fourth) >= 0:
                        if start > 0:
                            second, fourth = fourth, second
                        faces[face_count] = first, second, third
                        faces[face_count + 1] = first, third, fourth
                        face_count += 2
    return vertices[:vertex_count].copy(), faces[:face_count].copy()


def find_affected_chunks(volume: TsdfVolume, block_indices: Array) -> list[int]:
    """Return the keys of the chunks whose meshes depend on these blocks."""
    coordinates = volume.block_coordinates[block_indices][:, None] - _CORNER_OFFSETS
    return list(np.unique(encode_block_keys(coordinates // _CHUNK_BLOCKS)).tolist())


def extract_chunk_mesh(volume: TsdfVolume, chunk_key: int) -> Mesh:
    """Return the colored mesh of one chunk, in map units."""
    first_block = decode_block_keys(np.array([chunk_key]))[0] * _CHUNK_BLOCKS
    keys = encode_block_keys(first_block + _BLOCK_OFFSETS).tolist()
    block_indices = np.array([volume.block_indices.get(key, -1) for key in keys])
    grid = _gather_distances(volume.voxels, block_indices, MIN_WEIGHT)
    vertices, faces = _extract_surface_net(grid)
    colors = _compute_vertex_colors(volume.voxels, block_indices, vertices)
    vertices = (vertices + first_block * BLOCK) * volume.voxel_size
    return Mesh(vertices.astype(np.float32), faces, colors)
