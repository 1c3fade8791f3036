"""The ROS graph with a camera driver, a bag player, overload, a lossy network and a long run.

Needs root: it runs in network namespaces of its own, so that no DDS traffic leaves them.
"""

import fcntl
import os
import queue
import struct
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import islice, pairwise
from pathlib import Path
from typing import Any, NamedTuple

# Restart in a new network namespace, before any library loads. exec keeps the process ID.
if os.environ.get("ENDO_NAV_ISOLATED_PID") != str(os.getpid()):
    os.environ["ENDO_NAV_ISOLATED_PID"] = str(os.getpid())
    shell = ["sh", "-c", 'ip link set lo up; exec "$@"', "-"]
    os.execvp("unshare", ["unshare", "--net", *shell, sys.executable, *sys.argv])

from common import (  # isort: skip
    DATA_DIRECTORY,
    IS_QUICK,
    LONG_RUN_MINUTES,
    PROGRAM,
    WORK_DIRECTORY,
    count_tool_stamps,
    get_input_arguments,
    limit_cases,
    print_metrics,
    read_summary,
    run_cli,
    run_parts,
    score_run,
    simulate_recording,
)

import av
import numpy as np
import psutil
import rclpy
from diagnostic_msgs.msg import DiagnosticArray
from rclpy.qos import QoSProfile, ReliabilityPolicy
from rclpy.serialization import serialize_message
from sensor_msgs.msg import Image

from endo_nav.evaluation.trajectory_metrics import evaluate_run
from endo_nav.geometry.frames import SECOND_NS
from endo_nav.io.trajectory import read_trajectory
from endo_nav.nodes.transport.conversions import make_image_message
from endo_nav.nodes.transport.records import decode_status_values
from endo_nav.runtime.process import measure_memory_mb
from endo_nav.simulation.motion import FPS

IMAGE_TOPIC = "/scope/image_raw"
FIRST_STAMP_NS = 10**18
WHOLE_DIRECTORY = WORK_DIRECTORY / "whole"
UNPRIVILEGED_PREFIX = ("setpriv", "--bounding-set=-sys_nice", "--inh-caps=-sys_nice")
TUNSETIFF = 0x400454CA
IFF_TAP_NO_PI = 0x1002


def simulate_phantom(duration_s: int = 2 if IS_QUICK else 12) -> Path:
    return simulate_recording("--seed", 4, "--height", 324, "--seconds", duration_s)


def read_image_messages(video: Path, max_count: int | None = None) -> list[bytes]:
    """Return the video's frames as serialized sensor_msgs/Image messages."""
    with av.open(video) as container:
        return [
            serialize_message(make_image_message(0, frame.to_ndarray(format="rgb24")))
            for frame in islice(container.decode(video=0), max_count)
        ]


def replace_stamp(message: bytes, stamp_ns: int) -> bytes:
    """Replace the header's stamp, which follows the 4-byte CDR encapsulation header."""
    stamp = struct.pack("<iI", *divmod(stamp_ns, SECOND_NS))
    return b"".join([message[:4], stamp, memoryview(message)[12:]])


class StateRecord(NamedTuple):
    arrival_time_s: float
    is_tracking: bool


class CameraDriver:
    """A ROS node with default DDS settings, which publishes images and records the state."""

    def __init__(self, reliability: ReliabilityPolicy = ReliabilityPolicy.RELIABLE) -> None:
        self.node = rclpy.create_node("camera_driver")
        self.states: list[StateRecord] = []
        self.summary: dict[str, Any] = {}  # Of the last launch_graph.
        qos = QoSProfile(depth=5, reliability=reliability)
        self._publisher = self.node.create_publisher(Image, IMAGE_TOPIC, qos)
        self.node.create_subscription(DiagnosticArray, "/endo_nav/state", self._record_state, 100)

    def _record_state(self, message: DiagnosticArray) -> None:
        is_tracking = decode_status_values(message.status[0])["state"] == "tracking"
        self.states.append(StateRecord(time.monotonic(), is_tracking))

    def spin_until(self, deadline_s: float) -> None:
        while (remaining_s := deadline_s - time.monotonic()) > 0:
            rclpy.spin_once(self.node, timeout_sec=remaining_s)

    def spin_for(self, duration_s: float) -> None:
        self.spin_until(time.monotonic() + duration_s)

    def publish_images(
        self,
        messages: Sequence[bytes],
        rate_hz: float = FPS,
        first_stamp_ns: int = FIRST_STAMP_NS,
        stamp_rate_hz: int = FPS,
    ) -> None:
        """Publish at rate_hz, with stamps that advance at stamp_rate_hz."""
        start_s = time.monotonic()
        for index, message in enumerate(messages):
            stamped_message = replace_stamp(
                message, first_stamp_ns + index * SECOND_NS // stamp_rate_hz
            )
            self.spin_until(start_s + index / rate_hz)
            self._publisher.publish(stamped_message)

    def count_tracked_frames(self, start_s: float = 0, end_s: float = np.inf) -> int:
        return sum(
            state.is_tracking for state in self.states if start_s < state.arrival_time_s < end_s
        )

    @contextmanager
    def launch_graph(self, recording: Path, *arguments: object) -> Iterator[psutil.Process]:
        """Run `endo-nav launch` on this driver's topic, with the calibration of recording."""
        output_directory = Path(tempfile.mkdtemp(dir=WORK_DIRECTORY))
        camera = recording / "camera.yaml"
        command = [*PROGRAM, "launch", IMAGE_TOPIC, "--camera", camera, "--out", output_directory]
        with run_in_background([*command, *arguments]) as process:
            while not (self.states and self._publisher.get_subscription_count()):
                check_running(process)
                self.spin_for(0.2)
            self.spin_for(2)
            yield psutil.Process(process.pid)
            self.spin_for(0.5)
        self.node.destroy_node()
        self.summary = read_summary(output_directory)


@contextmanager
def run_in_background(
    command: Sequence[Any], stdout: Any = subprocess.DEVNULL
) -> Iterator[subprocess.Popen[bytes]]:
    """Start command, and terminate it on exit."""
    with subprocess.Popen(command, stdout=stdout) as process:
        try:
            yield process
        finally:
            process.terminate()


def check_running(process: subprocess.Popen[bytes]) -> None:
    if process.poll() is not None:
        raise subprocess.CalledProcessError(process.returncode, process.args)


@contextmanager
def run_viewer() -> Iterator[dict[str, float]]:
    """Yields a dict, which on exit gets the display's rate while the scope had poses."""
    metrics: dict[str, float] = {}
    command = [sys.executable, Path(__file__).with_name("viewer.py")]
    with tempfile.TemporaryFile("w+") as log, run_in_background(command, log) as process:
        time.sleep(1)  # Until it has loaded its libraries.
        start_s = time.time()
        yield metrics
        check_running(process)
        log.seek(0)
        arrivals = [line.split() for line in log]
    scope_times_s, display_times_s = (
        np.array([float(time_s) for name, time_s in arrivals if name == topic])
        for topic in ("scope", "display")
    )
    first_s, last_s = scope_times_s[[0, -1]]
    image_count = np.count_nonzero((display_times_s > first_s) & (display_times_s < last_s))
    metrics |= {"first_pose_s": first_s - start_s, "display_fps": image_count / (last_s - first_s)}


def measure_graph_memory_mb(graph: psutil.Process) -> int:
    return round(sum(map(measure_memory_mb, [graph, *graph.children()])))


def score_tools(output_directory: Path, phantom: Path) -> dict[str, Any]:
    """Return a run's errors against the simulation, and its tool rate."""
    duration_s = len(read_trajectory(phantom / "reference.tum")[0]) / FPS
    metrics = evaluate_run(output_directory, phantom)
    keys = ("live_registered", "pointer_in_ct", "pointer_tip_error_mm")
    tools_fps = count_tool_stamps(output_directory) / duration_s
    return {"tools_fps": tools_fps} | {key: metrics.get(key) for key in keys}


def launch_with_viewer(*arguments: object, prefix: Sequence[str] = ()) -> dict[str, Any]:
    """Run `endo-nav launch` into WHOLE_DIRECTORY, and return its figures and the viewer's."""
    with run_viewer() as viewer_metrics:
        run_cli("launch", *arguments, "--out", WHOLE_DIRECTORY, prefix=prefix)
    keys = ("frames", "frames_tracked", "fps", "latency_ms", "peak_memory_mb")
    return read_summary(WHOLE_DIRECTORY, *keys) | viewer_metrics


def measure_whole_graph() -> None:
    """Run the phantom with its CT and a viewer, with and without real-time privileges."""
    phantom = DATA_DIRECTORY / "phantom"
    arguments = (*get_input_arguments(phantom), "--ct", phantom / "ct.nrrd")
    for label, prefix in limit_cases((("whole", ()), ("unprivileged", UNPRIVILEGED_PREFIX))):
        metrics = launch_with_viewer(*arguments, prefix=prefix)
        live_tre_mm = score_run("ct", "phantom", WHOLE_DIRECTORY).get("live_tre_mm")
        print_metrics(label, **metrics, live_tre_mm=live_tre_mm)


def measure_graph_with_rig() -> None:
    """Run the demo's recording, which has two rig cameras and two tools, with a viewer."""
    phantom = simulate_recording("--seed", 4, "--cameras", 2)
    arguments = (*get_input_arguments(phantom), "--ct", phantom / "ct.nrrd")
    # The first run may compile the tools' kernels, and keep the memory that this took.
    for _ in limit_cases(range(2)):
        metrics = launch_with_viewer(*arguments, "--rig", phantom / "rig/rig.yaml")
        print_metrics("with tools", **metrics, **score_tools(WHOLE_DIRECTORY, phantom))


def measure_camera_driver() -> None:
    """Publish raw 1080p at 30 Hz, with each reliability policy."""
    sinus = DATA_DIRECTORY / "sinus"
    messages = read_image_messages(sinus / "video.mp4", 30 if IS_QUICK else 330)
    for reliability in limit_cases((ReliabilityPolicy.RELIABLE, ReliabilityPolicy.BEST_EFFORT)):
        driver = CameraDriver(reliability)
        with driver.launch_graph(sinus):
            driver.publish_images(messages)
        print_metrics(
            reliability.name.lower(),
            tracked_ratio=driver.count_tracked_frames() / len(messages),
            **driver.summary["latency_ms"],
        )


def measure_bag_player() -> None:
    """Publish as a bag player does when it is paused, slowed to half speed and looped."""
    messages = read_image_messages(simulate_phantom() / "video.mp4", 180)
    half_count = len(messages) // 2
    phases = ((0, half_count, FPS), (0, 0, FPS), (half_count, None, FPS / 2), (0, None, FPS))
    start_times_s = []
    driver = CameraDriver()
    with driver.launch_graph(simulate_phantom(), "--use-sim-time"):
        for start, stop, rate_hz in phases:
            start_times_s.append(time.monotonic())
            first_stamp_ns = FIRST_STAMP_NS + start * SECOND_NS // FPS
            driver.publish_images(messages[start:stop], rate_hz, first_stamp_ns)
            driver.spin_for(2 if start == stop else 0.1)
    played_count, paused_count, slowed_count, looped_count = (
        driver.count_tracked_frames(*interval) for interval in pairwise([*start_times_s, np.inf])
    )
    print_metrics(
        "player",
        played_ratio=played_count / half_count,
        poses_while_paused=paused_count,
        slowed_ratio=slowed_count / half_count,
        looped_ratio=looped_count / len(messages),
        maps=driver.summary["maps"],
    )


def measure_overload() -> None:
    """Publish for 30 s at 300 Hz, over three times the rate that two cores can track."""
    messages = read_image_messages(simulate_phantom() / "video.mp4")
    rate_hz = 300
    # Each image is repeated, so that the scope moves at its real speed.
    forward = np.repeat(np.arange(len(messages)), rate_hz // FPS)
    indices = np.r_[forward, forward[::-1], forward[: len(forward) // 2]]
    driver = CameraDriver(ReliabilityPolicy.BEST_EFFORT)
    with driver.launch_graph(simulate_phantom()) as graph:
        published_count = 0
        for part in np.array_split(indices, 3):
            first_stamp_ns = FIRST_STAMP_NS + published_count * SECOND_NS // rate_hz
            part_messages = [messages[index] for index in part]
            driver.publish_images(part_messages, rate_hz, first_stamp_ns, rate_hz)
            published_count += len(part)
            print_metrics(
                "overload",
                time_s=published_count / rate_hz,
                memory_mb=measure_graph_memory_mb(graph),
            )
    counts = {key: driver.summary[key] for key in ("frames", "frames_dropped", "frames_tracked")}
    print_metrics("overload", **counts, **driver.summary["latency_ms"])


def measure_long_run() -> None:
    """Insert and withdraw for an hour, with a CT and a viewer, and 2 s outside after each visit."""
    phantom = simulate_phantom()
    insertion = read_image_messages(phantom / "video.mp4", 270)
    visit = insertion + insertion[-2::-1]
    black_image = serialize_message(make_image_message(0, np.zeros((324, 432, 3), np.uint8)))
    visits_per_minute = 1 if IS_QUICK else 3
    messages = [*visit, *[black_image] * 61] * visits_per_minute
    driver = CameraDriver()
    with run_viewer(), driver.launch_graph(phantom, "--ct", phantom / "ct.nrrd") as graph:
        for minute in range(LONG_RUN_MINUTES):
            driver.states.clear()
            driver.publish_images(messages, FPS, FIRST_STAMP_NS + minute * 60 * SECOND_NS)
            print_metrics(
                "hour",
                minute=minute + 1,
                tracked_ratio=driver.count_tracked_frames() / (visits_per_minute * len(visit)),
                memory_mb=measure_graph_memory_mb(graph),
                thread_count=sum(child.num_threads() for child in graph.children()),
            )
    counts = {key: driver.summary[key] for key in ("keyframes", "maps")}
    print_metrics("hour", **counts, **driver.summary["latency_ms"])


def forward_packets(
    source: int, destination: int, is_delivered: Callable[[], bool], delay_s: float
) -> None:
    """Copy packets between two TAP file descriptors, with loss and delay, until source fails."""
    packets: queue.SimpleQueue[tuple[float, bytes]] = queue.SimpleQueue()

    def deliver_packets() -> None:
        while True:
            due_time_s, packet = packets.get()
            time.sleep(max(due_time_s - time.monotonic(), 0))
            with suppress(OSError):
                os.write(destination, packet)

    threading.Thread(target=deliver_packets, daemon=True).start()
    with suppress(OSError):
        while packet := os.read(source, 2048):
            if is_delivered():
                packets.put((time.monotonic() + delay_s, packet))


@contextmanager
def create_second_host(is_delivered: Callable[[], bool], delay_s: float) -> Iterator[list[str]]:
    """Link a second network namespace through this process. Yields its command prefix."""
    descriptors = [os.open("/dev/net/tun", os.O_RDWR) for _ in range(2)]
    for descriptor, name in zip(descriptors, (b"tap0", b"tap1"), strict=True):
        fcntl.ioctl(descriptor, TUNSETIFF, struct.pack("16sH", name, IFF_TAP_NO_PI))
    with run_in_background(["unshare", "--net", "sleep", "600"]) as host:
        time.sleep(0.3)  # Until unshare has created the namespace.
        prefix = ["nsenter", "--target", str(host.pid), "--net"]
        local_setup = (
            f"ip link set tap1 netns {host.pid}; "
            "ip addr add 10.77.0.1/24 dev tap0; ip link set tap0 up"
        )
        remote_setup = "ip link set lo up; ip addr add 10.77.0.2/24 dev tap1; ip link set tap1 up"
        subprocess.run(["sh", "-ec", local_setup], check=True)
        subprocess.run([*prefix, "sh", "-ec", remote_setup], check=True)
        for source, destination in (descriptors, descriptors[::-1]):
            arguments = (source, destination, is_delivered, delay_s)
            threading.Thread(target=forward_packets, args=arguments, daemon=True).start()
        try:
            yield prefix
        finally:
            subprocess.run(["ip", "link", "delete", "tap0"], check=True)


def measure_two_hosts() -> None:
    """Run the camera node on a second host: 10 ms of delay, 0.5% packet loss and a 1 s outage."""
    rng = np.random.default_rng(0)
    outage_event = threading.Event()
    phantom = simulate_phantom(12)
    output_directory = WORK_DIRECTORY / "hosts"
    parameters = {
        "input": phantom / "video.mp4",
        "camera": phantom / "camera.yaml",
        "out": output_directory,
        "compressed": "true",
    }
    ros_arguments = ["--network", "--ros-args"]
    for name, value in parameters.items():
        ros_arguments += ["-p", f"{name}:={value}"]
    connected_s = 9

    def is_delivered() -> bool:
        return not outage_event.is_set() and rng.random() > 0.005

    with (
        create_second_host(is_delivered, delay_s=0.01) as remote_prefix,
        run_in_background([*PROGRAM, "node", "mapping", *ros_arguments]) as mapping_node,
        run_in_background([*PROGRAM, "node", "depth", *ros_arguments]),
        run_in_background([*remote_prefix, *PROGRAM, "node", "camera", *ros_arguments]),
    ):
        listener = CameraDriver()
        while not listener.count_tracked_frames():
            check_running(mapping_node)
            listener.spin_for(0.1)
        start_s = time.monotonic()
        outage_start_s = start_s + connected_s
        outage_end_s = outage_start_s + 1
        listener.spin_until(outage_start_s)
        outage_event.set()
        listener.spin_until(outage_end_s)
        outage_event.clear()
        while mapping_node.poll() is None and time.monotonic() < start_s + 40:
            listener.spin_for(0.1)
        listener.node.destroy_node()
    recovery_times_s = [
        state.arrival_time_s - outage_end_s
        for state in listener.states
        if state.is_tracking and state.arrival_time_s > outage_end_s
    ]
    print_metrics(
        "hosts",
        tracked_ratio=listener.count_tracked_frames(start_s, outage_start_s) / (connected_s * FPS),
        poses_in_outage=listener.count_tracked_frames(outage_start_s + 0.25, outage_end_s),
        recovery_s=min(recovery_times_s, default=np.inf),
    )
    print_metrics(
        "hosts",
        error_pct=evaluate_run(output_directory, phantom)["final_error_pct_of_path"],
        **read_summary(output_directory)["latency_ms"],
    )


def measure_tool_tips() -> None:
    """Measure the whole chain: scope, CT, rig, and the pointer's tip in a moving head."""
    for seed, camera_count in limit_cases(((4, 2), (5, 2), (6, 3))):
        output_directory = WORK_DIRECTORY / f"tips_{seed}"
        run_cli("demo", "--out", output_directory, "--seed", seed, "--cameras", camera_count)
        print_metrics(
            "tips",
            seed=seed,
            camera_count=camera_count,
            **read_summary(output_directory, "fps", "peak_memory_mb"),
            **score_tools(output_directory, output_directory / "phantom"),
        )


if __name__ == "__main__":
    rclpy.init()
    run_parts(
        {
            "whole": measure_whole_graph,
            "rig": measure_graph_with_rig,
            "driver": measure_camera_driver,
            "player": measure_bag_player,
            "overload": measure_overload,
            "tips": measure_tool_tips,
            "hosts": measure_two_hosts,
            "hour": measure_long_run,
        }
    )
