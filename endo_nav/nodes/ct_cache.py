"""The CT, loaded once in a process. The nodes that `endo-nav launch` forks share its copy."""

import multiprocessing
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from endo_nav.config.settings import Settings

if TYPE_CHECKING:
    from endo_nav.registration.airway import Airway

_airways: dict[Path, "Airway"] = {}


def load_cached_airway(ct_path: Path, settings: Settings) -> "Airway":
    """A process has one set of settings, so `ct_path` alone is the key."""
    from endo_nav.registration.airway import load_airway  # loads SimpleITK

    if ct_path not in _airways:
        _airways[ct_path] = load_airway(ct_path, settings.registration, settings.ct_series)
    return _airways[ct_path]


@contextmanager
def preload_airway(ct_path: Path, settings: Settings) -> Iterator[None]:
    """Fill the cache from a child process, while the block runs.

    The CT readers' libraries and scratch memory, about 150 MB, end with that process.
    """
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as executor:
        future = executor.submit(load_cached_airway, ct_path, settings)
        yield
        _airways[ct_path] = future.result()
