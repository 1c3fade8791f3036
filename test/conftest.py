import logging
import os
import subprocess
import sys
from pathlib import Path

os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")

import numpy as np
import pytest
from hypothesis import settings

from endo_nav.config.settings import Settings
from endo_nav.evaluation.harness import SimulationHarness
from endo_nav.pipeline.network_loader import load_depth_estimator, load_networks
from endo_nav.pipeline.offline import run
from endo_nav.pipeline.warm_up import ensure_compiled
from endo_nav.registration.airway import load_airway
from endo_nav.runtime import logs
from endo_nav.runtime.process import configure_process
from endo_nav.simulation.anatomy import generate_nasal_anatomy
from endo_nav.simulation.motion import generate_scope_trajectory
from endo_nav.simulation.recording import write_recording
from endo_nav.simulation.rig_simulator import RigSimulator, generate_tool_trajectory
from endo_nav.simulation.scope import SimulatedScope
from endo_nav.tools.rig import make_builtin_tool

settings.register_profile("seeded", derandomize=True, max_examples=25, deadline=None, database=None)
settings.load_profile("seeded")
ROOT = Path(__file__).parents[1]


@pytest.fixture(scope="session", autouse=True)
def compiled_kernels():
    """Compile in a subprocess: a kernel compiled here would round unlike a cached one."""
    configure_process()
    ensure_compiled()


@pytest.fixture(scope="session")
def data():
    directory = Path(os.environ.get("ENDO_NAV_DATA", ROOT.parent / "shared" / "data"))
    if not directory.is_dir():
        pytest.skip("the evaluation data is not here: set ENDO_NAV_DATA")
    return directory


@pytest.fixture(scope="session")
def anatomy():
    return generate_nasal_anatomy(np.random.default_rng(4))


@pytest.fixture(scope="session")
def poses(anatomy):
    return generate_scope_trajectory(np.random.default_rng(1), anatomy, "right", [6, 40], 5)


@pytest.fixture(scope="session")
def phantom(tmp_path_factory, anatomy, poses):
    """The directory of a simulated recording, with its ground truth."""
    directory = tmp_path_factory.mktemp("phantom")
    rng = np.random.default_rng(2)
    write_recording(directory, rng, anatomy, SimulatedScope(rng, 324), poses, save_depth=True)
    return directory


@pytest.fixture(scope="session")
def airway(phantom):
    return load_airway(phantom / "ct.nrrd")


@pytest.fixture(scope="session")
def registered_run_directory(tmp_path_factory, phantom):
    """The output of `run` on the phantom with its CT. Copy it before changing it."""
    directory = tmp_path_factory.mktemp("run")
    video_path = phantom / "video.mp4"
    run(video_path, phantom / "camera.yaml", directory, ct=phantom / "ct.nrrd", save_depth=True)
    return directory


@pytest.fixture(scope="session")
def networks():
    return load_networks(Settings(), load_depth_estimator(Settings()))


@pytest.fixture
def harness(networks):
    harness = SimulationHarness(SimulatedScope(np.random.default_rng(2), 324), networks)
    yield harness
    harness.navigator.close()


@pytest.fixture(scope="session")
def run_cli():
    """Run endo-nav and check its exit status. Return stdout, or the one line of an error."""

    def run_command(*argv, status=0):
        process = subprocess.run(
            [sys.executable, "-m", "endo_nav", *map(str, argv)],
            capture_output=True,
            text=True,
            timeout=400,
            check=False,
        )
        assert process.returncode == status, process.stderr
        assert "Traceback" not in process.stderr
        assert "leaked" not in process.stderr
        assert status == 0 or len(process.stderr.splitlines()) == 1, process.stderr
        return process.stderr if status else process.stdout

    return run_command


@pytest.fixture(scope="session")
def rig(tmp_path_factory):
    """The directory of three cameras' videos of two tools. The sleeve is absent in frames 10-19."""
    directory = tmp_path_factory.mktemp("rig")
    rng = np.random.default_rng(1)
    tool_poses = {
        "screwdriver": generate_tool_trajectory(rng, 60, (0.04, 0, 0.02), (0.5, 0.1, 1)),
        "drill_sleeve": generate_tool_trajectory(rng, 60, (-0.04, 0, 0.02), (-0.3, 0.2, 1)),
    }
    tool_poses["drill_sleeve"][10:20] = np.nan
    tools = {name: (make_builtin_tool(name).mesh, poses) for name, poses in tool_poses.items()}
    RigSimulator(rng, 3).write_recording(directory, tools)
    return directory


@pytest.fixture
def log_handlers(monkeypatch):
    """The command line's log handlers, installed for one test."""
    package_logger = logging.getLogger("endo_nav")
    monkeypatch.setattr(logs, "_file_handler", logs._LogFileHandler())
    monkeypatch.setattr(package_logger, "handlers", [])
    monkeypatch.setattr(package_logger, "propagate", True)
    logs.configure_logging()
    yield
    package_logger.setLevel(logging.NOTSET)
