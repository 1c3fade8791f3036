"""Mesh files. trimesh is imported on use, so that bad input is refused without waiting for it."""

import re
from pathlib import Path

import numpy as np

from endo_nav.geometry.mesh import Mesh
from endo_nav.io.files import write_atomically
from endo_nav.runtime.arrays import Array
from endo_nav.runtime.errors import InputError

MESH_SUFFIXES = (".ply", ".stl", ".obj")
_MAX_FILE_SIZE_MB = 256
_DEFAULT_COLOR = (200, 200, 200)


def write_mesh(
    path: Path,
    mesh: Mesh,
    comment: str = "",
    vertex_fields: dict[str, Array] | None = None,
    face_fields: dict[str, Array] | None = None,
) -> None:
    """Write a binary PLY file, with one property for each of the fields."""
    import trimesh

    shape = trimesh.Trimesh(
        mesh.vertices,
        mesh.faces,
        vertex_colors=mesh.colors,
        vertex_attributes=vertex_fields,
        face_attributes=face_fields,
        process=False,
    )
    content = trimesh.exchange.ply.export_ply(shape, vertex_normal=False)
    if comment:
        element = b"element vertex"
        content = content.replace(element, f"comment {comment}\n".encode() + element, 1)
    write_atomically(path, content)


def _count_faces(path: Path) -> int:
    """Return a lower bound of the number of faces, without building the mesh."""
    with path.open("rb") as file:
        header = file.read(4096)
        if match := re.search(rb"^element face (\d{1,18})", header, re.MULTILINE):
            return int(match[1])
        binary_stl_count = int.from_bytes(header[80:84], "little")
        if 84 + 50 * binary_stl_count == path.stat().st_size:
            return binary_stl_count
        marker = b"\nf " if path.suffix.lower() == ".obj" else b"endfacet"
        return sum(chunk.count(marker) for chunk in iter(lambda: file.read(2**22), b""))


def read_mesh(
    path: Path, max_faces: int | None = None, name: str = "", is_welded: bool = False
) -> Mesh:
    """Read a mesh in the file's own units. Error messages use `name` in place of the path.

    `is_welded` skips the merging of duplicate vertices, which a run's own meshes do not have.
    """
    name = name or str(path)
    try:
        if path.stat().st_size > _MAX_FILE_SIZE_MB * 2**20:
            raise InputError(f"{name} is over the limit of {_MAX_FILE_SIZE_MB} MB for a mesh")
        if max_faces is not None and _count_faces(path) > max_faces:
            raise InputError(f"{name} is over the limit of {max_faces} faces")
        with path.open("rb") as file:
            import trimesh

            scene = trimesh.load_scene(
                file, path.suffix[1:].lower(), skip_materials=True, process=not is_welded
            )
            # to_mesh copies and hashes every array, which a run's single mesh does not need.
            shape = next(iter(scene.geometry.values())) if is_welded else scene.to_mesh()
    except InputError:
        raise
    except Exception as error:  # trimesh has no error type of its own.
        reason = getattr(error, "strerror", None) or "it is incomplete or has another format"
        raise InputError(f"{name} cannot be read as a mesh: {reason}") from error
    if len(shape.faces) == 0:
        raise InputError(f"{name} holds no triangles")
    has_colors = isinstance(shape.visual, trimesh.visual.ColorVisuals)
    colors = shape.visual.vertex_colors[:, :3] if has_colors else _DEFAULT_COLOR
    return Mesh(np.array(shape.vertices), np.array(shape.faces, np.int32)).set_colors(colors)
