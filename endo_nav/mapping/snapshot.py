"""The part of a map that registration uses."""

from dataclasses import dataclass, replace

import numpy as np

from endo_nav.runtime.arrays import Array, subsample_uniformly
from endo_nav.tracking.atlas import Atlas

# These bound the size of the snapshot's message.
MAX_POSE_COUNT = 4000
_MAX_POINT_COUNT = 12_000
_MAX_LOG_DEPTH_SIGMA = 0.03


@dataclass(frozen=True)
class MapSnapshot:
    """Landmarks and keyframe poses, in map units."""

    map_id: int
    map_revision: int  # see Atlas.revision
    metric: bool  # whether map units are metres
    points: Array  # (n, 3)
    normals: Array  # (n, 3), pointing into the air
    sigmas: Array  # (n,) standard deviations along the ray from the host keyframe
    host_indices: Array  # (n,) rows of poses
    poses: Array  # (k, 4, 4) T_map_camera, in the order of creation
    stamps_ns: Array  # (k,)
    keyframe_count: int = 0  # of the map; poses may be a subsample

    def select_points(self, mask: Array) -> "MapSnapshot":
        return replace(
            self,
            points=self.points[mask],
            normals=self.normals[mask],
            sigmas=self.sigmas[mask],
            host_indices=self.host_indices[mask],
        )

    def select_keyframe_range(self, start: int, stop: int) -> "MapSnapshot":
        """Return poses[start:stop] and the points that they host."""
        subset = self.select_points((self.host_indices >= start) & (self.host_indices < stop))
        return replace(
            subset,
            host_indices=subset.host_indices - start,
            poses=self.poses[start:stop],
            stamps_ns=self.stamps_ns[start:stop],
            keyframe_count=len(self.poses[start:stop]),
        )


def take_snapshot(atlas: Atlas, map_id: int, max_pose_count: int = MAX_POSE_COUNT) -> MapSnapshot:
    """Return up to max_pose_count evenly spaced keyframes, and their converged landmarks."""
    all_indices = atlas.get_keyframe_indices(map_id)
    keyframe_indices = subsample_uniformly(all_indices, max_pose_count)
    states = atlas.keyframe_states
    landmarks = atlas.landmarks
    valid_mask = (
        landmarks["alive"]
        & (landmarks["variance"] < _MAX_LOG_DEPTH_SIGMA**2)
        & np.isin(landmarks["host"], keyframe_indices)
    )
    landmarks = landmarks.take(subsample_uniformly(np.flatnonzero(valid_mask), _MAX_POINT_COUNT))
    points = atlas.compute_landmark_positions(landmarks)
    host_poses = states["pose"][landmarks["host"]]
    gradients = landmarks["slope"]
    normals = np.c_[gradients, -1 - np.sum(gradients * landmarks["ray"], axis=1)]
    normals = normals / np.linalg.norm(normals, axis=1, keepdims=True)
    ranges = np.linalg.norm(points - host_poses[:, :3, 3], axis=1)
    return MapSnapshot(
        map_id=map_id,
        map_revision=atlas.revision,
        metric=bool(states["metric"][keyframe_indices].any()),
        points=points,
        normals=np.einsum("nij,nj->ni", host_poses[:, :3, :3], normals),
        sigmas=np.sqrt(landmarks["variance"]) * ranges,
        host_indices=np.searchsorted(keyframe_indices, landmarks["host"]),
        poses=states["pose"][keyframe_indices],
        stamps_ns=np.array([atlas.keyframes[i].stamp_ns for i in keyframe_indices], np.int64),
        keyframe_count=len(all_indices),
    )
