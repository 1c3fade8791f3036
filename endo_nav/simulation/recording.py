"""A simulated recording with its ground truth: video, calibration, poses, depth, surface and CT."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import av
import numpy as np

from endo_nav.geometry.camera import CameraCalibration
from endo_nav.geometry.mesh import extract_isosurface
from endo_nav.geometry.transforms import transform_points
from endo_nav.geometry.voxel_grid import VoxelGrid
from endo_nav.io.calibration import write_calibration
from endo_nav.io.ct import write_ct_volume
from endo_nav.io.files import write_arrays, write_atomically
from endo_nav.io.meshes import write_mesh
from endo_nav.io.trajectory import write_trajectory
from endo_nav.runtime.arrays import Array
from endo_nav.simulation.anatomy import VOXEL_MM, Anatomy
from endo_nav.simulation.motion import FPS, convert_frame_indices_to_stamps
from endo_nav.simulation.scope import SimulatedScope

RECORDING_FILES = (
    "video.mp4",
    "camera.yaml",
    "reference.tum",
    "target_depth.txt",
    "sparse.npz",
    "wall.ply",
    "ct.nrrd",
    "depth",
    "rig",
)
_ANTERIOR_AIR_VOX = 24
_OBSERVATIONS_PER_FRAME = 60
# Hounsfield units against signed distance: marrow, bone, soft tissue, the surface and air.
_PROFILE_SDF_MM = (-5, -3.5, -2.5, -0.55, 0, 0.75)
_PROFILE_HU = (300, 800, 40, 40, -400, -1000)
_CT_NOISE_HU = 12


def simulate_ct_volume(anatomy: Anatomy, rng: np.random.Generator) -> VoxelGrid:
    """Return a noisy CT in Hounsfield units, on a grid in mm, with the surface at -400 HU."""
    sdf_mm = np.pad(anatomy.sdf_mm, ((0, 0), (_ANTERIOR_AIR_VOX, 0), (0, 0)), constant_values=5)
    noise = rng.normal(0, _CT_NOISE_HU, sdf_mm.shape)
    values = np.interp(sdf_mm, _PROFILE_SDF_MM, _PROFILE_HU) + noise
    origin = anatomy.origin_mm + np.array([0, -_ANTERIOR_AIR_VOX * VOXEL_MM, 0])
    return VoxelGrid(values.astype(np.float32), origin, VOXEL_MM)


@contextmanager
def open_video_writer(
    path: Path, calibration: CameraCalibration
) -> Iterator[Callable[[Array], None]]:
    """Yield a function that appends a uint8 RGB image to an H.264 video at FPS."""
    with av.open(f"file:{path}", "w") as container:
        stream = container.add_stream(
            "libx264", FPS, {"crf": "16", "preset": "veryfast", "bf": "0", "threads": "1"}
        )
        stream.codec_context.width = calibration.width
        stream.codec_context.height = calibration.height
        yield lambda image: container.mux(stream.encode(av.VideoFrame.from_ndarray(image, "rgb24")))
        container.mux(stream.encode(None))


def write_recording(
    output_directory: Path,
    rng: np.random.Generator,
    anatomy: Anatomy,
    scope: SimulatedScope,
    poses: Array,
    on_frame: Callable[[], None] = lambda: None,
    save_depth: bool = False,
    ct_volume: VoxelGrid | None = None,
) -> None:
    """Render anatomy from (n, 4, 4) poses on its grid, in the layout of the evaluation data.

    The ground truth is in the CT's frame. The default ct_volume is simulated from anatomy.
    """
    calibration = scope.calibration
    center_pixel = (round(calibration.K[1, 2]), round(calibration.K[0, 2]))
    observations = []  # Rows of a normalized point, its depth and its position in the CT.
    center_depths = []
    write_calibration(output_directory / "camera.yaml", calibration)
    with open_video_writer(output_directory / "video.mp4", calibration) as write_image:
        for index, pose in enumerate(poses):
            image, rendering = scope.render_frame(anatomy, pose)
            write_image(image)
            pixel_indices = rng.choice(np.flatnonzero(rendering.depth), _OBSERVATIONS_PER_FRAME)
            rays = scope.rays.reshape(-1, 3)[pixel_indices]
            depths = rendering.depth.ravel()[pixel_indices]
            points = transform_points(anatomy.convert_poses_to_ct(pose), rays * depths[:, None])
            observations.append(np.c_[rays[:, :2], depths, points])
            center_depths.append(rendering.depth[center_pixel])
            if save_depth:
                write_arrays(output_directory / "depth" / f"{index:06d}.npz", depth=rendering.depth)
            on_frame()

    table = np.concatenate(observations)
    frame_indices = np.arange(len(poses))
    write_arrays(
        output_directory / "sparse.npz",
        points=table[:, 3:],
        frame=frame_indices.repeat(_OBSERVATIONS_PER_FRAME),
        point=np.arange(len(table)),
        ray=table[:, :2],
        depth=table[:, 2],
    )
    stamps_ns = convert_frame_indices_to_stamps(frame_indices)
    write_trajectory(
        output_directory / "reference.tum", stamps_ns, anatomy.convert_poses_to_ct(poses)
    )
    write_atomically(
        output_directory / "target_depth.txt", "".join(f"{depth:.7f}\n" for depth in center_depths)
    )
    surface = extract_isosurface(anatomy.sdf_mm, anatomy.origin_mm / 1000, VOXEL_MM / 1000)
    write_mesh(output_directory / "wall.ply", surface)
    write_ct_volume(output_directory / "ct.nrrd", ct_volume or simulate_ct_volume(anatomy, rng))
