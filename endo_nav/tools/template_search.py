"""Detection of a rigid object without a shaft, which the pose network cannot find.

Templates of its contour, over all orientations, are correlated with the image's edge orientations
at every position and scale, as in LINE-2D.
"""

from collections.abc import Sequence
from functools import cached_property

import cv2
import numpy as np

from endo_nav.config.options.tools import ToolTrackingOptions
from endo_nav.geometry.transforms import convert_rotvec_to_pose, make_transform
from endo_nav.runtime.arrays import Array, subsample_uniformly
from endo_nav.runtime.jit import jit_nogil
from endo_nav.tools.camera_view import CameraView
from endo_nav.tools.contour_optimizer import ContourOptimizer, SearchStage, ToolFit
from endo_nav.tools.contour_sampler import COLUMN_COUNT, IS_CREASE, POINT, TANGENT, ContourSampler
from endo_nav.tools.pose_pyramid import sample_sphere_rotations

_VIEW_COUNT = 92
_ROLL_COUNT = 24
_POINT_COUNT = 30
_SECTOR_COUNT = 5
_ORIENTATION_COUNT = 8
_RADIUS_CELLS = 7  # of a template's bounding sphere
_MARGIN_CELLS = _RADIUS_CELLS + 1
_TEMPLATE_DISTANCE_RATIO = 8.0  # of the bounding radius
# The bounding radius in the image, as a fraction of the image's longer side.
_RADIUS_RATIOS = np.geomspace(0.05, 0.3, 15)
_PIXELS_PER_CELL = 4
_GRID_SIZE_PX = 640
_MIN_GRADIENT = 12.0  # of the Sobel filter; weaker edges count less
_POSITIONS_PER_SCALE = 4
_CANDIDATES_PER_POSITION = 5
_CANDIDATE_COUNT = 40
_FINALIST_COUNT = 10
_REFINEMENT_SCHEDULE = (
    SearchStage(5, 3.0, (9.0, 6.0, 6.0, 4.0, 4.0)),
    SearchStage(4, 2.0, (4.0, 3.0, 2.0, 2.0)),
    SearchStage(3, 1.0, (1.5, 1.0, 0.7)),
)


@jit_nogil
def _match_templates(responses: Array, offsets: Array, position_count: int) -> tuple[Array, Array]:
    """Return the best score of each template, and its position.

    responses is flat. offsets (template, point) index it for a template at position 0, in the
    order of the silhouette. Clutter often matches part of that, so the worst sector counts most.
    """
    best_scores = np.zeros(len(offsets), np.int16)
    best_positions = np.zeros(len(offsets), np.int64)
    scores = np.empty(position_count, np.int16)
    sector_scores = np.empty(position_count, np.int16)
    min_scores = np.empty(position_count, np.int16)
    for template in range(len(offsets)):
        scores[:] = 0
        min_scores[:] = 2**14
        for sector_offsets in offsets[template].reshape(_SECTOR_COUNT, -1):
            sector_scores[:] = 0
            for offset in sector_offsets:
                row = responses[offset : offset + position_count]
                for position in range(position_count):
                    sector_scores[position] += row[position]
            for position in range(position_count):
                scores[position] += sector_scores[position]
                min_scores[position] = min(min_scores[position], sector_scores[position])
        for position in range(position_count):
            scores[position] += np.int16(_SECTOR_COUNT) * min_scores[position]
        best = np.int16(0)
        for position in range(position_count):
            best = max(best, scores[position])
        best_scores[template] = best
        while scores[best_positions[template]] < best and best > 0:
            best_positions[template] += 1
    return best_scores, best_positions


def _compute_responses(gray_image: Array, cell_count: int) -> Array:
    """Return (orientation, row, column) with a margin. Texture has no dominant orientation.

    gray_image is NaN outside the camera's image.
    """
    size_px = _PIXELS_PER_CELL * cell_count
    image = cv2.resize(gray_image, (size_px, size_px), interpolation=cv2.INTER_AREA)
    gradient = cv2.Sobel(image, cv2.CV_32F, 1, 0) + 1j * cv2.Sobel(image, cv2.CV_32F, 0, 1)
    gradient = np.nan_to_num(gradient)
    doubled = gradient * gradient / (np.abs(gradient) + _MIN_GRADIENT)
    tensor = cv2.GaussianBlur(
        cv2.resize(
            np.dstack([doubled.real, doubled.imag, np.abs(doubled)]),
            (cell_count, cell_count),
            interpolation=cv2.INTER_AREA,
        ),
        (0, 0),
        0.5,
    )
    angles_rad = 2 * np.pi * np.arange(_ORIENTATION_COUNT)[:, None, None] / _ORIENTATION_COUNT
    responses = np.cos(angles_rad) * tensor[..., 0] + np.sin(angles_rad) * tensor[..., 1]
    responses *= 100 / (tensor[..., 2] + _MIN_GRADIENT / 2)
    return np.pad(responses.astype(np.int16), ((0, 0), *[(_MARGIN_CELLS, _MARGIN_CELLS)] * 2))


def _select_candidates(scores: Array, positions: Array, stride: int) -> Array:
    """Return the best templates, but only a few of those at one position."""
    cells = np.column_stack(np.divmod(positions, stride))
    remaining = np.argsort(-scores, kind="stable")
    groups: list[Array] = []
    while len(remaining) and len(groups) < _POSITIONS_PER_SCALE:
        is_near = np.abs(cells[remaining] - cells[remaining[0]]).max(1) < _RADIUS_CELLS / 2
        groups.append(remaining[is_near][:_CANDIDATES_PER_POSITION])
        remaining = remaining[~is_near]
    return np.concatenate(groups)


class TemplateDetector:
    """Finds the object of optimizer, up to the symmetries of its mesh."""

    def __init__(
        self, optimizer: ContourOptimizer[ContourSampler], options: ToolTrackingOptions
    ) -> None:
        self._optimizer = optimizer
        self._sampler = optimizer.sampler
        self._options = options

    def _sort_silhouette(self, contour: Array, R_tip_camera: Array) -> Array:
        """Return the indices of the silhouette's points, in order around the object's center."""
        indices = np.flatnonzero(contour[:, IS_CREASE] == 0)
        x, y, _ = ((contour[indices, POINT] - self._sampler.center) @ R_tip_camera).T
        return indices[np.argsort(np.arctan2(y, x))]

    def _compute_worst_sector_ratio(self, view: CameraView, pose: Array) -> float:
        """Return the inlier ratio of the worst third of the silhouette, in two sectors."""
        contour, probabilities = self._optimizer.find_inliers(view, pose)
        indices = self._sort_silhouette(contour, (view.T_camera_rig @ pose)[:3, :3].T)
        sectors = np.array_split(np.nan_to_num(probabilities[indices]), 6)
        return float(np.mean(sorted(sector.sum() / max(len(sector), 1) for sector in sectors)[:2]))

    def detect_object(self, views: Sequence[CameraView]) -> ToolFit | None:
        """Return the fit to all views, from the first one that shows the whole silhouette."""
        optimize_pose = self._optimizer.optimize_pose
        zero_velocity = np.zeros(6)
        for view in views:
            fits = [
                optimize_pose([view], pose, zero_velocity, _REFINEMENT_SCHEDULE)
                for pose in self._search_poses(view)
            ]
            fits = [
                optimize_pose([view], fit.pose, zero_velocity)
                for fit in sorted(fits, key=lambda fit: -fit.inlier_ratios[0])[:_FINALIST_COUNT]
            ]
            for fit in sorted(fits, key=lambda fit: -fit.log_likelihood):
                worst_ratio = self._compute_worst_sector_ratio(view, fit.pose)
                if worst_ratio > self._options.min_object_sector_inlier_ratio:
                    return optimize_pose(views, fit.pose, zero_velocity)
        return None

    @cached_property
    def _templates(self) -> tuple[Array, Array]:
        """R_camera_tip (n, 3, 3), and each point's orientation, row and column (n, point, 3)."""
        sampler = self._sampler
        distance_m = _TEMPLATE_DISTANCE_RATIO * sampler.bounding_radius
        roll_vectors = np.outer(np.arange(_ROLL_COUNT), np.eye(6)[5] * 2 * np.pi / _ROLL_COUNT)
        rolls = convert_rotvec_to_pose(roll_vectors)[:, :3, :3]
        rotations = []
        templates = []
        for R_tip_camera in sample_sphere_rotations(_VIEW_COUNT):
            contour = sampler.sample_contour(sampler.center - distance_m * R_tip_camera[:, 2])
            contour = contour[self._sort_silhouette(contour, R_tip_camera)]
            contour = np.resize(
                subsample_uniformly(contour, _POINT_COUNT), (_POINT_COUNT, COLUMN_COUNT)
            )
            R_camera_tip = rolls @ R_tip_camera.T
            points = (contour[:, POINT] - sampler.center) @ R_camera_tip.mT + (0, 0, distance_m)
            tangents = contour[:, TANGENT] @ R_camera_tip.mT
            rays = points[..., :2] / points[..., 2:]
            x, y = np.moveaxis(tangents[..., :2] - rays * tangents[..., 2:], -1, 0)
            orientations = np.rint(np.arctan2(x, -y) / np.pi * _ORIENTATION_COUNT)
            cells = np.rint(rays[..., ::-1] * _TEMPLATE_DISTANCE_RATIO * _RADIUS_CELLS)
            rotations.append(R_camera_tip)
            templates.append(np.dstack([orientations % _ORIENTATION_COUNT, cells + _MARGIN_CELLS]))
        return np.concatenate(rotations), np.concatenate(templates).astype(np.int64)

    def _search_poses(self, view: CameraView) -> Array:
        """Return candidate poses T_rig_tip (n, 4, 4), the best match first."""
        calibration = view.projection.calibration
        extent = max(calibration.width, calibration.height) / view.projection.focal_length_px
        pixel_size = extent / _GRID_SIZE_PX
        corner = (pixel_size - extent) / 2
        H_camera_grid = np.array([[pixel_size, 0, corner], [0, pixel_size, corner], [0, 0, 1]])
        pixels = view.projection.warp_table(H_camera_grid, _GRID_SIZE_PX)
        gray_image = cv2.remap(
            cv2.cvtColor(view.image, cv2.COLOR_RGB2GRAY),
            pixels[..., 0],
            pixels[..., 1],
            cv2.INTER_LINEAR,
        )
        height, width = view.image.shape[:2]
        is_inside = ((pixels >= 0) & (pixels <= (width - 1, height - 1))).all(-1)
        gray_image = np.where(is_inside, gray_image, np.float32(np.nan))
        rotations, templates = self._templates
        scores = []
        poses = []
        for radius_ratio in _RADIUS_RATIOS:
            cell_count = round(_RADIUS_CELLS / radius_ratio)
            responses = _compute_responses(gray_image, cell_count)
            stride = responses.shape[2]
            template_scores, positions = _match_templates(
                responses.ravel(),
                templates @ (stride * stride, stride, 1),
                (cell_count - 1) * stride + cell_count,
            )
            indices = _select_candidates(template_scores, positions, stride)
            cells = np.column_stack(np.divmod(positions[indices], stride)[::-1])
            rays = np.c_[((cells + 0.5) / cell_count - 0.5) * extent, np.ones(len(cells))]
            depth_m = self._sampler.bounding_radius * cell_count / (_RADIUS_CELLS * extent)
            # Off the axis, the template is the view along the ray.
            tilts = np.cross((0, 0, 1), rays / np.linalg.norm(rays, axis=1, keepdims=True))
            R_camera_tip = (
                convert_rotvec_to_pose(np.c_[0 * tilts, tilts])[:, :3, :3] @ rotations[indices]
            )
            # A larger match is less likely to be chance.
            scores.append(template_scores[indices] * radius_ratio**0.25)
            poses.append(
                make_transform(R_camera_tip, depth_m * rays - R_camera_tip @ self._sampler.center)
            )
        order = np.argsort(-np.concatenate(scores), kind="stable")[:_CANDIDATE_COUNT]
        return np.asarray(np.linalg.inv(view.T_camera_rig) @ np.concatenate(poses)[order])
