"""Parameters, logging and services of StageNode."""

import logging
from threading import Event

import pytest
from diagnostic_msgs.msg import DiagnosticArray, DiagnosticStatus
from rcl_interfaces.msg import ParameterEvent
from std_msgs.msg import Empty

from endo_nav.nodes.base import StageNode
from endo_nav.nodes.bringup.graph import write_parameter_file
from endo_nav.nodes.transport.records import (
    FrameMetadata,
    make_status,
    make_status_array,
    subscribe_to_statuses,
)
from endo_nav.runtime.errors import EndoNavError

PARAMETERS = {
    "input": "rtsp://surgeon:hunter2@127.0.0.1:9/scope",
    "ct": "/data/Doe_Jane/ct",
    "structures": "/data/Doe_Jane/carotid.nrrd",
    "camera": "yes",
    "out": 'caf\u00e9 \U0001f443: "#0"\u2028\\',
    "nodes.depth_timeout_s": 1e-05,
}


@pytest.mark.parametrize("ros_arguments", [["--params-file", write_parameter_file(PARAMETERS)]])
def test_parameters_are_read_and_declared_without_secrets(listener, log_handlers):
    events = listener.collect_messages(ParameterEvent, "/parameter_events", 1000)
    node = StageNode("stage", Event())
    try:
        for name in ("input", "ct", "camera", "out"):
            assert getattr(node.arguments, name) == PARAMETERS[name]
        assert node.settings.nodes.depth_timeout_s == 1e-05
        assert node.get_parameter("nodes.depth_timeout_s").value == 1e-05
        assert node.get_parameter("input").value == "rtsp://127.0.0.1:9/scope"
        listener.wait_until(lambda: events and "graph_nodes" in str(events[-1]))
        assert "hunter2" not in str(events) and "Doe_Jane" not in str(events)
    finally:
        node.destroy_node()


def test_log_records_go_to_the_ros_logger_without_passwords(stage_node, capfd):
    logger = logging.getLogger("endo_nav.test")
    logger.warning("cannot open %s", PARAMETERS["input"])
    logger.error("second severity")
    output = capfd.readouterr().err
    assert "[WARN]" in output and "[stage]: cannot open rtsp://127.0.0.1" in output
    assert "[ERROR]" in output and "hunter2" not in output


def test_a_slow_service_delays_no_message(listener, stage_node):
    has_started = Event()
    may_finish = Event()

    def save_map():
        has_started.set()
        if may_finish.wait(60):
            raise EndoNavError("the disk is full")
        return "blocked"

    stage_node.create_trigger_service("save", save_map)
    messages = []
    stage_node.create_subscription(Empty, "frames", messages.append, 1)
    publisher = listener.node.create_publisher(Empty, "frames", 1)
    future = listener.start_call("save")
    listener.wait_until(has_started.is_set)
    listener.wait_until(lambda: publisher.publish(Empty()) or messages)
    assert not future.done()
    may_finish.set()
    listener.wait_until(future.done)
    assert (future.result().success, future.result().message) == (False, "the disk is full")


def test_an_invalid_status_is_dropped(listener, stage_node):
    records = []
    subscribe_to_statuses(
        stage_node, "status", FrameMetadata.decode_status, lambda *item: records.append(item[2]), 1
    )
    values = {"number": 1, "due_ns": 2, "epoch_ns": 0, "has_depth": False}
    statuses = [
        make_status("", DiagnosticStatus.OK, "", each) for each in (values | {"number": -1}, values)
    ]
    publisher = listener.node.create_publisher(DiagnosticArray, "status", 1)
    listener.wait_until(lambda: publisher.publish(make_status_array(0, *statuses)) or records)
    assert {record.sequence_number for record in records} == {1}
