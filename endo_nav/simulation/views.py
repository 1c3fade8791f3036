"""Training data: single views and wide-baseline pairs of random anatomy."""

from collections.abc import Iterator
from dataclasses import dataclass

import cv2
import numpy as np

from endo_nav.geometry.camera import PinholeCamera, make_pixel_grid
from endo_nav.geometry.transforms import apply_right_increment, make_look_at_pose
from endo_nav.runtime.arrays import Array
from endo_nav.simulation.anatomy import (
    Anatomy,
    generate_cavity_anatomy,
    generate_lumen_anatomy,
    generate_nasal_anatomy,
)
from endo_nav.simulation.motion import UP_AXIS, count_free_steps
from endo_nav.simulation.renderer import (
    AppearanceParameters,
    Instrument,
    render_anatomy,
    sample_appearance,
    sample_instrument,
)
from endo_nav.simulation.sensor import Sensor

_MIN_CLEARANCE_MM = 0.9


@dataclass(frozen=True)
class SyntheticView:
    """A rectified image with its ground truth. All arrays are (size, size, ...)."""

    image: Array  # uint8 RGB.
    mask: Array  # Inside the field stop.
    depth: Array  # In meters; 0 outside mask.
    albedo: Array  # Log albedo of the green channel.
    instrument_mask: Array
    camera: PinholeCamera
    T_ct_camera: Array


@dataclass(frozen=True)
class _ImagingSetup:
    """What the two views of a pair share."""

    camera: PinholeCamera
    mask: Array
    appearance: AppearanceParameters
    sensor: Sensor


def _sample_anatomy(rng: np.random.Generator) -> Anatomy:
    generators = (generate_nasal_anatomy, generate_lumen_anatomy, generate_cavity_anatomy)
    return generators[rng.choice(len(generators), p=(0.65, 0.15, 0.2))](rng)


def _find_first_free_index(anatomy: Anatomy, positions_mm: Array) -> int:
    """Return the index of the first of the (n, 3) positions with enough clearance, or 0."""
    return int(np.argmax(anatomy.interpolate_sdf_mm(positions_mm) > _MIN_CLEARANCE_MM))


def _sample_pose(rng: np.random.Generator, anatomy: Anatomy) -> Array:
    """Sample a T_ct_camera near a route, facing the freest of three inward directions."""
    routes = list(anatomy.routes.values())
    route = routes[rng.integers(len(routes))]
    route_points_mm = route[rng.integers(len(route), size=64)]
    positions_mm = route_points_mm + rng.normal(0, 1, (64, 3)) * (2.5, 2, 5) * rng.uniform(0.2, 1.2)
    position_mm = positions_mm[_find_first_free_index(anatomy, positions_mm)]
    directions = rng.normal((0, 1, 0.05), rng.uniform(0.1, 0.5), (3, 3))
    directions /= np.linalg.norm(directions, axis=1, keepdims=True)
    axis_points_mm = position_mm + directions[:, None] * np.arange(1.0, 12)[:, None]
    direction = directions[count_free_steps(anatomy, axis_points_mm).argmax()]
    return make_look_at_pose(position_mm / 1000, direction, UP_AXIS, rng.uniform(-np.pi, np.pi))


def _sample_imaging_setup(rng: np.random.Generator, size: int) -> _ImagingSetup:
    center = (size - 1) / 2
    cx, cy = center + rng.normal(0, 0.02 * size, 2)
    camera = PinholeCamera(size / 2 / np.tan(np.radians(rng.triangular(25, 42, 56))), cx, cy, size)
    offsets = np.abs(make_pixel_grid(size, size) - center) / (size / 2)
    field_stop_radius = rng.uniform(0.93, 1.02) if rng.random() < 0.7 else rng.uniform(1.05, 1.6)
    mask = np.hypot(offsets[..., 0], offsets[..., 1]) < field_stop_radius
    mask &= offsets[..., 1] < rng.uniform(0.72, 1.3)  # The sensor may crop the field stop.
    return _ImagingSetup(camera, mask, sample_appearance(rng), Sensor.sample_parameters(rng))


def _render_view(
    rng: np.random.Generator,
    anatomy: Anatomy,
    pose: Array,
    setup: _ImagingSetup,
    instrument: Instrument | None = None,
) -> SyntheticView:
    mask = setup.mask
    rays = setup.camera.make_ray_grid()
    rays[..., 2] = cv2.dilate(mask.astype(np.uint8), np.ones((5, 5), np.uint8))
    rendering = render_anatomy(anatomy, pose, rays, setup.appearance, instrument)
    gain = setup.sensor.compute_exposure_gain(rendering.radiance) * rng.uniform(0.8, 1.25)
    image = setup.sensor.apply_camera_response(rendering.radiance, gain, rng)
    if rng.random() < 0.6:
        quality = int(rng.integers(70, 98))
        _, encoded = cv2.imencode(".jpg", image[..., ::-1], [cv2.IMWRITE_JPEG_QUALITY, quality])
        image = np.asarray(cv2.imdecode(encoded, cv2.IMREAD_COLOR))[..., ::-1]
    return SyntheticView(
        image * mask[..., None],
        mask,
        rendering.depth * mask,
        rendering.albedo,
        rendering.instrument_mask & mask,
        setup.camera,
        pose,
    )


def _is_view_usable(view: SyntheticView) -> bool:
    """Reject a view that faces open space or touches the tissue."""
    depths_m = view.depth[view.mask]
    return bool(np.mean(depths_m > 0.0004) > 0.97 and np.median(depths_m) > 0.002)


def generate_views(rng: np.random.Generator, size: int, count: int) -> Iterator[SyntheticView]:
    """Yield up to count views of one new anatomy, each with its own appearance and camera."""
    anatomy = _sample_anatomy(rng)
    for _ in range(count):
        instrument = sample_instrument(rng, rng.uniform(4, 14)) if rng.random() < 0.12 else None
        pose = _sample_pose(rng, anatomy)
        view = _render_view(rng, anatomy, pose, _sample_imaging_setup(rng, size), instrument)
        if _is_view_usable(view):
            yield view


def generate_view_pairs(
    rng: np.random.Generator, size: int, count: int
) -> Iterator[tuple[SyntheticView, SyntheticView]]:
    """Yield up to count wide-baseline pairs of views of one new anatomy."""
    anatomy = _sample_anatomy(rng)
    for _ in range(count):
        pose = _sample_pose(rng, anatomy)
        setup = _sample_imaging_setup(rng, size)
        first_view = _render_view(rng, anatomy, pose, setup)
        if not _is_view_usable(first_view):
            continue
        depth = float(np.median(first_view.depth[first_view.mask]))
        motion_sigmas = (0.14 * depth, 0.14 * depth, 0.35 * depth, 0.13, 0.13, 0.35)
        motions = rng.normal(0, 1, (16, 6)) * motion_sigmas * rng.uniform(0.3, 1.2)
        candidates = apply_right_increment(pose, motions)
        second_pose = candidates[_find_first_free_index(anatomy, 1000 * candidates[:, :3, 3])]
        second_view = _render_view(rng, anatomy, second_pose, setup)
        if _is_view_usable(second_view):
            yield first_view, second_view
