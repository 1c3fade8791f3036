"""Simulated patients: anatomy from a real CT, mucosal swelling, and resection measurements."""

from dataclasses import replace

import numpy as np
from scipy.ndimage import gaussian_filter1d

from endo_nav.geometry.camera import PinholeCamera
from endo_nav.geometry.mesh import Mesh
from endo_nav.geometry.rasterizer import draw_mesh
from endo_nav.geometry.transforms import make_transform, transform_points
from endo_nav.registration.airway import Airway
from endo_nav.runtime.arrays import Array
from endo_nav.simulation.anatomy import Anatomy
from endo_nav.simulation.ct_anatomy import displace_mucosa, make_ct_anatomy

# For each stage of an operation: the depth at which its corridor leaves the nasal route, then the
# corridor's lateral, posterior and superior extent, and its radius.
_OPERATION_STAGES_MM = (
    (16, (19, 20, 5), 4.5),  # Middle meatal antrostomy, into the maxillary sinus.
    (12, (5, 30, 22), 5.0),  # Ethmoidectomy.
)
_INSPECTION_DEPTH_MM = 40.0
_CORRIDOR_POINT_COUNT = 32


def make_anatomy_from_airway(airway: Airway) -> Anatomy:
    """Convert an airway for the simulator, whose origin is the first voxel of airway.sdf_mm."""
    return make_ct_anatomy(airway.sdf_mm, airway.nostrils)


def apply_mucosal_swelling(
    anatomy: Anatomy, rng: np.random.Generator, max_swelling_mm: float
) -> Anatomy:
    """Thicken each patch of the mucosa by up to max_swelling_mm."""
    return displace_mucosa(anatomy, rng, -max_swelling_mm, 0)


def plan_operation(anatomy: Anatomy, side: str) -> list[tuple[Anatomy, float]]:
    """Return the anatomy at each stage, with its route on side, and the insertion depth in mm.

    The first stage is the inspection. Each later one removes a corridor and keeps the earlier ones.
    """
    route_mm = anatomy.routes[side]
    stages = [(anatomy, _INSPECTION_DEPTH_MM)]
    for branch_depth_mm, extent_mm, radius_mm in _OPERATION_STAGES_MM:
        trunk_mm = route_mm[route_mm[:, 1] < route_mm[0, 1] + branch_depth_mm]
        end_mm = trunk_mm[-1] + np.multiply(extent_mm, (1 if side == "left" else -1, 1, 1))
        corridor_mm = np.linspace(trunk_mm[-1], end_mm, _CORRIDOR_POINT_COUNT)[1:]
        path_mm = gaussian_filter1d(np.r_[trunk_mm, corridor_mm], 3, axis=0, mode="nearest")
        anatomy = anatomy.resect_tissue(path_mm[len(trunk_mm) + 3 :], radius_mm)
        anatomy = anatomy.resect_tissue(path_mm[len(trunk_mm) - 4 :], radius_mm / 2)
        length_mm = float(np.linalg.norm(np.diff(path_mm, axis=0), axis=1).sum())
        stages.append((replace(anatomy, routes={side: path_mm}), length_mm - radius_mm))
    return stages


def select_frontal_surface_point(anatomy: Anatomy, pose: Array, rays: Array, depth: Array) -> Array:
    """Return a visible point in mm that is central, 4 to 12 mm deep, and faces the camera.

    rays is (h, w, 3) with z = 1. depth is (h, w), and like pose is in metres.
    """
    mask = (depth > 0.004) & (depth < 0.012)
    points_mm = 1000 * transform_points(pose, rays[mask] * depth[mask, None])
    directions = 1000 * pose[:3, 3] - points_mm
    directions /= np.linalg.norm(directions, axis=1, keepdims=True)
    # The signed distance 1 mm towards the camera is the cosine of the angle of incidence.
    cosines = anatomy.interpolate_sdf_mm(points_mm + directions)
    return points_mm[np.argmax(cosines - 0.6 * np.linalg.norm(rays[mask, :2], axis=1))]


def compute_surface_error_mm(
    mesh_mm: Mesh, anatomy: Anatomy, pose: Array, center_mm: Array, radius_mm: float
) -> float:
    """Return the 90th percentile of the mesh's distance to anatomy, or NaN if there is no point.

    Only the surface that is visible from pose and within radius_mm of center_mm counts.
    """
    camera = PinholeCamera(100.0, 99.5, 99.5, 200)
    pose_mm = make_transform(pose[:3, :3], 1000 * pose[:3, 3])
    depth_mm = draw_mesh(mesh_mm, pose_mm, camera)[1]
    points_mm = (camera.make_ray_grid() * depth_mm[..., None])[depth_mm > 0]
    points_mm = transform_points(pose_mm, points_mm)
    points_mm = points_mm[np.linalg.norm(points_mm - center_mm, axis=1) < radius_mm]
    if len(points_mm) == 0:
        return np.nan
    return float(np.quantile(np.abs(anatomy.interpolate_sdf_mm(points_mm)), 0.9))
