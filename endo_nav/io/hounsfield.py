"""Conversion of a CT's gray values to Hounsfield units. Cone-beam scanners use their own scales."""

from collections.abc import Callable

import numpy as np
from scipy import ndimage

from endo_nav.io.ct_volume import MAX_HU, MIN_HU
from endo_nav.runtime.arrays import Array, subsample_uniformly

_AIR_HU = -1000.0
_SOFT_TISSUE_HU = 40.0
_AIR_RANGE_HU = (-1100, -850)
_SOFT_TISSUE_RANGE_HU = (-150, 150)
# Where bone dominates, the peak of marrow can hide that of soft tissue.
_MAX_MARROW_HU = 350
_SAMPLE_SLICE_COUNT = 16
_BIN_COUNT = 200
# Peaks nearer than this belong to one material, such as fat and muscle.
_MIN_PEAK_DISTANCE_BINS = 25
_MIN_PEAK_HEIGHT_RATIO = 0.01
_MAX_VALLEY_RATIO = 0.3


def _find_lowest_materials(values: Array) -> tuple[float, float] | None:
    """Return the gray values of the first two distinct histogram peaks, if there are two."""
    lower, upper = np.quantile(values, [0.001, 0.995]).astype(float)
    if not upper - lower > 1e-4 * abs(lower):
        return None
    counts, edges = np.histogram(values.astype(float), _BIN_COUNT, (lower, upper))
    heights = ndimage.gaussian_filter1d(counts.astype(float), 2, mode="constant")
    is_peak = heights == ndimage.maximum_filter1d(heights, 2 * _MIN_PEAK_DISTANCE_BINS + 1)
    first, *others = np.flatnonzero(is_peak & (heights > _MIN_PEAK_HEIGHT_RATIO * heights.max()))
    # A peak without a valley before it is noise among the partial-volume values.
    distinct_peaks = [
        index for index in others if heights[first:index].min() < _MAX_VALLEY_RATIO * heights[index]
    ]
    if not distinct_peaks:
        return None
    second = distinct_peaks[0]
    half_width = 10 * (edges[1] - edges[0])
    first_level, second_level = (
        float(np.median(values[np.abs(values - edges[index : index + 2].mean()) < half_width]))
        for index in (first, second)
    )
    return first_level, second_level


def estimate_gray_levels(slices: Array) -> tuple[float, float] | None:
    """Return the gray values of air and soft tissue, or None if no rescaling is needed or possible.

    `slices` is (n, rows, columns), with NaN for padding.
    """
    row_margin, column_margin = (np.array(slices.shape[1:]) * 0.15).astype(int)
    # This square lies inside the reconstruction circle, so it holds no undeclared padding.
    center = slices[:, row_margin : -row_margin or None, column_margin : -column_margin or None]
    values = subsample_uniformly(center[np.isfinite(center)], 400_000)
    if len(values) == 0 or (levels := _find_lowest_materials(values)) is None:
        return None
    air, soft_tissue = levels
    if _SOFT_TISSUE_RANGE_HU[0] <= air <= _SOFT_TISSUE_RANGE_HU[1]:
        # The center of a scan in Hounsfield units can be all tissue and bone, with air around it.
        air_ratio = np.mean((slices >= _AIR_RANGE_HU[0]) & (slices <= _AIR_RANGE_HU[1]))
        if air_ratio > 0.01:
            return None
    is_hounsfield = (
        _AIR_RANGE_HU[0] <= air <= _AIR_RANGE_HU[1]
        and _SOFT_TISSUE_RANGE_HU[0] <= soft_tissue <= _MAX_MARROW_HU
    )
    return None if is_hounsfield else (air, soft_tissue)


def read_hounsfield_slices(
    read_slice: Callable[[int], Array], slice_count: int, output: Array | None = None
) -> tuple[Array, list[str]]:
    """Return the (slice_count, rows, columns) int16 Hounsfield units, and a note if rescaled.

    `read_slice` returns one slice's gray values, with NaN for padding, which becomes air. `output`
    is the int16 array that `read_slice` reads, if it may be overwritten with the result.
    """
    sample_indices = subsample_uniformly(np.arange(slice_count), _SAMPLE_SLICE_COUNT).tolist()
    samples = {index: read_slice(index) for index in sample_indices}
    levels = estimate_gray_levels(np.stack(list(samples.values()), dtype=np.float32))
    if output is not None and levels is None:
        return np.clip(output, int(MIN_HU), int(MAX_HU), out=output), []
    slices = np.empty((slice_count, *samples[0].shape), np.int16) if output is None else output
    for index in range(slice_count):
        values = samples.pop(index) if index in samples else read_slice(index)
        if levels is not None:
            slope = (_SOFT_TISSUE_HU - _AIR_HU) / (levels[1] - levels[0])
            values = np.rint((values.astype(float) - levels[0]) * slope + _AIR_HU)
        if values.dtype != np.int16:
            values = values.astype(np.float32)
            values[np.isnan(values)] = _AIR_HU
        np.clip(values, int(MIN_HU), int(MAX_HU), out=slices[index], casting="unsafe")
    if levels is None:
        return slices, []
    return slices, [
        f"the CT's gray values are not Hounsfield units: air at {levels[0]:.4g} and soft tissue "
        f"at {levels[1]:.4g} were rescaled to {_AIR_HU:.0f} and {_SOFT_TISSUE_HU:.0f} HU"
    ]
