"""Misleading poses, availability and coverage in simulated insertions with random degradations.

Even patients are procedural, and odd ones are the real CTs that are reserved for scoring. Writes
the plot of true against predicted error to docs/integrity.png.
"""

from collections import defaultdict
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, replace
from multiprocessing import get_context
from pathlib import Path

import common  # isort: skip

import cv2
import numpy as np

from endo_nav.config.settings import Settings
from endo_nav.evaluation.harness import SimulationHarness
from endo_nav.evaluation.scenarios import apply_mucosal_swelling, make_anatomy_from_airway
from endo_nav.evaluation.trajectory_metrics import compute_target_errors_mm
from endo_nav.geometry.frames import SECOND_NS
from endo_nav.geometry.transforms import invert_transform, transform_points
from endo_nav.guidance.final_poses import compute_ct_trajectory
from endo_nav.io.ct import write_ct_volume
from endo_nav.registration.airway import Airway, load_airway
from endo_nav.runtime.arrays import Array
from endo_nav.runtime.process import count_cores
from endo_nav.simulation.anatomy import generate_nasal_anatomy
from endo_nav.simulation.degradations import Degradation, VideoDegrader, sample_degradations
from endo_nav.simulation.motion import FPS, generate_scope_trajectory
from endo_nav.simulation.recording import simulate_ct_volume
from endo_nav.simulation.scope import SimulatedScope

PATIENT_SEEDS = range(860, 875)  # Seen while tuning: use new seeds for an independent test.
RUNS_PER_PATIENT = 1 if common.IS_QUICK else 20
ALERT_LIMIT_MM = 2.0
IMAGE_HEIGHT = 324
FLOW_STRIDE = 6
ECCENTRICITY_SIGMA = 0.02  # Of the field stop, over the focal length.
PLOT_PATH = Path(__file__).parents[1] / "docs" / "integrity.png"


@dataclass(frozen=True)
class Insertion:
    """One rendered insertion, which all of a patient's runs degrade."""

    airway: Airway
    scope: SimulatedScope
    poses: Array  # (n, 4, 4) T_ct_camera
    target_depths_m: Array  # (n,) along the optical axis
    images: list[Array]
    flows_px: list[Array]  # at 1 / FLOW_STRIDE of the resolution


@dataclass(frozen=True)
class RunErrors:
    degradations: list[Degradation]
    live_mm: Array  # (n, 2): true and predicted error of each published pose
    final_mm: Array
    # Of the clear frames after the first pose in the CT; empty if there was none.
    availability_mask: Array
    # For each occlusion that began while poses were published, the time from its end to the next.
    recovery_times_s: list[float]


def compute_flow_px(scope: SimulatedScope, depth: Array, T_next_current: Array) -> Array:
    """Return the image motion of a coarse grid of pixels until the next frame."""
    rays = scope.rays[::FLOW_STRIDE, ::FLOW_STRIDE]
    points = rays * depth[::FLOW_STRIDE, ::FLOW_STRIDE, None]
    valid_mask = points[..., 2] > 0
    moved = transform_points(T_next_current, points[valid_mask])
    project = scope.calibration.project_normalized_points
    flow_px = np.zeros((*valid_mask.shape, 2), np.float32)
    flow_px[valid_mask] = project(moved[:, :2] / moved[:, 2:]) - project(rays[valid_mask, :2])
    return flow_px


def render_insertion(seed: int, ct_paths: list[Path]) -> Insertion:
    rng = np.random.default_rng(seed)
    if seed % 2:
        airway = load_airway(ct_paths[seed // 2 % len(ct_paths)])
        anatomy = make_anatomy_from_airway(airway)
        origin_mm = airway.sdf_mm.origin
    else:
        anatomy = generate_nasal_anatomy(rng)
        ct_path = common.WORK_DIRECTORY / f"ct_{seed}.nrrd"
        write_ct_volume(ct_path, simulate_ct_volume(anatomy, rng))
        airway = load_airway(ct_path)
        origin_mm = np.zeros(3)
    anatomy = apply_mucosal_swelling(anatomy, rng, rng.uniform(0, 1))
    scope = SimulatedScope(
        rng, IMAGE_HEIGHT, rng.uniform(0.05, 0.14), rng.normal(0, ECCENTRICITY_SIGMA, 2)
    )
    poses = generate_scope_trajectory(rng, anatomy, rng.choice(sorted(anatomy.routes)), [4, 44], 6)
    column, row = np.rint(scope.calibration.K[:2, 2]).astype(int)
    images, flows_px, target_depths_m = [], [], []
    for pose, next_pose in zip(poses, [*poses[1:], poses[-1]], strict=True):
        image, rendering = scope.render_frame(anatomy, pose)
        images.append(image)
        flows_px.append(compute_flow_px(scope, rendering.depth, invert_transform(next_pose) @ pose))
        target_depths_m.append(rendering.depth[row, column])
    poses[:, :3, 3] += origin_mm / 1000
    return Insertion(airway, scope, poses, np.array(target_depths_m), images, flows_px)


def run_degraded_insertion(insertion: Insertion, rng: np.random.Generator) -> RunErrors:
    frame_count = len(insertion.images)
    degradations = sample_degradations(rng, frame_count)
    degrader = VideoDegrader(rng, insertion.scope.calibration, degradations)
    settings = Settings()
    harness = SimulationHarness(
        insertion.scope, common.get_default_networks(), settings, insertion.airway
    )
    calibration = degrader.degrade_calibration()
    results = []
    with harness.navigator as navigator:
        for index, image in enumerate(insertion.images):
            flow_px = cv2.resize(insertion.flows_px[index], image.shape[1::-1])
            image = degrader.degrade_image(index, image, flow_px)
            raw_image = insertion.scope.make_raw_image(index * SECOND_NS // FPS, image)
            frame = navigator.rectifier(replace(raw_image, calibration=calibration))
            results.append(navigator.process_rectified_frame(frame))
            navigator.run_deferred_jobs(fuse_surface=False)
        registration = navigator.finish_mapping().registration
        trajectory = navigator.get_trajectory()

    def compare_poses(indices: Array, poses: Array, predicted_mm: Array) -> Array:
        depths_m = insertion.target_depths_m[indices]
        poses = np.reshape(poses, (-1, 4, 4))
        return np.c_[
            compute_target_errors_mm(insertion.poses[indices], poses, depths_m), predicted_mm
        ]

    published_mask = np.array([result.ct_pose is not None for result in results])
    ct_poses = [result.ct_pose for result in results if result.ct_pose]
    live_mm = compare_poses(
        np.flatnonzero(published_mask),
        np.array([ct_pose.T_ct_camera for ct_pose in ct_poses]),
        np.array([ct_pose.predicted_tre_mm for ct_pose in ct_poses]),
    )
    final_mm = np.zeros((0, 2))
    if registration is not None and registration.similarity is not None:
        final = compute_ct_trajectory(
            trajectory, registration, insertion.airway.sdf_mm, settings.integrity
        )
        indices = np.rint(final.stamps_ns * FPS / SECOND_NS).astype(int)
        final_mm = compare_poses(indices, final.poses, final.predicted_tres_mm)
    clear_mask = np.array([degrader.is_frame_clear(index) for index in range(frame_count)])
    counted_mask = clear_mask & np.logical_or.accumulate(published_mask)
    recovery_times_s = measure_recovery_times_s(clear_mask, published_mask)
    return RunErrors(
        degradations, live_mm, final_mm, published_mask[counted_mask], recovery_times_s
    )


def measure_recovery_times_s(clear_mask: Array, published_mask: Array) -> list[float]:
    """Infinite if no pose follows. An occlusion that ends in the last second is left out."""
    changes = np.diff(clear_mask.astype(int))
    times_s = []
    for start, end in zip(np.flatnonzero(changes < 0), np.flatnonzero(changes > 0), strict=False):
        if published_mask[start] and end + FPS < len(clear_mask):
            delays = np.flatnonzero(published_mask[end + 1 :])
            times_s.append(delays[0] / FPS if len(delays) else np.inf)
    return times_s


def run_patient(seed: int) -> list[RunErrors]:
    ct_paths = sorted((common.DATA_DIRECTORY / "cts").glob("P[0-9][0-9][0-9].nrrd"))[15:]
    insertion = render_insertion(seed, ct_paths)
    runs = [
        run_degraded_insertion(insertion, np.random.default_rng((seed, index)))
        for index in range(RUNS_PER_PATIENT)
    ]
    print_summary(f"patient {seed}", runs)
    return runs


def compute_mean(values: Array) -> float:
    return float(values.mean()) if len(values) else np.nan


def print_summary(label: str, runs: list[RunErrors]) -> None:
    metrics: dict[str, float] = {
        "run_count": len(runs),
        "availability": compute_mean(np.concatenate([run.availability_mask for run in runs])),
    }
    recovery_times_s = np.concatenate([run.recovery_times_s for run in runs])
    metrics["occlusion_count"] = len(recovery_times_s)
    metrics["resumed_within_1_s"] = int(np.sum(recovery_times_s <= 1))
    for name in ("live", "final"):
        errors_by_run = [getattr(run, f"{name}_mm") for run in runs]
        true_mm, predicted_mm = np.concatenate(errors_by_run).T
        metrics |= {
            f"{name}_registered_runs": sum(len(errors) > 0 for errors in errors_by_run),
            f"{name}_poses": len(true_mm),
            f"{name}_misleading": int(np.sum(true_mm > ALERT_LIMIT_MM)),
            f"{name}_misleading_runs": sum(np.any(e[:, 0] > ALERT_LIMIT_MM) for e in errors_by_run),
            f"{name}_mean_mm": compute_mean(true_mm),
            f"{name}_max_mm": true_mm.max(initial=0),
            f"{name}_coverage": compute_mean(true_mm <= 2 * predicted_mm),
        }
    common.print_metrics(label, **metrics)


def plot_errors(runs: list[RunErrors], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure((9, 4), layout="constrained")
    for axes, name in zip(figure.subplots(1, 2), ("live", "final"), strict=True):
        true_mm, predicted_mm = np.concatenate([getattr(run, f"{name}_mm") for run in runs]).T
        limits = ((0, 1.5), (0, 1.25 * max(2.4, true_mm.max(initial=0))))
        image = axes.hist2d(predicted_mm, true_mm, 75, range=limits, norm="log")[3]
        axes.axline((0, 0), slope=2, color="black", linewidth=1, label="twice the prediction")
        axes.axhline(ALERT_LIMIT_MM, color="red", linewidth=1, label="alert limit")
        axes.set(
            title=f"{name} poses, simulated", xlabel="predicted (mm)", ylabel="true error (mm)"
        )
        axes.legend(loc="upper left")
        figure.colorbar(image, label="poses")
    figure.savefig(path, dpi=100)


def measure_integrity() -> None:
    with ProcessPoolExecutor(count_cores(), get_context("fork")) as executor:
        patients = executor.map(run_patient, common.limit_cases(PATIENT_SEEDS))
        runs = [run for patient_runs in patients for run in patient_runs]
    runs_by_kind = defaultdict(list)
    for run in runs:
        for degradation in run.degradations:
            runs_by_kind[degradation.kind].append(run)
    for kind in sorted(runs_by_kind):
        print_summary(kind, runs_by_kind[kind])
    print_summary("all", runs)
    plot_errors(runs, common.WORK_DIRECTORY / "integrity.png" if common.IS_QUICK else PLOT_PATH)


if __name__ == "__main__":
    common.run_parts({"integrity": measure_integrity})
