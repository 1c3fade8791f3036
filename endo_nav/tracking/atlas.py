"""The sparse maps: keyframes, the landmarks that they host, and their observations.

An atlas that another thread can read is immutable: each job modifies its own copy(). Lengths are
in map units, which are meters in a map built from sensor depth.

The record types are stored in map.sqlite and converted by field position, so renaming or
reordering a field needs a migration.
"""

from dataclasses import dataclass, field, replace

import numpy as np

from endo_nav.geometry.camera import PinholeCamera
from endo_nav.geometry.frames import SECOND_NS, DepthMap
from endo_nav.geometry.lens import LENS_ERROR_COUNT, LENS_LENGTH, correct_point
from endo_nav.geometry.transforms import (
    get_scale,
    invert_transform,
    make_similarity,
    remove_scale,
    transform_points,
)
from endo_nav.runtime.arrays import Array
from endo_nav.runtime.jit import jit_with_gil

INITIAL_MEDIAN_DEPTH = 0.01  # Of a monocular map's first keyframe; it defines the map unit.
MAX_KEYFRAME_AGE_NS = 3 * SECOND_NS  # An older keyframe may show tissue that has since changed.
_GLOBAL_DESCRIPTOR_LENGTH = 528
_MIN_IMAGE_CAPACITY = 256
_VIEW_DIRECTION_WEIGHT = 0.35  # Of the optical axes' difference, relative to baseline over depth.

# A landmark is a patch of its host keyframe's image: its direction in that keyframe is exact, and
# only its depth is estimated.
LANDMARK = np.dtype(
    [
        ("host", "i4"),  # Index of the host keyframe.
        ("alive", "?"),  # False once culled. Keyframe culling then removes the record.
        ("ray", "f4", 2),  # Image point in the host; see geometry/lens.py.
        ("slope", "f4", 2),  # Gradient of log depth with respect to the normalized point.
        ("log_depth", "f8"),
        ("variance", "f4"),  # Of log_depth.
        ("prior", "f4"),  # Predicted log depth, without the host's log_scale.
        ("prior_sigma", "f4"),
    ],
    align=True,
)
OBSERVATION = np.dtype(
    [
        ("landmark", "i4"),  # Landmark ID: an index into Atlas.landmarks.
        ("ray", "f4", 2),  # Image point in the observing camera.
        ("covariance", "f4", 3),  # (xx, xy, yy) of the normalized point.
    ],
    align=True,
)
KEYFRAME_STATE = np.dtype(
    [
        ("pose", "f8", (4, 4)),  # T_map_camera.
        ("log_scale", "f8"),  # Converts predicted depth to map units.
        ("log_reach", "f8"),  # Median predicted log depth, without log_scale.
        ("intrinsics", "f8", 3),  # (focal, cx, cy) in px.
        ("map", "i4"),  # Map ID.
        ("metric", "?"),  # Whether the depth comes from a sensor, in meters.
        ("lens", "f8", LENS_LENGTH),  # See geometry/lens.py.
        # Standard deviations of the lens errors' change since the previous keyframe, where one was
        # detected; for a calibration's first keyframe, those of its errors.
        ("lens_step_sigmas", "f8", LENS_ERROR_COUNT),
        # RMS angle between the estimated and the true optical axis, from the principal point.
        ("axis_sigma", "f8"),
        ("calibration_id", "u4"),  # See LensPrior.
        ("field_stop_offset", "f8", 2),  # See LensPrior.
    ],
    align=True,
)
# A keyframe's ID counts the keyframes that were created before it; its index changes when earlier
# ones are culled. Frames that refer to a culled keyframe follow a remaining one.
CULLED_KEYFRAME = np.dtype(
    [
        ("keyframe_id", "i4"),
        ("parent", "i4"),  # Index of the remaining keyframe; -1 if the whole map was culled.
        (
            "relative",
            "f8",
            (4, 4),
        ),  # The culled keyframe's get_sim3_pose, relative to its parent's.
    ],
    align=True,
)


@dataclass(frozen=True)
class Keyframe:
    """The data of a keyframe; its optimized variables are in Atlas.keyframe_states."""

    stamp_ns: int
    depth_map: DepthMap  # From the network or the sensor, without log_scale.
    color_image: Array  # RGB bytes on the pixel grid of depth_map.
    observations: Array  # (n,) OBSERVATION.
    descriptor_landmark_ids: Array = field(default_factory=lambda: np.zeros(0, np.int32))
    descriptors: Array = field(default_factory=lambda: np.zeros((0, 0), np.int8))  # One row an ID.
    recording_index: int = 0  # Stamps are comparable only within one recording.


@dataclass
class Atlas:
    """All maps of a run. Each keyframe belongs to one map, and a landmark to its host's map.

    band_pass_images and global_descriptors have a row for each keyframe, and spare rows that use no
    physical memory. They are append-only, and copies share them.
    """

    band_pass_images: Array  # (capacity, size, size) int8.
    global_descriptors: Array
    keyframes: list[Keyframe] = field(default_factory=list)
    keyframe_states: Array = field(default_factory=lambda: np.zeros(0, KEYFRAME_STATE))
    landmarks: Array = field(default_factory=lambda: np.zeros(0, LANDMARK))
    loop_closure_count: int = 0  # Includes map merges.
    recording_index: int = 0  # Of the recording being tracked; a resumed map continues the count.
    # By keyframe ID: the depth pixels whose tissue was removed later. Fusion writes this
    # dictionary, and all copies share it.
    carved_masks: dict[int, Array] = field(default_factory=dict)
    large_correction_count: int = 0  # Global bundle adjustments that moved the current view.
    # In ascending ID. Copies share it, so it is replaced and never modified.
    culled_keyframes: Array = field(default_factory=lambda: np.zeros(0, CULLED_KEYFRAME))

    @property
    def created_keyframe_count(self) -> int:
        """The next keyframe's ID."""
        return len(self.keyframe_states) + len(self.culled_keyframes)

    @property
    def keyframe_ids(self) -> Array:
        return np.delete(
            np.arange(self.created_keyframe_count), self.culled_keyframes["keyframe_id"]
        )

    @property
    def revision(self) -> int:
        """A number that changes whenever the map moves enough to invalidate a registration."""
        return self.loop_closure_count + self.large_correction_count

    @property
    def image_size(self) -> int:
        """The side of the band-pass images, in pixels."""
        return int(self.band_pass_images.shape[1])

    @staticmethod
    def make_empty(image_size: int) -> "Atlas":
        return Atlas(
            np.zeros((_MIN_IMAGE_CAPACITY, image_size, image_size), np.int8),
            np.zeros((_MIN_IMAGE_CAPACITY, _GLOBAL_DESCRIPTOR_LENGTH), np.float32),
        )

    def copy(self) -> "Atlas":
        return replace(
            self,
            keyframes=list(self.keyframes),
            keyframe_states=copy_records(self.keyframe_states),
            landmarks=copy_records(self.landmarks),
        )

    def reallocate_images(self, row_indices: Array) -> None:
        """Move these rows of band_pass_images and global_descriptors into new, unshared arrays."""
        capacity = max(2 * len(row_indices), _MIN_IMAGE_CAPACITY)
        self.band_pass_images = _copy_rows(self.band_pass_images, row_indices, capacity)
        self.global_descriptors = _copy_rows(self.global_descriptors, row_indices, capacity)

    def append_keyframe(self, keyframe: Keyframe, band_pass_image: Array) -> None:
        index = len(self.keyframes)
        if index == len(self.band_pass_images):
            self.reallocate_images(np.arange(index))
        self.band_pass_images[index] = band_pass_image
        self.keyframes.append(keyframe)

    def locate_keyframes(self, keyframe_ids: Array) -> tuple[Array, Array]:
        """Return the index of each keyframe, or of a culled one's parent, and its get_sim3_pose.

        The index is -1, and the pose undefined, if its map was culled or it is not created yet.
        """
        culled = self.culled_keyframes
        rows = np.searchsorted(culled["keyframe_id"], keyframe_ids)
        indices = np.where(keyframe_ids < self.created_keyframe_count, keyframe_ids - rows, -1)
        if len(culled) == 0:
            return indices, self.get_sim3_pose(indices)
        records = culled.take(rows, mode="clip")
        culled_mask = records["keyframe_id"] == keyframe_ids
        indices[culled_mask] = records["parent"][culled_mask]
        poses = self.get_sim3_pose(indices)
        poses[culled_mask] @= records["relative"][culled_mask]
        return indices, poses

    def get_camera(self, keyframe_index: int) -> PinholeCamera:
        focal, cx, cy = self.keyframe_states["intrinsics"][keyframe_index]
        return PinholeCamera(focal, cx, cy, self.image_size)

    def get_median_depth(self, keyframe_indices: int | Array) -> Array:
        """Return each keyframe's median depth, in map units."""
        log_scale = self.keyframe_states["log_scale"][keyframe_indices]
        log_median_depth = self.keyframe_states["log_reach"][keyframe_indices]
        return np.asarray(np.exp(log_scale + log_median_depth))

    def get_sim3_pose(self, keyframe_indices: int | Array) -> Array:
        """Return each keyframe's T_map_camera scaled by its median depth, (..., 4, 4).

        Data stored relative to this similarity follows the keyframe through any correction.
        """
        poses = self.keyframe_states["pose"][keyframe_indices]
        return make_similarity(poses, self.get_median_depth(keyframe_indices))

    def get_keyframe_indices(self, map_id: int) -> Array:
        return np.flatnonzero(self.keyframe_states["map"] == map_id)

    def compute_landmark_positions(self, landmarks: Array) -> Array:
        """Return the (n, 3) map positions of (n,) LANDMARK records."""
        return compute_positions(landmarks, self.keyframe_states)

    def transform_landmarks_to_camera(self, T_map_camera: Array, landmark_ids: Array) -> Array:
        """Return the (n, 3) positions of the landmarks in the camera's optical frame."""
        positions = self.compute_landmark_positions(self.landmarks.take(landmark_ids))
        return transform_points(invert_transform(T_map_camera), positions)

    def find_nearest_keyframes(
        self, map_id: int, T_map_camera: Array, max_count: int
    ) -> tuple[Array, Array]:
        """Return the indices and view distances of the nearest keyframes, in ascending distance.

        The view distance approximates the parallax in radians: the baseline over the keyframe's
        median depth, plus a term for the angle between the optical axes.
        """
        pose = np.ascontiguousarray(T_map_camera, float)
        return _find_nearest_keyframes(self.keyframe_states, int(map_id), pose, max_count)

    def get_observed_landmarks(self, keyframe_indices: Array) -> Array:
        """Return the sorted, unique IDs of the valid landmarks that the keyframes observe."""
        landmark_ids = np.concatenate(
            [self.keyframes[index].observations["landmark"] for index in keyframe_indices]
        )
        return _select_unique_valid_ids(np.sort(landmark_ids), self.landmarks)

    def set_observations(self, keyframe_index: int, observations: Array) -> None:
        keyframe = self.keyframes[keyframe_index]
        self.keyframes[keyframe_index] = replace(keyframe, observations=observations)

    def add_observations(self, keyframe_index: int, observations: Array) -> None:
        """Append the observations of landmarks that the keyframe does not observe yet."""
        existing = self.keyframes[keyframe_index].observations
        new_mask = _compute_new_observation_mask(observations, existing, len(self.landmarks))
        self.set_observations(
            keyframe_index, concatenate_records([existing, observations.compress(new_mask)])
        )

    def apply_sim3_correction(self, keyframe_indices: Array, corrections: Array) -> None:
        """Left-multiply the keyframes, and so the landmarks that they host, by similarities.

        corrections is (4, 4), or (n, 4, 4) with one similarity a keyframe.
        """
        states = self.keyframe_states
        log_scale_changes = np.zeros(len(states))
        log_scale_changes[keyframe_indices] = np.log(get_scale(corrections))
        corrected_poses = corrections @ states["pose"][keyframe_indices]
        states["pose"][keyframe_indices] = remove_scale(corrected_poses)
        states["log_scale"] += log_scale_changes
        self.landmarks["log_depth"] += log_scale_changes[self.landmarks["host"]]


@jit_with_gil
def compute_positions(landmarks: Array, keyframe_states: Array) -> Array:
    """The kernel of Atlas.compute_landmark_positions."""
    positions = np.empty((len(landmarks), 3))
    for n in range(len(landmarks)):
        landmark = landmarks[n]
        T = keyframe_states[landmark.host].pose
        depth = np.exp(landmark.log_depth)
        x, y = correct_point(
            np.float64(landmark.ray[0]),
            np.float64(landmark.ray[1]),
            keyframe_states[landmark.host].lens,
        )
        for i in range(3):
            direction = T[i, 0] * x + T[i, 1] * y + T[i, 2]
            positions[n, i] = direction * depth + T[i, 3]
    return positions


@jit_with_gil
def _find_nearest_keyframes(
    keyframe_states: Array, map_id: int, pose: Array, max_count: int
) -> tuple[Array, Array]:
    # An insertion sort, with one spare row for the candidate that drops out.
    indices = np.empty(min(max_count, len(keyframe_states)) + 1, np.int64)
    distances = np.empty(len(indices))
    count = 0
    for index in range(len(keyframe_states)):
        state = keyframe_states[index]
        if state.map != map_id:
            continue
        squared_baseline = squared_axis_difference = 0.0
        for i in range(3):
            squared_baseline += (state.pose[i, 3] - pose[i, 3]) ** 2
            squared_axis_difference += (state.pose[i, 2] - pose[i, 2]) ** 2
        distance = np.sqrt(squared_baseline) * np.exp(-state.log_scale - state.log_reach)
        distance += _VIEW_DIRECTION_WEIGHT * np.sqrt(squared_axis_difference)
        rank = count
        while rank > 0 and distances[rank - 1] > distance:
            indices[rank] = indices[rank - 1]
            distances[rank] = distances[rank - 1]
            rank -= 1
        indices[rank] = index
        distances[rank] = distance
        count = min(count + 1, max_count)
    return indices[:count], distances[:count]


@jit_with_gil
def _select_unique_valid_ids(sorted_ids: Array, landmarks: Array) -> Array:
    selected_ids = np.empty_like(sorted_ids)
    count = 0
    previous_id = -1
    for landmark_id in sorted_ids:
        selected_ids[count] = landmark_id
        count += landmarks[landmark_id].alive & (landmark_id != previous_id)
        previous_id = landmark_id
    return selected_ids[:count]


@jit_with_gil
def _compute_new_observation_mask(
    observations: Array, existing_observations: Array, landmark_count: int
) -> Array:
    unobserved_mask = np.ones(landmark_count, np.bool_)
    unobserved_mask[existing_observations["landmark"]] = False
    return unobserved_mask[observations["landmark"]]


def _copy_rows(array: Array, row_indices: Array, capacity: int) -> Array:
    result = np.zeros((capacity, *array.shape[1:]), array.dtype)
    array.take(row_indices, axis=0, out=result[: len(row_indices)], mode="clip")  # Unbuffered.
    return result


def copy_records(records: Array) -> Array:
    return concatenate_records([records])


def concatenate_records(record_arrays: list[Array]) -> Array:
    """Concatenate structured arrays as bytes; NumPy's field-by-field copy is many times slower."""
    byte_arrays = [np.ascontiguousarray(records).view(np.uint8) for records in record_arrays]
    return np.concatenate(byte_arrays).view(record_arrays[0].dtype)


def find_largest_map(atlas: Atlas) -> int:
    """Return the id of the map with the most keyframes; 0 for an empty atlas."""
    return int(np.bincount(atlas.keyframe_states["map"], minlength=1).argmax())
