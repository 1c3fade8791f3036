"""The tools node: runs the ToolNavigator on cameras or a tracker, and publishes each tool."""

import time
from collections import deque
from collections.abc import Iterator
from functools import partial
from itertools import chain, islice
from pathlib import Path
from threading import Event
from typing import Any

from std_msgs.msg import Empty

from endo_nav.geometry.frames import SECOND_NS
from endo_nav.geometry.transforms import invert_transform
from endo_nav.ingest.devices import open_device
from endo_nav.ingest.raw_image import RawImage
from endo_nav.ingest.sources import is_device, is_topic, open_recording
from endo_nav.nodes.base import POLL_INTERVAL_S, StageNode
from endo_nav.nodes.ct_cache import load_cached_airway
from endo_nav.nodes.playback import PlaybackClock
from endo_nav.nodes.transport.frame_topics import (
    FRAME_STATUS_TOPIC,
    FramePacket,
    decode_frame_status,
    subscribe_to_frames,
)
from endo_nav.nodes.transport.image_subscriber import ImageSubscriber
from endo_nav.nodes.transport.pose_topics import scale_pose
from endo_nav.nodes.transport.records import (
    ACKNOWLEDGEMENT_TOPIC,
    EndOfStream,
    FrameMetadata,
    ScopeState,
    ToolState,
    subscribe_to_scope_state,
    subscribe_to_statuses,
)
from endo_nav.nodes.transport.tool_topics import (
    ToolMarkerPublisher,
    ToolPublisher,
    encode_tool_state,
)
from endo_nav.nodes.transport.tracker_topics import TrackerSubscriber
from endo_nav.pipeline.tool_navigator import ToolNavigator
from endo_nav.pipeline.tool_tips import ScopeCtPose, ToolNavigationResult, ToolResult
from endo_nav.runtime.arrays import Array
from endo_nav.runtime.process import count_cores, lower_thread_priority
from endo_nav.tools.external_tracker import ExternalTracker
from endo_nav.tools.igtl_client import iterate_marker_poses
from endo_nav.tools.rig import RigCamera, read_rig
from endo_nav.tools.rig_to_ct import ScopeMapPose

_MAX_SCOPE_GAP_NS = SECOND_NS // 50
_BUFFERED_STATE_COUNT = 30
_READER_NICENESS = 4  # or the cameras' decoders together would outweigh the scope's keyframes
_MARKER_CELL_SIZE_M = 0.001


class ToolsNode(StageNode):
    def __init__(self, stop: Event) -> None:
        super().__init__("tools", stop)
        rig = read_rig(self.require_path("rig"))
        ct_path = self.get_path("ct")
        self._sdf_mm = load_cached_airway(ct_path, self.settings).sdf_mm if ct_path else None
        self._navigator = ToolNavigator(
            rig,
            self.settings,
            live=True,
            output_directory=self.output_directory,
            run_id=self.arguments.run_id,
        )
        self._wake_event = Event()
        self._scope_states: deque[tuple[int, ScopeState]] = deque(maxlen=_BUFFERED_STATE_COUNT)
        self._scope_loss_stamp_ns = 0  # of the last state without a pose
        self._playback_clock: PlaybackClock | None = None
        self._first_images: dict[str, RawImage] = {}  # of the cameras that are recordings
        self._images = {name: self._open_camera(name, each) for name, each in rig.cameras.items()}
        self._navigator.preview_images(self._first_images)
        self._publisher = ToolPublisher(self, rig)
        meshes = {
            name: tool.mesh.cluster_vertices(_MARKER_CELL_SIZE_M)
            for name, tool in rig.tools.items()
        }
        self._marker_publisher = ToolMarkerPublisher(self, meshes)
        self.create_subscription(
            Empty, ACKNOWLEDGEMENT_TOPIC, lambda _: self._navigator.acknowledge_lost_tools(), 1
        )
        tracker = self._navigator.external_tracker
        if tracker is not None and tracker.config.source in ("tf", "topic"):
            TrackerSubscriber(self, tracker, self._wake_event.set)
        if self._navigator.uses_endoscope_frames:
            subscribe_to_frames(self, self._receive_frame)
        subscribe_to_scope_state(self, self._receive_scope_state)
        subscribe_to_statuses(
            self, FRAME_STATUS_TOPIC, decode_frame_status, self._receive_frame_status, 1
        )

    def _receive_scope_state(self, stamp_ns: int, state: ScopeState) -> None:
        if state.T_map_camera is None:
            self._scope_loss_stamp_ns = stamp_ns
        self._scope_states.append((stamp_ns, state))
        self._wake_event.set()

    def _receive_frame(self, packet: FramePacket) -> None:
        self._navigator.add_endoscope_frame(packet.frame)
        self._wake_event.set()

    def _receive_frame_status(
        self, stamp_ns: int, _status: Any, record: FrameMetadata | EndOfStream
    ) -> None:
        if isinstance(record, FrameMetadata):
            offset_ns = record.stamp_offset_ns
            self._navigator.stamp_offset_ns = offset_ns
            self._playback_clock = PlaybackClock(record.arrival_time_ns, stamp_ns, offset_ns)

    def _open_camera(self, name: str, camera: RigCamera) -> Iterator[RawImage]:
        if is_topic(camera.source):
            subscriber = ImageSubscriber(self, camera.source, camera.calibration)
            return (arrival.image for arrival in subscriber.iterate_images())
        if is_device(camera.source):
            return open_device(camera.source, camera.calibration).images
        source = open_recording(Path(camera.source), self.settings, calibration=camera.calibration)
        first_images = list(islice(source.images, 1))
        if first_images:
            self._first_images[name] = first_images[0]
        return self._play_recording(chain(first_images, source.images))

    def _play_recording(self, images: Iterator[RawImage]) -> Iterator[RawImage]:
        """A recording starts with the endoscope's first frame, and keeps in step with it."""
        for image in images:
            while self._playback_clock is None:
                if self.stop.wait(POLL_INTERVAL_S / 5):
                    return
            if (due_image := self._playback_clock.wait_for_image(image, self.stop)) is not None:
                yield due_image
            elif self.stop.is_set():
                return

    def _read_camera(self, name: str) -> None:
        if len(self._images) > count_cores():
            lower_thread_priority(_READER_NICENESS, may_preempt=True)
        for image in self._images[name]:
            if self.stop.is_set():
                return
            self._navigator.add_image(name, image)
            self._wake_event.set()

    def _read_igtl_server(self, tracker: ExternalTracker, host: str, port: int) -> None:
        for marker, stamp_ns, row in iterate_marker_poses(host, port, self.stop):
            if marker in tracker.markers.values():
                tracker.add_pose(marker, stamp_ns, row)
                self._wake_event.set()

    def _get_latest_scope_stamp(self) -> int | None:
        """Return the stamp of the newest state, if that has a pose."""
        if not self._scope_states:
            return None
        stamp_ns, state = self._scope_states[-1]
        return None if state.T_map_camera is None else stamp_ns

    def _find_scope_poses(self, stamp_ns: int) -> tuple[ScopeCtPose | None, ScopeMapPose | None]:
        """Return the endoscope's poses at `stamp_ns` in the CT and in its map."""
        # Newest first: a state that reports missing frames repeats the last frame's stamp.
        states = list(self._scope_states)[::-1]
        if not states:
            return None, None
        state_stamp_ns, state = min(states, key=lambda item: abs(item[0] - stamp_ns))
        is_simultaneous = abs(state_stamp_ns - stamp_ns) < _MAX_SCOPE_GAP_NS
        if not is_simultaneous or state.T_map_camera is None:
            return None, None
        scale = state.scale if state.is_metric else None
        # After a loss of tracking, a name may denote another map.
        segment_id = f"{state.map_name} since {self._scope_loss_stamp_ns}"
        map_pose = ScopeMapPose(state.T_map_camera, scale, segment_id)
        if scale is None or state.T_ct_camera is None or state.predicted_tre_mm is None:
            return None, map_pose
        return ScopeCtPose(state.T_ct_camera, state.predicted_tre_mm), map_pose

    def _process_stamp(self, stamp_ns: int) -> None:
        scope_pose, map_pose = self._find_scope_poses(stamp_ns)
        result = self._navigator.process_stamp(stamp_ns, scope_pose, map_pose)
        T_map_ct = None
        if scope_pose is not None and map_pose is not None and map_pose.scale is not None:
            T_map_camera = scale_pose(map_pose.T_map_camera, map_pose.scale)
            T_map_ct = T_map_camera @ invert_transform(scope_pose.T_ct_camera)
        self._publish_result(result, T_map_ct)
        self.warning = "; ".join(result.warnings)

    def _encode_tool(self, name: str, tool: ToolResult, time_offsets_ms: dict[str, int]) -> Any:
        distances_mm = None
        to_ct_surface_mm = None
        if tool.T_ct_tip is not None:
            tip_mm = 1000 * tool.T_ct_tip[:3, 3]
            # Reversed, so that the nearest of several regions with one label is kept.
            pairs = self._navigator.proximity_monitor.compute_distances_mm(tip_mm)
            distances_mm = dict(reversed(pairs))
            if self._sdf_mm is not None:
                to_ct_surface_mm = float(self._sdf_mm.interpolate_values(tip_mm[None])[0])
        state = ToolState(
            state=tool.estimate.state,
            reason=tool.estimate.reason or tool.reason,
            view_count=tool.estimate.view_count,
            roll_observed=tool.estimate.roll_observed,
            time_offsets_ms=time_offsets_ms,
            is_endoscope=tool.is_endoscope,
            T_ct_tip=tool.T_ct_tip,
            predicted_tre_mm=tool.predicted_tre_mm,
            distances_mm=distances_mm,
            to_ct_surface_mm=to_ct_surface_mm,
        )
        return encode_tool_state(
            name, state, tool.guidance.format_alerts() if tool.guidance else ""
        )

    def _publish_result(self, result: ToolNavigationResult, T_map_ct: Array | None = None) -> None:
        tools = result.tools.items()
        statuses = [self._encode_tool(name, tool, result.time_offsets_ms) for name, tool in tools]
        self._publisher.publish_result(result, statuses)
        tracked_names = [name for name, tool in tools if tool.estimate.pose is not None]
        self._marker_publisher.show_in_rig(tracked_names)
        map_poses = {
            name: T_map_ct @ tool.T_ct_tip
            for name, tool in tools
            if tool.T_ct_tip is not None and T_map_ct is not None
        }
        self._marker_publisher.show_in_map(map_poses)

    def run_main_loop(self) -> None:
        for name in self._images:
            self.start_thread(partial(self._read_camera, name))
        tracker = self._navigator.external_tracker
        if tracker is not None and (address := tracker.config.igtl_address):
            self.start_thread(partial(self._read_igtl_server, tracker, *address))
        timeout_reason = "no images are arriving" if tracker is None else "no poses are arriving"
        last_step_time_s = time.monotonic()
        with self._navigator as navigator:
            while not self.stop.is_set():
                self._wake_event.wait(POLL_INTERVAL_S)
                self._wake_event.clear()
                stamp_ns = navigator.select_live_stamp(self._get_latest_scope_stamp())
                if stamp_ns is not None:
                    start_time_s = time.monotonic()
                    self._process_stamp(stamp_ns)
                    last_step_time_s = time.monotonic()
                    self.record_latency(1000 * (last_step_time_s - start_time_s))
                    self._wake_event.set()  # there may be a backlog
                elif time.monotonic() - last_step_time_s > self.settings.nodes.input_timeout_s:
                    self._publish_result(navigator.create_lost_result(timeout_reason))
