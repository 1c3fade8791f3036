"""`check`: the measured target registration error at picked points, beside the predicted one."""

import os
from pathlib import Path
from typing import Any

import numpy as np

from endo_nav.geometry.surface_query import SurfaceQuery
from endo_nav.geometry.transforms import convert_transform_to_mm, transform_points
from endo_nav.io.files import write_json
from endo_nav.io.output_directory import archive_previous_outputs
from endo_nav.pipeline.finished_run import FinishedRun, PickedFiducial
from endo_nav.pipeline.output_writer import OutputWriter
from endo_nav.pipeline.run_files import REPORT_FILE
from endo_nav.registration.result import Registration, read_registration
from endo_nav.runtime.arrays import Array
from endo_nav.runtime.errors import InputError, NoResultError
from endo_nav.visualization.report_sections import format_check_section, replace_report_section

CHECK_FILE = "check.json"
_MIN_INCIDENCE_COSINE = 0.33  # Below it, a ray magnifies a surface error more than three times.


def measure_surface_distance(
    surface: SurfaceQuery, S_ct_map: Array, ct_point_mm: Array, view_pose: Array
) -> dict[str, Any]:
    """Return a landmark's distance to the map's surface, and a note if the ray grazes it there."""
    map_point = transform_points(np.linalg.inv(S_ct_map), ct_point_mm)
    points, normals = surface.find_closest_points(map_point[None])
    distance_mm = np.linalg.norm(transform_points(S_ct_map, points[0]) - ct_point_mm)
    cosine = abs(normals[0] @ view_pose[:3, 2])
    note = ""
    if cosine < _MIN_INCIDENCE_COSINE:
        note = (
            f"the ray grazes the surface at {np.degrees(np.arcsin(cosine)):.0f} degrees, which "
            "magnifies the surface's error along it: pick a frame that faces the landmark"
        )
    return {"surface_distance_mm": round(float(distance_mm), 3), "note": note}


def _measure_point(
    run: FinishedRun, registration: Registration, picked: PickedFiducial
) -> dict[str, Any]:
    assert registration.similarity is not None
    pick = picked.pick
    row: dict[str, Any] = {
        "label": pick.label,
        "time_s": pick.time_s,
        "u": pick.u,
        "v": pick.v,
        "measured_tre_mm": None,
        "lateral_error_mm": None,
        "surface_distance_mm": None,
        "predicted_tre_mm": None,
        "used_for_registration": pick.label in registration.details.get("fiducial_errors_mm", {}),
        "note": "",
    }
    if picked.view_pose is None:
        return row | {"note": run.describe_missing_pose(pick.time_s)}
    ct_point_mm = picked.fiducial.points[0]
    similarity = registration.similarity
    # The poses in trajectory_ct.tum include the deformation, so it is measured too.
    if (deformation := registration.deformation) is not None:
        similarity = deformation.compute_local_similarities(ct_point_mm[None])[0] @ similarity
    S_ct_map = convert_transform_to_mm(similarity)
    origin_mm, axis_mm = (S_ct_map @ picked.view_pose)[:3, [3, 2]].T
    lateral_mm = np.cross(ct_point_mm - origin_mm, axis_mm / np.linalg.norm(axis_mm))
    row["lateral_error_mm"] = round(float(np.linalg.norm(lateral_mm)), 3)
    candidates = run.find_surface_points(picked.view_pose)
    if len(candidates) == 0:
        return row | {"note": "the tissue at this pixel is not mapped"}
    errors_mm = transform_points(S_ct_map, candidates) - ct_point_mm
    index = np.linalg.norm(errors_mm, axis=1).argmin()
    if deformation is None:
        predicted_tre_mm = registration.predict_tre_mm(candidates[index])
    else:
        points_mm = 1000 * transform_points(registration.similarity, candidates)
        predicted_tre_mm = float(deformation.predict_tres_mm(points_mm)[index])
    if len(run.mesh.faces):
        row |= measure_surface_distance(run.surface, S_ct_map, ct_point_mm, picked.view_pose)
    if len(candidates) > 1:
        row["note"] = "on an occluding edge: the surface nearer to the landmark is used"
    return row | {
        "measured_tre_mm": round(float(np.linalg.norm(errors_mm[index])), 3),
        "predicted_tre_mm": round(predicted_tre_mm, 3),
        "error_lps_mm": errors_mm[index].round(3).tolist(),
    }


def check_run(
    run_dir: str | os.PathLike[str],
    landmarks: str | os.PathLike[str],
    picks: str | os.PathLike[str],
    camera: str | os.PathLike[str] | None = None,
) -> dict[str, Any]:
    """Measure a registered run's error at each pick. Write check.json and add it to the report.

    Args:
        landmarks: 3D Slicer markups of the points in the CT.
        picks: A table with the columns label, time_s, u and v.
        camera: The source video's calibration. Default: the copy in run_dir.
    """
    run = FinishedRun(Path(run_dir))
    with OutputWriter(run.directory):  # for its lock
        registration = read_registration(run.directory)
        if registration is None or registration.similarity is None:
            raise InputError(
                f"{run.directory} is not registered: run endo-nav register on it first"
            )
        picked_fiducials = run.read_picked_fiducials(
            Path(landmarks), Path(picks), None if camera is None else Path(camera)
        )
        rows = [_measure_point(run, registration, picked) for picked in picked_fiducials]
        measured_rows = [row for row in rows if row["measured_tre_mm"] is not None]
        if not measured_rows:
            raise NoResultError(f"no pick can be measured: '{rows[0]['label']}': {rows[0]['note']}")
        measured_mm = np.array([row["measured_tre_mm"] for row in measured_rows])
        predicted_mm = np.array([row["predicted_tre_mm"] for row in measured_rows])
        check = {
            "measured_count": len(measured_rows),
            "measured_rms_mm": round(float(np.sqrt(np.mean(measured_mm**2))), 3),
            "measured_max_mm": float(measured_mm.max()),
            "predicted_rms_mm": round(float(np.sqrt(np.mean(predicted_mm**2))), 3),
            "within_twice_predicted_count": int(np.sum(measured_mm <= 2 * predicted_mm)),
            "points": rows,
        }
        archive_previous_outputs(run.directory, (CHECK_FILE,))
        write_json(run.directory / CHECK_FILE, check)
        replace_report_section(run.directory / REPORT_FILE, "check", format_check_section(check))
    return check
