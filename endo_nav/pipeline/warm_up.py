"""Compiles and loads every kernel before the first real frame needs it.

Each stage is imported only by a process that warms it up.
"""

import logging
import os
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

import cv2
import numpy as np

from endo_nav.config.settings import Settings
from endo_nav.geometry.camera import PinholeCamera
from endo_nav.geometry.frames import SECOND_NS, DepthMap, Frame
from endo_nav.geometry.lens import LENS_LENGTH, compute_distortion_map
from endo_nav.runtime.errors import EndoNavError
from endo_nav.runtime.jit import get_cache_directory, hash_kernel_sources

if TYPE_CHECKING:
    from endo_nav.registration.airway import Airway
    from endo_nav.tracking.protocols import NetworkSet

_IMAGE_SIZE = 128
_SHIFT_PX = 3  # between two synthetic frames


def ensure_compiled() -> None:
    """Fill the kernel cache in a subprocess, unless it is up to date.

    A kernel that has just been compiled rounds differently from the same kernel loaded from the
    cache, so compiling in this process would make a first run differ from later ones.
    """
    if _get_marker_path().exists():
        return
    process = subprocess.run(
        [sys.executable, "-m", __name__],
        env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
        capture_output=True,
        text=True,
        check=False,
    )
    if process.returncode:
        cause = process.stderr.strip().rpartition("\n")[2]
        raise EndoNavError(
            f"compiling the kernels failed with status {process.returncode}: {cause}"
        )


def warm_up_kernels(
    networks: "NetworkSet | None" = None,
    *,
    airway: "Airway | None" = None,
    image_size: int | None = None,
) -> None:
    """Run stages on synthetic input: one for each argument that is given.

    `networks` selects tracking and fusion, `airway` registration, and `image_size` the rectifier.
    """
    if networks is not None:
        _warm_up_mapping(networks)
    if airway is not None:
        from endo_nav.registration.registrar import Registrar

        Registrar(airway).warm_up_kernels()
    if image_size is not None:
        from endo_nav.ingest.rectifier import warm_up_rectifier

        warm_up_rectifier(image_size)


def make_synthetic_frames(frame_count: int) -> list[Frame]:
    """Return frames at 30 fps of a textured plane that moves sideways."""
    noise = np.random.default_rng(0).normal(
        0, 60, (_IMAGE_SIZE, _IMAGE_SIZE + _SHIFT_PX * frame_count)
    )
    texture = (cv2.GaussianBlur(noise, (0, 0), 2)[..., None] + (180, 110, 90)).astype(np.uint8)
    camera = PinholeCamera(_IMAGE_SIZE / 2, _IMAGE_SIZE / 2, _IMAGE_SIZE / 2, _IMAGE_SIZE)
    return [
        Frame(
            index * SECOND_NS // 30,
            texture[:, _SHIFT_PX * index : _SHIFT_PX * index + _IMAGE_SIZE].copy(),
            np.ones((_IMAGE_SIZE, _IMAGE_SIZE), bool),
            camera,
        )
        for index in range(frame_count)
    ]


@contextmanager
def _silence_logger(name: str) -> Iterator[None]:
    silenced_logger = logging.getLogger(name)
    level = silenced_logger.level
    silenced_logger.setLevel(logging.ERROR)
    try:
        yield
    finally:
        silenced_logger.setLevel(level)


@_silence_logger("endo_nav.tracking")  # or the synthetic frames would appear in the run's log
def _warm_up_mapping(networks: "NetworkSet") -> None:
    from endo_nav.mapping.raycast import raycast_volume
    from endo_nav.pipeline.navigator import Navigator

    depth = np.ones((_IMAGE_SIZE, _IMAGE_SIZE), np.float32)
    networks = replace(
        networks, estimate_depth=lambda frame: DepthMap(depth, depth / 20, frame.camera)
    )
    with Navigator(Settings(image_size=_IMAGE_SIZE), networks=networks) as navigator:
        for frame in make_synthetic_frames(8):
            navigator.process_rectified_frame(frame)
        main_map = navigator.finish_mapping().main_map
    if (surface_mapper := main_map.surface_mapper) is not None:
        surface_mapper.rebuild_surface(main_map.atlas)
        compute_distortion_map((1.0, 0.5, 0.5), 2, np.zeros(LENS_LENGTH))
        raycast_volume(surface_mapper.volume, np.eye(4), PinholeCamera(1.0, 0.5, 0.5, 2), 1.0)


def _get_marker_path() -> Path:
    """Return the file whose existence shows that the present kernels are compiled."""
    name = f"compiled-{sys.implementation.cache_tag}-{hash_kernel_sources()}"
    return get_cache_directory() / name


def _compile_kernels() -> None:
    from endo_nav.geometry.shortest_paths import compute_path_costs
    from endo_nav.geometry.voxel_grid import VoxelGrid, compute_signed_distance
    from endo_nav.io.ct_volume import CtVolume
    from endo_nav.registration.airway import build_airway
    from endo_nav.tracking.protocols import NetworkSet

    slice_origins_mm = np.outer(np.arange(4.0), (0, 0, 1))
    ct_volume = CtVolume(np.ones((4, 4, 4), np.int16), slice_origins_mm, np.eye(3)[:2])
    grid = ct_volume.resample_region(ct_volume.compute_bounds(), 1.0)
    sdf_mm = VoxelGrid(compute_signed_distance(grid.values), grid.origin, grid.spacing)
    compute_path_costs(np.ones((2, 2, 2), np.uint8), np.zeros(3, int))
    airway = build_airway(sdf_mm, None, {}, [])
    warm_up_kernels(NetworkSet(lambda _: None), airway=airway, image_size=_IMAGE_SIZE)
    _get_marker_path().touch()


if __name__ == "__main__":
    _compile_kernels()
