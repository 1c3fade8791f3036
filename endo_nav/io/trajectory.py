"""Trajectory files. TUM (`t x y z qx qy qz qw`) is written; EuRoC, KITTI and C3VD are also read."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from decimal import Decimal
from pathlib import Path

import numpy as np
from scipy.spatial.transform import Rotation

from endo_nav.geometry.transforms import convert_poses_to_tum, convert_tum_to_poses
from endo_nav.io.files import decode_text, prefix_errors, read_small_file, write_atomically
from endo_nav.io.tables import TableRow, iterate_rows, parse_number
from endo_nav.runtime.arrays import Array
from endo_nav.runtime.errors import InputError

MAX_TRAJECTORY_SIZE_MB = 256  # about 10 hours at 60 fps
_MAX_HEADER_ROW_COUNT = 20
_MAX_MAGNITUDE = 1e19
_UNIT_NORM_TOLERANCE = 0.05
_FORMAT_NAMES = {8: "TUM", 12: "KITTI", 16: "C3VD", 17: "EuRoC"}


@dataclass(frozen=True)
class TrajectoryFile:
    """Poses `T_world_camera`, (n, 4, 4), converted from the file's `units` to meters."""

    times_s: Array
    poses: Array
    format_name: str
    units: str = "m"
    has_timestamps: bool = True


def format_stamp(stamp_ns: int) -> str:
    """Return the stamp in seconds, without the rounding error of a float."""
    return f"{Decimal(int(stamp_ns)).scaleb(-9):.9f}"


def format_trajectory(stamps_ns: Sequence[int] | Array, poses: Array) -> str:
    """Return one TUM line for each pose."""
    return "".join(
        f"{format_stamp(stamp_ns)} {' '.join(f'{value:.9f}' for value in row)}\n"
        for stamp_ns, row in zip(stamps_ns, convert_poses_to_tum(poses), strict=True)
    )


def write_trajectory(path: Path, stamps_ns: Sequence[int] | Array, poses: Array) -> None:
    write_atomically(path, format_trajectory(stamps_ns, poses))


def _is_data_row(row: TableRow) -> bool:
    return sum(parse_number(cell) is not None for cell in row.cells) > len(row.cells) / 2


def _parse_values(text: str) -> tuple[Array, list[int], list[str]]:
    """Return the (n, columns) numbers, their line numbers, and the column names if present."""
    values: list[Array] = []
    line_numbers = []
    header: list[str] = []
    title_line_numbers = []
    for row in iterate_rows(text):
        if not values and (row.is_comment or not _is_data_row(row)):
            header = row.cells
            if not row.is_comment:
                title_line_numbers.append(row.line_number)
            if len(title_line_numbers) > _MAX_HEADER_ROW_COUNT:
                break
        elif not row.is_comment and row.cells != header:
            expected_counts = [len(values[0])] if values else list(_FORMAT_NAMES)
            if len(row.cells) not in expected_counts:
                formats = (f"{count} ({_FORMAT_NAMES[count]})" for count in expected_counts)
                raise InputError(
                    f"line {row.line_number} has {len(row.cells)} values, "
                    f"but a trajectory has {' or '.join(formats)}"
                )
            values.append(np.array(row.parse_numbers()))
            line_numbers.append(row.line_number)
    if title_line_numbers and not values:
        raise InputError(f"line {title_line_numbers[0]} is not a row of a trajectory")
    column_names = [cell.lower() for cell in header if cell != "#"]
    return np.array(values), line_numbers, column_names


def _require_all(is_valid: Array, line_numbers: list[int], problem: str) -> None:
    if not is_valid.all():
        raise InputError(f"line {line_numbers[is_valid.argmin()]}: {problem}")


def _find_pose_columns(column_names: list[str]) -> list[int] | None:
    """Return the indices of `t x y z qx qy qz qw` in a header such as TUM's or EuRoC's."""
    patterns = ["t|time.*|stamp.*"]
    patterns += [rf"(?:[tp]\w*)?{axis}" for axis in "xyz"]
    patterns += [rf"q\w*{axis}" for axis in "xyzw"]
    names = [re.sub(r"[#\s]|[\[(].*", "", name) for name in column_names]
    indices = [
        next((index for index, name in enumerate(names) if re.fullmatch(pattern, name)), -1)
        for pattern in patterns
    ]
    return indices if min(indices) >= 0 else None


def _convert_quaternion_rows(
    values: Array, line_numbers: list[int], column_names: list[str], has_commas: bool
) -> TrajectoryFile:
    columns = _find_pose_columns(column_names) if len(column_names) == values.shape[1] else None
    stamps = values[:, columns[0] if columns else 0]
    is_nanoseconds = (stamps == np.rint(stamps)).all() and (
        stamps.max() > 1e14 or np.ptp(stamps) > 1e5 * len(stamps)
    )
    if columns is None:
        # EuRoC's CSV puts qw first. ORB-SLAM3 writes nanoseconds with spaces, and qw last.
        is_scalar_first = values.shape[1] > 8 or (is_nanoseconds and has_commas)
        columns = [0, 1, 2, 3, 5, 6, 7, 4] if is_scalar_first else list(range(8))
    rows = values[:, columns[1:]]
    is_unit = np.abs(np.linalg.norm(rows[:, 3:], axis=1) - 1) < _UNIT_NORM_TOLERANCE
    _require_all(is_unit, line_numbers, "the quaternion does not have unit length")
    times_s = stamps / 1e9 if is_nanoseconds else stamps
    is_euroc = columns[7] < columns[4] and (is_nanoseconds or values.shape[1] > 8)
    return TrajectoryFile(times_s, convert_tum_to_poses(rows), "EuRoC" if is_euroc else "TUM")


def _convert_matrix_rows(values: Array, line_numbers: list[int], fps: float) -> TrajectoryFile:
    is_kitti = values.shape[1] == 12
    if is_kitti:
        values = np.c_[values, np.tile([0, 0, 0, 1], (len(values), 1))]
    poses = values.reshape(-1, 4, 4)
    # C3VD writes its matrices column by column, so their translation is in the last row.
    if not is_kitti and not poses[:, :3, 3].any():
        poses = poses.transpose(0, 2, 1).copy()
    rotations = poses[:, :3, :3]
    deviations = np.abs(rotations @ rotations.transpose(0, 2, 1) - np.eye(3)).max((1, 2))
    is_rigid = (deviations < _UNIT_NORM_TOLERANCE) & (np.linalg.det(rotations) > 0)
    is_rigid &= np.isclose(poses[:, 3], [0, 0, 0, 1], atol=1e-6).all(1)
    _require_all(is_rigid, line_numbers, "the matrix is not a rigid transform")
    poses[:, :3, :3] = Rotation.from_matrix(rotations).as_matrix()
    if not is_kitti:
        poses[:, :3, 3] /= 1000
    format_name, units = ("KITTI", "m") if is_kitti else ("C3VD", "mm")
    return TrajectoryFile(np.arange(len(poses)) / fps, poses, format_name, units, False)


def read_trajectory_file(path: Path, fps: float = 30.0) -> TrajectoryFile:
    """Detect the format by its column count. A format without timestamps is timed at `fps`."""
    content = read_small_file(path, MAX_TRAJECTORY_SIZE_MB)
    with prefix_errors(path):
        text = decode_text(content)
        values, line_numbers, column_names = _parse_values(text)
        if not line_numbers:
            return TrajectoryFile(np.zeros(0), np.zeros((0, 4, 4)), "TUM")
        is_bounded = (np.abs(values) < _MAX_MAGNITUDE).all(1)
        _require_all(is_bounded, line_numbers, f"a value exceeds {_MAX_MAGNITUDE:g}")
        if values.shape[1] in (12, 16):
            return _convert_matrix_rows(values, line_numbers, fps)
        last_line = text.rstrip()[-1000:].splitlines()[-1]
        has_commas = "," in last_line or ";" in last_line
        return _convert_quaternion_rows(values, line_numbers, column_names, has_commas)


def read_trajectory(path: Path) -> tuple[Array, Array]:
    """Return the times in seconds, (n,), and the poses, (n, 4, 4)."""
    trajectory = read_trajectory_file(path)
    return trajectory.times_s, trajectory.poses


def serialize_pose(pose: Array) -> dict[str, list[float]]:
    """Return a (4, 4) pose as the `position` and `orientation` (x y z w) of a rig file."""
    return {
        "position": pose[:3, 3].round(7).tolist(),
        "orientation": Rotation.from_matrix(pose[:3, :3]).as_quat().round(8).tolist(),
    }
