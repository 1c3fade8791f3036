"""`compare`: a run's surface distance and cross-sections against a CT or another run."""

import os
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from endo_nav.evaluation.cross_sections import CrossSections, SurfacePair, measure_cross_sections
from endo_nav.geometry.mesh import Mesh
from endo_nav.geometry.surface_query import SurfaceQuery
from endo_nav.geometry.transforms import convert_transform_to_mm, remove_scale
from endo_nav.io.files import write_atomically, write_json
from endo_nav.io.meshes import read_mesh, write_mesh
from endo_nav.io.output_directory import MAP_FILE, archive_previous_outputs
from endo_nav.io.trajectory import read_trajectory
from endo_nav.pipeline.run_files import read_run_settings
from endo_nav.registration.result import read_registration
from endo_nav.runtime.arrays import Array
from endo_nav.runtime.errors import InputError, NoResultError
from endo_nav.runtime.logs import register_ct_path
from endo_nav.runtime.process import count_cores
from endo_nav.visualization.colors import map_distances_to_colors
from endo_nav.visualization.html import (
    format_heading,
    format_page,
    format_plot,
    format_table,
    make_axis_layout,
)

_MIN_OBSERVED_RATIO = 0.5
_CT_MARGIN_MM = 15.0  # around the run's surface
_AREA_COLUMNS = ("area", "other_area", "closed_area", "other_closed_area")


@dataclass(frozen=True)
class _Run:
    directory: Path
    mesh: Mesh
    watertight_mesh: Mesh
    S_ct_map: Array | None  # into mm; None if the run is not registered

    def create_queries(self, similarity: Array) -> SurfacePair:
        return SurfacePair(
            SurfaceQuery(self.mesh.transform_vertices(similarity), count_cores()),
            SurfaceQuery(self.watertight_mesh.transform_vertices(similarity), count_cores()),
        )


def _read_run(directory: Path) -> _Run:
    registration = read_registration(directory)
    similarity = None if registration is None else registration.similarity
    return _Run(
        directory,
        read_mesh(directory / "mesh.ply", is_welded=True),
        read_mesh(directory / "mesh_watertight.ply", is_welded=True),
        None if similarity is None else convert_transform_to_mm(similarity),
    )


def _align_runs(run: _Run, other: _Run) -> tuple[Array, Array]:
    """Return each run's similarity to the common frame.

    That is the CT in mm if run is registered, and else its map in percent of the viewing depth.
    """
    if run.S_ct_map is not None and other.S_ct_map is not None:
        return run.S_ct_map, other.S_ct_map
    # Imported here, because a comparison in the CT does not need the tracker.
    from endo_nav.evaluation.map_alignment import align_maps_by_descriptors, refine_with_icp
    from endo_nav.mapping.store import load_map
    from endo_nav.tracking.atlas import find_largest_map

    atlas = load_map(run.directory / MAP_FILE)[0]
    other_atlas = load_map(other.directory / MAP_FILE)[0]
    map_id = find_largest_map(atlas)
    initial_guess = align_maps_by_descriptors(
        other_atlas, find_largest_map(other_atlas), atlas, map_id
    )
    if initial_guess is None:
        raise NoResultError(
            "the two runs have too few consistent descriptor matches: register both to one CT"
        )
    depth = float(np.median(atlas.get_median_depth(atlas.get_keyframe_indices(map_id))))
    S_map_other = refine_with_icp(initial_guess, other.mesh, run.mesh, depth)
    S_common_map = run.S_ct_map
    if S_common_map is None:
        S_common_map = np.diag([*np.full(3, 100 / depth), 1])
    return S_common_map, S_common_map @ S_map_other


def _load_ct_queries(
    directory: Path, ct_path: Path
) -> tuple[_Run, tuple[SurfacePair, SurfacePair]]:
    """Return a registered run, its surfaces in the CT in mm, and the CT's around them.

    The drift correction is left out: it was fitted to the CT, and would hide the map's error.
    """
    from endo_nav.registration.airway import extract_ct_surface, read_ct

    register_ct_path(ct_path)
    settings = read_run_settings(directory)
    with ThreadPoolExecutor(1) as executor:
        ct_job = executor.submit(read_ct, ct_path, settings.registration, settings.ct_series)
        run = _read_run(directory)
        if run.S_ct_map is None:
            raise InputError(f"{directory} is not registered: run endo-nav register on it first")
        surfaces_job = executor.submit(run.create_queries, run.S_ct_map)
        surface = ct_job.result()
        if not isinstance(surface, Mesh):
            vertices_mm = run.watertight_mesh.transform_vertices(run.S_ct_map).vertices
            bounds_mm = np.array(
                [vertices_mm.min(0) - _CT_MARGIN_MM, vertices_mm.max(0) + _CT_MARGIN_MM]
            )
            surface = extract_ct_surface(surface, bounds_mm, settings.registration)
    if len(surface.faces) == 0:
        raise NoResultError(
            f"the CT has no surface within {_CT_MARGIN_MM:g} mm of the run's: "
            "give the CT that the run was registered to"
        )
    query = SurfaceQuery(surface, count_cores())
    return run, (surfaces_job.result(), SurfacePair(query, query))


def _compute_area_error_pct(areas: Array) -> float | None:
    """Return the mean absolute relative difference of (n, 2) areas, ignoring NaN."""
    errors = np.abs(areas[:, 0] / areas[:, 1] - 1)
    errors = errors[np.isfinite(errors)]
    return round(100 * float(errors.mean()), 1) if len(errors) else None


def compare_run(run_dir: str | os.PathLike[str], other: str | os.PathLike[str]) -> dict[str, Any]:
    """Compare a run with other, a CT or a run. Write run_dir/compare, and return its figures."""
    if os.path.exists(Path(other) / MAP_FILE):  # noqa: PTH110
        run, other_run = _read_run(Path(run_dir)), _read_run(Path(other))
        similarity, other_similarity = _align_runs(run, other_run)
        surfaces = run.create_queries(similarity), other_run.create_queries(other_similarity)
    else:
        run, surfaces = _load_ct_queries(Path(run_dir), Path(other))
        assert run.S_ct_map is not None
        similarity = run.S_ct_map
    mesh = run.mesh.transform_vertices(similarity)
    times_s, poses = read_trajectory(run.directory / "trajectory.tum")
    distances = surfaces[1].observed.compute_distances(mesh.vertices)
    sections = measure_cross_sections(times_s, remove_scale(similarity @ poses), surfaces)
    valid_mask = sections.observed_ratios >= _MIN_OBSERVED_RATIO
    is_metric = run.S_ct_map is not None
    metrics = {
        "unit": "mm" if is_metric else "% of viewing depth",
        "distance": {
            "mean": round(float(distances.mean()), 3),
            "median": round(float(np.median(distances)), 3),
            "p95": round(float(np.percentile(distances, 95)), 3),
        },
        "cross_sections": int(valid_mask.sum()),
        "area_error_pct": _compute_area_error_pct(sections.areas[valid_mask]),
        "closed_area_error_pct": _compute_area_error_pct(sections.closed_areas[valid_mask]),
    }
    archive_previous_outputs(run.directory, ("compare",))
    output_directory = run.directory / "compare"
    _write_tables(output_directory, metrics, sections, distances)
    # The color scale is in mm, and a typical viewing depth is 10 mm.
    colors = map_distances_to_colors(distances if is_metric else distances / 10)
    write_mesh(output_directory / "distance.ply", mesh.set_colors(colors))
    return metrics


def _get_columns(sections: CrossSections) -> dict[str, Array]:
    return {
        "time_s": sections.times_s,
        **dict(zip("xyz", sections.planes[:, :3, 3].T, strict=True)),
        **{f"normal_{axis}": sections.planes[:, i, 2] for i, axis in enumerate("xyz")},
        "seen_share": sections.observed_ratios,  # the released name
        **dict(zip(_AREA_COLUMNS, np.c_[sections.areas, sections.closed_areas].T, strict=True)),
        "observed_ratio": sections.observed_ratios,
    }


def _format_rows(columns: dict[str, Array]) -> list[list[str]]:
    rows = zip(*columns.values(), strict=True)
    cells = [[f"{value:.4f}" if np.isfinite(value) else "" for value in row] for row in rows]
    return [list(columns), *cells]


def _write_tables(
    directory: Path, metrics: dict[str, Any], sections: CrossSections, distances: Array
) -> None:
    unit = metrics["unit"]
    columns = _get_columns(sections)
    steps = np.linalg.norm(np.diff(sections.planes[:, :3, 3], axis=0), axis=1)
    curves = [
        {
            "x": np.r_[0, steps.cumsum()],
            "y": columns[name],
            "name": name,
            "line": {"dash": "dot" if "closed" in name else "solid"},
        }
        for name in _AREA_COLUMNS
    ]
    counts, edges = np.histogram(distances, 60, (0, np.percentile(distances, 99) + 1e-9))
    table_columns = {name: columns[name] for name in ("time_s", "observed_ratio", *_AREA_COLUMNS)}
    parts = [
        format_table(metrics.items()),
        format_heading("Cross-sectional area"),
        format_plot(
            curves,
            height=360,
            xaxis=make_axis_layout(f"along the path ({unit})"),
            yaxis=make_axis_layout(f"area ({unit}, squared)"),
        ),
        format_heading("Surface distance"),
        format_plot(
            [{"type": "bar", "x": edges[1:], "y": counts}],
            xaxis=make_axis_layout(unit),
            yaxis=make_axis_layout("vertices"),
        ),
        format_table(_format_rows(table_columns)),
    ]
    write_json(directory / "comparison.json", metrics)
    lines = [",".join(row) + "\n" for row in _format_rows(columns)]
    write_atomically(directory / "cross_sections.csv", "".join(lines))
    write_atomically(directory / "comparison.html", format_page("endo_nav comparison", parts))
