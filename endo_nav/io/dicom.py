"""CT series in a DICOM export. No name, identifier, date or description leaves this module."""

import logging
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from endo_nav.io.ct_volume import CtVolume, validate_voxel_count
from endo_nav.io.dicom_files import FileOpener, get_decoder_options, open_dicom_files, read_dataset
from endo_nav.io.dicom_frames import FrameGeometry, read_frame_geometries
from endo_nav.io.files import capture_native_stderr
from endo_nav.io.hounsfield import read_hounsfield_slices
from endo_nav.runtime.arrays import Array
from endo_nav.runtime.errors import InputError

if TYPE_CHECKING:
    from pydicom import Dataset

logger = logging.getLogger(__name__)

_MIN_SLICE_COUNT = 8
_DUPLICATE_TOLERANCE_MM = 0.02
# Slices belong to one stack if their axes put the last pixel within this distance.
_AXES_TOLERANCE_MM = 0.2
_MIN_GAP_RATIO = 1.6
# A series that is coarser or shorter than this is selected only if there is no other.
_MAX_PREFERRED_SPACING_MM = 2.5
_MIN_PREFERRED_EXTENT_MM = 40.0
_MAX_TESTED_SERIES_COUNT = 8
# The SOP classes of CT Image Storage, and of X-Ray 3D storage, which cone-beam scanners use.
_CT_CLASS_PREFIXES = ("1.2.840.10008.5.1.4.1.1.2.", "1.2.840.10008.5.1.4.1.1.13.1.")


@dataclass(frozen=True)
class _Slice:
    open_file: FileOpener
    geometry: FrameGeometry


@dataclass
class DicomSeries:
    """Parallel slices of one series, with one size and one pixel spacing."""

    series_number: int | None
    is_original: bool
    shape: tuple[int, int]  # (rows, columns)
    pixel_axes_mm: Array
    notes: list[str]
    slices: list[_Slice] = field(default_factory=list)

    @property
    def slice_origins_mm(self) -> Array:
        return np.array([ct_slice.geometry.origin_mm for ct_slice in self.slices])

    @property
    def slice_offsets_mm(self) -> Array:
        normal = np.cross(*self.pixel_axes_mm)
        return np.asarray(self.slice_origins_mm @ normal / np.linalg.norm(normal))

    @property
    def slice_spacing_mm(self) -> float:
        return float(np.median(np.diff(self.slice_offsets_mm)))

    def has_pixel_axes(self, pixel_axes_mm: Array) -> bool:
        difference_mm = np.abs(pixel_axes_mm - self.pixel_axes_mm).max() * max(self.shape)
        return bool(difference_mm < _AXES_TOLERANCE_MM)

    def sort_slices(self) -> None:
        """Sort along the normal, and keep one slice of each position."""
        offsets_mm = self.slice_offsets_mm
        order = np.argsort(offsets_mm, kind="stable")
        order = order[np.r_[True, np.diff(offsets_mm[order]) > _DUPLICATE_TOLERANCE_MM]]
        self.slices = [self.slices[index] for index in order]

    def format_description(self) -> str:
        number = "" if self.series_number is None else f"SeriesNumber {self.series_number}, "
        return (
            f"{number}{'original' if self.is_original else 'derived'}, {len(self.slices)} slices "
            f"of {self.shape[1]}x{self.shape[0]}, {self.slice_spacing_mm:.3g} mm apart"
        )


def _is_ct_image(dataset: "Dataset") -> bool:
    is_ct = dataset.get("Modality") == "CT"
    is_ct |= f"{dataset.get('SOPClassUID')}.".startswith(_CT_CLASS_PREFIXES)
    return bool(
        is_ct
        and "LOCALIZER" not in (dataset.get("ImageType") or ())
        and dataset.get("SamplesPerPixel", 1) == 1
        and min(dataset.get("Rows") or 0, dataset.get("Columns") or 0) > 1
    )


def _add_file(stacks: list[DicomSeries], dataset: "Dataset", open_file: FileOpener) -> None:
    """Add each frame to the stack among `stacks` that has its orientation, or to a new one."""
    geometries, notes = read_frame_geometries(dataset)
    for geometry in geometries:
        axes = geometry.pixel_axes_mm
        series = next((stack for stack in reversed(stacks) if stack.has_pixel_axes(axes)), None)
        if series is None:
            number = dataset.get("SeriesNumber")
            is_original = "DERIVED" not in (dataset.get("ImageType") or ())
            shape = (dataset.Rows, dataset.Columns)
            series_number = int(number) if isinstance(number, int) else None
            series = DicomSeries(series_number, is_original, shape, axes, notes)
            stacks.append(series)
        series.slices.append(_Slice(open_file, geometry))


def _collect_series(openers: list[FileOpener]) -> list[DicomSeries]:
    """Return the CT series in the order of their numbers. Only headers are read."""
    stacks: defaultdict[tuple[object, ...], list[DicomSeries]] = defaultdict(list)
    patients = set()
    problems = []
    for open_file in openers:
        try:
            with open_file() as file:
                dataset = read_dataset(file, stop_before_pixels=True)
            if dataset is not None and _is_ct_image(dataset):
                patients.add(str(dataset.get("PatientID") or dataset.get("PatientName") or ""))
                key = (str(dataset.get("SeriesInstanceUID")), dataset.Rows, dataset.Columns)
                _add_file(stacks[key], dataset, open_file)
        except InputError as error:
            problems.append(str(error))
        except Exception:  # pydicom and zipfile raise many types, with values in their messages.
            problems.append("a file is damaged or cannot be read")
    if len(patients) > 1:
        raise InputError("it holds the scans of more than one patient: give those of one")
    all_series = [series for group in stacks.values() for series in group]
    for series in all_series:
        series.sort_slices()
        if problems:
            series.notes = [*series.notes, f"{len(problems)} CT files were skipped: {problems[0]}"]
    all_series = [series for series in all_series if len(series.slices) >= _MIN_SLICE_COUNT]
    if not all_series:
        advice = "for single slices, give their directory" if len(openers) == 1 else ""
        cause = problems[0] if problems else advice
        message = f"it holds no DICOM CT series of at least {_MIN_SLICE_COUNT} slices"
        raise InputError(f"{message}: {cause}" if cause else message)
    return sorted(all_series, key=lambda series: series.series_number or 0)


def _decode_file(open_file: FileOpener) -> tuple[Array, tuple[int, int] | None]:
    """Return the (frames, rows, columns) stored values and their padding range, if any."""
    from pydicom.pixels.utils import pixel_array

    with open_file() as file:
        dataset = read_dataset(file, stop_before_pixels=False)
    assert dataset is not None
    with capture_native_stderr() as messages:
        values = pixel_array(dataset, **get_decoder_options(dataset))
        messages.seek(0)
        # libjpeg only prints a warning, and fills in the rest of the image.
        if b"Corrupt JPEG" in messages.read():
            raise ValueError("the JPEG data is damaged")
    values = values.reshape(-1, dataset.Rows, dataset.Columns)
    limits = [dataset.get(name) for name in ("PixelPaddingValue", "PixelPaddingRangeLimit")]
    limits = [limit for limit in limits if isinstance(limit, int)]
    if not limits:
        return values, None
    # Scanners also write a signed padding value as unsigned; the cast wraps it around.
    padding_values = np.array(limits).astype(values.dtype)
    return values, (int(padding_values.min()), int(padding_values.max()))


def _describe_gaps(series: DicomSeries) -> list[str]:
    """Report each step that is much longer than both its neighbors. Others change the spacing."""
    steps = np.diff(series.slice_offsets_mm)
    neighbor_steps = np.maximum(np.r_[steps[1], steps[:-1]], np.r_[steps[1:], steps[-2]])
    z = series.slice_origins_mm[:, 2]
    return [
        f"slices are missing between z = {z[index]:.1f} and {z[index + 1]:.1f} mm"
        for index in np.flatnonzero(steps > _MIN_GAP_RATIO * neighbor_steps)
    ]


def _load_series(series: DicomSeries) -> CtVolume:
    validate_voxel_count(len(series.slices) * series.shape[0] * series.shape[1])
    multi_frame_files: dict[FileOpener, tuple[Array, tuple[int, int] | None]] = {}

    def read_slice(index: int) -> Array:
        open_file = series.slices[index].open_file
        geometry = series.slices[index].geometry
        try:
            frames, padding = multi_frame_files.get(open_file) or _decode_file(open_file)
            stored_values = frames[geometry.frame_index]
        except Exception:  # As in _collect_series.
            raise InputError(
                f"the slice at z = {geometry.origin_mm[2]:.1f} mm is incomplete, "
                "or its transfer syntax cannot be decoded"
            ) from None
        if len(frames) > 1:
            multi_frame_files[open_file] = (frames, padding)
        values = stored_values.astype(np.float32) * geometry.slope + geometry.intercept
        if padding is not None:
            values[(stored_values >= padding[0]) & (stored_values <= padding[1])] = np.nan
        return values

    slices, notes = read_hounsfield_slices(read_slice, len(series.slices))
    notes = [*series.notes, *_describe_gaps(series), *notes]
    return CtVolume(slices, series.slice_origins_mm, series.pixel_axes_mm, notes)


def _rank_series(series: DicomSeries) -> tuple[bool, bool, bool, float, int]:
    """Return a sort key that puts thin, original series first."""
    return (
        series.slice_spacing_mm > _MAX_PREFERRED_SPACING_MM,
        bool(np.ptp(series.slice_offsets_mm) < _MIN_PREFERRED_EXTENT_MM),
        not series.is_original,
        round(series.slice_spacing_mm, 1),
        -len(series.slices),
    )


def _select_series(
    all_series: list[DicomSeries], covers_sinuses: Callable[[CtVolume], bool] | None
) -> tuple[int, CtVolume]:
    """Return the index and the volume of the best series that covers the sinuses, if any does."""
    indices = sorted(range(len(all_series)), key=lambda index: _rank_series(all_series[index]))
    if covers_sinuses is not None and len(indices) > 1:
        for index in indices[:_MAX_TESTED_SERIES_COUNT]:
            volume = _load_series(all_series[index])
            if covers_sinuses(volume):
                return index, volume
            logger.info("CT series %d shows no nasal airway", index + 1)
    return indices[0], _load_series(all_series[indices[0]])


def describe_dicom_series(path: Path) -> list[str]:
    """Return one line for each CT series, in the order that `ct_series` counts from 1."""
    with open_dicom_files(path) as openers:
        return [series.format_description() for series in _collect_series(openers)]


def read_dicom(
    path: Path, ct_series: int = 0, covers_sinuses: Callable[[CtVolume], bool] | None = None
) -> CtVolume:
    """Read series `ct_series`, counted from 1, or select one if that is 0."""
    with open_dicom_files(path) as openers:
        all_series = _collect_series(openers)
        if ct_series > len(all_series):
            raise InputError(f"ct_series is {ct_series}, but it has {len(all_series)} CT series")
        if ct_series:
            index = ct_series - 1
            volume = _load_series(all_series[index])
        else:
            index, volume = _select_series(all_series, covers_sinuses)
    if len(all_series) == 1:
        return volume
    note = (
        f"CT series {index + 1} of {len(all_series)} is used "
        f"({all_series[index].format_description()}); "
        "endo-nav inspect lists them, and --set ct_series=N selects another"
    )
    return replace(volume, notes=[note, *volume.notes])


def holds_dicom_scan(path: Path) -> bool:
    """Return whether a file or directory holds a tomographic DICOM image, and not only video."""
    with open_dicom_files(path, truncate=True) as openers:
        for open_file in openers:
            with suppress(Exception), open_file() as file:  # A damaged file decides nothing.
                dataset = read_dataset(file, stop_before_pixels=True)
                if dataset is not None and (_is_ct_image(dataset) or dataset.Modality == "MR"):
                    return True
    return False
