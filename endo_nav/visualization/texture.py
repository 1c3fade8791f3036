"""Texture mapping: each face of a mesh takes its pixels from the keyframe that resolves it best."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import cv2
import numpy as np

from endo_nav.geometry.frames import DepthMap
from endo_nav.geometry.mesh import Mesh
from endo_nav.geometry.transforms import invert_transform
from endo_nav.runtime.arrays import Array, subsample_uniformly
from endo_nav.runtime.jit import jit_nogil
from endo_nav.tracking.atlas import Atlas
from endo_nav.tracking.keyframes import correct_keyframe_image

_MAX_VIEW_COUNT = 100
_MAX_DEPTH_RATIO = 1.28  # between a visible vertex's depth and the view's own depth there
_MIN_COSINE = 0.15  # between a vertex's normal and its direction to the camera
_BORDER_PX = 2
_GAIN_GRID_SIZE = 32
_MAX_GAIN_SAMPLE_COUNT = 20_000


@dataclass(frozen=True)
class TextureView:
    T_map_camera: Array
    color_image: Array  # RGB bytes on the pixel grid of depth_map
    depth_map: DepthMap  # in map units; 0 where the image shows no tissue


@dataclass(frozen=True)
class TexturedMesh:
    mesh: Mesh  # the faces that a view sees, with a copy of a vertex for each view that textures it
    texture_pixels: Array  # (vertex_count, 2): (x, y) in `texture`
    texture: Array  # RGB bytes
    untextured_mesh: Mesh  # the other faces, which keep their vertex colors


def select_texture_views(atlas: Atlas, map_id: int) -> list[TextureView]:
    views = []
    for index in subsample_uniformly(atlas.get_keyframe_indices(map_id), _MAX_VIEW_COUNT):
        keyframe, state = atlas.keyframes[index], atlas.keyframe_states[index]
        depth_map = keyframe.depth_map.scale_depth(float(np.exp(state["log_scale"])))
        depth_map = replace(depth_map, depth=correct_keyframe_image(atlas, index, depth_map.depth))
        color_image = correct_keyframe_image(atlas, index, keyframe.color_image)
        views.append(TextureView(state["pose"], color_image, depth_map))
    return views


@jit_nogil
def _observe_vertices(
    vertices: Array,
    normals: Array,
    T_camera_map: Array,
    intrinsics: tuple[float, float, float],
    depth: Array,
    observations: Array,
) -> None:
    """Fill observations (n, 3) with each vertex's pixel (x, y) and its sampling density.

    The density is the cosine of incidence over the squared range, or 0 if it is not visible.
    """
    T = T_camera_map
    focal, cx, cy = intrinsics
    for n in range(len(vertices)):
        observations[n, 2] = 0
        px, py, pz = vertices[n, 0], vertices[n, 1], vertices[n, 2]
        z = T[2, 0] * px + T[2, 1] * py + T[2, 2] * pz + T[2, 3]
        if z <= 0:
            continue
        x = T[0, 0] * px + T[0, 1] * py + T[0, 2] * pz + T[0, 3]
        y = T[1, 0] * px + T[1, 1] * py + T[1, 2] * pz + T[1, 3]
        u = focal * x / z + cx
        v = focal * y / z + cy
        if not (0 <= u <= depth.shape[1] - 1 and 0 <= v <= depth.shape[0] - 1):
            continue
        if not z / _MAX_DEPTH_RATIO < depth[int(v + 0.5), int(u + 0.5)] < z * _MAX_DEPTH_RATIO:
            continue
        squared_range = x * x + y * y + z * z
        cosine = 0.0
        for axis in range(3):
            cosine -= normals[n, axis] * (T[0, axis] * x + T[1, axis] * y + T[2, axis] * z)
        cosine /= np.sqrt(squared_range)
        if cosine > _MIN_COSINE:
            observations[n, 0] = u
            observations[n, 1] = v
            observations[n, 2] = cosine / squared_range


@jit_nogil
def _assign_faces(
    faces: Array,
    observations: Array,
    view_index: int,
    best_densities: Array,
    view_indices: Array,
    corner_pixels: Array,
) -> None:
    """Assign to view_index each face whose lowest vertex density exceeds its best so far."""
    for n in range(len(faces)):
        a, b, c = faces[n, 0], faces[n, 1], faces[n, 2]
        density = min(observations[a, 2], observations[b, 2], observations[c, 2])
        if density > best_densities[n]:
            best_densities[n] = density
            view_indices[n] = view_index
            for corner in range(3):
                for axis in range(2):
                    corner_pixels[n, corner, axis] = observations[faces[n, corner], axis]


def _correct_illumination(image: Array, pixels: Array, vertex_colors: Array) -> Array:
    """Match the low frequencies of `image` to the fused vertex colors at `pixels`.

    The light moves with the camera, so uncorrected views would meet in visible seams.
    """
    columns, rows = np.rint(pixels).astype(int).T
    cells = np.ravel_multi_index(
        (rows * _GAIN_GRID_SIZE // len(image), columns * _GAIN_GRID_SIZE // len(image)),
        (_GAIN_GRID_SIZE, _GAIN_GRID_SIZE),
    )
    blurred_sums = []
    for values in (vertex_colors, image[rows, columns]):
        sums = [np.bincount(cells, channel + 1.0, _GAIN_GRID_SIZE**2) for channel in values.T]
        grid = np.stack(sums, axis=-1).reshape(_GAIN_GRID_SIZE, _GAIN_GRID_SIZE, 3)
        blurred_sums.append(cv2.GaussianBlur(grid.astype(float), (0, 0), 0.8) + 1e-9)
    gain = cv2.resize(blurred_sums[0] / blurred_sums[1], image.shape[:2])
    return np.asarray((image * gain).clip(0, 255), np.uint8)


def build_textured_mesh(mesh: Mesh, views: Sequence[TextureView]) -> TexturedMesh:
    """`views` is not empty. The texture is a square grid of their images."""
    vertices = mesh.vertices.astype(np.float32)
    corner_normals = np.repeat(mesh.compute_face_normals(), 3, axis=0)
    normals: Array = np.column_stack(
        [np.bincount(mesh.faces.ravel(), axis, len(vertices)) for axis in corner_normals.T]
    )
    normals = normals / (np.linalg.norm(normals, axis=1, keepdims=True) + 1e-30)

    tile_size = max(len(view.color_image) for view in views)
    column_count = math.isqrt(len(views) - 1) + 1
    texture = np.zeros((column_count * tile_size, column_count * tile_size, 3), np.uint8)
    best_densities = np.zeros(len(mesh.faces), np.float32)
    view_indices = np.full(len(mesh.faces), -1)
    corner_pixels = np.zeros((len(mesh.faces), 3, 2), np.float32)
    observations = np.zeros(vertices.shape, np.float32)
    faces = np.ascontiguousarray(mesh.faces, np.int32)
    tile_corners = tile_size * np.column_stack(np.divmod(np.arange(len(views)), column_count))
    for view_index, (view, (top, left)) in enumerate(zip(views, tile_corners, strict=True)):
        # Erosion keeps bilinear samples away from masked pixels and from the next tile.
        valid_mask = (view.depth_map.depth > 0).view(np.uint8)
        valid_mask = cv2.erode(valid_mask, None, iterations=_BORDER_PX, borderValue=(0,))  # type: ignore[call-overload]
        depth = (view.depth_map.depth * valid_mask).astype(np.float32)
        T_camera_map = invert_transform(view.T_map_camera)
        intrinsics = view.depth_map.camera.intrinsics
        _observe_vertices(vertices, normals, T_camera_map, intrinsics, depth, observations)
        _assign_faces(faces, observations, view_index, best_densities, view_indices, corner_pixels)
        indices = subsample_uniformly(
            np.flatnonzero(observations[:, 2] > 0), _MAX_GAIN_SAMPLE_COUNT
        )
        image = _correct_illumination(
            view.color_image, observations[indices, :2], mesh.colors[indices]
        )
        texture[top : top + len(image), left : left + len(image)] = image
    corner_pixels += tile_corners[view_indices, None, ::-1]

    textured_mask = view_indices >= 0
    keys = view_indices[textured_mask, None] * len(vertices) + mesh.faces[textured_mask]
    unique_keys, corner_indices, new_faces = np.unique(keys, return_index=True, return_inverse=True)
    vertex_indices = unique_keys % len(vertices)
    return TexturedMesh(
        Mesh(vertices[vertex_indices], new_faces.reshape(-1, 3), mesh.colors[vertex_indices]),
        corner_pixels[textured_mask].reshape(-1, 2)[corner_indices],
        texture,
        mesh.select_faces(~textured_mask),
    )
