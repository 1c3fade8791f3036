"""`register`: registration of a finished run."""

import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from endo_nav.config.settings import Settings, merge_settings
from endo_nav.io.markups import Markup, read_fiducials
from endo_nav.pipeline.run_files import read_run_settings, write_run_settings
from endo_nav.pipeline.warm_up import ensure_compiled
from endo_nav.registration.fiducials import make_fiducial_matches
from endo_nav.registration.paired_point import register_paired_points
from endo_nav.registration.result import Registration
from endo_nav.runtime.arrays import Array
from endo_nav.runtime.errors import InputError
from endo_nav.runtime.libraries import import_open3d
from endo_nav.runtime.logs import open_log_file, register_ct_path

if TYPE_CHECKING:
    from endo_nav.pipeline.finished_run import FinishedRun
    from endo_nav.registration.airway import Airway

_MAX_AIMING_GAP_S = 0.1

# Fiducials, and for each a T_map_camera that has it on the optical axis.
type _FiducialViews = tuple[list[Markup], list[Array]]


def register_run(
    run_dir: str | os.PathLike[str],
    ct: str | os.PathLike[str],
    settings: Settings | None = None,
    aimed_at: Sequence[float] = (),
    region: Sequence[float] | Array | None = None,
    picks: str | os.PathLike[str] | None = None,
    camera: str | os.PathLike[str] | None = None,
) -> Registration:
    """Register a finished run to `ct`, and rewrite its CT files, summary and report.

    Args:
        settings: Its explicitly set values override those that the run saved.
        aimed_at: For each fiducial, the time in seconds at which it was in the centre of the view.
        region: The LPS centre and the radius of a region to register locally, in mm.
        picks: Instead of `aimed_at`, a table with the columns label, time_s, u and v.
        camera: The source video's calibration, for `picks`. Default: the copy in `run_dir`.
    """
    # The other imports follow the start of the CT's thread, and so run beside it.
    from endo_nav.registration.airway import load_airway

    register_ct_path(ct)
    region_mm = None if region is None else _validate_region(region)
    directory = Path(run_dir)
    saved_settings = read_run_settings(directory)
    settings = merge_settings(saved_settings, settings or {})
    if picks is not None and (aimed_at or not settings.landmarks):
        raise InputError("--picks requires --landmarks, and replaces --aimed-at")
    ensure_compiled()
    with ThreadPoolExecutor(1) as executor:
        airway_job = executor.submit(
            load_airway, Path(ct), settings.registration, settings.ct_series
        )
        from endo_nav.pipeline.final_outputs import rewrite_final_outputs
        from endo_nav.pipeline.finished_run import FinishedRun
        from endo_nav.pipeline.output_writer import OutputWriter
        from endo_nav.pipeline.results import FinalMap

        run = FinishedRun(directory)
        with OutputWriter(directory):  # for its lock
            open_log_file(directory)
            if picks is None:
                views = _read_aimed_views(run, settings.landmarks, aimed_at)
            else:
                camera_path = None if camera is None else Path(camera)
                views = _read_picked_views(run, settings.landmarks, Path(picks), camera_path)
            mesh = run.mesh
            import_open3d()  # for the resection
            airway = airway_job.result()
            registration = _register_map(run, airway, views, settings, region_mm)
            final_map = FinalMap(run.atlas, run.map_id, run.trajectory, mesh, registration, airway)
            rewrite_final_outputs(directory, settings, final_map)
            if settings.ct_series != saved_settings.ct_series:  # `compare` must read the same one
                changes = {"ct_series": settings.ct_series}
                write_run_settings(directory, merge_settings(saved_settings, changes))
    return registration


def _validate_region(region: Sequence[float] | Array) -> Array:
    region_mm = np.asarray(region, float)
    if region_mm.shape != (4,) or not np.isfinite(region_mm).all() or region_mm[3] <= 0:
        raise InputError(
            f"region is {region_mm.tolist()}: it must be x, y, z and a radius above 0, in mm"
        )
    return region_mm


def _read_aimed_views(
    run: "FinishedRun", landmarks: str, times_s: Sequence[float]
) -> _FiducialViews:
    fiducials = read_fiducials(Path(landmarks)) if landmarks else []
    if len(times_s) != len(fiducials):
        raise InputError(
            f"there are {len(fiducials)} landmarks and {len(times_s)} times: "
            "give --picks, or --aimed-at once for each"
        )
    poses = []
    for time_s in times_s:
        if (pose := run.find_pose(time_s, _MAX_AIMING_GAP_S)) is None:
            raise InputError(run.describe_missing_pose(time_s))
        poses.append(pose)
    return fiducials, poses


def _read_picked_views(
    run: "FinishedRun", landmarks: str, picks_path: Path, camera_path: Path | None
) -> _FiducialViews:
    """Of several picks of one landmark, the last is used."""
    fiducials = {}
    poses = {}
    for picked in run.read_picked_fiducials(Path(landmarks), picks_path, camera_path):
        label = picked.pick.label
        if picked.view_pose is None:
            reason = run.describe_missing_pose(picked.pick.time_s)
            raise InputError(f"{picks_path}: '{label}': {reason}; pick it in another frame")
        fiducials[label] = replace(picked.fiducial, label=label)
        poses[label] = picked.view_pose
    return list(fiducials.values()), list(poses.values())


def _register_map(
    run: "FinishedRun",
    airway: "Airway",
    views: _FiducialViews,
    settings: Settings,
    region_mm: Array | None,
) -> Registration:
    """Without an airway, the fiducials alone give the registration."""
    from endo_nav.pipeline.registration_source import OperatorInput
    from endo_nav.pipeline.registration_worker import RegistrationWorker
    from endo_nav.registration.airway import NO_AIRWAY_REASON

    fiducials, poses = views
    if not fiducials or airway.invalid_reason != NO_AIRWAY_REASON:
        worker = RegistrationWorker(airway, settings, fiducials=fiducials)
        worker.restore_operator_input(
            OperatorInput(False, tuple(poses), run.map_id, request_count=1)
        )
        return worker.register_final_map(run.snapshot, region_mm=region_mm)
    candidates = [run.find_surface_points(pose) for pose in poses]
    matches = make_fiducial_matches(fiducials, poses, candidates, settings.registration)
    registration = register_paired_points(airway.sdf_mm, matches, run.mesh.vertices)
    return replace(
        registration,
        map_id=run.map_id,
        revision=run.snapshot.map_revision,
        details=registration.details | {"ct_notes": airway.notes},
    )
