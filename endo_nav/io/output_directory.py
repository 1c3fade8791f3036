"""A run's output directory. Files of different runs are never mixed or overwritten."""

import fcntl
import os
from itertools import count
from pathlib import Path

from endo_nav.runtime.errors import InputError

MAP_FILE = "map.sqlite"
CT_FILES = (
    "registration.json",
    "trajectory_ct.tum",
    "predicted_tre.txt",
    "mesh_ct.ply",
    "mesh_ct.glb",
    "distance_to_ct.ply",
    "slicer",
    "compare",
    "check.json",
    "resection",
)
RUN_FILES = (
    "trajectory_live.tum",
    "trajectory.tum",
    "trajectory_ct_live.tum",
    "predicted_tre_live.txt",
    "mesh.ply",
    "mesh.glb",
    "mesh_watertight.ply",
    "depth",
    "summary.json",
    "report.html",
    "review.npz",
    "overlay.mp4",
    "frames.csv",
    "events.csv",
    "endo_nav.log",
    "run_settings.yaml",
    "source_camera.yaml",
    "maps",
    MAP_FILE,
    f"{MAP_FILE}-journal",
    "tools",
    "tools_ct",
    "recording",
    *CT_FILES,
)


def lock_directory(directory: Path) -> int:
    """Create and lock `directory`. Closing the returned file descriptor releases the lock."""
    try:
        directory.mkdir(parents=True, exist_ok=True)
        descriptor = os.open(directory, os.O_RDONLY)
    except OSError as error:
        raise InputError(
            f"cannot use {directory} as the output directory: {error.strerror}"
        ) from error
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError as error:
        os.close(descriptor)
        raise InputError(f"another run is writing to {directory}") from error
    return descriptor


def archive_previous_outputs(
    directory: Path, names: tuple[str, ...] = RUN_FILES, inputs: tuple[Path, ...] = ()
) -> Path | None:
    """Move the existing files among `names` to `earlier/N`, and return that directory.

    Raises `InputError` if that would move one of `inputs`.
    """
    paths = [directory / name for name in names if (directory / name).exists()]
    if not paths:
        return None
    for input_path in map(Path.resolve, inputs):
        is_archived = any(input_path.is_relative_to(path.resolve()) for path in paths)
        if is_archived or input_path == directory.resolve():
            raise InputError(
                f"the input lies in the output directory {directory}: choose another with --out"
            )
    candidates = (directory / "earlier" / str(number) for number in count(1))
    archive_directory = next(path for path in candidates if not path.exists())
    try:
        archive_directory.mkdir(parents=True)
        for path in paths:
            path.rename(archive_directory / path.name)
    except OSError as error:
        raise InputError(
            f"cannot archive the earlier results in {directory}: {error.strerror}"
        ) from error
    return archive_directory
