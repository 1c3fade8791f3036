"""A software rasterizer for triangle meshes."""

import numpy as np

from endo_nav.geometry.camera import PinholeCamera
from endo_nav.geometry.mesh import Mesh
from endo_nav.geometry.transforms import invert_transform, transform_points
from endo_nav.runtime.arrays import Array
from endo_nav.runtime.jit import jit_nogil

BACKGROUND_COLOR = (18, 18, 22)


@jit_nogil
def rasterize_faces(
    pixels: Array,
    depths: Array,
    faces: Array,
    colors: Array,
    face_intensities: Array,
    image: Array,
    inverse_depth: Array,
) -> None:
    """Draw faces (m, 3) by scanline, with perspective-correct colors times face_intensities (m,).

    pixels (n, 2), depths (n,) and colors (n, channels) describe the vertices. inverse_depth
    (size, size) is the z-buffer, 0 where empty. image is (size, size, channels); if it has no
    rows, only the z-buffer is drawn. Faces with a vertex behind the camera are skipped.
    """
    max_coordinate = len(inverse_depth) - 1
    for n in range(len(faces)):
        a, b, c = faces[n]
        ax, ay = pixels[a]
        bx, by = pixels[b]
        cx, cy = pixels[c]
        area = (bx - ax) * (cy - ay) - (by - ay) * (cx - ax)
        if min(depths[a], depths[b], depths[c]) <= 1e-9 or area == 0:
            continue
        top = int(np.ceil(max(min(ay, by, cy), 0)))
        bottom = int(np.floor(min(max(ay, by, cy), max_coordinate)))
        for v in range(top, bottom + 1):
            left = float(max_coordinate + 1)
            right = -1.0
            for x0, y0, x1, y1 in ((ax, ay, bx, by), (bx, by, cx, cy), (cx, cy, ax, ay)):
                if min(y0, y1) <= v <= max(y0, y1) and y0 != y1:
                    crossing = x0 + (v - y0) * (x1 - x0) / (y1 - y0)
                    left = min(left, crossing)
                    right = max(right, crossing)
            first_column = int(np.ceil(max(left, 0)))
            last_column = int(np.floor(min(right, max_coordinate)))
            for u in range(first_column, last_column + 1):
                barycentric_b = ((u - ax) * (cy - ay) - (v - ay) * (cx - ax)) / area
                barycentric_c = ((bx - ax) * (v - ay) - (by - ay) * (u - ax)) / area
                weight_a = (1 - barycentric_b - barycentric_c) / depths[a]
                weight_b = barycentric_b / depths[b]
                weight_c = barycentric_c / depths[c]
                if weight_a + weight_b + weight_c > inverse_depth[v, u]:
                    inverse_depth[v, u] = weight_a + weight_b + weight_c
                    for k in range(image.shape[2] if len(image) else 0):
                        image[v, u, k] = (
                            face_intensities[n]
                            * (
                                weight_a * colors[a, k]
                                + weight_b * colors[b, k]
                                + weight_c * colors[c, k]
                            )
                            / (weight_a + weight_b + weight_c)
                        )


def draw_mesh(mesh: Mesh, T_mesh_camera: Array, camera: PinholeCamera) -> tuple[Array, Array]:
    """Return a uint8 RGB image of mesh, lit from the camera, and its depth (0 where empty)."""
    points = transform_points(invert_transform(T_mesh_camera), mesh.vertices)
    normals = mesh.compute_face_normals() @ T_mesh_camera[:3, :3]
    view_directions = -points[mesh.faces[:, 0]]
    cosines = np.sum(normals * view_directions, axis=1) / (
        np.linalg.norm(normals, axis=1) * np.linalg.norm(view_directions, axis=1) + 1e-30
    )
    image = np.full((camera.size, camera.size, 3), BACKGROUND_COLOR, np.uint8)
    inverse_depth = np.zeros((camera.size, camera.size))
    rasterize_faces(
        camera.project_points(points),
        points[:, 2].copy(),
        mesh.faces,
        mesh.colors,
        0.4 + 0.6 * np.abs(cosines),
        image,
        inverse_depth,
    )
    depth = np.divide(1, inverse_depth, out=np.zeros_like(inverse_depth), where=inverse_depth > 0)
    return image, depth
