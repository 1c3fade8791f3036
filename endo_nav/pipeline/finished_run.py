"""The main map of a finished run, read from its output directory, and picks in its video."""

import logging
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np

from endo_nav.geometry.frames import SECOND_NS
from endo_nav.geometry.lens import correct_point
from endo_nav.geometry.mesh import Mesh
from endo_nav.geometry.surface_query import SurfaceQuery
from endo_nav.geometry.transforms import make_look_at_pose
from endo_nav.io.calibration import read_calibration
from endo_nav.io.markups import Markup, read_fiducials
from endo_nav.io.meshes import read_mesh
from endo_nav.io.output_directory import MAP_FILE
from endo_nav.io.picks import Pick, read_picks
from endo_nav.mapping.snapshot import take_snapshot
from endo_nav.mapping.store import load_map
from endo_nav.pipeline.run_files import SOURCE_CAMERA_FILE
from endo_nav.registration.fiducials import (
    append_other_surface,
    cluster_axial_points,
    find_candidate_points,
)
from endo_nav.runtime.arrays import Array
from endo_nav.runtime.errors import InputError
from endo_nav.tracking.atlas import find_largest_map
from endo_nav.tracking.trajectory_store import TrajectoryStore

logger = logging.getLogger(__name__)

# A pick belongs to one frame. The pose of the next one would add the camera's motion to its error.
_MAX_GAP_FRAME_INTERVALS = 0.6
# The optical axis and a cone of about one voxel around it, which is how far the mesh may misplace
# an occluding edge.
_CONE_OFFSETS = 0.03 * np.exp(2j * np.pi * np.arange(8) / 8)
_CONE_RAYS = np.r_[[[0, 0, 1]], np.c_[_CONE_OFFSETS.real, _CONE_OFFSETS.imag, np.ones(8)]]


@dataclass(frozen=True)
class PickedFiducial:
    fiducial: Markup
    pick: Pick
    view_pose: Array | None  # T_map_camera, rotated to look along the pick; None if not tracked


class FinishedRun:
    """The keyframes of `atlas` have no images and no observations."""

    def __init__(self, directory: Path) -> None:
        self.directory = directory
        self.atlas, frame_records = load_map(directory / MAP_FILE, include_keyframe_data=False)
        self.map_id = find_largest_map(self.atlas)
        self.snapshot = take_snapshot(self.atlas, self.map_id)
        self.trajectory = TrajectoryStore(frame_records).get_optimized_trajectory(
            self.atlas, self.map_id
        )
        self.times_s = self.trajectory.stamps_ns / SECOND_NS

    @cached_property
    def mesh(self) -> Mesh:
        path = self.directory / "mesh.ply"
        return read_mesh(path, is_welded=True) if path.exists() else Mesh()

    @cached_property
    def surface(self) -> SurfaceQuery:
        return SurfaceQuery(self.mesh)

    def find_pose(self, time_s: float, max_gap_s: float) -> Array | None:
        """Return T_map_camera of the tracked frame nearest to time_s, if it is within max_gap_s."""
        gaps_s = np.abs(self.times_s - time_s)
        if not gaps_s.min(initial=np.inf) < max_gap_s:
            return None
        return self.trajectory.poses[gaps_s.argmin()]

    def _get_keyframe_state(self, time_s: float) -> Array:
        """Return the KEYFRAME_STATE of the last recording's keyframe that is nearest in time."""
        keyframes = self.atlas.keyframes
        index = min(
            range(len(keyframes)),
            key=lambda index: (
                -keyframes[index].recording_index,
                abs(keyframes[index].stamp_ns / SECOND_NS - time_s),
            ),
        )
        return np.array(self.atlas.keyframe_states[index])

    def _count_calibrations(self) -> int:
        """Count those of the last recording."""
        recording_indices = np.array([frame.recording_index for frame in self.atlas.keyframes])
        states = self.atlas.keyframe_states[recording_indices == recording_indices[-1]]
        return len(np.unique(states["calibration_id"]))

    def describe_missing_pose(self, time_s: float) -> str:
        reason = f"no frame was tracked at {time_s:.3f} s"
        if len(self.times_s) == 0:
            return reason
        return f"{reason} (the poses span {self.times_s.min():.3f} to {self.times_s.max():.3f} s)"

    def find_surface_points(self, view_pose: Array) -> Array:
        """Return (k, 3) candidate points on the optical axis, from the mesh and the landmarks."""
        landmark_points = find_candidate_points(self.snapshot, view_pose)
        if len(self.mesh.faces):
            directions = _CONE_RAYS @ view_pose[:3, :3].T
            depths = self.surface.cast_rays(view_pose[:3, 3], directions)
            if (hit_mask := np.isfinite(depths)).any():
                points = view_pose[:3, 3] + directions[hit_mask] * depths[hit_mask, None]
                # Fusion thickens a ridge, which can hide tissue that the pick's frame shows.
                mesh_points = cluster_axial_points(view_pose, points)
                return append_other_surface(view_pose, mesh_points, landmark_points[:1])
        return landmark_points

    def read_picked_fiducials(
        self, landmarks_path: Path, picks_path: Path, camera_path: Path | None = None
    ) -> list[PickedFiducial]:
        """Pair picks with fiducials by label. Picks of other labels are ignored.

        camera_path is the source video's calibration; the default is the run's copy.
        """
        pairs = _pair_by_label(read_fiducials(landmarks_path), read_picks(picks_path))
        times_s = [pick.time_s for _, pick in pairs]
        if len({int(self._get_keyframe_state(time_s)["calibration_id"]) for time_s in times_s}) > 1:
            raise InputError(f"{picks_path} has picks from several scopes: use one table for each")
        if camera_path is None:
            if self._count_calibrations() > 1:
                raise InputError(
                    f"{self.directory} used {self._count_calibrations()} scopes: give --camera, "
                    "the calibration of the one that the picks were made with"
                )
            camera_path = self.directory / SOURCE_CAMERA_FILE
            if not camera_path.exists():
                raise InputError(
                    f"{self.directory} has no {SOURCE_CAMERA_FILE}: give --camera, a calibration "
                    "with the video's image size"
                )
        calibration = read_calibration(camera_path)
        intervals_s = np.abs(np.diff(self.times_s))
        max_gap_s = _MAX_GAP_FRAME_INTERVALS * np.median(intervals_s) if len(intervals_s) else 0.0
        results = []
        for fiducial, pick in pairs:
            if not (-1 < pick.u < calibration.width and -1 < pick.v < calibration.height):
                raise InputError(
                    f"{picks_path}: the pick of '{pick.label}' at ({pick.u:g}, {pick.v:g}) is "
                    f"outside the {calibration.width}x{calibration.height} image"
                )
            pose = self.find_pose(pick.time_s, max_gap_s)
            if pose is not None:
                x, y = calibration.unproject_pixels(np.array([[pick.u, pick.v]]))[0]
                x, y = correct_point(x, y, self._get_keyframe_state(pick.time_s)["lens"])
                pose = make_look_at_pose(pose[:3, 3], pose[:3, :3] @ (x, y, 1), -pose[:3, 1])
            results.append(PickedFiducial(fiducial, pick, pose))
        return results


def _pair_by_label(fiducials: Sequence[Markup], picks: Sequence[Pick]) -> list[tuple[Markup, Pick]]:
    labels = [fiducial.label.strip() for fiducial in fiducials]
    label_counts = Counter(labels)
    for pick in picks:
        if label_counts[pick.label] > 1:
            raise InputError(
                f"{label_counts[pick.label]} landmarks have the label '{pick.label}': rename them"
            )
    pairs = [(fiducials[labels.index(pick.label)], pick) for pick in picks if pick.label in labels]
    if not pairs:
        raise InputError(
            f"no pick has a landmark's label: the first pick is '{picks[0].label}', "
            f"and the first landmark is '{labels[0]}'"
        )
    unpicked_labels = sorted(set(labels) - {pick.label for pick in picks})
    if unpicked_labels:
        logger.warning(
            "%d of %d landmarks have no pick, such as %r",
            len(unpicked_labels),
            len(labels),
            unpicked_labels[0],
        )
    return pairs
