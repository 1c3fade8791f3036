"""Global Sim(3) search by hypothesis generation and preemptive scoring.

A hypothesis maps two camera centers of the map to two positions in the CT's air. That fixes
translation, scale and two rotations; the roll about their axis is enumerated.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy.spatial.transform import Rotation

from endo_nav.config.options.registration import RegistrationOptions
from endo_nav.geometry.transforms import align_z_axes, get_scale, make_transform
from endo_nav.registration.airway import Airway
from endo_nav.registration.sdf_alignment import (
    MovingPoints,
    SdfGrid,
    compute_robust_cost,
    interpolate_sdf,
    run_gauss_newton,
)
from endo_nav.runtime.arrays import Array
from endo_nav.runtime.jit import jit_nogil


class RefinementRound(NamedTuple):
    hypothesis_count: int
    point_count: int
    loss_scales: Sequence[float]  # in viewing depths, one per Gauss-Newton iteration
    damping: float


FINAL_LOSS_SCALE = 0.08  # in viewing depths
FINAL_DAMPING = 0.002
_PAIR_COUNT = 1000  # in any direction
# For each set of pairs along a shaft: its size, and the largest geodesic distance of its starts in
# mm. Most maps begin at the nostril, which is narrow and holds 3% of the position samples.
_SHAFT_PAIR_SETS = ((2000, np.inf), (1500, 16.0))
_SHAFT_CANDIDATES_PER_PAIR = 8
_SHAFT_DIRECTION_SIGMA = 0.3  # in radians
_MIN_END_SDF_MM = -0.3  # the endoscope opens a passage that is closed in the CT
# The median viewing depth, over the start's distance from the wall plus _CLEARANCE_OFFSET_MM.
_DEPTH_TO_CLEARANCE_RATIOS = (1.0, 7.0)
_CLEARANCE_OFFSET_MM = 0.6
_CANDIDATES_PER_PAIR = 40
_ROLL_COUNT = 12
_DISPLACEMENT_POINT_COUNT = 24
_SCORING_LOSS_SCALE = 0.7
# For each stage: the number of further points that are scored, and of hypotheses that are kept.
_PREEMPTIVE_SCORING_SCHEDULE = ((5, 32_000), (7, 11_000), (12, 3500))
_REFINEMENT_SCHEDULE = (
    RefinementRound(3500, 32, (0.8, 0.56), 0.08),
    RefinementRound(1200, 48, (0.4, 0.3), 0.08),
    RefinementRound(250, 128, (0.4, 0.3, 0.2, 0.2, 0.16, 0.16, 0.16), 0.012),
    RefinementRound(
        32, 500, (0.2, 0.16, 0.12, 0.12, 0.1, 0.1, *[FINAL_LOSS_SCALE] * 5), FINAL_DAMPING
    ),
)


@dataclass(frozen=True)
class HypothesisSet:
    transforms: Array  # (h, 4, 4) similarities from normalized map coordinates to LPS mm
    surface_offsets_mm: Array  # (h,) uniform mucosal swelling
    costs: Array  # (h,)

    def select_hypotheses(self, indices: Array) -> "HypothesisSet":
        return HypothesisSet(
            self.transforms[indices], self.surface_offsets_mm[indices], self.costs[indices]
        )


@jit_nogil
def _score_hypotheses(
    sdf: SdfGrid, hypotheses: Array, indices: Array, moving: MovingPoints, point_count: int
) -> Array:
    """Return the summed cost of the first point_count points for each of hypotheses[indices]."""
    return np.array(
        [
            point_count
            * compute_robust_cost(
                sdf, hypotheses[index], 0.0, moving, point_count, _SCORING_LOSS_SCALE
            )
            for index in indices
        ]
    )


@jit_nogil
def sample_free_space_pairs(
    sdf: SdfGrid, samples: Array, index_pairs: Array, min_length_mm: float, max_length_mm: float
) -> Array:
    """Return up to _PAIR_COUNT position pairs, (p, 2, 3) in mm, the shallower position first.

    samples is (n, 4): positions and their geodesic distance from the nostril. index_pairs lists
    candidate rows. A pair is accepted if its segment leads inwards and avoids deep tissue.
    """
    pairs = np.empty((_PAIR_COUNT, 2, 3))
    pair_count = 0
    for index in range(len(index_pairs)):
        start = samples[index_pairs[index, 0]]
        end = samples[index_pairs[index, 1]]
        start, end = (start, end) if start[3] < end[3] else (end, start)
        x, y, z = end[0] - start[0], end[1] - start[1], end[2] - start[2]
        length_mm = np.sqrt(x * x + y * y + z * z)
        free_count = 0
        if min_length_mm < length_mm < max_length_mm and end[3] - start[3] > 0.6 * length_mm:
            for t in (0.2, 0.4, 0.6, 0.8):
                sdf_mm = interpolate_sdf(sdf, start[0] + t * x, start[1] + t * y, start[2] + t * z)
                free_count += sdf_mm > -4
        if free_count >= 3:
            pairs[pair_count, 0] = start[:3]
            pairs[pair_count, 1] = end[:3]
            pair_count += 1
            if pair_count == _PAIR_COUNT:
                break
    return pairs[:pair_count]


def _sample_shaft_pairs(
    rng: np.random.Generator,
    airway: Airway,
    side: str,
    span_depths: float,
    depth_range_mm: tuple[float, float],
) -> Array:
    """Return (p, 2, 3) position pairs in mm that lie about along a shaft through the nostril.

    The viewing depth that a pair implies is log-uniform, within limits that follow the passage's
    width. Tissue between the two positions is allowed: it may have been removed.
    """
    samples = airway.camera_position_samples[side]
    pair_sets = [np.zeros((0, 2, 3))]
    for pair_count, max_geodesic_mm in _SHAFT_PAIR_SETS:
        positions_mm = samples[samples[:, 3] < max_geodesic_mm, :3]
        if len(positions_mm) == 0:
            continue
        starts = rng.choice(positions_mm, _SHAFT_CANDIDATES_PER_PAIR * pair_count)
        directions = airway.compute_shaft_directions(side, starts)
        directions += rng.normal(0, _SHAFT_DIRECTION_SIGMA, starts.shape)
        directions /= np.linalg.norm(directions, axis=1, keepdims=True)
        widths_mm = airway.coarse_sdf_mm.interpolate_values(starts).clip(0) + _CLEARANCE_OFFSET_MM
        limits_mm = np.outer(_DEPTH_TO_CLEARANCE_RATIOS, widths_mm).clip(*depth_range_mm)
        depths_mm = np.exp(rng.uniform(*np.log(limits_mm)))
        ends = starts + directions * span_depths * depths_mm[:, None]
        valid_mask = airway.coarse_sdf_mm.interpolate_values(ends) > _MIN_END_SDF_MM
        pair_sets.append(np.stack([starts, ends], axis=1)[valid_mask][:pair_count])
    return np.concatenate(pair_sets)


def generate_hypotheses(
    rng: np.random.Generator,
    airway: Airway,
    side: str,
    endpoints: Array,
    depth_range_mm: tuple[float, float],
) -> Array:
    """Return (h, 4, 4) similarities that map the (2, 3) trajectory endpoints into one side.

    endpoints are in normalized map coordinates, the deeper one last. depth_range_mm bounds the
    scale.
    """
    axis = endpoints[1] - endpoints[0]
    span = float(np.linalg.norm(axis))
    samples = airway.camera_position_samples[side]
    candidate_count = _CANDIDATES_PER_PAIR * _PAIR_COUNT if len(samples) else 0
    index_pairs = rng.integers(max(len(samples), 1), size=(candidate_count, 2), dtype=np.int32)
    min_length_mm, max_length_mm = np.array(depth_range_mm) * span
    sdf = SdfGrid.from_voxel_grid(airway.coarse_sdf_mm)
    pairs = sample_free_space_pairs(sdf, samples, index_pairs, min_length_mm, max_length_mm)
    shaft_pairs = _sample_shaft_pairs(rng, airway, side, span, depth_range_mm)
    starts, ends = np.concatenate([pairs, shaft_pairs]).swapaxes(0, 1)

    roll_vectors = np.outer(np.arange(_ROLL_COUNT) * 2 * np.pi / _ROLL_COUNT, [0, 0, 1])
    rotations = Rotation.from_rotvec(roll_vectors).as_matrix() @ align_z_axes(axis).T
    T_axis_map = make_transform(rotations, -rotations @ endpoints[0])
    lengths_mm = np.linalg.norm(ends - starts, axis=1)[:, None, None]
    S_ct_axis = make_transform(align_z_axes(ends - starts) * lengths_mm / span, starts)
    return np.reshape(S_ct_axis.reshape(-1, 4) @ T_axis_map, (-1, 4, 4))


def compute_rms_displacement(transforms: Array, reference: Array, moving: MovingPoints) -> Array:
    """Return the (h,) RMS distance in mm between the points under each transform and reference."""
    points = np.c_[moving.points[:_DISPLACEMENT_POINT_COUNT], np.ones(_DISPLACEMENT_POINT_COUNT)]
    displacements_mm = (transforms - reference)[:, :3] @ points.T
    return np.asarray(np.sqrt(np.mean(np.sum(displacements_mm**2, axis=1), axis=1)))


def refine_hypotheses(
    airway: Airway,
    moving: MovingPoints,
    hypotheses: HypothesisSet,
    refinement: RefinementRound,
    options: RegistrationOptions,
) -> HypothesisSet:
    """Refine the first hypotheses, and return those with a plausible scale, the best first."""
    transforms = hypotheses.transforms[: refinement.hypothesis_count].copy()
    surface_offsets_mm = hypotheses.surface_offsets_mm[: refinement.hypothesis_count].copy()
    # A coarse round uses the coarse grid, and a strong prior on the surface offset.
    is_fine = refinement.loss_scales[-1] <= 2 * FINAL_LOSS_SCALE
    costs = run_gauss_newton(
        SdfGrid.from_voxel_grid(airway.sdf_mm if is_fine else airway.coarse_sdf_mm),
        transforms,
        surface_offsets_mm,
        moving,
        refinement.point_count,
        np.array(refinement.loss_scales),
        refinement.damping,
        options.surface_offset_prior_weight if is_fine else 1.0,
    )
    depths_mm = get_scale(np.nan_to_num(transforms))
    valid_indices = np.flatnonzero(
        np.isfinite(costs)
        & (depths_mm > options.min_viewing_depth_mm)
        & (depths_mm < options.max_viewing_depth_mm)
    )
    order = valid_indices[np.argsort(costs[valid_indices], kind="stable")]
    return HypothesisSet(transforms, surface_offsets_mm, costs).select_hypotheses(order)


def _suppress_duplicates(
    hypotheses: HypothesisSet, moving: MovingPoints, max_count: int, min_distance_mm: float
) -> HypothesisSet:
    """Apply greedy non-maximum suppression to hypotheses that are sorted by cost."""
    remaining_indices = np.arange(len(hypotheses.costs))
    selected_indices: list[int] = []
    while len(remaining_indices) and len(selected_indices) < max_count:
        selected_indices.append(remaining_indices[0])
        transforms = hypotheses.transforms[remaining_indices]
        distances_mm = compute_rms_displacement(transforms, transforms[0], moving)
        remaining_indices = remaining_indices[distances_mm > min_distance_mm]
    return hypotheses.select_hypotheses(np.array(selected_indices, int))


def _run_preemptive_scoring(
    airway: Airway, moving: MovingPoints, transforms: Array
) -> HypothesisSet:
    sdf = SdfGrid.from_voxel_grid(airway.coarse_sdf_mm)
    indices = np.arange(len(transforms))
    costs = np.zeros(len(transforms))
    first_point = 0
    for point_count, keep_count in _PREEMPTIVE_SCORING_SCHEDULE if len(transforms) else ():
        unscored = MovingPoints(*(array[first_point:] for array in moving))
        costs += _score_hypotheses(sdf, transforms, indices, unscored, point_count)
        best = np.sort(np.argpartition(costs, min(keep_count, len(costs) - 1))[:keep_count])
        indices = indices[best]
        costs = costs[best]
        first_point += point_count
    return HypothesisSet(transforms[indices], np.zeros(len(costs)), costs)


def run_preemptive_search(
    airway: Airway, moving: MovingPoints, transforms: Array, options: RegistrationOptions
) -> HypothesisSet:
    """Score many (h, 4, 4) transforms on few points, then refine ever fewer on more points."""
    hypotheses = _run_preemptive_scoring(airway, moving, transforms)
    *coarse_rounds, final_round = _REFINEMENT_SCHEDULE
    for refinement in coarse_rounds:
        hypotheses = refine_hypotheses(airway, moving, hypotheses, refinement, options)
    hypotheses = _suppress_duplicates(
        hypotheses, moving, final_round.hypothesis_count, options.duplicate_distance_mm
    )
    return refine_hypotheses(airway, moving, hypotheses, final_round, options)
