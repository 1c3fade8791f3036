"""The status of a GuidanceState in words, for the display's banner and for OpenIGTLink."""

from dataclasses import dataclass
from enum import Enum, IntEnum, auto

from endo_nav.guidance.state import NO_CT_REASON, GuidanceState, InstrumentState, format_alert

_MAX_IGTL_TEXT_LENGTH = 2000  # a STRING message holds at most 65535 bytes
# Pairs of keywords in a reason and the operator's remedy. The first match applies.
_TRACKING_ADVICE = (
    (("on the lens", "obstructed"), "Clean the lens"),
    (("run has ended",), "Start a new run to navigate"),
    (("stale", "arriving", "waiting", "frozen", "damaged"), "Check the video source and its cable"),
    (("zoom", "calibration"), "Restore the zoom, or calibrate the scope again"),
    (("stamp", "depth image"), "Check the camera driver"),
    (("map is full",), "Return to anatomy that is mapped, or reset the map"),
    (("first keyframe", "new map"), "Move slowly while the map is started"),
    (("dark",), "Check the light source, and insert the scope"),
    (("",), "Clean the lens, and move slowly over anatomy that is mapped"),
)
_REGISTRATION_ADVICE = (
    ((NO_CT_REASON,), "Start with --ct to navigate"),
    (("cleared",), "Request a new registration to navigate"),
    (("loop closure",), "Hold the scope still"),
    (("lens",), "Clean the lens, and move slowly over anatomy that is mapped"),
    (("alert_limit_mm",), "Withdraw a little, and view the anatomy around this point"),
    (("which is not registered",), "Return to anatomy that was registered"),
    (("mirror",), "Check that the image is not mirrored, and that the CT is this patient's"),
    (("",), "View more anatomy, or check the CT and the calibration"),
)


class StatusLevel(IntEnum):
    """The values are those of diagnostic_msgs/DiagnosticStatus."""

    OK = 0
    WARN = 1
    ERROR = 2


class AlertTone(Enum):
    POSE_LOST = auto()
    NEAR = auto()
    INSIDE = auto()


@dataclass(frozen=True)
class BannerStatus:
    level: StatusLevel
    headline: str
    details: tuple[str, ...]  # the most urgent first
    advice: str = ""

    @property
    def text(self) -> str:
        """The status on one line."""
        separator = ". " if self.level == StatusLevel.OK else ": "
        return self.headline + separator + "; ".join(self.details)


def _find_advice(table: tuple[tuple[tuple[str, ...], str], ...], reason: str) -> str:
    return next(advice for keywords, advice in table if any(word in reason for word in keywords))


def _format_tool_state(tool: InstrumentState) -> str:
    if tool.T_ct_tip is None:
        state = "is lost" if tool.is_missing else "has no pose"
        return f"{tool.name} {state}" + (f" ({tool.reason})" if tool.reason else "")
    if tool.is_intermittent:
        return f"{tool.name} is tracked intermittently"
    return f"{tool.name} is tracked ({tool.predicted_tre_mm:.1f} mm)"


def get_banner_status(state: GuidanceState) -> BannerStatus:
    """The level is OK only with a CT pose, no alert, and every tool that had a pose tracked."""
    alerts = state.list_alerts()
    alert_lines = [format_alert(instrument.name, alert) for instrument, alert in alerts]
    reason = state.scope.reason
    if not state.is_tracking:
        details = (reason or "tracking is initializing", *alert_lines)
        advice = _find_advice(_TRACKING_ADVICE, reason)
        return BannerStatus(StatusLevel.ERROR, "NO POSE", details, advice)
    if state.T_ct_camera is None:
        level = StatusLevel.ERROR if alerts else StatusLevel.WARN
        advice = _find_advice(_REGISTRATION_ADVICE, reason)
        return BannerStatus(level, "Tracking, NOT REGISTERED", (*alert_lines, reason), advice)

    lost_tools = [tool for tool in state.tools if tool.is_missing or tool.is_intermittent]
    details = (*alert_lines, *map(_format_tool_state, lost_tools))
    tool_advice = "Show the tool to the cameras, or acknowledge that it is put down"
    if alerts:
        _, alert = alerts[0]
        headline = "INSIDE" if alert.is_inside else "NEAR"
        if any(tool.is_missing for tool in lost_tools):
            return BannerStatus(StatusLevel.ERROR, f"{headline}, TOOL LOST", details, tool_advice)
        advice = "Stop, and confirm the anatomy" if alert.is_inside else "Confirm the anatomy"
        return BannerStatus(StatusLevel.ERROR, headline, details, advice)
    if lost_tools:
        return BannerStatus(StatusLevel.WARN, "TOOL LOST", details, tool_advice)
    error_line = f"Predicted error {state.scope.predicted_tre_mm:.1f} mm"
    return BannerStatus(StatusLevel.OK, "Registered", (error_line,))


def format_igtl_status(state: GuidanceState) -> str:
    """Return the banner's text and each tool's state.

    3D Slicer keeps the last transform of a lost tool, so this string is its only sign of the loss.
    """
    text = get_banner_status(state).text[:_MAX_IGTL_TEXT_LENGTH]
    return " | ".join([text, *map(_format_tool_state, state.tools)])


def select_alert_tone(state: GuidanceState) -> AlertTone | None:
    """Proximity tones need a current measurement. Any lost pose gives POSE_LOST."""
    alerts = [alert for _, alert in state.list_alerts() if not alert.is_stale]
    if alerts:
        return AlertTone.INSIDE if alerts[0].is_inside else AlertTone.NEAR
    is_lost = any(item.is_missing or item.is_intermittent for item in state.instruments)
    return AlertTone.POSE_LOST if is_lost else None
