"""Gouraud shading of meshes under a surgical light. Light gray vertices are polished steel."""

from dataclasses import dataclass

import cv2
import numpy as np

from endo_nav.geometry.camera import PinholeCamera
from endo_nav.geometry.mesh import Mesh
from endo_nav.geometry.rasterizer import rasterize_faces
from endo_nav.geometry.transforms import invert_transform, transform_points
from endo_nav.runtime.arrays import Array
from endo_nav.runtime.jit import jit_nogil

_SUPERSAMPLING_FACTOR = 2
_NOISE_PERIOD_ROWS = 163  # Sampling noise for every row would take longer than rendering.


@dataclass(frozen=True)
class Lighting:
    light_direction: Array  # (3,) unit vector toward the light.
    environment_colors: Array  # (2, 3) RGB in [0, 1], reflected from below and above the horizon.
    ambient: float = 0.4
    reflectivity: float = 0.5  # Of steel.
    blur_sigma_px: float = 0.6
    max_noise: int = 6  # In 8-bit intensity steps.

    @staticmethod
    def sample_parameters(rng: np.random.Generator, drape_color: Array) -> "Lighting":
        direction = rng.normal(0, 0.6, 3) + (0, 0, 1)
        lower_color = drape_color / 255 * rng.uniform(0.3, 1.2)
        weight = rng.random() ** 2
        ceiling_term = (1 - weight) * rng.uniform(0.2, 1.2) * rng.uniform(0.85, 1.1, 3)
        return Lighting(
            light_direction=direction / np.linalg.norm(direction),
            environment_colors=np.array([lower_color, weight * lower_color + ceiling_term]),
            ambient=rng.uniform(0.2, 0.7),
            reflectivity=rng.random() ** 0.5,
            blur_sigma_px=rng.uniform(0.2, 0.8),
            max_noise=int(rng.integers(1, 10)),
        )


@jit_nogil
def _shade_vertices(
    vertices: Array,
    faces: Array,
    colors: Array,
    camera_center: Array,
    light: Array,
    environment_colors: Array,
    ambient: float,
    reflectivity: float,
) -> tuple[Array, Array]:
    """Return (n, 4) uint8 vertex colors with zero alpha, and the (m,) mask of front faces.

    light is Lighting.light_direction.
    """
    normals = np.zeros((len(vertices), 3))
    front_mask = np.empty(len(faces), np.bool_)
    shaded_colors = np.zeros((len(vertices), 4), np.uint8)
    for n in range(len(faces)):
        a = faces[n, 0]
        b = faces[n, 1]
        c = faces[n, 2]
        camera_height = 0.0
        for i in range(3):
            j = (i + 1) % 3
            k = (i + 2) % 3
            component = (vertices[b, j] - vertices[a, j]) * (vertices[c, k] - vertices[a, k])
            component -= (vertices[b, k] - vertices[a, k]) * (vertices[c, j] - vertices[a, j])
            normals[a, i] += component
            normals[b, i] += component
            normals[c, i] += component
            camera_height += component * (camera_center[i] - vertices[a, i])
        front_mask[n] = camera_height > 0
    for n in range(len(vertices)):
        length = np.sqrt(normals[n, 0] ** 2 + normals[n, 1] ** 2 + normals[n, 2] ** 2) + 1e-30
        x = normals[n, 0] / length
        y = normals[n, 1] / length
        z = normals[n, 2] / length
        view_x = camera_center[0] - vertices[n, 0]
        view_y = camera_center[1] - vertices[n, 1]
        view_z = camera_center[2] - vertices[n, 2]
        distance = np.sqrt(view_x * view_x + view_y * view_y + view_z * view_z)
        view_dot_normal = x * view_x + y * view_y + z * view_z
        reflected_x = (2 * view_dot_normal * x - view_x) / distance
        reflected_y = (2 * view_dot_normal * y - view_y) / distance
        reflected_z = (2 * view_dot_normal * z - view_z) / distance
        diffuse = ambient + (1 - ambient) * (
            0.7 * max(x * light[0] + y * light[1] + z * light[2], 0)
            + 0.4 * max(view_dot_normal / distance, 0)
        )
        red = int(colors[n, 0])
        green = int(colors[n, 1])
        blue = int(colors[n, 2])
        min_channel = min(red, green, blue)
        is_steel = min_channel > 150 and max(red, green, blue) - min_channel < 16
        reflectance = reflectivity * is_steel
        upper_weight = min(max(0.5 + 1.5 * reflected_z, 0), 1)
        specular_cosine = reflected_x * light[0] + reflected_y * light[1] + reflected_z * light[2]
        specular = max(specular_cosine, 0) ** 12 * (30 + 150 * reflectance)
        for i in range(3):
            environment = (
                upper_weight * environment_colors[1, i]
                + (1 - upper_weight) * environment_colors[0, i]
            )
            intensity = (1 - reflectance) * diffuse + reflectance * environment
            shaded_colors[n, i] = min(colors[n, i] * intensity + specular, 255)
    return shaded_colors, front_mask


def render_mesh(
    scene: Mesh,
    T_scene_camera: Array,
    camera: PinholeCamera,
    background: Array,
    lighting: Lighting,
    rng: np.random.Generator,
    masked_vertex_count: int = 0,
) -> Array:
    """Return a (size, size, 4) uint8 RGBA image of scene over the RGB background.

    Alpha is the coverage by the faces of the first masked_vertex_count vertices.
    """
    large_camera = camera.resize_to(_SUPERSAMPLING_FACTOR * camera.size)
    points = transform_points(invert_transform(T_scene_camera), scene.vertices)
    colors, front_mask = _shade_vertices(
        scene.vertices,
        scene.faces,
        scene.colors,
        T_scene_camera[:3, 3].copy(),
        lighting.light_direction,
        lighting.environment_colors,
        lighting.ambient,
        lighting.reflectivity,
    )
    colors[:masked_vertex_count, 3] = 255
    image = cv2.resize(
        cv2.merge([background, np.zeros_like(background[..., 0])]),
        (large_camera.size, large_camera.size),
        interpolation=cv2.INTER_NEAREST,
    )
    rasterize_faces(
        large_camera.project_points(points),
        points[:, 2].copy(),
        scene.faces[front_mask],
        colors,
        np.ones(front_mask.sum()),
        image,
        np.zeros(image.shape[:2], np.float32),
    )
    image = cv2.resize(image, (camera.size, camera.size), interpolation=cv2.INTER_AREA)
    image = cv2.GaussianBlur(image, (3, 3), lighting.blur_sigma_px)
    noise_shape = (min(camera.size, _NOISE_PERIOD_ROWS), *image.shape[1:])
    noise = rng.integers(0, lighting.max_noise + 1, noise_shape, np.uint8)
    return cv2.add(image, np.resize(noise, image.shape))
