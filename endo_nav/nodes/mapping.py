"""The mapping node: runs the Navigator on frames, and publishes its poses, state and map."""

import os
import time
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from threading import Event, Lock
from typing import Any

import psutil
from diagnostic_msgs.msg import DiagnosticArray

from endo_nav.geometry.camera import CameraCalibration
from endo_nav.geometry.frames import SECOND_NS
from endo_nav.nodes.base import POLL_INTERVAL_S, StageNode
from endo_nav.nodes.bringup.frame_ids import MAP_FRAME, OPTICAL_FRAME
from endo_nav.nodes.transport.frame_topics import (
    FramePacket,
    subscribe_to_frames,
    subscribe_to_source_calibration,
)
from endo_nav.nodes.transport.map_topics import MeshPublisher, PathPublisher, SnapshotPublisher
from endo_nav.nodes.transport.pose_topics import PosePublisher, get_map_scale
from endo_nav.nodes.transport.queues import DropOldestQueue
from endo_nav.nodes.transport.recorder import Recorder
from endo_nav.nodes.transport.records import EndOfStream, NodeDiagnostics
from endo_nav.nodes.transport.remote_depth import RemoteDepthEstimator
from endo_nav.nodes.transport.remote_registration import RemoteRegistration
from endo_nav.pipeline.navigator import Navigator
from endo_nav.pipeline.network_loader import load_networks
from endo_nav.pipeline.output_writer import OutputWriter, require_result
from endo_nav.pipeline.results import NavigationResult
from endo_nav.pipeline.warm_up import warm_up_kernels
from endo_nav.runtime.errors import EndoNavError
from endo_nav.runtime.process import lower_thread_priority, measure_memory_mb
from endo_nav.runtime.workers import RealTimeScheduler
from endo_nav.tracking.estimate import State
from endo_nav.visualization.progress import show_frame_progress

_READINESS_INTERVAL_S = 0.05  # a recording does not play until this node reports that it is ready
_MAX_PATH_POSES = 200
_MAX_SNAPSHOT_POSES = 300


class MappingNode(StageNode):
    requests_real_time = True

    def __init__(self, stop: Event) -> None:
        super().__init__("mapping", stop)
        input_paths = [Path(self.arguments.input)] if self.arguments.input else []
        self._writer = OutputWriter(self.output_directory, input_paths, self.arguments.run_id)
        self._remote_depth = RemoteDepthEstimator(self)
        networks = load_networks(self.settings, self._remote_depth)
        graph_nodes = self.arguments.get_graph_nodes()
        # Without a launcher, a registration node may have been started anywhere.
        expects_registration = "registration" in graph_nodes or not self.arguments.run_id
        self._navigator = Navigator(
            self.settings,
            scheduler=RealTimeScheduler(),
            networks=networks,
            registration=RemoteRegistration(self) if expects_registration else None,
            output_writer=self._writer,
        )
        if "tools" in graph_nodes:
            self._writer.begin_run()  # that node may have poses to write before the first frame
        self._lock = Lock()  # keeps a reset from falling between the steps of one frame
        self._packets = DropOldestQueue[FramePacket](max_size=3)
        self._frame_done_event = Event()
        self._end_of_stream: EndOfStream | None = None
        self._source_calibration: CameraCalibration | None = None
        self._recorder: Recorder | None = None
        self._stamp_ns = 0
        self._stamp_offset_ns = 0
        self._next_sequence_number = 0
        self._reset_count = 0
        self._has_reported_readiness = False
        self._memory_by_node_mb: dict[str, float] = {}
        if self.arguments.run_id:
            self._memory_by_node_mb["launcher"] = measure_memory_mb(psutil.Process(os.getppid()))
        self._pose_publisher = PosePublisher(self)
        self._mesh_publisher = MeshPublisher(self, "endo_nav/mesh")
        # A sub-map has no link to `map`, so RViz could not show both on one topic.
        self._submap_publisher = MeshPublisher(self, "endo_nav/submap/mesh")
        self._path_publisher = PathPublisher(self)
        self._snapshot_publisher = SnapshotPublisher(self)
        self.create_trigger_service("endo_nav/reset", self._reset_map)
        self.create_trigger_service("endo_nav/save", self._save_map)
        self.create_subscription(DiagnosticArray, "/diagnostics", self._record_memory, 10)
        subscribe_to_source_calibration(self, self._store_source_calibration)
        subscribe_to_frames(self, self._packets.put_item, self._store_end_of_stream)
        warm_up_kernels(networks=networks)  # last, so that DDS matches the endpoints meanwhile

    def _store_source_calibration(self, calibration: CameraCalibration) -> None:
        self._source_calibration = calibration

    def _store_end_of_stream(self, end_of_stream: EndOfStream) -> None:
        self._end_of_stream = end_of_stream

    def _require_running(self) -> None:
        """A late save or reset would overwrite or archive the final results."""
        if self.stop.is_set():
            raise EndoNavError("the run has ended, and its results are being written")

    def _save_map(self) -> str:
        self._require_running()
        return f"saved in {self._navigator.save_map().result()}"

    def _reset_map(self) -> str:
        with self._lock:
            self._require_running()
            self._close_recorder()
            archive_directory = self._navigator.reset_map()
            if archive_directory is None:
                return "the map was empty"
            self._reset_count += 1
        return f"the old map is in {archive_directory}"

    def _record_memory(self, message: Any) -> None:
        """Add up the memory that the nodes of this namespace report, for summary.json."""
        for status in message.status:
            if status.hardware_id == self.get_namespace():
                with suppress(ValueError):
                    memory_mb = NodeDiagnostics.decode_status(status).memory_mb
                    self._memory_by_node_mb[status.name] = memory_mb
        own_memory_mb = self._memory_by_node_mb.get(f"{self.get_name()}: work", 0)
        statistics = self._navigator.statistics
        statistics.other_memory_mb = sum(self._memory_by_node_mb.values()) - own_memory_mb
        statistics.record_memory(own_memory_mb)

    def _publish_result(self, result: NavigationResult) -> None:
        is_ready = self._next_sequence_number > 0 or (
            self._remote_depth.is_connected and self.has_publishers("endoscope")
        )
        self._has_reported_readiness = is_ready
        self._pose_publisher.publish_result(
            self._stamp_ns,
            result,
            frame_count=self._next_sequence_number,
            is_ready=is_ready,
            stamp_offset_ns=self._stamp_offset_ns,
            output_generation=self._reset_count + 1 if self._writer.has_begun else 0,
        )

    def _publish_missing_frame(self, state: State, reason: str) -> None:
        stamp_ns = self._stamp_ns - self._stamp_offset_ns
        self._publish_result(self._navigator.report_missing_frame(stamp_ns, state, reason))

    def _count_dropped_frames(self, sequence_number: int) -> int:
        """After a restart of this node, the frames before it are in the restored statistics."""
        expected_number = self._next_sequence_number or self._navigator.statistics.frame_count
        return max(sequence_number - expected_number, 0)

    def _process_packet(self, packet: FramePacket) -> NavigationResult:
        if packet.frame.stamp_ns < self._stamp_ns - SECOND_NS:
            # RViz deletes its markers when time jumps back.
            self._mesh_publisher.request_resend()
            self._submap_publisher.request_resend()
        self._stamp_ns = packet.frame.stamp_ns
        self._stamp_offset_ns = packet.stamp_offset_ns
        self._remote_depth.stamp_offset_ns = packet.stamp_offset_ns
        dropped_count = self._count_dropped_frames(packet.sequence_number)
        self._next_sequence_number = packet.sequence_number + 1
        frame = replace(packet.frame, stamp_ns=self._stamp_ns - packet.stamp_offset_ns)
        result = self._navigator.process_rectified_frame(
            frame, packet.arrival_time_ns, dropped_count, self._publish_result
        )
        self.record_latency(self._navigator.statistics.latencies_ms[-1])
        self._navigator.run_deferred_jobs()
        self.dropped_count += dropped_count
        errors = [self._navigator.save_error]
        if self.arguments.record:
            self._recorder = self._recorder or Recorder(
                self.output_directory / "recording",
                self.get_frame_id(OPTICAL_FRAME),
                self.settings.nodes.min_free_disk_mb,
            )
            self._recorder.add_frame(frame)
            errors.append(self._recorder.error)
        self.warning = "; ".join(filter(None, errors))
        return result

    def _close_recorder(self) -> None:
        if self._recorder is not None:
            self._recorder.close()
            self._navigator.statistics.warnings += self._recorder.get_warnings()
        self._recorder = None

    def _pop_packet(self, is_lost: bool) -> FramePacket | None:
        """Tracking needs small steps, so it works off a backlog; relocalization skips it."""
        options = self.settings.nodes
        timeout_s = options.input_timeout_s
        if not self._has_reported_readiness:
            timeout_s = min(timeout_s, _READINESS_INTERVAL_S)
        packet = self._packets.pop_item(timeout_s)
        while packet is not None:
            age_s = (time.time_ns() - packet.arrival_time_ns) / SECOND_NS
            is_usable = not is_lost and age_s <= options.max_frame_age_s
            if is_usable or (newer_packet := self._packets.pop_item(0)) is None:
                break
            packet = newer_packet
        return packet

    def _publish_map(self) -> None:
        """rclpy holds the GIL while it publishes, so this runs between frames, at high priority."""
        lower_thread_priority(1)
        navigator = self._navigator
        options = self.settings.nodes
        ticks_per_snapshot = max(round(options.snapshot_interval_s / options.mesh_interval_s), 1)
        for tick in self.iterate_ticks(options.mesh_interval_s):
            self._frame_done_event.clear()
            self._frame_done_event.wait(POLL_INTERVAL_S)
            scale = get_map_scale(navigator.get_main_map_registration())
            if tick % ticks_per_snapshot == 0:
                stamp_ns = self._stamp_ns
                offset_ns = self._stamp_offset_ns
                snapshot = navigator.get_map_snapshot(_MAX_SNAPSHOT_POSES)
                self._snapshot_publisher.publish_snapshot(stamp_ns, snapshot, offset_ns)
                if self._path_publisher.has_subscribers:
                    trajectory = navigator.get_trajectory(_MAX_PATH_POSES)
                    self._path_publisher.publish_path(stamp_ns, trajectory, offset_ns, scale)
            blocks = {
                navigator.get_map_frame_id(map_id): mesh_blocks.meshes
                for map_id, mesh_blocks in navigator.mesh_blocks.items()
            }
            self._mesh_publisher.publish_blocks({MAP_FRAME: blocks.pop(MAP_FRAME, {})}, scale)
            self._submap_publisher.publish_blocks(blocks)

    def _track_frames(self) -> None:
        is_lost = False
        with show_frame_progress(self.arguments.progress) as show_estimate:
            while not self.stop.is_set():
                packet = self._pop_packet(is_lost)
                with self._lock:
                    if packet is not None:
                        result = self._process_packet(packet)
                        is_lost = result.state == State.LOST
                        show_estimate(result.estimate, None)
                        self._frame_done_event.set()
                    elif self._end_of_stream is not None:
                        self.stop.set()
                    elif self._next_sequence_number:
                        self._publish_missing_frame(State.LOST, "no frames are arriving")
                    else:
                        reason = "waiting for the first frame"
                        self._publish_missing_frame(State.INITIALIZING, reason)

    def run_main_loop(self) -> None:
        map_thread = self.start_thread(self._publish_map)
        try:
            self._track_frames()
        finally:
            with self._lock:
                self._close_recorder()
        self._publish_missing_frame(State.LOST, "the run has ended")
        map_thread.join()
        with self._lock, self._writer, self._navigator:
            if self._next_sequence_number or self._navigator.statistics.frame_count:
                self._write_results()

    def _write_results(self) -> None:
        statistics = self._navigator.statistics
        if self._end_of_stream is not None:
            frame_count = self._end_of_stream.frame_count
            statistics.add_dropped_frames(self._count_dropped_frames(frame_count))
            statistics.warnings += self._end_of_stream.warnings
        summary = self._writer.write_run(self._navigator.finish_mapping())
        if self._source_calibration is not None:
            self._writer.write_source_camera(self._source_calibration)
        require_result(summary)
