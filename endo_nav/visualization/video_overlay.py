"""Structures, targets and tool tips, drawn on the endoscope's image through its lens model."""

from collections.abc import Sequence

import cv2
import numpy as np
from scipy import ndimage

from endo_nav.config.options.guidance import GuidanceOptions
from endo_nav.geometry.camera import CameraCalibration, PinholeCamera
from endo_nav.geometry.lens import distort_camera_points
from endo_nav.geometry.mesh import Mesh
from endo_nav.geometry.rasterizer import rasterize_faces
from endo_nav.geometry.transforms import invert_transform, transform_points
from endo_nav.geometry.voxel_grid import VoxelGrid
from endo_nav.guidance.regions import Region, TargetRegion
from endo_nav.guidance.state import GuidanceState, InstrumentState
from endo_nav.runtime.arrays import Array
from endo_nav.visualization import colors
from endo_nav.visualization.drawing import (
    draw_circle,
    draw_crosshair,
    draw_lines,
    draw_ring,
    tint_polygons,
)
from endo_nav.visualization.endoscope_image import (
    VIDEO_SIZE_PX,
    EndoscopeImage,
    compute_ray_map,
    crop_calibration,
    get_calibration_key,
)
from endo_nav.visualization.labels import Label, LabelLayout

_LAYER_SCALE = 4  # structures are rasterized at this fraction of the panel's resolution
_LAYER_SIZE_PX = VIDEO_SIZE_PX // _LAYER_SCALE
_MAX_TANGENT = 1.4  # of the rectifier's widest field, with a margin
_MAX_STRUCTURE_FACE_COUNT = 5000
_MAX_STRUCTURE_COUNT = 8
_STRUCTURE_OPACITY = 0.24
_MIN_SMOOTHED_VERTEX_COUNT = 24
_POLYLINE_STEP_MM = 0.5
_MAX_POLYLINE_SAMPLE_COUNT = 2000
_RING_RADIUS_PX = 16
_MAX_LABEL_COUNT = 10
_MAX_TARGET_COUNT = 24
_OCCLUSION_DEPTH_MM = 1.0  # a target is hidden if its ray passes this deep into tissue


def simplify_mesh(mesh: Mesh, max_face_count: int) -> Mesh:
    """Cluster the vertices of a larger mesh, leaving about max_face_count faces."""
    if len(mesh.faces) <= max_face_count:
        return mesh
    area = np.linalg.norm(mesh.compute_face_normals(), axis=1).sum()
    return mesh.cluster_vertices(1.6 * float(np.sqrt(area / max_face_count)))


def _sample_polyline(points_mm: Array) -> Array:
    """Resample evenly, since a straight line is curved in a distorted image."""
    lengths_mm = np.r_[0, np.linalg.norm(np.diff(points_mm, axis=0), axis=1).cumsum()]
    count = min(int(np.ceil(lengths_mm[-1] / _POLYLINE_STEP_MM)) + 1, _MAX_POLYLINE_SAMPLE_COUNT)
    samples_mm = np.linspace(0, lengths_mm[-1], count)
    return np.stack([np.interp(samples_mm, lengths_mm, axis) for axis in points_mm.T], axis=1)


def _smooth_contour(contour: Array) -> Array:
    """Convert an OpenCV contour of the layer to a polygon (n, 2) in panel pixels."""
    outline = contour[:, 0].astype(float)
    if len(outline) > _MIN_SMOOTHED_VERTEX_COUNT:
        outline = ndimage.gaussian_filter1d(outline, 2.0, axis=0, mode="wrap")[::3]
    return np.asarray((outline + 0.5) * _LAYER_SCALE - 0.5)


def _find_anchor(mask: Array) -> Array:
    """Return the panel pixel of `mask` that is nearest its centroid, which may be outside it."""
    moments = cv2.moments(mask)
    cell = np.array([moments["m10"], moments["m01"]]) / moments["m00"]
    if not mask[round(cell[1]), round(cell[0])]:
        cells = np.argwhere(mask)[:, ::-1]
        cell = cells[np.sum((cells - cell) ** 2, axis=1).argmin()]
    return np.asarray((cell + 0.5) * _LAYER_SCALE - 0.5)


class _PanelGeometry:
    """The position of an image in the video panel, and the lens model in panel pixels."""

    def __init__(self, calibration: CameraCalibration) -> None:
        image_size = np.array([calibration.width, calibration.height])
        # An image that nearly fills the panel is shown pixel for pixel.
        ratio = VIDEO_SIZE_PX / image_size.max()
        size = image_size if 1 <= ratio < 1.06 else np.rint(image_size * ratio).astype(int)
        corner = (VIDEO_SIZE_PX - size) // 2
        self.box = np.s_[corner[1] : corner[1] + size[1], corner[0] : corner[0] + size[0]]
        scale = size / image_size
        panel_size = np.full(2, VIDEO_SIZE_PX)
        self.calibration = crop_calibration(calibration, -corner / scale, scale, panel_size)
        rays = compute_ray_map(self.calibration, _LAYER_SIZE_PX)
        middle = _LAYER_SIZE_PX // 2
        tangent = min(1.15 * np.abs([rays[middle], rays[:, middle]]).max(), _MAX_TANGENT)
        center = (_LAYER_SIZE_PX - 1) / 2
        self.layer_camera = PinholeCamera(float(center / tangent), center, center, _LAYER_SIZE_PX)
        self.layer_map = (rays * self.layer_camera.focal + center).astype(np.float32)
        self._ray_map = rays

    def project_points(self, points: Array, field_mask: Array) -> tuple[Array, Array]:
        """Return the pixels of points (n, 3) of the optical frame, and which are in the field."""
        rays = (points[:, :2] / np.maximum(points[:, 2:], 1e-9)).clip(-10, 10)
        pixels = self.calibration.project_normalized_points(rays)
        cells = (pixels / _LAYER_SCALE).clip(0, _LAYER_SIZE_PX - 1).astype(int)
        rows, columns = cells[:, 1], cells[:, 0]
        # A polynomial lens model also maps directions from far outside the field into the image.
        is_invertible = np.abs(self._ray_map[rows, columns] - rays).max(axis=1) < 0.05
        in_panel = ((pixels >= 0) & (pixels < VIDEO_SIZE_PX)).all(axis=1)
        return pixels, (points[:, 2] > 0) & in_panel & is_invertible & (
            field_mask[rows, columns] > 0
        )


class VideoOverlay:
    def __init__(
        self,
        regions: Sequence[Region],
        options: GuidanceOptions,
        sdf_mm: VoxelGrid | None,
        reserved_boxes: Array,
    ) -> None:
        """sdf_mm is the CT's airway, positive in air; labels avoid reserved_boxes (n, 4)."""
        self._regions = regions
        self._range_mm = options.overlay_range_mm
        self._sdf_mm = sdf_mm
        self._label_layout = LabelLayout(VIDEO_SIZE_PX, reserved_boxes)
        self._structure_meshes: dict[int, Mesh] = {}
        target_samples, target_indices = [np.zeros((0, 3))], [np.zeros(0, int)]
        for index, region in enumerate(regions):
            if isinstance(region, TargetRegion):
                target_samples.append(_sample_polyline(region.points))
                target_indices.append(np.full(len(target_samples[-1]), index))
            else:
                self._structure_meshes[index] = simplify_mesh(
                    region.mesh, _MAX_STRUCTURE_FACE_COUNT
                )
        self._target_samples_mm = np.concatenate(target_samples)
        self._target_region_indices = np.concatenate(target_indices)
        self._geometry_key: tuple[object, ...] = ()
        self._geometry: _PanelGeometry
        self._lens: Array | None = None  # of the frame being drawn

    def draw_video(self, panel: Array, image: EndoscopeImage, state: GuidanceState) -> None:
        """Fill `panel`. Nothing that depends on the CT is drawn without state.T_ct_camera."""
        if (key := get_calibration_key(image.calibration)) != self._geometry_key:
            self._geometry_key = key
            self._geometry = _PanelGeometry(image.calibration)
        box = panel[self._geometry.box]
        rows, columns = self._geometry.box
        panel[: rows.start] = panel[rows.stop :] = 0
        panel[:, : columns.start] = panel[:, columns.stop :] = 0
        cv2.resize(image.image, box.shape[1::-1], dst=box)
        focus = state.select_focus()
        if state.T_ct_camera is not None and focus and (self._regions or state.tools):
            T_camera_ct = invert_transform(state.T_ct_camera)
            T_camera_ct[:3, 3] *= 1000
            self._lens = state.lens
            field_mask = self._find_field_mask(panel)
            anchors = self._draw_structures(panel, focus.instrument, T_camera_ct, field_mask)
            anchors |= self._draw_targets(panel, T_camera_ct, field_mask)
            labels = self._draw_tools(panel, state, T_camera_ct, field_mask)
            labels += self._make_region_labels(focus.instrument, anchors)
            self._label_layout.draw_labels(panel, labels[:_MAX_LABEL_COUNT])
        principal_point = self._geometry.calibration.K[:2, 2].round()
        draw_crosshair(panel, principal_point, 6, 16, colors.BLACK, 3)
        draw_crosshair(panel, principal_point, 6, 16, colors.SCOPE_COLOR, 2)

    def _transform_to_camera(self, T_camera_ct: Array, points_mm: Array) -> Array:
        """Return points (n, 3) that the calibration projects to their true pixels."""
        points = transform_points(T_camera_ct, points_mm)
        return points if self._lens is None else distort_camera_points(points, self._lens)

    @staticmethod
    def _find_field_mask(panel: Array) -> Array:
        """Return the convex hull of the pixels that are not masked, at the layer's resolution."""
        size = _LAYER_SIZE_PX, _LAYER_SIZE_PX
        red = cv2.extractChannel(cv2.resize(panel, size, interpolation=cv2.INTER_NEAREST_EXACT), 0)
        contours, _ = cv2.findContours(red, cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_SIMPLE)
        mask = np.zeros(size, np.uint8)
        if contours:
            cv2.fillConvexPoly(mask, cv2.convexHull(np.concatenate(contours)), 255)
        return mask

    def _rasterize_silhouette(self, mesh: Mesh, T_camera_ct: Array, field_mask: Array) -> Array:
        """Return a mask of the part of `mesh` within range, at the layer's resolution."""
        camera = self._geometry.layer_camera
        points = self._transform_to_camera(T_camera_ct, mesh.vertices)
        depths = points[:, 2].copy()
        if not np.any((depths > 0) & (depths < self._range_mm)):
            return np.zeros_like(field_mask)
        inverse_depths = np.zeros(field_mask.shape)
        pixels = camera.project_points(points)
        shades = np.ones(len(mesh.faces))
        no_image = np.zeros((0, 0, 3), np.uint8)
        rasterize_faces(pixels, depths, mesh.faces, mesh.colors, shades, no_image, inverse_depths)
        mask: Array = (inverse_depths > 1 / self._range_mm).view(np.uint8)
        mask = cv2.remap(mask, self._geometry.layer_map, None, cv2.INTER_NEAREST)  # type: ignore[call-overload]
        mask = cv2.morphologyEx(mask, cv2.MORPH_CLOSE, np.ones((3, 3), np.uint8))
        return np.asarray(mask & field_mask)

    def _draw_structures(
        self, panel: Array, instrument: InstrumentState, T_camera_ct: Array, field_mask: Array
    ) -> dict[int, Array]:
        """Draw the structures nearest `instrument` through the tissue; return their anchors."""
        anchors: dict[int, Array] = {}
        for index in sorted(self._structure_meshes, key=lambda i: instrument.distances_mm[i]):
            mask = self._rasterize_silhouette(
                self._structure_meshes[index], T_camera_ct, field_mask
            )
            contours, _ = cv2.findContours(mask, cv2.RETR_LIST, cv2.CHAIN_APPROX_NONE)
            if not contours:
                continue
            color = colors.get_region_color(index, is_target=False)
            outlines = [_smooth_contour(contour) for contour in contours]
            tint_polygons(panel, outlines, color, _STRUCTURE_OPACITY)
            for outline in outlines:
                draw_lines(panel, outline[None], color, 2, is_closed=True)
            anchors[index] = _find_anchor(mask)
            draw_circle(panel, anchors[index], 5, color, -1)
            if len(anchors) == _MAX_STRUCTURE_COUNT:
                break
        return anchors

    def _draw_targets(
        self, panel: Array, T_camera_ct: Array, field_mask: Array
    ) -> dict[int, Array]:
        """Draw the nearest targets, dashed where tissue hides them, and return their anchors."""
        points = self._transform_to_camera(T_camera_ct, self._target_samples_mm)
        ranges_mm = np.linalg.norm(points, axis=1)
        indices = np.flatnonzero((ranges_mm < self._range_mm) & (points[:, 2] > 0))
        if not len(indices):
            return {}
        pixels = np.zeros((len(points), 2))
        pixels[indices], in_field = self._geometry.project_points(points[indices], field_mask)
        indices = indices[in_field]
        nearest_first = self._target_region_indices[indices[ranges_mm[indices].argsort()]]
        camera_center_mm = -T_camera_ct[:3, 3] @ T_camera_ct[:3, :3]
        anchors = {}
        for region_index in list(dict.fromkeys(nearest_first.tolist()))[:_MAX_TARGET_COUNT]:
            samples = indices[self._target_region_indices[indices] == region_index]
            starts = samples[:-1][np.diff(samples) == 1]
            if len(starts):
                hidden_mask = self._find_hidden(camera_center_mm, self._target_samples_mm[starts])
                starts = starts[~hidden_mask | (starts % 2 == 0)]
                draw_lines(panel, pixels[starts[:, None] + (0, 1)], colors.TARGET_COLOR, 3)
            middle = samples[len(samples) // 2]
            (is_hidden,) = self._find_hidden(camera_center_mm, self._target_samples_mm[[middle]])
            draw_ring(
                panel, pixels[middle], _RING_RADIUS_PX, colors.TARGET_COLOR, is_dashed=is_hidden
            )
            draw_circle(panel, pixels[middle], 2.5, colors.TARGET_COLOR, -1)
            anchors[region_index] = pixels[middle]
        return anchors

    def _find_hidden(self, camera_center_mm: Array, points_mm: Array) -> Array:
        """Return which of points_mm (n, 3) lie behind tissue, according to the CT."""
        if self._sdf_mm is None:
            return np.zeros(len(points_mm), bool)
        fractions = np.linspace(0, 1, 40)[:, None, None]
        samples_mm = camera_center_mm + fractions * (points_mm - camera_center_mm)
        return np.asarray(self._sdf_mm.interpolate_values(samples_mm).min(0) < -_OCCLUSION_DEPTH_MM)

    def _draw_tools(
        self, panel: Array, state: GuidanceState, T_camera_ct: Array, field_mask: Array
    ) -> list[Label]:
        labels = []
        for tool in state.tools:
            if tool.T_ct_tip is None:
                continue
            tip = self._transform_to_camera(T_camera_ct, 1000 * tool.T_ct_tip[None, :3, 3])
            (pixel,), (in_field,) = self._geometry.project_points(tip, field_mask)
            if in_field:
                draw_ring(panel, pixel, _RING_RADIUS_PX, colors.TOOL_COLOR, is_dashed=False)
                labels.append(
                    Label(
                        f"tool {tool.name}",
                        tool.name,
                        "tip",
                        pixel,
                        colors.TOOL_COLOR,
                        _RING_RADIUS_PX,
                    )
                )
        return labels

    def _make_region_labels(
        self, instrument: InstrumentState, anchors: dict[int, Array]
    ) -> list[Label]:
        """Label the regions in view with their distance from the tip of `instrument`."""
        distances_mm = instrument.distances_mm
        alert_indices = {alert.region_index for alert in instrument.alerts}
        return [
            Label(
                f"region {index}",
                self._regions[index].label,
                format_distance(distances_mm[index]),
                anchors[index],
                colors.get_region_color(index, self._regions[index].is_target),
                _RING_RADIUS_PX if self._regions[index].is_target else 5,
                index in alert_indices,
            )
            for index in sorted(anchors, key=lambda index: distances_mm[index])
        ]


def format_distance(distance_mm: float) -> str:
    if distance_mm < 0:
        return "INSIDE"
    return f"{distance_mm:.1f} mm" if distance_mm < 9.95 else f"{distance_mm:.0f} mm"
