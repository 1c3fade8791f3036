import json

import numpy as np
import pytest

from endo_nav.config.settings import Settings, read_settings
from endo_nav.mapping.snapshot import take_snapshot
from endo_nav.mapping.store import load_map
from endo_nav.pipeline.registration_source import OperatorInput, RegistrationReceiver
from endo_nav.pipeline.registration_worker import RegistrationWorker
from endo_nav.registration.registrar import Registrar
from endo_nav.registration.result import Registration, RegistrationState, read_registration
from endo_nav.runtime.errors import EndoNavError


@pytest.fixture(scope="module")
def snapshot(registered_run_directory):
    return take_snapshot(load_map(registered_run_directory / "map.sqlite")[0], 0)


@pytest.fixture(scope="module")
def registration(registered_run_directory):
    return read_registration(registered_run_directory)


def transmit_operator_input(worker, receiver):
    text = json.dumps(worker.operator_input.to_dict())
    receiver.receive_operator_input(OperatorInput.from_dict(json.loads(text)))


def test_cleared_registration_stays_cleared_until_it_is_requested(airway, snapshot, registration):
    worker = RegistrationWorker(airway, Settings())
    receiver = RegistrationReceiver(Settings(), airway)
    receiver.receive_registration(registration)
    worker.clear_registration()
    transmit_operator_input(worker, receiver)
    transmit_operator_input(RegistrationWorker(airway, Settings()), receiver)  # a restarted node
    for result in (
        worker.process_snapshot(snapshot, None),
        worker.finish_registration(snapshot)[0],
        receiver.get_registration(),
        receiver.finish_registration(snapshot)[0],
    ):
        assert result.similarity is None
        assert "cleared" in result.reason

    worker.request_registration()
    transmit_operator_input(worker, receiver)
    assert receiver.finish_registration(snapshot)[0].state == RegistrationState.REGISTERED


def test_search_that_ends_after_a_clear_is_discarded(monkeypatch, airway, snapshot, registration):
    worker = RegistrationWorker(airway, Settings())

    def clear_during_search(*_):
        worker.clear_registration()
        return registration

    monkeypatch.setattr(Registrar, "update_registration", clear_during_search)
    assert worker.process_snapshot(snapshot, None).similarity is None


def test_final_registration_gets_the_live_fiducial_observations(
    tmp_path, monkeypatch, airway, snapshot
):
    (tmp_path / "fiducials.fcsv").write_text(
        "# CoordinateSystem = LPS\n1,1,2,3,0,0,0,1,1,1,0,agger nasi,,\n"
    )
    settings = read_settings(landmarks=tmp_path / "fiducials.fcsv")
    received_poses = []

    def record_poses(registrar, *_):
        received_poses.append(np.array(registrar.fiducial_view_poses))
        return Registration(RegistrationState.FAILED, "not searched")

    monkeypatch.setattr(Registrar, "update_registration", record_poses)
    monkeypatch.setattr(Registrar, "register_final_map", record_poses)
    worker = RegistrationWorker(airway, settings)
    worker.process_snapshot(snapshot, None)
    with pytest.raises(EndoNavError, match="not being tracked"):
        worker.add_fiducial_observation(None)
    pose = snapshot.poses[len(snapshot.poses) // 2]
    assert worker.add_fiducial_observation(pose) == "taken as agger nasi (1 of 1)"
    worker.process_snapshot(snapshot, None)
    receiver = RegistrationReceiver(settings, airway)
    transmit_operator_input(worker, receiver)
    receiver.finish_registration(snapshot)
    np.testing.assert_array_equal(received_poses[1:], [[pose], [pose]])


def test_received_registration_expires(monkeypatch, registration):
    receiver = RegistrationReceiver(Settings(), None)
    monkeypatch.setattr("time.monotonic", lambda: 100.0)
    receiver.receive_registration(registration)
    assert receiver.get_registration() is registration
    monkeypatch.setattr("time.monotonic", lambda: 116.0)
    assert receiver.get_registration() is None
