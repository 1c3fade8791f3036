"""The `resection` directory of a registered run, and its section of the report."""

import logging
from dataclasses import replace
from pathlib import Path

import numpy as np
from scipy import ndimage

from endo_nav.config.settings import Settings
from endo_nav.geometry.mesh import extract_isosurface
from endo_nav.geometry.transforms import get_scale
from endo_nav.geometry.voxel_grid import VoxelGrid
from endo_nav.io.files import write_json
from endo_nav.io.meshes import read_mesh
from endo_nav.pipeline.results import FinalMap
from endo_nav.registration.resection import (
    OBSERVED_LABEL,
    UNOBSERVED_LABEL,
    compute_volume_ml,
    find_resection,
)
from endo_nav.runtime.arrays import Array
from endo_nav.visualization.report_sections import format_resection_section
from endo_nav.visualization.slice_renderer import draw_slices, get_display_volume

logger = logging.getLogger(__name__)

VOLUMES_FILE = "resection/resection.json"
_AIR_HU = -1000
_SEGMENTS = {
    OBSERVED_LABEL: ("Removed, observed", (255, 70, 70)),
    UNOBSERVED_LABEL: ("Removed, unobserved", (255, 210, 60)),
}


def _draw_slices(hounsfield: VoxelGrid, labels: VoxelGrid, settings: Settings) -> Array:
    """Return the three slices through the removed voxel that is nearest to their centroid."""
    box = ndimage.find_objects((labels.values > 0).view(np.uint8))[0]
    values = np.pad(labels.values[box], 1)
    origin_mm = labels.convert_indices_to_points(np.array([axis.start - 1 for axis in box]))
    outlines = [
        (extract_isosurface((values == label) - 0.5, origin_mm, labels.spacing), color)
        for label, (_, color) in reversed(_SEGMENTS.items())
    ]
    points_mm = origin_mm + labels.spacing * np.argwhere(values == OBSERVED_LABEL)
    center_mm = points_mm[np.linalg.norm(points_mm - points_mm.mean(0), axis=1).argmin()]
    return draw_slices(hounsfield, center_mm, settings.guidance, outlines)


def write_resection(directory: Path, final_map: FinalMap, settings: Settings) -> str:
    """Write the removed volume and, unless it is zero, the updated CT.

    Returns the report's section on it, or "" if nothing was removed.
    """
    watertight_path = directory / "mesh_watertight.ply"
    airway = final_map.airway
    registration = final_map.registration
    if airway is None or registration is None or registration.similarity is None:
        return ""
    if not watertight_path.exists():
        return ""
    mesh_mm, watertight_mesh_mm = (
        replace(mesh, vertices=1000 * registration.transform_points_to_ct(mesh.vertices))
        for mesh in (final_map.mesh, read_mesh(watertight_path, is_welded=True))
    )
    atlas = final_map.atlas
    median_depth = np.median(atlas.get_median_depth(atlas.get_keyframe_indices(final_map.map_id)))
    viewing_depth_mm = float(1000 * get_scale(registration.similarity) * median_depth)
    labels = find_resection(
        airway.sdf_mm, mesh_mm, watertight_mesh_mm, viewing_depth_mm, settings.fusion
    )
    observed_ml = compute_volume_ml(labels, OBSERVED_LABEL)
    unobserved_ml = compute_volume_ml(labels, UNOBSERVED_LABEL)
    volumes = {
        "removed_volume_ml": round(observed_ml + unobserved_ml, 3),
        "observed_volume_ml": round(observed_ml, 3),
        "unobserved_volume_ml": round(unobserved_ml, 3),
    }
    logger.info("Removed tissue: %s", volumes)
    write_json(directory / VOLUMES_FILE, volumes)
    if observed_ml == 0:
        return ""
    # Imported here, so that a run without a CT does not load SimpleITK.
    from endo_nav.io.resection_files import write_nrrd

    hounsfield = get_display_volume(airway)
    values = np.where(labels.values == OBSERVED_LABEL, _AIR_HU, np.rint(hounsfield.values))
    updated = replace(hounsfield, values=values.astype(np.int16))
    write_nrrd(directory / "resection/ct_updated.nrrd", updated)
    write_nrrd(directory / "resection/removed_tissue.seg.nrrd", labels, _SEGMENTS)
    return format_resection_section(volumes, _draw_slices(hounsfield, labels, settings))
