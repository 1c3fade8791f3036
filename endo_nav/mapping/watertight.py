"""A closed surface around all observed free space, as in Liu et al. 2020."""

import numpy as np
from scipy import ndimage
from scipy.spatial import KDTree

from endo_nav.geometry.mesh import Mesh, extract_isosurface
from endo_nav.mapping.surface_mapper import SurfaceMapper
from endo_nav.mapping.tsdf_integration import BLOCK, DISTANCE_UNITS
from endo_nav.mapping.tsdf_volume import DISTANCE, MIN_WEIGHT, WEIGHT, DepthFrame, TsdfVolume
from endo_nav.runtime.arrays import Array, subsample_uniformly
from endo_nav.runtime.jit import jit_nogil

_MAX_CELL_COUNT = 3_000_000
_MAX_CARVING_FRAME_COUNT = 120
_UNOBSERVED_COLOR = (110, 120, 140)
_MIN_MAGNITUDE = 0.03  # a grid value nearer to zero would give degenerate faces


@jit_nogil
def _carve_rays(air_mask: Array, origin: Array, endpoints: Array) -> None:
    """Set the cells of air_mask between origin and each of (n, 3) endpoints, given in cells."""
    size_x, size_y, size_z = air_mask.shape
    for index in range(len(endpoints)):
        x = endpoints[index, 0] - origin[0]
        y = endpoints[index, 1] - origin[1]
        z = endpoints[index, 2] - origin[2]
        length = np.sqrt(x * x + y * y + z * z)
        for step in range(int(length)):
            t = step / length
            i = int(origin[0] + t * x + 0.5)
            j = int(origin[1] + t * y + 0.5)
            k = int(origin[2] + t * z + 0.5)
            if 0 <= i < size_x and 0 <= j < size_y and 0 <= k < size_z:
                air_mask[i, j, k] = True


def _carve_free_space(
    frames: list[DepthFrame], shape: Array, first_cell: Array, cell_size: float
) -> Array:
    """Return a grid that is positive along the frames' viewing rays, and negative elsewhere."""
    air_mask = np.zeros(shape, bool)
    for index in subsample_uniformly(np.arange(len(frames)), _MAX_CARVING_FRAME_COUNT):
        frame = frames[index]
        depth = frame.depth[::2, ::2]
        points = (frame.camera.make_ray_grid()[::2, ::2] * depth[..., None])[depth > 0]
        center = frame.pose[:3, 3]
        points = points @ frame.pose[:3, :3].T + center
        _carve_rays(air_mask, center / cell_size - first_cell, points / cell_size - first_cell)
    return ndimage.uniform_filter(np.where(air_mask, np.float32(1.5), np.float32(-1)), 3)


def _copy_observed_distances(
    volume: TsdfVolume, grid: Array, first_cell: Array, stride: int
) -> None:
    """Overwrite grid with the signed distance, in cells, of every stride-th observed voxel."""
    sums = volume.voxels[: len(volume.block_indices)]
    sums = sums.reshape(-1, BLOCK, BLOCK, BLOCK, sums.shape[-1])[:, ::stride, ::stride, ::stride]
    indices = np.argwhere(sums[..., WEIGHT] >= MIN_WEIGHT)
    sums = sums[tuple(indices.T)]
    block_cells = volume.block_coordinates[indices[:, 0]] * (BLOCK // stride)
    cells = block_cells + indices[:, 1:] - first_cell
    interior_mask = ((cells > 0) & (cells < np.array(grid.shape) - 1)).all(1)
    distances = sums[:, DISTANCE] / sums[:, WEIGHT] / (DISTANCE_UNITS * stride)
    grid[tuple(cells[interior_mask].T)] = distances[interior_mask]


def build_watertight_mesh(mapper: SurfaceMapper, observed_mesh: Mesh) -> tuple[Mesh, Array]:
    """Return the closed mesh, and the mask of its faces that lie on observed_mesh."""
    volume = mapper.volume
    frames = mapper.depth_frames
    camera_centers = np.array([frame.pose[:3, 3] for frame in frames])
    points_vox = np.r_[observed_mesh.vertices, camera_centers] / volume.voxel_size
    extent_vox = np.ptp(points_vox, axis=0)
    stride = next((s for s in (2, 4) if np.prod(extent_vox / s + 8) < _MAX_CELL_COUNT), BLOCK)
    cell_size = stride * volume.voxel_size
    first_cell = np.floor(points_vox.min(0) / stride).astype(int) - 4
    shape = np.ceil(points_vox.max(0) / stride).astype(int) + 5 - first_cell
    grid = _carve_free_space(frames, shape, first_cell, cell_size)
    _copy_observed_distances(volume, grid, first_cell, stride)

    # Keep the largest connected component of air, closed at the border and without cavities.
    grid[[0, -1]] = grid[:, [0, -1]] = grid[:, :, [0, -1]] = -1
    labels = ndimage.label(grid > 0)[0]
    largest_label = 1 + np.bincount(labels.ravel(), minlength=2)[1:].argmax()
    air_mask = ndimage.binary_fill_holes(labels == largest_label)
    grid = np.where(air_mask, 1, -1) * np.maximum(np.abs(grid), _MIN_MAGNITUDE)
    mesh = extract_isosurface(grid, first_cell * cell_size, cell_size)

    # Without a neighbor, the query returns an infinite distance and one index past the end.
    distances, indices = KDTree(observed_mesh.vertices).query(
        mesh.vertices, distance_upper_bound=0.75 * cell_size
    )
    colors = np.r_[observed_mesh.colors, [_UNOBSERVED_COLOR]][indices]
    return mesh.set_colors(colors), np.isfinite(distances)[mesh.faces].all(1)
