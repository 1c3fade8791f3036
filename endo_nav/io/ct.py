"""CT files. No message names one, since exports are often named after the patient."""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from endo_nav.geometry.mesh import Mesh
from endo_nav.geometry.voxel_grid import VoxelGrid
from endo_nav.io.ct_volume import CtVolume
from endo_nav.io.dicom import read_dicom
from endo_nav.io.hounsfield import read_hounsfield_slices
from endo_nav.io.meshes import read_mesh
from endo_nav.io.volume_files import RAS_TO_LPS, VOLUME_SUFFIXES, read_volume_file
from endo_nav.runtime.errors import InputError

_VOXEL_SIZE_RANGE_MM = (0.02, 5.0)
_SURFACE_SIZE_RANGE_MM = (30, 600)


@contextmanager
def hide_ct_path() -> Iterator[None]:
    """Turn a failure to read a CT into an `InputError` without its path or a chained cause."""
    try:
        yield
    except InputError as error:
        raise InputError(f"the CT cannot be used: {error}") from None
    except OSError as error:
        reason = "it does not exist" if isinstance(error, FileNotFoundError) else error.strerror
        raise InputError(f"the CT cannot be read: {reason}") from None


def is_volume_file(path: Path) -> bool:
    return path.name.lower().endswith(VOLUME_SUFFIXES) and not path.is_dir()


def _read_ct_file(path: Path) -> CtVolume:
    volume = read_volume_file(path)
    *shape, component_count = volume.values.shape
    if min(shape) < 2 or component_count != 1:
        raise InputError(
            f"its size is {shape[::-1]} with {component_count} components, not one 3D gray volume"
        )
    axes_mm = volume.voxel_axes_mm.T
    voxel_size_mm = np.linalg.norm(axes_mm, axis=1).min()
    if not _VOXEL_SIZE_RANGE_MM[0] <= voxel_size_mm <= _VOXEL_SIZE_RANGE_MM[1]:
        raise InputError(
            f"its voxel size is {voxel_size_mm:g}, outside {_VOXEL_SIZE_RANGE_MM[0]} to "
            f"{_VOXEL_SIZE_RANGE_MM[1]} mm: its lengths must be in millimeters"
        )
    values = volume.values[..., 0]
    is_reusable = values.dtype == np.int16 and values.flags.carray  # Saves a copy of the volume.
    slices, notes = read_hounsfield_slices(
        values.__getitem__, shape[0], values if is_reusable else None
    )
    slice_origins_mm = volume.origin_mm + np.arange(len(slices))[:, None] * axes_mm[2]
    return CtVolume(slices, slice_origins_mm, axes_mm[:2], notes)


def read_ct_volume(
    path: Path, ct_series: int = 0, covers_sinuses: Callable[[CtVolume], bool] | None = None
) -> CtVolume:
    """Read a NIfTI, NRRD or MetaImage file, or DICOM: a directory, DICOMDIR, zip or single file.

    `ct_series` selects a DICOM series, counted from 1. With 0, the thinnest original series for
    which `covers_sinuses` holds is selected.
    """
    with hide_ct_path():
        path.stat()
        if is_volume_file(path):
            return _read_ct_file(path)
        return read_dicom(path, ct_series, covers_sinuses)


def read_ct_surface(path: Path) -> tuple[Mesh, list[str]]:
    """Return a surface mesh in LPS millimeters, and notes on what was assumed."""
    with hide_ct_path():
        with path.open("rb") as file:
            # 3D Slicer writes its coordinate system into the header.
            space = re.search(rb"SPACE=(LPS|RAS)", file.read(1024))
        mesh = read_mesh(path, name="the surface")
        size = float(np.ptp(mesh.vertices, axis=0).max())
        unit, unit_mm = ("meters", 1000) if size < 1 else ("millimeters", 1)
        if not _SURFACE_SIZE_RANGE_MM[0] < size * unit_mm < _SURFACE_SIZE_RANGE_MM[1]:
            raise InputError(
                f"the surface measures {size:g} across, but must measure "
                "{} to {} mm, in millimeters or meters".format(*_SURFACE_SIZE_RANGE_MM)
            )
    notes = [f"the CT surface measures {size:.3g} across, so it is read as {unit}"]
    if space is None:
        notes.append(
            "the CT surface does not name its axes (SPACE=LPS or SPACE=RAS), so it is read as LPS"
        )
    axes = RAS_TO_LPS if space and space[1] == b"RAS" else np.eye(4)
    return mesh.transform_vertices(axes * unit_mm), notes


def write_ct_volume(path: Path, hounsfield: VoxelGrid) -> None:
    import SimpleITK as sitk

    image = sitk.GetImageFromArray(np.rint(hounsfield.values).astype(np.int16).T.copy())
    image.SetOrigin(hounsfield.origin.tolist())
    image.SetSpacing([hounsfield.spacing] * 3)
    sitk.WriteImage(image, str(path))
