"""events.csv: each loss, recovery, registration change, calibration change and proximity alert."""

import csv
import io
import logging
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from endo_nav.geometry.camera import PinholeCamera
from endo_nav.geometry.transforms import transform_points
from endo_nav.guidance.state import InstrumentState
from endo_nav.registration.result import Registration
from endo_nav.runtime.logs import redact_text

logger = logging.getLogger(__name__)

EVENTS_FILE = "events.csv"
_COLUMNS = ("time_s", "event", "name", "instrument", "detail")
# A spreadsheet evaluates a cell that starts with one of these; a leading apostrophe prevents it.
_FORMULA_PREFIXES = ("=", "+", "-", "@", "'")
_MIN_LOGGED_SHIFT_MM = 1.0


@dataclass(frozen=True)
class Event:
    time_s: float  # on the clock of trajectory.tum
    event: str
    name: str = ""  # of the structure, target or instrument
    instrument: str = ""  # whose tip caused a proximity event
    detail: str = ""


def read_events(path: Path) -> list[Event]:
    """Return the events in order of time. Rows truncated by a crash or a full disk are skipped."""
    if not path.exists():
        return []
    events = []
    for line in path.read_text("utf-8-sig", errors="replace").splitlines():
        try:
            time_s, *cells = next(csv.reader([line]))
            if len(cells) == len(_COLUMNS) - 1 and np.isfinite(float(time_s)):
                events.append(Event(float(time_s), *(cell.removeprefix("'") for cell in cells)))
        except (ValueError, csv.Error):
            continue
    return sorted(events, key=lambda event: event.time_s)


def _escape_cell(text: str) -> str:
    text = " ".join(text.split())
    return f"'{text}" if text.startswith(_FORMULA_PREFIXES) else text


class EventLog:
    """Appends each change as one write, so several processes may log to one file.

    A failed write is logged once and never raised: navigation continues on a full disk.
    """

    def __init__(self, path: Path) -> None:
        self._path = path
        self._has_failed = False
        self._instruments: dict[tuple[str, str], InstrumentState] = {}
        self._is_tracking: bool | None = None  # None until the first tracked frame
        self._registration: Registration | None = None
        self._camera: PinholeCamera | None = None
        self._write_row(_COLUMNS, "x")

    def record_event(
        self, stamp_ns: int, event: str, name: str = "", detail: str = "", instrument: str = ""
    ) -> None:
        cells = map(_escape_cell, (event, name, instrument, redact_text(detail)))
        self._write_row((f"{stamp_ns / 1e9:.3f}", *cells), "a")

    def record_instrument(
        self, stamp_ns: int, instrument: InstrumentState, is_tracking: bool | None = None
    ) -> None:
        """Log how `instrument` has changed since the last call. Only the scope has is_tracking."""
        name = instrument.name
        if is_tracking is not None and is_tracking != bool(self._is_tracking):
            found_event = "tracking_started" if self._is_tracking is None else "tracking_recovered"
            if is_tracking:
                self.record_event(stamp_ns, found_event, name)
            else:
                self.record_event(stamp_ns, "tracking_lost", name, instrument.reason)
            self._is_tracking = is_tracking

        prefix = "tool" if is_tracking is None else "ct_pose"
        previous = self._instruments.get((prefix, name)) or InstrumentState(name)
        self._instruments[prefix, name] = instrument
        if instrument.T_ct_tip is None and previous.T_ct_tip is not None:
            self.record_event(stamp_ns, f"{prefix}_lost", name, instrument.reason)
        elif instrument.T_ct_tip is not None and previous.T_ct_tip is None:
            event = f"{prefix}_recovered" if previous.is_missing else f"{prefix}_acquired"
            detail = f"predicted error {instrument.predicted_tre_mm:.2f} mm"
            self.record_event(stamp_ns, event, name, detail)
        self._record_alerts(stamp_ns, previous, instrument)

    def record_registration(self, stamp_ns: int, registration: Registration | None) -> None:
        """Log a change of state or map, or an update that moves the point in view by over 1 mm."""
        previous = self._registration
        self._registration = registration
        if registration is previous:
            return
        if registration is None:
            self.record_event(stamp_ns, "registration_changed", detail="withdrawn")
        elif not previous or (previous.state, previous.map_id) != (
            registration.state,
            registration.map_id,
        ):
            detail = ": ".join(filter(None, (registration.state, registration.reason)))
            self.record_event(stamp_ns, "registration_changed", detail=detail)
        elif previous.similarity is not None and registration.similarity is not None:
            shift = transform_points(registration.similarity, registration.target)
            shift -= transform_points(previous.similarity, registration.target)
            shift_mm = 1000 * float(np.linalg.norm(shift))
            if shift_mm > _MIN_LOGGED_SHIFT_MM:
                detail = f"the point in view moved by {shift_mm:.1f} mm"
                self.record_event(stamp_ns, "registration_changed", detail=detail)

    def record_camera(self, stamp_ns: int, camera: PinholeCamera) -> None:
        """Log a change in the intrinsics of the rectified frames."""
        if self._camera is not None and camera != self._camera:
            detail = f"focal {camera.focal:.1f} px, center ({camera.cx:.1f}, {camera.cy:.1f})"
            self.record_event(stamp_ns, "calibration_changed", detail=detail)
        self._camera = camera

    def _record_alerts(
        self, stamp_ns: int, previous: InstrumentState, current: InstrumentState
    ) -> None:
        ended_alerts = {alert.region_index: alert for alert in previous.alerts}
        for alert in current.alerts:
            earlier_alert = ended_alerts.pop(alert.region_index, None)
            events = [] if earlier_alert else ["proximity_alert"]
            if alert.is_inside != bool(earlier_alert and earlier_alert.is_inside):
                events.append("structure_entered" if alert.is_inside else "structure_exited")
            for event in events:
                detail = f"distance {alert.distance_mm:.1f} mm"
                self.record_event(stamp_ns, event, alert.label, detail, current.name)
        for alert in ended_alerts.values():
            self.record_event(stamp_ns, "proximity_cleared", alert.label, instrument=current.name)

    def _write_row(self, cells: tuple[str, ...], mode: str) -> None:
        line = io.StringIO()
        csv.writer(line, lineterminator="\n").writerow(cells)
        try:
            with self._path.open(mode, encoding="utf-8", errors="replace") as file:
                file.write(line.getvalue())
        except FileExistsError:
            pass  # another process, or this one before a restart, wrote the header
        except OSError as error:
            if not self._has_failed:
                logger.warning("Cannot write %s: %s", self._path, error.strerror)
            self._has_failed = True
