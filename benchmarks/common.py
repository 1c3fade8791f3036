"""Helpers that the benchmarks share. Import this first: it configures NumPy before it loads.

A script runs the parts that its command line names, or all of them. --quick shrinks each part to
check that it runs; its figures are then meaningless.
"""

import os

os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
os.environ.setdefault("NUMPY_MADVISE_HUGEPAGE", "0")

import argparse
import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from endo_nav.runtime.process import configure_process
from endo_nav.tracking.protocols import NetworkSet

DATA_DIRECTORY = Path(
    os.environ.get("ENDO_NAV_DATA", Path(__file__).resolve().parents[2] / "shared" / "data")
)
_TEMPORARY_DIRECTORY = tempfile.TemporaryDirectory()  # Removed at exit.
WORK_DIRECTORY = Path(_TEMPORARY_DIRECTORY.name)
PROGRAM = [sys.executable, "-m", "endo_nav"]
IS_QUICK = "--quick" in sys.argv
LONG_RUN_MINUTES = int(os.environ.get("MINUTES", 1 if IS_QUICK else 60))
_NO_RESULT_STATUS = 3


def limit_cases[Case](cases: Sequence[Case], quick_count: int = 1) -> Sequence[Case]:
    """Return all cases, or with --quick the first quick_count."""
    return cases[:quick_count] if IS_QUICK else cases


@cache
def get_default_networks() -> NetworkSet:
    """Return the shipped networks, with tracking warmed up."""
    from endo_nav.config.settings import Settings
    from endo_nav.pipeline.network_loader import load_depth_estimator, load_networks
    from endo_nav.pipeline.warm_up import warm_up_kernels

    networks = load_networks(Settings(), load_depth_estimator(Settings()))
    warm_up_kernels(networks)
    return networks


def run_cli(*arguments: object, prefix: Sequence[str] = ()) -> None:
    """Run endo-nav. A run without a result, such as a rejected registration, is not an error."""
    process = subprocess.run(
        [*prefix, *PROGRAM, *map(str, arguments)], stdout=subprocess.DEVNULL, check=False
    )
    if process.returncode != _NO_RESULT_STATUS:
        process.check_returncode()


def run_ffmpeg(*arguments: object) -> None:
    subprocess.run(["ffmpeg", "-v", "error", "-y", *map(str, arguments)], check=True)


def run_script(name: str, *parts: str) -> None:
    """Run parts of another benchmark script in its own process."""
    flags = ["--quick"] if IS_QUICK else []
    subprocess.run([sys.executable, Path(__file__).with_name(name), *parts, *flags], check=True)


def get_input_arguments(directory: Path, video: Path | None = None) -> tuple[object, ...]:
    """Return the arguments of `run` or `launch` for a recording, or another video of its camera."""
    is_image_sequence = (directory / "rgb").is_dir()
    source = video or (directory if is_image_sequence else directory / "video.mp4")
    return source, "--camera", directory / "camera.yaml"


def measure_seconds(function: Callable[..., object], *arguments: object) -> float:
    """Return the wall time of one call."""
    start_s = time.perf_counter()
    function(*arguments)
    return time.perf_counter() - start_s


def read_json(path: Path) -> dict[str, Any]:
    return json.loads(path.read_text())


def read_summary(run_directory: Path, *keys: str) -> dict[str, Any]:
    """Return the given keys of a run's summary, or all of it."""
    summary = read_json(run_directory / "summary.json")
    return {key: summary[key] for key in keys or summary}


def count_tool_stamps(run_directory: Path) -> int:
    """Count the stamps at which any tool has a pose."""
    paths = run_directory.glob("tools/*.tum")
    return len({line.split()[0] for path in paths for line in path.read_text().splitlines()})


@cache
def simulate_recording(*arguments: object) -> Path:
    """Return the output directory of `endo-nav simulate` with these arguments."""
    output_directory = Path(tempfile.mkdtemp(dir=WORK_DIRECTORY))
    run_cli("simulate", "--out", output_directory, *arguments)
    return output_directory


def score_run(metric: str, data_set: str, run_directory: Path) -> dict[str, Any]:
    """Evaluate a run with score.py, which is in the parent of the data directory."""
    scorer = DATA_DIRECTORY.parent / "score.py"
    command = [sys.executable, scorer, metric, DATA_DIRECTORY / data_set, run_directory]
    return json.loads(subprocess.check_output(command))


def print_metrics(label: str, /, **metrics: Any) -> None:
    fields = [
        f"{name}={value:.3g}" if isinstance(value, float | np.floating) else f"{name}={value}"
        for name, value in metrics.items()
    ]
    print(label, *fields, flush=True)


def run_parts(parts: Mapping[str, Callable[[], None]]) -> None:
    """Run the parts that the command line names, or all of them in order."""
    parser = argparse.ArgumentParser(
        description=sys.modules["__main__"].__doc__, allow_abbrev=False
    )
    parser.add_argument("parts", nargs="*", metavar="PART", help=" ".join(parts))
    parser.add_argument("--quick", action="store_true", help="only check that each part runs")
    names = parser.parse_args().parts
    if unknown_names := [name for name in names if name not in parts]:
        parser.error(f"unknown part '{unknown_names[0]}': choose from {', '.join(parts)}")
    configure_process()
    for name in names or parts:
        parts[name]()
