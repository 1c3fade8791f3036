"""Hand-held endoscope trajectories along an anatomy's routes."""

import numpy as np
from scipy.ndimage import gaussian_filter1d

from endo_nav.geometry.frames import SECOND_NS
from endo_nav.geometry.transforms import convert_rotvec_to_pose, make_look_at_pose
from endo_nav.runtime.arrays import Array
from endo_nav.simulation.anatomy import Anatomy
from endo_nav.simulation.noise import generate_smooth_noise

FPS = 30
UP_AXIS = np.array([0, 0, 1.0])
_MIN_CLEARANCE_MM = 1.1
_LOOK_AHEAD_MM = 9.0
_SPEED_MM_PER_S = 7.0
_MIN_INSERTION_MM = 4.0
_MAX_INSERTION_MM = 68.0


def convert_frame_indices_to_stamps(frame_indices: Array) -> Array:
    """Return the frames' stamps at FPS, rounded to whole nanoseconds."""
    return np.rint(frame_indices * SECOND_NS / FPS)


def make_roll_transforms(roll_angles: Array) -> Array:
    """Return the (n, 4, 4) rotations about z by (n,) roll_angles, in radians."""
    return convert_rotvec_to_pose(np.outer(roll_angles, np.eye(6)[5]))


def count_free_steps(anatomy: Anatomy, points_mm: Array, min_clearance_mm: float = 0) -> Array:
    """Count the leading points of each (..., n, 3) path that have more than min_clearance_mm."""
    free_mask = anatomy.interpolate_sdf_mm(points_mm) > min_clearance_mm
    return np.minimum.accumulate(free_mask, axis=-1).sum(-1)


def _interpolate_route(route: Array, distances_mm: Array) -> Array:
    """Return the (n, 3) points at arc lengths along route, extended straight beyond its end."""
    direction = route[-1] - route[-6]
    route = np.r_[route, [route[-1] + 30 * direction / np.linalg.norm(direction)]]
    arc_lengths = np.r_[0, np.linalg.norm(np.diff(route, axis=0), axis=1).cumsum()]
    return np.stack([np.interp(distances_mm, arc_lengths, axis) for axis in route.T], axis=1)


def _sample_insertion_depths(
    rng: np.random.Generator, waypoints_mm: list[float], frame_count: int
) -> Array:
    """Return each frame's arc length in mm, passing the waypoints at a random speed."""
    progress = np.exp(0.35 * generate_smooth_noise(rng, frame_count, 14, 1)[:, 0]).cumsum()
    path_lengths = np.r_[0, (np.abs(np.diff(waypoints_mm)) + 1e-3).cumsum()]
    depths_mm = np.interp(progress / progress[-1] * path_lengths[-1], path_lengths, waypoints_mm)
    return gaussian_filter1d(depths_mm, 4, mode="nearest")


def _add_sway_and_tremor(rng: np.random.Generator, anatomy: Anatomy, centers_mm: Array) -> Array:
    """Displace the (n, 3) route points, with less sway where it would approach the wall."""
    sway_mm = generate_smooth_noise(rng, len(centers_mm), 16, 3) * (0.5, 0.2, 0.9)
    fractions = np.linspace(0, 1, 6)
    test_points_mm = centers_mm[:, None] + fractions[:, None] * sway_mm[:, None]
    free_counts = count_free_steps(anatomy, test_points_mm, _MIN_CLEARANCE_MM)
    sway_fractions = gaussian_filter1d(fractions[np.maximum(free_counts - 1, 0)], 5)
    tremor_mm = 0.015 * generate_smooth_noise(rng, len(centers_mm), 1.2, 3)
    return centers_mm + sway_mm * sway_fractions[:, None] + tremor_mm


def generate_scope_trajectory(
    rng: np.random.Generator,
    anatomy: Anatomy,
    route: str,
    waypoints_mm: list[float],
    duration_s: float,
    viewing_angle: float = 0.0,
) -> Array:
    """Return (n, 4, 4) T_ct_camera in meters, at FPS.

    waypoints_mm are arc lengths along anatomy.routes[route]. viewing_angle is the angle between
    the shaft and the optical axis, in degrees.
    """
    frame_count = round(duration_s * FPS)
    route_points = anatomy.routes[route]
    depths_mm = _sample_insertion_depths(rng, waypoints_mm, frame_count)
    positions_mm = _add_sway_and_tremor(rng, anatomy, _interpolate_route(route_points, depths_mm))
    look_at_points = _interpolate_route(route_points, depths_mm + _LOOK_AHEAD_MM)
    directions = gaussian_filter1d(look_at_points - positions_mm, 6, axis=0, mode="nearest")
    roll_angles = (
        rng.uniform(-np.pi, np.pi) + 0.15 * generate_smooth_noise(rng, frame_count, 45, 1)[:, 0]
    )
    shaft_poses = np.array(
        [
            make_look_at_pose(position / 1000, direction, UP_AXIS, roll)
            for position, direction, roll in zip(positions_mm, directions, roll_angles, strict=True)
        ]
    )
    tilts = np.zeros((frame_count, 6))
    tilts[:, 3:5] = 0.09 * generate_smooth_noise(rng, frame_count, 20, 2)
    tilts[:, 3:5] += 0.0015 * generate_smooth_noise(rng, frame_count, 1.2, 2)

    # An angled scope takes the one of 12 rolls that has the most free space in view.
    candidates = (
        shaft_poses
        @ convert_rotvec_to_pose(tilts)
        @ make_roll_transforms(np.arange(12 if viewing_angle else 1) * np.pi / 6)[:, None]
        @ convert_rotvec_to_pose(np.eye(6)[3] * np.radians(viewing_angle))
    )
    steps_mm = np.arange(1.0, 9)[:, None]
    axis_points_mm = positions_mm[:, None] + candidates[:, :, None, :3, 2] * steps_mm
    scores = np.log1p(count_free_steps(anatomy, axis_points_mm)).sum(1)
    return np.asarray(candidates[scores.argmax()])


def make_insertion_waypoints(duration_s: float, route: Array) -> list[float]:
    """Return the waypoints in mm of alternating insertion and withdrawal along an (n, 3) route."""
    max_insertion_mm = min(_MAX_INSERTION_MM, np.ptp(route[:, 1]) - _MIN_INSERTION_MM)
    stroke_mm = max_insertion_mm - _MIN_INSERTION_MM
    total_mm = _SPEED_MM_PER_S * duration_s
    path_lengths_mm = np.r_[np.arange(0, total_mm, stroke_mm), total_mm]
    return (max_insertion_mm - np.abs(path_lengths_mm % (2 * stroke_mm) - stroke_mm)).tolist()
