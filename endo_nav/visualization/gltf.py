"""Binary glTF files of a textured mesh.

A file records a checksum of its source mesh, so that `register` need not map the texture again.
"""

import io
import json
import struct
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from endo_nav.geometry.mesh import Mesh
from endo_nav.runtime.arrays import Array
from endo_nav.visualization.texture import TexturedMesh

_SRGB_GAMMA = 2.2
_CHECKSUM_KEY = "source_mesh_crc32"
# The magic, version and file length, then the length and type of the JSON chunk.
_HEADER = struct.Struct("<4sIII4s")
_CHUNK_HEADER_SIZE = 8


def _compute_checksum(mesh: Mesh) -> int:
    """It is the same after a round trip through a PLY file."""
    return zlib.crc32(mesh.vertices.astype("<f4").tobytes() + mesh.faces.astype("<i4").tobytes())


def _split_chunks(content: bytes) -> tuple[Any, bytearray]:
    """Return the JSON document, and the binary chunk with its header."""
    _, _, file_length, json_length, _ = _HEADER.unpack_from(content)
    if file_length != len(content):
        raise ValueError(f"the glTF file has {len(content)} of {file_length} bytes")
    end = _HEADER.size + json_length
    return json.loads(content[_HEADER.size : end]), bytearray(content[end:])


def format_gltf(textured_mesh: TexturedMesh, source_mesh: Mesh) -> bytes:
    import trimesh  # slow, so it is not imported before the input is validated

    scene = trimesh.Scene(metadata={_CHECKSUM_KEY: _compute_checksum(source_mesh)})
    mesh = textured_mesh.mesh
    if len(mesh.faces):
        jpeg = io.BytesIO()
        Image.fromarray(textured_mesh.texture).save(jpeg, "JPEG", quality=90)
        material = trimesh.visual.material.PBRMaterial(
            baseColorTexture=Image.open(jpeg), metallicFactor=0.0, doubleSided=True
        )
        # In trimesh, v increases upward.
        uv = (textured_mesh.texture_pixels + 0.5) / len(textured_mesh.texture) * (1, -1) + (0, 1)
        visual = trimesh.visual.TextureVisuals(uv, material)
        shape = trimesh.Trimesh(mesh.vertices, mesh.faces, visual=visual, process=False)
        scene.add_geometry(shape, geom_name="textured")
    mesh = textured_mesh.untextured_mesh
    if len(mesh.faces):
        # glTF's vertex colors are linear, unlike its textures.
        colors = np.rint(255 * (mesh.colors / 255) ** _SRGB_GAMMA).astype(np.uint8)
        material = trimesh.visual.material.PBRMaterial(metallicFactor=0.0, doubleSided=True)
        visual = trimesh.visual.TextureVisuals(material=material)
        visual.vertex_attributes["color"] = np.insert(colors, 3, 255, axis=1)
        shape = trimesh.Trimesh(mesh.vertices, mesh.faces, visual=visual, process=False)
        scene.add_geometry(shape, geom_name="vertex_colored")
    return bytes(scene.export(file_type="glb"))


def read_gltf(path: Path, source_mesh: Mesh) -> bytes | None:
    """Return the file's content if format_gltf made it from source_mesh, and otherwise None."""
    try:
        content = path.read_bytes()
        checksum = _split_chunks(content)[0]["scenes"][0]["extras"][_CHECKSUM_KEY]
    except (OSError, ValueError, LookupError, TypeError, struct.error):
        return None
    return content if checksum == _compute_checksum(source_mesh) else None


def transform_gltf(content: bytes, transform_points: Callable[[Array], Array]) -> bytes:
    """Transform the vertices of a result of format_gltf. trimesh would encode the texture again."""
    document, binary_chunk = _split_chunks(content)
    del document["scenes"][0]["extras"]
    for mesh in document["meshes"]:
        accessor = document["accessors"][mesh["primitives"][0]["attributes"]["POSITION"]]
        offset = _CHUNK_HEADER_SIZE + document["bufferViews"][accessor["bufferView"]]["byteOffset"]
        vertices = np.frombuffer(binary_chunk, "<f4", 3 * accessor["count"], offset).reshape(-1, 3)
        vertices[:] = transform_points(vertices)
        accessor["min"] = [float(axis.min()) for axis in vertices.T]
        accessor["max"] = [float(axis.max()) for axis in vertices.T]
    text = json.dumps(document).encode()
    text += b" " * (-len(text) % 4)
    file_length = _HEADER.size + len(text) + len(binary_chunk)
    return _HEADER.pack(b"glTF", 2, file_length, len(text), b"JSON") + text + binary_chunk
