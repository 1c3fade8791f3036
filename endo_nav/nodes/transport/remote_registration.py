"""The registration and the operator's commands, between the registration and mapping nodes."""

from collections.abc import Callable
from typing import Any

import numpy as np
from diagnostic_msgs.msg import DiagnosticArray, DiagnosticStatus

from endo_nav.nodes.base import LATCHED_QOS, StageNode
from endo_nav.nodes.ct_cache import load_cached_airway
from endo_nav.nodes.transport.records import (
    decode_status_values,
    make_status,
    make_status_array,
    subscribe_to_statuses,
)
from endo_nav.pipeline.registration_source import OperatorInput, RegistrationReceiver
from endo_nav.registration.result import Registration, RegistrationState

_REGISTRATION_TOPIC = "endo_nav/registration"
# Each of the two nodes latches the operator's commands, so they survive a restart of either.
OPERATOR_INPUT_TOPIC = "endo_nav/operator_input"
OPERATOR_INPUT_BACKUP_TOPIC = "endo_nav/operator_input/backup"
_LEVELS = {
    RegistrationState.REGISTERED: DiagnosticStatus.OK,
    RegistrationState.AMBIGUOUS: DiagnosticStatus.WARN,
    RegistrationState.FAILED: DiagnosticStatus.ERROR,
}


def encode_registration(registration: Registration) -> Any:
    """Return a status whose keys are those of registration.json."""
    state = registration.state
    return make_status("registration: result", _LEVELS[state], state, registration.to_dict())


def decode_registration(status: Any) -> Registration:
    """Invert encode_registration. Raises ValueError, KeyError or TypeError on other input."""
    registration = Registration.from_dict(decode_status_values(status, frozenset({"reason"})))
    similarity = registration.similarity
    if similarity is not None and not (
        np.isfinite(similarity).all() and np.linalg.det(similarity) > 0
    ):
        raise ValueError("T_ct_map and scale must be finite, with a positive determinant")
    return registration


class RegistrationPublisher:
    def __init__(self, node: StageNode) -> None:
        self._publisher = node.create_publisher(DiagnosticArray, _REGISTRATION_TOPIC, LATCHED_QOS)

    def publish_registration(self, stamp_ns: int, registration: Registration) -> None:
        self._publisher.publish(make_status_array(stamp_ns, encode_registration(registration)))


def subscribe_to_registration(
    node: StageNode, on_registration: Callable[[Registration], None]
) -> None:
    subscribe_to_statuses(
        node,
        _REGISTRATION_TOPIC,
        decode_registration,
        lambda _stamp_ns, _status, registration: on_registration(registration),
        LATCHED_QOS,
    )


class OperatorInputPublisher:
    def __init__(self, node: StageNode, topic: str) -> None:
        self._publisher = node.create_publisher(DiagnosticArray, topic, LATCHED_QOS)

    def publish_input(self, operator_input: OperatorInput) -> None:
        values = operator_input.to_dict()
        status = make_status("registration: operator input", DiagnosticStatus.OK, "", values)
        self._publisher.publish(make_status_array(0, status))


def subscribe_to_operator_input(
    node: StageNode, topic: str, on_input: Callable[[OperatorInput], None]
) -> None:
    subscribe_to_statuses(
        node,
        topic,
        lambda status: OperatorInput.from_dict(decode_status_values(status)),
        lambda _stamp_ns, _status, operator_input: on_input(operator_input),
        LATCHED_QOS,
    )


class RemoteRegistration(RegistrationReceiver):
    """The mapping node's RegistrationSource, fed by the registration node."""

    def __init__(self, node: StageNode) -> None:
        ct_path = node.get_path("ct")
        super().__init__(
            node.settings, load_cached_airway(ct_path, node.settings) if ct_path else None
        )
        self._backup_publisher = OperatorInputPublisher(node, OPERATOR_INPUT_BACKUP_TOPIC)
        self._backup_publisher.publish_input(self.operator_input)
        subscribe_to_registration(node, self.receive_registration)
        subscribe_to_operator_input(node, OPERATOR_INPUT_TOPIC, self.receive_operator_input)

    def receive_operator_input(self, operator_input: OperatorInput) -> None:
        super().receive_operator_input(operator_input)
        self._backup_publisher.publish_input(self.operator_input)
