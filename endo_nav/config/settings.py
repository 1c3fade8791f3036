"""The one configuration. The settings file and the ROS parameters are derived from it."""

import json
import os
import reprlib
from collections.abc import Iterator, Mapping
from difflib import get_close_matches
from pathlib import Path
from typing import Any, Literal, get_args, get_origin

from pydantic import BaseModel, ConfigDict, Field, ValidationError
from pydantic.fields import FieldInfo

from endo_nav.config.options.fusion import FusionOptions
from endo_nav.config.options.guidance import GuidanceOptions
from endo_nav.config.options.ingest import IngestOptions
from endo_nav.config.options.integrity import IntegrityOptions
from endo_nav.config.options.nodes import NodeOptions
from endo_nav.config.options.registration import RegistrationOptions
from endo_nav.config.options.scheduling import SchedulingOptions
from endo_nav.config.options.tools import ToolTrackingOptions
from endo_nav.config.options.tracking import KeyframeOptions, LoopClosingOptions, TrackingOptions
from endo_nav.io.files import read_small_file
from endo_nav.io.yaml_files import parse_mapping
from endo_nav.runtime.errors import InputError

FILE_SETTINGS = ("weights", "depth_model", "resume", "scopes", "landmarks", "targets", "structures")

_ROS_PARAMETERS = "ros__parameters"
# YAML aliases let a small file describe a recursive or exponentially large document.
_MAX_NESTING_DEPTH = 12
_MAX_ENTRY_COUNT = 10_000
_VALUE_FORMAT = reprlib.Repr(maxlevel=2, maxstring=100)


class Settings(BaseModel):
    """The user settings, followed by one group of options for each stage."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    device: Literal["auto", "cpu", "cuda"] = Field(
        "auto", description="Where networks, training and fusion run; auto selects CUDA if usable"
    )
    folder_fps: float = Field(30.0, gt=0, le=240, description="Frame rate of an image directory")
    image_topic: str = Field("", description="The image topic of a bag that has several")
    depth_topic: str = Field(
        "", description="A depth topic (16UC1 or 32FC1) aligned to the image; makes the map metric"
    )
    capture_format: str = Field(
        "", description="V4L2 pixel format, such as MJPG or YUYV; empty selects the fastest"
    )
    capture_fps: float = Field(
        0.0, ge=0, le=240, description="V4L2 frame rate; 0 selects the highest"
    )
    image_size: int = Field(
        384, ge=128, le=768, multiple_of=16, description="Side of the undistorted crop, in pixels"
    )
    weights: str = Field("", description="Network weights from endo-nav adapt or endo-nav train")
    depth_model: str = Field("", description="An ONNX depth model that replaces the depth network")
    trimming: bool = Field(
        True, description="Mask overexposed and underexposed pixels in the depth network's input"
    )
    augmentation: bool = Field(
        False, description="Track on the augmentation network's output instead of a band-pass image"
    )
    descriptors: bool = Field(
        True, description="Compute dense descriptors, for loop closing and relocalization"
    )
    voxel_share: float = Field(
        0.04, ge=0.01, le=0.1, description="Voxel size as a fraction of the median viewing depth"
    )
    resume: str = Field("", description="A saved map.sqlite to continue from")
    scopes: str = Field(
        "", description="A table (camera,start_s) of the endoscopes that follow the first one"
    )
    ct_series: int = Field(
        0, ge=0, description="DICOM series, by its index in endo-nav inspect; 0 is automatic"
    )
    viewing_angle: float = Field(
        0.0,
        ge=0,
        le=120,
        description="Degrees between the first scope's shaft and its axis; 0 is estimated",
    )
    side: Literal["unknown", "left", "right"] = Field(
        "unknown", description="The patient's nostril that the endoscope entered first"
    )
    landmarks: str = Field(
        "", description="3D Slicer markups of the fiducials to aim the endoscope at, in order"
    )
    targets: str = Field("", description="3D Slicer markups of targets to show and warn of")
    structures: str = Field(
        "", description="A 3D Slicer segmentation or label volume of structures to show and warn of"
    )
    warn_within_mm: float = Field(
        3.0, ge=0, description="Distance from a tip to a target or structure that raises an alert"
    )
    compressed: bool = Field(
        False, description="Subscribe to compressed frames, for a node on another host"
    )
    frame_prefix: str = Field(
        "",
        pattern=r"^[A-Za-z0-9_/]*$",
        description="Prefix of every TF frame; empty selects the ROS namespace, and / none",
    )
    igtl_port: int = Field(
        0, ge=0, le=65535, description="OpenIGTLink server port (3D Slicer uses 18944); 0 is off"
    )
    igtl_address: str = Field("127.0.0.1", description="The address that OpenIGTLink listens on")

    ingest: IngestOptions = IngestOptions()
    tracking: TrackingOptions = TrackingOptions()
    keyframes: KeyframeOptions = KeyframeOptions()
    loop_closing: LoopClosingOptions = LoopClosingOptions()
    fusion: FusionOptions = FusionOptions()
    registration: RegistrationOptions = RegistrationOptions()
    integrity: IntegrityOptions = IntegrityOptions()
    guidance: GuidanceOptions = GuidanceOptions()
    tool_tracking: ToolTrackingOptions = ToolTrackingOptions()
    scheduling: SchedulingOptions = SchedulingOptions()
    nodes: NodeOptions = NodeOptions()

    def files(self) -> dict[str, str]:
        """Return the settings that name a file and are set."""
        return {name: getattr(self, name) for name in FILE_SETTINGS if getattr(self, name)}


def _list_fields(model: type[BaseModel], prefix: str = "") -> Iterator[tuple[str, FieldInfo]]:
    for name, field in model.model_fields.items():
        if isinstance(field.annotation, type) and issubclass(field.annotation, BaseModel):
            yield from _list_fields(field.annotation, f"{prefix}{name}.")
        else:
            yield prefix + name, field


_FIELDS = dict(_list_fields(Settings))  # by dotted name
_GROUPS = Settings.model_fields.keys() - _FIELDS.keys()


def get_setting_descriptions() -> dict[str, str]:
    """Return the description of every setting and stage option, by dotted name."""
    return {name: field.description or "" for name, field in _FIELDS.items()}


def flatten_settings(settings: Settings, exclude_defaults: bool = False) -> dict[str, Any]:
    """Return the value of every setting and stage option, by dotted name."""
    return _flatten_groups(settings.model_dump(mode="json", exclude_defaults=exclude_defaults))


def _flatten_groups(values: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    flat_values: dict[str, Any] = {}
    for key, value in values.items():
        name = prefix + _normalize_name(key)
        if name in _GROUPS and isinstance(value, BaseModel):
            flat_values |= _flatten_groups(value.model_dump(exclude_unset=True), f"{name}.")
        elif name in _GROUPS and isinstance(value, Mapping | None):
            flat_values |= _flatten_groups(value or {}, f"{name}.")
        else:
            flat_values[name] = value
    return flat_values


def _normalize_name(key: object) -> str:
    return "_".join(str(key).lower().replace("-", " ").split())


def _normalize_value(name: str, value: Any) -> Any:
    """Accept a path object for a file, and any letter case for one of several choices."""
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    annotation = _FIELDS[name].annotation
    if isinstance(value, str) and get_origin(annotation) is Literal:
        choices = {str(choice).lower(): choice for choice in get_args(annotation)}
        return choices.get(value.strip().lower(), value)
    return value


def _describe_unknown_name(name: str) -> str:
    if name in _GROUPS:
        return f"'{name}' is a group of options: set one of them as '{name}.NAME'"
    suggestions = [each for each in _FIELDS if each.endswith(f".{name}")]
    suggestions += get_close_matches(name[:200], _FIELDS, n=1)
    hint = f": did you mean '{suggestions[0]}'?" if suggestions else ""
    return f"unknown setting {_VALUE_FORMAT.repr(name)}{hint}"


def validate_settings(values: Mapping[str, Any]) -> Settings:
    """Build settings from `values`, whose stage options are nested or have dotted names.

    None selects the default. Raises InputError naming the first invalid setting and its value.
    """
    nested_values: dict[str, Any] = {}
    for name, value in _flatten_groups(values).items():
        if name not in _FIELDS:
            raise InputError(_describe_unknown_name(name))
        if value is not None:
            *group_names, field_name = name.split(".")
            group = nested_values
            for group_name in group_names:
                group = group.setdefault(group_name, {})
            group[field_name] = _normalize_value(name, value)
    try:
        return Settings.model_validate(nested_values)
    except ValidationError as error:
        details = error.errors()[0]
        name = ".".join(map(str, details["loc"]))
        value = _VALUE_FORMAT.repr(details["input"])
        reason = details["msg"].replace("Input", "it")
        raise InputError(f"setting '{name}' is {value}: {reason}") from None


def merge_settings(defaults: Settings, overrides: Settings | Mapping[str, Any]) -> Settings:
    """Return `defaults` with the values that `overrides` sets explicitly."""
    if isinstance(overrides, Settings):
        overrides = overrides.model_dump(exclude_unset=True)
    default_values = _flatten_groups(defaults.model_dump(exclude_unset=True))
    return validate_settings(default_values | _flatten_groups(overrides))


def _list_entries(
    section: Mapping[str, Any], parents: tuple[str, ...] = (), depth: int = 0
) -> Iterator[tuple[str, Any]]:
    """Yield the dotted name and value of each entry of a plain file or a ROS parameter file.

    Node names and namespaces are dropped, so every section applies to every node. A section or
    an ignored entry yields an empty name, so that the caller can count it.
    """
    for key, value in section.items():
        path = (*parents, _normalize_name(key))
        suffixes = [".".join(path[index:]) for index in range(len(path))]
        known_name = next((name for name in suffixes if name in _FIELDS), None)
        if known_name is not None:
            yield known_name, value
        elif isinstance(value, Mapping):
            if depth == _MAX_NESTING_DEPTH:
                raise InputError(f"section '{key}' is nested more than {depth} levels deep")
            yield "", None
            yield from _list_entries(value, () if key == _ROS_PARAMETERS else path, depth + 1)
        elif key in (_ROS_PARAMETERS, "use_sim_time") or (value is None and path[-1] in _GROUPS):
            yield "", None
        else:
            yield ".".join(path[-2:]) if parents and parents[-1] in _GROUPS else path[-1], value


def _parse_settings_file(content: bytes) -> Settings:
    values: dict[str, Any] = {}
    for index, (name, value) in enumerate(_list_entries(parse_mapping(content))):
        if index == _MAX_ENTRY_COUNT:
            raise InputError(f"it has more than {_MAX_ENTRY_COUNT} entries")
        if name in _FIELDS and isinstance(value, Mapping | list):
            raise InputError(f"setting '{name}' is {_VALUE_FORMAT.repr(value)}: give one value")
        if name in _FIELDS and value != values.get(name, value):
            raise InputError(f"setting '{name}' is given two different values")
        if name:
            values[name] = value
    return validate_settings(values)


def _resolve_file(name: str, value: str, directory: Path) -> str:
    try:
        return str(directory / Path(value).expanduser())
    except RuntimeError:
        raise InputError(f"setting '{name}' is '{value}': that user does not exist") from None


def read_settings(path: str | os.PathLike[str] | None = None, **overrides: Any) -> Settings:
    """Return the defaults, overridden by the file at `path`, overridden by `overrides`.

    Paths in the file are relative to it. Stage options are nested or have dotted names.
    """
    if path is None:
        return validate_settings(overrides)
    path = Path(path)
    content = read_small_file(path)
    try:
        settings = _parse_settings_file(content)
        files = {
            name: _resolve_file(name, value, path.parent)
            for name, value in settings.files().items()
        }
    except InputError as error:
        raise InputError(f"{path}: {error}") from error
    return merge_settings(settings, files | overrides)


def get_changed_settings(settings: Settings) -> dict[str, Any]:
    """Return the values that differ from their defaults, without file paths, by dotted name."""
    values = flatten_settings(settings, exclude_defaults=True)
    return {name: value for name, value in values.items() if name not in FILE_SETTINGS}


def format_run_settings(settings: Settings) -> str:
    """Return a settings file with every user setting but file paths, and the changed options."""
    values = {
        name: value
        for name, value in flatten_settings(settings).items()
        if "." not in name and name not in FILE_SETTINGS
    }
    values |= get_changed_settings(settings)
    return "".join(f"{name}: {json.dumps(value)}\n" for name, value in values.items())


def format_default_settings(include_options: bool = False) -> str:
    """Return config/default.yaml: each user setting with its description and default.

    `include_options` adds the stage options.
    """
    lines = [
        "# Every setting, at its default. Copy this file, or keep only the lines that you change.",
        "/**:",
        f"  {_ROS_PARAMETERS}:",
    ]
    for name, value in flatten_settings(Settings()).items():
        if include_options or "." not in name:
            lines += [f"    # {_FIELDS[name].description}", f"    {name}: {json.dumps(value)}"]
    return "\n".join(lines) + "\n"
