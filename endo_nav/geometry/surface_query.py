"""Exact closest-point queries and ray casts on a triangle mesh, by Open3D.

By default they start no thread, because `launch` forks its nodes after it has loaded the CT.
"""

from typing import Any

import numpy as np

from endo_nav.geometry.mesh import Mesh
from endo_nav.geometry.voxel_grid import VoxelGrid
from endo_nav.runtime.arrays import Array
from endo_nav.runtime.libraries import import_open3d

# In voxels. It keeps the rays of an occupancy test off the edges of a grid-aligned mesh.
_RAY_OFFSET_VOX = np.array([0, 0.0031, 0.0017])


def _make_tensor(array: Array, dtype: type = np.float32) -> Any:
    o3d = import_open3d()
    return o3d.core.Tensor.from_numpy(np.array(array, dtype, order="C"))


class SurfaceQuery:
    """A bounding volume hierarchy over a mesh with at least one face, in single precision."""

    def __init__(self, mesh: Mesh, thread_count: int = 1) -> None:
        o3d = import_open3d()  # costs about 0.5 s, so only where a query is made

        self._thread_count = thread_count
        self._scene = o3d.t.geometry.RaycastingScene(nthreads=self._thread_count)
        self._scene.add_triangles(_make_tensor(mesh.vertices), _make_tensor(mesh.faces, np.uint32))
        self._min_x = float(mesh.vertices[:, 0].min())

    def find_closest_points(self, points: Array) -> tuple[Array, Array]:
        """Return the surface point closest to each of (..., 3) points, and its unit normal."""
        result = self._scene.compute_closest_points(
            _make_tensor(points), nthreads=self._thread_count
        )
        return result["points"].numpy().astype(float), result["primitive_normals"].numpy()

    def compute_distances(self, points: Array) -> Array:
        """Return the unsigned distances of (..., 3) points to the surface."""
        return np.asarray(np.linalg.norm(self.find_closest_points(points)[0] - points, axis=-1))

    def cast_rays(self, origins: Array, directions: Array) -> Array:
        """Return the range to each ray's first hit, in lengths of its direction; else infinity.

        origins and directions are (..., 3), and are broadcast against each other.
        """
        rays = np.concatenate(np.broadcast_arrays(origins, directions), axis=-1)
        return (
            self._scene.cast_rays(_make_tensor(rays), nthreads=self._thread_count)["t_hit"]
            .numpy()
            .astype(float)
        )

    def compute_occupancy(self, grid: VoxelGrid) -> Array:
        """Return the mask of grid's voxels inside a watertight mesh, with one ray per x row."""
        size_x, size_y, size_z = grid.values.shape
        origins = grid.convert_indices_to_points(
            np.argwhere(np.ones((1, size_y, size_z))) + _RAY_OFFSET_VOX
        )
        start_x = self._min_x - grid.spacing
        origins[:, 0] = start_x
        rays = np.c_[origins, np.broadcast_to([1, 0, 0], origins.shape)]
        hits = self._scene.list_intersections(_make_tensor(rays), nthreads=self._thread_count)
        hits_vox = (start_x + hits["t_hit"].numpy() - grid.origin[0]) / grid.spacing
        crossing_mask = np.zeros((size_x + 1, len(rays)), bool)
        indices = np.ceil(hits_vox).clip(0, size_x).astype(int), hits["ray_ids"].numpy()
        np.logical_xor.at(crossing_mask, indices, True)
        return np.logical_xor.accumulate(crossing_mask)[:-1].reshape(grid.values.shape)
