"""Inspection of calibrations, rigs, settings, planning files and trajectories."""

from pathlib import Path

import numpy as np

from endo_nav.config.settings import get_changed_settings, read_settings
from endo_nav.io.calibration import read_calibration
from endo_nav.io.markups import read_markups
from endo_nav.io.segmentation import read_structures
from endo_nav.io.trajectory import read_trajectory_file
from endo_nav.pipeline.inspection.recording import format_calibration
from endo_nav.pipeline.inspection.result import Inspection, format_point
from endo_nav.runtime.arrays import Array
from endo_nav.runtime.logs import redact_text


def _compute_length(points: Array) -> float:
    return float(np.linalg.norm(np.diff(points, axis=0), axis=1).sum())


def inspect_calibration(path: Path) -> Inspection:
    calibration = read_calibration(path)
    return Inspection([("Kind", "calibration"), ("Calibration", format_calibration(calibration))])


def inspect_settings(path: Path) -> Inspection:
    inspection = Inspection([("Kind", "settings")])
    for name, value in get_changed_settings(read_settings(path)).items():
        inspection.add_rows("Setting", f"{name} = {value}")
    return inspection


def inspect_rig(path: Path) -> Inspection:
    from endo_nav.tools.rig import read_rig

    rig = read_rig(path)
    inspection = Inspection([("Kind", "rig")])
    for name, camera in rig.cameras.items():
        position = format_point(1000 * camera.pose[:3, 3])
        inspection.add_rows(
            "Camera",
            f"{name} at {position} mm, from {redact_text(camera.source)}: "
            f"{format_calibration(camera.calibration)}",
        )
    for name, tool in rig.tools.items():
        if tool.marker:  # its mesh is only a placeholder for the display
            inspection.add_rows("Tool", f"{name}: tracked by the marker {tool.marker}")
            continue
        length_mm = 1000 * np.ptp(tool.mesh.vertices[:, 2])
        inspection.add_rows(
            "Tool", f"{name}: {length_mm:.1f} mm long, {len(tool.mesh.faces)} faces"
        )
    return inspection


def inspect_markups(path: Path) -> Inspection:
    inspection = Inspection([("Kind", "markups")])
    for markup in read_markups(path):
        points = markup.points
        if len(points) == 1:
            inspection.add_rows("Point", f"{markup.label}: LPS {format_point(points[0])} mm")
        else:
            inspection.add_rows(
                "Polyline",
                f"{markup.label}: {_compute_length(points):.1f} mm long, "
                f"from LPS {format_point(points[0])} to {format_point(points[-1])} mm",
            )
    return inspection


def inspect_structures(path: Path) -> Inspection:
    structures, notes = read_structures(path)
    inspection = Inspection([("Kind", "segmentation")])
    for structure in structures:
        indices = np.argwhere(structure.mask)
        volume_mm3 = len(indices) * abs(np.linalg.det(structure.voxel_axes_mm))
        center_mm = structure.origin_mm + structure.voxel_axes_mm @ indices.mean(0)
        inspection.add_rows(
            "Structure",
            f"{structure.label}: {volume_mm3:.0f} mm3, around LPS {format_point(center_mm)} mm",
        )
    inspection.add_rows("Note", *notes)
    return inspection


def inspect_trajectory(path: Path) -> Inspection:
    trajectory = read_trajectory_file(path)
    inspection = Inspection([("Kind", "trajectory")])
    inspection.add_rows("Format", f"{trajectory.format_name}, in {trajectory.units}")
    length = _compute_length(trajectory.poses[:, :3, 3])
    inspection.add_rows("Poses", f"{len(trajectory.poses)}, along a path of {length:.4g} m")
    if trajectory.has_timestamps and len(times_s := trajectory.times_s):
        inspection.add_rows("Times", f"{times_s[0]:.3f} to {times_s[-1]:.3f} s")
    return inspection
