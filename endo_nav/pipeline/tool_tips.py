"""Each tool's tip in the CT, from the rig, from the endoscope's own image, or from both."""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from endo_nav.config.settings import Settings
from endo_nav.guidance.state import InstrumentState
from endo_nav.guidance.tool_integrity import check_tip_integrity
from endo_nav.runtime.arrays import Array
from endo_nav.tools.estimate import ToolEstimate
from endo_nav.tools.rig import Rig
from endo_nav.tools.rig_to_ct import RigToCtEstimator, ScopeMapPose
from endo_nav.tracking.estimate import State

_NO_SCOPE_POSE_REASON = "the scope has no pose in the CT"
_MAX_DISAGREEMENT_RATIO = 3.0  # between the rig and the endoscope, in units of their joint error


@dataclass(frozen=True)
class ScopeCtPose:
    T_ct_camera: Array  # metres
    predicted_tre_mm: float


@dataclass(frozen=True)
class ToolResult:
    """One tool at one stamp. A tool without a CT pose has a reason."""

    estimate: ToolEstimate  # its pose is T_rig_tip, and None if only the endoscope sees the tool
    T_ct_tip: Array | None = None  # metres
    predicted_tre_mm: float | None = None
    reason: str = ""
    is_endoscope: bool = False  # the scope's own body never has a T_ct_tip
    guidance: InstrumentState | None = None  # alerts and distances; None for the endoscope


@dataclass(frozen=True)
class ToolNavigationResult:
    stamp_ns: int
    tools: dict[str, ToolResult]  # every tool of the rig file
    T_ct_rig: Array | None
    time_offsets_ms: dict[str, int]
    warnings: tuple[str, ...] = ()  # about the rig itself


class _TipMeasurement(NamedTuple):
    T_ct_tip: Array
    error_mm: float  # relative to the scope's own pose in the CT


def _fuse_measurements(measurements: list[_TipMeasurement]) -> _TipMeasurement | str:
    """Return the inverse-variance mean of the positions, or the reason why there is none."""
    if len(measurements) == 1:
        return measurements[0]
    positions = np.array([measurement.T_ct_tip[:3, 3] for measurement in measurements])
    errors_mm = np.array([measurement.error_mm for measurement in measurements])
    distance_mm = 1000 * np.linalg.norm(positions[0] - positions[1])
    if distance_mm > _MAX_DISAGREEMENT_RATIO * math.hypot(*errors_mm):
        return f"the rig and the endoscope disagree on its tip by {distance_mm:.1f} mm"
    T_ct_tip = measurements[0].T_ct_tip.copy()
    T_ct_tip[:3, 3] = np.average(positions, axis=0, weights=errors_mm**-2)
    return _TipMeasurement(T_ct_tip, float(np.sum(errors_mm**-2) ** -0.5))


class TipLocalizer:
    def __init__(self, rig: Rig, settings: Settings) -> None:
        self._integrity_options = settings.integrity
        self._has_tracker = rig.tracker is not None
        self._max_discrepancy_mm = settings.tool_tracking.max_motion_discrepancy_mm
        self._scope_name = ""
        self._rig_to_ct: RigToCtEstimator | None = None
        for name, tool in rig.tools.items():
            if tool.T_tip_optical is not None:
                self._scope_name = name
                self._rig_to_ct = RigToCtEstimator(tool.T_tip_optical, settings.tool_tracking)
                break

    def localize_tips(
        self,
        stamp_ns: int,
        rig_estimates: dict[str, ToolEstimate],
        scope_pose: ScopeCtPose | None,
        endoscope_estimates: dict[str, ToolEstimate] | None = None,
        map_pose: ScopeMapPose | None = None,
    ) -> tuple[Array | None, dict[str, ToolResult]]:
        """Return T_ct_rig and a result for every tool that either source tracks.

        The poses of endoscope_estimates are T_camera_tip. They and scope_pose must belong to
        stamp_ns. No earlier T_ct_rig is reused, since the patient may move. map_pose, given at
        every stamp that has one, keeps the camera head's roll known while scope_pose is None.
        """
        endoscope_estimates = endoscope_estimates or {}
        link = self._link_rig_to_ct(stamp_ns, rig_estimates, scope_pose, map_pose)
        T_ct_rig = None if isinstance(link, str) else link
        results = {}
        for name in rig_estimates | endoscope_estimates:
            estimate = rig_estimates.get(name) or endoscope_estimates[name]
            measurements = []
            reason = estimate.reason or (link if isinstance(link, str) else "")
            if T_ct_rig is not None and estimate.pose is not None and name != self._scope_name:
                measurements.append(
                    self._measure_with_rig(
                        T_ct_rig, rig_estimates, estimate.pose, estimate.error_mm
                    )
                )
            in_image = endoscope_estimates.get(name)
            if in_image is not None and in_image.pose is not None:
                if name not in rig_estimates or estimate.state != State.TRACKING:
                    estimate = replace(in_image, pose=None, covariance=None)
                if scope_pose is None:
                    reason = _NO_SCOPE_POSE_REASON
                else:
                    T_ct_tip = scope_pose.T_ct_camera @ in_image.pose
                    measurements.append(_TipMeasurement(T_ct_tip, in_image.error_mm))
            if scope_pose is not None and measurements:
                results[name] = self._create_result(estimate, measurements, scope_pose)
            else:
                is_endoscope = name == self._scope_name
                results[name] = ToolResult(estimate, reason=reason, is_endoscope=is_endoscope)
        return T_ct_rig, results

    def _link_rig_to_ct(
        self,
        stamp_ns: int,
        rig_estimates: dict[str, ToolEstimate],
        scope_pose: ScopeCtPose | None,
        map_pose: ScopeMapPose | None,
    ) -> Array | str:
        """Return T_ct_rig, or the reason why there is none."""
        if self._rig_to_ct is None or self._scope_name not in rig_estimates:
            return "no tool of the rig file is the endoscope"
        if map_pose is None and scope_pose is not None:
            map_pose = ScopeMapPose(scope_pose.T_ct_camera, 1.0)
        T_rig_scope = rig_estimates[self._scope_name].pose
        if T_rig_scope is not None and map_pose is not None:
            self._rig_to_ct.update_roll(stamp_ns, T_rig_scope, map_pose)
        if scope_pose is None:
            return _NO_SCOPE_POSE_REASON
        if T_rig_scope is None:
            return "the rig does not see the scope"
        T_ct_rig = self._rig_to_ct.compute_transform(scope_pose.T_ct_camera)
        if T_ct_rig is None:
            return "move the scope sideways, to determine the roll of its camera head"
        discrepancy_mm = self._rig_to_ct.motion_discrepancy_mm
        if self._has_tracker and discrepancy_mm > self._max_discrepancy_mm:
            return (
                f"the tracker and the video disagree on the scope's motion by {discrepancy_mm:.1f} "
                f"mm, over max_motion_discrepancy_mm={self._max_discrepancy_mm:g}"
            )
        return T_ct_rig

    def _measure_with_rig(
        self,
        T_ct_rig: Array,
        rig_estimates: dict[str, ToolEstimate],
        T_rig_tip: Array,
        tip_error_mm: float,
    ) -> _TipMeasurement:
        body = rig_estimates[self._scope_name]
        assert self._rig_to_ct is not None
        assert body.pose is not None
        link_error_mm = self._rig_to_ct.predict_error_mm(body.pose, T_rig_tip[:3, 3])
        if self._has_tracker:  # nothing else checks its calibration
            link_error_mm = math.hypot(link_error_mm, self._rig_to_ct.motion_discrepancy_mm)
        return _TipMeasurement(
            T_ct_rig @ T_rig_tip, math.hypot(body.error_mm, tip_error_mm, link_error_mm)
        )

    def _create_result(
        self, estimate: ToolEstimate, measurements: list[_TipMeasurement], scope_pose: ScopeCtPose
    ) -> ToolResult:
        tip = _fuse_measurements(measurements)
        if isinstance(tip, str):
            return ToolResult(estimate, reason=tip)
        errors_mm = (scope_pose.predicted_tre_mm, tip.error_mm)
        outcome = check_tip_integrity(errors_mm, self._integrity_options)
        if isinstance(outcome, str):
            return ToolResult(estimate, reason=outcome)
        return ToolResult(estimate, tip.T_ct_tip, outcome)
