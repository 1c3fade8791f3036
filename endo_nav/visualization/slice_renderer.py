"""Coronal, sagittal and axial CT slices in radiological orientation. Lengths are LPS mm."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import TYPE_CHECKING

import cv2
import numpy as np

from endo_nav.config.options.guidance import GuidanceOptions
from endo_nav.geometry.mesh import Mesh
from endo_nav.geometry.voxel_grid import VoxelGrid
from endo_nav.guidance.regions import Region, TargetRegion
from endo_nav.guidance.state import FocusPoint, GuidanceState
from endo_nav.runtime.arrays import Array
from endo_nav.visualization import colors
from endo_nav.visualization.colors import Color
from endo_nav.visualization.drawing import (
    BOLD,
    darken_box,
    draw_circle,
    draw_crosshair,
    draw_label,
    draw_lines,
    shorten_text,
)

if TYPE_CHECKING:
    from endo_nav.registration.airway import Airway

SLICE_SIZE_PX = 420
_CACHED_LAYER_COUNT = 12
_SCALE_BAR_MM = 10
_TRANSPARENT_COLOR = (40, 44, 56)
_SHAFT_LENGTH_MM = 120.0
_AXIS_EXTENSION_MM = 16.0
_TARGET_SLAB_MM = 2.0  # a target is drawn on the slices that pass within this distance of it


@dataclass(frozen=True)
class SlicePlane:
    name: str
    normal_axis: int
    image_axes: Array  # (2, 3): the LPS directions of right and down
    letters: str  # at the left, right, top and bottom


PLANES = (
    SlicePlane("Coronal", 1, np.array([[1, 0, 0], [0, 0, -1]]), "RLSI"),
    SlicePlane("Sagittal", 0, np.array([[0, 1, 0], [0, 0, -1]]), "APSI"),
    SlicePlane("Axial", 2, np.array([[1, 0, 0], [0, 1, 0]]), "RLAP"),
)


class MeshSlicer:
    """Intersects a mesh with axis-aligned planes."""

    def __init__(self, mesh: Mesh) -> None:
        self._vertices = mesh.vertices.astype(np.float32)
        self._faces = mesh.faces
        coordinates = self._vertices.T.take(mesh.faces.T, axis=1)  # by axis, corner and face
        self._minima = coordinates.min(axis=1)
        self._maxima = coordinates.max(axis=1)

    def intersect_plane(self, axis: int, coordinate: float) -> Array:
        """Return the segments (n, 2, 3) in which the mesh crosses `coordinate` along `axis`."""
        level = np.float32(coordinate)
        face_mask = (self._minima[axis] <= level) & (self._maxima[axis] > level)
        starts = self._vertices.take(self._faces.compress(face_mask, axis=0), axis=0)
        ends = starts[:, [1, 2, 0]]
        # Exactly two edges of each selected triangle cross the plane.
        crossing_mask = (starts[..., axis] > level) != (ends[..., axis] > level)
        starts = starts[crossing_mask]
        directions = ends[crossing_mask] - starts
        fractions = (level - starts[:, axis]) / directions[:, axis]
        return np.asarray(starts + fractions[:, None] * directions).reshape(-1, 2, 3)


def get_display_volume(airway: "Airway") -> VoxelGrid:
    """Return Hounsfield units. A surface mesh input becomes air and uniform soft tissue."""
    if airway.hounsfield is not None:
        return airway.hounsfield
    values = 40 - 1040 * (airway.sdf_mm.values + 0.5).clip(0, 1)
    return replace(airway.sdf_mm, values=values.astype(np.float32))


class SliceRenderer:
    def __init__(
        self,
        volume: VoxelGrid,
        options: GuidanceOptions,
        regions: Sequence[Region] = (),
        outlines: Sequence[tuple[Mesh, Color]] = (),
    ) -> None:
        """`volume` is in Hounsfield units; `outlines` are further meshes to intersect."""
        self._volume = volume
        self._options = options
        # An axial layer takes one cache line for each voxel, and consecutive frames share layers.
        self._get_layer = lru_cache(_CACHED_LAYER_COUNT)(
            lambda axis, index: np.ascontiguousarray(np.moveaxis(volume.values, axis, 0)[index])
        )
        self._px_per_mm = SLICE_SIZE_PX / options.slice_width_mm
        self._slicers = [(MeshSlicer(mesh), color) for mesh, color in outlines]
        target_segments = [np.zeros((0, 2, 3))]
        for index, region in enumerate(regions):
            if isinstance(region, TargetRegion):
                target_segments.append(region.segments)
            else:
                color = colors.get_region_color(index, is_target=False)
                self._slicers.append((MeshSlicer(region.mesh), color))
        self._target_segments = np.concatenate(target_segments)
        extent_mm = (np.array(volume.values.shape) - 1) * volume.spacing
        self.volume_center_mm = volume.origin + extent_mm / 2
        self._max_pan_mm = np.maximum(extent_mm - options.slice_width_mm, 0) / 2
        self._annotations = {plane.name: self._make_annotations(plane) for plane in PLANES}

    def draw_slice(
        self,
        panel: Array,
        plane: SlicePlane,
        position_mm: Array,
        state: GuidanceState | None = None,
    ) -> None:
        """Fill `panel` with the slice through position_mm, and the instruments of `state`."""
        # The view pans only as far as the volume extends, unless the point itself is beyond it.
        offset_mm = position_mm - self.volume_center_mm
        max_pan_mm = np.maximum(
            self._max_pan_mm, np.abs(offset_mm) - 0.42 * self._options.slice_width_mm
        )
        view_center_mm = self.volume_center_mm + offset_mm.clip(-max_pan_mm, max_pan_mm)
        linear = self._px_per_mm * plane.image_axes
        projection = np.column_stack([linear, (SLICE_SIZE_PX - 1) / 2 - linear @ view_center_mm])
        coordinate_mm = float(position_mm[plane.normal_axis])

        self._draw_volume(panel, plane, coordinate_mm, projection)
        for slicer, color in self._slicers:
            segments = slicer.intersect_plane(plane.normal_axis, coordinate_mm)
            pixels = _project_points(projection, segments)
            # Two thin lines cost less than one thick line.
            draw_lines(panel, np.concatenate([pixels - 0.4, pixels + 0.4]), color, 1)
        self._draw_targets(panel, plane, coordinate_mm, projection)
        if state is not None and (focus := state.select_focus()):
            self._draw_instruments(panel, projection, state, focus)
        cv2.copyTo(*self._annotations[plane.name], panel)

    def _draw_volume(
        self, panel: Array, plane: SlicePlane, coordinate_mm: float, projection: Array
    ) -> None:
        volume, axis = self._volume, plane.normal_axis
        layer_count = volume.values.shape[axis]
        index = (coordinate_mm - volume.origin[axis]) / volume.spacing
        if not 0 <= index <= layer_count - 1:
            panel[:] = 0
            center = SLICE_SIZE_PX // 2
            draw_label(panel, "Outside the loaded CT", (center, 70), 22, alignment="center")
            return
        lower = min(int(index), layer_count - 2)
        gain = 255 / self._options.window_hu
        weight = gain * float(index - lower)
        gray = cv2.addWeighted(
            self._get_layer(axis, lower),
            gain - weight,
            self._get_layer(axis, lower + 1),
            weight,
            127.5 - gain * self._options.level_hu,
            dtype=cv2.CV_8U,
        )
        # A layer's rows are along the first of the other two axes.
        linear = np.delete(projection[:, :3], axis, axis=1)[:, ::-1] * volume.spacing
        warp = np.column_stack([linear, _project_points(projection, volume.origin)])
        gray = cv2.warpAffine(gray, warp, (SLICE_SIZE_PX, SLICE_SIZE_PX))
        cv2.cvtColor(gray, cv2.COLOR_GRAY2RGB, dst=panel)

    def _draw_targets(
        self, panel: Array, plane: SlicePlane, coordinate_mm: float, projection: Array
    ) -> None:
        heights = self._target_segments[..., plane.normal_axis] - coordinate_mm
        in_slab = (heights.min(axis=1) < _TARGET_SLAB_MM) & (heights.max(axis=1) > -_TARGET_SLAB_MM)
        for (start, end), (start_height, end_height) in zip(
            _project_points(projection, self._target_segments[in_slab]),
            heights[in_slab],
            strict=True,
        ):
            rise = end_height - start_height
            limits = np.array([-_TARGET_SLAB_MM, _TARGET_SLAB_MM]) - start_height
            fractions = (limits / rise).clip(0, 1) if abs(rise) > 1e-9 else np.arange(2)
            clipped = start + fractions[:, None] * (end - start)
            if np.linalg.norm(clipped[1] - clipped[0]) < 1:
                draw_circle(panel, clipped[0], 7, colors.TARGET_COLOR)
            draw_lines(panel, clipped[None], colors.TARGET_COLOR)

    def _draw_instruments(
        self, panel: Array, projection: Array, state: GuidanceState, focus: FocusPoint
    ) -> None:
        """Project each axis onto the slice: solid behind the tip, dashed ahead of it."""
        for instrument in reversed(state.instruments):
            if instrument.T_ct_tip is None:
                continue
            is_scope = instrument is state.scope
            color = colors.SCOPE_COLOR if is_scope else colors.TOOL_COLOR
            tip = _project_points(projection, 1000 * instrument.T_ct_tip[:3, 3])
            direction = projection[:, :3] @ instrument.T_ct_tip[:3, 2]
            # An angled scope's shaft is not along its optical axis, so only its lens is drawn.
            if is_scope:
                draw_circle(panel, tip, 4, color, -1)
            else:
                shaft = np.array([[tip - _SHAFT_LENGTH_MM * direction, tip]])
                draw_lines(panel, shaft, colors.BLACK, 5)
                draw_lines(panel, shaft, color, 2)
            length_mm = (state.view_depth_mm if is_scope else 0) or _AXIS_EXTENSION_MM
            dashes_mm = (np.arange(1, length_mm, 2)[:, None] + (0, 1)).clip(0, length_mm)
            draw_lines(panel, tip + dashes_mm[..., None] * direction, color, 2 if is_scope else 1)

        color = colors.SCOPE_COLOR if focus.instrument is state.scope else colors.TOOL_COLOR
        center = _project_points(projection, focus.position_mm)
        radius_px = self._options.sigma_multiplier * focus.predicted_tre_mm * self._px_per_mm
        draw_crosshair(panel, center.round(), radius_px + 12, SLICE_SIZE_PX, colors.CROSSHAIR_COLOR)
        draw_circle(panel, center, radius_px, colors.BLACK, 4)
        draw_circle(panel, center, radius_px, color, 2)
        label = shorten_text(focus.label, 170, 17, BOLD)
        draw_label(panel, label, (SLICE_SIZE_PX - 12, 27), 17, color, BOLD, "right")

    def _make_annotations(self, plane: SlicePlane) -> tuple[Array, Array]:
        """Return an image of the name, letters, window and scale bar, and the mask of them."""
        size = SLICE_SIZE_PX
        panel = np.full((size, size, 3), _TRANSPARENT_COLOR, np.uint8)
        draw_label(panel, plane.name, (12, 27), 19, weight=BOLD)
        middle = size // 2
        positions = (16, middle + 8), (size - 16, middle + 8), (middle, 27), (middle, size - 11)
        for letter, position in zip(plane.letters, positions, strict=True):
            draw_label(panel, letter, position, 21, weight=BOLD, alignment="center")
        window = f"W {self._options.window_hu:g}  L {self._options.level_hu:g}"
        draw_label(panel, window, (12, size - 11), 15, colors.SECONDARY_TEXT_COLOR)
        right, bottom = size - 13, size - 11
        left = right - _SCALE_BAR_MM * self._px_per_mm
        darken_box(panel, int(left) - 6, bottom - 8, right + 6, bottom + 5)
        draw_label(panel, f"{_SCALE_BAR_MM} mm", (right, bottom - 13), 15, alignment="right")
        bar = np.array([[[left, bottom - 5], [left, bottom], [right, bottom], [right, bottom - 5]]])
        draw_lines(panel, bar, colors.TEXT_COLOR, 2)
        return panel, (panel != _TRANSPARENT_COLOR).any(axis=2).view(np.uint8)


def draw_slices(
    volume: VoxelGrid,
    position_mm: Array,
    options: GuidanceOptions,
    outlines: Sequence[tuple[Mesh, Color]] = (),
) -> Array:
    """Return the three slices through position_mm side by side, with the outlines of meshes."""
    renderer = SliceRenderer(volume, options, outlines=outlines)
    panels = np.zeros((len(PLANES), SLICE_SIZE_PX, SLICE_SIZE_PX, 3), np.uint8)
    for panel, plane in zip(panels, PLANES, strict=True):
        renderer.draw_slice(panel, plane, position_mm)
    return np.hstack(list(panels))


def _project_points(projection: Array, points_mm: Array) -> Array:
    """Apply a (2, 4) affine projection to points (..., 3)."""
    return np.asarray(points_mm @ projection[:, :3].T + projection[:, 3])
