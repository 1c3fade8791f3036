import pytest

from endo_nav.mapping.snapshot import take_snapshot
from endo_nav.mapping.store import load_map
from endo_nav.registration.result import read_registration


@pytest.fixture(scope="session")
def snapshot(registered_run_directory):
    return take_snapshot(load_map(registered_run_directory / "map.sqlite")[0], 0)


@pytest.fixture(scope="session")
def registration(registered_run_directory):
    return read_registration(registered_run_directory)
