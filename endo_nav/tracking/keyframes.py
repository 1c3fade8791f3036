"""Keyframe selection and insertion: new landmarks, their depth filters, local BA and culling."""

import logging
from dataclasses import dataclass

import cv2
import numpy as np
from scipy.spatial import KDTree

from endo_nav.config.options.tracking import KeyframeOptions, SlamOptions
from endo_nav.depth.alignment import DepthAlignment, sample_log_depth
from endo_nav.geometry.frames import DepthMap, Frame
from endo_nav.geometry.lens import (
    LENS_RESIDUAL_RATIO,
    UNTESTED_AXIS_SIGMA,
    compute_distortion_map,
    correct_observations,
    distort_camera_points,
)
from endo_nav.geometry.transforms import invert_transform
from endo_nav.runtime.arrays import Array
from endo_nav.tracking.atlas import (
    INITIAL_MEDIAN_DEPTH,
    KEYFRAME_STATE,
    LANDMARK,
    MAX_KEYFRAME_AGE_NS,
    Atlas,
    Keyframe,
    concatenate_records,
)
from endo_nav.tracking.band_pass import INVALID_PIXEL, BandPassImage
from endo_nav.tracking.bundle_adjustment import run_bundle_adjustment
from endo_nav.tracking.patch_alignment import OUT_OF_VIEW
from endo_nav.tracking.patch_matcher import PatchMatcher, make_observations

logger = logging.getLogger(__name__)

_CORNER_BLOCK_SIZE_PX = 7
_GRADIENT_STEP_PX = 4
_GRADIENT_STENCIL = np.array([[0, 0], [1, 0], [-1, 0], [0, 1], [0, -1]])
_HOST_OBSERVATION_VARIANCE_PX2 = 1.0
_LOG_DEPTH_SEARCH_OFFSETS = np.array([0, -0.2, 0.2, 0.45])
_MAX_LOG_DEPTH_STEP = 0.5
_MAX_STEP_AXIS_SIGMA = 0.025
_CENTRAL_RADIUS_RATIO = 0.42  # Of the image size: the region checked for missing landmarks.


@dataclass(frozen=True)
class KeyframeCandidate:
    """A tracked frame that is proposed as a keyframe."""

    frame: Frame
    band_pass: BandPassImage
    map_id: int
    pose: Array  # (4, 4) T_map_camera.
    observations: Array  # (n,) OBSERVATION.
    lens: Array  # See geometry/lens.py.
    lens_step_sigmas: Array  # See KEYFRAME_STATE.

    @property
    def has_observations(self) -> bool:
        """False for the first frame of a map, and for a frame tracked by ICP alone."""
        return len(self.observations) > 0


def align_keyframe_depth(atlas: Atlas, keyframe_index: int) -> DepthAlignment:
    """Fit a keyframe's predicted depth to the landmarks that it observes."""
    keyframe = atlas.keyframes[keyframe_index]
    state = atlas.keyframe_states[keyframe_index]
    landmark_ids = keyframe.observations["landmark"]
    points = atlas.transform_landmarks_to_camera(state["pose"], landmark_ids)
    return DepthAlignment(
        keyframe.depth_map,
        distort_camera_points(points, state["lens"]),
        atlas.landmarks["variance"][landmark_ids],
        float(state["log_scale"]),
    )


def correct_keyframe_image(atlas: Atlas, keyframe_index: int, image: Array) -> Array:
    """Resample an image on the pixel grid of the keyframe's depth map to remove the lens errors."""
    lens = atlas.keyframe_states["lens"][keyframe_index]
    if not lens[1:].any():
        return image
    camera = atlas.keyframes[keyframe_index].depth_map.camera
    pixels = compute_distortion_map(camera.intrinsics, camera.size, lens.copy())
    return np.asarray(cv2.remap(image, pixels, None, cv2.INTER_NEAREST))  # type: ignore[call-overload]


def is_keyframe_due(
    atlas: Atlas,
    nearby_keyframes: Array,
    candidate: KeyframeCandidate,
    options: KeyframeOptions,
) -> bool:
    """Check whether the view is new, is weakly tracked or shows changed tissue.

    nearby_keyframes holds the indices within options.max_view_distance_rad, nearest first. Both
    thresholds tighten with their number, so that a view which tracks badly adds few.
    """
    if len(nearby_keyframes) == 0:
        return True
    recent_keyframes = [
        index
        for index in nearby_keyframes
        if atlas.keyframes[index].recording_index == atlas.recording_index
        and abs(candidate.frame.stamp_ns - atlas.keyframes[index].stamp_ns) <= MAX_KEYFRAME_AGE_NS
    ]
    reference = atlas.keyframes[recent_keyframes[0] if recent_keyframes else nearby_keyframes[0]]
    variances = atlas.landmarks["variance"][reference.observations["landmark"]]
    expected_count = min(
        np.sum(variances < options.trackable_log_depth_sigma**2), options.max_expected_inlier_count
    )
    min_inlier_count = options.min_tracked_ratio * expected_count / len(nearby_keyframes)
    if len(candidate.observations) < min_inlier_count:
        return True
    if recent_keyframes:
        return False
    missing_count = _count_missing_landmarks(atlas, nearby_keyframes.max(), candidate, options)
    return missing_count >= options.min_missing_landmark_count * len(nearby_keyframes)


def _count_missing_landmarks(
    atlas: Atlas,
    keyframe_index: int,
    candidate: KeyframeCandidate,
    options: KeyframeOptions,
) -> int:
    """Count the keyframe's converged landmarks that project far from every inlier observation.

    Such a gap appears where tissue has been resected.
    """
    landmark_ids = atlas.keyframes[keyframe_index].observations["landmark"]
    variances = atlas.landmarks["variance"][landmark_ids]
    converged_ids = landmark_ids[variances < options.converged_log_depth_sigma**2]
    camera = candidate.frame.camera
    points = atlas.transform_landmarks_to_camera(candidate.pose, converged_ids)
    expected_pixels = camera.project_points(distort_camera_points(points, candidate.lens))
    observed_pixels = camera.denormalize_points(candidate.observations["ray"])
    radii = np.linalg.norm(expected_pixels - camera.size / 2, axis=1)
    central_pixels = expected_pixels[radii < _CENTRAL_RADIUS_RATIO * camera.size]
    distances, _ = KDTree(observed_pixels).query(central_pixels)
    return int(np.sum(distances > options.missing_landmark_gap_ratio * camera.size))


def add_keyframe(
    atlas: Atlas, candidate: KeyframeCandidate, depth_map: DepthMap, options: SlamOptions
) -> bool:
    """Append candidate to atlas, in place. Returns False if too few of its pixels have a depth."""
    keyframe_options = options.keyframes
    valid_depths = depth_map.depth[depth_map.depth > 0]
    if len(valid_depths) < keyframe_options.min_valid_depth_ratio * depth_map.depth.size:
        return False
    index = len(atlas.keyframes)
    frame = candidate.frame
    neighbors, _ = atlas.find_nearest_keyframes(
        candidate.map_id, candidate.pose, keyframe_options.depth_filter_keyframe_count
    )
    log_median_depth = float(np.log(np.median(valid_depths)))
    state = (
        candidate.pose,
        _estimate_log_scale(atlas, candidate, depth_map, log_median_depth),
        log_median_depth,
        candidate.band_pass.camera.intrinsics,
        candidate.map_id,
        depth_map.is_metric,
        candidate.lens,
        candidate.lens_step_sigmas,
        _predict_axis_sigma(atlas, candidate),
        frame.lens_prior.calibration_id,
        frame.lens_prior.field_stop_offset,
    )
    atlas.keyframe_states = concatenate_records(
        [atlas.keyframe_states, np.array([state], KEYFRAME_STATE)]
    )
    color_image, _ = frame.resize_frame(depth_map.camera.size)
    atlas.append_keyframe(
        Keyframe(
            frame.stamp_ns,
            depth_map,
            color_image,
            candidate.observations,
            recording_index=atlas.recording_index,
        ),
        candidate.band_pass.full_resolution,
    )

    landmark_ids = _add_landmarks(atlas, index, candidate.band_pass, keyframe_options)
    if len(neighbors):
        # The newest neighbor is the most likely to show the tissue's current shape.
        _search_landmark_depths(atlas, landmark_ids, neighbors.max(), options)
    for neighbor in neighbors:
        _update_depth_filters(atlas, index, landmark_ids, neighbor, options)
    run_local_ba(atlas, index, keyframe_options)
    _cull_landmarks(atlas, index, keyframe_options)
    logger.debug(
        "Added keyframe %d: map_id=%d tracked_landmark_count=%d new_landmark_count=%d",
        index,
        candidate.map_id,
        len(candidate.observations),
        len(landmark_ids),
    )
    return True


def _predict_axis_sigma(atlas: Atlas, candidate: KeyframeCandidate) -> float:
    """Continue the previous keyframe's value, until the next calibration test replaces it."""
    previous_sigma = 0.0 if candidate.frame.sensor_depth else UNTESTED_AXIS_SIGMA
    if atlas.keyframes:
        previous_sigma = atlas.keyframe_states["axis_sigma"][-1]
    step_sigma = LENS_RESIDUAL_RATIO * candidate.lens_step_sigmas[1]
    # Each step is estimated against the same map, so their errors do not add up without limit.
    return float(
        min(np.hypot(previous_sigma, step_sigma), max(previous_sigma, _MAX_STEP_AXIS_SIGMA))
    )


def _estimate_log_scale(
    atlas: Atlas, candidate: KeyframeCandidate, depth_map: DepthMap, log_median_depth: float
) -> float:
    """Return the log of the factor that converts depth_map to map units."""
    if depth_map.is_metric:
        return 0.0
    if not candidate.has_observations:
        return float(np.log(INITIAL_MEDIAN_DEPTH) - log_median_depth)
    points = atlas.transform_landmarks_to_camera(candidate.pose, candidate.observations["landmark"])
    log_depths = np.log(points[:, 2].clip(1e-9))
    predicted_log_depths, _ = sample_log_depth(depth_map, candidate.observations["ray"])
    if np.isfinite(predicted_log_depths).any():
        return float(np.nanmedian(log_depths - predicted_log_depths))
    return float(np.median(log_depths) - log_median_depth)


def _detect_new_corners(
    band_pass: BandPassImage, occupied_pixels: Array, options: KeyframeOptions
) -> Array:
    """Return (n, 2) Shi-Tomasi corners, strongest first, away from the (m, 2) occupied_pixels."""
    valid_mask = band_pass.full_resolution != INVALID_PIXEL
    block = np.ones((_CORNER_BLOCK_SIZE_PX, _CORNER_BLOCK_SIZE_PX), np.uint8)
    search_mask = cv2.erode(valid_mask.view(np.uint8), block)
    occupied_mask = np.zeros_like(search_mask)
    u, v = np.rint(occupied_pixels).clip(0, band_pass.camera.size - 1).astype(int).T
    occupied_mask[v, u] = 1
    exclusion_size = 2 * options.corner_spacing_px - 5
    exclusion_block = np.ones((exclusion_size, exclusion_size), np.uint8)
    search_mask[cv2.dilate(occupied_mask, exclusion_block) > 0] = 0
    corners = cv2.goodFeaturesToTrack(
        (band_pass.full_resolution * valid_mask).astype(np.float32),
        maxCorners=3 * options.max_new_landmark_count,
        qualityLevel=1e-3,
        minDistance=options.corner_spacing_px,
        mask=search_mask,
        blockSize=_CORNER_BLOCK_SIZE_PX,
    )
    return np.zeros((0, 2)) if corners is None else np.asarray(corners, float).reshape(-1, 2)


def _add_landmarks(
    atlas: Atlas, keyframe_index: int, band_pass: BandPassImage, options: KeyframeOptions
) -> Array:
    """Create landmarks at new corners, at the keyframe's aligned depth. Returns their IDs."""
    camera = band_pass.camera
    keyframe = atlas.keyframes[keyframe_index]
    occupied_pixels = camera.denormalize_points(keyframe.observations["ray"])
    pixels = _detect_new_corners(band_pass, occupied_pixels, options)
    normalized_points = camera.normalize_pixels(pixels)

    step = _GRADIENT_STEP_PX / camera.focal
    stencil_points = normalized_points + step * _GRADIENT_STENCIL[:, None]
    alignment = align_keyframe_depth(atlas, keyframe_index)
    log_depths, sigmas = alignment.predict_log_depth(stencil_points.reshape(-1, 2))
    center, right, left, below, above = log_depths.reshape(len(_GRADIENT_STENCIL), -1)
    center_sigmas = sigmas[: len(center)]
    gradients = np.stack([right - left, below - above], axis=1) / (2 * step)
    is_smooth = np.linalg.norm(gradients, axis=1) < options.max_log_depth_gradient
    selected_indices = np.flatnonzero(np.isfinite(center) & is_smooth)
    if len(keyframe.observations):
        selected_indices = selected_indices[: options.max_new_landmark_count]

    prior_log_depths, prior_sigmas = sample_log_depth(
        keyframe.depth_map, normalized_points[selected_indices]
    )
    landmarks = np.zeros(len(selected_indices), LANDMARK)
    landmarks["host"] = keyframe_index
    landmarks["alive"] = True
    landmarks["ray"] = normalized_points[selected_indices]
    landmarks["slope"] = gradients[selected_indices]
    landmarks["log_depth"] = center[selected_indices]
    landmarks["variance"] = (2 * center_sigmas[selected_indices]) ** 2
    landmarks["prior"] = prior_log_depths
    landmarks["prior_sigma"] = options.depth_prior_sigma_factor * prior_sigmas
    landmark_ids = len(atlas.landmarks) + np.arange(len(landmarks))
    atlas.landmarks = concatenate_records([atlas.landmarks, landmarks])
    observations = make_observations(
        landmark_ids, pixels[selected_indices], _HOST_OBSERVATION_VARIANCE_PX2, camera
    )
    atlas.add_observations(keyframe_index, observations)
    return landmark_ids


def _search_landmark_depths(
    atlas: Atlas, landmark_ids: Array, neighbor_index: int, options: SlamOptions
) -> None:
    """Try other depths for landmarks that do not match in the neighbor at their predicted depth."""
    matcher = PatchMatcher.from_keyframe(atlas, neighbor_index, options.tracking)
    pose = atlas.keyframe_states["pose"][neighbor_index]
    _, correlations = matcher.search_by_projection(atlas, landmark_ids, pose)
    unmatched_ids = landmark_ids[
        (correlations != OUT_OF_VIEW) & (correlations < options.tracking.min_patch_correlation)
    ]
    log_depths = atlas.landmarks["log_depth"]
    predicted_log_depths = log_depths[unmatched_ids]
    # Offset 0 wins unless another exceeds the threshold.
    scores = [np.full(len(unmatched_ids), options.keyframes.min_depth_search_correlation)]
    for offset in _LOG_DEPTH_SEARCH_OFFSETS[1:]:
        log_depths[unmatched_ids] = predicted_log_depths + offset
        scores.append(matcher.search_by_projection(atlas, unmatched_ids, pose)[1])
    best_offsets = _LOG_DEPTH_SEARCH_OFFSETS[np.argmax(scores, axis=0)]
    log_depths[unmatched_ids] = predicted_log_depths + best_offsets


def _update_depth_filters(
    atlas: Atlas, host_index: int, landmark_ids: Array, neighbor_index: int, options: SlamOptions
) -> None:
    """Match the host's new landmarks in a neighbor, and apply an EKF update to each log depth."""
    poses = atlas.keyframe_states["pose"]
    matcher = PatchMatcher.from_keyframe(atlas, neighbor_index, options.tracking)
    observations, _ = matcher.search_by_projection(atlas, landmark_ids, poses[neighbor_index])
    matched_ids = observations["landmark"]
    T_neighbor_host = invert_transform(poses[neighbor_index]) @ poses[host_index]
    points = atlas.transform_landmarks_to_camera(poses[neighbor_index], matched_ids)
    normalized_points = points[:, :2] / points[:, 2:]
    host_rays = points - T_neighbor_host[:3, 3]
    # (n, 2): the derivative of the normalized point with respect to log depth.
    jacobians = (host_rays[:, :2] - normalized_points * host_rays[:, 2:]) / points[:, 2:]
    corrected = correct_observations(
        observations, matcher.lens[None], np.zeros(len(observations), np.int64)
    )
    innovations = corrected["ray"] - normalized_points
    variances = atlas.landmarks["variance"][matched_ids]
    innovation_information = np.linalg.inv(
        corrected["covariance"][:, [[0, 1], [1, 2]]]
        + variances[:, None, None] * jacobians[:, :, None] * jacobians[:, None]
    )
    gains = variances[:, None] * np.einsum("ni,nij->nj", jacobians, innovation_information)
    chi2 = np.einsum("ni,nij,nj->n", innovations, innovation_information, innovations)
    inlier_mask = chi2 < options.keyframes.depth_filter_gate_chi2
    inlier_ids = matched_ids[inlier_mask]
    steps = np.sum(gains * innovations, axis=1)[inlier_mask]
    atlas.landmarks["log_depth"][inlier_ids] += steps.clip(
        -_MAX_LOG_DEPTH_STEP, _MAX_LOG_DEPTH_STEP
    )
    atlas.landmarks["variance"][inlier_ids] *= 1 - np.sum(gains * jacobians, axis=1)[inlier_mask]
    atlas.add_observations(neighbor_index, observations[inlier_mask])


def _cull_landmarks(atlas: Atlas, newest_index: int, options: KeyframeOptions) -> None:
    """Cull unconverged landmarks that neither of the two keyframes after their host observes."""
    host_index = newest_index - 2
    if host_index < 0:
        return
    landmarks = atlas.landmarks
    landmark_ids = atlas.keyframes[host_index].observations["landmark"]
    unconverged_ids = landmark_ids[
        (landmarks["host"][landmark_ids] == host_index)
        & (landmarks["variance"][landmark_ids] > options.converged_log_depth_sigma**2)
    ]
    observed_ids = atlas.get_observed_landmarks(np.array([newest_index - 1, newest_index]))
    landmarks["alive"][np.setdiff1d(unconverged_ids, observed_ids)] = False


def run_local_ba(atlas: Atlas, keyframe_index: int, options: KeyframeOptions) -> None:
    """Bundle-adjust the options.local_ba_keyframe_count keyframes nearest to one, in place."""
    window_size = options.local_ba_keyframe_count
    recent_step_sigmas = atlas.keyframe_states["lens_step_sigmas"][1:][-(window_size // 2) :]
    run_windowed_ba(
        atlas,
        keyframe_index,
        window_size,
        options.local_ba_iteration_count,
        options,
        estimate_lenses=bool(recent_step_sigmas.any()),
    )


def run_windowed_ba(
    atlas: Atlas,
    keyframe_index: int,
    window_size: int,
    iteration_count: int,
    options: KeyframeOptions,
    estimate_lenses: bool = False,
) -> None:
    """Bundle-adjust the window_size keyframes nearest to one, in place; the next ones are fixed."""
    state = atlas.keyframe_states[keyframe_index]
    indices, _ = atlas.find_nearest_keyframes(
        state["map"], state["pose"], window_size + options.fixed_keyframe_count
    )
    if len(indices) > 1:
        run_bundle_adjustment(
            atlas,
            indices[:window_size],
            indices[window_size:],
            iteration_count,
            options,
            estimate_lenses and not state["metric"],
        )
