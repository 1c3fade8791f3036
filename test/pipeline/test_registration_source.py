from dataclasses import replace

import numpy as np
import pytest

from endo_nav.config.settings import Settings
from endo_nav.mapping.snapshot import MapSnapshot
from endo_nav.pipeline.registration_source import RegistrationReceiver
from endo_nav.registration.result import Registration, RegistrationState

POINTS = np.zeros((0, 3))
INDICES = np.zeros(0, int)
SNAPSHOT = MapSnapshot(
    1, 2, False, POINTS, POINTS, np.zeros(0), INDICES, np.zeros((0, 4, 4)), INDICES
)
REGISTRATION = Registration(
    RegistrationState.REGISTERED, map_id=1, revision=2, similarity=np.eye(4)
)


def finish_without_ct(registration):
    receiver = RegistrationReceiver(Settings(), None)
    receiver.receive_registration(registration)
    return receiver.finish_registration(SNAPSHOT)[0]


@pytest.mark.parametrize(
    "registration", [REGISTRATION, Registration(RegistrationState.AMBIGUOUS, "both sides fit")]
)
def test_last_received_registration_is_final_without_the_ct(registration):
    assert finish_without_ct(registration) is registration


@pytest.mark.parametrize("changes", [{"map_id": 0}, {"revision": 1}])
def test_registration_of_another_map_or_revision_is_not_final(changes):
    final_registration = finish_without_ct(replace(REGISTRATION, **changes))
    assert final_registration.state == RegistrationState.FAILED
    assert final_registration.similarity is None
    assert "endo-nav register" in final_registration.reason
