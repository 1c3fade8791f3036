"""Imports of libraries that are too slow to load in a process that does not use them."""

from contextlib import suppress
from importlib import import_module
from typing import Any

_MAX_RETRY_COUNT = 20


def import_open3d() -> Any:
    """Open3D iterates over sys.modules while it loads, which fails if another thread imports."""
    for _ in range(_MAX_RETRY_COUNT):
        with suppress(RuntimeError):
            return import_module("open3d")
    return import_module("open3d")
