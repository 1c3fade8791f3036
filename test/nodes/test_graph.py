"""The graph's description, its exit statuses and its supervisor."""

import os
import signal
import stat
import subprocess
import sys
from pathlib import Path

import pytest

from endo_nav.io.yaml_files import parse_mapping
from endo_nav.nodes.bringup.graph import (
    CRASH_EXIT_STATUS,
    LaunchArguments,
    build_node_commands,
    convert_shutdown_status,
)
from endo_nav.runtime.errors import InputError

STREAM_URL = "rtsp://surgeon:hunter2@127.0.0.1:9/scope"
CT_PATH = "/data/Doe_Jane/ct"


def read_parameters(command):
    path = Path(command[command.index("--params-file") + 1])
    assert stat.S_IMODE(path.stat().st_mode) == 0o600
    return parse_mapping(path.read_bytes())["/**"]["ros__parameters"]


def test_passwords_and_ct_paths_go_only_to_the_nodes_that_use_them():
    arguments = LaunchArguments(input=STREAM_URL, ct=CT_PATH, rig="rig.yaml")
    commands = build_node_commands(arguments, {"structures": "/data/Doe_Jane/carotid.nrrd"})
    assert "hunter2" not in str(commands) and "Doe_Jane" not in str(commands)
    parameters = {name: read_parameters(command) for name, command in commands.items()}
    assert [name for name, each in parameters.items() if "hunter2" in str(each)] == ["camera"]
    ct_users = {name for name, each in parameters.items() if each.get("ct") == CT_PATH}
    assert ct_users == {"mapping", "registration", "tools", "view"}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"namespace": "room 1"}, "namespace is 'room 1'"),
        ({"record": "maybe"}, "record is 'maybe'"),
        ({"out": os.fsdecode(b"caf\xe9")}, "'out' is not valid UTF-8"),
    ],
)
def test_an_invalid_argument_is_named(arguments, message):
    with pytest.raises(InputError, match=message):
        build_node_commands(LaunchArguments(**arguments))


def test_only_the_stop_request_is_a_harmless_signal_at_shutdown():
    return_codes = (0, 3, CRASH_EXIT_STATUS, -signal.SIGTERM, -signal.SIGKILL, -signal.SIGSEGV)
    assert [convert_shutdown_status(each) for each in return_codes] == [0, 3, 1, 0, 1, 1]


def test_the_graph_description_needs_only_the_standard_library():
    script = "import endo_nav.nodes.bringup.graph"
    root = Path(__file__).parents[2]
    assert subprocess.run([sys.executable, "-S", "-c", script], cwd=root).returncode == 0


def test_the_supervisor_returns_the_documented_statuses():
    """In a new process, because forking one that has threads is unsafe."""
    script = """
import os, threading, time
from endo_nav.nodes.bringup.supervisor import supervise_nodes

def run_node(name, argv):
    time.sleep(0 if argv else 300)
    os.write(1, b".")
    os._exit(int(argv[0]))

for return_code in ("0", "2", "3", "70"):
    commands = {"camera": [], "mapping": [return_code]}
    print(supervise_nodes(commands, run_node, threading.Event()), flush=True)
"""
    process = subprocess.run([sys.executable, "-c", script], capture_output=True, timeout=200)
    assert process.stdout.split() == [b".0", b".2", b".3", b"......1"]
