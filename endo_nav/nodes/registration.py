"""The registration node: runs the RegistrationWorker on map snapshots."""

import logging
import math
import time
from collections.abc import Callable
from functools import partial
from threading import Event, Lock

from endo_nav.nodes.base import POLL_INTERVAL_S, StageNode
from endo_nav.nodes.bringup.frame_ids import MAP_FRAME
from endo_nav.nodes.ct_cache import load_cached_airway
from endo_nav.nodes.transport.ct_topics import CtPublisher
from endo_nav.nodes.transport.frame_topics import announce_readiness
from endo_nav.nodes.transport.map_topics import SnapshotMessages, subscribe_to_snapshots
from endo_nav.nodes.transport.queues import DropOldestQueue
from endo_nav.nodes.transport.records import ScopeState, subscribe_to_scope_state
from endo_nav.nodes.transport.remote_registration import (
    OPERATOR_INPUT_BACKUP_TOPIC,
    OPERATOR_INPUT_TOPIC,
    OperatorInputPublisher,
    RegistrationPublisher,
    subscribe_to_operator_input,
)
from endo_nav.pipeline.registration_source import OperatorInput
from endo_nav.pipeline.registration_worker import RegistrationWorker
from endo_nav.pipeline.warm_up import warm_up_kernels
from endo_nav.runtime.arrays import Array
from endo_nav.runtime.errors import EndoNavError
from endo_nav.runtime.process import lower_thread_priority

logger = logging.getLogger(__name__)

_MAX_STATE_AGE_S = 0.3
_UPDATE_NICENESS = 6  # the first search outranks the display, and later updates do not
_CONNECTION_TIMEOUT_S = 5.0


class RegistrationNode(StageNode):
    def __init__(self, stop: Event) -> None:
        super().__init__("registration", stop)
        airway = load_cached_airway(self.require_path("ct"), self.settings)
        for note in airway.notes:
            logger.warning("%s", note)
        self._worker = RegistrationWorker(airway, self.settings)
        warm_up_kernels(airway=airway)
        self._snapshots = DropOldestQueue[SnapshotMessages]()
        self._scope_state: tuple[float, ScopeState | None] = (-math.inf, None)
        self._stamp_ns = 0
        self._has_operator_input = Event()
        self._publish_lock = Lock()  # keeps an older result from following a command's
        self._registration_publisher = RegistrationPublisher(self)
        self._input_publisher = OperatorInputPublisher(self, OPERATOR_INPUT_TOPIC)
        self._ct_publisher = CtPublisher(self, airway)
        worker = self._worker
        commands: dict[str, Callable[[], str]] = {
            "register": worker.request_registration,
            "clear_registration": worker.clear_registration,
            "aim_at_landmark": lambda: worker.add_fiducial_observation(self._get_scope_pose()),
            "check_registration": lambda: worker.check_registration(self._get_scope_pose()),
        }
        for name, command in commands.items():
            self.create_trigger_service(f"endo_nav/{name}", partial(self._run_command, command))
        subscribe_to_operator_input(self, OPERATOR_INPUT_BACKUP_TOPIC, self._restore_operator_input)
        subscribe_to_scope_state(self, self._store_scope_state)
        subscribe_to_snapshots(self, self._snapshots.put_item)
        announce_readiness(self)

    def _store_scope_state(self, _stamp_ns: int, state: ScopeState) -> None:
        self._scope_state = (time.monotonic(), state)

    def _get_scope_state(self) -> ScopeState | None:
        """Return the latest state, if it is recent and belongs to the main map."""
        receive_time_s, state = self._scope_state
        is_recent = time.monotonic() - receive_time_s < _MAX_STATE_AGE_S
        return state if is_recent and state is not None and state.map_name == MAP_FRAME else None

    def _get_scope_pose(self) -> Array | None:
        state = self._get_scope_state()
        return None if state is None else state.T_map_camera

    def _get_look_at_point(self) -> Array | None:
        state = self._get_scope_state()
        if state is None or state.T_map_camera is None or state.median_depth is None:
            return None
        return state.T_map_camera[:3] @ (0, 0, state.median_depth / state.scale, 1)

    def _restore_operator_input(self, operator_input: OperatorInput) -> None:
        self._worker.restore_operator_input(operator_input)
        if not self._has_operator_input.is_set():
            self._has_operator_input.set()
            self._publish_state()

    def _run_command(self, command: Callable[[], str]) -> str:
        # A command must be numbered after those from before a restart, or it would be ignored.
        if not self._has_operator_input.wait(_CONNECTION_TIMEOUT_S):
            raise EndoNavError("the mapping node is not running")
        response = command()
        self._publish_state()
        return response

    def _publish_state(self, map_points: Array | None = None) -> None:
        """Publish the worker's registration; and the CT, if `map_points` are given."""
        with self._publish_lock:
            self._input_publisher.publish_input(self._worker.operator_input)
            if (registration := self._worker.get_registration()) is None:
                return
            self._registration_publisher.publish_registration(self._stamp_ns, registration)
            if registration.similarity is None:
                self._ct_publisher.hide_ct()
            elif map_points is not None:
                self._ct_publisher.show_ct(self._stamp_ns, registration.similarity, map_points)

    def run_main_loop(self) -> None:
        has_registered = False
        while not self.stop.is_set():
            # After a restart, a cleared registration must not be computed again.
            if not self._has_operator_input.wait(POLL_INTERVAL_S):
                continue
            if (messages := self._snapshots.pop_item(POLL_INTERVAL_S)) is None:
                continue
            start_time_s = time.monotonic()
            snapshot = messages.decode_snapshot()
            registration = self._worker.process_snapshot(snapshot, self._get_look_at_point())
            self._stamp_ns = messages.stamp_ns
            self._publish_state(snapshot.points)
            self.record_latency(1000 * (time.monotonic() - start_time_s))
            if registration.similarity is not None and not has_registered:
                has_registered = True
                lower_thread_priority(_UPDATE_NICENESS)
