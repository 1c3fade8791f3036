"""A 3D Slicer scene: the CT, the surface with its distance to the CT, and the trajectory."""

from pathlib import Path
from xml.etree import ElementTree

import numpy as np

from endo_nav.geometry.mesh import Mesh
from endo_nav.geometry.primitives import make_solid_of_revolution
from endo_nav.geometry.voxel_grid import VoxelGrid
from endo_nav.io.files import write_atomically
from endo_nav.io.volume_files import RAS_TO_LPS
from endo_nav.runtime.arrays import Array, subsample_uniformly
from endo_nav.runtime.errors import EndoNavError
from endo_nav.visualization.colors import SCOPE_COLOR, SIGNED_DISTANCE_LIMIT_MM

SIGNED_DISTANCE_FIELD = "signed_distance_mm"
_MAX_SEQUENCE_LENGTH = 10_000  # Slicer creates one node for each item
_SCOPE_PROFILE_MM = [(0.0, 0.6), (2.0, 1.5), (20.0, 1.5)]  # distance behind the lens, radius


def convert_poses_to_ras_mm(ct_poses: Array) -> Array:
    """Convert poses (..., 4, 4) in LPS metres to Slicer's RAS millimetres."""
    ras_poses = RAS_TO_LPS @ ct_poses  # which is its own inverse
    ras_poses[..., :3, 3] *= 1000
    return np.asarray(ras_poses)


def format_vtk_mesh(mesh: Mesh, space: str, point_fields: dict[str, Array]) -> bytes:
    """Return legacy binary VTK polydata. `space` is LPS or RAS; a field is one float a vertex."""
    vertex_count, face_count = len(mesh.vertices), len(mesh.faces)
    parts = [
        f"# vtk DataFile Version 4.2\nSPACE={space}\nBINARY\nDATASET POLYDATA\n".encode(),
        f"POINTS {vertex_count} float\n".encode() + mesh.vertices.astype(">f4").tobytes(),
        f"\nPOLYGONS {face_count} {4 * face_count}\n".encode(),
        np.insert(mesh.faces, 0, 3, axis=1).astype(">i4").tobytes(),
        f"\nPOINT_DATA {vertex_count}\n".encode(),
    ]
    for name, values in point_fields.items():
        parts.append(f"SCALARS {name} float 1\nLOOKUP_TABLE default\n".encode())
        parts.append(values.astype(">f4").tobytes() + b"\n")
    return b"".join(parts)


def format_transform_sequence(times_s: Array, ct_poses: Array) -> str:
    """Return a sequence metafile of EndoscopeToRas, in mm, from ct_poses (n, 4, 4) in LPS metres.

    Slicer takes these matrices as they are, with no conversion between LPS and RAS.
    """
    ras_poses = convert_poses_to_ras_mm(ct_poses)
    lines = ["ObjectType = Image", "NDims = 3", f"DimSize = 0 0 {len(times_s)}"]
    lines += ["BinaryData = True", "ElementType = MET_UCHAR", "Kinds = domain domain list"]
    for index, (time_s, pose) in enumerate(zip(times_s, ras_poses, strict=True)):
        prefix = f"Seq_Frame{index:04d}_"
        lines += [
            f"{prefix}EndoscopeToRasTransform = {' '.join(f'{x:.6f}' for x in pose.ravel())}",
            f"{prefix}EndoscopeToRasTransformStatus = OK",
            f"{prefix}Timestamp = {time_s:.3f}",
        ]
    return "\n".join([*lines, "ElementDataFile = LOCAL", ""])


class _SceneBuilder:
    def __init__(self) -> None:
        self._root = ElementTree.Element("MRML", version="Slicer4.4.0")

    def add_node(
        self, tag: str, node_id: str, references: dict[str, str] | None = None, **attributes: str
    ) -> str:
        """`references` maps each role to a node ID. Returns node_id."""
        if references:
            attributes["references"] = "".join(f"{role}:{to};" for role, to in references.items())
        ElementTree.SubElement(self._root, tag, attributes, id=node_id)
        return node_id

    def add_volume(self, file_name: str, window_hu: float, level_hu: float) -> None:
        storage = self.add_node(
            "VolumeArchetypeStorage", "vtkMRMLVolumeArchetypeStorageNode1", fileName=file_name
        )
        display = self.add_node(
            "VolumeDisplay",
            "vtkMRMLScalarVolumeDisplayNode1",
            colorNodeID="vtkMRMLColorTableNodeGrey",
            autoWindowLevel="0",
            window=f"{window_hu:g}",
            level=f"{level_hu:g}",
        )
        references = {"storage": storage, "display": display}
        volume = self.add_node("Volume", "vtkMRMLScalarVolumeNode1", references, name="CT")
        for view in ("Red", "Yellow", "Green"):
            self.add_node(
                "SliceComposite",
                f"vtkMRMLSliceCompositeNode{view}",
                {"backgroundVolume": volume},
                singletonTag=view,
                layoutName=view,
            )

    def add_model(
        self, name: str, file_name: str, references: dict[str, str], **display_attributes: str
    ) -> None:
        number = len(self._root.findall("Model")) + 1
        storage = self.add_node(
            "ModelStorage", f"vtkMRMLModelStorageNode{number}", fileName=file_name
        )
        display = self.add_node(
            "ModelDisplay",
            f"vtkMRMLModelDisplayNode{number}",
            None,
            visibility="true",
            visibility2D="true",
            backfaceCulling="false",
            **display_attributes,
        )
        references = references | {"storage": storage, "display": display}
        self.add_node("Model", f"vtkMRMLModelNode{number}", references, name=name)

    def add_transform_sequence(self, file_name: str, first_pose: Array, rate_fps: float) -> str:
        """Return the ID of the transform that follows the sequence."""
        storage = self.add_node(
            "LinearTransformSequenceStorage",
            "vtkMRMLLinearTransformSequenceStorageNode1",
            fileName=file_name,
        )
        sequence = self.add_node(
            "Sequence",
            "vtkMRMLSequenceNode1",
            {"storage": storage},
            name="Trajectory",
            indexName="time",
            indexUnit="s",
            indexType="numeric",
        )
        transform = self.add_node(
            "LinearTransform",
            "vtkMRMLLinearTransformNode1",
            name="EndoscopeToRas",
            matrixTransformToParent=" ".join(f"{x:.6f}" for x in first_pose.ravel()),
        )
        self.add_node(
            "SequenceBrowser",
            "vtkMRMLSequenceBrowserNode1",
            {"sequenceNodeRef0": sequence, "dataNodeRef0": transform},
            name="Trajectory browser",
            virtualNodePostfixes="0",
            selectedItemNumber="0",
            playbackRateFps=f"{rate_fps:.3g}",
        )
        return transform

    def format_scene(self) -> bytes:
        ElementTree.indent(self._root)
        return bytes(ElementTree.tostring(self._root, "UTF-8", xml_declaration=True))


def write_slicer_scene(
    directory: Path,
    mesh_mm: Mesh,
    signed_distances_mm: Array,
    hounsfield: VoxelGrid | None,
    times_s: Array,
    ct_poses: Array,
    window_level_hu: tuple[float, float],
) -> None:
    """Write scene.mrml and its files. mesh_mm is in LPS mm; ct_poses (n, 4, 4) are in metres."""
    surface = format_vtk_mesh(mesh_mm, "LPS", {SIGNED_DISTANCE_FIELD: signed_distances_mm})
    write_atomically(directory / "distance_to_ct.vtk", surface)
    scene = _SceneBuilder()
    if hounsfield is not None:
        from endo_nav.io.ct import write_ct_volume  # imports SimpleITK

        try:
            write_ct_volume(directory / "ct.nrrd", hounsfield)
        except RuntimeError as error:
            raise EndoNavError(f"cannot write {directory / 'ct.nrrd'}") from error
        scene.add_volume("ct.nrrd", *window_level_hu)

    scene.add_model(
        "Surface",
        "distance_to_ct.vtk",
        {},
        scalarVisibility="true",
        activeScalarName=SIGNED_DISTANCE_FIELD,
        scalarRangeFlag="UseManual",
        scalarRange=f"{-SIGNED_DISTANCE_LIMIT_MM:g} {SIGNED_DISTANCE_LIMIT_MM:g}",
        colorNodeID="vtkMRMLColorTableNodeFileDivergingBlueRed.txt",
    )

    if len(times_s):
        times_s = subsample_uniformly(times_s, _MAX_SEQUENCE_LENGTH)
        ct_poses = subsample_uniformly(ct_poses, _MAX_SEQUENCE_LENGTH)
        write_atomically(
            directory / "trajectory.seq.mha", format_transform_sequence(times_s, ct_poses)
        )
        rate_fps = len(times_s) / max(float(np.ptp(times_s)), 1.0)
        first_pose = convert_poses_to_ras_mm(ct_poses[0])
        transform = scene.add_transform_sequence("trajectory.seq.mha", first_pose, rate_fps)
        # The model is in the optical frame; RAS tells Slicer to leave its coordinates unchanged.
        scope = make_solid_of_revolution(_SCOPE_PROFILE_MM, SCOPE_COLOR)
        write_atomically(directory / "endoscope.vtk", format_vtk_mesh(scope, "RAS", {}))
        color = " ".join(f"{channel / 255:.2f}" for channel in SCOPE_COLOR)
        scene.add_model("Endoscope", "endoscope.vtk", {"transform": transform}, color=color)
    write_atomically(directory / "scene.mrml", scene.format_scene())
