"""The geometry of each frame of a CT image file: single-frame, enhanced or older multi-frame."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from endo_nav.io.ct_volume import validate_voxel_count
from endo_nav.runtime.arrays import Array
from endo_nav.runtime.errors import InputError

if TYPE_CHECKING:
    from pydicom import Dataset

_MAX_FRAME_COUNT = 20_000
_MAX_MAGNITUDE = 1e9
_ORTHONORMALITY_TOLERANCE = 0.02


@dataclass(frozen=True)
class FrameGeometry:
    """One frame in LPS millimeters, and the linear map from its stored to its gray values."""

    frame_index: int
    origin_mm: Array
    pixel_axes_mm: Array  # (2, 3): the step to the next column, and the step to the next row
    slope: float
    intercept: float


def _convert_numbers(value: Any, keyword: str, count: int) -> Array:
    if value is None or value == "":
        raise InputError(f"{keyword} is missing")
    try:
        numbers = np.array(value, float).reshape(count)
    except (TypeError, ValueError):
        raise InputError(f"{keyword} does not hold {count} numbers") from None
    if not (np.abs(numbers) < _MAX_MAGNITUDE).all():
        raise InputError(f"{keyword} holds a value that is not a finite number")
    return numbers


def _find_attribute(
    dataset: "Dataset", group: "Dataset", sequence_keyword: str, keyword: str
) -> Any:
    """Look in a frame's functional `group`, then in the shared group, then at the top level."""
    for source in (group, *dataset.get("SharedFunctionalGroupsSequence", [])):
        for item in source.get(sequence_keyword, []):
            if item.get(keyword) not in (None, ""):
                return item.get(keyword)
    return dataset.get(keyword)


def _read_pixel_axes(dataset: "Dataset", group: "Dataset") -> Array:
    keyword = "ImageOrientationPatient"
    orientation = _find_attribute(dataset, group, "PlaneOrientationSequence", keyword)
    directions = _convert_numbers(orientation, keyword, 6).reshape(2, 3)
    if np.abs(directions @ directions.T - np.eye(2)).max() > _ORTHONORMALITY_TOLERANCE:
        raise InputError(f"{keyword} does not hold two orthogonal unit vectors")
    spacing = _find_attribute(dataset, group, "PixelMeasuresSequence", "PixelSpacing")
    # PixelSpacing gives the distance between rows first.
    spacing_mm = _convert_numbers(spacing, "PixelSpacing", 2)[::-1]
    if spacing_mm.min() <= 0:
        raise InputError(f"PixelSpacing is {spacing_mm.min():g}, but must be positive")
    return np.asarray(directions * (spacing_mm / np.linalg.norm(directions, axis=1))[:, None])


def _compute_frame_offsets(
    dataset: "Dataset", group: "Dataset", frame_count: int, first_offset_mm: float
) -> tuple[Array, str]:
    """Return each frame's distance from the first along the normal, and the attribute used.

    `first_offset_mm` is the first frame's own position along the normal.
    """
    if abs(float(dataset.get("GantryDetectorTilt") or 0)) > 0.1:
        raise InputError(
            "a multi-frame file has a GantryDetectorTilt but no position for each frame: "
            "export it as single slices or as enhanced CT"
        )
    for keyword in ("GridFrameOffsetVector", "SliceLocationVector"):
        if dataset.get(keyword):
            offsets_mm = _convert_numbers(dataset.get(keyword), keyword, frame_count)
            # A slice location is measured along the normal or against it.
            is_reversed = abs(offsets_mm[0] + first_offset_mm) < 0.1 < abs(first_offset_mm)
            return (offsets_mm - offsets_mm[0]) * (-1 if is_reversed else 1), keyword
    for keyword in ("SpacingBetweenSlices", "SliceThickness"):
        if spacing := _find_attribute(dataset, group, "PixelMeasuresSequence", keyword):
            return np.arange(frame_count) * _convert_numbers(spacing, keyword, 1), keyword
    raise InputError(
        "a multi-frame file states no frame positions, SpacingBetweenSlices or SliceThickness"
    )


def read_frame_geometries(dataset: "Dataset") -> tuple[list[FrameGeometry], list[str]]:
    """Return each frame's geometry, and a note if the positions had to be derived."""
    from pydicom import Dataset

    frame_count = int(dataset.get("NumberOfFrames") or 1)
    if not 0 < frame_count <= _MAX_FRAME_COUNT:
        raise InputError(f"NumberOfFrames is {frame_count}, but must be 1 to {_MAX_FRAME_COUNT}")
    validate_voxel_count(frame_count * dataset.Rows * dataset.Columns)
    groups = dataset.get("PerFrameFunctionalGroupsSequence") or [Dataset()] * frame_count
    if len(groups) != frame_count:
        raise InputError(
            f"NumberOfFrames is {frame_count}, but there are {len(groups)} functional groups"
        )
    keyword = "ImagePositionPatient"
    positions = [
        _find_attribute(dataset, group, "PlanePositionSequence", keyword) for group in groups
    ]
    origins_mm = np.array([_convert_numbers(position, keyword, 3) for position in positions])
    pixel_axes_mm = [_read_pixel_axes(dataset, group) for group in groups]

    notes = []
    if frame_count > 1 and not any("PlanePositionSequence" in group for group in groups):
        normal = np.cross(*pixel_axes_mm[0])
        normal /= np.linalg.norm(normal)
        offsets_mm, keyword = _compute_frame_offsets(
            dataset, groups[0], frame_count, origins_mm[0] @ normal
        )
        origins_mm += offsets_mm[:, None] * normal
        notes.append(f"the CT states one position only, so its frames are placed by {keyword}")

    def read_rescale(group: Dataset, keyword: str, default: float) -> float:
        value = _find_attribute(dataset, group, "PixelValueTransformationSequence", keyword)
        return default if value in (None, "") else float(_convert_numbers(value, keyword, 1)[0])

    frames = [
        FrameGeometry(
            index,
            origins_mm[index],
            pixel_axes_mm[index],
            read_rescale(group, "RescaleSlope", 1.0),
            read_rescale(group, "RescaleIntercept", 0.0),
        )
        for index, group in enumerate(groups)
    ]
    return frames, notes
