"""`simulate`: a simulated patient, endoscope and rig, written with their ground truth."""

import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from itertools import count
from pathlib import Path

import numpy as np

from endo_nav.geometry.voxel_grid import VoxelGrid
from endo_nav.io.output_directory import archive_previous_outputs, lock_directory
from endo_nav.runtime.errors import InputError
from endo_nav.simulation.anatomy import Anatomy, generate_nasal_anatomy
from endo_nav.simulation.ct_anatomy import apply_decongestion, make_ct_anatomy
from endo_nav.simulation.motion import generate_scope_trajectory, make_insertion_waypoints
from endo_nav.simulation.recording import RECORDING_FILES, simulate_ct_volume, write_recording
from endo_nav.simulation.rig_scenario import write_rig_scenario
from endo_nav.simulation.scope import SimulatedScope
from endo_nav.tools.rig import make_builtin_tool


def _load_patient(ct: Path) -> tuple[Anatomy, VoxelGrid]:
    """Return the anatomy of a CT, and its nasal region in Hounsfield units."""
    # Imported here, so that a procedural simulation does not load the registration.
    from endo_nav.registration.airway import load_airway
    from endo_nav.visualization.slice_renderer import get_display_volume

    airway = load_airway(ct)
    if not airway.nostrils:
        raise InputError("the CT cannot be rendered: it must include the nose, with both nostrils")
    return make_ct_anatomy(airway.sdf_mm, airway.nostrils), get_display_volume(airway)


def write_simulation(
    output_directory: Path,
    seed: int,
    duration_s: float,
    side: str,
    viewing_angle: float,
    image_height: int,
    camera_count: int,
    save_depth: bool,
    update_progress: Callable[[str, int, int | None], None],
    ct: Path | None = None,
    decongestion_mm: float = 0.0,
) -> None:
    """Write an insertion through the `side` nostril, and a rig's view if `camera_count` > 0.

    The patient is that of `ct`, or else procedural. The written CT precedes the decongestion.
    """
    rng = np.random.default_rng(seed)
    anatomy, ct_volume = (generate_nasal_anatomy(rng), None) if ct is None else _load_patient(ct)
    if ct is not None or decongestion_mm > 0:
        ct_volume = ct_volume or simulate_ct_volume(anatomy, rng)
        anatomy = apply_decongestion(anatomy, rng, decongestion_mm)
    scope = SimulatedScope(rng, image_height // 6 * 6)
    waypoints = make_insertion_waypoints(duration_s, anatomy.routes[side])
    poses = generate_scope_trajectory(rng, anatomy, side, waypoints, duration_s, viewing_angle)
    frame_counter = count(1)
    with ExitStack() as stack:
        stack.callback(os.close, lock_directory(output_directory))
        archive_previous_outputs(output_directory, RECORDING_FILES)
        rig_job = None
        if camera_count:
            rig_job = stack.enter_context(ThreadPoolExecutor(1)).submit(
                write_rig_scenario,
                output_directory / "rig",
                np.random.default_rng([seed, 1]),
                poses,
                camera_count,
                make_builtin_tool("endoscope").mesh,
                make_builtin_tool("pointer").mesh,
            )
        write_recording(
            output_directory,
            rng,
            anatomy,
            scope,
            poses,
            lambda: update_progress("simulating", next(frame_counter), len(poses)),
            save_depth,
            ct_volume,
        )
        if rig_job is not None:
            update_progress("rendering the rig's videos", 0, None)
            rig_job.result()
