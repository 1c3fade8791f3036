"""NIfTI, NRRD and MetaImage volumes with their LPS geometry. No message names the file.

SimpleITK is imported on use, since it is large and slow to load.
"""

import math
import re
import zlib
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from endo_nav.io.ct_volume import validate_voxel_count
from endo_nav.io.files import capture_native_stderr
from endo_nav.runtime.arrays import Array
from endo_nav.runtime.errors import InputError

RAS_TO_LPS = np.diag([-1.0, -1, 1, 1])
NIFTI_SUFFIXES = (".nii", ".nii.gz", ".hdr", ".img", ".img.gz")
_IMAGE_IO_NAMES = {
    ".nrrd": "NrrdImageIO",
    ".nhdr": "NrrdImageIO",
    ".mha": "MetaImageIO",
    ".mhd": "MetaImageIO",
}
VOLUME_SUFFIXES = (*NIFTI_SUFFIXES, *_IMAGE_IO_NAMES)

_UNITS_MM = {"mm": 1.0, "cm": 10.0, "m": 1000.0, "meter": 1000.0, "um": 0.001, "micron": 0.001}
_MAX_HEADER_BYTES = 2**20
_NO_ORIENTATION = "it states no patient orientation, so left cannot be told from right"
_UNREADABLE = "it is incomplete, or not a NIfTI, NRRD or MetaImage volume"


@dataclass(frozen=True)
class VolumeFile:
    """A voxel array whose index (i, j, k) lies at `origin_mm + voxel_axes_mm @ (i, j, k)`."""

    values: Array  # (k, j, i, component)
    voxel_axes_mm: Array  # (3, 3); not necessarily orthogonal
    origin_mm: Array
    metadata: dict[str, str]


class _ImageBuffer:
    """Exposes a SimpleITK image to NumPy as a writable view, and keeps the image alive."""

    def __init__(self, image: object, view: Array) -> None:
        self._image = image
        self.__array_interface__ = view.__array_interface__ | {"data": (view.ctypes.data, False)}


def _validate_data_size(
    path: Path, offset: int, is_compressed: bool, expected_size: int, value_count: int
) -> None:
    """Refuse a file with too little voxel data, before a library allocates the whole volume."""
    size = path.stat().st_size - offset
    if size > 0:
        validate_voxel_count(value_count)
    if is_compressed:
        size = 0
        with path.open("rb") as file:
            file.seek(offset)
            # The window size selects zlib or gzip by the stream's header.
            decompressor = zlib.decompressobj(zlib.MAX_WBITS + 32)
            while size < expected_size and (chunk := file.read(2**14)):
                size += len(decompressor.decompress(chunk))
                if decompressor.eof:
                    # Parallel compressors write several gzip members.
                    file.seek(-len(decompressor.unused_data), 1)
                    decompressor = zlib.decompressobj(zlib.MAX_WBITS + 32)
    if size < expected_size:
        raise InputError(
            f"its voxel data is missing or incomplete: the header declares {expected_size} bytes, "
            f"and the file holds {max(size, 0)}"
        )


def _select_nifti_affine(header: Any) -> Array:
    """Return the voxel to RAS transform that 3D Slicer uses, but keep a shear."""
    sform, sform_code = header.get_sform(coded=True)
    if not sform_code and not header["qform_code"]:
        raise InputError(_NO_ORIENTATION)
    if not sform_code:
        return np.asarray(header.get_qform())
    gram = sform[:3, :3].T @ sform[:3, :3]
    is_sheared = np.abs(np.triu(gram, 1)).max() > 1e-4 * gram.max()
    # An sform code above 1 means an alignment to another scan, which a scanner qform overrides.
    if sform_code > 1 and header["qform_code"] == 1 and not is_sheared:
        return np.asarray(header.get_qform())
    return np.asarray(sform)


def _read_nifti(path: Path) -> VolumeFile:
    """Read with nibabel, because ITK rejects or orthogonalizes a sheared sform."""
    import nibabel

    # nibabel prints header repairs to stderr.
    nibabel.imageglobals.logger.disabled = True
    image: Any = nibabel.load(path, mmap=False)
    if not hasattr(image, "get_sform"):
        raise InputError(_NO_ORIENTATION)
    header: Any = image.header
    shape = image.shape
    if len(shape) < 3 or min(shape) < 1 or header.get_data_dtype().kind not in "iuf":
        raise InputError(f"its size is {shape}, which is not a 3D gray volume")
    data_path = Path(image.file_map["image"].filename)
    data_size = image.dataobj.offset + math.prod(shape) * header.get_data_dtype().itemsize
    _validate_data_size(
        data_path, 0, data_path.suffix.lower() == ".gz", data_size, math.prod(shape)
    )
    affine = RAS_TO_LPS @ _select_nifti_affine(header)
    affine *= _UNITS_MM.get(header.get_xyzt_units()[0], 1.0)
    is_scaled = (image.dataobj.slope, image.dataobj.inter) != (1, 0)
    values = np.asarray(image.dataobj, np.float32 if is_scaled else None)
    values = values.reshape(*shape[:3], -1, order="F").transpose(2, 1, 0, 3)
    return VolumeFile(values, affine[:3, :3], affine[:3, 3], {})


def _validate_itk_data_size(path: Path, value_count: int, value_size: int) -> None:
    """Locate the data of a NRRD or MetaImage file. ITK does not expose these header fields."""
    with path.open("rb") as file:
        start = file.read(_MAX_HEADER_BYTES)
    end_pattern = rb"\r?\n\r?\n" if start.startswith(b"NRRD") else rb"ElementDataFile[^\n]*\n"
    header_end = re.search(end_pattern, start)
    offset = header_end.end() if header_end else len(start)
    header = start[:offset].decode(errors="replace")
    data_file = re.search(r"^(?:data ?file:|ElementDataFile *=) *(.*?)\s*$", header, re.MULTILINE)
    if data_file and data_file[1].upper() != "LOCAL":
        if "%" in data_file[1] or data_file[1].startswith("LIST"):
            return  # One file per slice.
        path = path.parent / data_file[1]
        offset = 0
        if not path.is_file():
            raise InputError("its voxel data is missing: the header's data file does not exist")
    if re.search(r"^encoding: *(?!raw|gz)\w", header, re.MULTILINE | re.IGNORECASE):
        value_size = 1  # Text takes at least one byte per value.
    compression = r"^(encoding: *gz|CompressedData *= *True)"
    is_compressed = bool(re.search(compression, header, re.MULTILINE | re.IGNORECASE))
    _validate_data_size(path, offset, is_compressed, value_count * value_size, value_count)


def _get_nrrd_unit_mm(path: Path, metadata: dict[str, str]) -> float:
    """Validate the `space` field and return the length of `space units`, which ITK ignores."""
    if not re.match("left|right", metadata.get("NRRD_space", "")):
        raise InputError(_NO_ORIENTATION)
    with path.open("rb") as file:
        match = re.search(rb'^space units: *"(\w+)"', file.read(2**14), re.MULTILINE)
    unit = match[1].decode().lower() if match else "mm"
    if unit not in _UNITS_MM:
        raise InputError(f"its space units are '{unit}': use mm, cm, m or um")
    return _UNITS_MM[unit]


def _read_itk_volume(path: Path) -> VolumeFile:
    import SimpleITK as sitk

    sitk.ProcessObject.SetGlobalWarningDisplay(False)
    reader = sitk.ImageFileReader()
    reader.SetFileName(str(path))
    # MetaIO prints its errors, with the path.
    with capture_native_stderr():
        reader.ReadImageInformation()
    size = reader.GetSize()
    if len(size) != 3:
        raise InputError(f"its size is {size}, which is not a 3D volume")
    metadata = {key: reader.GetMetaData(key) for key in reader.GetMetaDataKeys()}
    value_count = math.prod(size) * reader.GetNumberOfComponents()
    image_io = _IMAGE_IO_NAMES.get(path.suffix.lower())
    if image_io is not None:
        value_size = sitk.Image([1, 1], reader.GetPixelID()).GetSizeOfPixelComponent()
        _validate_itk_data_size(path, value_count, value_size)
    validate_voxel_count(value_count)
    unit_mm = _get_nrrd_unit_mm(path, metadata) if image_io == "NrrdImageIO" else 1.0
    with capture_native_stderr() if image_io == "MetaImageIO" else nullcontext():
        image = reader.Execute()
    values = np.asarray(_ImageBuffer(image, sitk.GetArrayViewFromImage(image))).reshape(
        *size[::-1], -1
    )
    axes = np.reshape(image.GetDirection(), (3, 3)) * image.GetSpacing()
    return VolumeFile(values, axes * unit_mm, np.array(image.GetOrigin()) * unit_mm, metadata)


def read_volume_file(path: Path) -> VolumeFile:
    """Read a volume. An `InputError` refers to the file as "it", and has no cause to print."""
    if not path.is_file():
        raise InputError("it does not exist or is not a file")
    try:
        is_nifti = path.name.lower().endswith(NIFTI_SUFFIXES)
        volume = _read_nifti(path) if is_nifti else _read_itk_volume(path)
    except InputError:
        raise
    except (
        Exception
    ):  # ITK, nibabel and zlib share no error type, and their messages hold the path.
        raise InputError(_UNREADABLE) from None
    axes = volume.voxel_axes_mm
    if not np.isfinite([*axes, volume.origin_mm]).all() or np.linalg.matrix_rank(axes) < 3:
        raise InputError("its voxel axes or its origin are not finite and independent")
    return volume
