"""Tool tracking accuracy: on the rendered rig, on a real cube and in the simulator."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from itertools import combinations, product
from pathlib import Path

from common import (  # isort: skip
    DATA_DIRECTORY,
    IS_QUICK,
    WORK_DIRECTORY,
    limit_cases,
    print_metrics,
    read_summary,
    run_cli,
    run_parts,
    score_run,
)

import av
import cv2
import numpy as np
from convgru import MEAN_TOOL_POSES

from endo_nav.config.settings import Settings
from endo_nav.evaluation.trajectory_metrics import associate_trajectories, compute_target_errors_mm
from endo_nav.geometry.mesh import Mesh
from endo_nav.geometry.transforms import apply_right_increment, invert_transform, transform_points
from endo_nav.io.trajectory import read_trajectory
from endo_nav.io.yaml_files import dump_mapping
from endo_nav.pipeline.tool_navigator import track_tools
from endo_nav.simulation.rig_simulator import RigSimulator, generate_tool_trajectory
from endo_nav.simulation.scene_objects import STEEL_COLOR
from endo_nav.tools.contour_sampler import ContourSampler
from endo_nav.tools.rig import make_builtin_tool, read_rig, read_rig_fields

RIG_DIRECTORY = DATA_DIRECTORY / "rig"
STAMP_TOLERANCE_S = 0.005


def compute_max_detection_delay_s(reference_path: Path, estimate_path: Path) -> float:
    """Return the longest time from an appearance of the tool to its next pose."""
    visible_times_s, _ = read_trajectory(reference_path)
    pose_times_s = np.r_[read_trajectory(estimate_path)[0], np.inf]
    appearance_times_s = visible_times_s[np.r_[True, np.diff(visible_times_s) > 0.1]]
    indices = np.searchsorted(pose_times_s, appearance_times_s - STAMP_TOLERANCE_S)
    return float(np.max(pose_times_s[indices] - appearance_times_s))


def measure_rig() -> None:
    """Score the rig data set with all four cameras, with each pair and with each one."""
    output_directory = WORK_DIRECTORY / "rig"
    names = [f"cam{index}" for index in range(4)]
    view_sets = [",".join(views) for views in (names, *combinations(names, 2), *zip(names))]
    for views in limit_cases(view_sets):
        rig_path = RIG_DIRECTORY / "rig.yaml"
        run_cli("track-tools", rig_path, "--out", output_directory, "--views", views)
        keys = ("tracking_ms_per_view_and_tool", "fps")
        print_metrics(views, **read_summary(output_directory, *keys))
        for name, metrics in score_run("tool", "rig", output_directory).items():
            delay_s = compute_max_detection_delay_s(
                RIG_DIRECTORY / f"tools/{name}.tum", output_directory / f"tools/{name}.tum"
            )
            print_metrics(f"  {name}", **metrics, detection_delay_s=delay_s)


def measure_bumped_camera() -> None:
    """Score cam0 and cam1, with one of them rotated by 0.5 degrees about each of its axes."""
    output_directory = WORK_DIRECTORY / "bumped"
    for name, axis_index in limit_cases(list(product(("cam0", "cam1"), range(3)))):
        rig = read_rig(RIG_DIRECTORY / "rig.yaml", ["cam0", "cam1"])
        increment = np.radians(0.5) * np.eye(6)[3 + axis_index]
        pose = apply_right_increment(rig.cameras[name].pose, increment)
        rig.cameras[name] = replace(rig.cameras[name], pose=pose)
        warnings = track_tools(rig, output_directory, Settings())["warnings"]
        is_named = any(warning.startswith(f"camera {name} has rotated") for warning in warnings)
        print_metrics(f"{name} about {'xyz'[axis_index]}", is_named=is_named)
        for tool_name, metrics in score_run("tool", "rig", output_directory).items():
            print_metrics(f"  {tool_name}", **metrics)


def simulate_rig(
    directory: Path, seed: int, meshes: Mapping[str, Mesh], camera_count: int, frame_count: int
) -> None:
    """Write a recording of two tools."""
    rng = np.random.default_rng(seed)
    simulator = RigSimulator(rng, camera_count)
    tools = {
        name: (mesh, generate_tool_trajectory(rng, 8 if IS_QUICK else frame_count, *mean_pose))
        for (name, mesh), mean_pose in zip(meshes.items(), MEAN_TOOL_POSES.values(), strict=True)
    }
    simulator.write_recording(directory, tools)


def track_simulated_rig(directory: Path, camera_indices: Iterable[int]) -> None:
    """Track a simulated recording with some of its cameras, and print each tool's errors."""
    rig = read_rig(directory / "rig.yaml", [f"cam{index}" for index in camera_indices])
    summary = track_tools(rig, directory / "out", Settings())
    for name in rig.tools:
        paths = (directory / f"tools/{name}.tum", directory / f"out/tools/{name}.tum")
        indices, true_poses, poses = associate_trajectories(*paths)
        errors_mm = compute_target_errors_mm(true_poses, poses, np.zeros(len(indices)))
        print_metrics(
            name,
            views=",".join(rig.cameras),
            tracked_ratio=len(indices) / len(read_trajectory(paths[0])[0]),
            tip_error_mm=errors_mm.mean() if len(indices) else np.nan,
            max_tip_error_mm=errors_mm.max(initial=0),
            detection_delay_s=compute_max_detection_delay_s(*paths),
            tracking_ms_per_view_and_tool=summary["tracking_ms_per_view_and_tool"],
        )


def measure_view_counts() -> None:
    """Track 3 s with eight, four and two cameras, and with each camera alone."""
    directory = WORK_DIRECTORY / "views"
    meshes = {name: make_builtin_tool(name).mesh for name in MEAN_TOOL_POSES}
    simulate_rig(directory, 600, meshes, camera_count=8, frame_count=90)
    subsets = ([0, 2], [0, 2, 4, 6], range(8), *([index] for index in range(8)))
    for camera_indices in limit_cases(subsets):
        track_simulated_rig(directory, camera_indices)


def measure_simulated_pairs() -> None:
    """Track 8 s with each pair of three cameras, in two rigs that no threshold was chosen on."""
    meshes = {name: make_builtin_tool(name).mesh for name in MEAN_TOOL_POSES}
    for seed in limit_cases((620, 621)):
        directory = WORK_DIRECTORY / f"pairs_{seed}"
        simulate_rig(directory, seed, meshes, camera_count=3, frame_count=240)
        for camera_indices in limit_cases(list(combinations(range(3), 2))):
            track_simulated_rig(directory, camera_indices)


def measure_unseen_meshes() -> None:
    """Track CAD models that no network was trained on."""
    tool_entries = {
        name: {
            "mesh": str(DATA_DIRECTORY / f"meshes/{name}.OBJ"),
            "units": "m",
            "tip": [0, 0, 0],
            "axis": [-1, 0, 0],
        }
        for name in ("drill", "endoscope")
    }
    # read_rig moves each mesh into its tip frame.
    rig_fields = read_rig_fields(RIG_DIRECTORY / "rig.yaml") | {"tools": tool_entries}
    for camera in rig_fields["cameras"].values():
        camera["calibration"] = str(RIG_DIRECTORY / camera["calibration"])
    (WORK_DIRECTORY / "cad.yaml").write_text(dump_mapping(rig_fields))
    tools = read_rig(WORK_DIRECTORY / "cad.yaml").tools
    meshes = {name: tool.mesh.set_colors(STEEL_COLOR) for name, tool in tools.items()}
    directory = WORK_DIRECTORY / "meshes"
    simulate_rig(directory, 601, meshes, camera_count=4, frame_count=60)
    rig_path = directory / "rig.yaml"
    rig_path.write_text(dump_mapping(read_rig_fields(rig_path) | {"tools": tool_entries}))
    track_simulated_rig(directory, range(4))


def draw_cube_contours() -> None:
    """Write cube.png: the contour, tracked with no first pose, on every twelfth frame."""
    directory = DATA_DIRECTORY / "object"
    output_directory = WORK_DIRECTORY / "cube"
    rig = read_rig(directory / "rig.yaml")
    summary = track_tools(rig, output_directory, Settings())
    print_metrics("cube", **summary)
    ((name, tool),) = rig.tools.items()
    (camera,) = rig.cameras.values()
    times_s, poses = read_trajectory(output_directory / f"tools/{name}.tum")
    sampler = ContourSampler(tool.mesh)
    tiles = []
    with av.open(camera.source) as video:
        for frame in list(video.decode(video=0))[11::12]:
            image = frame.to_ndarray(format="bgr24")
            frame_poses = poses[np.abs(times_s - frame.time) < STAMP_TOLERANCE_S]
            for T_camera_tip in invert_transform(camera.pose) @ frame_poses:
                contour = sampler.sample_contour(invert_transform(T_camera_tip)[:3, 3])
                points = transform_points(T_camera_tip, contour[:, :3])
                pixels = camera.calibration.project_normalized_points(points[:, :2] / points[:, 2:])
                for pixel in pixels.round().astype(int).tolist():
                    cv2.circle(image, pixel, 1, (0, 0, 255), -1)
            tiles.append(image)
    rows = [np.hstack(tiles[start : start + 6]) for start in range(0, len(tiles) - 5, 6)]
    cv2.imwrite("cube.png", np.vstack(rows))


if __name__ == "__main__":
    run_parts(
        {
            "rig": measure_rig,
            "bumped": measure_bumped_camera,
            "pairs": measure_simulated_pairs,
            "views": measure_view_counts,
            "meshes": measure_unseen_meshes,
            "cube": draw_cube_contours,
        }
    )
