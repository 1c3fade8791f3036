"""Each stage that can use a GPU, on the GPU and on one CPU core: its time and the difference."""

import time
from collections.abc import Callable
from functools import partial

import numpy as np

from endo_nav.depth.estimator import DepthEstimator
from endo_nav.geometry.frames import SECOND_NS, Frame
from endo_nav.geometry.transforms import invert_transform
from endo_nav.mapping.tsdf_volume import DepthFrame, TsdfVolume
from endo_nav.networks.constants import CLIP_FRAMES
from endo_nav.networks.inference import DescriptorExtractor, NetworkAugmenter
from endo_nav.networks.pose_inference import load_pose_model
from endo_nav.networks.runners import load_runner, resolve_device
from endo_nav.runtime.arrays import Array
from endo_nav.runtime.process import configure_process
from endo_nav.simulation.rig_simulator import RigSimulator, generate_tool_trajectory
from endo_nav.simulation.views import generate_views
from endo_nav.tools.camera_view import CameraView, ProjectionTable
from endo_nav.tools.detector import ToolDetector, estimate_workspace_center
from endo_nav.tools.rig import make_builtin_tool
from endo_nav.tools.tool_model import ToolModel

type Stage = Callable[[], Array]


def compare_devices(label: str, make_stage: Callable[[str], Stage]) -> None:
    outputs, times_ms = [], []
    for device in ("cpu", resolve_device("auto")):
        stage = make_stage(device)
        durations_s = []
        for _ in range(4 * CLIP_FRAMES):
            start_s = time.perf_counter()
            output = stage()
            durations_s.append(time.perf_counter() - start_s)
        outputs.append(output)
        times_ms.append(1000 * np.median(durations_s[CLIP_FRAMES:]))
    print(
        f"{label}: cpu_ms={times_ms[0]:.2f} {device}_ms={times_ms[1]:.2f} "
        f"mean_difference={np.nanmean(np.abs(outputs[0] - outputs[1])):.2g}"
    )


def compare_scope_networks() -> None:
    view = next(generate_views(np.random.default_rng(700), 384, 8))
    frame = Frame(0, view.image, view.mask, view.camera)

    def make_depth_stage(device: str) -> Stage:
        estimator = DepthEstimator(load_runner("depth", None, device))
        return lambda: np.log(np.where((depth := estimator(frame).depth) > 0, depth, np.nan))

    compare_devices("log depth", make_depth_stage)
    compare_devices(
        "descriptors",
        lambda device: partial(DescriptorExtractor(load_runner("descriptor", None, device)), frame),
    )
    compare_devices(
        "augmentation",
        lambda device: partial(NetworkAugmenter(load_runner("augmentation", None, device)), frame),
    )


def compare_tool_detection(camera_count: int) -> None:
    rng = np.random.default_rng(701)
    simulator = RigSimulator(rng, camera_count)
    mesh = make_builtin_tool("drill_sleeve").mesh
    model = ToolModel(mesh)
    pose = generate_tool_trajectory(rng, 2, (0, 0, 0.02), (0.5, 0.1, 1))[0]
    views = [
        CameraView(
            name,
            ProjectionTable(simulator.calibration),
            invert_transform(simulator.poses[name]),
            image,
        )
        for name, image in simulator.render_frame([mesh.transform_vertices(pose)], 0).items()
    ]
    center = estimate_workspace_center(list(simulator.poses.values()))

    def make_stage(device: str) -> Stage:
        detector = ToolDetector(load_pose_model(None, device), center)
        stamps_ns = iter(range(0, 60 * SECOND_NS, SECOND_NS // 6))

        def detect_tip_mm() -> Array:
            detector.extract_features(views, next(stamps_ns))
            return 1000 * detector.compute_pose_distribution(model).get_modes()[0][:3, 3]

        return detect_tip_mm

    compare_devices(f"tip in mm, {camera_count} cameras", make_stage)


def compare_tsdf_integration(voxel_ratio: float) -> None:
    """voxel_ratio is the voxel size over the median depth."""
    view = next(generate_views(np.random.default_rng(700), 128, 8))
    depth = view.depth.astype(np.float32)
    frame = DepthFrame(np.eye(4), view.camera, depth, 0.02 * depth, np.ones_like(depth), view.image)

    def make_stage(device: str) -> Stage:
        volume = TsdfVolume(voxel_ratio * float(np.median(depth[depth > 0])), device)
        volume.allocate_blocks(frame)
        return lambda: np.array(len(volume.integrate_depth(frame)))

    compare_devices(f"TSDF blocks, {voxel_ratio=}", make_stage)


if __name__ == "__main__":
    configure_process()
    compare_scope_networks()
    for count in (2, 8):
        compare_tool_detection(count)
    for ratio in (0.04, 0.01):
        compare_tsdf_integration(ratio)
