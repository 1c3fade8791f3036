from dataclasses import replace

import numpy as np
import pytest
import torch
from scipy.ndimage import map_coordinates

from endo_nav.geometry.transforms import convert_rotvec_to_pose, transform_points
from endo_nav.mapping.tsdf_integration import BLOCK, DISTANCE_UNITS
from endo_nav.mapping.tsdf_volume import COLOR_WEIGHT, DISTANCE, RED, WEIGHT

requires_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")


def compute_reference_update(frame, points, voxel_size):
    """Return the weights and the signed distances in voxels of (n, 3) map points, in float64."""
    points = transform_points(np.linalg.inv(frame.pose), points)
    u, v = frame.camera.project_points(points).T
    limit = frame.camera.size - 1.002
    is_visible = (points[:, 2] > voxel_size) & (u > 0) & (v > 0) & (u < limit) & (v < limit)
    is_visible &= map_coordinates((frame.depth <= 0).astype(float), [v, u], order=1) == 0
    pixel = tuple(np.floor([v, u]).clip(0, limit).astype(int))
    depth = map_coordinates(frame.depth.astype(float), [v, u], order=1)
    distances = (depth - points[:, 2]) * frame.depth_to_distance_factor[pixel] / voxel_size
    sigmas = frame.sigma[pixel] / voxel_size
    truncation = np.clip(3 * sigmas, 2.5, 6)
    weights = 2000 / (1 + (sigmas / 0.35) ** 2) * np.clip(2 + 2 * distances / truncation, 0, 1)
    return weights * is_visible, distances.clip(-6, 2.5)


@pytest.mark.parametrize("relative_sigma", [0.01, 0.05])
def test_integration_matches_numpy(sphere, relative_sigma):
    frame = sphere.make_frame([0, 0, 0], 1.0, relative_sigma)
    frame.depth[20:30, 35:50] = 0
    frame = replace(frame, pose=convert_rotvec_to_pose(np.array([0.2, -0.1, 0.3, 0.5, -0.8, 1.0])))
    volume = sphere.fuse_frames(frame)
    voxels = volume.block_coordinates[:, None] * BLOCK + np.argwhere(np.ones((BLOCK,) * 3))
    points = voxels.reshape(-1, 3) * volume.voxel_size
    weights, distances = compute_reference_update(frame, points, volume.voxel_size)

    sums = volume.voxels[: len(voxels)].reshape(len(points), -1)
    # Rounding moves a few voxels across a pixel border.
    assert np.mean(np.abs(sums[:, WEIGHT] - weights) > 0.6) < 1e-3
    mask = (sums[:, WEIGHT] > 0) & (weights > 0)
    errors = sums[mask, DISTANCE] / sums[mask, WEIGHT] - DISTANCE_UNITS * distances[mask]
    assert mask.sum() > 5000
    assert np.mean(np.abs(errors) > 0.6) < 1e-3
    assert np.array_equal(sums[:, RED:], np.outer(sums[:, COLOR_WEIGHT], sphere.color))


@pytest.mark.parametrize("device", ["cpu:0", pytest.param("cuda", marks=requires_cuda)])
def test_torch_integration_matches_numba(sphere, device):
    """Every device name other than "cpu" selects torch."""
    frames = sphere.make_frame([0.1, 0, 0]), sphere.make_frame([0, 0.4, 0.3], 1.03, 0.03)
    reference = sphere.fuse_frames(*frames)
    volume = sphere.fuse_frames(*frames, device=device)
    expected = reference.voxels[: len(reference.block_indices)]
    sums = volume.voxels[: len(volume.block_indices)].copy()
    assert expected.any()
    assert np.mean(sums != expected) < 0.002
    volume.deintegrate_depth(frames[0], volume.integrate_depth(frames[0]))
    assert np.array_equal(volume.voxels[: len(sums)], sums)
