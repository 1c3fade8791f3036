"""The endoscopes of one procedure, as a table `camera,start_s`."""

import math
import re
from dataclasses import dataclass
from pathlib import Path

from endo_nav.geometry.camera import CameraCalibration
from endo_nav.io.calibration import read_calibration
from endo_nav.io.files import decode_text, prefix_errors, read_small_file
from endo_nav.io.tables import read_named_columns
from endo_nav.runtime.errors import InputError

_COLUMN_NAMES = ("camera", "start_s")
_MAX_ROW_COUNT = 500


@dataclass(frozen=True)
class Scope:
    name: str
    calibration: CameraCalibration
    start_s: float  # from the first frame; infinite if only the operator selects it


def read_scopes(path: Path, is_rectified: bool = False) -> list[Scope]:
    """Read each row's calibration file, whose path is relative to the table."""
    content = read_small_file(path)
    scopes = []
    with prefix_errors(path):
        last_start_s = -math.inf
        text = decode_text(content)
        for row in read_named_columns(text, _COLUMN_NAMES, _MAX_ROW_COUNT, optional_count=1):
            if not row.cells[0]:
                raise InputError(f"line {row.line_number} has no camera")
            start_s = math.inf
            if re.fullmatch(r"[1-9]\d?[.,]\d{3}", row.cells[1]):
                raise InputError(
                    f"line {row.line_number}: start_s is {row.cells[1]}, which may have a "
                    "thousands separator: remove it, or write at most two decimals"
                )
            if row.cells[1]:
                start_s = row.parse_number(1, "start_s")
                if start_s <= last_start_s:
                    raise InputError(
                        f"line {row.line_number}: start_s is {start_s:g}, and must be later than "
                        f"the previous {last_start_s:g}"
                    )
                last_start_s = start_s
            camera_path = path.parent / Path(row.cells[0]).expanduser()
            calibration = read_calibration(camera_path, is_rectified)
            scopes.append(Scope(camera_path.stem, calibration, start_s))
    return scopes
