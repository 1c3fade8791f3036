"""Results for 3D Slicer, in LPS millimeters."""

import tempfile
from pathlib import Path

import numpy as np

from endo_nav.geometry.mesh import Mesh
from endo_nav.geometry.transforms import convert_transform_to_mm
from endo_nav.io.files import write_atomically
from endo_nav.io.meshes import write_mesh
from endo_nav.runtime.arrays import Array
from endo_nav.runtime.errors import EndoNavError


def write_slicer_files(directory: Path, mesh: Mesh, similarity: Array) -> None:
    """Write `mesh` in the CT's frame, and the transform that takes the run's mesh.ply there."""
    import SimpleITK as sitk

    T_ct_map = convert_transform_to_mm(similarity)
    write_mesh(directory / "surface.ply", mesh.transform_vertices(T_ct_map), "SPACE=LPS")
    # An ITK file holds the resampling direction, from the CT to the model.
    T_map_ct = np.linalg.inv(T_ct_map)
    transform = sitk.AffineTransform(T_map_ct[:3, :3].ravel().tolist(), T_map_ct[:3, 3].tolist())
    path = directory / "map_to_ct.tfm"
    try:
        # ITK selects the format by the suffix, and does not write atomically.
        with tempfile.NamedTemporaryFile(suffix=".tfm", prefix=".", dir=directory) as file:
            sitk.WriteTransform(transform, file.name)
            content = file.read()
    except (OSError, RuntimeError) as error:
        raise EndoNavError(f"cannot write {path}") from error
    write_atomically(path, content)
