"""Accuracy and robustness in simulated scenarios, which have exact ground truth."""

import time
from dataclasses import dataclass, replace

from common import (  # isort: skip
    DATA_DIRECTORY,
    IS_QUICK,
    LONG_RUN_MINUTES,
    WORK_DIRECTORY,
    get_default_networks,
    limit_cases,
    print_metrics,
    run_parts,
)

import cv2
import numpy as np
from patients import measure_insertions, measure_operations

from endo_nav.config.settings import Settings
from endo_nav.evaluation.harness import SimulationHarness
from endo_nav.evaluation.scenarios import (
    apply_mucosal_swelling,
    compute_surface_error_mm,
    make_anatomy_from_airway,
    select_frontal_surface_point,
)
from endo_nav.evaluation.trajectory_metrics import compute_target_errors_mm
from endo_nav.geometry.frames import SECOND_NS, Frame
from endo_nav.geometry.transforms import convert_transform_to_mm
from endo_nav.guidance.final_poses import compute_ct_trajectory
from endo_nav.io.ct import write_ct_volume
from endo_nav.pipeline.navigator import Navigator
from endo_nav.pipeline.output_writer import OutputWriter
from endo_nav.registration.airway import Airway, load_airway
from endo_nav.runtime.arrays import Array
from endo_nav.runtime.process import measure_memory_mb
from endo_nav.simulation.anatomy import generate_nasal_anatomy
from endo_nav.simulation.motion import FPS, generate_scope_trajectory
from endo_nav.simulation.recording import simulate_ct_volume
from endo_nav.simulation.renderer import sample_instrument
from endo_nav.simulation.scope import SimulatedScope
from endo_nav.tracking.place_recognition import rotate_frame

IMAGE_HEIGHT = 324
MAX_ERROR_MM = 2.0  # A pose with a larger error is misleading.
DEGRADATIONS = ("blur", "blood", "smoke", "exposure", "instrument", "dropped_frames")


def make_harness(rng: np.random.Generator) -> SimulationHarness:
    return SimulationHarness(SimulatedScope(rng, IMAGE_HEIGHT), get_default_networks())


def measure_reinsertion() -> None:
    """In five anatomies, reinsert four times into the mapped side and once into the other.

    Each reinsertion has a random roll, and every second one has an instrument in view.
    """
    sides = ("right", "right", "right", "right", "left")
    seeds = limit_cases(range(100, 105))
    wrong_count = 0
    delays_s = []
    for seed in seeds:
        rng = np.random.default_rng(seed)
        anatomy = generate_nasal_anatomy(rng)
        harness = make_harness(rng)
        poses = generate_scope_trajectory(rng, anatomy, "right", [5, 40], 4.5)
        harness.process_trajectory(anatomy, poses)
        T_world_map = harness.fit_map_to_ground_truth()
        for index, side in enumerate(limit_cases(sides)):
            harness.process_black_frames(15)
            first_index = len(harness.ground_truth_poses)
            start_mm = rng.uniform(5, 25)
            poses = generate_scope_trajectory(rng, anatomy, side, [start_mm, start_mm + 8], 1.5)
            instrument = sample_instrument(rng, 7) if index % 2 else None
            harness.process_trajectory(anatomy, poses, instrument)
            errors_mm = harness.compute_position_errors_mm(first_index, T_world_map)
            wrong_count += bool((errors_mm > MAX_ERROR_MM).any())
            if side == "right" and np.isfinite(errors_mm[-1]):
                delays_s.append(np.argmax(np.isfinite(errors_mm)) / FPS)
        harness.navigator.close()
    print_metrics(
        "reinsertion",
        relocalized=f"{len(delays_s)}/{len(seeds) * limit_cases(sides).count('right')}",
        wrong=f"{wrong_count}/{len(seeds) * len(limit_cases(sides))}",
        median_delay_s=np.median(delays_s or np.nan),
        max_delay_s=max(delays_s, default=np.nan),
    )


def measure_resection() -> None:
    """Resect a sphere of radius 2.5 mm while the scope is withdrawn, then view it for 2 s."""
    for seed in limit_cases(range(200, 206)):
        rng = np.random.default_rng(seed)
        anatomy = generate_nasal_anatomy(rng)
        harness = make_harness(rng)
        poses = generate_scope_trajectory(rng, anatomy, "right", [8, 26], 3)
        harness.process_trajectory(anatomy, poses)
        S_mm_map = convert_transform_to_mm(harness.fit_map_to_ground_truth())
        _, rendering = harness.scope.render_frame(anatomy, poses[-1])
        center_mm = select_frontal_surface_point(
            anatomy, poses[-1], harness.scope.rays, rendering.depth
        )
        resected_anatomy = anatomy.resect_tissue(center_mm[None], 2.5)
        harness.process_black_frames(95)
        meshes = [harness.navigator.get_mesh()]
        harness.process_trajectory(resected_anatomy, np.r_[poses[:-31:-1], poses[-30:]])
        meshes.append(harness.navigator.get_mesh())
        harness.navigator.close()
        before_mm, after_mm = (
            compute_surface_error_mm(
                mesh.transform_vertices(S_mm_map), resected_anatomy, poses[-1], center_mm, 3.0
            )
            for mesh in meshes
        )
        print_metrics("resection", seed=seed, before_mm=before_mm, after_mm=after_mm)


@dataclass(frozen=True)
class RegistrationErrors:
    final_mean_mm: float  # NaN if the final map is not registered.
    live_mm: Array  # One for each live pose in the CT.
    live_predicted_mm: Array


def run_registration_case(seed: int, real_airway: Airway) -> RegistrationErrors:
    """Simulate one insertion: in real_airway for an odd seed, otherwise in a random anatomy."""
    rng = np.random.default_rng(seed)
    viewing_angle = {6: 30, 7: 30, 8: 70, 9: 70}.get(seed % 10, 0)
    side = ("left", "right")[seed // 2 % 2]
    is_real = seed % 2 == 1
    anatomy = make_anatomy_from_airway(real_airway) if is_real else generate_nasal_anatomy(rng)
    ct_path = WORK_DIRECTORY / "ct.nrrd"
    write_ct_volume(ct_path, simulate_ct_volume(anatomy, rng))
    anatomy = apply_mucosal_swelling(anatomy, rng, rng.uniform(0.3, 1))
    harness = SimulationHarness(
        SimulatedScope(rng, IMAGE_HEIGHT),
        get_default_networks(),
        Settings(viewing_angle=viewing_angle),
        real_airway if is_real else load_airway(ct_path),
    )
    poses = generate_scope_trajectory(rng, anatomy, side, [4, 50], 7, viewing_angle)
    target_depths_m = np.empty(len(poses))
    column, row = np.rint(harness.scope.calibration.K[:2, 2]).astype(int)
    for index, pose in enumerate(poses):
        image, rendering = harness.scope.render_frame(anatomy, pose)
        harness.process_image(image, pose, fuse=False)
        target_depths_m[index] = rendering.depth[row, column]
    result = harness.navigator.finish_mapping()
    harness.navigator.close()
    if is_real:
        poses[:, :3, 3] += real_airway.sdf_mm.origin / 1000

    def compute_errors_mm(stamps_ns: Array, ct_poses: Array) -> Array:
        indices = np.rint(stamps_ns * FPS / SECOND_NS).astype(int)
        return compute_target_errors_mm(poses[indices], ct_poses, target_depths_m[indices])

    live_results = [item for item in harness.results if item.ct_pose is not None]
    live_errors_mm = compute_errors_mm(
        np.array([item.stamp_ns for item in live_results]),
        np.reshape([item.T_ct_camera for item in live_results], (-1, 4, 4)),
    )
    trajectory = result.main_map.optimized_trajectory
    final_mean_mm = np.nan
    if result.registration.similarity is not None:
        options = harness.navigator.settings.integrity
        final = compute_ct_trajectory(
            trajectory, result.registration, result.airway.sdf_mm, options
        )
        final_mean_mm = float(compute_errors_mm(final.stamps_ns, final.poses).mean())
    print_metrics(
        str(seed),
        viewing_angle=viewing_angle,
        tracked_count=len(trajectory.poses),
        final_mm=final_mean_mm,
        live_count=len(live_results),
        live_max_mm=float(live_errors_mm.max(initial=0)),
        reason=result.registration.reason[:60],
    )
    predicted_mm = np.array([item.predicted_tre_mm for item in live_results])
    return RegistrationErrors(final_mean_mm, live_errors_mm, predicted_mm)


def measure_registration() -> None:
    """Register 40 insertions with up to 1 mm of swelling; 8 each use a 30 and a 70 degree scope."""
    real_airway = load_airway(DATA_DIRECTORY / "phantom/ct.nrrd")
    cases = [run_registration_case(seed, real_airway) for seed in limit_cases(range(300, 340))]
    final_mm = np.array([case.final_mean_mm for case in cases])
    live_mm = np.concatenate([case.live_mm for case in cases])
    predicted_mm = np.concatenate([case.live_predicted_mm for case in cases])
    print_metrics(
        "registration",
        registered_count=int(np.isfinite(final_mm).sum()),
        mean_mm=np.nanmean(final_mm),
        max_mm=np.nanmax(final_mm),
    )
    print_metrics(
        "live",
        mean_mm=live_mm.mean(),
        misleading_ratio=np.mean(live_mm > MAX_ERROR_MM),
        median_predicted_mm=np.median(predicted_mm),
        coverage=np.mean(live_mm < 2 * predicted_mm),
    )


def degrade_image(image: Array, degradation: str, strength: float, seed: int) -> Array:
    """Apply "blur", "blood", "smoke" or "exposure" inside the field stop; strength is in [0, 1]."""
    rng = np.random.default_rng(seed)
    noise = cv2.resize(rng.random((4, 5)), image.shape[1::-1], interpolation=cv2.INTER_CUBIC)
    opacity = noise.clip(0, 1)[..., None] * strength
    blurred = cv2.GaussianBlur(image, (0, 0), 0.5 + 6 * strength)
    match degradation:
        case "blur":
            degraded = blurred
        case "blood":
            degraded = image + (opacity > 0.4) * (blurred * (0.8, 0.3, 0.3) - image)
        case "smoke":
            degraded = image + opacity * (200.0 - image)
        case _:
            degraded = image * 4 ** (strength * rng.choice([-1, 1]))
    return (degraded.clip(0, 255) * (image.max(-1, keepdims=True) > 0)).astype(np.uint8)


def measure_degraded_video() -> None:
    """Track 200 runs of 3 s, each with one degradation of random strength for 0.6 s."""
    errors_mm = []
    clear_masks = []
    for seed in limit_cases(range(400, 405)):
        rng = np.random.default_rng(seed)
        anatomy = generate_nasal_anatomy(rng)
        scope = SimulatedScope(rng, IMAGE_HEIGHT)
        poses = generate_scope_trajectory(rng, anatomy, "right", [6, 27], 3)
        images = [scope.render_frame(anatomy, pose)[0] for pose in poses]
        for run_index in limit_cases(range(40), len(DEGRADATIONS)):
            harness = SimulationHarness(scope, get_default_networks())
            degradation = DEGRADATIONS[run_index % len(DEGRADATIONS)]
            strength = rng.uniform(0.2, 1)
            start_index = rng.integers(25, 60)
            instrument = sample_instrument(rng, 6)
            clear_mask = np.ones(len(poses), bool)
            clear_mask[start_index : start_index + 18] = False
            for pose, image, is_clear in zip(poses, images, clear_mask, strict=True):
                match None if is_clear else degradation:
                    case "dropped_frames" if rng.random() < strength:
                        harness.drop_frame()
                        continue
                    case None | "dropped_frames":
                        pass
                    case "instrument":
                        image, _ = scope.render_frame(anatomy, pose, instrument)
                    case _:
                        image = degrade_image(image, degradation, strength, run_index)
                harness.process_image(image, pose, fuse=False)
            errors_mm.append(harness.compute_position_errors_mm())
            clear_masks.append(clear_mask)
            harness.navigator.close()
    all_errors_mm = np.concatenate(errors_mm)
    tracked_mask = np.isfinite(all_errors_mm)
    print_metrics(
        "degraded",
        clear_tracked_ratio=tracked_mask[np.concatenate(clear_masks)].mean(),
        misleading_count=int(np.sum(all_errors_mm > MAX_ERROR_MM)),
        pose_count=int(tracked_mask.sum()),
        max_mm=np.nanmax(all_errors_mm),
    )


def make_visit_frames(rng: np.random.Generator, insertion: list[Frame]) -> list[Frame]:
    """Return an insertion at a new roll angle, with part of its view blurred as by a smear."""
    roll_angle = np.radians(rng.uniform(-40, 40))
    size = insertion[0].camera.size
    left, top = rng.integers(0, size * 2 // 3, 2)
    smear = np.s_[top : top + size // 3, left : left + size // 3]
    frames = []
    for frame in insertion:
        frame = rotate_frame(frame, roll_angle)
        frame.image[smear] = cv2.blur(frame.image[smear], (21, 21))
        frames.append(frame)
    return frames


def measure_long_procedure() -> None:
    """Track, fuse and save an hour of 30 s visits. Each replays one of three insertions."""
    rng = np.random.default_rng(500)
    anatomy = generate_nasal_anatomy(rng)
    scope = SimulatedScope(rng, IMAGE_HEIGHT)
    duration_s = 1.5 if IS_QUICK else 7.5
    trajectories = [
        generate_scope_trajectory(rng, anatomy, "right", [5, 5 + 40 * duration_s / 7.5], duration_s)
        for _ in limit_cases(range(3))
    ]
    with (
        OutputWriter(WORK_DIRECTORY / "procedure") as output_writer,
        Navigator(networks=get_default_networks(), output_writer=output_writer) as navigator,
    ):
        insertions = []
        for poses in trajectories:
            images = (scope.render_frame(anatomy, pose)[0] for pose in poses)
            insertions.append(
                [navigator.rectifier(scope.make_raw_image(0, item)) for item in images]
            )
        blank_frame = Frame.make_blank(0, navigator.settings.image_size)
        visit_count = 1 if IS_QUICK else 2 * LONG_RUN_MINUTES
        frame_index = 0
        tracked_flags = []
        interval_start_index = 0
        interval_start_s = time.process_time()
        for visit_index in range(visit_count):
            preparation_start_s = time.thread_time()
            insertion = make_visit_frames(rng, insertions[visit_index % len(insertions)])
            interval_start_s += time.thread_time() - preparation_start_s
            frames = (insertion + insertion[::-1]) * 2
            for index, frame in enumerate(frames):
                is_inside = index < len(frames) - FPS  # Outside the patient for the last second.
                frame = frame if is_inside else blank_frame
                result = navigator.process_rectified_frame(
                    replace(frame, stamp_ns=frame_index * SECOND_NS // FPS)
                )
                navigator.run_deferred_jobs()
                frame_index += 1
                if is_inside:
                    is_main_map = result.estimate.map_id == navigator.main_map_id
                    tracked_flags.append(result.estimate.pose is not None and is_main_map)
            if visit_index % 10 == 9 or visit_index == visit_count - 1:
                cpu_s = time.process_time() - interval_start_s
                print_metrics(
                    "procedure",
                    minute=frame_index / FPS / 60,
                    cpu_ms_per_frame=1000 * cpu_s / (frame_index - interval_start_index),
                    tracked_ratio=np.mean(tracked_flags),
                    keyframe_count=len(navigator.atlas.keyframes),
                    culled_count=len(navigator.atlas.culled_keyframes),
                    memory_mb=round(measure_memory_mb()),
                )
                tracked_flags.clear()
                interval_start_index = frame_index
                interval_start_s = time.process_time()


if __name__ == "__main__":
    run_parts(
        {
            "reinsertion": measure_reinsertion,
            "resection": measure_resection,
            "registration": measure_registration,
            "patients": measure_insertions,
            "operations": measure_operations,
            "degraded": measure_degraded_video,
            "procedure": measure_long_procedure,
        }
    )
