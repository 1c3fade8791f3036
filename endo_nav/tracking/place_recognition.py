"""Place recognition: image retrieval, descriptor matching, PnP and geometric verification."""

import logging
from dataclasses import dataclass, replace

import cv2
import numpy as np

from endo_nav.config.options.tracking import LoopClosingOptions, SlamOptions
from endo_nav.geometry.frames import Frame
from endo_nav.geometry.transforms import (
    apply_right_increment,
    convert_rotvec_to_pose,
    invert_transform,
)
from endo_nav.runtime.arrays import Array, subsample_uniformly
from endo_nav.tracking.atlas import Atlas
from endo_nav.tracking.descriptors import DescriptorMap
from endo_nav.tracking.local_map import LocalMapMatch, track_local_map
from endo_nav.tracking.patch_matcher import PatchMatcher

logger = logging.getLogger(__name__)

DESCRIPTOR_SCALE = 127  # Unit descriptors are stored as int8.
_VERIFICATION_ITERATION_COUNT = 3


@dataclass(frozen=True)
class PlaceMatch:
    """A verified pose of the query image against the landmarks of one keyframe."""

    keyframe_index: int
    local_map_match: LocalMapMatch


def store_descriptors(
    atlas: Atlas, keyframe_index: int, descriptor_map: DescriptorMap, options: LoopClosingOptions
) -> None:
    """Store the keyframe's global descriptor and the descriptors of some of its landmarks."""
    keyframe = atlas.keyframes[keyframe_index]
    observations = subsample_uniformly(keyframe.observations, options.descriptor_count)
    descriptors = descriptor_map.sample_descriptors(observations["ray"])
    atlas.keyframes[keyframe_index] = replace(
        keyframe,
        descriptor_landmark_ids=observations["landmark"].copy(),
        descriptors=np.rint(DESCRIPTOR_SCALE * descriptors).astype(np.int8),
    )
    global_descriptor = descriptor_map.global_descriptor
    atlas.global_descriptors[keyframe_index, : len(global_descriptor)] = global_descriptor


def rank_keyframes_by_similarity(atlas: Atlas, descriptor_map: DescriptorMap) -> Array:
    """Return all keyframe indices in descending cosine similarity of their global descriptors."""
    query = descriptor_map.global_descriptor
    similarity_scores = atlas.global_descriptors[: len(atlas.keyframes), : len(query)] @ query
    return np.argsort(-similarity_scores, kind="stable")


def _estimate_pose_pnp(
    atlas: Atlas, keyframe_index: int, descriptor_map: DescriptorMap, options: LoopClosingOptions
) -> Array | None:
    """Estimate the query's T_map_camera by RANSAC on descriptor matches with one keyframe."""
    keyframe = atlas.keyframes[keyframe_index]
    if len(keyframe.descriptor_landmark_ids) < options.min_pnp_inlier_count:
        return None
    normalized_points, match_mask = descriptor_map.match_descriptors(
        keyframe.descriptors.astype(np.float32) / DESCRIPTOR_SCALE,
        options.min_descriptor_similarity,
    )
    match_count = match_mask.sum()
    if match_count < options.min_pnp_inlier_count:
        return None
    # The solver is well conditioned in the keyframe's optical frame, at unit median depth.
    T_map_keyframe = atlas.keyframe_states["pose"][keyframe_index]
    median_depth = atlas.get_median_depth(keyframe_index)
    matched_ids = keyframe.descriptor_landmark_ids[match_mask]
    is_solved, rotation, translation, inlier_indices = cv2.solvePnPRansac(
        atlas.transform_landmarks_to_camera(T_map_keyframe, matched_ids) / median_depth,
        normalized_points[match_mask],
        np.eye(3),
        np.zeros(4),
        iterationsCount=100,
        reprojectionError=options.max_pnp_error_rad,
        flags=cv2.SOLVEPNP_AP3P,
    )
    min_inlier_count = max(options.min_pnp_inlier_count, options.min_pnp_inlier_ratio * match_count)
    if not is_solved or len(inlier_indices) < min_inlier_count:
        return None
    pose_vector = np.r_[median_depth * translation.ravel(), rotation.ravel()]
    if not np.isfinite(pose_vector).all():
        return None
    return T_map_keyframe @ invert_transform(convert_rotvec_to_pose(pose_vector))


def verify_geometry(
    atlas: Atlas,
    landmark_ids: Array,
    matcher: PatchMatcher,
    initial_guess: Array,
    options: SlamOptions,
) -> LocalMapMatch | None:
    """Refine a pose hypothesis, and accept it only if many patches align under it.

    Similar anatomy can pass descriptor matching, but its fine texture does not align.
    """
    pose = initial_guess
    for _ in range(_VERIFICATION_ITERATION_COUNT):
        match = track_local_map(atlas, landmark_ids, matcher, pose, options.tracking)
        if match is None:
            return None
        pose = match.pose_estimate.pose
    assert match is not None
    is_verified = match.meets_thresholds(
        options.loop_closing.min_inlier_count,
        options.loop_closing.min_inlier_ratio,
        options.loop_closing.max_relative_position_sigma,
    )
    logger.debug(
        "Geometric verification: is_verified=%s inlier_count=%d inlier_ratio=%.2f",
        is_verified,
        match.inlier_count,
        match.inlier_ratio,
    )
    return match if is_verified else None


def recognize_place(
    atlas: Atlas,
    candidate_keyframes: Array,
    descriptor_map: DescriptorMap,
    matcher: PatchMatcher,
    roll_angle: float,
    options: SlamOptions,
) -> PlaceMatch | None:
    """Return the first of candidate_keyframes against which the query image is verified.

    matcher holds the query image. descriptor_map belongs to it after rotate_frame by roll_angle.
    """
    for index in candidate_keyframes:
        pose = _estimate_pose_pnp(atlas, index, descriptor_map, options.loop_closing)
        if pose is None:
            continue
        pose = apply_right_increment(pose, np.array([0, 0, 0, 0, 0, roll_angle]))
        landmark_ids = atlas.get_observed_landmarks(np.array([index]))
        if match := verify_geometry(atlas, landmark_ids, matcher, pose, options):
            return PlaceMatch(int(index), match)
    return None


def rotate_frame(frame: Frame, roll_angle: float) -> Frame:
    """Return the image and mask of the camera after a roll of -roll_angle radians."""
    if roll_angle == 0:
        return frame
    camera = frame.camera
    warp = cv2.getRotationMatrix2D((camera.cx, camera.cy), -np.degrees(roll_angle), 1)
    shape = (camera.size, camera.size)
    return replace(
        frame,
        image=cv2.warpAffine(frame.image, warp, shape),
        mask=cv2.warpAffine(frame.mask.view(np.uint8), warp, shape) > 0,
    )
