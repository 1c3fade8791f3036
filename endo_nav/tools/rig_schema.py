"""The rig file's fields, and their validation without reading any other file."""

import re
from dataclasses import replace
from typing import Annotated, Any, ClassVar, Literal

import numpy as np
from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationError,
    field_validator,
    model_validator,
)
from scipy.spatial.transform import Rotation

from endo_nav.geometry.mesh import Mesh
from endo_nav.geometry.transforms import make_transform
from endo_nav.runtime.arrays import Array
from endo_nav.runtime.errors import InputError
from endo_nav.tools.instruments import INSTRUMENTS, make_instrument_mesh

MAX_CAMERAS = 8
MAX_TOOLS = 8
MAX_DISTANCE_M = 10.0
_QUATERNION_NORM_TOLERANCE = 0.02
_NAME_PATTERN = re.compile(r"[A-Za-z]\w{0,63}", re.ASCII)
# The TF frames of the other nodes.
_RESERVED_NAME_PATTERN = re.compile(r"ct|rig|map(_\d+)?|endoscope_optical")
_SCOPE_DISPLAY_NAME = "Endoscope"  # on the display and over OpenIGTLink
_TRACKER_SOURCE_PATTERN = re.compile(
    r"tf|topic|file|igtl://(?P<host>[\w-]{1,63}(\.[\w-]{1,63})*)(:(?P<port>\d{1,5}))?", re.ASCII
)
_TOPIC_PATTERN = re.compile(r"/?[A-Za-z_]\w*(/[A-Za-z_]\w*)*", re.ASCII)
_IGTL_PORT = 18944
_MAX_IGTL_NAME_LENGTH = 20


type _Vector3 = tuple[float, float, float]


def _normalize_keyword(value: Any) -> Any:
    return value.strip().lower() if isinstance(value, str) else value


def _lowercase_keys(fields: Any) -> Any:
    """Lowercase the keys of a mapping, but not those of the mappings in it."""
    if not isinstance(fields, dict):
        return fields
    result = {}
    for key, value in fields.items():
        if _normalize_keyword(key) in result:
            raise ValueError(f"the key '{key}' is given twice")
        result[_normalize_keyword(key)] = value
    return result


class _Entry(BaseModel):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False, coerce_numbers_to_str=True)

    @model_validator(mode="before")
    @classmethod
    def accept_any_case(cls, fields: Any) -> Any:
        return _lowercase_keys(fields)


class _PoseEntry(_Entry):
    position: _Vector3
    orientation: tuple[float, float, float, float]

    def make_matrix(self, label: str) -> Array:
        """label names the entry in error messages."""
        norm = np.linalg.norm(self.orientation)
        if abs(norm - 1) > _QUATERNION_NORM_TOLERANCE:
            raise InputError(
                f"{label}: orientation has norm {norm:.3g}; it must be a unit quaternion (x y z w)"
            )
        distance_m = np.linalg.norm(self.position)
        if distance_m > MAX_DISTANCE_M:
            raise InputError(
                f"{label}: position is {distance_m:.4g} m from the origin, over the limit of "
                f"{MAX_DISTANCE_M:g} m; it must be in metres"
            )
        rotation = Rotation.from_quat(self.orientation).as_matrix()
        return make_transform(rotation, np.array(self.position))


class CameraEntry(_PoseEntry):
    source: str
    calibration: str


class _ToolEntry(_Entry):
    mesh: str
    units: Annotated[Literal["m", "cm", "mm", "in"], BeforeValidator(_normalize_keyword)]
    tip: _Vector3
    axis: _Vector3
    optical: _PoseEntry | None = None


class InstrumentEntry(_Entry):
    """A dimension that is not given has the default of its shape."""

    shape: Annotated[str, BeforeValidator(_normalize_keyword)]
    radius_mm: float | None = Field(None, ge=0.2, le=10)
    length_mm: float | None = Field(None, ge=20, le=400)
    bend_deg: float | None = Field(None, ge=0, le=120)
    curve_radius_mm: float | None = Field(None, gt=0, le=200)
    tip_length_mm: float | None = Field(None, ge=0, le=100)
    handle_radius_mm: float | None = Field(None, gt=0, le=40)
    handle_length_mm: float | None = Field(None, ge=5, le=300)
    tip: _Vector3 = (0, 0, 0)  # as calibrate pivot writes it
    units: ClassVar[str] = "mm"
    axis: ClassVar[_Vector3] = (0, 0, 1)
    optical: ClassVar[None] = None

    def make_mesh(self) -> Mesh:
        if self.shape not in INSTRUMENTS:
            raise InputError(f"shape is '{self.shape}': choose from {', '.join(INSTRUMENTS)}")
        dimensions = self.model_dump(exclude={"shape", "tip"}, exclude_none=True)
        return make_instrument_mesh(replace(INSTRUMENTS[self.shape], **dimensions))


class MarkerEntry(_Entry):
    """A tool of an existing tracker. tip and axis are in its marker's frame."""

    marker: str = Field(min_length=1)
    tip: _Vector3
    axis: _Vector3 = (0, 0, 1)
    optical: _PoseEntry | None = None
    sigma_mm: float = Field(0.5, gt=0, le=100)
    units: ClassVar[str] = "mm"


type AnyToolEntry = _ToolEntry | InstrumentEntry | MarkerEntry


def _parse_tool_entry(fields: Any) -> AnyToolEntry:
    keys = fields if isinstance(fields, dict) else ()
    if "marker" in keys:
        return MarkerEntry.model_validate(fields)
    return (InstrumentEntry if "shape" in keys else _ToolEntry).model_validate(fields)


class TrackerConfig(_Entry):
    """The rig file's `tracker` section. source says what each tool's `marker` names."""

    source: str
    frame: str = Field("tracker", pattern=r"^[^/]")
    latency_ms: float = Field(0, ge=-1000, le=1000)  # its stamp of an instant minus the video's
    latency_sigma_ms: float = Field(50, ge=0, le=1000)
    rotation_sigma_deg: float = Field(0.15, ge=0, le=10)

    @field_validator("source")
    @classmethod
    def validate_source(cls, source: str) -> str:
        match = _TRACKER_SOURCE_PATTERN.fullmatch(source)
        if match is None or not 0 < int(match["port"] or _IGTL_PORT) < 2**16:
            raise ValueError("expected tf, topic, file or igtl://HOST:PORT")
        return source

    @property
    def is_recording(self) -> bool:
        return self.source == "file"

    @property
    def igtl_address(self) -> tuple[str, int] | None:
        match = _TRACKER_SOURCE_PATTERN.fullmatch(self.source)
        return (
            (match["host"], int(match["port"] or _IGTL_PORT)) if match and match["host"] else None
        )


class RigFile(_Entry):
    cameras: Annotated[dict[str, CameraEntry], Field(max_length=MAX_CAMERAS)] = {}
    tracker: TrackerConfig | None = None
    tools: Annotated[
        dict[str, Annotated[AnyToolEntry, BeforeValidator(_parse_tool_entry)]],
        Field(max_length=MAX_TOOLS),
    ] = {}


def _validate_names(rig_file: RigFile) -> None:
    """Each name becomes a topic, a TF frame and a file."""
    tip_frames = {f"{name}_tip" for name in rig_file.tools}
    for name in (*rig_file.cameras, *rig_file.tools):
        if not _NAME_PATTERN.fullmatch(name):
            raise InputError(
                f"the name '{name}' must be up to 64 letters, digits and underscores, and start "
                "with a letter, since it becomes a topic and a file"
            )
        if _RESERVED_NAME_PATTERN.fullmatch(name) or name in tip_frames:
            raise InputError(f"the name '{name}' is reserved for another TF frame: choose another")
    for name, entry in rig_file.tools.items():
        if name in rig_file.cameras:
            raise InputError(f"'{name}' names a camera and a tool, and each needs its own TF frame")
        if name == _SCOPE_DISPLAY_NAME and entry.optical is None:
            raise InputError(f"the name '{name}' is reserved for the tool that has 'optical'")


def _validate_markers(rig_file: RigFile) -> None:
    tracker = rig_file.tracker
    if tracker is not None and rig_file.cameras:
        raise InputError("a rig file has 'cameras' or 'tracker', not both")
    own_frames = {*rig_file.tools, *(f"{name}_tip" for name in rig_file.tools)}
    for name, entry in rig_file.tools.items():
        if isinstance(entry, MarkerEntry) != (tracker is not None):
            raise InputError(f"tool {name}: 'marker' and a 'tracker' section each need the other")
        if tracker is None or not isinstance(entry, MarkerEntry):
            continue
        marker = entry.marker
        label = f"tool {name}: marker is '{marker}'"
        if tracker.source == "tf" and (
            marker in own_frames or _RESERVED_NAME_PATTERN.fullmatch(marker)
        ):
            raise InputError(f"{label}, a TF frame that endo-nav publishes: rename one of them")
        if tracker.source == "topic" and not _TOPIC_PATTERN.fullmatch(marker):
            raise InputError(f"{label}, which is not a topic name")
        if tracker.igtl_address and len(marker) > _MAX_IGTL_NAME_LENGTH:
            raise InputError(f"{label}; a device name has up to {_MAX_IGTL_NAME_LENGTH} characters")


def lowercase_rig_keys(fields: dict[str, Any]) -> dict[str, Any]:
    """Lowercase the keys of the sections and of their entries. Names are kept as written."""
    try:
        fields = _lowercase_keys(fields)
        for key, section in fields.items():
            if isinstance(section, dict):
                fields[key] = {name: _lowercase_keys(entry) for name, entry in section.items()}
    except ValueError as error:
        raise InputError(str(error)) from error
    return fields


def validate_rig_fields(fields: dict[str, Any]) -> RigFile:
    try:
        rig_file = RigFile.model_validate(fields)
    except ValidationError as error:
        problem = error.errors()[0]
        raise InputError(f"{'.'.join(map(str, problem['loc']))}: {problem['msg']}") from error
    if not rig_file.cameras and not rig_file.tools:
        raise InputError("a rig file needs 'cameras', 'tools' or both")
    _validate_names(rig_file)
    _validate_markers(rig_file)
    return rig_file
