"""Inspection of a CT. As everywhere, its path and its patient attributes are never shown."""

from pathlib import Path

import numpy as np

from endo_nav.config.options.guidance import GuidanceOptions
from endo_nav.config.settings import Settings
from endo_nav.io.ct import hide_ct_path, is_volume_file
from endo_nav.io.ct_volume import CtVolume
from endo_nav.io.dicom import describe_dicom_series
from endo_nav.pipeline.inspection.result import Inspection, format_point, format_size
from endo_nav.registration.airway import Airway, load_airway, read_sinus_volume, segment_airway
from endo_nav.runtime.arrays import Array
from endo_nav.visualization.slice_renderer import draw_slices

_PLANE_NAMES = ("sagittal", "coronal", "axial")
_AXIS_LETTERS = ("RL", "AP", "IS")
_AIRWAY_COLOR = (80, 200, 255)
# The slices pass through the airway at this distance from the nostrils.
_SLICE_DEPTH_MM = 35
_MAX_INSERTION_DEPTH_MM = 100


def _format_direction(direction: Array) -> str:
    axis = np.abs(direction).argmax()
    return _AXIS_LETTERS[axis][int(direction[axis] > 0)]


def _add_geometry(inspection: Inspection, volume: CtVolume) -> None:
    bounds_mm = volume.compute_bounds()
    size = " x ".join(map(str, volume.slices.shape[::-1]))
    inspection.add_rows("Size", f"{size} voxels, {format_size(np.ptp(bounds_mm, axis=0))} mm")
    steps_mm = np.diff(volume.slice_offsets_mm)
    step = f"{steps_mm.min():.3g}"
    if np.ptp(steps_mm) > 0.02:
        step += f" to {steps_mm.max():.3g}"
    pixel_size = format_size(np.linalg.norm(volume.pixel_axes_mm, axis=1))
    inspection.add_rows("Spacing", f"pixels of {pixel_size} mm, slices {step} mm apart")
    normal = volume.normal
    tilt_deg = np.degrees(np.arccos(min(np.abs(normal).max(), 1)))
    directions = [_format_direction(direction) for direction in (*volume.pixel_axes_mm, normal)]
    inspection.add_rows(
        "Orientation",
        f"{_PLANE_NAMES[np.abs(normal).argmax()]}, tilted by {tilt_deg:.1f} degrees; "
        "columns, rows and slices run toward {}, {} and {}".format(*directions),
    )
    inspection.add_rows("Bounds", "LPS {} to {} mm".format(*map(format_point, bounds_mm)))


def _add_airway(inspection: Inspection, airway: Airway) -> None:
    for side, position_mm in airway.nostrils.items():
        distances_mm = airway.geodesic_distance_mm[side]
        voxel_count = np.count_nonzero(distances_mm.values < _MAX_INSERTION_DEPTH_MM)
        inspection.add_rows(
            "Airway",
            f"{side} nostril at LPS {format_point(position_mm)} mm, with "
            f"{voxel_count * distances_mm.spacing**3 / 1000:.0f} cm3 of air "
            f"within {_MAX_INSERTION_DEPTH_MM} mm of travel",
        )
    inspection.add_rows("Note", *airway.notes)
    reason = airway.invalid_reason
    inspection.add_rows("Usable", f"no: {reason}" if reason else "yes")


def _draw_airway(airway: Airway, options: GuidanceOptions) -> Array | None:
    """Return three slices through a nasal passage, with the segmented surface marked."""
    grid = airway.hounsfield
    if grid is None:
        return None
    center_mm = grid.convert_indices_to_points(np.array(grid.values.shape) / 2)
    samples = airway.camera_position_samples.get("right", np.zeros((0, 4)))
    if len(samples) == 0:
        return draw_slices(grid, center_mm, options)
    points_mm = samples[np.abs(samples[:, 3] - _SLICE_DEPTH_MM).argsort()[:500], :3]
    center_mm = points_mm[np.linalg.norm(points_mm - np.median(points_mm, 0), axis=1).argmin()]

    return draw_slices(grid, center_mm, options, [(airway.surface_mesh, _AIRWAY_COLOR)])


def inspect_ct(path: Path, settings: Settings) -> Inspection:
    inspection = Inspection([("Kind", "CT")])
    if not is_volume_file(path):
        with hide_ct_path():
            descriptions = describe_dicom_series(path)
        for number, description in enumerate(descriptions, 1):
            inspection.add_rows(f"Series {number}", description)
    volume = read_sinus_volume(path, settings.registration, settings.ct_series)
    _add_geometry(inspection, volume)
    airway = segment_airway(volume, settings.registration)
    _add_airway(inspection, airway)
    inspection.image = _draw_airway(airway, settings.guidance)
    return inspection


def inspect_ct_surface(path: Path, settings: Settings) -> Inspection:
    inspection = Inspection([("Kind", "CT surface")])
    _add_airway(inspection, load_airway(path, options=settings.registration))
    return inspection
