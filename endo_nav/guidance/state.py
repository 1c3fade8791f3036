"""What may be shown at one instant: each instrument's CT pose, predicted error and alerts."""

from dataclasses import dataclass, replace
from threading import Lock

from endo_nav.guidance.proximity import ProximityAlert, ProximityMonitor
from endo_nav.runtime.arrays import Array

SCOPE_NAME = "Endoscope"
NO_CT_REASON = "no CT was given"
STALE_REASON = "the pose is stale"


def format_alert(instrument_name: str, alert: ProximityAlert) -> str:
    relation = "inside" if alert.is_inside else "from"
    verb = "was last" if alert.is_stale else "is"
    return f"{instrument_name} {verb} {abs(alert.distance_mm):.1f} mm {relation} {alert.label}"


@dataclass(frozen=True)
class InstrumentState:
    """The scope or a tool. The tip of the scope is its lens, and +z points forward for both."""

    name: str
    T_ct_tip: Array | None = None  # (4, 4), metres; None when no pose may be shown
    predicted_tre_mm: float | None = None
    reason: str = ""  # why T_ct_tip is None
    alerts: tuple[ProximityAlert, ...] = ()
    distances_mm: tuple[float, ...] = ()  # to each of ProximityMonitor.regions
    is_missing: bool = False  # had a CT pose earlier, and has none now
    is_intermittent: bool = False  # was missing less than recovery_hold_s ago

    def format_alerts(self) -> str:
        return "; ".join(format_alert(self.name, alert) for alert in self.alerts)

    def withdraw_pose(self, reason: str) -> "InstrumentState":
        """Return the state without a pose. Alerts stay, since only a measurement can end one."""
        return InstrumentState(
            self.name,
            reason=reason,
            alerts=tuple(replace(alert, is_stale=True) for alert in self.alerts),
            is_missing=self.is_missing or self.T_ct_tip is not None,
        )


@dataclass(frozen=True)
class FocusPoint:
    """The point that the CT slices follow."""

    label: str  # names its source
    position_mm: Array  # (3,), LPS
    predicted_tre_mm: float
    instrument: InstrumentState


@dataclass(frozen=True)
class GuidanceState:
    is_tracking: bool
    scope: InstrumentState
    tools: tuple[InstrumentState, ...] = ()
    view_depth_mm: float = 0.0  # of the point in view; 0 if unknown
    lens: Array | None = None  # the estimated error of the calibration; see geometry/lens.py

    @property
    def T_ct_camera(self) -> Array | None:
        return self.scope.T_ct_tip

    @property
    def instruments(self) -> tuple[InstrumentState, ...]:
        return (*self.tools, self.scope)

    def list_alerts(self) -> list[tuple[InstrumentState, ProximityAlert]]:
        """Return the alerts of all instruments, the most urgent first."""
        pairs = [(item, alert) for item in self.instruments for alert in item.alerts]
        return sorted(pairs, key=lambda pair: pair[1].sort_key)

    def get_ct_poses(self) -> dict[str, Array]:
        return {item.name: item.T_ct_tip for item in self.instruments if item.T_ct_tip is not None}

    def select_focus(self) -> FocusPoint | None:
        """Prefer the tip with the most urgent alert, then a tool's tip, then the point in view."""
        for instrument in (*(item for item, _ in self.list_alerts()), *self.instruments):
            T_ct_tip = instrument.T_ct_tip
            if T_ct_tip is None or instrument.predicted_tre_mm is None:
                continue
            label = f"{instrument.name} tip"
            position_mm = 1000 * T_ct_tip[:3, 3]
            if instrument is self.scope and not instrument.alerts and self.view_depth_mm > 0:
                label = "Point in view"
                position_mm = position_mm + self.view_depth_mm * T_ct_tip[:3, 2]
            return FocusPoint(label, position_mm, instrument.predicted_tre_mm, instrument)
        return None


@dataclass(frozen=True)
class _InstrumentRecord:
    state: InstrumentState
    update_time_s: float = -float("inf")
    recovery_time_s: float = -float("inf")


class GuidanceMonitor:
    """Latches alerts and withdraws stale poses. Thread-safe. All times are on one clock."""

    def __init__(self, proximity_monitor: ProximityMonitor) -> None:
        self.proximity_monitor = proximity_monitor
        self._options = proximity_monitor.options
        self._lock = Lock()
        self._scope = _InstrumentRecord(InstrumentState(SCOPE_NAME))
        self._tools: dict[str, _InstrumentRecord] = {}
        self._is_tracking = False
        self._view_depth_mm = 0.0
        self._lens: Array | None = None

    def update_scope(
        self,
        time_s: float,
        *,
        is_tracking: bool,
        reason: str = "",
        T_ct_camera: Array | None = None,
        predicted_tre_mm: float | None = None,
        view_depth_mm: float = 0.0,
        lens: Array | None = None,
    ) -> InstrumentState:
        """Record one frame. `reason` says why it is not tracked, or else why it has no CT pose."""
        with self._lock:
            self._is_tracking = is_tracking
            self._view_depth_mm = view_depth_mm
            self._lens = lens
            T_ct_tip = T_ct_camera if is_tracking else None
            self._scope = self._update_record(
                self._scope, time_s, T_ct_tip, predicted_tre_mm, reason
            )
            return self._scope.state

    def update_tool(
        self,
        time_s: float,
        name: str,
        T_ct_tip: Array | None,
        predicted_tre_mm: float | None,
        reason: str = "",
    ) -> InstrumentState:
        """Record one result of the tool `name`, including one that has no CT pose."""
        with self._lock:
            record = self._tools.get(name) or _InstrumentRecord(InstrumentState(name))
            record = self._update_record(record, time_s, T_ct_tip, predicted_tre_mm, reason)
            self._tools[name] = record
            return record.state

    def get_state(self, time_s: float) -> GuidanceState:
        """Return the state at time_s, without the poses that are older than max_pose_age_s."""
        with self._lock:
            scope = self._scope.state
            is_stale = self._is_stale(self._scope, time_s)
            if is_stale:
                scope = scope.withdraw_pose(STALE_REASON)
            tools = tuple(
                self._get_tool_state(item, scope, time_s) for item in self._tools.values()
            )
            return GuidanceState(
                self._is_tracking and not is_stale, scope, tools, self._view_depth_mm, self._lens
            )

    def acknowledge_lost_tools(self, time_s: float | None = None) -> list[str]:
        """Forget the loss and the alerts of each tool without a pose, and return their names.

        With time_s, a tool whose last pose is stale at that time counts as lost too.
        """
        with self._lock:
            names = [
                name
                for name, record in self._tools.items()
                if record.state.is_missing
                or (time_s is not None and self._is_stale(record, time_s))
            ]
            for name in names:
                del self._tools[name]
            return names

    def _is_stale(self, record: _InstrumentRecord, time_s: float) -> bool:
        return abs(time_s - record.update_time_s) > self._options.max_pose_age_s

    def _get_tool_state(
        self, record: _InstrumentRecord, scope: InstrumentState, time_s: float
    ) -> InstrumentState:
        if record.state.T_ct_tip is None:
            return record.state
        if self._is_stale(record, time_s):
            return record.state.withdraw_pose(STALE_REASON)
        if scope.T_ct_tip is None:
            return record.state.withdraw_pose("the scope has no CT pose")
        is_intermittent = abs(time_s - record.recovery_time_s) < self._options.recovery_hold_s
        return replace(record.state, is_intermittent=is_intermittent)

    def _update_record(
        self,
        record: _InstrumentRecord,
        time_s: float,
        T_ct_tip: Array | None,
        predicted_tre_mm: float | None,
        reason: str,
    ) -> _InstrumentRecord:
        previous = record.state
        if T_ct_tip is None or predicted_tre_mm is None:
            return _InstrumentRecord(previous.withdraw_pose(reason), time_s)
        distances_mm = self.proximity_monitor.measure_regions_mm(1000 * T_ct_tip[:3, 3])
        alerts = self.proximity_monitor.select_alerts(
            distances_mm, predicted_tre_mm, previous.alerts
        )
        state = InstrumentState(previous.name, T_ct_tip, predicted_tre_mm, "", alerts, distances_mm)
        has_expired = previous.T_ct_tip is not None and self._is_stale(record, time_s)
        has_recovered = previous.is_missing or has_expired
        return _InstrumentRecord(state, time_s, time_s if has_recovered else record.recovery_time_s)
