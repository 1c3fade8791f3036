"""The local mapping job: insert a keyframe into a copy of the atlas, then try to close a loop."""

import logging
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace

import numpy as np

from endo_nav.config.options.tracking import SlamOptions
from endo_nav.geometry.frames import Frame
from endo_nav.geometry.transforms import invert_transform, remove_scale
from endo_nav.runtime.arrays import Array
from endo_nav.tracking.atlas import Atlas
from endo_nav.tracking.descriptors import DescriptorExtractor, DescriptorMap
from endo_nav.tracking.keyframe_culling import remove_keyframes, select_redundant_keyframes
from endo_nav.tracking.keyframes import KeyframeCandidate, add_keyframe
from endo_nav.tracking.loop_closing import apply_global_ba_result, close_loop
from endo_nav.tracking.place_recognition import rotate_frame, store_descriptors
from endo_nav.tracking.protocols import NetworkSet

logger = logging.getLogger(__name__)

# Descriptors are not rotation invariant, so successive keyframes of a sub-map also try these.
_MERGE_ROLL_ANGLES = np.radians([60, -120, 180, -60, 120])


@dataclass(frozen=True)
class MapUpdate:
    """A new atlas, and how the tracker must move its last pose into it."""

    atlas: Atlas
    correction: Array  # (4, 4) similarity that was applied to the candidate's surroundings.
    map_id: int  # The candidate's map; it changes when maps are merged.
    lens_correction: Array  # Was added to the candidate's lens.
    calibration_id: int  # The candidate's; lens_correction holds for no other.
    # If keyframes were culled, each earlier landmark's new ID, or -1.
    new_landmark_ids: Array | None = None


def run_local_mapping(
    previous_atlas: Atlas,
    global_ba_result: Atlas | None,
    candidate: KeyframeCandidate,
    networks: NetworkSet,
    options: SlamOptions,
) -> MapUpdate:
    """Apply global_ba_result, add candidate and cull keyframes, in a copy of previous_atlas."""
    atlas = previous_atlas.copy()
    correction = np.eye(4)
    initial_lens = candidate.lens
    calibration_id = candidate.frame.lens_prior.calibration_id
    if global_ba_result is not None:
        apply_global_ba_result(atlas, global_ba_result, options)
        state = atlas.keyframe_states[-1]
        if state["calibration_id"] == calibration_id:
            lens_correction = state["lens"] - previous_atlas.keyframe_states["lens"][-1]
            candidate = replace(candidate, lens=candidate.lens + lens_correction)
        if candidate.has_observations:
            (reference,), _ = previous_atlas.find_nearest_keyframes(
                candidate.map_id, candidate.pose, 1
            )
            previous_pose = previous_atlas.get_sim3_pose(reference)
            correction = atlas.get_sim3_pose(reference) @ np.linalg.inv(previous_pose)
            candidate = replace(candidate, pose=remove_scale(correction @ candidate.pose))

    frame = candidate.frame
    # In parallel, since tracking loses landmarks for as long as this job takes.
    with ThreadPoolExecutor(1, "descriptors") as executor:
        if networks.extract_descriptors is not None:
            descriptor_job = executor.submit(networks.extract_descriptors, frame)
        depth_map = frame.sensor_depth or networks.estimate_depth(frame)
        is_added = depth_map is not None and add_keyframe(atlas, candidate, depth_map, options)
    if not is_added:
        logger.debug("No keyframe at stamp_ns=%d: too few pixels have a depth", frame.stamp_ns)
        return MapUpdate(
            atlas, correction, candidate.map_id, candidate.lens - initial_lens, calibration_id
        )
    index = len(atlas.keyframes) - 1
    optimized_pose = atlas.keyframe_states["pose"][index]
    correction = optimized_pose @ invert_transform(candidate.pose) @ correction

    if networks.extract_descriptors is not None:
        descriptor_map = DescriptorMap(descriptor_job.result(), frame.camera)
        store_descriptors(atlas, index, descriptor_map, options.loop_closing)
        if candidate.has_observations:
            previous_pose = atlas.get_sim3_pose(index)
            close_loop(atlas, index, descriptor_map, options)
            _merge_rotated_sub_map(atlas, index, frame, networks.extract_descriptors, options)
            correction = atlas.get_sim3_pose(index) @ np.linalg.inv(previous_pose) @ correction
    state = atlas.keyframe_states[index]
    update = MapUpdate(
        atlas, correction, int(state["map"]), state["lens"] - initial_lens, calibration_id
    )
    if global_ba_result is not None:
        culled_mask = select_redundant_keyframes(atlas, options.keyframes)
        if culled_mask.any():
            return replace(update, new_landmark_ids=remove_keyframes(atlas, culled_mask))
    return update


def _merge_rotated_sub_map(
    atlas: Atlas,
    keyframe_index: int,
    frame: Frame,
    extract_descriptors: DescriptorExtractor,
    options: SlamOptions,
) -> None:
    """If the keyframe is not in the largest map, repeat loop detection at another roll angle."""
    map_ids = atlas.keyframe_states["map"]
    map_sizes = np.bincount(map_ids)
    if map_sizes[map_ids[keyframe_index]] < map_sizes.max():
        roll_angle = _MERGE_ROLL_ANGLES[keyframe_index % len(_MERGE_ROLL_ANGLES)]
        descriptor_image = extract_descriptors(rotate_frame(frame, roll_angle))
        descriptor_map = DescriptorMap(descriptor_image, frame.camera)
        close_loop(atlas, keyframe_index, descriptor_map, options, roll_angle)
