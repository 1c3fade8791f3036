"""Where the navigator gets its registration from. Importing this does not load SimpleITK."""

import time
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Protocol, Self

import numpy as np

from endo_nav.config.settings import Settings
from endo_nav.mapping.snapshot import MapSnapshot
from endo_nav.registration.result import Registration, RegistrationState
from endo_nav.runtime.arrays import Array
from endo_nav.tracking.atlas import Atlas
from endo_nav.tracking.estimate import Estimate

if TYPE_CHECKING:
    from endo_nav.registration.airway import Airway

CLEARED_REGISTRATION = Registration(
    RegistrationState.FAILED, "cleared by the operator: call endo_nav/register"
)
_OUTDATED_REGISTRATION = Registration(
    RegistrationState.FAILED,
    "the last registration is of another map, or predates a map correction: "
    "run `endo-nav register`",
)

type FinalRegistration = tuple[Registration | None, Airway | None]


class RegistrationSource(Protocol):
    @property
    def airway(self) -> "Airway | None":
        """The CT, if this process has it."""

    def get_registration(self) -> Registration | None:
        """Return the latest registration, in any state."""

    def run_deferred_jobs(self, atlas: Atlas, map_id: int, estimate: Estimate) -> None:
        """Called once a frame, after `estimate` has been published. `map_id` is the main map."""

    def finish_registration(self, snapshot: MapSnapshot) -> FinalRegistration:
        """Register the finished map as a whole."""

    def close(self) -> None:
        """End any worker thread."""


@dataclass(frozen=True)
class OperatorInput:
    """The operator's commands so far. The final registration honours them as the live one does."""

    is_cleared: bool = False
    fiducial_view_poses: tuple[Array, ...] = ()  # T_map_camera, aimed at each fiducial in turn
    map_id: int = 0  # of those poses
    request_count: int = 0  # incremented by each command

    def to_dict(self) -> dict[str, Any]:
        poses = [pose.tolist() for pose in self.fiducial_view_poses]
        return vars(self) | {"fiducial_view_poses": poses}

    @classmethod
    def from_dict(cls, values: dict[str, Any]) -> Self:
        return cls(
            bool(values["is_cleared"]),
            tuple(np.array(values["fiducial_view_poses"], float).reshape(-1, 4, 4)),
            int(values["map_id"]),
            int(values["request_count"]),
        )


class RegistrationReceiver:
    """A `RegistrationSource` for a `RegistrationWorker` that runs in another process.

    With `airway`, the final registration runs in this process. Without it, the last one that
    was received is final, if it is of the finished map and its revision.
    """

    def __init__(self, settings: Settings, airway: "Airway | None") -> None:
        self.airway = airway
        self.operator_input = OperatorInput()
        self._settings = settings
        self._registration: Registration | None = None
        self._registrations_by_map: dict[int, Registration] = {}
        self._expiry_time_s = 0.0

    def receive_registration(self, registration: Registration) -> None:
        self._registration = self._registrations_by_map[registration.map_id] = registration
        self._expiry_time_s = time.monotonic() + self._settings.scheduling.registration_timeout_s

    def receive_operator_input(self, operator_input: OperatorInput) -> None:
        """An older input, such as the empty one of a restarted worker, is ignored."""
        if operator_input.request_count > self.operator_input.request_count:
            self._registrations_by_map.clear()
        if operator_input.request_count >= self.operator_input.request_count:
            self.operator_input = operator_input

    def get_registration(self) -> Registration | None:
        if self.operator_input.is_cleared:
            return CLEARED_REGISTRATION
        return self._registration if time.monotonic() < self._expiry_time_s else None

    def run_deferred_jobs(self, atlas: Atlas, map_id: int, estimate: Estimate) -> None:
        """The remote worker schedules itself."""

    def finish_registration(self, snapshot: MapSnapshot) -> FinalRegistration:
        if self.airway is None:
            registration = self.get_registration()
            if (
                registration is not None
                and registration.similarity is not None
                and (registration.map_id, registration.map_revision)
                != (snapshot.map_id, snapshot.map_revision)
            ):
                return _OUTDATED_REGISTRATION, None
            return registration, None
        from endo_nav.pipeline.registration_worker import RegistrationWorker

        worker = RegistrationWorker(self.airway, self._settings)
        worker.restore_operator_input(self.operator_input)
        initial_guess = self._registrations_by_map.get(snapshot.map_id)
        return worker.register_final_map(snapshot, initial_guess), worker.airway

    def close(self) -> None:
        """There is no worker thread."""
