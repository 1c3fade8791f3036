"""Anatomy from the airway of a real CT: route planning and changes of the mucosa."""

from dataclasses import replace

import numpy as np
from scipy import ndimage
from skimage.graph import MCP_Geometric

from endo_nav.geometry.voxel_grid import VoxelGrid
from endo_nav.runtime.arrays import Array
from endo_nav.runtime.errors import InputError
from endo_nav.simulation.anatomy import VOXEL_MM, Anatomy

_ROUTE_DEPTH_MM = 66.0  # From the nostril along y, to the nasopharynx.
_MIN_ROUTE_DEPTH_MM = 30.0
# Where the shaft may cross the nostril's plane and the last plane, relative to the nostril.
_ENTRY_HEIGHTS_MM = np.arange(-2, 9, 2)
_EXIT_LATERAL_OFFSETS_MM = np.arange(-7, 8)
_EXIT_HEIGHTS_MM = np.arange(-16, 17)
_DEVIATION_COST_PER_MM2 = 0.25
_TISSUE_COST = 60.0
_SCOPE_RADIUS_MM = 1.2
_PATCH_VOX = 30


def _select_shaft_line(costs: Array, start_index: Array, last_plane: int) -> Array:
    """Return the (n, 3) indices, one per coronal plane, of the cheapest straight insertion."""
    entry_z, exit_x, exit_z = (
        grid.reshape(-1, 1)
        for grid in np.meshgrid(_ENTRY_HEIGHTS_MM, _EXIT_LATERAL_OFFSETS_MM, _EXIT_HEIGHTS_MM)
    )
    depths = np.arange(last_plane - start_index[1] + 1)
    fractions = depths / depths[-1]
    offsets = np.broadcast_arrays(
        fractions * exit_x, depths, entry_z + fractions * (exit_z - entry_z)
    )
    lines = start_index + np.stack(offsets, axis=-1)
    line_costs = ndimage.map_coordinates(costs, np.moveaxis(lines, -1, 0), order=1, mode="nearest")
    return np.asarray(lines[line_costs.sum(axis=1).argmin()])


def _plan_route(sdf_mm: Array, start_mm: Array) -> Array:
    """Return an (n, 3) path from start_mm to the nasopharynx, which stays near a straight shaft."""
    coarse_mm = sdf_mm[::2, ::2, ::2]
    start_index = np.rint(start_mm).astype(int)
    last_plane = min(start_index[1] + round(_ROUTE_DEPTH_MM), coarse_mm.shape[1] - 4)
    if last_plane - start_index[1] < _MIN_ROUTE_DEPTH_MM:
        raise InputError(
            f"the CT ends {last_plane - start_index[1]} mm behind the nostrils, and an insertion "
            f"requires {_MIN_ROUTE_DEPTH_MM:g} mm"
        )
    # The endoscope displaces mucosa in contact, so tissue has a finite cost.
    costs = 1 + 2 / coarse_mm.clip(0.25) ** 2 + _TISSUE_COST * (-coarse_mm).clip(0)
    line = _select_shaft_line(costs, start_index, last_plane)
    costs = costs[:, start_index[1] : last_plane + 1]
    x, _, z = np.indices(costs.shape, sparse=True)
    costs = costs + _DEVIATION_COST_PER_MM2 * ((x - line[:, :1]) ** 2 + (z - line[:, 2:]) ** 2)
    search = MCP_Geometric(costs)  # type: ignore[no-untyped-call]
    entry_x, entry_z = np.unravel_index(costs[:, 0].argmin(), costs[:, 0].shape)
    exit_x, exit_z = np.unravel_index(costs[:, -1].argmin(), costs[:, -1].shape)
    exit_index = (exit_x, len(line) - 1, exit_z)
    search.find_costs([(entry_x, 0, entry_z)], [exit_index])  # type: ignore[no-untyped-call]
    path = search.traceback(exit_index)  # type: ignore[no-untyped-call]
    path_mm = np.add(path, (0.0, start_index[1], 0.0))
    return ndimage.gaussian_filter1d(path_mm, 3, axis=0, mode="nearest")


def make_ct_anatomy(sdf_mm: VoxelGrid, nostrils_mm: dict[str, Array]) -> Anatomy:
    """Plan a route from each nostril (LPS mm). sdf_mm must have a spacing of VOXEL_MM."""
    assert sdf_mm.spacing == VOXEL_MM
    # Tissue on the posterior and lateral faces ends every ray that leaves the segmented region.
    values_mm = sdf_mm.values.copy()
    for face in (np.s_[[0, -1]], np.s_[:, -1], np.s_[:, :, [0, -1]]):
        values_mm[face] = values_mm[face].clip(max=-VOXEL_MM)
    routes = {
        side: _plan_route(values_mm, nostril_mm - sdf_mm.origin)
        for side, nostril_mm in nostrils_mm.items()
    }
    return Anatomy(values_mm, routes, sdf_mm.origin)


def displace_mucosa(
    anatomy: Anatomy, rng: np.random.Generator, min_offset_mm: float, max_offset_mm: float
) -> Anatomy:
    """Offset the surface in random 15 mm patches; a positive offset widens the airway.

    The routes stay open for the endoscope.
    """
    shape = np.array(anatomy.sdf_mm.shape)
    offsets_mm = rng.uniform(min_offset_mm, max_offset_mm, shape // _PATCH_VOX + 2)
    offsets_mm = ndimage.zoom(offsets_mm.astype(np.float32), shape / offsets_mm.shape, order=1)
    displaced = replace(anatomy, sdf_mm=anatomy.sdf_mm + offsets_mm)
    return displaced.resect_tissue(np.concatenate(list(anatomy.routes.values())), _SCOPE_RADIUS_MM)


def apply_decongestion(anatomy: Anatomy, rng: np.random.Generator, depth_mm: float) -> Anatomy:
    """Shrink each patch of the mucosa by between half and all of depth_mm."""
    return displace_mucosa(anatomy, rng, depth_mm / 2, depth_mm)
