"""Random anatomy as a signed distance field, built from smoothly blended ellipsoids.

Lengths are in mm and positive distances are in air. The axes are LPS (x left, y posterior,
z superior), and voxel (0, 0, 0) is at the origin.
"""

from dataclasses import dataclass, field, replace

import numpy as np
from scipy.ndimage import gaussian_filter, gaussian_filter1d, map_coordinates

from endo_nav.geometry.transforms import make_transform
from endo_nav.runtime.arrays import Array
from endo_nav.runtime.jit import jit_inline, jit_nogil
from endo_nav.simulation.noise import generate_smooth_noise, get_noise_table, sample_noise

VOXEL_MM = 0.5
_GRID_SHAPE = (112, 208, 124)
_SEPTUM_X_MM = 28.0
_FLOOR_Z_MM = 10.0
_ROUTE_RADIUS_MM = 1.9
_BACKGROUND_SDF_MM = -20.0
_AIR = 1
_TISSUE = -1


@dataclass(frozen=True)
class Anatomy:
    sdf_mm: Array  # On a grid of VOXEL_MM.
    routes: dict[str, Array]  # (n, 3) collision-free scope paths in mm, from the entrance inward.
    # The CT's LPS position of voxel (0, 0, 0). All other positions here are relative to it.
    origin_mm: Array = field(default_factory=lambda: np.zeros(3))

    def interpolate_sdf_mm(self, points_mm: Array) -> Array:
        """Interpolate the signed distance at (..., 3) points."""
        indices = np.moveaxis(points_mm, -1, 0) / VOXEL_MM
        return np.asarray(map_coordinates(self.sdf_mm, indices, order=1, mode="nearest"))

    def convert_poses_to_ct(self, poses: Array) -> Array:
        """Offset (..., 4, 4) poses in meters by origin_mm."""
        return np.asarray(make_transform(np.eye(3), self.origin_mm / 1000) @ poses)

    def resect_tissue(self, centers_mm: Array, radius_mm: float) -> "Anatomy":
        """Return a copy without the tissue within radius_mm of the (n, 3) centers_mm."""
        sdf_mm = self.sdf_mm.copy()
        _carve_spheres(sdf_mm, centers_mm, radius_mm)
        return replace(self, sdf_mm=sdf_mm)


@jit_inline
def _compute_smooth_min(a: float, b: float, width: float) -> float:
    overlap = max(width - abs(a - b), 0.0) / width
    return min(a, b) - overlap * overlap * width / 4


@jit_inline
def _compute_ellipsoid_distance(x: float, y: float, z: float, primitive: Array) -> float:
    """Approximate the signed distance to a _make_primitive ellipsoid; positive outside it."""
    y -= primitive[1]
    z -= primitive[2] + primitive[6] * y
    x -= primitive[0] + primitive[7] * z
    u = x / primitive[3]
    v = y / primitive[4]
    w = z / primitive[5]
    level = np.sqrt(u * u + v * v + w * w)
    gradient_norm = np.sqrt(
        (u / primitive[3]) ** 2 + (v / primitive[4]) ** 2 + (w / primitive[5]) ** 2
    )
    return float(level * (level - 1) / (gradient_norm + 1e-9))


@jit_nogil
def _evaluate_primitives(
    shape: tuple[int, int, int], primitives: Array, noise_table: Array, warp: Array
) -> Array:
    """Blend the (n, 10) primitives in order, on a noise-warped grid of 2 * VOXEL_MM.

    warp holds three noise offsets, then the coarse and the fine warp amplitudes in mm.
    """
    grid = np.empty(shape, np.float32)
    for i in range(shape[0]):
        for j in range(shape[1]):
            for k in range(shape[2]):
                x = 2 * VOXEL_MM * i
                y = 2 * VOXEL_MM * j
                z = 2 * VOXEL_MM * k
                coarse = sample_noise(
                    noise_table, x / 7 + warp[0], y / 9 + warp[1], z / 7 + warp[2]
                )
                fine = sample_noise(
                    noise_table, x / 2.2 + warp[1], y / 3 + warp[2], z / 2.2 + warp[0]
                )
                x += warp[3] * coarse[0] + warp[4] * fine[0]
                y += warp[3] * coarse[1] + warp[4] * fine[1]
                z += warp[3] * coarse[2] + warp[4] * fine[2]
                sdf = _BACKGROUND_SDF_MM
                for n in range(len(primitives)):
                    distance = _compute_ellipsoid_distance(x, y, z, primitives[n])
                    blend_mm = primitives[n, 9]
                    sdf = (
                        -_compute_smooth_min(-sdf, distance, blend_mm)
                        if primitives[n, 8] > 0
                        else _compute_smooth_min(sdf, distance, blend_mm)
                    )
                grid[i, j, k] = sdf
    return grid


@jit_nogil
def _carve_spheres(sdf_mm: Array, centers_mm: Array, radius_mm: float) -> None:
    """Blend spheres of air at the (n, 3) centers_mm into sdf_mm, in place."""
    half_size = int(radius_mm / VOXEL_MM) + 8
    lower = np.maximum((centers_mm / VOXEL_MM).astype(np.int64) - half_size, 0)
    spheres_mm = np.full(sdf_mm.shape, _BACKGROUND_SDF_MM, np.float32)
    for n in range(len(centers_mm)):
        x, y, z = centers_mm[n]
        for i in range(lower[n, 0], min(lower[n, 0] + 2 * half_size, sdf_mm.shape[0])):
            for j in range(lower[n, 1], min(lower[n, 1] + 2 * half_size, sdf_mm.shape[1])):
                for k in range(lower[n, 2], min(lower[n, 2] + 2 * half_size, sdf_mm.shape[2])):
                    distance = np.sqrt(
                        (i * VOXEL_MM - x) ** 2 + (j * VOXEL_MM - y) ** 2 + (k * VOXEL_MM - z) ** 2
                    )
                    spheres_mm[i, j, k] = max(spheres_mm[i, j, k], radius_mm - distance)
    flat_sdf = sdf_mm.reshape(-1)
    flat_spheres = spheres_mm.reshape(-1)
    for n in range(len(flat_sdf)):
        flat_sdf[n] = -_compute_smooth_min(-flat_sdf[n], -flat_spheres[n], 1.5)


def _make_primitive(
    center_mm: Array | tuple[float, ...],
    radii_mm: Array | tuple[float, ...],
    material: int,
    blend_mm: float,
    shear_zy: float = 0,
    shear_xz: float = 0,
) -> Array:
    """Pack an ellipsoid of _AIR or _TISSUE, sheared by dz/dy and dx/dz, into a (10,) row."""
    return np.array([*center_mm, *radii_mm, shear_zy, shear_xz, material, blend_mm], float)


def _build_sdf(rng: np.random.Generator, primitives: list[Array], warp_mm: float) -> Array:
    """Evaluate the primitives at half resolution, then upsample and smooth."""
    warp = np.r_[rng.uniform(0, 64, 3), warp_mm, rng.uniform(0.08, 0.5)]
    nx, ny, nz = (size // 2 for size in _GRID_SHAPE)
    grid = _evaluate_primitives((nx, ny, nz), np.array(primitives), get_noise_table(), warp)
    for axis in range(3):
        grid = grid.repeat(2, axis)
    return np.asarray(gaussian_filter(grid, 1.0, truncate=2.5))


def _sample_nasal_cavity(rng: np.random.Generator, side: float) -> tuple[list[Array], list[Array]]:
    """Return the air and the tissue primitives of one cavity; side is 1 (left) or -1 (right)."""
    uniform = rng.uniform

    def make_point(lateral_mm: float, y_mm: float, height_mm: float) -> tuple[float, float, float]:
        return _SEPTUM_X_MM + side * lateral_mm, y_mm, _FLOOR_Z_MM + height_mm

    width = uniform(9.5, 15)
    turbinate_scale = uniform(0.85, 1.35)
    air = [
        # The main cavity, its roof and its floor.
        _make_primitive(make_point(3, 50, 13), (width, 42, uniform(14, 17)), _AIR, 3),
        _make_primitive(
            make_point(2, 50, 27), (uniform(6, 10), uniform(27, 34), uniform(16, 20)), _AIR, 4
        ),
        _make_primitive(make_point(6, 48, 4), (width - 4, 38, 5), _AIR, 3),
        # The vestibule.
        _make_primitive(
            make_point(6.5, 6, 8),
            (uniform(3.5, 5.5), 17, uniform(6.5, 10)),
            _AIR,
            3,
            uniform(0, 0.4),
            -side * uniform(0, 0.3),
        ),
        # The maxillary sinus.
        _make_primitive(make_point(width + 8, uniform(44, 54), 17), (4, 13, 11), _AIR, 1),
    ]
    inferior_radius = uniform(3.2, 4.8) * turbinate_scale
    middle_radius = uniform(2.2, 4.2) * turbinate_scale
    septal_gap = uniform(1.8, 4.5)
    middle_y = uniform(48, 58)
    tissue = [
        # The inferior turbinate and its attachment.
        _make_primitive(
            make_point(septal_gap + inferior_radius + 1, uniform(45, 50), uniform(7.5, 10)),
            (inferior_radius, uniform(26, 31), uniform(4.5, 7)),
            _TISSUE,
            uniform(0.6, 2.5),
            uniform(-0.08, 0.05),
            side * uniform(0, 0.4),
        ),
        _make_primitive(
            make_point(width, 48, 13), (uniform(5, 8), 29, uniform(1.5, 3)), _TISSUE, uniform(1, 3)
        ),
        # The middle turbinate and its attachment.
        _make_primitive(
            make_point(uniform(1.8, 3.5) + middle_radius, middle_y, uniform(21, 25)),
            (middle_radius, uniform(17, 22), uniform(6, 9)),
            _TISSUE,
            uniform(0.5, 2),
            uniform(-0.3, -0.05),
            side * uniform(-0.25, 0.2),
        ),
        _make_primitive(
            make_point(5.5, middle_y + 1, 34),
            (uniform(1.2, 2), 20, 12),
            _TISSUE,
            uniform(1, 3),
            -0.2,
            side * uniform(0, 0.25),
        ),
        # The superior turbinate.
        _make_primitive(make_point(4.5, 68, 31), (2, 9, 4), _TISSUE, 1, -0.3),
        # Two bulges of the lateral wall, like the uncinate process and the ethmoid bulla.
        _make_primitive(
            make_point(width - 1, uniform(29, 36), uniform(20, 27)),
            (uniform(3, 6), uniform(3, 6), uniform(7, 11)),
            _TISSUE,
            uniform(1, 4),
            0,
            -side * 0.3,
        ),
        _make_primitive(
            make_point(width - 1, uniform(46, 54), uniform(22, 27)), uniform(3, 5.5, 3), _TISSUE, 1
        ),
        # A septal spur.
        _make_primitive(
            make_point(0, uniform(25, 60), uniform(4, 24)),
            (uniform(1.5, 4.5), uniform(7, 16), uniform(2.5, 8)),
            _TISSUE,
            3,
            uniform(-0.2, 0.3),
        ),
        # A bulge in the nasopharynx, like the torus tubarius.
        _make_primitive(
            make_point(uniform(11, 14), uniform(86, 90), uniform(9, 14)),
            (uniform(3, 5), uniform(3, 4), uniform(6, 9)),
            _TISSUE,
            2,
        ),
    ]
    for _ in range(rng.integers(4)):  # Polyps.
        center = make_point(uniform(3, 12), uniform(25, 75), uniform(10, 32))
        tissue.append(_make_primitive(center, uniform(1.5, 4.5, 3), _TISSUE, uniform(0.4, 2)))
    return air, tissue


def _plan_route(sdf_mm: Array, side: float, height_mm: float) -> Array:
    """Return a smooth (n, 3) path through the widest air of one side, near height_mm."""
    x, z = np.meshgrid(
        np.arange(sdf_mm.shape[0]) * VOXEL_MM, np.arange(sdf_mm.shape[2]) * VOXEL_MM, indexing="ij"
    )
    wrong_side_mask = side * (x - _SEPTUM_X_MM) < 3
    lateral_costs = 0.03 * (x - _SEPTUM_X_MM - 4 * side) ** 2 + 100 * wrong_side_mask
    height_costs = 0.012 * (z - _FLOOR_Z_MM - height_mm) ** 2
    points = [np.array([_SEPTUM_X_MM + 6 * side, 3.0, _FLOOR_Z_MM + 8])]
    for y in np.arange(4.0, 83.0):
        step_costs = 0.12 * ((x - points[-1][0]) ** 2 + (z - points[-1][2]) ** 2)
        clearances_mm = np.minimum(sdf_mm[:, int(y / VOXEL_MM)], 3)
        scores = clearances_mm - step_costs - height_costs - lateral_costs
        best_index = np.unravel_index(scores.argmax(), scores.shape)
        points.append(np.array([x[best_index], y, z[best_index]]))
    return np.asarray(gaussian_filter1d(np.array(points), 5, axis=0, mode="nearest"))


def generate_nasal_anatomy(rng: np.random.Generator) -> Anatomy:
    """Generate both nasal cavities, with septum, turbinates, maxillary sinuses and nasopharynx."""
    left_air, left_tissue = _sample_nasal_cavity(rng, 1.0)
    right_air, right_tissue = _sample_nasal_cavity(rng, -1.0)
    pharynx_radii = (rng.uniform(12, 16), rng.uniform(10, 13), rng.uniform(13, 17))
    pharynx = _make_primitive((_SEPTUM_X_MM, 87, _FLOOR_Z_MM + 7), pharynx_radii, _AIR, 4)
    septum_radii = (rng.uniform(1.3, 2.2), 58, 70)
    septum = _make_primitive((_SEPTUM_X_MM, 25, 30), septum_radii, _TISSUE, rng.uniform(1, 3))
    primitives = [*left_air, *right_air, pharynx, *left_tissue, *right_tissue, septum]
    sdf_mm = _build_sdf(rng, primitives, rng.uniform(0.4, 1.2))
    routes = {
        name: _plan_route(sdf_mm, side, rng.uniform(9, 17))
        for name, side in (("left", 1.0), ("right", -1.0))
    }
    _carve_spheres(sdf_mm, np.concatenate(list(routes.values())), _ROUTE_RADIUS_MM)
    return Anatomy(sdf_mm, routes)


def generate_lumen_anatomy(rng: np.random.Generator) -> Anatomy:
    """Generate a folded tube with a closed end, like a colon or a bronchus."""
    radius = rng.uniform(7, 15)
    spacing = rng.uniform(7, 16)
    y = np.cumsum(rng.uniform(0.6, 1.4, 16) * spacing)
    y = y[y < 84]
    x = 28 + 2.5 * generate_smooth_noise(rng, len(y), 1.5, 1)
    z = 30 + 2.5 * generate_smooth_noise(rng, len(y), 1.5, 1)
    centers = np.c_[x, y, z]
    radius_factors = rng.uniform(0.8, 1.25, centers.shape)
    segment_radii = radius_factors * (radius, spacing * rng.uniform(0.65, 1.3), radius)
    primitives = [
        _make_primitive(center, radii, _AIR, rng.uniform(0.5, 3), 0, rng.normal(0, 0.2))
        for center, radii in zip(centers, segment_radii, strict=True)
    ]
    for _ in range(3):
        center = centers[-1] + rng.normal(0, 0.4 * radius, 3)
        primitives.append(_make_primitive(center, rng.uniform(0.5, 0.8, 3) * radius, _AIR, 1))
    route = np.stack([np.interp(np.arange(y[0], y[-1]), y, axis) for axis in centers.T], axis=1)
    return Anatomy(_build_sdf(rng, primitives, rng.uniform(0.5, 2)), {"lumen": route})


def generate_cavity_anatomy(rng: np.random.Generator) -> Anatomy:
    """Generate a cavity with random lobes, so that a network cannot memorize one layout."""
    cavity_radii = (rng.uniform(9, 20), 46, rng.uniform(14, 24))
    primitives = [_make_primitive((28, 52, 30), cavity_radii, _AIR, 2)]
    for _ in range(rng.integers(18, 36)):
        center = rng.uniform((10, 10, 8), (46, 96, 52))
        radii = rng.uniform((2, 4, 3), (7, 18, 12))
        blend_mm = rng.uniform(0.4, 3)
        shears = (rng.normal(0, 0.3), rng.normal(0, 0.4))
        primitives.append(_make_primitive(center, radii, _TISSUE, blend_mm, *shears))
    sdf_mm = _build_sdf(rng, primitives, rng.uniform(0.5, 1.8))
    route = _plan_route(sdf_mm, 1.0, 20)[12:]
    _carve_spheres(sdf_mm, route, _ROUTE_RADIUS_MM)
    return Anatomy(sdf_mm, {"cavity": route})
