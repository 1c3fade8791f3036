"""Tracking against the local map: the landmarks of the keyframes nearest to a pose."""

from dataclasses import dataclass

import numpy as np

from endo_nav.config.options.tracking import DEFAULT_TRACKING_OPTIONS, TrackingOptions
from endo_nav.geometry.lens import distort_point
from endo_nav.geometry.transforms import invert_transform
from endo_nav.runtime.arrays import Array, subsample_uniformly
from endo_nav.runtime.jit import jit_with_gil
from endo_nav.tracking.atlas import Atlas
from endo_nav.tracking.band_pass import BandPassImage
from endo_nav.tracking.optical_flow import track_pixels
from endo_nav.tracking.patch_alignment import OUT_OF_VIEW
from endo_nav.tracking.patch_matcher import PatchMatcher, make_observations
from endo_nav.tracking.pose_optimizer import (
    MIN_OBSERVATION_COUNT,
    PoseEstimate,
    optimize_pose,
)


@dataclass(frozen=True)
class LocalMapMatch:
    """A pose estimate, with the landmarks that were searched for to obtain it."""

    pose_estimate: PoseEstimate
    visible_landmark_ids: Array  # Those predicted to be in view, whether or not they matched.
    observations: Array  # All matches, outliers included.

    @property
    def inlier_count(self) -> int:
        return self.pose_estimate.inlier_count

    @property
    def inlier_ratio(self) -> float:
        return self.inlier_count / len(self.visible_landmark_ids)

    def meets_thresholds(
        self, min_inlier_count: int, min_inlier_ratio: float, max_relative_position_sigma: float
    ) -> bool:
        return (
            self.inlier_count >= min_inlier_count
            and self.inlier_ratio >= min_inlier_ratio
            and self.pose_estimate.relative_position_sigma < max_relative_position_sigma
        )


def get_local_map_landmarks(
    atlas: Atlas,
    map_id: int,
    T_map_camera: Array,
    options: TrackingOptions = DEFAULT_TRACKING_OPTIONS,
) -> Array:
    """Return the IDs of the landmarks that the keyframes nearest to T_map_camera observe."""
    keyframe_indices, _ = atlas.find_nearest_keyframes(
        map_id, T_map_camera, options.local_map_keyframe_count
    )
    return atlas.get_observed_landmarks(keyframe_indices)


def track_local_map(
    atlas: Atlas,
    landmark_ids: Array,
    matcher: PatchMatcher,
    initial_guess: Array,
    options: TrackingOptions = DEFAULT_TRACKING_OPTIONS,
) -> LocalMapMatch | None:
    """Match the landmarks near their projections at initial_guess, then optimize T_map_camera."""
    landmark_ids = subsample_uniformly(landmark_ids, options.max_landmark_count)
    observations, correlations = matcher.search_by_projection(atlas, landmark_ids, initial_guess)
    pose_estimate = optimize_pose(atlas, observations, initial_guess, matcher.lens, options)
    if pose_estimate is None:
        return None
    return LocalMapMatch(pose_estimate, landmark_ids[correlations != OUT_OF_VIEW], observations)


def has_confirmed_support(atlas: Atlas, match: LocalMapMatch, options: TrackingOptions) -> bool:
    """Check that the pose does not rest on landmarks that may be fixed to the lens.

    Only a map without parallax, as at its start, expects few confirmed landmarks.
    """
    variances = atlas.landmarks["variance"][match.visible_landmark_ids]
    expected_count = int(np.count_nonzero(variances < options.confirmed_log_depth_sigma**2))
    min_count = max(MIN_OBSERVATION_COUNT, options.min_inlier_ratio * expected_count)
    return (
        expected_count < options.min_expected_confirmed_count
        or match.pose_estimate.confirmed_count >= min_count
    )


@jit_with_gil
def _project_points(
    points: Array, T: Array, lens: Array, intrinsics: tuple[float, float, float], size: int
) -> tuple[Array, Array]:
    """Return the pixels of (n, 3) map points at the T_camera_map T, and those in view."""
    focal, cx, cy = intrinsics
    pixels = np.empty((len(points), 2))
    visible_mask = np.empty(len(points), np.bool_)
    camera_points = points @ T[:3, :3].T.copy() + T[:3, 3]
    for n in range(len(points)):
        depth = camera_points[n, 2]
        x, y = distort_point(camera_points[n, 0] / depth, camera_points[n, 1] / depth, lens)
        u = pixels[n, 0] = focal * x + cx
        v = pixels[n, 1] = focal * y + cy
        visible_mask[n] = depth > 0 and 0 <= u <= size - 1 and 0 <= v <= size - 1
    return pixels, visible_mask


def predict_pose_from_flow(
    atlas: Atlas,
    landmark_ids: Array,
    previous_image: BandPassImage,
    previous_pose: Array,
    image: BandPassImage,
    initial_guess: Array,
    lens: Array,
    options: TrackingOptions,
) -> Array:
    """Predict T_map_camera of image from the landmarks' optical flow since previous_image.

    Pyramidal Lucas-Kanade at half resolution converges from further away than patch alignment.
    Returns initial_guess if too few landmarks are tracked.
    """
    landmark_ids = subsample_uniformly(landmark_ids, options.flow_landmark_count)
    previous_camera = previous_image.camera.resize_to(len(previous_image.half_resolution))
    camera = image.camera.resize_to(len(image.half_resolution))
    points = atlas.compute_landmark_positions(atlas.landmarks.take(landmark_ids))
    previous_pixels, previous_mask = _project_points(
        points, invert_transform(previous_pose), lens, previous_camera.intrinsics, camera.size
    )
    predicted_pixels, visible_mask = _project_points(
        points, invert_transform(initial_guess), lens, camera.intrinsics, camera.size
    )
    indices = (previous_mask & visible_mask).nonzero()[0]
    if len(indices) < MIN_OBSERVATION_COUNT:
        return initial_guess
    pixels, tracked_mask = track_pixels(
        previous_image.half_resolution,
        image.half_resolution,
        previous_pixels.take(indices, 0),
        predicted_pixels.take(indices, 0),
    )
    observations = make_observations(
        landmark_ids[indices[tracked_mask]],
        pixels.compress(tracked_mask, 0),
        (options.flow_sigma_px / 2) ** 2,
        camera,
    )
    pose_estimate = optimize_pose(atlas, observations, initial_guess, lens, options)
    return initial_guess if pose_estimate is None else pose_estimate.pose
