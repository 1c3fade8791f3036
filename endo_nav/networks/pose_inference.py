"""The pose network for inference, and PoseScorer as one kernel for a CPU.

The kernel stores no intermediate tensor, which makes it twice as fast as torch.
"""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from endo_nav.networks.constants import BANK_CHANNELS, PYRAMID_LEVELS, SCORE_GAIN, STRIDE
from endo_nav.networks.mlp import run_mlp, select_mlp_weights
from endo_nav.networks.runners import NetworkRunner, OnnxRunner
from endo_nav.networks.weight_files import Weights, read_weights
from endo_nav.runtime.arrays import Array
from endo_nav.runtime.jit import jit_inline, jit_no_alloc

_POSES_PER_BATCH = 2048


class CameraArrays(NamedTuple):
    """CameraFeatures of one frame, as arrays."""

    feature_maps: Sequence[Array]  # (row, column, channel) for each bank, with a border of zeros
    projection: Array
    focal: float


class PoseModel(NamedTuple):
    run_network: NetworkRunner  # from an image and the states to the feature maps and next states
    scorers: Sequence[Callable[[list[CameraArrays], Array, Array], Array]]  # for each level


@jit_inline
def _multiply_vector(
    matrix: Array, x: float, y: float, z: float, w: float
) -> tuple[float, float, float]:
    """Multiply the first three rows of matrix by (x, y, z, w)."""
    return (
        matrix[0, 0] * x + matrix[0, 1] * y + matrix[0, 2] * z + matrix[0, 3] * w,
        matrix[1, 0] * x + matrix[1, 1] * y + matrix[1, 2] * z + matrix[1, 3] * w,
        matrix[2, 0] * x + matrix[2, 1] * y + matrix[2, 2] * z + matrix[2, 3] * w,
    )


@jit_no_alloc
def _add_camera_features(
    feature_map: Array,
    projection: Array,
    focal: float,
    keypoints: Array,
    poses: Array,
    query: Array,
    slots: Array,
    features: Array,
) -> None:
    """Add PoseScorer._sample_features to features (pose, keypoint, channel)."""
    f32 = np.float32
    for n in range(len(poses)):
        for k in range(len(keypoints)):
            x, y, z = _multiply_vector(
                poses[n], keypoints[k, 0], keypoints[k, 1], keypoints[k, 2], 1.0
            )
            u, v, depth = _multiply_vector(projection, x, y, z, 1.0)
            depth = max(depth, 0.01)
            u /= depth
            v /= depth
            column = (u + 0.5) / STRIDE + 0.5
            row = (v + 0.5) / STRIDE + 0.5
            if not (0 < column < feature_map.shape[1] - 1 and 0 < row < feature_map.shape[0] - 1):
                continue
            x, y, z = _multiply_vector(
                poses[n], keypoints[k, 3], keypoints[k, 4], keypoints[k, 5], 0.0
            )
            du, dv, dz = _multiply_vector(projection, x, y, z, 0.0)
            a = f32(min(max((du - u * dz) / focal, -1.5), 1.5))
            b = f32(min(max((dv - v * dz) / focal, -1.5), 1.5))
            width = f32(min(max(np.log(f32(keypoints[k, 6] * focal / depth / 2)), -2), 3))
            left = np.uint64(column)
            top = np.uint64(row)
            right = np.uint64(left + np.uint64(1))
            bottom = np.uint64(top + np.uint64(1))
            s = f32(column - left)
            t = f32(row - top)
            for c in range(features.shape[2]):
                weight = (
                    slots[k, c]
                    + query[0, c] * a
                    + query[1, c] * b
                    + query[2, c] * (a * a - b * b)
                    + query[3, c] * (f32(2) * a * b)
                    + query[4, c] * (a * a + b * b)
                    + query[5, c] * width
                    + query[6, c] * (f32(0.5) * width * width)
                )
                features[n, k, c] += weight * (
                    feature_map[top, left, c] * ((f32(1) - s) * (f32(1) - t))
                    + feature_map[top, right, c] * (s * (f32(1) - t))
                    + feature_map[bottom, left, c] * ((f32(1) - s) * t)
                    + feature_map[bottom, right, c] * (s * t)
                )


class _CompiledPoseScorer:
    def __init__(self, weights: Weights, level_index: int) -> None:
        prefix = f"scorers.{level_index}"
        self._level = PYRAMID_LEVELS[level_index]
        self._query = weights[f"{prefix}.query"].T.copy()
        self._slots = weights[f"{prefix}.slots"][..., 0].T.copy()
        matrix, *other_weights = select_mlp_weights(weights, f"{prefix}.mlp")
        # The kernel's features are ordered by keypoint, and torch's by channel.
        matrix = matrix.reshape(BANK_CHANNELS, -1, matrix.shape[1]).swapaxes(0, 1)
        self._mlp_weights = (matrix.reshape(-1, matrix.shape[2]).copy(), *other_weights)

    def __call__(self, cameras: list[CameraArrays], keypoints: Array, poses: Array) -> Array:
        """Return the log likelihoods (m,) of poses (m, 4, 4), as PoseScorer does for one frame."""
        keypoints = keypoints[: self._level.keypoint_count].copy()
        if self._level.tilt_rad == 0:
            keypoints[:, 3:6] = 0
        scores = np.empty(len(poses), np.float32)
        for start in range(0, len(poses), _POSES_PER_BATCH):
            batch = np.ascontiguousarray(poses[start : start + _POSES_PER_BATCH], np.float32)
            features = np.zeros((len(batch), len(keypoints), BANK_CHANNELS), np.float32)
            for feature_maps, projection, focal in cameras:
                _add_camera_features(
                    feature_maps[self._level.bank_index],
                    projection,
                    focal,
                    keypoints,
                    batch,
                    self._query / len(cameras),
                    self._slots / len(cameras),
                    features,
                )
            outputs = run_mlp(self._mlp_weights, features.reshape(len(batch), -1))
            scores[start : start + len(batch)] = SCORE_GAIN * outputs[:, 0]
        return scores


def load_pose_model(weights_path: Path | None = None, device: str = "cpu") -> PoseModel:
    if device != "cpu":
        from endo_nav.networks.inference_modules import create_torch_pose_model
        from endo_nav.networks.pose import PoseNetwork
        from endo_nav.networks.weights import load_network

        return create_torch_pose_model(load_network(PoseNetwork, weights_path), device)
    weights = read_weights("pose", weights_path)
    scorers = [_CompiledPoseScorer(weights, index) for index in range(len(PYRAMID_LEVELS))]
    return PoseModel(OnnxRunner("pose", weights), scorers)
