"""The rig's view of a simulated operation: an endoscope and a pointer in a moving head."""

from pathlib import Path

import numpy as np
from scipy.ndimage import gaussian_filter1d

from endo_nav.geometry.mesh import Mesh, concatenate_meshes
from endo_nav.geometry.primitives import make_ellipsoid
from endo_nav.geometry.transforms import (
    convert_rotvec_to_pose,
    invert_transform,
    make_look_at_pose,
    make_transform,
)
from endo_nav.io.trajectory import write_trajectory
from endo_nav.runtime.arrays import Array
from endo_nav.simulation.motion import (
    UP_AXIS,
    convert_frame_indices_to_stamps,
    make_roll_transforms,
)
from endo_nav.simulation.noise import generate_smooth_noise
from endo_nav.simulation.rig_simulator import RigSimulator
from endo_nav.simulation.scene_objects import SKIN_COLOR

_NOSTRIL_POSITION_M = np.array([0.028, 0.0, 0.018])  # In the CT.
# The patient is supine, with the nostrils 30 mm above the rig's origin.
_MEAN_T_RIG_CT = convert_rotvec_to_pose(np.array([0, 0, 0.03, -np.pi / 2, 0, 0])) @ make_transform(
    np.eye(3), -_NOSTRIL_POSITION_M
)
_HEAD_MOTION_SIGMAS = (0.002, 0.002, 0.001, 0.012, 0.012, 0.012)  # In m and rad.


def write_rig_scenario(
    output_directory: Path,
    rng: np.random.Generator,
    scope_poses: Array,
    camera_count: int,
    endoscope: Mesh,
    pointer: Mesh,
) -> None:
    """Write a rig recording for the (n, 4, 4) T_ct_camera scope_poses, and the true T_ct_tip."""
    frame_count = len(scope_poses)
    head_motions = generate_smooth_noise(rng, frame_count, 50, 6) * _HEAD_MOTION_SIGMAS
    T_rig_ct = convert_rotvec_to_pose(head_motions) @ _MEAN_T_RIG_CT
    # The camera head rolls relative to the endoscope's body.
    T_body_camera = make_roll_transforms(
        rng.uniform(-np.pi, np.pi) + 0.25 * generate_smooth_noise(rng, frame_count, 40, 1)[:, 0]
    )
    # The pointer's tip follows the point 8 mm in front of the camera.
    tips = gaussian_filter1d(scope_poses[:, :3] @ (0, 0, 0.008, 1), 6, axis=0, mode="nearest")
    shaft_axes = np.array([0.6, 1, 0.15]) + 0.05 * generate_smooth_noise(rng, frame_count, 25, 3)
    T_ct_pointer = np.array(
        [make_look_at_pose(tip, axis, UP_AXIS) for tip, axis in zip(tips, shaft_axes, strict=True)]
    )
    tools = {
        "endoscope": (endoscope, T_rig_ct @ scope_poses @ invert_transform(T_body_camera)),
        "pointer": (pointer, T_rig_ct @ T_ct_pointer),
    }
    head = make_ellipsoid((0.028, 0.075, 0.03), (0.075, 0.09, 0.1), SKIN_COLOR, 48)
    # The distal 60 mm of each tool are occluded, whatever its insertion depth.
    tip_cover = make_ellipsoid((0, 0, 0), (0.012, 0.012, 0.061), SKIN_COLOR)
    occluders = [
        concatenate_meshes(
            [
                head.transform_vertices(T_rig_ct[index]),
                *(tip_cover.transform_vertices(poses[index]) for _, poses in tools.values()),
            ]
        )
        for index in range(frame_count)
    ]
    simulator = RigSimulator(rng, camera_count)
    simulator.write_recording(output_directory, tools, {"endoscope": np.eye(4)}, occluders)
    stamps_ns = convert_frame_indices_to_stamps(np.arange(frame_count))
    write_trajectory(output_directory / "tools_ct" / "pointer.tum", stamps_ns, T_ct_pointer)
