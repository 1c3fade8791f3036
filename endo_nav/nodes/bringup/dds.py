"""Confinement of DDS to this host.

`ROS_AUTOMATIC_DISCOVERY_RANGE=LOCALHOST` is not enough: rmw_fastrtps then adds a UDP transport on
every interface. A Fast DDS profile restricts the transports instead. Fast DDS falls back to its
defaults if it cannot load a profile, so a node also checks the sockets that DDS has opened.
"""

import os
import re
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from ipaddress import ip_address
from pathlib import Path

import psutil

from endo_nav.runtime.errors import EndoNavError, InputError

PROFILE_PATH = Path(__file__).with_name("loopback.xml")
_RMW_IMPLEMENTATIONS = ("rmw_fastrtps_cpp", "rmw_fastrtps_dynamic_cpp")
_MAX_RECEIVE_BUFFER_PATH = Path("/proc/sys/net/core/rmem_max")
_MIN_RECEIVE_BUFFER_BYTES = 4 * 2**20  # the kernel doubles it, which holds one raw 1080p frame

# Each of these adds a transport or a peer, or replaces the profile. Empty is the same as unset.
_CLEARED_VARIABLES = (
    "ROS_LOCALHOST_ONLY",  # selects the LOCALHOST range
    "ROS_STATIC_PEERS",
    "ROS_DISCOVERY_SERVER",  # a TCP or IPv6 address adds that transport
    "ROS_SUPER_CLIENT",
    "ROS2_EASY_MODE",  # Fast DDS 3
    "FASTDDS_ENVIRONMENT_FILE",  # its entries override the process's variables
    "FASTDDS_BUILTIN_TRANSPORTS",
    "FASTDDS_STATISTICS",
    "RMW_FASTRTPS_USE_QOS_FROM_XML",
)


def get_loopback_dds_environment(profile_path: Path = PROFILE_PATH) -> dict[str, str]:
    """Return the environment variables that confine a ROS 2 process to this host."""
    if not os.access(profile_path, os.R_OK):
        raise EndoNavError(f"cannot read the DDS profile {profile_path}: reinstall endo_nav")
    return dict.fromkeys(_CLEARED_VARIABLES, "") | {
        "RMW_IMPLEMENTATION": _RMW_IMPLEMENTATIONS[0],
        "ROS_AUTOMATIC_DISCOVERY_RANGE": "SUBNET",  # leaves the profile's transports unchanged
        "FASTRTPS_DEFAULT_PROFILES_FILE": str(profile_path),
        "FASTDDS_DEFAULT_PROFILES_FILE": str(profile_path),
        "SKIP_DEFAULT_XML_FILE": "1",  # DEFAULT_FASTRTPS_PROFILES.xml in the working directory
    }


def confine_environment() -> None:
    """Apply the loopback environment to this process. Call it before importing rclpy.

    Another RMW implementation is refused, not replaced: the user's driver and tools would go on
    using it, unconfined and unable to reach the nodes.
    """
    implementation = os.environ.get("RMW_IMPLEMENTATION", "")
    if implementation and implementation not in _RMW_IMPLEMENTATIONS:
        raise InputError(
            f"RMW_IMPLEMENTATION={implementation} cannot be confined to this host: set it to "
            f"{_RMW_IMPLEMENTATIONS[0]}, or pass --network to let other hosts see the video"
        )
    os.environ.update(get_loopback_dds_environment())


def build_node_profile(receives_raw_video: bool, segment_mb: int) -> str:
    """Derive a node's profile from the shipped one. Its shared memory is resident from the start.

    A driver with default DDS settings has too little shared memory for one raw frame. A node that
    receives raw video therefore offers only UDP, if the kernel can buffer a whole frame.
    """
    profile = PROFILE_PATH.read_text()
    max_buffer_bytes = int(_MAX_RECEIVE_BUFFER_PATH.read_text())
    if receives_raw_video and max_buffer_bytes >= _MIN_RECEIVE_BUFFER_BYTES:
        return re.sub(r"(?<=<userTransports>)\s*<transport_id>shared_memory<.*", "", profile)
    return re.sub(r"(?<=<segment_size>)\d+", str(segment_mb * 2**20), profile)


def _get_socket_addresses() -> set[tuple[str, int]]:
    return {(each.laddr.ip, each.laddr.port) for each in psutil.Process().net_connections("inet")}


@contextmanager
def confine_participant(profile: str) -> Iterator[None]:
    """Load `profile` into the DDS participant that the block creates, and verify the result.

    Raises EndoNavError if the block has opened a socket that another host could reach.
    """
    earlier_addresses = _get_socket_addresses()
    with tempfile.NamedTemporaryFile("w", prefix="endo_nav_", suffix=".xml") as profile_file:
        profile_file.write(profile)
        profile_file.flush()
        os.environ.update(get_loopback_dds_environment(Path(profile_file.name)))
        try:
            yield
        finally:
            os.environ.update(get_loopback_dds_environment())
    for host, port in sorted(_get_socket_addresses() - earlier_addresses):
        # The discovery socket is bound to its multicast group, which it joins on loopback only.
        if not (ip_address(host).is_loopback or ip_address(host).is_multicast):
            raise EndoNavError(
                f"DDS opened a socket on {host}:{port} although {PROFILE_PATH} allows only "
                "127.0.0.1: pass --network to let other hosts see the video"
            )
