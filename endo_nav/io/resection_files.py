"""The updated CT and the segmentation of removed tissue, as compressed NRRD files."""

from collections.abc import Mapping
from pathlib import Path

import SimpleITK as sitk

from endo_nav.geometry.voxel_grid import VoxelGrid
from endo_nav.runtime.errors import EndoNavError

type Segment = tuple[str, tuple[int, int, int]]  # name and RGB color


def write_nrrd(path: Path, grid: VoxelGrid, segments: Mapping[int, Segment] | None = None) -> None:
    """Write grid (LPS mm) atomically. segments, by label value, make it a Slicer segmentation."""
    image = sitk.GetImageFromArray(grid.values.T)
    image.SetOrigin(grid.origin.tolist())
    image.SetSpacing([grid.spacing] * 3)
    for index, (label, (name, color)) in enumerate((segments or {}).items()):
        fields = {
            "ID": f"Segment_{label}",
            "Name": name,
            "LabelValue": str(label),
            "Layer": "0",
            "Color": " ".join(f"{channel / 255:.3f}" for channel in color),
            "Extent": " ".join(f"0 {size - 1}" for size in grid.values.shape),
        }
        for key, value in fields.items():
            image.SetMetaData(f"Segment{index}_{key}", value)
    partial_path = path.with_name(f".partial.{path.name}")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        sitk.WriteImage(image, str(partial_path), useCompression=True, compressionLevel=1)
        partial_path.replace(path)
    except (OSError, RuntimeError) as error:
        partial_path.unlink(missing_ok=True)
        raise EndoNavError(f"cannot write {path}: check the free disk space") from error
