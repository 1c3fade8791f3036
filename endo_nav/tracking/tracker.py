"""The path from a frame to its pose. Mapping runs in background jobs, on snapshots of the atlas."""

import logging
import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from endo_nav.config.options.tracking import DEFAULT_SLAM_OPTIONS, SlamOptions, TrackingOptions
from endo_nav.geometry.frames import SECOND_NS, Frame
from endo_nav.geometry.transforms import (
    apply_right_increment,
    convert_pose_to_rotvec,
    invert_transform,
    remove_scale,
    rotate_covariance,
)
from endo_nav.runtime.arrays import Array
from endo_nav.runtime.workers import (
    BackgroundWorker,
    Scheduler,
)
from endo_nav.tracking.atlas import OBSERVATION, Atlas
from endo_nav.tracking.band_pass import BandPassImage, compute_band_pass
from endo_nav.tracking.descriptors import DescriptorMap
from endo_nav.tracking.drift_monitor import DriftMonitor
from endo_nav.tracking.estimate import Estimate, State
from endo_nav.tracking.frame_to_model import RaycastView, align_frame_to_model
from endo_nav.tracking.keyframes import KeyframeCandidate, is_keyframe_due
from endo_nav.tracking.lens_occlusion import LensOcclusionDetector
from endo_nav.tracking.local_map import (
    LocalMapMatch,
    get_local_map_landmarks,
    has_confirmed_support,
    predict_pose_from_flow,
    track_local_map,
)
from endo_nav.tracking.local_mapping import MapUpdate, run_local_mapping
from endo_nav.tracking.loop_closing import complete_tracks, run_global_ba
from endo_nav.tracking.patch_matcher import PatchMatcher
from endo_nav.tracking.place_recognition import (
    PlaceMatch,
    rank_keyframes_by_similarity,
    recognize_place,
    rotate_frame,
    verify_geometry,
)
from endo_nav.tracking.pose_optimizer import PoseEstimate, detect_lens_change
from endo_nav.tracking.protocols import NetworkSet
from endo_nav.tracking.self_calibration import LensTracker
from endo_nav.tracking.trajectory_store import TrajectoryStore

logger = logging.getLogger(__name__)

# Successive relocalization attempts cycle through these roll angles. Each attempt tries the best
# ranked keyframes and a different few of those that follow them.
_RELOCALIZATION_ROLL_ANGLES = np.radians([0, 60, -60, 0, 120, -120, 0, 180])
_BEST_CANDIDATE_COUNT = 2
_ALTERNATE_CANDIDATE_COUNT = 4
_MAX_CANDIDATE_RANK = 26

_MAX_NEARBY_KEYFRAMES = 16
_MIN_REWIND_NS = SECOND_NS // 2  # A stamp that goes back this far restarts a looped recording.
_MAX_LENS_STEPS_PER_FRAME = 3
_MISSING_DEPTH_REASON = "the depth image is missing or holds no valid depth"


@dataclass(frozen=True)
class _TrackedFrame:
    """The state of the motion model: the last frame that had a pose."""

    stamp_ns: int
    band_pass: BandPassImage
    map_id: int
    pose: Array  # (4, 4) T_map_camera.
    velocity: Array  # (6,) translation and rotation vector per second, in the optical frame.
    landmark_ids: Array | None  # Its inliers; None for the first frame of a map.
    is_motion_smooth: bool = False  # Whether the previous velocity predicted its pose.

    def predict_pose(self, stamp_ns: int, options: TrackingOptions) -> Array:
        """Extrapolate T_map_camera at constant velocity."""
        elapsed_s = min(max((stamp_ns - self.stamp_ns) / SECOND_NS, 0), options.max_extrapolation_s)
        return apply_right_increment(self.pose, self.velocity * elapsed_s)


class Tracker:
    """Estimates each frame's pose, and schedules local mapping and global bundle adjustment.

    scheduler decides at which frame a job's result is applied. New maps get IDs from first_map_id
    upward.
    """

    def __init__(
        self,
        networks: NetworkSet,
        atlas: Atlas,
        trajectory_store: TrajectoryStore,
        scheduler: Scheduler,
        first_map_id: int = 0,
        options: SlamOptions = DEFAULT_SLAM_OPTIONS,
    ) -> None:
        self.atlas = atlas
        self.trajectory_store = trajectory_store
        self.raycast_view: RaycastView | None = None  # Set by the caller to enable ICP.
        self._networks = networks
        self._first_map_id = first_map_id
        self._options = options
        self._last_stamp_ns: int | None = None
        self._drift_monitors: dict[int, DriftMonitor] = defaultdict(DriftMonitor)  # By map ID.
        self._occlusion_detector = LensOcclusionDetector(options.tracking)
        self._lens_tracker = LensTracker(atlas.keyframe_states, options.keyframes)
        self._mapping_worker: BackgroundWorker[MapUpdate] = scheduler.create_worker(
            "keyframes", niceness=1
        )
        self._global_ba_worker: BackgroundWorker[Atlas] = scheduler.create_worker(
            "adjustment", niceness=8
        )
        self._global_ba_result: Atlas | None = None
        self._created_count_at_global_ba = atlas.created_keyframe_count
        self._loop_count_at_global_ba = atlas.loop_closure_count
        self._last_frame: _TrackedFrame | None = None
        self._pending_frame: tuple[KeyframeCandidate, PoseEstimate] | None = None
        self._atlas_without_tentative_map: Atlas | None = None
        self._relocalization_attempt_count = 0
        self._last_status: tuple[State, int] | None = None  # With the map ID; for logging.

    @property
    def confirmed_atlas(self) -> Atlas:
        """The atlas without a tentative map, against which no frame has been tracked yet."""
        return self._atlas_without_tentative_map or self.atlas

    @property
    def next_map_id(self) -> int:
        max_atlas_id = self.atlas.keyframe_states["map"].max(initial=self._first_map_id - 1)
        max_published_id = self.trajectory_store.records["live_map"].max(initial=-1)
        return int(max(max_atlas_id, max_published_id)) + 1

    def track_frame(self, frame: Frame) -> Estimate:
        """Return the estimate of the next frame."""
        self.commit_tracked_frame()
        self._apply_map_update(self._mapping_worker.poll_result())
        self._global_ba_result = self._global_ba_worker.poll_result() or self._global_ba_result
        estimate = self._estimate_pose(frame)
        status = (estimate.state, estimate.map_id)
        logger.log(
            logging.DEBUG if status == self._last_status else logging.INFO,
            "Tracking state %s: stamp_ns=%d map_id=%d inlier_count=%d%s",
            estimate.state,
            estimate.stamp_ns,
            estimate.map_id,
            estimate.inlier_count,
            f" ({estimate.reason})" if estimate.reason else "",
        )
        self._last_status = status
        return estimate

    def commit_tracked_frame(self) -> None:
        """Store the last tracked frame, and start local mapping if a keyframe is due.

        Call it after publishing the pose; otherwise the next track_frame does.
        """
        if self._pending_frame is None:
            return
        candidate, pose_estimate = self._pending_frame
        self._pending_frame = None
        options = self._options.keyframes
        indices, distances = self.atlas.find_nearest_keyframes(
            candidate.map_id, pose_estimate.pose, _MAX_NEARBY_KEYFRAMES
        )
        drift_monitor = self._drift_monitors[candidate.map_id]
        self.trajectory_store.add_frame(
            self.atlas,
            candidate.frame.stamp_ns,
            indices[0],
            pose_estimate,
            candidate.lens,
            drift_monitor.axis_sigma,
            self._options.tracking,
        )
        nearby_keyframes = indices[distances < options.max_view_distance_rad]
        is_keyframe = self._mapping_worker.is_idle and is_keyframe_due(
            self.atlas, nearby_keyframes, candidate, options
        )
        # A map's first keyframes are uncertain only because it has no parallax yet.
        if is_keyframe and len(indices) >= options.local_ba_keyframe_count:
            drift_monitor.add_keyframe(pose_estimate)
        if is_keyframe:
            self._start_local_mapping(candidate, options.local_mapping_delay_frames)

    def finish_mapping(self) -> None:
        """Wait for the background jobs, then optimize every map and every frame's pose."""
        self.commit_tracked_frame()
        self._apply_map_update(self._mapping_worker.wait_for_result())
        self._global_ba_worker.wait_for_result()
        self._global_ba_result = None
        self._discard_tentative_map()
        self._run_final_ba(self._options.loop_closing.final_ba_iteration_count)
        if self.atlas.keyframe_states["lens"][:, 1:].any():
            # The corrected lens matches landmarks that the previous estimate rejected.
            self._run_final_ba(self._options.loop_closing.global_ba_iteration_count)
        self.trajectory_store.refine_frame_poses(self.atlas, self._options.tracking)

    def close(self) -> None:
        self._mapping_worker.close()
        self._global_ba_worker.close()

    def _run_final_ba(self, iteration_count: int) -> None:
        options = self._options.loop_closing
        self.atlas = complete_tracks(self.atlas, self._options)
        for map_id in np.unique(self.atlas.keyframe_states["map"]):
            indices = self.atlas.get_keyframe_indices(map_id)
            for index in indices[:: -options.final_ba_keyframe_stride]:
                self.atlas = run_global_ba(self.atlas, index, iteration_count, self._options)

    def _estimate_pose(self, frame: Frame) -> Estimate:
        options = self._options.tracking
        if invalid_reason := self._validate_stamp(frame.stamp_ns) or frame.invalid_reason:
            return self._reject_frame(frame, invalid_reason)
        self._lens_tracker.update_prior(frame.lens_prior)
        clear_frame = frame
        if frame.sensor_depth is None:
            clear_frame = replace(frame, mask=self._occlusion_detector.compute_clear_mask(frame))
        band_pass = compute_band_pass(
            clear_frame, self._networks.augment_features, options, self.atlas.image_size
        )
        if band_pass.valid_pixel_ratio < options.min_valid_pixel_ratio:
            return self._reject_frame(frame, "the image is dark or overexposed")
        if self._last_frame is None and _is_sensor_depth_missing(frame):
            return self._make_poseless_estimate(frame, State.INITIALIZING, _MISSING_DEPTH_REASON)
        if self._atlas_without_tentative_map is not None and not self._mapping_worker.is_idle:
            reason = "creating the first keyframe"
            return self._make_poseless_estimate(frame, State.INITIALIZING, reason)

        matcher = PatchMatcher(
            band_pass.full_resolution, band_pass.camera, self._lens_tracker.lens, options
        )
        while (last_frame := self._last_frame) is not None:
            match = self._track_with_motion_model(last_frame, frame, band_pass, matcher)
            feature_estimate = match.pose_estimate if match else None
            if pose_estimate := self._refine_with_icp(last_frame, frame, feature_estimate):
                return self._accept_pose(frame, band_pass, last_frame.map_id, pose_estimate)
            if self._mapping_worker.is_idle:
                break
            # After fast motion, the view may overlap only the keyframe that is being inserted.
            self._apply_map_update(self._mapping_worker.wait_for_result())
            matcher.lens = self._lens_tracker.lens
        return self._relocalize_frame(frame, band_pass, matcher)

    def _validate_stamp(self, stamp_ns: int) -> str:
        """Return why stamp_ns is invalid, or record it and return an empty string."""
        last_stamp_ns = self._last_stamp_ns
        if last_stamp_ns is not None and 0 <= last_stamp_ns - stamp_ns < _MIN_REWIND_NS:
            return "the frame's stamp repeats or goes backwards"
        self._last_stamp_ns = stamp_ns
        return ""

    def _reject_frame(self, frame: Frame, reason: str) -> Estimate:
        # The next valid frames get a full series of relocalization attempts before a new map.
        self._relocalization_attempt_count = 0
        return self._make_poseless_estimate(frame, State.LOST, reason)

    def _make_poseless_estimate(self, frame: Frame, state: State, reason: str) -> Estimate:
        map_id = self._last_frame.map_id if self._last_frame else 0
        if not frame.invalid_reason and (
            occlusion := self._occlusion_detector.describe_occlusion()
        ):
            reason = f"{occlusion} ({reason})"
        return Estimate(frame.stamp_ns, state, reason, map_id)

    def _is_motion_model_valid(self, last_frame: _TrackedFrame, stamp_ns: int) -> bool:
        max_interval_ns = self._options.tracking.max_prediction_interval_s * SECOND_NS
        return 0 < stamp_ns - last_frame.stamp_ns < max_interval_ns

    def _is_track_continuous(self, last_frame: _TrackedFrame, stamp_ns: int) -> bool:
        """Check that last_frame is recent, and that no relocalization was attempted since."""
        return self._relocalization_attempt_count == 0 and self._is_motion_model_valid(
            last_frame, stamp_ns
        )

    def _track_with_motion_model(
        self,
        last_frame: _TrackedFrame,
        frame: Frame,
        band_pass: BandPassImage,
        matcher: PatchMatcher,
    ) -> LocalMapMatch | None:
        """Track the local map from the optical flow and constant velocity predictions."""
        stamp_ns = frame.stamp_ns
        atlas = self.atlas
        options = self._options.tracking
        if last_frame.map_id not in atlas.keyframe_states["map"]:
            return None
        landmark_ids = get_local_map_landmarks(atlas, last_frame.map_id, last_frame.pose, options)
        previous_ids = landmark_ids if last_frame.landmark_ids is None else last_frame.landmark_ids
        constant_velocity_pose = last_frame.predict_pose(stamp_ns, options)
        predict_flow_pose = partial(
            predict_pose_from_flow,
            atlas,
            previous_ids,
            last_frame.band_pass,
            last_frame.pose,
            band_pass,
            constant_velocity_pose,
            matcher.lens,
            options,
        )
        is_new_map = last_frame.landmark_ids is None
        if not is_new_map and not self._is_motion_model_valid(last_frame, stamp_ns):
            return verify_geometry(atlas, landmark_ids, matcher, predict_flow_pose(), self._options)

        best_match: LocalMapMatch | None = None

        def generate_initial_guesses() -> Iterator[Array]:
            if last_frame.is_motion_smooth:
                yield constant_velocity_pose
            yield predict_flow_pose()
            if best_match is not None:
                yield best_match.pose_estimate.pose
            if not last_frame.is_motion_smooth:
                yield constant_velocity_pose  # A moving instrument can bias the optical flow.

        for initial_guess in generate_initial_guesses():
            match = track_local_map(atlas, landmark_ids, matcher, initial_guess, options)
            if match and (best_match is None or match.inlier_count > best_match.inlier_count):
                best_match = match
            sufficient_count = options.early_exit_inlier_ratio * len(previous_ids)
            if best_match and best_match.inlier_count > sufficient_count:
                break
        if best_match is None:
            return None
        is_metric = atlas.keyframe_states["metric"][-1]
        if not is_metric and self._lens_tracker.is_check_due(frame.lens_prior):
            best_match = self._follow_lens_change(best_match, landmark_ids, matcher)
        logger.debug(
            "Local map: landmark_count=%d visible_count=%d inlier_count=%d",
            len(landmark_ids),
            len(best_match.visible_landmark_ids),
            best_match.inlier_count,
        )
        is_reliable = best_match.meets_thresholds(
            options.min_inlier_count, options.min_inlier_ratio, options.max_relative_position_sigma
        )
        if is_reliable and has_confirmed_support(atlas, best_match, options):
            return best_match
        return None

    def _follow_lens_change(
        self, match: LocalMapMatch, landmark_ids: Array, matcher: PatchMatcher
    ) -> LocalMapMatch:
        """Return match, or a better one after a zoom or a shift of the principal point."""
        options = self._options.tracking
        for _ in range(_MAX_LENS_STEPS_PER_FRAME):
            change = detect_lens_change(
                self.atlas, match.observations, match.pose_estimate.pose, matcher.lens, options
            )
            if change is None:
                break
            matcher.lens, pose = change
            new_match = track_local_map(self.atlas, landmark_ids, matcher, pose, options)
            if new_match is None or new_match.inlier_count < max(
                match.inlier_count, options.min_lens_inlier_count
            ):
                matcher.lens = self._lens_tracker.lens
                break
            self._lens_tracker.set_changed_lens(matcher.lens)
            match = new_match
        return match

    def _refine_with_icp(
        self, last_frame: _TrackedFrame, frame: Frame, feature_estimate: PoseEstimate | None
    ) -> PoseEstimate | None:
        """Refine or replace feature_estimate with sensor depth; predicted depth is too inexact."""
        view = self.raycast_view
        if frame.sensor_depth is None or view is None or view.map_id != last_frame.map_id:
            return feature_estimate
        if feature_estimate is None and not self._is_track_continuous(last_frame, frame.stamp_ns):
            return None
        options = self._options.tracking
        pose_estimate = align_frame_to_model(
            view, frame.sensor_depth, last_frame.pose, feature_estimate, options
        )
        if pose_estimate is None or feature_estimate is not None:
            return pose_estimate
        is_reliable = pose_estimate.relative_position_sigma < options.max_icp_relative_sigma
        return pose_estimate if is_reliable else None

    def _accept_pose(
        self, frame: Frame, band_pass: BandPassImage, map_id: int, pose_estimate: PoseEstimate
    ) -> Estimate:
        """Update the motion model, confirm a tentative map and queue the frame for commit."""
        pose = pose_estimate.pose
        observations = pose_estimate.observations
        last_frame = self._last_frame
        velocity = np.zeros(6)
        is_motion_smooth = False
        is_continuous = False
        if (
            last_frame is not None
            and last_frame.map_id == map_id
            and self._is_track_continuous(last_frame, frame.stamp_ns)
        ):
            is_continuous = True
            motion = convert_pose_to_rotvec(invert_transform(last_frame.pose) @ pose)
            elapsed_s = (frame.stamp_ns - last_frame.stamp_ns) / SECOND_NS
            velocity = motion / elapsed_s
            error = motion - last_frame.velocity * elapsed_s
            error[:3] /= pose_estimate.median_depth
            error_px = math.hypot(*error) * band_pass.camera.focal
            is_motion_smooth = error_px < self._options.tracking.max_smooth_motion_error_px
        drift_monitor = self._drift_monitors[map_id]
        drift_monitor.add_frame(frame.stamp_ns, pose_estimate, is_continuous)
        self._last_frame = _TrackedFrame(
            frame.stamp_ns,
            band_pass,
            map_id,
            pose,
            velocity,
            observations["landmark"],
            is_motion_smooth,
        )
        self._atlas_without_tentative_map = None
        self._relocalization_attempt_count = 0
        candidate = self._make_candidate(frame, band_pass, map_id, pose, observations)
        self._pending_frame = (candidate, pose_estimate)
        keyframe_indices = self.atlas.get_keyframe_indices(map_id)
        warning = self._occlusion_detector.describe_occlusion()
        if _is_sensor_depth_missing(frame):
            warning = _MISSING_DEPTH_REASON
        return Estimate(
            frame.stamp_ns,
            State.TRACKING,
            warning,
            map_id,
            pose,
            rotate_covariance(pose, pose_estimate.covariance),
            pose_estimate.inlier_count,
            pose_estimate.median_depth,
            bool(self.atlas.keyframe_states["metric"][keyframe_indices].any()),
            candidate.lens[1:] + (*frame.lens_prior.field_stop_motion, 0),
            float(self.atlas.keyframe_states["axis_sigma"][-1]),
            drift_monitor.axis_sigma,
        )

    def _make_candidate(
        self, frame: Frame, band_pass: BandPassImage, map_id: int, pose: Array, observations: Array
    ) -> KeyframeCandidate:
        step_sigmas = self._lens_tracker.get_step_sigmas(self.atlas.keyframe_states)
        return KeyframeCandidate(
            frame, band_pass, map_id, pose, observations, self._lens_tracker.lens, step_sigmas
        )

    def _relocalize_frame(
        self, frame: Frame, band_pass: BandPassImage, matcher: PatchMatcher
    ) -> Estimate:
        """Search all maps for the frame; after repeated failures, start a tentative map."""
        self._apply_map_update(self._mapping_worker.wait_for_result())
        self._discard_tentative_map()
        atlas = self.atlas
        matcher.lens = self._lens_tracker.lens
        self._relocalization_attempt_count += 1
        if match := self._search_keyframes(frame, matcher):
            map_id = int(atlas.keyframe_states["map"][match.keyframe_index])
            return self._accept_pose(frame, band_pass, map_id, match.local_map_match.pose_estimate)
        max_attempt_count = self._options.tracking.relocalization_attempt_count
        if atlas.keyframes and self._relocalization_attempt_count % max_attempt_count:
            return self._make_poseless_estimate(frame, State.LOST, "the view matches no keyframe")

        map_id = self.next_map_id
        self._atlas_without_tentative_map = atlas
        self._last_frame = _TrackedFrame(
            frame.stamp_ns, band_pass, map_id, np.eye(4), np.zeros(6), None
        )
        candidate = self._make_candidate(
            frame, band_pass, map_id, np.eye(4), np.zeros(0, OBSERVATION)
        )
        self._start_local_mapping(candidate, delay_frames=1)
        return self._make_poseless_estimate(frame, State.INITIALIZING, "starting a new map")

    def _search_keyframes(self, frame: Frame, matcher: PatchMatcher) -> PlaceMatch | None:
        """Run place recognition with the current attempt's roll angle and candidates."""
        extract_descriptors = self._networks.extract_descriptors
        if not self.atlas.keyframes or extract_descriptors is None:
            return None
        cycle_index, angle_index = divmod(
            self._relocalization_attempt_count - 1, len(_RELOCALIZATION_ROLL_ANGLES)
        )
        roll_angle = _RELOCALIZATION_ROLL_ANGLES[angle_index]
        descriptor_image = extract_descriptors(rotate_frame(frame, roll_angle))
        descriptor_map = DescriptorMap(descriptor_image, frame.camera)
        ranked_keyframes = rank_keyframes_by_similarity(self.atlas, descriptor_map)
        alternates = np.roll(
            ranked_keyframes[_BEST_CANDIDATE_COUNT:_MAX_CANDIDATE_RANK],
            -_ALTERNATE_CANDIDATE_COUNT * (cycle_index + angle_index // 3),
        )
        candidates = np.r_[
            ranked_keyframes[:_BEST_CANDIDATE_COUNT], alternates[:_ALTERNATE_CANDIDATE_COUNT]
        ]
        return recognize_place(
            self.atlas, candidates, descriptor_map, matcher, roll_angle, self._options
        )

    def _discard_tentative_map(self) -> None:
        """Drop a first keyframe against which no frame was tracked: it was noise or blur."""
        if self._atlas_without_tentative_map is not None:
            self.atlas = self._atlas_without_tentative_map
            self._atlas_without_tentative_map = None
            self._last_frame = None

    def _start_local_mapping(self, candidate: KeyframeCandidate, delay_frames: int) -> None:
        # A tentative map may be discarded, and would take the result and the lens's steps with it.
        is_tentative = self._atlas_without_tentative_map is not None
        global_ba_result = None if is_tentative else self._global_ba_result
        if not is_tentative:
            self._global_ba_result = None
            self._lens_tracker.reset_step_sigmas()
        job = partial(
            run_local_mapping,
            self.atlas,
            global_ba_result,
            candidate,
            self._networks,
            self._options,
        )
        self._mapping_worker.submit_job(job, delay_frames)

    def _apply_map_update(self, update: MapUpdate | None) -> None:
        """Switch to the updated atlas, and move the motion model into it."""
        if update is None:
            return
        self.atlas = update.atlas
        if update.new_landmark_ids is not None:
            self._renumber_landmarks(update.new_landmark_ids)
        if update.calibration_id == self._lens_tracker.calibration_id:
            self._lens_tracker.lens = self._lens_tracker.lens + update.lens_correction
        if (last_frame := self._last_frame) is not None:
            # The landmarks of a merged map keep their drift.
            self._drift_monitors[update.map_id] = max(
                (self._drift_monitors[map_id] for map_id in (last_frame.map_id, update.map_id)),
                key=lambda monitor: monitor.axis_sigma,
            )
            sim3_pose = update.correction @ last_frame.pose
            scale = np.linalg.norm(sim3_pose[:3, 0])
            self._last_frame = replace(
                last_frame,
                map_id=update.map_id,
                pose=remove_scale(sim3_pose),
                velocity=last_frame.velocity * np.repeat([scale, 1], 3),
            )
        self._start_global_ba_if_due()

    def _renumber_landmarks(self, new_landmark_ids: Array) -> None:
        self.trajectory_store.renumber_landmarks(new_landmark_ids)
        if self._last_frame is not None and self._last_frame.landmark_ids is not None:
            landmark_ids = new_landmark_ids[self._last_frame.landmark_ids]
            self._last_frame = replace(
                self._last_frame, landmark_ids=landmark_ids[landmark_ids >= 0]
            )

    def _start_global_ba_if_due(self) -> None:
        """Start it after a loop closure, or when the atlas has grown enough since the last one."""
        options = self._options.loop_closing
        keyframe_count = len(self.atlas.keyframes)
        min_new_count = max(
            options.global_ba_min_new_keyframe_count,
            int(options.global_ba_min_new_keyframe_ratio * keyframe_count),
        )
        is_due = (
            self.atlas.loop_closure_count != self._loop_count_at_global_ba
            or self.atlas.created_keyframe_count - self._created_count_at_global_ba >= min_new_count
        )
        if (
            is_due
            and self._global_ba_worker.is_idle
            and self._global_ba_result is None
            and self._atlas_without_tentative_map is None
        ):
            self._created_count_at_global_ba = self.atlas.created_keyframe_count
            self._loop_count_at_global_ba = self.atlas.loop_closure_count
            job = partial(
                run_global_ba,
                self.atlas,
                keyframe_count - 1,
                options.global_ba_iteration_count,
                self._options,
            )
            # The job's duration grows with the map.
            delay_frames = min(options.global_ba_delay_frames, keyframe_count // 2 + 1)
            self._global_ba_worker.submit_job(job, delay_frames)


def _is_sensor_depth_missing(frame: Frame) -> bool:
    return frame.sensor_depth is not None and not frame.sensor_depth.depth.any()
