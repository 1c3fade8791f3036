"""The view node: the navigation display and the depth image, for RViz, Rerun and 3D Slicer."""

import time
from contextlib import ExitStack, closing
from functools import cached_property
from threading import Event
from typing import TYPE_CHECKING

import numpy as np
from sensor_msgs.msg import Image
from std_msgs.msg import Empty

from endo_nav.geometry.frames import SECOND_NS, DepthMap, Frame
from endo_nav.guidance.proximity import ProximityMonitor
from endo_nav.guidance.state import GuidanceMonitor, GuidanceState
from endo_nav.guidance.status import format_igtl_status, get_banner_status
from endo_nav.nodes.base import OnDemandSubscriptions, StageNode
from endo_nav.nodes.bringup.frame_ids import OPTICAL_FRAME
from endo_nav.nodes.ct_cache import load_cached_airway
from endo_nav.nodes.display_buffer import DisplayBuffer
from endo_nav.nodes.transport.conversions import make_image_message
from endo_nav.nodes.transport.field_topics import FIELD_TOPIC_PREFIX, subscribe_to_field_images
from endo_nav.nodes.transport.frame_topics import subscribe_to_depth, subscribe_to_frames
from endo_nav.nodes.transport.records import (
    ACKNOWLEDGEMENT_TOPIC,
    ScopeState,
    ToolState,
    subscribe_to_scope_state,
    subscribe_to_tool_states,
)
from endo_nav.nodes.transport.rviz_controls import RvizControls
from endo_nav.nodes.video_recorder import VideoRecorder
from endo_nav.runtime.arrays import Array
from endo_nav.tracking.estimate import State
from endo_nav.visualization.depth_view import draw_depth_view
from endo_nav.visualization.display import SLICE_VIEW, NavigationDisplay
from endo_nav.visualization.endoscope_image import EndoscopeImage
from endo_nav.visualization.sound import AlertSound

if TYPE_CHECKING:
    from endo_nav.nodes.transport.rerun_viewer import RerunViewer
    from endo_nav.visualization.openigtlink import IgtlServer

_REFRESH_INTERVAL_S = 0.066  # of OpenIGTLink, and of the check for stale poses
_REDRAW_INTERVAL_S = 0.2  # of the display, while neither its image nor its headline changes
_SUBSCRIPTION_INTERVAL_S = 0.25
_ACKNOWLEDGE_SERVICE = "endo_nav/acknowledge_lost_tools"


class ViewNode(StageNode):
    """Follows the state at all times, but receives and draws images only while it is watched."""

    def __init__(self, stop: Event) -> None:
        super().__init__("view", stop)
        self._proximity_monitor = ProximityMonitor(self.settings)
        self._guidance_monitor = GuidanceMonitor(self._proximity_monitor)
        self._buffer = DisplayBuffer()
        self._scope_state: ScopeState | None = None
        self._depth: tuple[int, DepthMap] | None = None
        self._wake_event = Event()
        self._last_content_key = (0, "")  # the image's stamp, and the banner's headline
        self._last_draw_time_s = 0.0
        self._last_igtl_time_s = 0.0
        self._image_publishers = {
            name: self.create_publisher(Image, f"endo_nav/view/{name}", 2)
            for name in ("overlay", "slices", "depth")
        }
        self._acknowledgements = self.create_publisher(Empty, ACKNOWLEDGEMENT_TOPIC, 1)
        self._resources = ExitStack()
        self._create_outputs()
        self._frame_subscriptions = OnDemandSubscriptions(
            self, lambda: subscribe_to_frames(self, lambda each: self._receive_frame(each.frame))
        )
        self._field_subscriptions = OnDemandSubscriptions(
            self, lambda: subscribe_to_field_images(self, self._receive_field_image)
        )
        self._depth_subscriptions = OnDemandSubscriptions(
            self, lambda: subscribe_to_depth(self, self._receive_depth)
        )
        self.create_steady_timer(_SUBSCRIPTION_INTERVAL_S, self._update_subscriptions)
        subscribe_to_scope_state(self, self._receive_scope_state)
        subscribe_to_tool_states(self, self._receive_tool_state)
        self.create_trigger_service(_ACKNOWLEDGE_SERVICE, self._acknowledge_lost_tools)
        self._controls = RvizControls(self, self._list_control_services())

    def _create_outputs(self) -> None:
        self._igtl_server: IgtlServer | None = None
        self._rerun_viewer: RerunViewer | None = None
        self._sound: AlertSound | None = None
        self._video_recorder: VideoRecorder | None = None
        if self.settings.igtl_port:
            from endo_nav.visualization import openigtlink

            address = (self.settings.igtl_address, self.settings.igtl_port)
            self._igtl_server = openigtlink.IgtlServer(*address)
            self._resources.callback(self._igtl_server.close)
        if self.settings.guidance.sound:
            self._sound = self._resources.enter_context(closing(AlertSound()))
        if self.arguments.view:
            from endo_nav.nodes.transport import rerun_viewer

            viewer = rerun_viewer.RerunViewer(self)
            self._rerun_viewer = self._resources.enter_context(closing(viewer))
        if self.arguments.save_video:
            self._video_recorder = VideoRecorder(self.output_directory, self.stop)
            self._display.draw_frame(None, self._guidance_monitor.get_state(0))  # loads the CT

    def _list_control_services(self) -> dict[str, str]:
        graph_nodes = self.arguments.get_graph_nodes()
        services: dict[str, str] = {}
        if "registration" in graph_nodes:
            services |= {"Register": "endo_nav/register", "Clear": "endo_nav/clear_registration"}
        if "tools" in graph_nodes:
            services["Acknowledge"] = _ACKNOWLEDGE_SERVICE
        return services | {"Save": "endo_nav/save"}

    @cached_property
    def _display(self) -> NavigationDisplay:
        ct_path = self.get_path("ct")
        airway = load_cached_airway(ct_path, self.settings) if ct_path else None
        return NavigationDisplay(self._proximity_monitor, airway)

    def _is_watched(self, *image_names: str) -> bool:
        counts = (self._image_publishers[name].get_subscription_count() for name in image_names)
        return self._rerun_viewer is not None or any(counts)

    def _needs_display(self) -> bool:
        return self._video_recorder is not None or self._is_watched("overlay", "slices")

    def _update_subscriptions(self) -> None:
        needs_display = self._needs_display()
        # Raw images at source resolution are too large to send to another host.
        self._field_subscriptions.set_enabled(needs_display and not self.settings.compressed)
        has_field_images = self._field_subscriptions.is_enabled and self.has_publishers(
            FIELD_TOPIC_PREFIX
        )
        # For a video, the camera node waits until this node subscribes to the frames.
        self._frame_subscriptions.set_enabled(
            (needs_display and not has_field_images)
            or self._igtl_server is not None
            or self._video_recorder is not None
        )
        self._depth_subscriptions.set_enabled(self._is_watched("depth"))
        if not self._frame_subscriptions.is_enabled:
            self._buffer.clear_frames()
        if not self._field_subscriptions.is_enabled:
            self._buffer.clear_field_images()

    def _receive_frame(self, frame: Frame) -> None:
        self._buffer.add_frame(frame)
        if not self._field_subscriptions.is_enabled:
            self._wake_event.set()

    def _receive_field_image(self, stamp_ns: int, image: EndoscopeImage) -> None:
        self._buffer.add_field_image(stamp_ns, image)
        self._wake_event.set()

    def _receive_depth(self, stamp_ns: int, depth_map: DepthMap) -> None:
        self._depth = (stamp_ns, depth_map)

    def _receive_scope_state(self, stamp_ns: int, state: ScopeState) -> None:
        self._scope_state = state
        self._buffer.add_pose(stamp_ns, state.T_ct_camera)
        self._guidance_monitor.update_scope(
            time.monotonic(),
            is_tracking=state.state == State.TRACKING,
            reason=state.ct_reason,
            T_ct_camera=state.T_ct_camera,
            predicted_tre_mm=state.predicted_tre_mm,
            view_depth_mm=state.view_depth_mm or 0.0,
            lens=None if state.lens is None else np.array(state.lens),
        )
        if self._frame_subscriptions.is_enabled or self._field_subscriptions.is_enabled:
            self._wake_event.set()

    def _receive_tool_state(self, name: str, state: ToolState) -> None:
        if not state.is_endoscope:
            self._guidance_monitor.update_tool(
                time.monotonic(), name, state.T_ct_tip, state.predicted_tre_mm, state.reason
            )

    def _acknowledge_lost_tools(self) -> str:
        self._acknowledgements.publish(Empty())
        names = self._guidance_monitor.acknowledge_lost_tools(time.monotonic())
        return f"acknowledged the loss of {', '.join(names)}" if names else "no tool is lost"

    def _publish_image(self, name: str, stamp_ns: int, image: Array) -> None:
        publisher = self._image_publishers[name]
        if publisher.get_subscription_count():
            publisher.publish(make_image_message(stamp_ns, image, self.get_frame_id(OPTICAL_FRAME)))

    def _update_display(self, current_state: GuidanceState) -> None:
        start_time_s = time.monotonic()
        stamp_ns, image, state = self._buffer.select_content(current_state)
        content_key = (stamp_ns, get_banner_status(state).headline)
        is_new = content_key != self._last_content_key
        if not is_new and start_time_s - self._last_draw_time_s < _REDRAW_INTERVAL_S:
            return
        self._last_content_key = content_key
        self._last_draw_time_s = start_time_s
        scope_state = self._scope_state
        display_image = self._display.draw_frame(image, state)
        self._publish_image("overlay", stamp_ns, display_image)
        self._publish_image("slices", stamp_ns, display_image[SLICE_VIEW])
        if self._rerun_viewer is not None:
            self._rerun_viewer.show_image("display", display_image)
            self._rerun_viewer.show_scene(state, scope_state)
        if self._video_recorder and scope_state and image and is_new:
            self._video_recorder.add_frame(scope_state.output_generation, stamp_ns, display_image)
        self.record_latency(1000 * (time.monotonic() - start_time_s))

    def _update_depth_view(self) -> None:
        if (depth := self._depth) is None:
            return
        self._depth = None
        stamp_ns, depth_map = depth
        depth_image = draw_depth_view(depth_map)
        self._publish_image("depth", stamp_ns, depth_image)
        if self._rerun_viewer is not None:
            self._rerun_viewer.show_image("depth", depth_image)

    def _update_igtl(self, state: GuidanceState) -> None:
        is_due = time.monotonic() - self._last_igtl_time_s >= _REFRESH_INTERVAL_S
        if self._igtl_server is None or not is_due:
            return
        self._last_igtl_time_s = time.monotonic()
        frame = self._buffer.get_latest_frame()
        self._igtl_server.send_frame(
            frame.stamp_ns / SECOND_NS if frame else time.time(),
            format_igtl_status(state),
            EndoscopeImage.from_frame(frame).image if frame else None,
            state.get_ct_poses(),
        )

    def run_main_loop(self) -> None:
        with self._resources:
            if self._video_recorder is not None:
                self._resources.callback(self.start_thread(self._video_recorder.write_frames).join)
                self._resources.callback(self.stop.set)
            while not self.stop.is_set():
                self._wake_event.wait(_REFRESH_INTERVAL_S)
                self._wake_event.clear()
                state = self._guidance_monitor.get_state(time.monotonic())
                if self._sound is not None:
                    self._sound.update_state(state)
                self._update_igtl(state)
                if self._needs_display():
                    self._update_display(state)
                self._update_depth_view()
                outputs = (self._sound, self._video_recorder)
                self.warning = "; ".join(each.error for each in outputs if each and each.error)
