"""Keyframe culling, which bounds the map by the anatomy that was seen rather than by time.

Removing keyframes renumbers the remaining keyframes and the landmarks. It runs in one batch after a
global bundle adjustment, when no other job holds indices that it would write back.
"""

import logging
from dataclasses import replace

import numpy as np

from endo_nav.config.options.tracking import KeyframeOptions
from endo_nav.geometry.frames import SECOND_NS
from endo_nav.runtime.arrays import Array
from endo_nav.tracking.atlas import CULLED_KEYFRAME, Atlas, Keyframe, concatenate_records

logger = logging.getLogger(__name__)


def select_redundant_keyframes(atlas: Atlas, options: KeyframeOptions) -> Array:
    """Return the mask of the keyframes to cull: the surplus of each view, and old fragments."""
    states = atlas.keyframe_states
    newest = atlas.keyframes[-1]
    old_mask = np.array(
        [
            keyframe.recording_index != newest.recording_index
            or abs(newest.stamp_ns - keyframe.stamp_ns) > options.min_culling_age_s * SECOND_NS
            for keyframe in atlas.keyframes
        ]
    )
    culled_mask = np.zeros(len(states), bool)
    eligible_mask = old_mask.copy()
    fragments = []
    for map_id in np.unique(states["map"]):
        indices = atlas.get_keyframe_indices(map_id)
        if len(indices) <= options.max_fragment_keyframe_count and old_mask[indices].all():
            fragments.append(indices)
        eligible_mask[indices[: options.permanent_keyframe_count]] = False
        # A calibration's first keyframe holds the prior of its lens.
        calibration_ids = states["calibration_id"][indices]
        eligible_mask[indices[1:][calibration_ids[1:] != calibration_ids[:-1]]] = False
    for indices in fragments[: -options.max_fragment_count]:
        culled_mask[indices] = True

    for index in np.flatnonzero(eligible_mask)[::-1]:
        indices, distances = atlas.find_nearest_keyframes(
            states["map"][index], states["pose"][index], len(states)
        )
        indices = indices[(distances < options.max_view_distance_rad) & ~culled_mask[indices]]
        candidates = indices[eligible_mask[indices]]
        if len(candidates) > options.max_keyframes_per_view:
            # The newest keyframe of the view shows whose landmarks still match the tissue.
            landmark_ids = atlas.keyframes[indices.max()].observations["landmark"]
            scores = np.bincount(atlas.landmarks["host"][landmark_ids], minlength=len(states))
            scores[indices.max()] = len(landmark_ids) + 1
            ranked = candidates[np.lexsort((candidates, scores[candidates]))]
            culled_mask[ranked[: -options.max_keyframes_per_view]] = True
    return culled_mask


def remove_keyframes(atlas: Atlas, culled_mask: Array) -> Array:
    """Remove the masked keyframes, the landmarks that they host, and invalid landmarks, in place.

    The newest keyframe must remain. Returns each landmark's new ID, or -1.
    """
    remaining_indices = np.flatnonzero(~culled_mask)
    new_indices = _renumber_items(~culled_mask)
    _record_culled_keyframes(atlas, culled_mask, new_indices)
    valid_mask = atlas.landmarks["alive"] & ~culled_mask[atlas.landmarks["host"]]
    new_landmark_ids = _renumber_items(valid_mask)
    atlas.landmarks = atlas.landmarks.compress(valid_mask)
    atlas.landmarks["host"] = new_indices[atlas.landmarks["host"]]
    # A culled keyframe's change of the lens passes to the next keyframe.
    step_sigmas = np.add.reduceat(
        atlas.keyframe_states["lens_step_sigmas"], np.r_[0, remaining_indices[:-1] + 1]
    )
    atlas.keyframe_states = atlas.keyframe_states.take(remaining_indices)
    atlas.keyframe_states["lens_step_sigmas"] = step_sigmas
    atlas.keyframes = [
        _renumber_landmarks(atlas.keyframes[index], new_landmark_ids) for index in remaining_indices
    ]
    atlas.reallocate_images(remaining_indices)
    logger.info(
        "Culled %d keyframes: keyframe_count=%d landmark_count=%d",
        np.count_nonzero(culled_mask),
        len(atlas.keyframes),
        len(atlas.landmarks),
    )
    return new_landmark_ids


def renumber_observations(observations: Array, new_landmark_ids: Array) -> Array:
    """Return the OBSERVATION records whose landmarks remain, with their new IDs."""
    landmark_ids = new_landmark_ids[observations["landmark"]]
    remaining = observations.compress(landmark_ids >= 0)
    remaining["landmark"] = landmark_ids[landmark_ids >= 0]
    return remaining


def _renumber_items(remaining_mask: Array) -> Array:
    """Return each item's index among the remaining ones, or -1."""
    return np.where(remaining_mask, np.cumsum(remaining_mask) - 1, -1).astype(np.int32)


def _renumber_landmarks(keyframe: Keyframe, new_landmark_ids: Array) -> Keyframe:
    descriptor_landmark_ids = new_landmark_ids[keyframe.descriptor_landmark_ids]
    return replace(
        keyframe,
        observations=renumber_observations(keyframe.observations, new_landmark_ids),
        descriptor_landmark_ids=descriptor_landmark_ids[descriptor_landmark_ids >= 0],
        descriptors=keyframe.descriptors[descriptor_landmark_ids >= 0],
    )


def _record_culled_keyframes(atlas: Atlas, culled_mask: Array, new_indices: Array) -> None:
    """Attach each culled keyframe, of this batch or an earlier one, to a remaining keyframe."""
    states = atlas.keyframe_states
    new_records = np.zeros(np.count_nonzero(culled_mask), CULLED_KEYFRAME)
    new_records["keyframe_id"] = atlas.keyframe_ids[culled_mask]
    new_records["parent"] = np.flatnonzero(culled_mask)
    new_records["relative"] = np.eye(4)
    records = concatenate_records([atlas.culled_keyframes, new_records])
    for index in np.flatnonzero(culled_mask).tolist():
        indices, _ = atlas.find_nearest_keyframes(
            states["map"][index], states["pose"][index], len(states)
        )
        indices = indices[~culled_mask[indices]]
        rows = records["parent"] == index
        if len(indices):
            parent = indices[0]
            offset = np.linalg.solve(atlas.get_sim3_pose(parent), atlas.get_sim3_pose(index))
            records["relative"][rows] = offset @ records["relative"][rows]
            records["parent"][rows] = parent
    records["parent"] = np.where(records["parent"] < 0, -1, new_indices[records["parent"]])
    atlas.culled_keyframes = records.take(np.argsort(records["keyframe_id"]))
    for keyframe_id in new_records["keyframe_id"].tolist():
        atlas.carved_masks.pop(keyframe_id, None)
