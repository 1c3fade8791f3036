"""Triangle meshes and isosurface extraction."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np
from scipy import sparse
from skimage.measure import marching_cubes

from endo_nav.geometry.transforms import transform_points
from endo_nav.runtime.arrays import Array


@dataclass(frozen=True)
class Mesh:
    """An immutable triangle mesh whose faces are counterclockwise as seen from the air."""

    vertices: Array = field(default_factory=lambda: np.zeros((0, 3), np.float32))
    faces: Array = field(default_factory=lambda: np.zeros((0, 3), np.int32))
    colors: Array = field(default_factory=lambda: np.zeros((0, 3), np.uint8))  # RGB, per vertex.

    def transform_vertices(self, T: Array) -> "Mesh":
        return replace(self, vertices=transform_points(T, self.vertices))

    def set_colors(self, colors: Array | tuple[int, int, int]) -> "Mesh":
        """Return a copy with one RGB color, or with (n, 3) vertex colors."""
        return replace(self, colors=np.broadcast_to(colors, self.vertices.shape).astype(np.uint8))

    def select_faces(self, selection: Array) -> "Mesh":
        """Return the faces that a mask or an index array selects, and only their vertices."""
        faces = self.faces[selection]
        vertex_mask = np.zeros(len(self.vertices), bool)
        vertex_mask[faces] = True
        new_indices = np.cumsum(vertex_mask, dtype=np.int32) - 1
        return Mesh(self.vertices[vertex_mask], new_indices[faces], self.colors[vertex_mask])

    def compute_face_normals(self) -> Array:
        """Return (m, 3) normals, each with its face's area as its length."""
        a, b, c = np.moveaxis(self.vertices[self.faces], 1, 0)
        return np.cross(b - a, c - a) / 2

    def sample_points(self, count: int) -> tuple[Array, Array]:
        """Return (count, 3) seeded, uniformly distributed surface points and their face indices."""
        rng = np.random.default_rng(0)
        areas = np.linalg.norm(self.compute_face_normals(), axis=1)
        face_indices = rng.choice(len(areas), count, p=areas / areas.sum())
        barycentric = rng.dirichlet(np.ones(3), count)
        points = np.einsum("nk,nkj->nj", barycentric, self.vertices[self.faces[face_indices]])
        return points, face_indices

    def remove_small_components(self, min_face_count: int) -> "Mesh":
        """Return the vertex-connected components with at least min_face_count faces."""
        edges = (self.faces.ravel(), np.roll(self.faces, 1, 1).ravel())
        shape = (len(self.vertices), len(self.vertices))
        graph = sparse.coo_matrix((np.ones(self.faces.size, bool), edges), shape)
        _, vertex_labels = sparse.csgraph.connected_components(graph, directed=False)
        face_labels = vertex_labels[self.faces[:, 0]]
        return self.select_faces(np.bincount(face_labels)[face_labels] >= min_face_count)

    def cluster_vertices(self, voxel_size: float) -> "Mesh":
        """Merge the vertices in each voxel into their mean, and drop the faces that degenerate."""
        offsets = self.vertices - self.vertices.min(0, initial=0)
        voxel_keys = np.floor(offsets / voxel_size).astype(np.int64) @ np.array([2**42, 2**21, 1])
        _, labels, counts = np.unique(voxel_keys, return_inverse=True, return_counts=True)
        columns = (*self.vertices.T, *self.colors.T)
        means = np.stack([np.bincount(labels, column) / counts for column in columns], axis=1)
        faces = labels[self.faces].astype(np.int32)
        mesh = Mesh(means[:, :3], faces, means[:, 3:].astype(np.uint8))
        return mesh.select_faces((faces != np.roll(faces, 1, 1)).all(1))


def concatenate_meshes(meshes: Sequence[Mesh]) -> Mesh:
    meshes = [Mesh(), *meshes]
    offsets = np.cumsum([0, *(len(mesh.vertices) for mesh in meshes[:-1])], dtype=np.int32)
    return Mesh(
        np.concatenate([mesh.vertices for mesh in meshes]),
        np.concatenate([mesh.faces + offset for mesh, offset in zip(meshes, offsets, strict=True)]),
        np.concatenate([mesh.colors for mesh in meshes]),
    )


def extract_isosurface(values: Array, origin: Array, spacing: float) -> Mesh:
    """Return the zero level set of a voxel grid that is positive in air, by marching cubes."""
    if not values.min() < 0 < values.max():
        return Mesh()
    vertices, faces, _, _ = marching_cubes(values, 0.0)  # type: ignore[no-untyped-call]
    return Mesh(vertices * spacing + origin, faces).set_colors((200, 200, 200))
