"""Loop closing, map merging and global bundle adjustment."""

import logging

import numpy as np
from scipy import sparse
from scipy.sparse.linalg import spsolve

from endo_nav.config.options.tracking import SlamOptions
from endo_nav.geometry.transforms import (
    convert_pose_to_rotvec,
    convert_rotvec_to_pose,
    get_scale,
    invert_transform,
    make_similarity,
    remove_scale,
)
from endo_nav.runtime.arrays import Array, subsample_uniformly
from endo_nav.tracking.atlas import Atlas
from endo_nav.tracking.calibration_monitor import update_calibration_prior
from endo_nav.tracking.descriptors import DescriptorMap
from endo_nav.tracking.keyframes import align_keyframe_depth, run_local_ba, run_windowed_ba
from endo_nav.tracking.patch_matcher import PatchMatcher
from endo_nav.tracking.place_recognition import (
    PlaceMatch,
    rank_keyframes_by_similarity,
    recognize_place,
)

logger = logging.getLogger(__name__)

_MIN_SCALE_SAMPLE_COUNT = 10  # Depth ratios from which a loop's scale change is estimated.
_MAX_RIGID_LENS_CORRECTION = 0.005
_AXIS_CHANGE_DEPTHS = 4.0  # How far a view down a passage reaches, in median depths.
_BOUNDARY_WEIGHT = 1e7  # Imposes the boundary values of the Laplacian interpolation.


def close_loop(
    atlas: Atlas,
    keyframe_index: int,
    descriptor_map: DescriptorMap,
    options: SlamOptions,
    roll_angle: float = 0.0,
) -> None:
    """Search for a non-covisible keyframe that shows the same place, and correct atlas in place.

    descriptor_map belongs to the keyframe's image after rotate_frame by roll_angle, in radians.
    """
    loop_options = options.loop_closing
    observed_mask = np.zeros(len(atlas.landmarks), bool)
    observed_mask[atlas.keyframes[keyframe_index].observations["landmark"]] = True
    map_ids = atlas.keyframe_states["map"]
    ranked_keyframes = rank_keyframes_by_similarity(atlas, descriptor_map)
    other_map_keyframes = ranked_keyframes[map_ids[ranked_keyframes] != map_ids[keyframe_index]]
    non_covisible_keyframes = [
        index
        for index in ranked_keyframes[: loop_options.max_retrieval_rank]
        if observed_mask[atlas.keyframes[index].observations["landmark"]].sum()
        < loop_options.min_covisible_landmark_count
    ]
    candidates = np.union1d(
        other_map_keyframes[: loop_options.candidate_count],
        non_covisible_keyframes[: loop_options.candidate_count],
    ).astype(int)
    matcher = PatchMatcher.from_keyframe(atlas, keyframe_index, options.tracking)
    if match := recognize_place(atlas, candidates, descriptor_map, matcher, roll_angle, options):
        _correct_loop(atlas, keyframe_index, match, options)


def _correct_loop(
    atlas: Atlas, keyframe_index: int, match: PlaceMatch, options: SlamOptions
) -> None:
    """Move the keyframe to its matched pose, link it to the matched landmarks and run local BA."""
    pose_estimate = match.local_map_match.pose_estimate
    observations = pose_estimate.observations
    points = atlas.transform_landmarks_to_camera(pose_estimate.pose, observations["landmark"])
    alignment = align_keyframe_depth(atlas, keyframe_index)
    current_log_depths, _ = alignment.predict_log_depth(observations["ray"])
    log_depth_ratios = np.log(points[:, 2].clip(1e-9)) - current_log_depths
    if np.isfinite(log_depth_ratios).sum() < _MIN_SCALE_SAMPLE_COUNT:
        return
    states = atlas.keyframe_states
    pose = states["pose"][keyframe_index].copy()
    scale = 1.0 if states["metric"][keyframe_index] else np.exp(np.nanmedian(log_depth_ratios))
    # The accumulated drift, as a similarity in the keyframe's optical frame.
    drift = make_similarity(invert_transform(pose) @ pose_estimate.pose, scale)
    drift_vector = convert_pose_to_rotvec(remove_scale(drift))
    relative_drift = np.linalg.norm(drift_vector / np.repeat([pose_estimate.median_depth, 1], 3))
    map_id, matched_map_id = states["map"][[keyframe_index, match.keyframe_index]]

    if map_id != matched_map_id:
        _merge_maps(atlas, map_id, matched_map_id, pose @ drift @ invert_transform(pose))
    elif relative_drift > options.loop_closing.min_relative_drift:
        indices = atlas.get_keyframe_indices(map_id)
        weights = _compute_correction_weights(atlas, indices, match.keyframe_index, keyframe_index)
        partial_drifts = make_similarity(
            convert_rotvec_to_pose(weights[:, None] * drift_vector), get_scale(drift) ** weights
        )
        corrections = pose @ partial_drifts @ invert_transform(pose)
        # The first keyframe defines the map's frame and stays fixed.
        atlas.apply_sim3_correction(indices, np.linalg.inv(corrections[0]) @ corrections)
        atlas.loop_closure_count += 1
        logger.info(
            "Closed a loop from keyframe %d to %d: inlier_count=%d relative_drift=%.3f scale=%.3f",
            keyframe_index,
            match.keyframe_index,
            pose_estimate.inlier_count,
            relative_drift,
            scale,
        )
    atlas.add_observations(keyframe_index, observations)
    run_local_ba(atlas, keyframe_index, options.keyframes)


def _merge_maps(atlas: Atlas, source_id: int, target_id: int, S_target_source: Array) -> None:
    """Move the smaller map into the larger one, whose CT registration then stays valid."""
    source_keyframes = atlas.get_keyframe_indices(source_id)
    if len(source_keyframes) > len(atlas.get_keyframe_indices(target_id)):
        _merge_maps(atlas, target_id, source_id, np.linalg.inv(S_target_source))
        return
    atlas.apply_sim3_correction(source_keyframes, S_target_source)
    atlas.keyframe_states["map"][source_keyframes] = target_id
    atlas.loop_closure_count += 1
    logger.info(
        "Merged map %d into map %d: keyframe_count=%d scale=%.3f",
        source_id,
        target_id,
        len(source_keyframes),
        get_scale(S_target_source),
    )


def _compute_correction_weights(
    atlas: Atlas, keyframe_indices: Array, matched_index: int, new_index: int
) -> Array:
    """Return a weight for each keyframe: 0 at matched_index, 1 at new_index, harmonic between.

    The interpolation runs over the covisibility graph, weighted by shared landmark counts.
    """
    landmark_ids = [atlas.keyframes[index].observations["landmark"] for index in keyframe_indices]
    rows = np.repeat(np.arange(len(keyframe_indices)), [len(ids) for ids in landmark_ids])
    incidence = sparse.csr_matrix((np.ones(len(rows)), (rows, np.concatenate(landmark_ids))))
    laplacian = sparse.csgraph.laplacian(incidence @ incidence.T)
    boundary_mask = np.isin(keyframe_indices, (matched_index, new_index))
    system = laplacian + sparse.diags(_BOUNDARY_WEIGHT * boundary_mask + 1e-6)
    return np.asarray(spsolve(system.tocsc(), _BOUNDARY_WEIGHT * (keyframe_indices == new_index)))


def run_global_ba(
    atlas: Atlas, keyframe_index: int, iteration_count: int, options: SlamOptions
) -> Atlas:
    """Return a copy of atlas in which the map around keyframe_index is bundle-adjusted."""
    atlas = atlas.copy()
    window_size = options.loop_closing.global_ba_keyframe_count
    indices = atlas.get_keyframe_indices(atlas.keyframe_states["map"][keyframe_index])
    is_largest_map = len(indices) == np.bincount(atlas.keyframe_states["map"]).max()
    if is_largest_map and 1 < len(indices) <= window_size:
        update_calibration_prior(atlas, indices, options.keyframes)
    run_windowed_ba(
        atlas, keyframe_index, window_size, iteration_count, options.keyframes, estimate_lenses=True
    )
    return atlas


def complete_tracks(atlas: Atlas, options: SlamOptions) -> Atlas:
    """Return a copy of atlas in which each keyframe has matched more of its neighbors' landmarks.

    Longer tracks constrain the scale better in the final bundle adjustment.
    """
    atlas = atlas.copy()
    loop_options = options.loop_closing
    max_variance = options.keyframes.converged_log_depth_sigma**2
    for index, state in enumerate(atlas.keyframe_states):
        neighbors, _ = atlas.find_nearest_keyframes(
            state["map"], state["pose"], loop_options.track_completion_keyframe_count
        )
        landmark_ids = atlas.get_observed_landmarks(neighbors)
        converged_ids = landmark_ids[atlas.landmarks["variance"][landmark_ids] < max_variance]
        unobserved_ids = subsample_uniformly(
            np.setdiff1d(converged_ids, atlas.keyframes[index].observations["landmark"]),
            loop_options.track_completion_landmark_count,
        )
        matcher = PatchMatcher.from_keyframe(atlas, index, options.tracking)
        observations, _ = matcher.search_by_projection(atlas, unobserved_ids, state["pose"])
        atlas.add_observations(index, observations)
    return atlas


def apply_global_ba_result(atlas: Atlas, result: Atlas, options: SlamOptions) -> None:
    """Copy the optimized variables of an earlier snapshot into atlas, in place.

    Newer keyframes move with the snapshot's last keyframe. A result that predates a loop closure
    is discarded.
    """
    if result.loop_closure_count != atlas.loop_closure_count:
        return
    keyframe_count = len(result.keyframes)
    last_index = keyframe_count - 1
    indices = atlas.get_keyframe_indices(atlas.keyframe_states["map"][last_index])
    previous_pose = atlas.get_sim3_pose(last_index)
    correction = result.get_sim3_pose(last_index) @ np.linalg.inv(previous_pose)
    states = atlas.keyframe_states
    lens_correction = result.keyframe_states["lens"][last_index] - states["lens"][last_index]
    atlas.apply_sim3_correction(indices[indices > last_index], correction)
    same_lens_mask = (
        states["calibration_id"][keyframe_count:] == states["calibration_id"][last_index]
    )
    states["lens"][keyframe_count:][same_lens_mask] += lens_correction
    added_variances = (
        states["axis_sigma"][keyframe_count:] ** 2 - states["axis_sigma"][last_index] ** 2
    )
    states["axis_sigma"][keyframe_count:] = np.sqrt(
        result.keyframe_states["axis_sigma"][last_index] ** 2 + added_variances.clip(0)
    )
    for field_name in ("pose", "log_scale", "lens", "lens_step_sigmas", "axis_sigma"):
        states[field_name][:keyframe_count] = result.keyframe_states[field_name]
    atlas.landmarks["log_depth"][: len(result.landmarks)] = result.landmarks["log_depth"]

    if np.abs(lens_correction).max() > _MAX_RIGID_LENS_CORRECTION:
        # No similarity moves the newer keyframes to where they belong with the new lens.
        window_size = int(np.sum(indices > last_index)) + options.keyframes.local_ba_keyframe_count
        iteration_count = options.loop_closing.global_ba_iteration_count
        run_windowed_ba(atlas, indices[-1], window_size, iteration_count, options.keyframes)
    # The motion of the look-at point, in median depths.
    offset = np.linalg.solve(previous_pose, atlas.get_sim3_pose(last_index)) @ (0, 0, 1, 1)
    # A new principal point also turns the whole map about its first keyframe.
    axis_change = _AXIS_CHANGE_DEPTHS * np.linalg.norm(lens_correction[2:4])
    change = max(np.linalg.norm(offset - (0, 0, 1, 1)), axis_change)
    if change > options.loop_closing.max_unreported_correction:
        atlas.large_correction_count += 1
