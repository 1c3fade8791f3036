"""Shortest paths through a voxel grid of costs."""

import heapq

import numpy as np

from endo_nav.runtime.arrays import Array
from endo_nav.runtime.jit import jit_nogil

_NEIGHBOR_OFFSETS = np.delete(np.argwhere(np.ones((3, 3, 3))) - 1, 13, axis=0)
_STEP_LENGTHS = np.linalg.norm(_NEIGHBOR_OFFSETS, axis=1)


@jit_nogil
def _run_dijkstra(costs: Array, neighbor_steps: Array, start: int) -> Array:
    """All indices are flat, and the grid's border is impassable."""
    totals = np.full(len(costs), np.inf)
    totals[start] = 0
    heap = [(0.0, start)]
    while heap:
        total, index = heapq.heappop(heap)
        if total > totals[index]:
            continue
        for n in range(len(neighbor_steps)):
            neighbor = index + neighbor_steps[n]
            if costs[neighbor] > 0:
                new_total = total + _STEP_LENGTHS[n] * (costs[index] + costs[neighbor]) / 2
                # The margin ignores paths of equal cost that differ by rounding.
                if new_total + 1e-9 < totals[neighbor]:
                    totals[neighbor] = new_total
                    heapq.heappush(heap, (new_total, neighbor))
    return totals


def compute_path_costs(costs: Array, start_index: Array) -> Array:
    """Return each voxel's least path cost from start_index; infinite where it is unreachable.

    costs (x, y, z) is uint8, per voxel of path length, and 0 where a voxel is impassable. The
    result equals that of skimage's MCP_Geometric, which takes several times as long.
    """
    padded = np.pad(np.ascontiguousarray(costs), 1)
    strides = np.array(padded.strides)
    totals = _run_dijkstra(padded.ravel(), _NEIGHBOR_OFFSETS @ strides, (start_index + 1) @ strides)
    return totals.reshape(padded.shape)[1:-1, 1:-1, 1:-1]
