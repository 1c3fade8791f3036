"""Buttons in RViz's 3D view that call the graph's services.

This is the server side of the interactive_markers protocol, whose Python package the ROS wheels
lack: a service that returns all markers, a topic of numbered updates, and a feedback topic.
"""

import logging
from collections.abc import Mapping
from typing import Any

from geometry_msgs.msg import Point, Pose, Vector3
from std_msgs.msg import ColorRGBA
from std_srvs.srv import Trigger
from visualization_msgs.msg import (
    InteractiveMarker,
    InteractiveMarkerControl,
    InteractiveMarkerFeedback,
    InteractiveMarkerUpdate,
    Marker,
)
from visualization_msgs.srv import GetInteractiveMarkers

from endo_nav.nodes.base import StageNode
from endo_nav.nodes.bringup.frame_ids import MAP_FRAME
from endo_nav.nodes.transport.conversions import make_header

logger = logging.getLogger(__name__)

_NAMESPACE = "endo_nav/controls"
_BUTTON_SIZE_M = 0.005
_TEXT_HEIGHT_M = 0.003
_ROW_SPACING_M = 0.014
_ORIGIN_M = (0.015, -0.022, 0.0)  # beside the first camera position, clear of the mapped surface
_TEXT_COLOR = ColorRGBA(r=1.0, g=1.0, b=1.0, a=1.0)
_OUTCOME_COLORS = {
    "": ColorRGBA(r=0.25, g=0.45, b=0.8, a=1.0),
    "...": ColorRGBA(r=0.6, g=0.6, b=0.6, a=1.0),
    "OK": ColorRGBA(r=0.1, g=0.6, b=0.3, a=1.0),
    "FAILED": ColorRGBA(r=0.85, g=0.2, b=0.1, a=1.0),
}
_OUTCOME_TICK_COUNT = 4  # seconds for which an outcome is shown


class RvizControls:
    """One button for each entry of `services`, which maps a label to a Trigger service.

    All methods run on the executor's thread.
    """

    def __init__(self, node: StageNode, services: Mapping[str, str]) -> None:
        self._frame_id = node.get_frame_id(MAP_FRAME)
        self._clients = {
            label: node.create_client(Trigger, service) for label, service in services.items()
        }
        self._outcomes = dict.fromkeys(services, "")
        self._remaining_ticks: dict[str, int] = {}
        self._sequence_number = 0
        self._updates = node.create_publisher(InteractiveMarkerUpdate, f"{_NAMESPACE}/update", 100)
        node.create_subscription(
            InteractiveMarkerFeedback, f"{_NAMESPACE}/feedback", self._handle_feedback, 10
        )
        node.create_service(
            GetInteractiveMarkers, f"{_NAMESPACE}/get_interactive_markers", self._get_markers
        )
        node.create_steady_timer(1.0, self._expire_outcomes)

    def _make_button(self, label: str) -> Any:
        outcome = self._outcomes[label]
        size = Vector3(x=_BUTTON_SIZE_M, y=_BUTTON_SIZE_M, z=_BUTTON_SIZE_M)
        text = Marker(
            type=Marker.TEXT_VIEW_FACING,
            text=f"{label}:{outcome}" if outcome else label,
            pose=Pose(position=Point(z=_BUTTON_SIZE_M)),
            scale=Vector3(z=_TEXT_HEIGHT_M),
            color=_TEXT_COLOR,
        )
        control = InteractiveMarkerControl(
            name="button",
            interaction_mode=InteractiveMarkerControl.BUTTON,
            always_visible=True,
            markers=[Marker(type=Marker.CUBE, scale=size, color=_OUTCOME_COLORS[outcome]), text],
        )
        x, y, z = _ORIGIN_M
        rows_below = len(self._outcomes) - 1 - list(self._outcomes).index(label)
        return InteractiveMarker(
            header=make_header(0, self._frame_id),
            name=label,
            pose=Pose(position=Point(x=x, y=y, z=z + _ROW_SPACING_M * rows_below)),
            scale=_BUTTON_SIZE_M,
            controls=[control],
        )

    def _get_markers(self, _request: Any, response: Any) -> Any:
        response.sequence_number = self._sequence_number
        response.markers = [self._make_button(label) for label in self._outcomes]
        return response

    def _show_outcome(self, label: str, outcome: str) -> None:
        self._outcomes[label] = outcome
        self._sequence_number += 1
        update = InteractiveMarkerUpdate(
            seq_num=self._sequence_number,
            type=InteractiveMarkerUpdate.UPDATE,
            markers=[self._make_button(label)],
        )
        self._updates.publish(update)

    def _handle_feedback(self, feedback: Any) -> None:
        label = feedback.marker_name
        client = self._clients.get(label)
        if client is None or feedback.event_type != InteractiveMarkerFeedback.BUTTON_CLICK:
            return
        if not client.service_is_ready():
            message = f"the service {client.srv_name} is not available"
            self._report_response(label, Trigger.Response(message=message))
            return
        self._remaining_ticks.pop(label, None)
        self._show_outcome(label, "...")
        future = client.call_async(Trigger.Request())
        future.add_done_callback(lambda done: self._report_response(label, done.result()))

    def _report_response(self, label: str, response: Any) -> None:
        level = logging.INFO if response.success else logging.WARNING
        logger.log(level, "RViz button %s: %s", label, response.message)
        self._remaining_ticks[label] = _OUTCOME_TICK_COUNT
        self._show_outcome(label, "OK" if response.success else "FAILED")

    def _expire_outcomes(self) -> None:
        for label in list(self._remaining_ticks):
            self._remaining_ticks[label] -= 1
            if not self._remaining_ticks[label]:
                del self._remaining_ticks[label]
                self._show_outcome(label, "")
