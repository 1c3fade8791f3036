"""A rig, loaded from its file: the cameras or an existing tracker, and the tools."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from scipy.spatial.transform import Rotation

from endo_nav.geometry.camera import CameraCalibration
from endo_nav.geometry.mesh import Mesh
from endo_nav.geometry.transforms import invert_transform, make_transform, remove_scale
from endo_nav.ingest.raw_image import validate_image_size
from endo_nav.io.calibration import read_calibration
from endo_nav.io.files import prefix_errors, read_small_file
from endo_nav.io.meshes import read_mesh
from endo_nav.io.yaml_files import parse_mapping
from endo_nav.runtime.arrays import Array
from endo_nav.runtime.errors import InputError
from endo_nav.tools.rig_schema import (
    AnyToolEntry,
    CameraEntry,
    InstrumentEntry,
    MarkerEntry,
    TrackerConfig,
    lowercase_rig_keys,
    validate_rig_fields,
)
from endo_nav.tools.shapes import SHAPES

MAX_FACES = 500_000
_METERS_PER_UNIT = {"m": 1.0, "cm": 0.01, "mm": 0.001, "in": 0.0254}
_MIN_TOOL_SIZE_MM = 20
_MAX_TOOL_SIZE_MM = 800
_MAX_TIP_DISTANCE_MM = 10  # from the nearest vertex


@dataclass(frozen=True)
class RigCamera:
    source: str
    calibration: CameraCalibration
    pose: Array  # T_rig_camera


@dataclass(frozen=True)
class Tool:
    mesh: Mesh  # in metres, in the tip frame: z along the shaft, towards the tip
    T_tip_mesh: Array  # from the mesh file's coordinates; includes the scale of its units
    T_tip_optical: Array | None = None  # set only for the endoscope
    # For an existing tracker. T_tip_mesh is then from the marker's frame, and mesh is only drawn.
    marker: str = ""
    sigma_mm: float = 0.0  # RMS error of the tip, without that from the marker's orientation

    @property
    def T_marker_tip(self) -> Array:
        """The tip's pose in metres, in the frame of the marker or of the mesh file."""
        return invert_transform(remove_scale(self.T_tip_mesh))


@dataclass(frozen=True)
class Rig:
    cameras: dict[str, RigCamera]
    tools: dict[str, Tool]
    tracker: TrackerConfig | None = None

    def require_cameras(self) -> None:
        if self.tracker is not None:
            raise InputError(
                "the rig file has a tracker, not cameras: use run --rig or launch --rig"
            )
        if not self.cameras:
            raise InputError(
                "the rig file has no cameras; without them, tools are tracked in the endoscope's "
                "image by run --rig or launch --rig"
            )


def make_builtin_tool(name: str) -> Tool:
    """name is a key of SHAPES."""
    mm_to_meters = np.diag([0.001, 0.001, 0.001, 1])
    return Tool(SHAPES[name]().transform_vertices(mm_to_meters), mm_to_meters)


def _compute_tip_transform(name: str, entry: AnyToolEntry) -> Array:
    """Return T_tip_mesh, which includes the scale of the entry's units."""
    scale = _METERS_PER_UNIT[entry.units]
    axis = np.array(entry.axis)
    if not axis.any():
        raise InputError(f"tool {name}: axis is zero; it must point towards the tip")
    rotation = Rotation.align_vectors([axis / np.linalg.norm(axis)], [[0, 0, 1]])[0].as_matrix()
    T_mesh_tip = make_transform(rotation, scale * np.array(entry.tip))
    return np.asarray(invert_transform(T_mesh_tip) @ np.diag([scale, scale, scale, 1]))


def _load_marker_tool(name: str, entry: MarkerEntry, marker: str) -> Tool:
    if (distance_mm := np.linalg.norm(entry.tip)) > _MAX_TOOL_SIZE_MM:
        raise InputError(
            f"tool {name}: tip is {distance_mm:.4g} mm from its marker, over the limit of "
            f"{_MAX_TOOL_SIZE_MM} mm"
        )
    T_tip_optical = entry.optical.make_matrix(f"tool {name}") if entry.optical else None
    mesh = make_builtin_tool("endoscope" if entry.optical else "pointer").mesh
    return Tool(mesh, _compute_tip_transform(name, entry), T_tip_optical, marker, entry.sigma_mm)


def _load_tool(name: str, entry: AnyToolEntry, directory: Path, is_recording: bool) -> Tool:
    if isinstance(entry, MarkerEntry):
        marker = str(directory / entry.marker) if is_recording else entry.marker
        return _load_marker_tool(name, entry, marker)
    if isinstance(entry, InstrumentEntry):
        with prefix_errors(f"tool {name}"):
            mesh = entry.make_mesh()
    elif entry.mesh.lower() in SHAPES:
        mesh = SHAPES[entry.mesh.lower()]()
    else:
        mesh = read_mesh(directory / entry.mesh, MAX_FACES)
    if len(mesh.faces) > MAX_FACES:
        raise InputError(
            f"tool {name}: the mesh has {len(mesh.faces)} faces, over the limit of {MAX_FACES}"
        )
    scale = _METERS_PER_UNIT[entry.units]
    size_mm = 1000 * scale * float(np.ptp(mesh.vertices, axis=0).max())
    if not _MIN_TOOL_SIZE_MM < size_mm < _MAX_TOOL_SIZE_MM:
        raise InputError(
            f"tool {name}: with units '{entry.units}' the mesh is {size_mm:.4g} mm long; "
            f"it must be {_MIN_TOOL_SIZE_MM} to {_MAX_TOOL_SIZE_MM} mm"
        )
    T_tip_mesh = _compute_tip_transform(name, entry)
    mesh = mesh.transform_vertices(T_tip_mesh)
    tip_distance_mm = 1000 * np.linalg.norm(mesh.vertices, axis=1).min()
    if tip_distance_mm > _MAX_TIP_DISTANCE_MM:
        raise InputError(
            f"tool {name}: tip is {tip_distance_mm:.0f} mm from the mesh, over the limit of "
            f"{_MAX_TIP_DISTANCE_MM} mm; it must be in the mesh's own frame and units"
        )
    T_tip_optical = entry.optical.make_matrix(f"tool {name}") if entry.optical else None
    return Tool(mesh, T_tip_mesh, T_tip_optical)


def _load_camera(name: str, entry: CameraEntry, directory: Path) -> RigCamera:
    calibration = read_calibration(directory / entry.calibration)
    validate_image_size(calibration.width, calibration.height)
    return RigCamera(
        resolve_source(directory, entry.source), calibration, entry.make_matrix(f"camera {name}")
    )


def read_rig_fields(path: Path) -> dict[str, Any]:
    """Return the file's YAML mapping with lowercase keys, without validating it."""
    content = read_small_file(path)
    with prefix_errors(path):
        return lowercase_rig_keys(parse_mapping(content))


def resolve_source(directory: Path, source: str) -> str:
    """Resolve a file against directory. A device, stream or topic is returned unchanged."""
    path = directory / source.replace("\\", "/")
    return str(path) if path.exists() or ("." in path.name and "://" not in source) else source


def read_rig(path: Path, views: list[str] | None = None, require_extrinsics: bool = True) -> Rig:
    """Read a rig file, keeping only the cameras named in views (all, if it is empty).

    With require_extrinsics=False, as for an uncalibrated rig, each camera's pose is the identity.
    """
    fields = read_rig_fields(path)
    if not require_extrinsics and isinstance(camera_fields := fields.get("cameras"), dict):
        for entry in camera_fields.values():
            if isinstance(entry, dict):
                entry |= {"position": [0, 0, 0], "orientation": [0, 0, 0, 1]}
    with prefix_errors(path):
        rig_file = validate_rig_fields(fields)
        for name in views or []:
            if name not in rig_file.cameras:
                raise InputError(
                    f"there is no camera '{name}': choose from {', '.join(rig_file.cameras)}"
                )
        cameras = {
            name: _load_camera(name, entry, path.parent)
            for name, entry in rig_file.cameras.items()
            if not views or name in views
        }
        is_recording = rig_file.tracker is not None and rig_file.tracker.is_recording
        tools = {
            name: _load_tool(name, entry, path.parent, is_recording)
            for name, entry in rig_file.tools.items()
        }
    return Rig(cameras, tools, rig_file.tracker)
