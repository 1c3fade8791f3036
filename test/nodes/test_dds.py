"""Confinement of DDS. Network namespaces made here stand in for two hosts."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from endo_nav.nodes.bringup import dds
from endo_nav.runtime.errors import EndoNavError, InputError

PROGRAM = [sys.executable, "-m", "endo_nav"]
OPEN_PROFILE = """<profiles xmlns="http://www.eprosima.com/XMLSchemas/fastRTPS_Profiles">
<participant profile_name="site" is_default_profile="true"><rtps/></participant></profiles>"""


@pytest.fixture(scope="module")
def two_hosts():
    """Yield the command prefixes of two namespaces that a veth pair joins."""
    probe = ["unshare", "-n", "ip", "link", "add", "type", "veth"]
    if not shutil.which("ip") or subprocess.run(probe, capture_output=True).returncode:
        pytest.skip("network namespaces with veth need root and iproute2")
    holder = ["unshare", "-n", "sh", "-c", "ip link set lo up; echo; read _"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(holder, **pipes) as local, subprocess.Popen(holder, **pipes) as remote:
        prefixes = []
        for process in (local, remote):
            process.stdout.readline()
            prefixes.append(["nsenter", "-t", str(process.pid), "-n"])
        link = f"ip link add eth0 type veth peer name eth0 netns {remote.pid}"
        subprocess.run([*prefixes[0], *link.split()], check=True)
        for index, prefix in enumerate(prefixes, 1):
            setup = f"ip address add 10.77.0.{index}/24 dev eth0; ip link set eth0 up"
            subprocess.run([*prefix, "sh", "-ec", setup], check=True)
        yield prefixes


@pytest.fixture
def site_environment(tmp_path):
    """Return an environment, and fill a working directory, with every setting that opens DDS."""
    profile_path = tmp_path / "DEFAULT_FASTRTPS_PROFILES.xml"
    profile_path.write_text(OPEN_PROFILE)
    server = "TCPv4:[10.77.0.2]:11811"
    (tmp_path / "environment.json").write_text(json.dumps({"ROS_DISCOVERY_SERVER": server}))
    return get_default_environment() | {
        "FASTRTPS_DEFAULT_PROFILES_FILE": str(profile_path),
        "FASTDDS_DEFAULT_PROFILES_FILE": str(profile_path),
        "FASTDDS_ENVIRONMENT_FILE": str(tmp_path / "environment.json"),
        "FASTDDS_BUILTIN_TRANSPORTS": "LARGE_DATA",
        "ROS_DISCOVERY_SERVER": server,
        "ROS_STATIC_PEERS": "10.77.0.2",
        "ROS_LOCALHOST_ONLY": "1",
    }


def get_default_environment():
    loopback_names = dds.get_loopback_dds_environment()
    return {name: value for name, value in os.environ.items() if name not in loopback_names}


def count_publishers(host, topic, timeout_s):
    """Count the publishers that a program with default DDS settings discovers from `host`."""
    script = f"""
import rclpy, time
rclpy.init()
node = rclpy.create_node("observer")
deadline = time.monotonic() + {timeout_s}
while time.monotonic() < deadline and not node.count_publishers({topic!r}):
    time.sleep(0.05)
print(node.count_publishers({topic!r}))
"""
    command = [*host, sys.executable, "-c", script]
    return int(subprocess.check_output(command, env=get_default_environment(), timeout=200))


def observe_publisher(hosts, command, topic, remote_timeout_s, **options):
    """Run `command` on the first host, and return its publisher count as seen from each host."""
    with subprocess.Popen([*hosts[0], *command], **options) as process:
        try:
            local_count = 0
            for _ in range(15):
                if not local_count and process.poll() is None:
                    local_count = count_publishers(hosts[0], topic, 10)
            return local_count, count_publishers(hosts[1], topic, remote_timeout_s)
        finally:
            process.terminate()


def test_no_file_or_variable_exposes_a_node(two_hosts, site_environment, tmp_path):
    command = [*PROGRAM, "node", "camera"]
    counts = observe_publisher(
        two_hosts, command, "/endoscope/rect/image", 3, env=site_environment, cwd=tmp_path
    )
    assert counts == (1, 0)


def test_the_network_option_exposes_a_node(two_hosts):
    command = [*PROGRAM, "node", "camera", "--network"]
    environment = get_default_environment()
    counts = observe_publisher(two_hosts, command, "/endoscope/rect/image", 60, env=environment)
    assert counts == (1, 1)


def test_env_confines_a_driver_or_bag_player(two_hosts, site_environment, tmp_path):
    driver = """
import rclpy, sensor_msgs.msg, signal, time
rclpy.init()
signal.signal(signal.SIGTERM, signal.SIG_DFL)
node = rclpy.create_node("driver")
publisher = node.create_publisher(sensor_msgs.msg.Image, "/image_raw", 1)
time.sleep(300)
"""
    command = [*PROGRAM, "env", sys.executable, "-c", driver]
    counts = observe_publisher(
        two_hosts, command, "/image_raw", 3, env=site_environment, cwd=tmp_path
    )
    assert counts == (1, 0)


def test_a_profile_that_dds_cannot_load_is_an_error(two_hosts):
    script = """
import rclpy
from endo_nav.nodes.bringup import dds
dds.confine_environment()
rclpy.init()
with dds.confine_participant("<profiles"):
    node = rclpy.create_node("probe")
"""
    command = [*two_hosts[0], sys.executable, "-c", script]
    process = subprocess.run(command, capture_output=True, text=True, timeout=200)
    assert process.returncode and "DDS opened a socket on" in process.stderr


@pytest.mark.parametrize("implementation", ["rmw_cyclonedds_cpp", "rmw_zenoh_cpp"])
def test_another_rmw_implementation_is_refused_by_name(monkeypatch, implementation):
    monkeypatch.setenv("RMW_IMPLEMENTATION", implementation)
    with pytest.raises(InputError, match=f"RMW_IMPLEMENTATION={implementation}.*--network"):
        dds.confine_environment()


def test_a_missing_profile_is_an_error():
    with pytest.raises(EndoNavError, match="cannot read the DDS profile"):
        dds.get_loopback_dds_environment(Path("/nonexistent/loopback.xml"))


@pytest.mark.parametrize(
    ("max_buffer_bytes", "transports"),
    [(212992, ["shared_memory", "loopback"]), (4194304, ["loopback"])],
)
def test_raw_video_uses_udp_only_if_the_kernel_can_buffer_a_frame(
    monkeypatch, tmp_path, max_buffer_bytes, transports
):
    (tmp_path / "rmem_max").write_text(f"{max_buffer_bytes}\n")
    monkeypatch.setattr(dds, "_MAX_RECEIVE_BUFFER_PATH", tmp_path / "rmem_max")
    _, participant = dds.build_node_profile(receives_raw_video=True, segment_mb=1).split(
        "<userTransports>"
    )
    assert re.findall(r"<transport_id>(\w+)", participant) == transports
