"""Instruments in the endoscope's own image, through `run` and through the nodes."""

from itertools import islice
from pathlib import Path

from common import (  # isort: skip
    DATA_DIRECTORY,
    IS_QUICK,
    WORK_DIRECTORY,
    get_input_arguments,
    limit_cases,
    print_metrics,
    run_cli,
    run_parts,
    score_run,
)

import av
import cv2
import numpy as np
from trimesh.remesh import subdivide_to_size

from endo_nav.geometry.camera import PinholeCamera, make_pixel_grid
from endo_nav.geometry.mesh import Mesh
from endo_nav.geometry.transforms import align_z_axes, convert_rotvec_to_pose, make_transform
from endo_nav.io.calibration import read_calibration
from endo_nav.io.trajectory import read_trajectory, write_trajectory
from endo_nav.simulation.mesh_renderer import Lighting, render_mesh
from endo_nav.simulation.motion import convert_frame_indices_to_stamps
from endo_nav.simulation.noise import generate_smooth_noise
from endo_nav.simulation.recording import open_video_writer
from endo_nav.simulation.scene_objects import STEEL_COLOR
from endo_nav.tools.rig import read_rig

PHANTOM_DIRECTORY = DATA_DIRECTORY / "phantom"
RIG_TEXT = "tools: {suction: {shape: curved_suction, radius_mm: 1.4, bend_deg: 55}}"
TIP_ANGLE_RAD = np.radians(55)
FIRST_VISIBLE_INDEX = 10 if IS_QUICK else 180
FRAME_COUNT = 20 if IS_QUICK else 330
CAMERA = PinholeCamera(300.0, 359.5, 359.5, 720)
# The light is at the lens, and the steel mirrors the tissue.
LIGHTING = Lighting(
    np.array([0, 0, -1.0]), np.array([(0.6, 0.5, 0.5), (0.4, 0.3, 0.3)]), max_noise=0
)


def generate_tip_poses(rng: np.random.Generator) -> np.ndarray:
    """Return T_camera_tip for a shaft that passes beside the lens, and rolls slowly."""
    noise = generate_smooth_noise(rng, FRAME_COUNT, 20, 6)
    shaft_axes = align_z_axes((-0.1, -0.2, 1) + 0.03 * noise[:, :3])
    tips = (0, -0.001, 0.016) + 0.0012 * noise[:, 3:]
    rolls = convert_rotvec_to_pose(np.outer(2.4 + 0.5 * noise[:, 0], np.eye(6)[5]))
    return (
        make_transform(shaft_axes, tips)
        @ rolls
        @ convert_rotvec_to_pose(np.eye(6)[4] * TIP_ANGLE_RAD)
    )


def write_second_patient(directory: Path) -> None:
    """Draw a suction of another radius and bend over the video of data/phantom."""
    (directory / "tools_ct").mkdir(parents=True)
    (directory / "rig.yaml").write_text(RIG_TEXT)
    for name in ("camera.yaml", "ct.nrrd"):
        (directory / name).symlink_to(PHANTOM_DIRECTORY / name)
    mesh = read_rig(directory / "rig.yaml").tools["suction"].mesh
    mesh = mesh.select_faces(np.linalg.norm(mesh.vertices[mesh.faces], axis=2).min(1) < 0.06)
    # The rasterizer drops faces that reach behind the camera, so they are subdivided first.
    vertices, faces = subdivide_to_size(mesh.vertices, mesh.faces, 0.004)
    mesh = Mesh(vertices, faces.astype(np.int32)).set_colors(STEEL_COLOR).cluster_vertices(1e-6)
    calibration = read_calibration(directory / "camera.yaml")
    pixels = make_pixel_grid(calibration.width, calibration.height)
    rays = calibration.unproject_pixels(pixels.reshape(-1, 2)).reshape(pixels.shape)
    source_pixels = np.nan_to_num(CAMERA.focal * rays + CAMERA.K[:2, 2], nan=-1).astype(np.float32)
    rng = np.random.default_rng(0)
    poses = generate_tip_poses(rng)
    black = np.zeros((CAMERA.size, CAMERA.size, 3), np.uint8)
    with (
        av.open(PHANTOM_DIRECTORY / "video.mp4") as video,
        open_video_writer(directory / "video.mp4", calibration) as write_image,
    ):
        for index, frame in enumerate(islice(video.decode(video=0), FRAME_COUNT)):
            image = frame.to_ndarray(format="rgb24")
            if index >= FIRST_VISIBLE_INDEX:
                scene = mesh.transform_vertices(poses[index])
                scene = scene.select_faces(scene.vertices[scene.faces, 2].min(1) > 0.0005)
                layer = render_mesh(scene, np.eye(4), CAMERA, black, LIGHTING, rng, len(vertices))
                layer = cv2.remap(layer, source_pixels, None, cv2.INTER_LINEAR)
                layer[image.max(2) < 12] = 0  # outside the field stop
                image = (image * (1 - layer[..., 3:] / 255) + layer[..., :3]).clip(0, 255)
            write_image(image.astype(np.uint8))
    T_ct_camera = read_trajectory(PHANTOM_DIRECTORY / "reference.tum")[1]
    indices = np.arange(FIRST_VISIBLE_INDEX, FRAME_COUNT)
    write_trajectory(
        directory / "tools_ct/suction.tum",
        convert_frame_indices_to_stamps(indices),
        T_ct_camera[indices] @ poses[indices],
    )


def measure_recording(directory: Path) -> None:
    inputs = ("--ct", directory / "ct.nrrd", "--rig", directory / "rig.yaml")
    for command in limit_cases(("run", "launch")):
        output_directory = WORK_DIRECTORY / f"{directory.name}_{command}"
        run_cli(command, *get_input_arguments(directory), *inputs, "--out", output_directory)
        metrics = score_run("tool-ct", str(directory), output_directory)["suction"]
        print_metrics(f"{directory.name}, {command}", **metrics)


def measure_second_patient() -> None:
    directory = WORK_DIRECTORY / "second_patient"
    write_second_patient(directory)
    measure_recording(directory)


if __name__ == "__main__":
    run_parts(
        {
            "recorded": lambda: measure_recording(DATA_DIRECTORY / "instrument"),
            "second_patient": measure_second_patient,
        }
    )
