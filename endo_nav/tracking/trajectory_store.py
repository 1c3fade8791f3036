"""The pose of every tracked frame, both as published online and after later optimization."""

from collections import deque
from dataclasses import dataclass, field, replace

import numpy as np

from endo_nav.config.options.tracking import TrackingOptions
from endo_nav.geometry.transforms import get_scale, remove_scale
from endo_nav.runtime.arrays import Array, subsample_uniformly
from endo_nav.tracking.atlas import Atlas
from endo_nav.tracking.keyframe_culling import renumber_observations
from endo_nav.tracking.pose_optimizer import PoseEstimate, optimize_pose

# Stored in map.sqlite and converted by field position: renaming or reordering needs a migration.
FRAME_RECORD = np.dtype(
    [
        ("stamp_ns", "i8"),
        ("live", "f8", (4, 4)),  # T_map_camera as it was published.
        ("live_map", "i4"),  # The map ID of that pose.
        ("anchor", "i4"),  # ID of the reference keyframe; see Atlas.locate_keyframes.
        ("relative", "f8", (4, 4)),  # The pose relative to that keyframe's get_sim3_pose.
        ("relative_target_sigma", "f8"),  # See PoseEstimate.
        ("tracking_axis_sigma", "f8"),  # In radians: the frame's own, and the drift.
    ],
    align=True,
)
# These bound the memory of the observations that are kept for refine_frame_poses. Older records
# never change.
MAX_PENDING_FRAMES = 1000
_MAX_OBSERVATIONS_PER_FRAME = 400


@dataclass(frozen=True)
class Trajectory:
    stamps_ns: Array  # (n,)
    poses: Array  # (n, 4, 4) T_map_camera.
    # Only an optimized trajectory has these. Both are (n,), in map units; the depths are those
    # of the reference keyframes.
    median_depths: Array = field(default_factory=lambda: np.zeros(0))
    target_sigmas: Array = field(default_factory=lambda: np.zeros(0))
    # RMS errors of the optical axes in radians, from the calibration and from tracking.
    axis_sigmas: Array | float = 0.0
    drift_sigmas: Array | float = 0.0


@dataclass(frozen=True)
class _PendingFrame:
    record_index: int
    observations: Array
    lens_keyframe_id: int  # The newest keyframe at the time; later lens estimates apply through it.
    lens_offset: Array  # The frame's lens minus that keyframe's.


class TrajectoryStore:
    """Stores each frame relative to a reference keyframe, so that it follows map corrections.

    Recent frames also keep their observations, and are optimized once more against a later map.
    """

    def __init__(self, records: Array | None = None) -> None:
        self._records = np.zeros(0, FRAME_RECORD) if records is None else records
        self._record_count = len(self._records)
        self._pending_frames: deque[_PendingFrame] = deque()

    @property
    def records(self) -> Array:
        return self._records[: self._record_count]

    def add_frame(
        self,
        atlas: Atlas,
        stamp_ns: int,
        reference_keyframe: int,
        pose_estimate: PoseEstimate,
        lens: Array,
        drift_sigma: float,
        options: TrackingOptions,
    ) -> None:
        index = self._record_count
        if index == len(self._records):
            spare_records = np.zeros(index + 256, FRAME_RECORD)
            self._records = np.concatenate([self._records, spare_records], dtype=FRAME_RECORD)
        self._records[index] = (
            stamp_ns,
            pose_estimate.pose,
            atlas.keyframe_states["map"][reference_keyframe],
            atlas.keyframe_ids[reference_keyframe],
            np.linalg.solve(atlas.get_sim3_pose(reference_keyframe), pose_estimate.pose),
            pose_estimate.relative_target_sigma,
            np.sqrt(pose_estimate.axis_variance + drift_sigma**2),
        )
        observations = subsample_uniformly(pose_estimate.observations, _MAX_OBSERVATIONS_PER_FRAME)
        lens_offset = lens - atlas.keyframe_states["lens"][-1]
        self._pending_frames.append(
            _PendingFrame(index, observations, atlas.created_keyframe_count - 1, lens_offset)
        )
        self._record_count += 1
        self.refine_frame_poses(atlas, options, MAX_PENDING_FRAMES)

    def renumber_landmarks(self, new_landmark_ids: Array) -> None:
        """Follow keyframe culling; see remove_keyframes."""
        self._pending_frames = deque(
            replace(frame, observations=renumber_observations(frame.observations, new_landmark_ids))
            for frame in self._pending_frames
        )

    def refine_frame_poses(
        self, atlas: Atlas, options: TrackingOptions, max_pending_count: int = 0
    ) -> None:
        """Optimize the oldest pending frames against atlas until max_pending_count remain."""
        while len(self._pending_frames) > max_pending_count:
            frame = self._pending_frames.popleft()
            index = frame.record_index
            keyframe_ids = np.array([self._records["anchor"][index], frame.lens_keyframe_id])
            indices, (reference_pose, _) = atlas.locate_keyframes(keyframe_ids)
            # A culled keyframe's parent may have another lens.
            if indices.min() < 0 or atlas.keyframe_ids[indices[1]] != frame.lens_keyframe_id:
                continue
            initial_guess = remove_scale(reference_pose @ self._records["relative"][index])
            valid_mask = atlas.landmarks["alive"][frame.observations["landmark"]]
            observations = frame.observations.compress(valid_mask)
            lens = atlas.keyframe_states["lens"][indices[1]] + frame.lens_offset
            refined = optimize_pose(atlas, observations, initial_guess, lens, options)
            if refined is not None and refined.inlier_count > len(frame.observations) / 2:
                self._records["relative"][index] = np.linalg.solve(reference_pose, refined.pose)

    def get_online_trajectory(self, map_id: int) -> Trajectory:
        """Return the poses that were published in map_id, without later corrections."""
        records = self.records
        map_mask = records["live_map"] == map_id
        return Trajectory(records["stamp_ns"][map_mask], records["live"][map_mask])

    def get_optimized_trajectory(
        self, atlas: Atlas, map_id: int, max_count: int = 2**31
    ) -> Trajectory:
        """Return at most max_count evenly spaced frames of map_id, with their poses in atlas."""
        records = subsample_uniformly(self.records, max_count)
        if len(atlas.keyframe_states) == 0:
            return Trajectory(np.zeros(0, np.int64), np.zeros((0, 4, 4)), axis_sigmas=np.zeros(0))
        # A caller on another thread may hold an atlas that is older than the records.
        indices, reference_poses = atlas.locate_keyframes(records["anchor"])
        map_mask = (indices >= 0) & (atlas.keyframe_states["map"][indices] == map_id)
        records, indices, reference_poses = (
            records[map_mask],
            indices[map_mask],
            reference_poses[map_mask],
        )
        poses = remove_scale(reference_poses @ records["relative"])
        depths = get_scale(reference_poses)
        return Trajectory(
            records["stamp_ns"],
            poses,
            depths,
            depths * records["relative_target_sigma"],
            atlas.keyframe_states["axis_sigma"][indices],
            records["tracking_axis_sigma"],
        )
