"""The surface's signed distance to the CT, as a PLY file and as a 3D Slicer scene."""

from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from endo_nav.config.options.guidance import GuidanceOptions
from endo_nav.geometry.frames import SECOND_NS
from endo_nav.geometry.mesh import Mesh
from endo_nav.guidance.final_poses import CtTrajectory
from endo_nav.io.meshes import write_mesh
from endo_nav.visualization.colors import map_signed_distances_to_colors
from endo_nav.visualization.slicer_scene import SIGNED_DISTANCE_FIELD, write_slicer_scene

if TYPE_CHECKING:
    from endo_nav.registration.airway import Airway


def write_distance_exports(
    output_directory: Path,
    ct_mesh: Mesh,
    trajectory: CtTrajectory,
    airway: "Airway",
    options: GuidanceOptions,
) -> None:
    """Write distance_to_ct.ply and slicer/scene.mrml. ct_mesh is in the CT, in metres."""
    mesh_mm = replace(ct_mesh, vertices=1000 * ct_mesh.vertices)
    signed_distances_mm = airway.sdf_mm.interpolate_values(mesh_mm.vertices)
    write_mesh(
        output_directory / "distance_to_ct.ply",
        ct_mesh.set_colors(map_signed_distances_to_colors(signed_distances_mm)),
        vertex_fields={SIGNED_DISTANCE_FIELD: signed_distances_mm},
    )
    write_slicer_scene(
        output_directory / "slicer",
        mesh_mm,
        signed_distances_mm,
        airway.hounsfield,
        trajectory.stamps_ns / SECOND_NS,
        trajectory.poses,
        (options.window_hu, options.level_hu),
    )
