"""The endoscope's TF frames, poses and state. The registration's scale is applied only here."""

from typing import Any

import numpy as np
from diagnostic_msgs.msg import DiagnosticArray, DiagnosticStatus
from geometry_msgs.msg import PoseWithCovarianceStamped, Vector3
from std_msgs.msg import ColorRGBA
from tf2_msgs.msg import TFMessage
from visualization_msgs.msg import Marker, MarkerArray

from endo_nav.geometry.transforms import get_scale, make_transform, remove_scale
from endo_nav.guidance.integrity import CtPose
from endo_nav.nodes.base import LATCHED_QOS, StageNode
from endo_nav.nodes.bringup.frame_ids import CT_FRAME, MAP_FRAME, OPTICAL_FRAME
from endo_nav.nodes.transport.conversions import (
    make_pose_message,
    make_pose_with_covariance,
    make_transform_message,
)
from endo_nav.nodes.transport.markers import POSE_LIFETIME, make_delete_all_marker, make_marker
from endo_nav.nodes.transport.records import STATE_TOPIC, ScopeState, make_status_array
from endo_nav.pipeline.results import NavigationResult
from endo_nav.registration.result import Registration
from endo_nav.runtime.arrays import Array
from endo_nav.tracking.estimate import State

_LEVELS = {
    State.TRACKING: DiagnosticStatus.OK,
    State.INITIALIZING: DiagnosticStatus.WARN,
    State.LOST: DiagnosticStatus.ERROR,
}
_ROD_SIZE_M = Vector3(x=0.0015, y=0.0015, z=0.008)
_ROD_COLOR = ColorRGBA(r=0.3, g=1.0, b=0.5, a=1.0)


def get_map_scale(registration: Registration | None) -> float:
    """Return the metres per map unit, or 1 without a registration."""
    if registration is None or registration.similarity is None:
        return 1.0
    return float(get_scale(registration.similarity))


def scale_pose(T_map_camera: Array, scale: float) -> Array:
    return make_transform(T_map_camera[:3, :3], scale * T_map_camera[:3, 3])


def _get_ct_covariance(ct_pose: CtPose, T_ct_map: Array, map_covariance: Array) -> Array:
    """Return a (6, 6) covariance along the CT's axes, translation first.

    The position block is isotropic, and its trace is the square of the predicted error. The
    rotation block is that of tracking plus that of the registration.
    """
    rotation = T_ct_map[:3, :3]
    covariance = np.zeros((6, 6))
    covariance[:3, :3] = np.eye(3) * (ct_pose.predicted_tre_mm / 1000) ** 2 / 3
    covariance[3:, 3:] = rotation @ map_covariance[3:, 3:] @ rotation.T
    covariance[3:, 3:] += ct_pose.registration.covariance[3:6, 3:6]
    return covariance


class _ScopeMarker:
    """A short rod behind the lens."""

    def __init__(self, node: StageNode, topic: str) -> None:
        self._publisher = node.create_publisher(MarkerArray, topic, 2)
        self._shown_frame_id = ""

    def show_pose(self, frame_id: str, pose: Array) -> None:
        if not self._publisher.get_subscription_count():
            return
        T_camera_rod = make_transform(np.eye(3), np.array([0, 0, -_ROD_SIZE_M.z / 2]))
        marker = make_marker(
            frame_id,
            "scope",
            type=Marker.CYLINDER,
            pose=make_pose_message(pose @ T_camera_rod),
            scale=_ROD_SIZE_M,
            color=_ROD_COLOR,
            lifetime=POSE_LIFETIME,
        )
        self._publisher.publish(MarkerArray(markers=[marker]))
        self._shown_frame_id = frame_id

    def hide_pose(self) -> None:
        """The marker's lifetime is not enough: it does not elapse while `/clock` is paused."""
        if self._shown_frame_id:
            marker = make_delete_all_marker(self._shown_frame_id)
            self._publisher.publish(MarkerArray(markers=[marker]))
            self._shown_frame_id = ""


class PosePublisher:
    def __init__(self, node: StageNode) -> None:
        self._get_frame_id = node.get_frame_id
        self._tf = node.create_publisher(TFMessage, "/tf", 100)
        self._pose = node.create_publisher(PoseWithCovarianceStamped, "endo_nav/pose", 10)
        self._ct_pose = node.create_publisher(PoseWithCovarianceStamped, "endo_nav/ct_pose", 10)
        self._state = node.create_publisher(DiagnosticArray, STATE_TOPIC, 10)
        self._main_map_marker = _ScopeMarker(node, "endo_nav/scope")
        self._submap_marker = _ScopeMarker(node, "endo_nav/submap/scope")
        # RViz reports an error while its fixed frame is unknown, as it is before the first pose.
        origin_link = make_transform_message(
            0, node.get_frame_id(MAP_FRAME), node.get_frame_id(f"{MAP_FRAME}_origin"), np.eye(4)
        )
        static_tf = node.create_publisher(TFMessage, "/tf_static", LATCHED_QOS)
        static_tf.publish(TFMessage(transforms=[origin_link]))

    def publish_result(self, stamp_ns: int, result: NavigationResult, **node_state: Any) -> None:
        """Publish `result` at `stamp_ns`. `node_state` holds further fields of ScopeState."""
        estimate = result.estimate
        scale = get_map_scale(result.map_registration)
        fields = node_state | {
            "state": estimate.state,
            "reason": estimate.reason,
            "map_name": result.map_frame_id,
            "is_metric": estimate.metric or result.map_registration is not None,
            "scale": scale,
            "ct_reason": result.guidance_state.scope.reason,
        }
        markers = [self._main_map_marker, self._submap_marker]
        if estimate.pose is not None and estimate.covariance is not None:
            frame_id = self._get_frame_id(result.map_frame_id)
            pose = scale_pose(estimate.pose, scale)
            units = np.repeat([scale, 1], 3)
            covariance = estimate.covariance * np.outer(units, units)
            self._publish_pose(stamp_ns, frame_id, pose, covariance, result.ct_pose)
            markers.pop(0 if result.map_frame_id == MAP_FRAME else 1).show_pose(frame_id, pose)
            fields["landmark_count"] = estimate.inlier_count
            fields["median_depth"] = scale * estimate.median_depth
            fields["T_map_camera"] = estimate.pose
        if result.ct_pose is not None:
            fields["T_ct_camera"] = result.ct_pose.T_ct_camera
            fields["predicted_tre_mm"] = round(result.ct_pose.predicted_tre_mm, 3)
            fields["view_depth_mm"] = result.ct_pose.view_depth_mm
        if result.guidance_state.lens is not None:
            fields["lens"] = result.guidance_state.lens.tolist()
        status = ScopeState(**fields).encode_status(
            "mapping: state", _LEVELS[estimate.state], estimate.state
        )
        self._state.publish(make_status_array(stamp_ns, status))
        for marker in markers:
            marker.hide_pose()

    def _publish_pose(
        self, stamp_ns: int, frame_id: str, pose: Array, covariance: Array, ct_pose: CtPose | None
    ) -> None:
        """Both links travel in one TF message, so that they never disagree on the scale."""
        ct_frame_id = self._get_frame_id(CT_FRAME)
        optical_frame_id = self._get_frame_id(OPTICAL_FRAME)
        links = [make_transform_message(stamp_ns, frame_id, optical_frame_id, pose)]
        if ct_pose is not None and ct_pose.registration.similarity is not None:
            T_ct_map = remove_scale(ct_pose.registration.similarity)
            links.insert(0, make_transform_message(stamp_ns, ct_frame_id, frame_id, T_ct_map))
            if self._ct_pose.get_subscription_count():
                ct_covariance = _get_ct_covariance(ct_pose, T_ct_map, covariance)
                self._ct_pose.publish(
                    make_pose_with_covariance(
                        stamp_ns, ct_frame_id, ct_pose.T_ct_camera, ct_covariance
                    )
                )
        self._tf.publish(TFMessage(transforms=links))
        self._pose.publish(make_pose_with_covariance(stamp_ns, frame_id, pose, covariance))
