"""Contrastive training of the pose network: the true cell against others, at each pyramid level."""

from collections.abc import Iterator

import cv2
import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from endo_nav.geometry.transforms import convert_rotvec_to_pose, make_transform, transform_points
from endo_nav.networks.constants import (
    CLIP_FRAMES,
    PX_PER_M,
    PYRAMID_LEVELS,
    SHAFT_KEYPOINTS,
    STRIDE,
    PyramidLevel,
)
from endo_nav.networks.pose import CameraFeatures, PoseNetwork
from endo_nav.runtime.arrays import Array
from endo_nav.simulation.scene_objects import generate_tool_mesh
from endo_nav.simulation.tool_clips import generate_tool_clip
from endo_nav.tools.tool_model import ToolModel
from endo_nav.training.color_jitter import sample_normal_per_image
from endo_nav.training.sample_buffer import Batch, make_single_batch
from endo_nav.training.trainer import TrainingConfig

_IMAGE_SIZE = 160
_MAP_SIZE = _IMAGE_SIZE // STRIDE
_VIEW_COUNT = 2
_CELL_COUNTS = (300, 96, 48, 40, 32, 32)  # for each pyramid level
_HEATMAP_KEYPOINTS = [0, SHAFT_KEYPOINTS - 1, SHAFT_KEYPOINTS + 2]  # shaft base, tip and handle
_HEATMAP_SIGMAS_CELLS = (1.3, 1.1, 2.0)
_AUXILIARY_WEIGHTS = (8, 80, 40, 15)  # the tool's mask, then each heatmap
_CLIP_PHASE_PROGRESS = 0.6
_SINGLE_VIEW_PROBABILITY = 0.15
_Z_TRANSLATION = np.eye(6)[2]
_X_ROTATION = np.eye(6)[3]


def _sample_cell_offsets(
    rng: np.random.Generator, level: PyramidLevel, cell_size: Array, shape: tuple[int, int]
) -> Array:
    """Return (*shape, 6) nonzero offsets in cells, in translation, tilt or roll."""
    is_perturbed = (rng.random((*shape, 3)) < (0.7, 0.6, 0.5)) & (cell_size[[0, 3, 5]] > 0)
    is_perturbed[..., 0] |= ~is_perturbed.any(-1)
    directions = rng.normal(0, 1, (*shape, 6))
    sigmas = rng.choice([0.8, 2, 5] if level.tilt_rad else [1.5, 3, 4, 5], (*shape, 1))
    offsets: Array = np.rint(directions * sigmas) * np.repeat(is_perturbed, (3, 2, 1), -1)
    offsets[..., 2] += rng.choice([-1, 1], shape) * ~(offsets * cell_size).any(-1)
    return offsets


def _sample_hard_negatives(
    rng: np.random.Generator, count: int, pose: Array, distractors: Array, shaft_length_m: float
) -> Array:
    """Return poses at the ends of distractors, in either direction, or of the tool reversed."""
    tip_pose = pose @ convert_rotvec_to_pose(_Z_TRANSLATION * shaft_length_m)
    ends = np.r_[distractors, tip_pose[None]][rng.integers(len(distractors) + 1, size=count)]
    is_reversed = (rng.random(count) < 0.5) | np.isclose(ends[:, :3, 2] @ pose[:3, 2], 1)
    increments = np.where(
        is_reversed[:, None], _X_ROTATION * np.pi, -_Z_TRANSLATION * shaft_length_m
    )
    return np.asarray(ends @ convert_rotvec_to_pose(increments))


def _sample_cells(
    rng: np.random.Generator,
    level: PyramidLevel,
    count: int,
    true_poses: Array,
    distractors: Array,
    shaft_length_m: float,
) -> Array:
    """Return (frame, count, 4, 4) poses of the shaft's base. Only the first holds the true pose."""
    cell_size = np.repeat([level.shift_m, level.tilt_rad, level.roll_rad], (3, 2, 1))
    shape = (len(true_poses), count)
    offsets = _sample_cell_offsets(rng, level, cell_size, shape)
    hard_count = count // (5 if level.shift_m > 0.004 else 12)
    centers = true_poses[:, None].repeat(count, 1)
    centers[:, -hard_count:] = _sample_hard_negatives(
        rng, hard_count, true_poses[0], distractors, shaft_length_m
    )
    offsets[:, 0] = 0
    offsets[:, -hard_count:] = 0
    increments = (offsets + rng.uniform(-0.5, 0.5, (len(true_poses), 1, 6))) * cell_size
    return centers @ convert_rotvec_to_pose(increments.reshape(-1, 6)).reshape(*shape, 4, 4)


def _generate_examples(rng: np.random.Generator) -> Iterator[Batch]:
    """Yield one clip. The first axis of each of its arrays indexes the frames."""
    mesh = generate_tool_mesh(rng)
    distractor_mesh = generate_tool_mesh(rng)
    model = ToolModel(mesh, 4000)
    distractor_model = ToolModel(distractor_mesh, 2000)
    clip = generate_tool_clip(
        rng, mesh, distractor_mesh, model.shaft_base, _IMAGE_SIZE, PX_PER_M, CLIP_FRAMES
    )
    true_poses = clip.poses @ make_transform(np.eye(3), model.shaft_base)
    cells = [
        _sample_cells(rng, level, count, true_poses, clip.distractor_poses, -model.shaft_base[2])
        for level, count in zip(PYRAMID_LEVELS, _CELL_COUNTS, strict=True)
    ]
    tool_masks = [
        cv2.resize(mask, (_MAP_SIZE, _MAP_SIZE), interpolation=cv2.INTER_AREA)
        for mask in clip.images[..., 3].reshape(-1, _IMAGE_SIZE, _IMAGE_SIZE)
    ]
    tool_points, distractor_points = (
        each.keypoints[_HEATMAP_KEYPOINTS, :3] + each.shaft_base
        for each in (model, distractor_model)
    )
    distractor_points = transform_points(clip.distractor_poses[0], distractor_points)
    heatmap_points = [[transform_points(T, tool_points), distractor_points] for T in clip.poses]

    def repeat_for_frames(values: Array) -> Array:
        return np.repeat(values[None].astype(np.float32), CLIP_FRAMES, 0)

    yield make_single_batch(
        images=clip.images[..., :3],
        tool_masks=np.reshape(tool_masks, (CLIP_FRAMES, _VIEW_COUNT, _MAP_SIZE, _MAP_SIZE)),
        projections=repeat_for_frames(clip.projections),
        focal_lengths=repeat_for_frames(clip.focal_lengths),
        keypoints=repeat_for_frames(model.keypoints),
        cells=np.concatenate(cells, 1, dtype=np.float32),
        heatmap_points=np.array(heatmap_points, np.float32),
    )


def _apply_random_symmetry(
    images: Tensor, tool_masks: Tensor, projections: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """Apply one of the square's eight symmetries to (n, view, h, w, ...) images."""
    rows = list(projections.unbind(-2))
    for row_index, axis in ((0, 3), (1, 2)):
        if torch.rand(()) < 0.5:
            images = images.flip(axis)
            tool_masks = tool_masks.flip(axis)
            rows[row_index] = (_IMAGE_SIZE - 1) * rows[2] - rows[row_index]
    if torch.rand(()) < 0.5:
        images = images.transpose(2, 3)
        tool_masks = tool_masks.transpose(2, 3)
        rows = [rows[1], rows[0], rows[2]]
    return images, tool_masks, torch.stack(rows, -2)


def _compute_auxiliary_loss(
    logits: Tensor, tool_masks: Tensor, heatmap_points: Tensor, projections: Tensor
) -> Tensor:
    """Return the loss of the mask and heatmaps: a label for each pixel speeds up training."""
    with torch.autocast(logits.device.type, enabled=False):
        homogeneous_points = F.pad(heatmap_points, (0, 1), value=1.0)
        projected = torch.einsum("nvij,ntkj->nvtki", projections, homogeneous_points).flatten(0, 1)
    centers = (projected[..., :2] / projected[..., 2:] + 0.5) / STRIDE - 0.5
    offsets = centers[..., None] - torch.arange(_MAP_SIZE, device=logits.device)
    offsets = offsets / offsets.new_tensor(_HEATMAP_SIGMAS_CELLS)[:, None, None]
    along_x, along_y = (-0.5 * offsets**2).clamp_min(-20).exp().unbind(-2)
    heatmaps = (along_y[..., None] * along_x[..., None, :]).amax(1)
    mask_labels = (tool_masks.flatten(0, 1)[:, None] / 128 - 0.08).clamp(0, 1)
    labels = torch.cat([mask_labels, heatmaps], 1)
    losses = F.binary_cross_entropy_with_logits(logits, labels, reduction="none").mean((0, 2, 3))
    return (losses * losses.new_tensor(_AUXILIARY_WEIGHTS)).sum()


def _select_frames(batch: Batch, progress: float) -> tuple[Batch, int]:
    """Return frame-major rows, from whole clips or from one frame of each, and the frame count.

    Single frames of many clips train the features faster. Whole clips then train the ConvGRU.
    """
    clip_probability = 0.1 if progress < _CLIP_PHASE_PROGRESS else 0.7
    frame_count = CLIP_FRAMES if torch.rand(()) < clip_probability else 1
    first_frame = int(torch.randint(CLIP_FRAMES - 1, ())) if frame_count == 1 else 0
    frames = slice(first_frame, first_frame + frame_count)
    clips = slice(max(len(batch["images"]) // frame_count, 1))
    rows = {
        name: values[clips, frames].transpose(0, 1).flatten(0, 1) for name, values in batch.items()
    }
    return rows, frame_count


def _compute_loss(network: nn.Module, batch: Batch, progress: float) -> Tensor:
    assert isinstance(network, PoseNetwork)
    batch, frame_count = _select_frames(batch, progress)
    images, tool_masks, projections = _apply_random_symmetry(
        batch["images"], batch["tool_masks"], batch["projections"]
    )
    images = images.flatten(0, 1).permute(0, 3, 1, 2)
    first_images = images[: len(images) // frame_count]
    log_gains = 0.15 * sample_normal_per_image(first_images)
    log_gains = log_gains + 0.08 * sample_normal_per_image(first_images, 3)
    images = (images * (log_gains.exp() / 255).repeat(frame_count, 1, 1, 1)).clamp_max(1)
    banks, logits, _ = network(images, None, frame_count)
    loss = _compute_auxiliary_loss(logits, tool_masks, batch["heatmap_points"], projections)
    view_count = 1 if torch.rand(()) < _SINGLE_VIEW_PROBABILITY else _VIEW_COUNT
    cameras = [
        CameraFeatures(
            [bank[view::_VIEW_COUNT] for bank in banks],
            projections[:, view],
            batch["focal_lengths"][:, view],
        )
        for view in range(view_count)
    ]
    level_cells = batch["cells"].split(list(_CELL_COUNTS), 1)
    for scorer, cells in zip(network.scorers, level_cells, strict=True):
        log_probabilities = scorer(cameras, batch["keypoints"], cells).log_softmax(1)
        loss = loss - log_probabilities[:, 0].mean() / len(PYRAMID_LEVELS)
    return loss


TRAINING_CONFIG = TrainingConfig(
    PoseNetwork,
    _generate_examples,
    _compute_loss,
    step_count=12_000,
    batch_size=16,
    steps_per_scene=1,
    sample_buffer_size=4000,
    learning_rate=4e-3,
)
