"""A simulated camera rig: hand-held tools over a drape, with distractor rods and a moving arm.

Lengths are in meters, in the rig frame, whose z axis points up.
"""

from contextlib import ExitStack
from pathlib import Path

import cv2
import numpy as np

from endo_nav.geometry.camera import CameraCalibration, PinholeCamera
from endo_nav.geometry.mesh import Mesh, concatenate_meshes
from endo_nav.geometry.primitives import make_ellipsoid
from endo_nav.geometry.transforms import (
    align_z_axes,
    convert_rotvec_to_pose,
    make_look_at_pose,
    make_transform,
)
from endo_nav.io.calibration import write_calibration
from endo_nav.io.files import write_atomically
from endo_nav.io.trajectory import serialize_pose, write_trajectory
from endo_nav.io.yaml_files import dump_mapping
from endo_nav.runtime.arrays import Array
from endo_nav.simulation.mesh_renderer import Lighting, render_mesh
from endo_nav.simulation.motion import UP_AXIS, convert_frame_indices_to_stamps
from endo_nav.simulation.noise import generate_smooth_noise
from endo_nav.simulation.recording import open_video_writer
from endo_nav.simulation.scene_objects import generate_drape_image, make_hand_mesh, make_rod_mesh

_CAMERA = PinholeCamera(1050.0, 359.5, 359.5, 720)
_LIGHTING = Lighting(np.array([0.3, 0.2, 0.93]), np.array([(0.2, 0.4, 0.4), (0.9, 0.9, 0.9)]))
_SLEEVE_COLOR = (90, 135, 185)
_DRAPE_COLOR = (60, 130, 130)
_ROD_COUNT = 10


def generate_tool_trajectory(
    rng: np.random.Generator,
    frame_count: int,
    mean_tip_position: tuple[float, ...],
    handle_direction: tuple[float, ...],
) -> Array:
    """Return (frame_count, 4, 4) T_rig_tip that vary smoothly around a mean pose."""
    rotation_vectors = np.zeros((frame_count, 6))
    rotation_vectors[:, 3:] = generate_smooth_noise(rng, frame_count, 18, 3) * (0.12, 0.12, 0.2)
    mean_rotation = make_transform(align_z_axes(-np.array(handle_direction)), np.zeros(3))
    poses = mean_rotation @ convert_rotvec_to_pose(rotation_vectors)
    poses[:, :3, 3] = mean_tip_position + 0.012 * generate_smooth_noise(rng, frame_count, 12, 3)
    return poses


class RigSimulator:
    """camera_count cameras around the origin. poses holds each one's T_rig_camera by name."""

    def __init__(self, rng: np.random.Generator, camera_count: int) -> None:
        self._rng = rng
        self.calibration = CameraCalibration(
            _CAMERA.size, _CAMERA.size, _CAMERA.K, "plumb_bob", np.zeros(5)
        )
        revolutions = np.arange(camera_count) / max(camera_count, 4)
        revolutions += rng.uniform(0.1, 0.15, camera_count)
        xy = np.exp(2j * np.pi * revolutions) * rng.uniform(0.45, 0.55, camera_count)
        camera_centers = np.c_[xy.real, xy.imag, rng.uniform(0.42, 0.55, camera_count)]
        self.poses = {
            f"cam{index}": make_look_at_pose(center, (0, 0, 0.08) - center, UP_AXIS)
            for index, center in enumerate(camera_centers)
        }
        rod_poses = make_transform(
            align_z_axes(rng.normal(0, 1, (_ROD_COUNT, 3)) * (1, 1, 0)),
            rng.uniform(-0.25, 0.25, (_ROD_COUNT, 3)) * (1, 1, 0) - (0, 0, 0.02),
        )
        rod = make_rod_mesh(0.13, 0.0025)
        self._rods = concatenate_meshes([rod.transform_vertices(pose) for pose in rod_poses])
        self._backgrounds = {
            name: generate_drape_image(rng, _CAMERA.size, _DRAPE_COLOR) for name in self.poses
        }

    def render_frame(self, meshes: list[Mesh], frame_index: int) -> dict[str, Array]:
        """Return each camera's uint8 RGB image of meshes. frame_index positions the arm."""
        arm_center = (0.5 * np.sin(frame_index / 35), 0.2, 0.3)
        arm = make_ellipsoid(arm_center, (0.04, 0.14, 0.04), _SLEEVE_COLOR, 24)
        scene = concatenate_meshes([self._rods, arm, *meshes])
        return {
            name: cv2.cvtColor(
                render_mesh(scene, pose, _CAMERA, self._backgrounds[name], _LIGHTING, self._rng),
                cv2.COLOR_RGBA2RGB,
            )
            for name, pose in self.poses.items()
        }

    def write_recording(
        self,
        output_directory: Path,
        tools: dict[str, tuple[Mesh, Array]],
        optical_poses: dict[str, Array] | None = None,
        occluders: list[Mesh] | None = None,
    ) -> None:
        """Write the videos, the rig file and the ground-truth tip poses.

        tools maps a built-in tool's name to its mesh and its (n, 4, 4) T_rig_tip, which is NaN
        while the tool is absent. optical_poses maps an endoscope's name to its T_tip_optical.
        occluders holds one mesh for each frame.
        """
        optical_poses = optical_poses or {}
        write_calibration(output_directory / "camera.yaml", self.calibration)
        held_tools = []
        for name, (mesh, poses) in tools.items():
            # An endoscope is held by its camera head, beyond the end of its mesh.
            hand = make_hand_mesh(mesh, grip_fraction=1.2 if name in optical_poses else 0.85)
            held_tools.append((concatenate_meshes([mesh, hand]), poses))
        self._write_videos(output_directory, held_tools, occluders or [])
        for name, (_, poses) in tools.items():
            frame_indices = np.flatnonzero(np.isfinite(poses).all((1, 2)))
            write_trajectory(
                output_directory / "tools" / f"{name}.tum",
                convert_frame_indices_to_stamps(frame_indices),
                poses[frame_indices],
            )
        camera_entries = {
            name: {"source": f"{name}.mp4", "calibration": "camera.yaml"} | serialize_pose(pose)
            for name, pose in self.poses.items()
        }
        tool_entries: dict[str, dict[str, object]] = {
            name: {"mesh": name, "units": "mm", "tip": [0, 0, 0], "axis": [0, 0, 1]}
            for name in tools
        }
        for name, pose in optical_poses.items():
            tool_entries[name]["optical"] = serialize_pose(pose)
        rig_text = dump_mapping({"cameras": camera_entries, "tools": tool_entries})
        write_atomically(output_directory / "rig.yaml", rig_text)

    def _write_videos(
        self, output_directory: Path, tools: list[tuple[Mesh, Array]], occluders: list[Mesh]
    ) -> None:
        with ExitStack() as stack:
            writers = {
                name: stack.enter_context(
                    open_video_writer(output_directory / f"{name}.mp4", self.calibration)
                )
                for name in self.poses
            }
            for index in range(len(tools[0][1])):
                meshes = [
                    mesh.transform_vertices(poses[index])
                    for mesh, poses in tools
                    if np.isfinite(poses[index]).all()
                ]
                images = self.render_frame(meshes + occluders[index : index + 1], index)
                for name, image in images.items():
                    writers[name](image)
