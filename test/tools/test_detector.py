import numpy as np

from endo_nav.config.settings import Settings
from endo_nav.geometry.transforms import invert_transform
from endo_nav.ingest.sources import open_recording
from endo_nav.io.trajectory import read_trajectory
from endo_nav.networks.pose_inference import load_pose_model
from endo_nav.tools.camera_view import CameraView, ProjectionTable
from endo_nav.tools.detector import ToolDetector, estimate_workspace_center
from endo_nav.tools.rig import read_rig
from endo_nav.tools.tool_model import ToolModel


def test_the_pose_distribution_is_concentrated_at_each_tool(rig):
    loaded_rig = read_rig(rig / "rig.yaml")
    center = estimate_workspace_center([camera.pose for camera in loaded_rig.cameras.values()])
    detector = ToolDetector(load_pose_model(), center)
    views = [
        CameraView(
            name,
            ProjectionTable(camera.calibration),
            invert_transform(camera.pose),
            next(open_recording(rig / f"{name}.mp4", Settings()).images).convert_to_rgb(),
        )
        for name, camera in loaded_rig.cameras.items()
    ]
    detector.extract_features(views, 0)
    for name, tool in loaded_rig.tools.items():
        distribution = detector.compute_pose_distribution(ToolModel(tool.mesh))
        true_tip = read_trajectory(rig / f"tools/{name}.tum")[1][0, :3, 3]
        distances_m = np.linalg.norm(distribution.poses[..., :3, 3] - true_tip, axis=-1)
        assert distribution.probabilities[distances_m < 0.02].sum() > 0.7
