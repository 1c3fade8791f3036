"""The anatomies that depth training renders: airways of real CTs, and procedural cavities."""

from collections.abc import Iterable, Sequence
from functools import lru_cache
from pathlib import Path

import numpy as np
import torch
from scipy.ndimage import gaussian_filter

from endo_nav.geometry.voxel_grid import compute_signed_distance
from endo_nav.io.ct_volume import OUTSIDE_HU
from endo_nav.registration.airway import Airway, load_airway
from endo_nav.runtime.arrays import Array
from endo_nav.runtime.errors import InputError
from endo_nav.simulation.anatomy import (
    VOXEL_MM,
    generate_cavity_anatomy,
    generate_lumen_anatomy,
    generate_nasal_anatomy,
)
from endo_nav.simulation.batched.geometry import AnatomyVolume, deform_anatomy

_CT_PROBABILITY = 0.5
_PROCEDURAL_ANATOMY_COUNT = 150  # each is deformed anew whenever it is rendered
_GENERATOR_PROBABILITIES = {
    generate_nasal_anatomy: 0.5,
    generate_lumen_anatomy: 0.3,
    generate_cavity_anatomy: 0.2,
}
_POSITION_COUNT = 8000
_POSITION_SIGMA_MM = (2.5, 2.0, 5.0)  # around a procedural route
# The higher level opens slits that the partial volume effect closes.
_SURFACE_LEVELS_HU = (-500.0, -330.0)
_CT_SMOOTHING_MM = np.array([0.4, 0.4, 0.7])
_INSERTION_RANGE_MM = (4.0, 70.0)
_PIVOT_OFFSET_MM = (0.0, -8.0, 0.0)  # from the nostril to a point that the shaft passes through
_MAX_CT_DECONGESTION_MM = 1.0
_MAX_PROCEDURAL_DECONGESTION_MM = 0.6


def _make_volume(
    sdf_mm: Array, voxel_size_mm: float, positions_mm: Array, directions: Array
) -> AnatomyVolume:
    extent_mm = (np.array(sdf_mm.shape) - 1) * voxel_size_mm
    directions = directions / np.linalg.norm(directions, axis=1, keepdims=True)
    arrays = (sdf_mm.T[None], extent_mm, positions_mm, directions)
    return AnatomyVolume(
        *(torch.from_numpy(np.ascontiguousarray(array, np.float32)) for array in arrays)
    )


def make_procedural_volume(seed: int) -> AnatomyVolume:
    """Return a random nose, folded lumen or lobed cavity."""
    rng = np.random.default_rng(seed)
    index = rng.choice(len(_GENERATOR_PROBABILITIES), p=list(_GENERATOR_PROBABILITIES.values()))
    anatomy = list(_GENERATOR_PROBABILITIES)[index](rng)
    route_mm = np.concatenate(list(anatomy.routes.values()))
    offsets_mm = rng.normal(0, _POSITION_SIGMA_MM, (_POSITION_COUNT, 3))
    offsets_mm *= rng.uniform(0.2, 1.2, (_POSITION_COUNT, 1))
    positions_mm = rng.choice(route_mm, _POSITION_COUNT) + offsets_mm
    positions_mm = positions_mm[anatomy.interpolate_sdf_mm(positions_mm) > 0.5]
    directions = np.tile([0, 1, 0.05], (len(positions_mm), 1))
    return _make_volume(anatomy.sdf_mm, VOXEL_MM, positions_mm, directions)


def make_ct_volumes(airway: Airway) -> list[AnatomyVolume]:
    """Return the airway's surface at each of _SURFACE_LEVELS_HU."""
    if airway.invalid_reason or airway.hounsfield is None:
        raise InputError(airway.invalid_reason or "it is a surface mesh, not a CT volume")
    positions, directions = [], []
    for side, samples in airway.camera_position_samples.items():
        is_inserted = samples[:, 3] == samples[:, 3].clip(*_INSERTION_RANGE_MM)
        positions.append(samples[is_inserted, :3] - airway.hounsfield.origin)
        directions.append(samples[is_inserted, :3] - airway.nostrils[side] - _PIVOT_OFFSET_MM)
    positions_mm = np.concatenate(positions)
    if len(positions_mm) == 0:
        raise InputError(f"its airway is closed {_INSERTION_RANGE_MM[0]} mm from the nostrils")
    # What was not scanned counts as tissue.
    values_hu = np.where(airway.hounsfield.values == OUTSIDE_HU, 0, airway.hounsfield.values)
    spacing_mm = airway.hounsfield.spacing
    volumes = []
    for level_hu in _SURFACE_LEVELS_HU:
        sdf_mm = spacing_mm * compute_signed_distance((level_hu - values_hu).astype(np.float32))
        sdf_mm = gaussian_filter(sdf_mm, _CT_SMOOTHING_MM / spacing_mm)
        volumes.append(_make_volume(sdf_mm, spacing_mm, positions_mm, np.concatenate(directions)))
    return volumes


def load_ct_volumes(ct_paths: Iterable[Path]) -> list[AnatomyVolume]:
    """Read each CT. An error names a CT by its number, since its path may identify a patient."""
    volumes = []
    for number, path in enumerate(ct_paths, 1):
        try:
            volumes += make_ct_volumes(load_airway(path))
        except InputError as error:
            raise InputError(f"--ct number {number} cannot be rendered: {error}") from error
    return volumes


class AnatomySampler:
    """Draws randomly deformed anatomies from ct_volumes and the procedural generators."""

    def __init__(self, ct_volumes: Sequence[AnatomyVolume], device: torch.device) -> None:
        self._ct_volumes = ct_volumes
        self._device = device
        self._get_procedural_volume = lru_cache(_PROCEDURAL_ANATOMY_COUNT)(make_procedural_volume)

    def sample_volume(self, rng: np.random.Generator) -> AnatomyVolume:
        if rng.random() < _CT_PROBABILITY:
            volume = self._ct_volumes[int(rng.integers(len(self._ct_volumes)))]
            max_decongestion_mm = _MAX_CT_DECONGESTION_MM
        else:
            volume = self._get_procedural_volume(int(rng.integers(_PROCEDURAL_ANATOMY_COUNT)))
            max_decongestion_mm = _MAX_PROCEDURAL_DECONGESTION_MM
        volume = AnatomyVolume(*(tensor.to(self._device) for tensor in vars(volume).values()))
        return deform_anatomy(volume, max_decongestion_mm)
