import csv
from dataclasses import replace

import numpy as np

from endo_nav.geometry.camera import PinholeCamera
from endo_nav.guidance.events import EventLog, read_events
from endo_nav.registration.result import Registration, Verdict


def test_each_change_is_logged_once(tmp_path, update_instruments):
    log = EventLog(tmp_path / "events.csv")
    positions_mm = [(None, None), (30, 50), (13, 50), (13, 50), (5, 50), (None, None), (30, 50)]
    for index, (drill_x_mm, scope_x_mm) in enumerate(positions_mm):
        state = update_instruments(index, drill_x_mm, scope_x_mm)
        log.record_instrument(index * 10**9, state.scope, state.is_tracking)
        log.record_instrument(index * 10**9, state.tools[0])
    assert [(e.time_s, e.event, e.name) for e in read_events(tmp_path / "events.csv")] == [
        (1, "tracking_started", "Endoscope"),
        (1, "ct_pose_acquired", "Endoscope"),
        (1, "tool_acquired", "drill"),
        (2, "proximity_alert", "carotid"),
        (4, "structure_entered", "carotid"),
        (5, "tracking_lost", "Endoscope"),
        (5, "ct_pose_lost", "Endoscope"),
        (5, "tool_lost", "drill"),
        (6, "tracking_recovered", "Endoscope"),
        (6, "ct_pose_recovered", "Endoscope"),
        (6, "tool_recovered", "drill"),
        (6, "proximity_cleared", "carotid"),
    ]


def test_registration_and_calibration_changes_are_logged(tmp_path):
    log = EventLog(tmp_path / "events.csv")
    registered = Registration(Verdict.REGISTERED, similarity=np.eye(4))
    shifted = replace(registered, similarity=np.eye(4) + 0.002 * np.eye(4, k=3))
    ambiguous = Registration(Verdict.AMBIGUOUS, "too little is mapped")
    for registration in (None, ambiguous, registered, replace(registered), shifted, None):
        log.record_registration(0, registration)
    for focal in (100.0, 100.0, 120.0):
        log.record_camera(0, PinholeCamera(focal, 64, 64, 128))
    assert [event.detail for event in read_events(tmp_path / "events.csv")] == [
        "ambiguous: too little is mapped",
        "registered",
        "the point in view moved by 2.0 mm",
        "withdrawn",
        "focal 120.0 px, center (64.0, 64.0)",
    ]


def test_two_logs_append_to_one_file_and_labels_stay_text(tmp_path):
    path = tmp_path / "events.csv"
    label = '=HYPERLINK("x"), artère'
    EventLog(path).record_event(2 * 10**9, "proximity_alert", label)
    EventLog(path).record_event(10**9, "tool_lost", "two\nlines")
    header, first_row, _ = csv.reader(path.read_text("utf-8").splitlines())
    assert header[:3] == ["time_s", "event", "name"]
    assert first_row[2] == f"'{label}"
    with path.open("a") as file:
        file.write("3.000,tool_l")
    assert [event.name for event in read_events(path)] == ["two lines", label]


def test_write_failure_is_logged_once_and_not_raised(tmp_path, caplog):
    EventLog(tmp_path / "absent" / "events.csv").record_event(0, "tool_lost")
    assert len(caplog.records) == 1
