"""The nasal airway of a CT: its signed distance field, nostrils and reachable air, in LPS mm."""

import logging
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import numpy as np
from scipy import ndimage

from endo_nav.config.options.registration import DEFAULT_OPTIONS, RegistrationOptions
from endo_nav.geometry.mesh import Mesh, extract_isosurface
from endo_nav.geometry.shortest_paths import compute_path_costs
from endo_nav.geometry.voxel_grid import MAX_DISTANCE_VOX, VoxelGrid, compute_signed_distance
from endo_nav.io.ct import read_ct_surface, read_ct_volume
from endo_nav.io.ct_volume import OUTSIDE_HU, CtVolume
from endo_nav.io.meshes import MESH_SUFFIXES
from endo_nav.registration.mesh_sdf import compute_mesh_sdf
from endo_nav.registration.nostrils import find_nostrils
from endo_nav.runtime.arrays import Array
from endo_nav.runtime.errors import InputError

logger = logging.getLogger(__name__)

NO_AIRWAY_REASON = (
    "the CT shows no nasal airway: it must include the nose, with both nostrils; for other "
    "anatomy, run endo-nav register with three or more landmarks"
)
SPACING_MM = 0.5
_MAX_VOXEL_COUNT = 12_000_000
_OVERVIEW_SPACING_MM = 1.5
_SDF_MARGIN_VOX = int(MAX_DISTANCE_VOX) + 2
_MAX_EXTENT_MM = 700.0
_MAX_AIR_HU = -700
_UNSCANNED_VALUE = np.float32(-440)  # of the threshold minus the CT value: soft tissue
# The lower and upper corner of the segmented region, relative to the midpoint of the nostrils.
_NASAL_REGION_MM = np.array([[-42.0, -20, -38], [42, 112, 62]])
_MIN_PASSAGE_RADIUS_MM = 0.3
_MAX_INSERTION_DEPTH_MM = 115.0
_DISPLAY_DEPTH_MM = 110.0
_NASOPHARYNX_DEPTH_MM = 55.0  # beyond it, either nostril leads to the same air
_CAMERA_SAMPLE_COUNT = 20_000
_NOSTRIL_TO_PIVOT_MM = np.array([0, -15, -8])


@dataclass(frozen=True)
class Airway:
    sdf_mm: VoxelGrid  # signed distance to the surface, positive in air
    hounsfield: VoxelGrid | None  # None for a surface mesh input
    nostrils: dict[str, Array]  # by side; empty if none were detected
    geodesic_distance_mm: dict[str, VoxelGrid]  # from each nostril; infinite where unreachable
    notes: list[str]  # assumptions made while reading the CT
    invalid_reason: str = ""  # why the global search cannot use this CT

    @cached_property
    def coarse_sdf_mm(self) -> VoxelGrid:
        """The SDF at every second voxel, which fits in the CPU cache during a search."""
        return _downsample_grid(self.sdf_mm)

    @cached_property
    def camera_position_samples(self) -> dict[str, Array]:
        """For each side, (n, 4) likely camera positions with their geodesic distance, in mm."""
        return {side: self._sample_camera_positions(side) for side in self.geodesic_distance_mm}

    @cached_property
    def surface_mesh(self) -> Mesh:
        return extract_isosurface(self.sdf_mm.values, self.sdf_mm.origin, self.sdf_mm.spacing)

    @cached_property
    def display_mesh(self) -> Mesh:
        """A simplified mesh of the surface that an endoscope can reach."""
        geodesic = self.geodesic_distance_mm["left"]
        reachable_mask = ndimage.binary_dilation(geodesic.values < _DISPLAY_DEPTH_MM, iterations=3)
        reachable = replace(geodesic, values=reachable_mask.astype(np.float32))
        mesh = extract_isosurface(self.coarse_sdf_mm.values, geodesic.origin, geodesic.spacing)
        face_mask = reachable.interpolate_values(mesh.vertices)[mesh.faces].min(1) > 0.5
        return mesh.select_faces(face_mask).cluster_vertices(_OVERVIEW_SPACING_MM)

    def find_entry_side(self, points_mm: Array) -> str:
        """Return the side whose nostril is geodesically nearer to most of the (n, 3) points."""
        left = self.geodesic_distance_mm["left"]
        right = self.geodesic_distance_mm["right"]
        indices = np.rint(left.convert_points_to_indices(points_mm)).astype(int)
        index = tuple(indices.clip(0, np.array(left.values.shape) - 1).T)
        left_count = np.sum(left.values[index] < right.values[index])
        right_count = np.sum(right.values[index] < left.values[index])
        return "left" if left_count > right_count else "right"

    def compute_shaft_directions(self, side: str, points_mm: Array) -> Array:
        """Return the (n, 3) unit directions of straight shafts through a nostril to points_mm."""
        shafts_mm = points_mm - self.nostrils[side] - _NOSTRIL_TO_PIVOT_MM
        return np.asarray(shafts_mm / np.linalg.norm(shafts_mm, axis=1, keepdims=True))

    def _sample_camera_positions(self, side: str) -> Array:
        geodesic = self.geodesic_distance_mm[side]
        opposite = self.geodesic_distance_mm["left" if side == "right" else "right"]
        on_side = (geodesic.values <= opposite.values) | (geodesic.values > _NASOPHARYNX_DEPTH_MM)
        indices = np.argwhere((geodesic.values < _MAX_INSERTION_DEPTH_MM) & on_side)
        if len(indices) < 2:
            return np.zeros((0, 4))
        # The weights peak 1.5 mm from the surface and near the nostril's sagittal plane, so that
        # a wide sinus does not take most of the samples.
        points_mm = geodesic.convert_indices_to_points(indices)
        sdf_mm = self.sdf_mm.interpolate_values(points_mm)
        lateral_mm = np.abs(points_mm[:, 0] - self.nostrils[side][0])
        weights = np.minimum(sdf_mm / 1.5, 1.5 / sdf_mm) ** 2 / (1 + (lateral_mm / 16) ** 6)
        rng = np.random.default_rng(0)
        indices = indices[rng.choice(len(indices), _CAMERA_SAMPLE_COUNT, p=weights / weights.sum())]
        jitter_mm = rng.uniform(-0.5, 0.5, indices.shape)
        positions_mm = geodesic.convert_indices_to_points(indices) + jitter_mm
        return np.c_[positions_mm, geodesic.values[tuple(indices.T)]]


def _downsample_grid(grid: VoxelGrid) -> VoxelGrid:
    return VoxelGrid(grid.values[::2, ::2, ::2].copy(), grid.origin, 2 * grid.spacing)


def _find_enclosed_air(tissue_mask: Array) -> Array:
    """Return the mask of air that has tissue to its left and to its right."""
    tissue_on_right = np.logical_or.accumulate(tissue_mask, 0)
    tissue_on_left = np.logical_or.accumulate(tissue_mask[::-1], 0)[::-1]
    return np.asarray(~tissue_mask & tissue_on_right & tissue_on_left)


def _compute_geodesic_distances(
    sdf_mm: VoxelGrid, nostrils: dict[str, Array]
) -> dict[str, VoxelGrid]:
    coarse = _downsample_grid(sdf_mm)
    passable = _find_enclosed_air(coarse.values <= 0) & (coarse.values > _MIN_PASSAGE_RADIUS_MM)
    indices = np.argwhere(passable)
    if len(indices) == 0 or not nostrils:
        unreachable = replace(coarse, values=np.full(passable.shape, np.inf, np.float32))
        return dict.fromkeys(nostrils, unreachable)
    # An endoscope displaces mucosa in contact, so shallow tissue has a high but finite cost.
    costs = np.where(passable, np.uint8(1), np.uint8(8) * (np.abs(coarse.values + 0.1) < 0.5))
    grids = {}
    for side, nostril_mm in nostrils.items():
        offsets = indices - coarse.convert_points_to_indices(nostril_mm)
        start_index = indices[np.linalg.norm(offsets, axis=1).argmin()]
        distances = compute_path_costs(costs, start_index)
        distances_mm = np.where(passable, distances * coarse.spacing, np.inf)
        grids[side] = replace(coarse, values=distances_mm.astype(np.float32))
    return grids


def build_airway(
    sdf_mm: VoxelGrid,
    hounsfield: VoxelGrid | None,
    nostrils: dict[str, Array],
    notes: list[str],
    invalid_reason: str = "",
) -> Airway:
    if not nostrils and not invalid_reason:
        invalid_reason = NO_AIRWAY_REASON
    logger.info(
        "Airway: nostril_count=%d, grid_shape=%s, spacing_mm=%.2f",
        len(nostrils),
        sdf_mm.values.shape,
        sdf_mm.spacing,
    )
    geodesic_distance_mm = _compute_geodesic_distances(sdf_mm, nostrils)
    return Airway(sdf_mm, hounsfield, nostrils, geodesic_distance_mm, notes, invalid_reason)


def _select_region(nostrils: dict[str, Array], bounds_mm: Array) -> Array:
    """Return the (2, 3) corners of the region to segment: the nose, or else all of bounds_mm."""
    if not nostrils:
        return bounds_mm
    return np.asarray(_NASAL_REGION_MM + np.mean(list(nostrils.values()), axis=0))


def _select_spacing_mm(region_mm: Array) -> float:
    """Return SPACING_MM, or more if the region would have over _MAX_VOXEL_COUNT voxels."""
    return max(SPACING_MM, float(np.cbrt(np.prod(np.ptp(region_mm, axis=0)) / _MAX_VOXEL_COUNT)))


def _compute_level_set(hounsfield: VoxelGrid, options: RegistrationOptions) -> Array:
    """Return values that are positive in air. Unscanned voxels count as tissue."""
    values = np.float32(options.surface_threshold_hu) - hounsfield.values
    values[hounsfield.values == OUTSIDE_HU] = _UNSCANNED_VALUE
    return np.asarray(values)


def _compute_sdf(hounsfield: VoxelGrid, options: RegistrationOptions) -> VoxelGrid:
    """Two threads each take half of the grid along y, with a margin that the distances span."""
    values = np.empty_like(hounsfield.values)
    size = values.shape[1]

    def compute_half(start: int, stop: int) -> None:
        first = max(start - _SDF_MARGIN_VOX, 0)
        half = replace(hounsfield, values=hounsfield.values[:, first : stop + _SDF_MARGIN_VOX])
        distances_vox = compute_signed_distance(_compute_level_set(half, options))
        distances_vox = distances_vox[:, start - first : stop - first]
        np.multiply(distances_vox, np.float32(hounsfield.spacing), out=values[:, start:stop])

    with ThreadPoolExecutor(2) as executor:
        list(executor.map(compute_half, (0, size // 2), (size // 2, size)))
    return replace(hounsfield, values=values)


def _detect_nostrils(hounsfield: VoxelGrid, options: RegistrationOptions) -> dict[str, Array]:
    return find_nostrils(
        replace(hounsfield, values=hounsfield.values > options.surface_threshold_hu)
    )


def _measure_max_spacing_mm(volume: CtVolume, region: VoxelGrid) -> float:
    """Return the largest pixel spacing, or slice spacing within the middle half of region."""
    indices = np.array(region.values.shape) * np.array([[0.5, 0.5, 0.25], [0.5, 0.5, 0.75]])
    span_mm = region.convert_indices_to_points(indices) @ volume.normal
    offsets_mm = volume.slice_offsets_mm
    in_span = (offsets_mm[1:] > span_mm.min()) & (offsets_mm[:-1] < span_mm.max())
    slice_spacing_mm = float(np.diff(offsets_mm)[in_span].max(initial=0))
    return max(slice_spacing_mm, *np.linalg.norm(volume.pixel_axes_mm, axis=1))


def segment_airway(volume: CtVolume, options: RegistrationOptions = DEFAULT_OPTIONS) -> Airway:
    bounds_mm = volume.compute_bounds()
    extent_mm = np.ptp(bounds_mm, axis=0).max()
    if extent_mm > _MAX_EXTENT_MM:
        raise InputError(
            f"the CT spans {extent_mm:.0f} mm, over the limit of {_MAX_EXTENT_MM:.0f} mm: "
            "crop it to the head"
        )
    overview = volume.resample_region(bounds_mm, _OVERVIEW_SPACING_MM)
    if not ((overview.values < _MAX_AIR_HU) & (overview.values > OUTSIDE_HU)).any():
        raise InputError(
            f"the CT holds no air (no value below {_MAX_AIR_HU}): "
            "its values must be Hounsfield units"
        )
    nostrils = _detect_nostrils(overview, options)
    region_mm = _select_region(nostrils, bounds_mm)
    hounsfield = volume.resample_region(region_mm, _select_spacing_mm(region_mm))
    sdf_mm = _compute_sdf(hounsfield, options)
    invalid_reason = ""
    spacing_mm = _measure_max_spacing_mm(volume, hounsfield)
    if spacing_mm > options.max_slice_spacing_mm:
        invalid_reason = (
            f"the CT is too coarse to navigate by: its slice spacing is up to {spacing_mm:.1f} mm, "
            f"over max_slice_spacing_mm={options.max_slice_spacing_mm:g}; use a thin-slice series"
        )
    return build_airway(sdf_mm, hounsfield, nostrils, volume.notes, invalid_reason)


def _build_airway_from_mesh(mesh: Mesh, notes: list[str]) -> Airway:
    bounds_mm = np.array([mesh.vertices.min(0), mesh.vertices.max(0)])
    overview = compute_mesh_sdf(mesh, bounds_mm + np.array([[1], [-1]]), 2 * SPACING_MM)
    nostrils = find_nostrils(replace(overview, values=overview.values < 0))
    region_mm = np.clip(_select_region(nostrils, bounds_mm), bounds_mm[0] - 3, bounds_mm[1] + 3)
    sdf_mm = compute_mesh_sdf(mesh, region_mm, _select_spacing_mm(region_mm))
    return build_airway(sdf_mm, None, nostrils, notes)


def read_sinus_volume(path: Path, options: RegistrationOptions, ct_series: int) -> CtVolume:
    """With ct_series 0, a DICOM export's series is chosen among those that show the nostrils."""

    def has_nasal_airway(volume: CtVolume) -> bool:
        bounds_mm = volume.compute_bounds()
        if np.ptp(bounds_mm, axis=0).max() > _MAX_EXTENT_MM:
            return False
        return bool(
            _detect_nostrils(volume.resample_region(bounds_mm, _OVERVIEW_SPACING_MM), options)
        )

    return read_ct_volume(path, ct_series, has_nasal_airway)


def load_airway(
    path: Path, options: RegistrationOptions = DEFAULT_OPTIONS, ct_series: int = 0
) -> Airway:
    """Read a CT volume or a surface mesh, and segment its airway."""
    if path.suffix.lower() in MESH_SUFFIXES:
        return _build_airway_from_mesh(*read_ct_surface(path))
    return segment_airway(read_sinus_volume(path, options, ct_series), options)


def read_ct(path: Path, options: RegistrationOptions, ct_series: int) -> CtVolume | Mesh:
    """Read a CT volume or a surface mesh."""
    if path.suffix.lower() in MESH_SUFFIXES:
        return read_ct_surface(path)[0]
    return read_sinus_volume(path, options, ct_series)


def extract_ct_surface(volume: CtVolume, region_mm: Array, options: RegistrationOptions) -> Mesh:
    """Return a CT's air-tissue surface within the (2, 3) corners region_mm."""
    hounsfield = volume.resample_region(region_mm, _select_spacing_mm(region_mm))
    if min(hounsfield.values.shape) < 2:
        return Mesh()
    level_set = _compute_level_set(hounsfield, options)
    return extract_isosurface(level_set, hounsfield.origin, hounsfield.spacing)
