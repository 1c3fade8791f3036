"""Structures from a 3D Slicer segmentation (.seg.nrrd) or any other label volume."""

import logging
from dataclasses import dataclass
from itertools import count, takewhile
from pathlib import Path

import numpy as np
from scipy import ndimage

from endo_nav.io.files import prefix_errors
from endo_nav.io.volume_files import VolumeFile, read_volume_file
from endo_nav.runtime.arrays import Array
from endo_nav.runtime.errors import InputError

logger = logging.getLogger(__name__)

_MAX_SEGMENT_COUNT = 64


@dataclass(frozen=True)
class Structure:
    """One segment. `mask[i, j, k]` is centered at `origin_mm + voxel_axes_mm @ (i, j, k)`, LPS."""

    label: str
    mask: Array  # bool, cropped to the segment's bounding box
    voxel_axes_mm: Array
    origin_mm: Array


def _list_segments(volume: VolumeFile) -> list[tuple[str, int, float]]:
    """Return the name, the layer and the label value of each segment."""
    metadata = volume.metadata
    layer_count = volume.values.shape[-1]
    segments: list[tuple[str, int, float]] = []
    for index in takewhile(lambda index: f"Segment{index}_Name" in metadata, count()):
        # Before Slicer 4.11 each segment had its own layer.
        layer = metadata.get(f"Segment{index}_Layer", str(index if layer_count > 1 else 0)).strip()
        value = metadata.get(f"Segment{index}_LabelValue", "1").strip()
        if not (layer.isdecimal() and value.isdecimal() and float(layer) < layer_count):
            raise InputError(
                f"Segment{index} has layer {layer!r} and label value {value!r}: "
                f"both must be integers, and the layer below {layer_count}"
            )
        # SimpleITK returns bytes that are not UTF-8 as surrogates, which cannot be printed.
        name = metadata[f"Segment{index}_Name"].encode(errors="replace").decode()
        segments.append((name, int(layer), float(value)))
    return segments or [
        (f"label {value:g}", layer, value)
        for layer in range(layer_count)
        for value in np.unique(volume.values[..., layer]).tolist()
        if value != 0
    ]


def read_structures(path: Path) -> tuple[list[Structure], list[str]]:
    """Return the structures, and a note for each segment that has no voxels."""
    structures = []
    notes = []
    with prefix_errors(path):
        volume = read_volume_file(path)
        segments = _list_segments(volume)
        if not 0 < len(segments) <= _MAX_SEGMENT_COUNT:
            raise InputError(
                f"it holds {len(segments)} segments: give from 1 to {_MAX_SEGMENT_COUNT}"
            )
        for name, layer, value in segments:
            mask = volume.values[..., layer] == value
            if not mask.any():
                notes.append(f"the segment '{name}' is empty, so it gives no warning")
                continue
            (box,) = ndimage.find_objects(mask.view(np.uint8))
            first_index = [axis.start for axis in box[::-1]]
            origin_mm = volume.origin_mm + volume.voxel_axes_mm @ first_index
            structures.append(Structure(name, mask[box].T.copy(), volume.voxel_axes_mm, origin_mm))
        if not structures:
            raise InputError("; ".join(notes))
    for note in notes:
        logger.warning("%s", note)
    return structures, notes
