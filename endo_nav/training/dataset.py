"""Training data from a patient's video: its frames, with their tracked poses and landmarks."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

import numpy as np

from endo_nav.config.settings import Settings
from endo_nav.geometry.frames import Frame
from endo_nav.ingest.sources import open_source
from endo_nav.pipeline.frame_reader import read_source_frames
from endo_nav.pipeline.navigator import Navigator
from endo_nav.runtime.arrays import Array
from endo_nav.runtime.errors import NoResultError
from endo_nav.tracking.band_pass import compute_band_pass
from endo_nav.tracking.local_map import get_local_map_landmarks, track_local_map
from endo_nav.tracking.patch_matcher import PatchMatcher

type ProgressCallback = Callable[[str, int, int | None], None]  # stage, count and total

_MAX_TRACKED_FRAMES = 9000
_MAX_TRAINING_FRAMES = 500
_MIN_TRAINING_FRAMES = 40
_MIN_LANDMARK_COUNT = 30
_MAX_LOG_DEPTH_SIGMA = 0.08


@dataclass(frozen=True)
class TrainingFrame:
    frame: Frame
    pose: Array  # T_map_camera
    landmark_ids: Array  # (n,), ascending
    normalized_points: Array  # (n, 2) observations, as x/z and y/z
    points: Array  # (n, 3) landmark positions in the optical frame
    variance: Array  # (n,) of the landmarks' log depths


def _label_frame(navigator: Navigator, frame: Frame, initial_guess: Array) -> TrainingFrame | None:
    """Match the finished map's landmarks in frame. Return None if too few are accurate."""
    atlas = navigator.atlas
    options = navigator.settings.tracking
    image = compute_band_pass(frame, navigator.networks.augment_features, options, atlas.image_size)
    candidate_ids = get_local_map_landmarks(atlas, navigator.main_map_id, initial_guess, options)
    time_offsets_ns = [abs(keyframe.stamp_ns - frame.stamp_ns) for keyframe in atlas.keyframes]
    lens = atlas.keyframe_states["lens"][np.argmin(time_offsets_ns)].copy()
    matcher = PatchMatcher(image.full_resolution, image.camera, lens, options)
    match = track_local_map(atlas, candidate_ids, matcher, initial_guess, options)
    if match is None:
        return None
    observations = match.pose_estimate.observations
    variances = atlas.landmarks["variance"]
    observations = observations[variances[observations["landmark"]] < _MAX_LOG_DEPTH_SIGMA**2]
    if len(observations) < _MIN_LANDMARK_COUNT:
        return None
    pose = match.pose_estimate.pose
    ids = observations["landmark"]
    points = atlas.transform_landmarks_to_camera(pose, ids)
    return TrainingFrame(frame, pose, ids, observations["ray"], points, variances[ids])


def collect_training_frames(
    source: str, camera: Path | None, settings: Settings, on_progress: ProgressCallback
) -> list[TrainingFrame]:
    """Track the start of source, and return frames evenly spread over its largest map."""
    image_source = open_source(source, camera, settings)
    images = islice(image_source.images, _MAX_TRACKED_FRAMES)
    sampled_frames = []
    stride = 1
    with Navigator(settings) as navigator:
        for index, item in enumerate(read_source_frames(images, navigator.rectifier)):
            navigator.process_rectified_frame(item.frame)
            navigator.run_deferred_jobs(fuse_surface=False)
            if index % stride == 0:
                sampled_frames.append(item.frame)
            if len(sampled_frames) > _MAX_TRAINING_FRAMES:
                sampled_frames = sampled_frames[::2]
                stride *= 2
            on_progress("tracking", index, image_source.image_count)
        trajectory = navigator.finish_mapping().main_map.optimized_trajectory
        poses = dict(zip(trajectory.stamps_ns.tolist(), trajectory.poses, strict=True))
        training_frames = [
            training_frame
            for frame in sampled_frames
            if frame.stamp_ns in poses
            and (training_frame := _label_frame(navigator, frame, poses[frame.stamp_ns]))
        ]
    if len(training_frames) < _MIN_TRAINING_FRAMES:
        raise NoResultError(
            f"only {len(training_frames)} frames were tracked with {_MIN_LANDMARK_COUNT} or more "
            f"triangulated landmarks, and adaptation needs {_MIN_TRAINING_FRAMES}"
        )
    return training_frames


def compute_grid_coordinates(training_frame: TrainingFrame) -> Array:
    """Return the (n, 2) observations in coordinates that span -1..1 across the image."""
    camera = training_frame.frame.camera
    pixels = training_frame.normalized_points * camera.focal + (camera.cx + 0.5, camera.cy + 0.5)
    return np.asarray(pixels * 2 / camera.size - 1, np.float32)
