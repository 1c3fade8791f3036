"""Simulated insertions and operations in the real CTs that are reserved for scoring.

These are the parts `patients` and `operations` of simulated.py.
"""

from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from functools import cache
from multiprocessing import get_context

import common  # isort: skip

import numpy as np

from endo_nav.evaluation.harness import SimulationHarness
from endo_nav.evaluation.scenarios import make_anatomy_from_airway, plan_operation
from endo_nav.evaluation.trajectory_metrics import compute_target_errors_mm
from endo_nav.geometry.frames import SECOND_NS
from endo_nav.guidance.final_poses import compute_ct_trajectory
from endo_nav.mapping.snapshot import MapSnapshot
from endo_nav.registration.airway import Airway, load_airway
from endo_nav.registration.registrar import Registrar
from endo_nav.runtime.arrays import Array
from endo_nav.runtime.process import count_cores
from endo_nav.simulation.anatomy import Anatomy
from endo_nav.simulation.ct_anatomy import apply_decongestion
from endo_nav.simulation.motion import FPS, generate_scope_trajectory, make_insertion_waypoints
from endo_nav.simulation.scope import SimulatedScope

CT_PATHS = sorted((common.DATA_DIRECTORY / "cts").glob("P[0-9][0-9][0-9].nrrd"))[15:]
SIDES = ("right", "left")
IMAGE_HEIGHT = 324
INSERTION_S = 12
STAGE_S = 4.5
OPERATION_CASES = (0, 5, 10, 15)
BLIND_FRAME_COUNT = 10  # between two stages, while the endoscope is withdrawn
SNAPSHOT_INTERVAL_FRAMES = 20
ALERT_LIMIT_MM = 2.0

type Stage = tuple[Anatomy, Array]  # with the (n, 4, 4) poses on its grid


@dataclass(frozen=True)
class RunErrors:
    """The target error of each rendered frame; NaN without a pose in the CT."""

    live_mm: Array
    final_mm: Array
    snapshots: list[MapSnapshot]


@cache
def get_airway(patient_index: int) -> Airway:
    return load_airway(CT_PATHS[patient_index % len(CT_PATHS)])


def make_patient(airway: Airway, case_index: int) -> tuple[np.random.Generator, Anatomy, str]:
    """Return the generator, the anatomy, decongested by up to 1 mm, and the side of one case."""
    rng = np.random.default_rng(case_index)
    anatomy = apply_decongestion(make_anatomy_from_airway(airway), rng, rng.uniform(0, 1))
    return rng, anatomy, SIDES[case_index % 2]


def plan_insertion_stages(rng: np.random.Generator, anatomy: Anatomy, side: str) -> list[Stage]:
    waypoints_mm = make_insertion_waypoints(INSERTION_S, anatomy.routes[side])
    return [(anatomy, generate_scope_trajectory(rng, anatomy, side, waypoints_mm, INSERTION_S))]


def plan_operation_stages(rng: np.random.Generator, anatomy: Anatomy, side: str) -> list[Stage]:
    stages = []
    for stage_anatomy, depth_mm in plan_operation(anatomy, side):
        poses = generate_scope_trajectory(rng, stage_anatomy, side, [4, depth_mm], STAGE_S)
        stages.append((stage_anatomy, poses))
    return stages


def run_stages(airway: Airway, rng: np.random.Generator, stages: list[Stage]) -> RunErrors:
    scope = SimulatedScope(rng, IMAGE_HEIGHT)
    harness = SimulationHarness(scope, common.get_default_networks(), airway=airway)
    column, row = np.rint(scope.calibration.K[:2, 2]).astype(int)
    depths_by_frame = {}
    snapshots = []
    with harness.navigator as navigator:
        for anatomy, poses in stages:
            harness.process_black_frames(BLIND_FRAME_COUNT if harness.results else 0)
            for pose in poses:
                image, rendering = scope.render_frame(anatomy, pose)
                depths_by_frame[len(harness.results)] = rendering.depth[row, column]
                harness.process_image(image, anatomy.convert_poses_to_ct(pose), fuse=False)
                if len(harness.results) % SNAPSHOT_INTERVAL_FRAMES == 0:
                    snapshots.append(navigator.get_map_snapshot())
        registration = navigator.finish_mapping().registration
        snapshots.append(navigator.get_map_snapshot())
        trajectory = navigator.get_trajectory()
    frame_indices = list(depths_by_frame)
    live_poses, final_poses = np.full((2, len(harness.results), 4, 4), np.nan)
    for index, result in enumerate(harness.results):
        if result.ct_pose is not None:
            live_poses[index] = result.ct_pose.T_ct_camera
    if registration is not None and registration.similarity is not None:
        final = compute_ct_trajectory(
            trajectory, registration, navigator.airway.sdf_mm, navigator.settings.integrity
        )
        final_poses[np.rint(final.stamps_ns * FPS / SECOND_NS).astype(int)] = final.poses
    true_poses = np.array(harness.ground_truth_poses)[frame_indices]
    depths_m = np.array(list(depths_by_frame.values()))
    live_mm, final_mm = (
        compute_target_errors_mm(true_poses, poses[frame_indices], depths_m)
        for poses in (live_poses, final_poses)
    )
    return RunErrors(live_mm, final_mm, snapshots)


def check_wrong_ct(patient_index: int, offset: int, snapshots: list[MapSnapshot]) -> bool:
    """Return whether another patient's CT is accepted for any snapshot, or for the final map."""
    wrong_airway = get_airway((patient_index + offset) % len(CT_PATHS))
    # Some scans occur twice in the data set, with consecutive numbers.
    assert not np.array_equal(wrong_airway.sdf_mm.values, get_airway(patient_index).sdf_mm.values)
    registrar = Registrar(wrong_airway)
    results = [registrar.update_registration(snapshot, None) for snapshot in snapshots[:-1]]
    results.append(registrar.register_final_map(snapshots[-1]))
    return any(result.similarity is not None for result in results)


def summarize_errors(name: str, errors_mm: Array) -> dict[str, float]:
    published_mm = errors_mm[np.isfinite(errors_mm)]
    return {
        f"{name}_availability": len(published_mm) / len(errors_mm),
        f"{name}_mean_mm": float(published_mm.mean()) if len(published_mm) else np.nan,
        f"{name}_max_mm": float(published_mm.max(initial=0)),
        f"{name}_misleading": int(np.sum(published_mm > ALERT_LIMIT_MM)),
    }


def run_insertion(case_index: int) -> dict[str, float]:
    patient_index = case_index // 2
    airway = get_airway(patient_index)
    rng, anatomy, side = make_patient(airway, case_index)
    errors = run_stages(airway, rng, plan_insertion_stages(rng, anatomy, side))
    metrics = summarize_errors("live", errors.live_mm) | summarize_errors("final", errors.final_mm)
    offset = 3 + 4 * (case_index % 2)
    metrics["wrong_ct_accepted"] = int(check_wrong_ct(patient_index, offset, errors.snapshots))
    common.print_metrics(f"{CT_PATHS[patient_index].stem} {side}", **metrics)
    return metrics


def measure_insertions() -> None:
    """Insert for 12 s through each nostril of each patient; offer each map to a wrong CT too."""
    case_indices = common.limit_cases(range(2 * len(CT_PATHS)))
    with ProcessPoolExecutor(count_cores(), get_context("fork")) as executor:
        runs = list(executor.map(run_insertion, case_indices))
    columns = {name: np.array([run[name] for run in runs]) for name in runs[0]}
    common.print_metrics(
        "insertions",
        registered=f"{np.isfinite(columns['final_mean_mm']).sum()}/{len(runs)}",
        final_mean_mm=np.nanmean(columns["final_mean_mm"]),
        worst_run_mm=np.nanmax(columns["final_mean_mm"]),
        live_mean_mm=np.nanmean(columns["live_mean_mm"]),
        live_max_mm=columns["live_max_mm"].max(),
        mean_availability=columns["live_availability"].mean(),
        min_availability=columns["live_availability"].min(),
        misleading=int(np.sum(columns["live_misleading"] + columns["final_misleading"])),
        wrong_ct_accepted=int(columns["wrong_ct_accepted"].sum()),
    )


def measure_operations() -> None:
    """Open the maxillary sinus, then the ethmoid cells; score the frames in the CT's tissue."""
    for case_index in common.limit_cases(OPERATION_CASES):
        airway = get_airway(case_index // 2)
        rng, anatomy, side = make_patient(airway, case_index)
        stages = plan_operation_stages(rng, anatomy, side)
        errors = run_stages(airway, rng, stages)
        positions_mm = 1000 * np.concatenate([poses[:, :3, 3] for _, poses in stages])
        tissue_mask = airway.sdf_mm.interpolate_values(positions_mm + anatomy.origin_mm) < 0
        common.print_metrics(
            f"{CT_PATHS[case_index // 2].stem} {side}",
            tissue_frame_count=int(tissue_mask.sum()),
            **summarize_errors("live", errors.live_mm),
            **summarize_errors("live_tissue", errors.live_mm[tissue_mask]),
            **summarize_errors("final_tissue", errors.final_mm[tissue_mask]),
        )
