"""Numba decorators, and a kernel cache that follows imports.

Numba invalidates a cached kernel only when its own file changes, although callees and constants
from other files are compiled into it. The cache key here covers every module that it imports.
"""

import hashlib
import os
import re
from collections.abc import Callable, Iterable
from functools import cache
from pathlib import Path
from typing import Any, cast

import numba
from numba.core import caching, config

_PACKAGE_DIRECTORY = Path(__file__).parents[1]
_IMPORT_PATTERN = re.compile(r"^from endo_nav\.([\w.]+) import (\([^)]*\)|.*)", re.MULTILINE)

# Every fast-math flag except those that assume no NaN or infinity, which mark invalid data here.
_OPTIONS: dict[str, Any] = {
    "cache": True,
    "nogil": True,
    "error_model": "numpy",
    "fastmath": {"contract", "reassoc", "arcp", "nsz", "afn"},
}


@cache
def _read_module(path: Path) -> tuple[bytes, list[Path]]:
    """Return the source at path, and the paths of the package's modules that it imports."""
    source = path.read_bytes()
    candidates = []
    for module, names in _IMPORT_PATTERN.findall(source.decode()):
        stem = _PACKAGE_DIRECTORY.joinpath(*module.split("."))
        if stem.is_dir():
            candidates += [stem / f"{name}.py" for name in re.findall(r"\w+", names)]
        else:
            candidates.append(stem.with_suffix(".py"))
    return source, [candidate for candidate in candidates if candidate.is_file()]


def _hash_modules(paths: Iterable[Path]) -> str:
    """Hash the modules at paths, their transitive imports and Numba's version."""
    pending = list(paths)
    sources = {}
    while pending:
        if (path := pending.pop()) not in sources:
            sources[path], imported_paths = _read_module(path)
            pending += imported_paths
    content = b"\0".join([numba.__version__.encode(), *sorted(sources.values())])
    return hashlib.sha256(content).hexdigest()[:24]


@cache
def _hash_module(path: str) -> str:
    return _hash_modules([Path(path)])


def hash_kernel_sources() -> str:
    """Return a digest that changes whenever any kernel needs to be compiled again."""
    paths = _PACKAGE_DIRECTORY.rglob("*.py")
    return _hash_modules(path for path in paths if b"\n@jit_" in _read_module(path)[0])


@cache
def get_cache_directory() -> Path:
    """Return the first writable of NUMBA_CACHE_DIR, the user's cache and the package's."""
    user_directory = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")  # noqa: PTH111
    parents = [config.CACHE_DIR, user_directory, _PACKAGE_DIRECTORY / "__pycache__"]  # type: ignore[attr-defined]
    directories = [Path(parent, "endo_nav", "kernels") for parent in parents if parent]
    for directory in directories:
        existing = next(path for path in (directory, *directory.parents) if os.path.exists(path))  # noqa: PTH110
        if os.access(existing, os.W_OK):
            return directory
    return directories[0]


class KernelCacheLocator(caching.InTreeCacheLocator):
    """Stores a module's kernels in a directory that is named by the hash of its imports."""

    def get_cache_path(self) -> str:
        name = f"{Path(self._py_file).stem}-{_hash_module(self._py_file)}"
        return str(get_cache_directory() / name)


def _compile_function[F: Callable[..., Any]](function: F, **overrides: Any) -> F:
    # Numba reads the locator while decorating. Restoring it leaves the caller's own kernels alone.
    settings: Any = config
    previous_locators = settings.CACHE_LOCATOR_CLASSES
    settings.CACHE_LOCATOR_CLASSES = f"{__name__}.KernelCacheLocator"
    try:
        return cast(F, numba.njit(**_OPTIONS | overrides)(function))
    finally:
        settings.CACHE_LOCATOR_CLASSES = previous_locators


def jit_nogil[F: Callable[..., Any]](function: F) -> F:
    """Compile a kernel that releases the GIL, so that workers run beside the tracker."""
    return _compile_function(function)


def jit_with_gil[F: Callable[..., Any]](function: F) -> F:
    """Compile a kernel of microseconds, for which reacquiring the GIL would cost more."""
    return _compile_function(function, nogil=False)


def jit_no_alloc[F: Callable[..., Any]](function: F) -> F:
    """Compile a kernel that allocates no array, without the reference counts that threads share."""
    return _compile_function(function, _nrt=False)


def jit_inline[F: Callable[..., Any]](function: F) -> F:
    """Compile a small function into the kernels that call it."""
    return _compile_function(function, inline="always")
