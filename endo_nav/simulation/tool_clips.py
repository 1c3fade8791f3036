"""Training data for the pose network: two-view clips of a tool among distractors, in meters."""

from dataclasses import dataclass

import numpy as np
from scipy.spatial.transform import Rotation

from endo_nav.geometry.camera import PinholeCamera
from endo_nav.geometry.mesh import Mesh, concatenate_meshes
from endo_nav.geometry.primitives import make_ellipsoid
from endo_nav.geometry.transforms import (
    align_z_axes,
    apply_right_increment,
    invert_transform,
    make_look_at_pose,
    make_transform,
    transform_points,
)
from endo_nav.runtime.arrays import Array
from endo_nav.simulation.mesh_renderer import Lighting, render_mesh
from endo_nav.simulation.motion import UP_AXIS
from endo_nav.simulation.scene_objects import (
    GLOVE_COLOR,
    SKIN_COLOR,
    add_blood_stains,
    generate_drape_image,
    make_hand_mesh,
    make_rod_mesh,
    sample_color,
)

DISTRACTOR_COUNT = 6
_VIEW_COUNT = 2
_DRAPE_COLORS = ((60, 135, 130), (70, 120, 170), (70, 140, 100), (200, 200, 205))


@dataclass(frozen=True)
class ToolClip:
    images: Array  # (frames, views, size, size, 4) uint8: RGB, and the coverage by either tool.
    projections: Array  # (views, 3, 4) from the rig frame to pixels.
    focal_lengths: Array  # (views,) in px.
    poses: Array  # (frames, 4, 4) T_rig_tip.
    distractor_poses: Array  # (DISTRACTOR_COUNT, 4, 4) T_rig_tip: the other tool, then the rods.


def _sample_pose(
    rng: np.random.Generator, center: Array, position_sigma: float, is_horizontal: bool = False
) -> Array:
    """Sample a T_rig_tip whose shaft passes near center, 70 mm behind the tip."""
    axis = rng.normal(0, 1, 3)
    axis[2] = 0 if is_horizontal else axis[2] - 0.8
    roll = Rotation.from_rotvec([0, 0, rng.uniform(0, 2 * np.pi)]).as_matrix()
    rotation = align_z_axes(axis) @ roll
    tip = center + rng.normal(0, position_sigma, 3) + 0.07 * rotation[:, 2]
    return make_transform(rotation, tip)


def _sample_hand(rng: np.random.Generator, tool: Mesh) -> Mesh:
    if rng.random() < 0.4:
        color = sample_color(rng)
    else:
        color = (np.array(GLOVE_COLOR) * rng.uniform(0.85, 1.1, 3)).astype(np.uint8)
    hand = make_hand_mesh(
        tool,
        color,
        grip_fraction=rng.uniform(0.72, 0.95),
        roll_angle=rng.uniform(0, 2 * np.pi),
        finger_count=int(rng.integers(2, 6)),
    )
    return add_blood_stains(hand, rng, rng.uniform(0, 0.05))


def _sample_camera(
    rng: np.random.Generator, look_at_point: Array, size: int, px_per_m: float
) -> tuple[Array, PinholeCamera]:
    """Return T_rig_camera, and the intrinsics of an off-center crop that shows look_at_point."""
    direction = rng.normal(0, 1, 3) * (1, 1, 0) + (0, 0, rng.uniform(0.2, 1.5))
    distance = rng.uniform(0.4, 1.1)
    camera_center = look_at_point + distance * direction / np.linalg.norm(direction)
    forward = look_at_point + rng.normal(0, 0.15 * distance, 3) - camera_center
    pose = make_look_at_pose(camera_center, forward, UP_AXIS, rng.normal(0, 0.5))
    focal = px_per_m * distance * np.exp(rng.normal(0, 0.2))
    camera_point = transform_points(invert_transform(pose), look_at_point)
    offset_px = PinholeCamera(focal, 0, 0, size).project_points(camera_point)
    cx, cy = size * rng.uniform(0.2, 0.8, 2) - offset_px
    return pose, PinholeCamera(focal, cx, cy, size)


def _sample_clutter(
    rng: np.random.Generator,
    distractor_tool: Mesh,
    distractor_poses: Array,
    T_rig_tip: Array,
    shaft_base: Array,
) -> Mesh:
    """Return the static rods, the distractor's hand, and sometimes a head over the tool's tip."""
    meshes = [
        make_rod_mesh(rng.uniform(0.06, 0.2), rng.uniform(0.001, 0.004)).transform_vertices(pose)
        for pose in distractor_poses[1 : rng.integers(2, DISTRACTOR_COUNT + 1)]
    ]
    meshes.append(_sample_hand(rng, distractor_tool).transform_vertices(distractor_poses[0]))
    if rng.random() < 0.25:
        insertion_depth = min(rng.uniform(0, 0.08), -0.6 * shaft_base[2])
        color = SKIN_COLOR if rng.random() < 0.6 else sample_color(rng)
        head = make_ellipsoid((0, 0, 0.08 - insertion_depth), (0.08, 0.09, 0.08), color, 24)
        meshes.append(head.transform_vertices(T_rig_tip))
    return concatenate_meshes(meshes)


def _sample_arm_meshes(
    rng: np.random.Generator,
    look_at_point: Array,
    camera_center: Array,
    frame_count: int,
    probability: float,
) -> list[Mesh]:
    """Return, for each frame, an arm that crosses the line of sight, or an empty mesh."""
    arm = Mesh()
    if rng.random() < probability:
        radii = (rng.uniform(0.015, 0.04), 0.16, 0.03)
        arm = make_ellipsoid((0, 0, 0), radii, sample_color(rng), 20)
    crossing_pose = make_look_at_pose(
        0.75 * look_at_point + 0.25 * camera_center,
        look_at_point - camera_center,
        UP_AXIS,
        rng.uniform(0, 2 * np.pi),
    )
    offsets = (np.arange(frame_count) - rng.uniform(1, frame_count)) * rng.uniform(0.02, 0.06)
    return [
        arm.transform_vertices(apply_right_increment(crossing_pose, np.eye(6)[0] * offset))
        for offset in offsets
    ]


def generate_tool_clip(
    rng: np.random.Generator,
    tool: Mesh,
    distractor_tool: Mesh,
    shaft_base: Array,
    size: int,
    px_per_m: float,
    frame_count: int,
    occlusion_probability: float = 0.5,
) -> ToolClip:
    """Render frame_count frames at 6 fps. An arm crosses each view with occlusion_probability.

    shaft_base is (3,), in the tool's frame. px_per_m is the median image scale at the tool.
    """
    initial_pose = _sample_pose(rng, np.zeros(3), 0.0)
    look_at_point = transform_points(initial_pose, shaft_base * rng.uniform(0.6, 1.1))
    steps = rng.normal(0, 1, (frame_count, 6)) * 0.6 + rng.normal(0, 1, 6)
    motions = np.cumsum(steps * np.repeat([0.003, 0.02], 3) * rng.random(), axis=0)
    poses = apply_right_increment(initial_pose, motions)
    distractor_pose = _sample_pose(rng, look_at_point, 0.08)
    rod_poses = [
        _sample_pose(rng, look_at_point - (0, 0, 0.07), 0.06, is_horizontal=True)
        for _ in range(DISTRACTOR_COUNT - 1)
    ]
    distractor_poses = np.array([distractor_pose, *rod_poses])
    clutter = _sample_clutter(rng, distractor_tool, distractor_poses, initial_pose, shaft_base)
    hand = _sample_hand(rng, tool) if rng.random() < 0.85 else Mesh()
    if rng.random() < 0.4:
        drape_color = sample_color(rng)
    else:
        base_color = _DRAPE_COLORS[rng.integers(len(_DRAPE_COLORS))]
        drape_color = np.array(base_color) * rng.uniform(0.7, 1.25, 3)
    lighting = Lighting.sample_parameters(rng, drape_color)
    distractor = distractor_tool.transform_vertices(distractor_pose)
    tool_vertex_count = len(tool.vertices) + len(distractor.vertices)
    scenes = [
        concatenate_meshes(
            [tool.transform_vertices(pose), distractor, hand.transform_vertices(pose), clutter]
        )
        for pose in poses
    ]

    images = np.empty((frame_count, _VIEW_COUNT, size, size, 4), np.uint8)
    projections = []
    focal_lengths = []
    for view_index in range(_VIEW_COUNT):
        T_rig_camera, camera = _sample_camera(rng, look_at_point, size, px_per_m)
        contrast = rng.uniform(0.03, 0.3)
        wound_ratio = rng.uniform(0.02, 0.4) * (rng.random() < 0.5)
        background = generate_drape_image(rng, size, drape_color, contrast, wound_ratio)
        arms = _sample_arm_meshes(
            rng, look_at_point, T_rig_camera[:3, 3], frame_count, occlusion_probability
        )
        for frame_index in range(frame_count):
            scene = concatenate_meshes([scenes[frame_index], arms[frame_index]])
            images[frame_index, view_index] = render_mesh(
                scene, T_rig_camera, camera, background, lighting, rng, tool_vertex_count
            )
        projections.append(camera.K @ invert_transform(T_rig_camera)[:3])
        focal_lengths.append(camera.focal)
    return ToolClip(images, np.array(projections), np.array(focal_lengths), poses, distractor_poses)
