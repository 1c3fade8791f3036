"""Tool detection with the pose network, without an initial pose."""

from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

import cv2
import numpy as np

from endo_nav.geometry.camera import PinholeCamera
from endo_nav.geometry.frames import SECOND_NS
from endo_nav.geometry.transforms import transform_points
from endo_nav.ingest.raw_image import MIN_SIDE_PX
from endo_nav.networks.constants import BANK_COUNT, CLIP_FRAMES, PX_PER_M, RECURRENT_STATES
from endo_nav.networks.pose_inference import CameraArrays, PoseModel
from endo_nav.networks.runners import convert_image_to_input
from endo_nav.runtime.arrays import Array
from endo_nav.tools.camera_view import CameraView, ProjectionTable
from endo_nav.tools.pose_pyramid import (
    LOCAL_BEAM_WIDTHS,
    WORKSPACE_BEAM_WIDTHS,
    BeamWidths,
    PoseDistribution,
    SearchVolume,
    search_pose_pyramid,
)
from endo_nav.tools.tool_model import ToolModel

_SEARCH_RADIUS_RATIO = 0.65  # of the mean distance from the cameras to the workspace center
_MAX_SEARCH_RADIUS_M = 0.6
_DEFAULT_WORKING_DISTANCE_M = 0.7
_MAX_INPUT_SIDE_PX = 640
_LOCAL_INPUT_SIDE_PX = 192  # 0.32 m
_LOCAL_RADIUS_M = 0.09
_RECURRENT_STATE_TIMEOUT_NS = SECOND_NS // 2


def estimate_workspace_center(camera_poses: Sequence[Array]) -> Array:
    """Return the point nearest to all optical axes, regularized to the default working distance."""
    camera_centers = np.array(camera_poses)[:, :3, 3]
    axes = np.array(camera_poses)[:, :3, 2]
    weights = np.eye(3) - 0.98 * axes[:, :, None] * axes[:, None]
    default_points = camera_centers + _DEFAULT_WORKING_DISTANCE_M * axes
    return np.asarray(
        np.linalg.solve(weights.sum(0), np.einsum("nij,nj->i", weights, default_points))
    )


class _InputRectifier:
    """Undistorts a camera's images to the magnification that the network was trained at."""

    def __init__(self, projection: ProjectionTable, distance_m: float) -> None:
        calibration = projection.calibration
        focal_px = PX_PER_M * float(np.clip(distance_m, 0.3, 2.5))
        self._scale = min(focal_px / projection.focal_length_px, 1.0)
        self.size = tuple(
            int(np.clip(side * focal_px / projection.focal_length_px, 64, _MAX_INPUT_SIDE_PX))
            // 16
            * 16
            for side in (calibration.width, calibration.height)
        )
        self.camera = PinholeCamera(focal_px, self.size[0] / 2, self.size[1] / 2, max(self.size))
        self._source_pixels = calibration.compute_rectification_map(self.camera)

    def _resample_image(self, image: Array, source_pixels: Array) -> Array:
        resized = cv2.resize(
            image, None, fx=self._scale, fy=self._scale, interpolation=cv2.INTER_AREA
        )
        map_x, map_y = cv2.split((source_pixels + 0.5) * self._scale - 0.5)
        return cv2.remap(resized, map_x, map_y, cv2.INTER_LINEAR, borderMode=cv2.BORDER_REPLICATE)

    def rectify_image(self, image: Array) -> Array:
        return self._resample_image(image, self._source_pixels[: self.size[1], : self.size[0]])

    def rectify_region(self, image: Array, corner: Array, size: Array) -> Array:
        """Return the part of the rectified image from corner (x, y), of size (width, height)."""
        pixels = self._source_pixels[corner[1] :, corner[0] :][: size[1], : size[0]]
        x, y, width, height = cv2.boundingRect(pixels.reshape(-1, 2))
        image_size = np.array(image.shape[1::-1])
        start = np.clip((x, y), 0, image_size - MIN_SIDE_PX)
        end = np.clip((x + width + 1, y + height + 1), start + MIN_SIDE_PX, image_size)
        region = image[start[1] : end[1], start[0] : end[0]]
        return self._resample_image(region, pixels - start.astype(np.float32))


class _RecurrentState(NamedTuple):
    stamp_ns: int = 0
    frame_count: int = 0
    arrays: Sequence[Array] = ()


def _create_initial_states(image: Array) -> list[Array]:
    return [
        np.zeros((1, channel_count, len(image) // stride, image.shape[1] // stride), np.float32)
        for channel_count, stride in RECURRENT_STATES
    ]


class ToolDetector:
    """Call extract_features once for each stamp, then compute_pose_distribution for each tool."""

    def __init__(self, model: PoseModel, workspace_center: Array) -> None:
        self._model = model
        self._workspace_center = workspace_center
        self._get_rectifier = cache(_InputRectifier)
        self._search_volumes: dict[tuple[ProjectionTable, ...], SearchVolume] = {}
        self._states: dict[ProjectionTable, _RecurrentState] = {}
        self._features: list[CameraArrays] = []
        self._active_cameras: tuple[ProjectionTable, ...] = ()

    def _run_network(self, camera: ProjectionTable, image: Array, stamp_ns: int) -> Sequence[Array]:
        """Return the feature maps. The camera's recurrent state is reused while it is recent."""
        state = self._states.get(camera, _RecurrentState())
        is_recent = 0 < stamp_ns - state.stamp_ns < _RECURRENT_STATE_TIMEOUT_NS
        if not is_recent or state.frame_count == CLIP_FRAMES:
            state = _RecurrentState()
        arrays = state.arrays or _create_initial_states(image)
        outputs = self._model.run_network(convert_image_to_input(image), *arrays)
        self._states[camera] = _RecurrentState(
            stamp_ns, state.frame_count + 1, outputs[BANK_COUNT:]
        )
        return outputs[:BANK_COUNT]

    def _measure_distance_m(self, view: CameraView) -> float:
        """Rounded, so that a correction of the camera's rotation keeps its rectifier."""
        return round(float(np.linalg.norm(view.camera_center - self._workspace_center)), 6)

    def extract_features(self, views: Sequence[CameraView], stamp_ns: int) -> None:
        self._features = []
        self._active_cameras = tuple(view.projection for view in views)
        distances_m = []
        projection_matrices = []
        image_sizes = []
        for view in views:
            distances_m.append(self._measure_distance_m(view))
            rectifier = self._get_rectifier(view.projection, distances_m[-1])
            projection_matrices.append(rectifier.camera.K @ view.T_camera_rig[:3])
            image_sizes.append(rectifier.size)
            image = rectifier.rectify_image(view.image)
            feature_maps = self._run_network(view.projection, image, stamp_ns)
            self._features.append(
                CameraArrays(feature_maps, projection_matrices[-1], rectifier.camera.focal)
            )
        if self._active_cameras not in self._search_volumes:
            radius_m = min(_SEARCH_RADIUS_RATIO * float(np.mean(distances_m)), _MAX_SEARCH_RADIUS_M)
            self._search_volumes[self._active_cameras] = SearchVolume.create_from_cameras(
                projection_matrices, image_sizes, self._workspace_center, radius_m
            )

    def compute_pose_distribution(self, model: ToolModel) -> PoseDistribution:
        """Search the tool's poses in the views of the last extract_features call."""
        volume = self._search_volumes[self._active_cameras]
        return self._search_volume(self._features, volume, model, WORKSPACE_BEAM_WIDTHS)

    def search_near_pose(
        self, views: Sequence[CameraView], model: ToolModel, pose: Array
    ) -> PoseDistribution:
        """Search the surroundings of pose (T_rig_tip), at a quarter of the workspace's cost."""
        shaft_base = transform_points(pose, model.shaft_base)
        features = []
        sizes = []
        for view in views:
            rectifier = self._get_rectifier(view.projection, self._measure_distance_m(view))
            projection = rectifier.camera.K @ view.T_camera_rig[:3]
            x, y, depth = projection @ np.r_[shaft_base, 1]
            size = np.minimum(rectifier.size, _LOCAL_INPUT_SIDE_PX)
            corner = np.array([x, y]) / max(depth, 0.01) - size / 2
            corner = corner.clip(0, rectifier.size - size).astype(int)
            projection[:2] -= np.outer(corner, projection[2])
            sizes.append(tuple(size.tolist()))
            image = rectifier.rectify_region(view.image, corner, size)
            outputs = self._model.run_network(
                convert_image_to_input(image), *_create_initial_states(image)
            )
            features.append(CameraArrays(outputs[:BANK_COUNT], projection, rectifier.camera.focal))
        projections = [each.projection for each in features]
        volume = SearchVolume.create_from_cameras(projections, sizes, shaft_base, _LOCAL_RADIUS_M)
        return self._search_volume(features, volume, model, LOCAL_BEAM_WIDTHS)

    def _search_volume(
        self,
        features: list[CameraArrays],
        volume: SearchVolume,
        model: ToolModel,
        beam_widths: BeamWidths,
    ) -> PoseDistribution:
        # Keypoints of an axisymmetric tool are projected onto its axis.
        column_mask = (0, 0, 1, 0, 0, 1, 1) if model.has_axisymmetric_body else 1
        keypoints = model.keypoints * column_mask

        def score_cells(level: int, cells: Array) -> Array:
            scores = self._model.scorers[level](features, keypoints, cells.reshape(-1, 4, 4))
            return scores.reshape(cells.shape[:-2])

        return search_pose_pyramid(volume, model, score_cells, beam_widths)
