"""The real nodes as separate processes, observed by a plain rclpy node.

Inputs advance only after the graph has answered, so that no test depends on the host's speed.
"""

import json
import signal
import socket
import time
from contextlib import suppress
from itertools import count

import av
import numpy as np
import psutil
import pytest
from diagnostic_msgs.msg import DiagnosticArray, DiagnosticStatus
from geometry_msgs.msg import PoseWithCovarianceStamped
from rclpy.qos import qos_profile_sensor_data
from sensor_msgs.msg import CameraInfo, Image, PointCloud2
from tf2_msgs.msg import TFMessage

from endo_nav.evaluation.trajectory_metrics import evaluate_run
from endo_nav.geometry.frames import Frame
from endo_nav.geometry.transforms import transform_points
from endo_nav.guidance.events import read_events
from endo_nav.guidance.status import StatusLevel
from endo_nav.ingest.messages import get_stamp_ns
from endo_nav.io.calibration import read_calibration
from endo_nav.nodes.transport import conversions
from endo_nav.nodes.transport.frame_topics import FramePacket, FramePublisher
from endo_nav.nodes.transport.records import (
    STATE_TOPIC,
    TOOL_STATE_TOPIC,
    ScopeState,
    ToolState,
    decode_status_values,
    make_status_array,
)
from endo_nav.nodes.transport.tool_topics import encode_tool_state
from endo_nav.pipeline.offline import run
from endo_nav.visualization.panels import LEVEL_COLORS

FRAME_INTERVAL_NS = 10**9 // 30
BLACK_FRAME = -1
SLOW_HOST_SETTINGS = [
    f"--set={assignment}"
    for assignment in (
        "guidance.max_pose_age_s=1",
        "nodes.input_timeout_s=1",
        "nodes.depth_timeout_s=5",
    )
]
MESSAGE_TYPES = {
    "Image": "sensor_msgs/msg/Image",
    "MarkerArray": "visualization_msgs/msg/MarkerArray",
    "Path": "nav_msgs/msg/Path",
    "PointCloud2": "sensor_msgs/msg/PointCloud2",
    "PoseWithCovariance": "geometry_msgs/msg/PoseWithCovarianceStamped",
}


def decode_values(message):
    return decode_status_values(message.status[0])


def has_ct_pose(state):
    return "T_ct_camera" in state


def shows_level(rviz, level):
    """Check the color of the banner in the newest navigation display."""
    message = rviz.pop_image("Navigation")
    if message is None:
        return False
    assert (message.width, message.height) == (1920, 1080)
    return tuple(conversions.decode_image(message)[4, -5]) == tuple(LEVEL_COLORS[level])


def assert_error_is_predicted(state, T_ct_camera):
    """A live map depends on timing, so its error varies. Its prediction must always hold."""
    error_mm = 1000 * np.linalg.norm(
        (state["T_ct_camera"] - T_ct_camera) @ (0, 0, state["depth"], 1)
    )
    assert error_mm < 2 and error_mm < 3 * state["predicted_tre_mm"]


def kill_node(listener, name):
    """Kill a node, and wait until the launcher has started it again."""

    def find_processes():
        processes = []
        for child in psutil.Process(listener.process.pid).children():
            with suppress(psutil.Error):
                if name in " ".join(child.cmdline()).split():
                    processes.append(child)
        return processes

    (process,) = find_processes()
    process.kill()
    listener.wait_until(lambda: find_processes() not in ([], [process]))


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


class IgtlClient:
    """Stands in for 3D Slicer."""

    def __init__(self, port):
        self._address = ("127.0.0.1", port)

    def receive_bytes(self):
        """Connect, and return what the server sends for one frame."""
        content = b""
        with socket.create_connection(self._address, timeout=60) as connection:
            while content.count(b"Status") < 2 and (part := connection.recv(2**20)):
                content += part
        return content


class CameraDriver:
    """Another program's camera. It sends a frame when the previous one has been answered."""

    def __init__(self, listener, phantom, namespace=""):
        self._listener = listener
        with av.open(phantom / "video.mp4") as video:
            self._frames = [frame.to_ndarray(format="rgb24") for frame in video.decode()]
        self._frames.append(np.zeros_like(self._frames[0]))
        self._publishers = [
            listener.node.create_publisher(
                kind, f"{namespace}/scope/{name}", qos_profile_sensor_data
            )
            for kind, name in ((CameraInfo, "camera_info"), (Image, "image_raw"))
        ]
        self.camera_info = conversions.make_camera_info(
            0, read_calibration(phantom / "camera.yaml")
        )
        self.stamp_ns = 10**18
        self.byte_count = None  # truncates each image
        self.frame_indices = {}  # by stamp
        self.states = {}  # the first one of each stamp
        self.latest_state = None
        listener.node.create_subscription(
            DiagnosticArray, f"{namespace}/endo_nav/state", self._store_state, 300
        )

    def _store_state(self, message):
        self.latest_state = decode_values(message)
        self.states.setdefault(get_stamp_ns(message), self.latest_state)

    def send_frame(self, index):
        """Send frame `index` until the graph answers, and return that state."""
        for _ in range(150):
            self.stamp_ns += FRAME_INTERVAL_NS
            self.frame_indices[self.stamp_ns] = index
            self.states.pop(self.stamp_ns, None)
            image = conversions.make_image_message(self.stamp_ns, self._frames[index])
            image.data = image.data[: self.byte_count]
            for publisher, message in zip(self._publishers, (self.camera_info, image), strict=True):
                publisher.publish(message)
            start_time_s = time.monotonic()
            self._listener.wait_until(
                lambda start_time_s=start_time_s: (
                    time.monotonic() - start_time_s > (0.034 if self.stamp_ns in self.states else 1)
                )
            )
            if self.stamp_ns in self.states:
                return self.states[self.stamp_ns]
        raise AssertionError("the graph did not answer")

    def play_until(self, condition, first=100, last=120):
        """Move back and forth between two frames until a state satisfies `condition`."""
        indices = [*range(last, first, -1), *range(first, last)]
        previous_index = self.frame_indices.get(self.stamp_ns)
        offset = indices.index(previous_index) + 1 if previous_index in indices else 0
        for step in range(1500):
            if condition(state := self.send_frame(indices[(step + offset) % len(indices)])):
                return state
        raise AssertionError("the condition was never met")


def check_transforms(listener, driver, poses):
    """Check TF and both pose topics against the state and the truth. Return T_ct_map."""
    tf_messages = listener.collect_messages(TFMessage, "/tf")
    ct_poses = listener.collect_messages(PoseWithCovarianceStamped, "/or1/endo_nav/ct_pose")
    driver.play_until(lambda state: has_ct_pose(state) and ct_poses and tf_messages)
    stamp_ns = driver.stamp_ns
    listener.wait_until(
        lambda: (
            get_stamp_ns(tf_messages[-1].transforms[0]) == get_stamp_ns(ct_poses[-1]) == stamp_ns
        )
    )
    state = driver.states[stamp_ns]
    links = {
        (link.header.frame_id, link.child_frame_id): conversions.decode_pose(link.transform)
        for link in tf_messages[-1].transforms
    }
    T_ct_map = links["or1/ct", "or1/map"]
    T_ct_camera = T_ct_map @ links["or1/map", "or1/endoscope_optical"]
    assert np.allclose(T_ct_camera, state["T_ct_camera"], atol=1e-6)
    assert np.allclose(T_ct_camera, conversions.decode_pose(ct_poses[-1].pose.pose), atol=1e-6)
    position_variance = np.trace(ct_poses[-1].pose.covariance.reshape(6, 6)[:3, :3])
    assert 1000 * np.sqrt(position_variance) == pytest.approx(state["predicted_tre_mm"], abs=1e-3)
    assert_error_is_predicted(state, poses[driver.frame_indices[stamp_ns]])
    return T_ct_map


def check_depth(listener, driver, phantom):
    topics = {"depth/relative": Image, "depth/camera_info": CameraInfo, "rect/image": Image}
    collections = [
        listener.collect_messages(kind, f"/or1/endoscope/{name}") for name, kind in topics.items()
    ]
    driver.play_until(lambda _: all(collections))
    depth_message, camera_info, image = (messages[-1] for messages in collections)
    for subscription in list(listener.node.subscriptions):
        if subscription.topic_name.startswith("/or1/endoscope"):
            listener.node.destroy_subscription(subscription)
    assert (image.width, image.encoding) == (384, "rgb8")
    assert get_stamp_ns(image) in driver.frame_indices
    headers = (image.header, depth_message.header, camera_info.header)
    assert {header.frame_id for header in headers} == {"or1/endoscope_optical"}
    depth = conversions.decode_depth_plane(depth_message)
    rays = conversions.decode_pinhole_camera(camera_info).make_ray_grid()[depth > 0]
    pixels = read_calibration(phantom / "camera.yaml").project_normalized_points(rays[:, :2])
    u, v = pixels.round().astype(int).T
    index = driver.frame_indices[get_stamp_ns(depth_message)]
    ratios = depth[depth > 0] / np.load(phantom / f"depth/{index:06d}.npz")["depth"][v, u]
    assert np.median(np.abs(ratios / np.median(ratios) - 1)) < 0.1


def check_surface(driver, rviz, anatomy, T_ct_map):
    """A late subscriber gets the whole surface, in metres and with the video's colors."""
    surface = rviz.enable_markers("Surface")
    driver.play_until(lambda _: surface.markers)
    rviz.disable_display("Surface")
    blocks = list(surface.markers.values())
    points = np.array([(p.x, p.y, p.z) for block in blocks for p in block.points[::30]])
    points_mm = 1000 * transform_points(T_ct_map, points)
    assert len(blocks) > 10 and np.ptp(points_mm[:, 1]) > 25
    assert np.median(np.abs(anatomy.interpolate_sdf_mm(points_mm))) < 0.4
    colors = np.array([(c.r, c.g) for block in blocks for c in block.colors[::30]])
    assert colors[:, 0].mean() > 1.2 * colors[:, 1].mean() and colors.std(axis=0).min() > 0.01


def check_layout_topics(listener, rviz):
    for name, display in rviz.displays.items():
        if "Topic" in display and not name.startswith("Tools"):
            topic = display["Topic"]
            (endpoint,) = listener.node.get_publishers_info_by_topic(f"/or1/{topic['Value']}")
            assert endpoint.topic_type == MESSAGE_TYPES[display["Class"].split("/")[1]]
            assert endpoint.qos_profile.reliability.name == "RELIABLE"
            is_latched = endpoint.qos_profile.durability.name == "TRANSIENT_LOCAL"
            assert is_latched or topic["Durability Policy"] == "Volatile"


def check_invalid_input(listener, driver, published_poses):
    listener.wait_until(lambda: driver.latest_state["reason"] == "no frames are arriving")
    assert driver.send_frame(BLACK_FRAME)["state"] == "lost"
    assert get_stamp_ns(published_poses[-1]) < driver.stamp_ns
    driver.byte_count = 99
    driver.play_until(lambda state: "bytes" in state["reason"])
    driver.byte_count = None
    driver.camera_info.height *= 2
    driver.play_until(lambda state: "calibration" in state["reason"])
    driver.camera_info.height //= 2
    driver.play_until(has_ct_pose)
    driver.stamp_ns -= 4 * 10**8 + 1
    driver.play_until(lambda state: "backward" in state["reason"])


def test_the_topics_agree_with_the_truth(tmp_path, listener, create_rviz, phantom, poses, anatomy):
    driver = CameraDriver(listener, phantom, "/or1")
    rviz = create_rviz("or1")
    ct_display = rviz.enable_markers("CT")
    scope_display = rviz.enable_markers("Scope tip")
    published_poses = listener.collect_messages(PoseWithCovarianceStamped, "/or1/endo_nav/pose")
    arguments = ["/or1/scope/image_raw", "--ct", phantom / "ct.nrrd", "--namespace", "or1"]
    with listener.run_program(
        "launch", *arguments, "--out", tmp_path, *SLOW_HOST_SETTINGS
    ) as graph:
        listener.wait_until(lambda: rviz.fixed_frame in rviz.frame_ids)  # before the first frame
        for index in range(120):
            driver.send_frame(index)
        T_ct_map = check_transforms(listener, driver, poses)
        assert np.linalg.eigvalsh(published_poses[-1].pose.covariance.reshape(6, 6)).min() > 0
        check_surface(driver, rviz, anatomy, T_ct_map)
        check_depth(listener, driver, phantom)
        check_layout_topics(listener, rviz)
        processes = [psutil.Process(graph.pid), *psutil.Process(graph.pid).children()]
        assert not any("ct.nrrd" in " ".join(each.cmdline()) for each in processes)

        paths = rviz.enable_path("Path")
        rviz.enable_image("Navigation")
        driver.play_until(lambda _: paths and scope_display.markers and ct_display.markers)
        assert paths[-1].header.frame_id == paths[-1].poses[0].header.frame_id == "or1/map"
        rviz.disable_display("Path")
        driver.play_until(lambda _: shows_level(rviz, StatusLevel.OK))
        listener.wait_until(lambda: shows_level(rviz, StatusLevel.ERROR))
        listener.wait_until(lambda: not scope_display.markers)
        rviz.disable_display("Navigation")
        listener.wait_until(
            lambda: not listener.node.count_subscribers("/or1/endoscope/field/image")
        )
        check_invalid_input(listener, driver, published_poses)

        clouds = listener.collect_messages(PointCloud2, "/or1/endo_nav/map/distance")
        driver.play_until(lambda _: clouds and clouds[-1].width and ct_display.markers)
        assert listener.call_service("/or1/endo_nav/clear_registration").success
        listener.wait_until(lambda: clouds[-1].width == 0 and not ct_display.markers)
        driver.play_until(lambda state: state["state"] == "tracking" and not state["metric"])
        assert all(frame_id.startswith("or1/") for frame_id in rviz.frame_ids)

        future = listener.start_call("/or1/endo_nav/save")
        driver.play_until(lambda _: future.done())
        assert future.result().success and (tmp_path / "mesh.ply").exists()
        assert listener.call_service("/or1/endo_nav/reset").success
        assert (tmp_path / "earlier/1/map.sqlite").exists()
        assert driver.send_frame(0)["state"] == "initialising"
        graph.send_signal(signal.SIGINT)
        assert graph.wait(120) == 3 and not any(each.is_running() for each in processes[1:])


def test_killed_nodes_restore_the_map_and_the_operator_input(tmp_path, listener, phantom, poses):
    driver = CameraDriver(listener, phantom)
    arguments = ["/scope/image_raw", "--ct", phantom / "ct.nrrd", "--out", tmp_path]
    with listener.run_program("launch", *arguments, *SLOW_HOST_SETTINGS) as graph:
        for index in range(149):
            driver.send_frame(index)
        for name in ("camera", "depth", "view"):
            kill_node(listener, name)
        driver.play_until(has_ct_pose, 128, 148)
        assert listener.call_service("endo_nav/save").success
        kill_node(listener, "mapping")
        state = driver.play_until(has_ct_pose, 60, 80)
        assert_error_is_predicted(state, poses[driver.frame_indices[driver.stamp_ns]])

        assert listener.call_service("endo_nav/clear_registration").success
        driver.play_until(lambda state: "cleared" in state["ct_reason"], 60, 80)
        kill_node(listener, "registration")
        registrations = listener.collect_messages(DiagnosticArray, "endo_nav/registration")
        driver.play_until(lambda _: len(registrations) > 2, 60, 80)
        assert all("cleared" in decode_values(each)["reason"] for each in registrations)
    assert graph.returncode == 3
    summary = json.loads((tmp_path / "summary.json").read_text())
    assert summary["frames_tracked"] > 140 and summary["restarts"] == 1
    assert "cleared" in summary["registration"]["reason"]
    assert not (tmp_path / "mesh_ct.ply").exists() and not (tmp_path / "earlier").exists()


def test_a_recording_plays_to_its_end_and_is_recorded(tmp_path, listener, phantom):
    """The frames are read as a 10 fps image sequence, which a slow host can follow."""
    image_directory = tmp_path / "images"
    image_directory.mkdir()
    with av.open(phantom / "video.mp4") as video:
        for index, frame in enumerate(video.decode()):
            frame.to_image().save(image_directory / f"{index:03d}.bmp")
    output_directory = tmp_path / "out"
    arguments = [image_directory, "--camera", phantom / "camera.yaml", "--set=folder_fps=10"]
    arguments += ["--out", output_directory, "--record", "--save-video", *SLOW_HOST_SETTINGS]
    with listener.run_program("launch", *arguments) as graph:
        assert graph.wait(300) == 0
    assert json.loads((output_directory / "summary.json").read_text())["frames"] == 150
    assert "tracking_started" in [
        each.event for each in read_events(output_directory / "events.csv")
    ]
    assert "frozen" not in (output_directory / "frames.csv").read_text()
    with av.open(output_directory / "overlay.mp4") as video:
        assert next(video.decode()).width == 1920
    run(output_directory / "recording/1", None, tmp_path / "replayed")
    for directory in (output_directory, tmp_path / "replayed"):
        rows = np.loadtxt(directory / "trajectory.tum")
        rows[:, 0] /= 3  # to the truth's 30 fps
        for name in ("trajectory.tum", "trajectory_live.tum"):
            np.savetxt(directory / name, rows)
        assert evaluate_run(directory, phantom)["final_error_pct_of_path"] < 0.9


def test_the_tools_node_publishes_tips_and_withdraws_them(tmp_path, listener, create_rviz, rig):
    poses = listener.collect_messages(PoseWithCovarianceStamped, "/endo_nav/tools/screwdriver/pose")
    states = listener.collect_messages(DiagnosticArray, TOOL_STATE_TOPIC)
    rviz = create_rviz()
    map_display = rviz.enable_markers("Tools")
    rig_text = (rig / "rig.yaml").read_text().replace("camera.yaml", str(rig / "camera.yaml"))
    images = {}
    for name in ("cam0", "cam1", "cam2"):
        publisher = listener.node.create_publisher(Image, f"/{name}/image_raw", 2)
        with av.open(rig / f"{name}.mp4") as video:
            images[publisher] = next(video.decode()).to_ndarray(format="rgb24")
        rig_text = rig_text.replace(f"{name}.mp4", f"/{name}/image_raw")
    (tmp_path / "rig.yaml").write_text(rig_text)
    stamps_ns = count(10**18, FRAME_INTERVAL_NS)

    def publish_until(condition):
        for _ in range(1500):
            stamp_ns = next(stamps_ns)
            for publisher, image in images.items():
                publisher.publish(conversions.make_image_message(stamp_ns, image))
            listener.spin_for(0.1)
            if condition():
                return
        raise AssertionError("the condition was never met")

    arguments = ["/scope/image_raw", "--rig", tmp_path / "rig.yaml", "--out", tmp_path / "out"]
    with listener.run_program("launch", *arguments, *SLOW_HOST_SETTINGS):
        publish_until(lambda: len(poses) > 20)
        kill_node(listener, "tools")
        restart_stamp_ns = next(stamps_ns)
        publish_until(lambda: get_stamp_ns(poses[-1]) > restart_stamp_ns)
        assert decode_values(states[-1]).keys() >= {"views", "roll_observed", "clock_offsets_ms"}
        assert not map_display.markers  # `rig` has no link to `map`
        rviz.fixed_frame = "rig"
        rig_display = rviz.enable_markers("Tools in the rig")
        publish_until(lambda: "screwdriver" in rig_display.namespaces)
        listener.wait_until(lambda: not rig_display.markers)
    expected_position = np.loadtxt(rig / "tools/screwdriver.tum")[0, 1:4]
    position = conversions.decode_pose(poses[-1].pose.pose)[:3, 3]
    assert np.linalg.norm(position - expected_position) < 0.001
    assert poses[-1].header.frame_id == "rig"
    stamps_s = np.loadtxt(tmp_path / "out/tools/screwdriver.tum")[:, 0]
    assert stamps_s[0] < restart_stamp_ns / 1e9 < stamps_s[-1]


def test_the_view_node_keeps_the_alert_of_a_lost_tool(tmp_path, listener, stage_node, create_rviz):
    (tmp_path / "targets.fcsv").write_text(
        "# CoordinateSystem = LPS\n1,50,0,0,0,0,0,1,1,1,0,ostium,,\n"
    )
    port = find_free_port()
    slicer = IgtlClient(port)
    rviz = create_rviz()
    frame_publisher = FramePublisher(stage_node)
    state_publisher = listener.node.create_publisher(DiagnosticArray, STATE_TOPIC, 10)
    tool_publisher = listener.node.create_publisher(DiagnosticArray, TOOL_STATE_TOPIC, 10)
    scope_state = ScopeState(
        state="tracking",
        reason="",
        map_name="map",
        is_metric=True,
        scale=1,
        frame_count=1,
        is_ready=True,
        T_ct_camera=np.eye(4),
        predicted_tre_mm=0.5,
    )
    T_ct_tip = np.eye(4)
    T_ct_tip[0, 3] = 0.049
    fields = {"reason": "", "view_count": 2, "roll_observed": True, "time_offsets_ms": {}}
    tracked_tool = ToolState(state="tracking", T_ct_tip=T_ct_tip, predicted_tre_mm=0.5, **fields)
    stamps_ns = count(1)

    def publish_until(tool_state, condition):
        def publish_and_check():
            stamp_ns = next(stamps_ns)
            frame_publisher.publish_frame(FramePacket(Frame.make_blank(stamp_ns, 128), 0, 0, 0))
            status = scope_state.encode_status("", DiagnosticStatus.OK, "")
            state_publisher.publish(make_status_array(stamp_ns, status))
            if tool_state is not None:
                status = encode_tool_state("drill", tool_state, "")
                tool_publisher.publish(make_status_array(stamp_ns, status))
            listener.spin_for(0.05)
            return condition()

        listener.wait_until(publish_and_check)

    parameters = [f"targets:={tmp_path / 'targets.fcsv'}", f"igtl_port:={port}"]
    parameters.append("guidance.max_pose_age_s:=1.0")
    arguments = [word for parameter in parameters for word in ("-p", parameter)]
    with listener.run_program("node", "view", "--ros-args", *arguments):
        rviz.enable_image("Navigation")
        publish_until(None, lambda: shows_level(rviz, StatusLevel.OK))
        publish_until(tracked_tool, lambda: b"drillToRas" in slicer.receive_bytes())
        # The tools node falls silent.
        publish_until(None, lambda: b"drill is lost" in slicer.receive_bytes())
        publish_until(None, lambda: b"EndoscopeToRas" in slicer.receive_bytes())
        content = slicer.receive_bytes()
        assert b"drill was last 1.0 mm from ostium" in content and b"IMAGE" in content
        assert b"drillToRas" not in content and b"Registered" not in content
        rviz.pop_image("Navigation")
        publish_until(None, lambda: shows_level(rviz, StatusLevel.ERROR))
        assert "drill" in listener.call_service("endo_nav/acknowledge_lost_tools").message
        publish_until(None, lambda: shows_level(rviz, StatusLevel.OK))
