"""The pose network's ConvGRU against a network trained without it, with equal budgets.

    python benchmarks/convgru.py DIRECTORY [STEPS]

Both are trained on the same clips, by default for the shipped number of steps, and then detect two
simulated tools from two views, six times a second, while arms sweep over them. Training resumes
from DIRECTORY.
"""

import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
from torch import nn

from endo_nav.geometry.frames import SECOND_NS
from endo_nav.geometry.mesh import Mesh, concatenate_meshes
from endo_nav.geometry.primitives import make_ellipsoid
from endo_nav.geometry.transforms import invert_transform
from endo_nav.networks.devices import select_device
from endo_nav.networks.inference_modules import create_torch_pose_model
from endo_nav.networks.pose import PoseNetwork
from endo_nav.runtime.arrays import Array
from endo_nav.simulation.rig_simulator import RigSimulator, generate_tool_trajectory
from endo_nav.simulation.scene_objects import make_hand_mesh
from endo_nav.tools.camera_view import CameraView, ProjectionTable
from endo_nav.tools.detector import ToolDetector, estimate_workspace_center
from endo_nav.tools.rig import make_builtin_tool
from endo_nav.tools.tool_model import ToolModel
from endo_nav.training.pose import TRAINING_CONFIG
from endo_nav.training.trainer import TrainingConfig, train_network

# Each tool's mean tip position in meters, and its mean axis.
MEAN_TOOL_POSES = {
    "screwdriver": ((0.04, 0, 0.02), (0.5, 0.1, 1)),
    "drill_sleeve": ((-0.04, 0, 0.02), (-0.3, 0.2, 1)),
}
SCENE_SEEDS = range(610, 634)
STEP_COUNT = 24
FRAME_STRIDE = 5


def train_variant(
    has_convgru: bool, directory: Path, seed: int, config: TrainingConfig = TRAINING_CONFIG
) -> PoseNetwork:
    networks = []

    def make_network() -> PoseNetwork:
        networks.append(PoseNetwork())
        if not has_convgru:
            networks[0].memories = nn.ModuleList()
        return networks[0]

    output_path = directory / f"{'convgru' if has_convgru else 'stateless'}_{seed}.safetensors"
    train_network(
        replace(config, make_network=make_network), output_path, select_device("auto"), seed
    )
    return networks[0].cpu().eval()


def make_arm_meshes(camera_poses: list[Array], step: int) -> list[Mesh]:
    """Return two arms in front of each camera, which hide part of the tools most of the time."""
    arms = []
    for camera_index, pose in enumerate(camera_poses):
        for phase in (0, 2.5):
            center = (0.07 * np.sin(step / 2.2 + 2 * camera_index + phase), 0, 0.45)
            arm = make_ellipsoid(center, (0.02, 0.2, 0.02), (90, 135, 185), 24)
            arms.append(arm.transform_vertices(pose))
    return arms


def measure_tip_errors_mm(networks: list[PoseNetwork], seed: int, has_arms: bool) -> Array:
    """Return the (network, tool, step) errors of the most likely pose in one scene."""
    rng = np.random.default_rng(seed)
    simulator = RigSimulator(rng, 2)
    camera_poses = list(simulator.poses.values())
    meshes = [make_builtin_tool(name).mesh for name in MEAN_TOOL_POSES]
    models = [ToolModel(mesh) for mesh in meshes]
    held_meshes = [concatenate_meshes([mesh, make_hand_mesh(mesh)]) for mesh in meshes]
    trajectories = [
        generate_tool_trajectory(rng, FRAME_STRIDE * STEP_COUNT, *mean_pose)[::FRAME_STRIDE]
        for mean_pose in MEAN_TOOL_POSES.values()
    ]
    tables = {name: ProjectionTable(simulator.calibration) for name in simulator.poses}
    center = estimate_workspace_center(camera_poses)
    detectors = [ToolDetector(create_torch_pose_model(each, "cpu"), center) for each in networks]
    errors_mm = np.zeros((len(networks), len(models), STEP_COUNT))
    for step, poses in enumerate(zip(*trajectories, strict=True)):
        scene = [mesh.transform_vertices(T) for mesh, T in zip(held_meshes, poses, strict=True)]
        if has_arms:
            scene += make_arm_meshes(camera_poses, step)
        views = [
            CameraView(name, tables[name], invert_transform(simulator.poses[name]), image)
            for name, image in simulator.render_frame(scene, FRAME_STRIDE * step).items()
        ]
        for detector, network_errors_mm in zip(detectors, errors_mm, strict=True):
            detector.extract_features(views, step * SECOND_NS // 6)
            for tool_index, (model, pose) in enumerate(zip(models, poses, strict=True)):
                offset = detector.compute_pose_distribution(model).get_modes()[0] - pose
                network_errors_mm[tool_index, step] = 1000 * np.linalg.norm(offset[:3, 3])
    return errors_mm


def print_errors(label: str, errors_mm: Array) -> None:
    """errors_mm is (scene, tool, step). The standard error is over scenes."""
    for tool_index, name in enumerate(MEAN_TOOL_POSES):
        values = errors_mm[:, tool_index]
        ratios = np.mean(values < 10, axis=1)
        print(
            f"{label} {name}: mean_mm={values.mean():.1f} median_mm={np.median(values):.1f} "
            f"within_10_mm={ratios.mean():.3f} +- {ratios.std(ddof=1) / len(ratios) ** 0.5:.3f}"
        )


def main() -> None:
    directory = Path(sys.argv[1])
    step_count = int(sys.argv[2]) if len(sys.argv) > 2 else TRAINING_CONFIG.step_count
    config = replace(TRAINING_CONFIG, step_count=step_count)
    networks = [train_variant(has_convgru, directory, 0, config) for has_convgru in (True, False)]
    for has_arms in (True, False):
        errors_mm = np.stack(
            [measure_tip_errors_mm(networks, scene, has_arms) for scene in SCENE_SEEDS], 1
        )
        print_errors(f"arms={has_arms} convgru=True", errors_mm[0])
        print_errors(f"arms={has_arms} convgru=False", errors_mm[1])
        gains = np.subtract(*np.mean(errors_mm < 10, axis=(2, 3)))
        standard_error = gains.std(ddof=1) / len(gains) ** 0.5
        print(f"arms={has_arms} gain within_10_mm={gains.mean():.3f} +- {standard_error:.3f}")


if __name__ == "__main__":
    main()
