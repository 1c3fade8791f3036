"""Depth losses that need no labels: those of Liu et al. 2020, with a masked photometric term.

Rows 2i and 2i + 1 of a batch are the two views of a pair. Grid coordinates span -1..1.
"""

from collections.abc import Callable

import cv2
import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from endo_nav.depth.alignment import DepthAlignment
from endo_nav.depth.estimator import make_network_inputs
from endo_nav.geometry.frames import DepthMap, Frame
from endo_nav.networks.constants import DEPTH_SIZE
from endo_nav.networks.depth import DepthNetwork, DepthOutput, compute_exposure_mask
from endo_nav.networks.layers import compute_masked_mean
from endo_nav.runtime.arrays import Array
from endo_nav.training.color_jitter import apply_color_jitter
from endo_nav.training.dataset import TrainingFrame, compute_grid_coordinates
from endo_nav.training.depth import compute_laplace_loss
from endo_nav.training.features import sample_feature_maps, swap_pair_views
from endo_nav.training.sample_buffer import Batch

_POINT_COUNT = 320
# Relative depth errors.
_CORRELATED_ERROR = 0.04  # common to the landmarks, so that no residual shows it
_REFERENCE_SIGMA = 0.03  # a label with a smaller sigma gains little weight
_OCCLUSION_THRESHOLD = 0.25
_MAX_FLOW_ERROR = 0.1  # in grid coordinates


def make_depth_example(
    training_frame: TrainingFrame,
    estimate_depth: Callable[[Frame], DepthMap],
    augment_features: Callable[[Frame], Array],
) -> dict[str, Tensor]:
    """Return one row of a batch: the network's inputs, and labels from the frame's landmarks."""
    frame = training_frame.frame
    camera = frame.camera
    image, mask, log_ray_length = (torch.from_numpy(each[0]) for each in make_network_inputs(frame))
    log_depth = np.log(training_frame.points[:, 2])
    # The initial network's output, aligned to the landmarks, is the label where there are none.
    aligned = DepthAlignment(
        estimate_depth(frame),
        training_frame.points,
        training_frame.variance,
        float(np.median(log_depth)),
    ).compute_depth_map()
    is_valid = aligned.depth > 0
    aligned_depth = np.where(is_valid, aligned.depth, 1)
    confidence = is_valid * _REFERENCE_SIGMA / (_REFERENCE_SIGMA + aligned.sigma / aligned_depth)
    texture = cv2.resize(
        augment_features(frame), (DEPTH_SIZE, DEPTH_SIZE), interpolation=cv2.INTER_AREA
    )
    indices = np.resize(np.random.default_rng(0).permutation(len(log_depth)), _POINT_COUNT)
    point_sigmas = np.sqrt(_REFERENCE_SIGMA**2 + training_frame.variance[indices])
    intrinsics_px = np.array([camera.focal, camera.cx + 0.5, camera.cy + 0.5])
    labels = {
        "aligned_log_depth": np.log(aligned_depth)[None],
        "confidence": confidence[None],
        "texture": texture[None],
        "grid_coordinates": compute_grid_coordinates(training_frame)[indices],
        "log_depth": log_depth[indices],
        "weight": _REFERENCE_SIGMA / point_sigmas,
        "pose": training_frame.pose,
        "intrinsics": 2 * intrinsics_px / camera.size - (0, 1, 1),  # in grid coordinates
    }
    return {"image": image, "mask": mask, "log_ray_length": log_ray_length} | {
        name: torch.tensor(values, dtype=torch.float32) for name, values in labels.items()
    }


def predict_scaled_depth(
    network: DepthNetwork, batch: Batch, jitter_strength: float = 0.0
) -> tuple[DepthOutput, Tensor]:
    """Return the output at the landmarks' scale, and its log depth error at each landmark."""
    image = batch["image"]
    if jitter_strength:
        image = apply_color_jitter(image, jitter_strength)
    output: DepthOutput = network(
        image, batch["mask"], batch["log_ray_length"], compute_exposure_mask(image)
    )
    predicted = sample_feature_maps(output.log_depth, batch["grid_coordinates"])[..., 0]
    error = predicted - batch["log_depth"]
    offset = error.median(1, keepdim=True).values
    return output._replace(log_depth=output.log_depth - offset[..., None, None]), error - offset


def _reproject_points(
    batch: Batch, coordinates: Tensor, log_depth: Tensor
) -> tuple[Tensor, Tensor]:
    """Return the points' grid coordinates and log depths in the other view of each pair."""
    with torch.autocast(log_depth.device.type, enabled=False):
        intrinsics = batch["intrinsics"][:, None]
        other_intrinsics = swap_pair_views(intrinsics)
        T_other_own = torch.linalg.solve(swap_pair_views(batch["pose"]), batch["pose"])
        rays = F.pad((coordinates - intrinsics[..., 1:]) / intrinsics[..., :1], (0, 1), value=1.0)
        points = rays * log_depth.exp()[..., None]
        other_points = points @ T_other_own[:, :3, :3].mT + T_other_own[:, None, :3, 3]
    depth = torch.maximum(other_points[..., 2:], 0.1 * points[..., 2:].detach())
    normalized = other_points[..., :2] / depth
    return normalized * other_intrinsics[..., :1] + other_intrinsics[..., 1:], depth[..., 0].log()


def _compute_sparse_loss(output: DepthOutput, error: Tensor, batch: Batch) -> Tensor:
    """Return the depth, likelihood and optical flow losses at the landmarks."""
    coordinates = batch["grid_coordinates"]
    log_sigma = sample_feature_maps(output.log_sigma, coordinates)[..., 0]
    likelihood = compute_laplace_loss(error.detach().abs() + _CORRELATED_ERROR, log_sigma)
    predicted, _ = _reproject_points(batch, coordinates, batch["log_depth"] + error)
    expected, _ = _reproject_points(batch, coordinates, batch["log_depth"])
    flow_error = (predicted - expected).abs().clamp_max(_MAX_FLOW_ERROR).mean(-1)
    return (batch["weight"] * (error.abs() + 0.04 * likelihood + flow_error)).mean()


def _compute_warping_loss(output: DepthOutput, batch: Batch) -> Tensor:
    """Return the depth consistency and photometric losses between the views of each pair."""
    steps = (torch.arange(0, DEPTH_SIZE, 2, device=output.log_depth.device) + 0.5) * 2 / DEPTH_SIZE
    grid = torch.cartesian_prod(steps - 1, steps - 1).flip(1).expand(len(output.log_depth), -1, -1)
    valid_mask = (batch["confidence"] > 0) * (1 - compute_exposure_mask(batch["image"]))
    planes = torch.cat([output.log_depth, batch["texture"], valid_mask], 1)
    log_depth, texture, is_valid = planes[..., ::2, ::2].flatten(2).unbind(1)
    coordinates, reprojected_log_depth = _reproject_points(batch, grid, log_depth)
    other_planes = sample_feature_maps(swap_pair_views(planes), coordinates)
    other_log_depth, other_texture, is_other_valid = other_planes.unbind(-1)
    depth_error = (other_log_depth - reprojected_log_depth).abs()
    weight = is_valid.detach() * (
        (is_other_valid > 0.99)
        & (coordinates.abs().amax(-1) < 1)
        & (depth_error < _OCCLUSION_THRESHOLD)
    )
    losses = 0.5 * depth_error + 2 * (other_texture - texture).abs()
    return (weight * losses).sum() / weight.sum().clamp_min(1)


def compute_self_supervised_loss(output: DepthOutput, error: Tensor, batch: Batch) -> Tensor:
    """output and error are the results of predict_scaled_depth."""
    dense_error = (output.log_depth - batch["aligned_log_depth"]).abs()
    segmentation_loss = F.binary_cross_entropy_with_logits(
        output.instrument_logit, batch["mask"] * (batch["confidence"] == 0), weight=batch["mask"]
    )
    return (
        _compute_sparse_loss(output, error, batch)
        + _compute_warping_loss(output, batch)
        + 0.5 * compute_masked_mean(dense_error, batch["confidence"]).mean()
        + 0.1 * segmentation_loss
    )
