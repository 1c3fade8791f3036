"""Detection of an input's kind."""

import re
from pathlib import Path

import numpy as np

from endo_nav.config.settings import Settings
from endo_nav.ingest.sources import is_device
from endo_nav.io.colmap import is_colmap_text
from endo_nav.io.ct import hide_ct_path, is_volume_file
from endo_nav.io.dicom import holds_dicom_scan
from endo_nav.io.files import decode_text, prefix_errors, read_small_file
from endo_nav.io.meshes import MESH_SUFFIXES
from endo_nav.io.trajectory import MAX_TRAJECTORY_SIZE_MB
from endo_nav.io.volume_files import read_volume_file
from endo_nav.pipeline.inspection import documents
from endo_nav.pipeline.inspection.recording import inspect_recording
from endo_nav.pipeline.inspection.result import Inspection
from endo_nav.runtime.errors import InputError
from endo_nav.runtime.logs import register_ct_path

_MAPPING_SUFFIXES = (".yaml", ".yml", ".xml", ".json")
_TABLE_SUFFIXES = (".fcsv", ".csv", ".tsv", ".tum", ".txt")
_SAMPLE_LENGTH = 2**16
_MAX_LABEL_COUNT = 64


def _inspect_text(path: Path) -> Inspection:
    content = read_small_file(path, MAX_TRAJECTORY_SIZE_MB)  # the largest kind of text file
    with prefix_errors(path):
        text = decode_text(content)[:_SAMPLE_LENGTH]
    suffix = path.suffix.lower()
    if suffix in _TABLE_SUFFIXES:
        if is_colmap_text(text):
            return documents.inspect_calibration(path)
        if suffix == ".fcsv" or re.search(r"(?i)\b(label|name|coordinatesystem)\b", text):
            return documents.inspect_markups(path)
        return documents.inspect_trajectory(path)
    if re.search(r'(?i)"markups"', text):
        return documents.inspect_markups(path)
    if re.search(r"(?im)^\W{0,8}(cameras|tools)\W{0,2}:", text):
        return documents.inspect_rig(path)
    if suffix == ".xml" or re.search(r"(?i)matrix|distortion|intrinsics|\.fx|image.width", text):
        return documents.inspect_calibration(path)
    return documents.inspect_settings(path)


def _is_label_volume(path: Path) -> bool:
    if ".seg." in path.name.lower():
        return True
    with hide_ct_path():
        values = read_volume_file(path).values
    return bool(values.min() == 0 and len(np.unique(values[::2, ::2, ::2])) <= _MAX_LABEL_COUNT)


def inspect_input(name: str, camera: Path | None, settings: Settings) -> Inspection:
    """Read `name` as the commands would. `camera` is checked against a recording."""
    path = Path(name)
    suffix = path.suffix.lower()
    if is_device(name):
        return inspect_recording(name, camera, settings)
    try:
        path.stat()
        is_volume = is_volume_file(path)
        if is_volume and _is_label_volume(path):
            return documents.inspect_structures(path)
        if suffix == ".bin":
            return documents.inspect_calibration(path)
        if suffix in (*_MAPPING_SUFFIXES, *_TABLE_SUFFIXES) and not path.is_dir():
            return _inspect_text(path)
        if not (is_volume or suffix in (".zip", *MESH_SUFFIXES) or holds_dicom_scan(path)):
            return inspect_recording(name, camera, settings)
    except OSError as error:
        # The name is left out, since it can be that of a CT or hold a password.
        raise InputError(f"the file cannot be read: {error.strerror}") from None
    register_ct_path(path)
    # Imported late, because the registration's kernels take a second to load.
    from endo_nav.pipeline.inspection.ct import inspect_ct, inspect_ct_surface

    return (inspect_ct_surface if suffix in MESH_SUFFIXES else inspect_ct)(path, settings)
