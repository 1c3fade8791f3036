"""Beam search over a coarse-to-fine grid on SE(3), which yields a distribution of tool poses."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, cached_property
from itertools import product
from typing import Self

import numpy as np
from scipy.special import softmax

from endo_nav.geometry.transforms import align_z_axes, convert_rotvec_to_pose, make_transform
from endo_nav.networks.constants import PYRAMID_LEVELS
from endo_nav.runtime.arrays import Array
from endo_nav.tools.tool_model import ToolModel

# From a pyramid level and poses of the shaft base (..., 4, 4) to log likelihoods (...).
type ScoreFunction = Callable[[int, Array], Array]
_SEED_COUNT = 2000
_GROUP_RADIUS_PX = 10
_DIRECTION_COUNT = 184
_ROLL_COUNT = 16
# For each level after the first: the groups that are kept, and the cells of each that are split.
type BeamWidths = tuple[tuple[int, int], ...]
WORKSPACE_BEAM_WIDTHS: BeamWidths = ((48, 2), (32, 4), (20, 3), (8, 6), (4, 6))
LOCAL_BEAM_WIDTHS: BeamWidths = ((8, 2), (6, 4), (4, 3), (3, 4), (2, 4))
_MONOCULAR_ELONGATION = 3  # one camera constrains range weakly, so cells are longer along its rays


@dataclass(frozen=True)
class PoseDistribution:
    """Cells of the finest level, in one group for each candidate position."""

    poses: Array  # (group, cell, 4, 4): T_rig_tip
    scores: Array  # (group, cell): log likelihoods

    @property
    def probabilities(self) -> Array:
        return np.asarray(softmax(self.scores))

    def get_modes(self) -> Array:
        """Return the most likely pose of each group, in descending order of likelihood."""
        modes = self.poses[np.arange(len(self.poses)), self.scores.argmax(1)]
        return modes[np.argsort(-self.scores.max(1), kind="stable")]


@dataclass(frozen=True)
class SearchVolume:
    """The first level: grid positions that at least half of the cameras see."""

    positions: Array  # (position, 3)
    pixels: Array  # (view, position, 2)
    camera_center: Array | None  # set only if there is exactly one camera

    @cached_property
    def cells(self) -> Array:
        """(position, 4, 4), with no rotation."""
        identities = np.broadcast_to(np.eye(3), (len(self.positions), 3, 3))
        return make_transform(identities, self.positions).astype(np.float32)

    @classmethod
    def create_from_cameras(
        cls,
        projection_matrices: list[Array],
        image_sizes: list[tuple[int, ...]],
        center: Array,
        radius_m: float,
    ) -> Self:
        cell_size_m = PYRAMID_LEVELS[0].shift_m
        camera_count = len(projection_matrices)
        is_monocular = camera_count == 1
        first = projection_matrices[0]
        camera_center = np.linalg.solve(first[:, :3], -first[:, 3])
        lateral = np.arange(-radius_m, radius_m, cell_size_m)
        axial = np.arange(
            -radius_m, radius_m, cell_size_m * (_MONOCULAR_ELONGATION if is_monocular else 1)
        )
        grid = np.stack(np.meshgrid(lateral, lateral, axial), -1).reshape(-1, 3)
        positions = center + grid @ align_z_axes(center - camera_center).T
        projected = np.array([positions @ P[:, :3].T + P[:, 3] for P in projection_matrices])
        pixels = projected[..., :2] / np.maximum(projected[..., 2:], 1e-3)
        visible_mask = (
            (projected[..., 2] > 0.2)
            & (pixels > 0).all(-1)
            & (pixels < np.array(image_sizes)[:, None]).all(-1)
        )
        min_view_count = 1 if is_monocular else max((camera_count + 1) // 2, 2)
        valid_mask = visible_mask.sum(0) >= min_view_count
        return cls(
            positions[valid_mask],
            pixels[:, valid_mask].astype(np.float32),
            camera_center if is_monocular else None,
        )


@cache
def sample_sphere_rotations(count: int) -> Array:
    """Return rotations whose z axes form a Fibonacci lattice on the sphere."""
    indices = np.arange(count)
    z = 1 - (2 * indices + 1) / count
    xy = np.sqrt(1 - z**2) * np.exp(1j * np.pi * (3 - 5**0.5) * indices)
    return align_z_axes(np.c_[xy.real, xy.imag, z])


def _select_seed_positions(
    volume: SearchVolume, scores: Array, group_count: int, cells_per_group: int
) -> Array:
    """Return (group, cell, 3): the best positions, grouped where they coincide in every view."""
    remaining = np.argpartition(-scores, min(_SEED_COUNT, len(scores) - 1))[:_SEED_COUNT]
    remaining = remaining[np.argsort(-scores[remaining], kind="stable")]
    pixels = np.concatenate(volume.pixels[:, remaining].mT)  # (2 * view, seed)
    groups: list[Array] = []
    while len(remaining) and len(groups) < group_count:
        group_mask = np.abs(pixels - pixels[:, :1]).max(0) < _GROUP_RADIUS_PX
        groups.append(np.resize(remaining[group_mask], cells_per_group))
        remaining = remaining[~group_mask]
        pixels = pixels.compress(~group_mask, axis=1)
    return volume.positions[np.array(groups)]


def _get_child_offsets(child_size: float, parent_size: float) -> tuple[float, ...]:
    return (-0.5 * child_size, 0.5 * child_size) if child_size < parent_size else (0,)


def _subdivide_cells(
    volume: SearchVolume, cells: Array, level: int, is_axisymmetric: bool
) -> Array:
    """Split cells (group, cell, 4, 4) of the previous level into those of level."""
    parent = PYRAMID_LEVELS[level - 1]
    child = PYRAMID_LEVELS[level]
    rolls: tuple[float, ...]
    if is_axisymmetric or not child.roll_rad:
        rolls = (0,)
    elif parent.roll_rad:
        rolls = (-0.5 * child.roll_rad, 0.5 * child.roll_rad)
    else:
        rolls = tuple(np.arange(_ROLL_COUNT) * 2 * np.pi / _ROLL_COUNT)
    tilts = _get_child_offsets(child.tilt_rad, parent.tilt_rad)
    shifts = np.array(
        list(product(_get_child_offsets(child.shift_m, parent.shift_m), repeat=3)), float
    )
    rotations = convert_rotvec_to_pose(
        np.array([(0, 0, 0, *rotvec) for rotvec in product(tilts, tilts, rolls)])
    )
    if volume.camera_center is None:
        axes = np.eye(3)
    else:
        rays = cells[..., :3, 3] - volume.camera_center
        axes = align_z_axes(rays) * (1, 1, _MONOCULAR_ELONGATION)
    children = np.repeat((cells[:, :, None] @ rotations)[:, :, None], len(shifts), axis=2)
    children[..., :3, 3] += np.swapaxes(axes @ shifts.T, -1, -2)[..., None, :]
    return children.reshape(len(cells), -1, 4, 4)


def search_pose_pyramid(
    volume: SearchVolume,
    model: ToolModel,
    score_cells: ScoreFunction,
    beam_widths: BeamWidths = WORKSPACE_BEAM_WIDTHS,
) -> PoseDistribution:
    """Subdivide the most likely cells of each level. An axisymmetric tool keeps a roll of 0."""
    if not len(volume.positions):
        return PoseDistribution(np.zeros((0, 1, 4, 4)), np.zeros((0, 1)))
    beam_factor = 1 if volume.camera_center is None else _MONOCULAR_ELONGATION
    scores = score_cells(0, volume.cells)
    seeds = _select_seed_positions(
        volume, scores, beam_widths[0][0], beam_factor * beam_widths[0][1]
    )
    rotations = np.broadcast_to(
        sample_sphere_rotations(_DIRECTION_COUNT), (*seeds.shape[:2], _DIRECTION_COUNT, 3, 3)
    )
    cells = make_transform(rotations, seeds[:, :, None]).reshape(len(seeds), -1, 4, 4)
    scores = score_cells(1, cells)
    for level, (group_count, cell_count) in enumerate(beam_widths[1:], 2):
        groups = np.argsort(-scores.max(1), kind="stable")[:group_count]
        best_cells = np.argsort(-scores[groups], kind="stable")[:, : beam_factor * cell_count]
        cells = _subdivide_cells(
            volume, cells[groups[:, None], best_cells], level, model.has_axisymmetric_body
        )
        scores = score_cells(level, cells)
    return PoseDistribution(cells @ make_transform(np.eye(3), -model.shaft_base), scores)
