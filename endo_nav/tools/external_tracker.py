"""Tool estimates from the poses that an optical or electromagnetic tracker reports."""

from pathlib import Path

import numpy as np

from endo_nav.config.options.tools import ToolTrackingOptions
from endo_nav.geometry.frames import SECOND_NS
from endo_nav.geometry.transforms import convert_poses_to_tum, rotate_covariance
from endo_nav.io.trajectory import read_trajectory
from endo_nav.runtime.arrays import Array
from endo_nav.tools.estimate import ToolEstimate
from endo_nav.tools.rig import Tool
from endo_nav.tools.rig_schema import MAX_DISTANCE_M, TrackerConfig
from endo_nav.tools.transform_tree import TransformTree
from endo_nav.tracking.estimate import State

_LIVE_HISTORY_LENGTH = 1000  # 2.5 s at 400 Hz
_VELOCITY_BASELINES_NS = (SECOND_NS // 15, SECOND_NS // 60)
_HAND_SPEED_M_S = 0.06
_MAX_CLOCK_LEAD_S = 2.0


class ExternalTracker:
    """A live source adds the markers' poses to `transforms`. Files are read at construction.

    The stamps of `transforms` are the tracker's own. All others are those of the video.
    """

    def __init__(
        self, config: TrackerConfig, tools: dict[str, Tool], options: ToolTrackingOptions
    ) -> None:
        self.config = config
        self.markers = {name: tool.marker for name, tool in tools.items()}
        self.max_gap_ns = round(options.max_tracker_gap_s * SECOND_NS)
        self.transforms = TransformTree(
            self.max_gap_ns,
            None if config.is_recording else _LIVE_HISTORY_LENGTH,
        )
        self._tools = tools
        self._latency_ns = round(config.latency_ms * 1e6)
        self._T_marker_tip = {name: tool.T_marker_tip for name, tool in tools.items()}
        if config.is_recording:
            for marker in set(self.markers.values()):
                times_s, poses = read_trajectory(Path(marker))
                for time_s, row in zip(times_s, convert_poses_to_tum(poses), strict=True):
                    self.add_pose(marker, round(time_s * SECOND_NS), row)

    def add_pose(self, marker: str, stamp_ns: int, row: Array) -> None:
        """row is x y z qx qy qz qw, in metres in the tracker's frame."""
        self.transforms.add_transform(self.config.frame, marker, stamp_ns, row)

    def get_latest_stamps_ns(self) -> list[int]:
        """Return the stamp of the newest pose of each marker that has one."""
        stamps_ns = (
            self.transforms.get_latest_stamp_ns(self.config.frame, marker)
            for marker in self.markers.values()
        )
        return [stamp_ns - self._latency_ns for stamp_ns in stamps_ns if stamp_ns is not None]

    def track_tools(self, stamp_ns: int) -> dict[str, ToolEstimate]:
        """Return an estimate for every tool."""
        return {name: self._create_estimate(name, stamp_ns) for name in self._tools}

    def _lookup_tip(self, name: str, stamp_ns: int) -> Array | None:
        pose = self.transforms.lookup_transform(
            self.config.frame, self.markers[name], stamp_ns + self._latency_ns
        )
        return None if pose is None else pose @ self._T_marker_tip[name]

    def _estimate_speed_m_s(self, name: str, stamp_ns: int, pose: Array) -> float:
        """Return the speed of the tip, or for the endoscope that of its lens."""
        T_tip_optical = self._tools[name].T_tip_optical
        point = np.eye(4)[3] if T_tip_optical is None else T_tip_optical[:, 3]
        for baseline_ns in _VELOCITY_BASELINES_NS:
            if (earlier := self._lookup_tip(name, stamp_ns - baseline_ns)) is not None:
                return float(np.linalg.norm((pose - earlier) @ point)) * SECOND_NS / baseline_ns
        return _HAND_SPEED_M_S

    def _explain_missing_pose(self, name: str, stamp_ns: int) -> str:
        frame = self.config.frame
        latest_ns = self.transforms.get_latest_stamp_ns(frame, self.markers[name])
        if latest_ns is None:
            return f"the tracker has sent no pose of its marker in frame '{frame}'"
        lead_s = (latest_ns - self._latency_ns - stamp_ns) / SECOND_NS
        if lead_s > _MAX_CLOCK_LEAD_S and not self.config.is_recording:
            return f"the tracker's stamps are {lead_s:.0f} s ahead of the video's"
        return "the tracker has no pose of its marker at this stamp"

    def _create_estimate(self, name: str, stamp_ns: int) -> ToolEstimate:
        pose = self._lookup_tip(name, stamp_ns)
        if pose is None:
            return ToolEstimate.create_lost(self._explain_missing_pose(name, stamp_ns))
        if (distance_m := np.linalg.norm(pose[:3, 3])) > MAX_DISTANCE_M:
            return ToolEstimate.create_lost(
                f"the tracker reports it at {distance_m:.0f} m, over the limit of "
                f"{MAX_DISTANCE_M:g} m; poses must be in metres"
            )
        tool = self._tools[name]
        T_marker_tip = self._T_marker_tip[name]
        lever_arm = T_marker_tip[:3, 3] @ T_marker_tip[:3, :3]
        if tool.T_tip_optical is not None:
            lever_arm = lever_arm + tool.T_tip_optical[:3, 3]
        speed_m_s = self._estimate_speed_m_s(name, stamp_ns, pose)
        timing_error_m = speed_m_s * self.config.latency_sigma_ms / 1000
        position_variance = (tool.sigma_mm / 1000) ** 2 + timing_error_m**2
        rotation_variance = np.radians(self.config.rotation_sigma_deg) ** 2
        jacobian = np.eye(6)
        jacobian[:3, 3:] = np.cross(lever_arm, np.eye(3))
        covariance = (
            jacobian * np.repeat([position_variance, rotation_variance], 3) / 3 @ jacobian.T
        )
        return ToolEstimate(State.TRACKING, "", pose, rotate_covariance(pose, covariance), 0, True)
