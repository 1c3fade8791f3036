"""Typed records for data that has no standard ROS message.

A record travels as the key-value pairs of a DiagnosticStatus: text as it is, and all else as JSON.
An alias is the key on the topic where that differs from the field's name.
"""

import json
import logging
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import cache
from typing import Annotated, Any, Self

import numpy as np
from diagnostic_msgs.msg import DiagnosticArray, DiagnosticStatus, KeyValue
from pydantic import BaseModel, ConfigDict, Field, PlainSerializer, PlainValidator

from endo_nav.geometry.lens import LENS_LENGTH, LensPrior
from endo_nav.ingest.messages import get_stamp_ns
from endo_nav.nodes.transport.conversions import make_header
from endo_nav.runtime.arrays import Array
from endo_nav.tracking.estimate import State

logger = logging.getLogger(__name__)

STATE_TOPIC = "endo_nav/state"
TOOL_STATE_TOPIC = "endo_nav/tools/state"
ACKNOWLEDGEMENT_TOPIC = "endo_nav/tools/acknowledgement"


def _validate_transform(value: Any) -> Array:
    try:
        matrix = np.asarray(value, float)
    except TypeError as error:
        raise ValueError("expected a matrix of numbers") from error
    if matrix.shape != (4, 4) or not np.isfinite(matrix).all():
        raise ValueError("expected a finite 4x4 matrix")
    return matrix


type TransformMatrix = Annotated[
    Array, PlainValidator(_validate_transform), PlainSerializer(lambda matrix: matrix.tolist())
]


def make_status(
    name: str, level: bytes, text: str, values: Mapping[str, Any], hardware_id: str = ""
) -> Any:
    pairs = [
        KeyValue(key=key, value=str(value) if isinstance(value, str) else json.dumps(value))
        for key, value in values.items()
    ]
    return DiagnosticStatus(
        level=level, name=name, message=str(text), hardware_id=hardware_id, values=pairs
    )


def make_status_array(stamp_ns: int, *statuses: Any, frame_id: str = "") -> Any:
    return DiagnosticArray(header=make_header(stamp_ns, frame_id), status=list(statuses))


def decode_status_values(status: Any, text_keys: frozenset[str] = frozenset()) -> dict[str, Any]:
    """Parse each value as JSON, unless it is not JSON or its key is in `text_keys`."""
    values: dict[str, Any] = {pair.key: pair.value for pair in status.values}
    for key in values.keys() - text_keys:
        with suppress(ValueError):
            values[key] = json.loads(values[key])
    return values


@cache
def _get_text_keys(record_type: type[BaseModel]) -> frozenset[str]:
    return frozenset(
        field.alias or name
        for name, field in record_type.model_fields.items()
        if isinstance(field.annotation, type) and issubclass(field.annotation, str)
    )


class StatusRecord(BaseModel):
    """Base class. A field that is None has no key on the topic."""

    model_config = ConfigDict(frozen=True, populate_by_name=True, allow_inf_nan=False)

    def encode_status(self, name: str, level: bytes, text: str, hardware_id: str = "") -> Any:
        values = self.model_dump(by_alias=True, exclude_none=True)
        return make_status(name, level, text, values, hardware_id)

    @classmethod
    def decode_status(cls, status: Any) -> Self:
        """Raises ValueError if a key is missing or its value is invalid."""
        return cls.model_validate(decode_status_values(status, _get_text_keys(cls)))


class FrameMetadata(StatusRecord):
    """On `endoscope/rect/status`, with each frame."""

    sequence_number: int = Field(alias="number", ge=0)
    arrival_time_ns: int = Field(alias="due_ns")
    stamp_offset_ns: int = Field(alias="epoch_ns")
    has_depth: bool
    lens_prior: list[float] = Field(LensPrior().to_array().tolist(), min_length=12, max_length=12)


class EndOfStream(StatusRecord):
    """On `endoscope/rect/status`, after a recording's last frame."""

    frame_count: int = Field(alias="frames", ge=0)
    warnings: list[str]


class ScopeState(StatusRecord):
    """On `endo_nav/state`."""

    state: State
    reason: str
    map_name: str = Field(alias="map")  # "map" or "map_N", without the frame prefix
    is_metric: bool = Field(alias="metric")
    scale: float = Field(gt=0)  # published length over map units
    frame_count: int = Field(alias="frames", ge=0)
    is_ready: bool = Field(alias="ready")
    stamp_offset_ns: int = 0  # the header's stamp minus the stamp in the output files
    output_generation: int = 0  # 0 until earlier results are archived; grows with each reset
    ct_reason: str = ""  # why there is no T_ct_camera
    landmark_count: int | None = Field(None, alias="landmarks")
    median_depth: float | None = Field(None, alias="depth")  # multiplied by `scale`
    T_map_camera: TransformMatrix | None = None  # map units
    T_ct_camera: TransformMatrix | None = None  # metres
    predicted_tre_mm: float | None = Field(None, ge=0)
    view_depth_mm: float | None = None
    lens: list[float] | None = Field(None, min_length=LENS_LENGTH, max_length=LENS_LENGTH)


class ToolState(StatusRecord):
    """On `endo_nav/tools/state`, one for each tool, whose name is the `hardware_id`."""

    state: State
    reason: str
    view_count: int = Field(alias="views", ge=0)
    roll_observed: bool
    time_offsets_ms: dict[str, int] = Field(alias="clock_offsets_ms")
    is_endoscope: bool = False
    T_ct_tip: TransformMatrix | None = None  # metres
    predicted_tre_mm: float | None = Field(None, alias="error_mm", ge=0)
    distances_mm: dict[str, float] | None = None
    to_ct_surface_mm: float | None = None


class NodeDiagnostics(StatusRecord):
    """On `/diagnostics`, once a second."""

    rate_hz: int
    latency_ms: float
    dropped_count: int = Field(alias="dropped")
    memory_mb: int


def subscribe_to_statuses[Value](
    node: Any,
    topic: str,
    decode_status: Callable[[Any], Value],
    on_value: Callable[[int, Any, Value], None],
    qos: Any,
) -> Any:
    """Call `on_value(stamp_ns, status, decode_status(status))` for each status on `topic`.

    A status that cannot be decoded, as from another release, is dropped, and logged once.
    """
    has_warned = False

    def handle_message(message: Any) -> None:
        nonlocal has_warned
        for status in message.status:
            try:
                value = decode_status(status)
            except (ValueError, KeyError, TypeError) as error:
                if not has_warned:
                    logger.warning("Ignoring invalid messages on %s: %r", topic, error)
                has_warned = True
            else:
                on_value(get_stamp_ns(message), status, value)

    return node.create_subscription(DiagnosticArray, topic, handle_message, qos)


def subscribe_to_scope_state(node: Any, on_state: Callable[[int, ScopeState], None]) -> Any:
    """Call `on_state(stamp_ns, state)` for each message on `endo_nav/state`."""
    return subscribe_to_statuses(
        node,
        STATE_TOPIC,
        ScopeState.decode_status,
        lambda stamp_ns, _, state: on_state(stamp_ns, state),
        10,
    )


def subscribe_to_tool_states(node: Any, on_state: Callable[[str, ToolState], None]) -> Any:
    """Call `on_state(tool_name, state)` for each tool on `endo_nav/tools/state`."""
    return subscribe_to_statuses(
        node,
        TOOL_STATE_TOPIC,
        ToolState.decode_status,
        lambda _, status, state: on_state(status.hardware_id, state),
        10,
    )
