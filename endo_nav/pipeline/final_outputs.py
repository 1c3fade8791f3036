"""The files that depend on the final registration: poses, meshes, the summary and the report."""

import json
import logging
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from endo_nav.config.settings import Settings
from endo_nav.geometry.mesh import Mesh
from endo_nav.geometry.transforms import transform_points
from endo_nav.guidance.final_poses import CtTrajectory, compute_ct_trajectory
from endo_nav.guidance.proximity import ProximityMonitor
from endo_nav.io.files import read_small_file, write_atomically, write_json
from endo_nav.io.meshes import write_mesh
from endo_nav.io.output_directory import CT_FILES, MAP_FILE, archive_previous_outputs
from endo_nav.io.slicer import write_slicer_files
from endo_nav.io.trajectory import write_trajectory
from endo_nav.mapping.store import load_map
from endo_nav.pipeline.frame_log import format_predicted_tres, read_frame_records
from endo_nav.pipeline.resection_output import write_resection
from endo_nav.pipeline.results import FinalMap
from endo_nav.pipeline.run_files import REPORT_FILE, SUMMARY_FILE
from endo_nav.pipeline.statistics import RunStatistics
from endo_nav.registration.result import REGISTRATION_FILE, Registration
from endo_nav.runtime.arrays import Array
from endo_nav.runtime.errors import InputError
from endo_nav.runtime.logs import redact_text
from endo_nav.visualization.exports import write_distance_exports
from endo_nav.visualization.gltf import format_gltf, read_gltf, transform_gltf
from endo_nav.visualization.report import RunReport
from endo_nav.visualization.report_sections import replace_report_section
from endo_nav.visualization.review import ReviewFrame, read_review_frames
from endo_nav.visualization.texture import build_textured_mesh, select_texture_views

logger = logging.getLogger(__name__)

GLTF_FILE = "mesh.glb"


@dataclass(frozen=True)
class RunRecord:
    """What the report shows of a run, besides its map."""

    summary: dict[str, Any]
    statistics: RunStatistics
    proximity_monitor: ProximityMonitor
    review_frames: Sequence[ReviewFrame]
    is_reregistered: bool = False


def summarize_registration(registration: Registration) -> dict[str, Any]:
    values = registration.to_dict()
    return {name: values[name] for name in ("state", "reason", "predicted_tre_mm")}


def write_final_outputs(
    directory: Path,
    settings: Settings,
    final_map: FinalMap,
    record: RunRecord | None,
    gltf: bytes | None = None,
) -> None:
    """Without `record`, there is no summary and no report. `gltf` is mesh.glb, if it is current."""
    ct_trajectory = write_ct_poses(directory, settings, final_map)
    mesh = replace(final_map.mesh, vertices=_correct_drift(final_map.mesh.vertices, final_map))

    def write_meshes() -> None:
        if not len(mesh.faces):
            return
        if ct_trajectory is not None:
            _write_ct_meshes(directory, settings, final_map, mesh, ct_trajectory)
        _write_gltf_files(directory, final_map, gltf)

    with ThreadPoolExecutor(2) as executor:
        mesh_job = executor.submit(write_meshes)
        resection_job = executor.submit(write_resection, directory, final_map, settings)
        if record is not None:
            _write_report(directory, settings, final_map, mesh, record)
        mesh_job.result()
        if section := resection_job.result():
            replace_report_section(directory / REPORT_FILE, "resection", section)


def rewrite_final_outputs(directory: Path, settings: Settings, final_map: FinalMap) -> None:
    """Archive every file that describes the earlier registration, and write it anew.

    The keyframes of final_map need no images: they are loaded if mesh.glb is not current.
    """
    registration, airway = final_map.registration, final_map.airway
    assert registration is not None
    assert airway is not None
    # Whatever can be refused is read before anything is archived.
    proximity_monitor = ProximityMonitor(settings)
    review_frames = read_review_frames(directory)
    summary = _read_json(directory / SUMMARY_FILE)
    earlier_notes = _read_json(directory / REGISTRATION_FILE).get("details", {}).get("ct_notes", [])
    gltf = read_gltf(directory / GLTF_FILE, final_map.mesh)
    if gltf is None and len(final_map.mesh.faces):
        final_map = replace(final_map, atlas=load_map(directory / MAP_FILE)[0])
    record = None
    if "warnings" in summary:  # a run that was killed has no summary
        warnings = [text for text in summary["warnings"] if text not in earlier_notes]
        summary |= {
            "warnings": [*warnings, *map(redact_text, airway.notes)],
            "registration": summarize_registration(registration),
        }
        statistics = RunStatistics(read_frame_records(directory))
        record = RunRecord(summary, statistics, proximity_monitor, review_frames, True)
    archive_previous_outputs(directory, (*CT_FILES, SUMMARY_FILE, REPORT_FILE))
    write_final_outputs(directory, settings, final_map, record, gltf)


def write_ct_poses(directory: Path, settings: Settings, final_map: FinalMap) -> CtTrajectory | None:
    """Write registration.json and, if registered, the returned poses in the CT."""
    registration = final_map.registration
    if registration is None:
        return None
    write_json(directory / REGISTRATION_FILE, registration.to_dict())
    if registration.similarity is None:
        return None
    sdf_mm = None if final_map.airway is None else final_map.airway.sdf_mm
    trajectory = compute_ct_trajectory(
        final_map.trajectory, registration, sdf_mm, settings.integrity
    )
    write_trajectory(directory / "trajectory_ct.tum", trajectory.stamps_ns, trajectory.poses)
    write_atomically(
        directory / "predicted_tre.txt",
        format_predicted_tres(trajectory.predicted_tres_mm.tolist()),
    )
    logger.info(
        "%d of %d final poses are within alert_limit_mm",
        len(trajectory.poses),
        len(final_map.trajectory.poses),
    )
    return trajectory


def _correct_drift(points: Array, final_map: FinalMap) -> Array:
    """Return the map points that the registration's similarity alone puts where `points` belong."""
    registration = final_map.registration
    if registration is None or registration.similarity is None or not len(points):
        return points
    ct_points = registration.transform_points_to_ct(points)
    return transform_points(np.linalg.inv(registration.similarity), ct_points)


def _write_ct_meshes(
    directory: Path,
    settings: Settings,
    final_map: FinalMap,
    corrected_mesh: Mesh,
    trajectory: CtTrajectory,
) -> None:
    assert final_map.registration is not None
    similarity = final_map.registration.similarity
    assert similarity is not None
    ct_mesh = corrected_mesh.transform_vertices(similarity)
    write_mesh(directory / "mesh_ct.ply", ct_mesh)
    write_slicer_files(directory / "slicer", corrected_mesh, similarity)
    if final_map.airway is not None:
        write_distance_exports(directory, ct_mesh, trajectory, final_map.airway, settings.guidance)


def _write_gltf_files(directory: Path, final_map: FinalMap, gltf: bytes | None) -> None:
    if gltf is None:
        views = select_texture_views(final_map.atlas, final_map.map_id)
        gltf = format_gltf(build_textured_mesh(final_map.mesh, views), final_map.mesh)
        write_atomically(directory / GLTF_FILE, gltf)
    registration = final_map.registration
    if registration is not None and registration.similarity is not None:
        ct_gltf = transform_gltf(gltf, registration.transform_points_to_ct)
        write_atomically(directory / "mesh_ct.glb", ct_gltf)


def _write_report(
    directory: Path,
    settings: Settings,
    final_map: FinalMap,
    corrected_mesh: Mesh,
    record: RunRecord,
) -> None:
    """Write summary.json and report.html, which reads the CT trajectories from disk."""
    write_json(directory / SUMMARY_FILE, record.summary)
    statistics = record.statistics
    series = {
        "latency (ms)": np.array(statistics.latencies_ms),
        "landmarks in view": np.array(statistics.landmark_counts),
    }
    poses = final_map.trajectory.poses.copy()
    poses[:, :3, 3] = _correct_drift(poses[:, :3, 3], final_map)  # only the positions are drawn
    report = RunReport(
        directory,
        record.summary,
        np.array(statistics.stamps_ns),
        series,
        statistics.state_changes,
        poses,
        corrected_mesh,
        final_map.registration,
        final_map.airway,
        settings,
        record.proximity_monitor,
        record.review_frames,
        record.is_reregistered,
    )
    write_atomically(directory / REPORT_FILE, report.format_page())


def _read_json(path: Path) -> dict[str, Any]:
    """A file that is missing or damaged counts as empty."""
    try:
        values = json.loads(read_small_file(path))
    except (InputError, ValueError):
        return {}
    return values if isinstance(values, dict) else {}
