"""Pose hypotheses for an instrument in the endoscope's image, without training or a first pose.

Color finds the shaft, but not the tip, which reflects the mucosa. So poses are sampled around the
achromatic region, and evolved under a directional chamfer score of a tube's contour.
"""

from itertools import product

import cv2
import numpy as np

from endo_nav.geometry.camera import PinholeCamera
from endo_nav.geometry.frames import Frame
from endo_nav.geometry.transforms import (
    align_z_axes,
    convert_rotvec_to_pose,
    invert_transform,
    make_transform,
    transform_points,
)
from endo_nav.runtime.arrays import Array
from endo_nav.runtime.jit import jit_inline, jit_nogil
from endo_nav.tools.edges import transform_row_vector
from endo_nav.tools.instrument_segmentation import InstrumentRegion
from endo_nav.tools.rays import make_homogeneous, normalize_vectors

_EDGE_IMAGE_SIZE_PX = 192
_ORIENTATION_COUNT = 8
_EDGE_QUANTILES = (0.88, 0.94)  # of the gradient: Canny's thresholds
_MIN_TIP_RANGE_M = 0.003
_MAX_TIP_RANGE_M = 0.04
_INITIAL_SAMPLE_COUNT = 1200
_LINEAGE_COUNT = 24
_CHILD_COUNT = 16
# For each generation: the size of the mutations, and the chamfer distance that earns no reward.
_GENERATIONS = ((1.0, 7.0), (0.7, 6.0), (0.6, 5.0), (0.5, 4.0), (0.4, 3.0), (0.3, 3.0), (0.2, 2.5))
# Of the parameters: tip ray (2), log tip range, entry ray (2), log entry range, roll.
_MUTATION_SIGMAS = np.array([0.04, 0.04, 0.15, 0.04, 0.04, 0.1, 0.3])
_SLIDES_M = np.linspace(-0.008, 0.01, 25)
_ROLLS_RAD = np.linspace(0, 2 * np.pi, 24, endpoint=False)
_CAP_ANGLES_RAD = np.radians([-60, -20, 20, 60])


def compute_chamfer_maps(frame: Frame) -> Array:
    """Return (orientation, row, column): the distance in pixels to an edge of that orientation.

    It is -1 outside the field of view.
    """
    image, field_mask = frame.resize_frame(_EDGE_IMAGE_SIZE_PX)
    interior = cv2.erode(field_mask.astype(np.uint8), np.ones((7, 7), np.uint8), borderValue=0) > 0
    log_image = np.log(image.astype(np.float32) + 20)
    gradients = cv2.Sobel(log_image, -1, 1, 0) + 1j * cv2.Sobel(log_image, -1, 0, 1)
    strongest = np.take_along_axis(gradients, np.abs(gradients).argmax(2)[..., None], 2)[..., 0]
    dx, dy = ((1000 * part).astype(np.int16) for part in (strongest.real, strongest.imag))
    low, high = 1000 * np.quantile(np.abs(strongest)[interior], _EDGE_QUANTILES)
    is_edge = (cv2.Canny(dx, dy, low, high, L2gradient=True) > 0) & interior
    orientations = np.angle(strongest) / np.pi * _ORIENTATION_COUNT
    maps = []
    for index in range(_ORIENTATION_COUNT):
        is_aligned = (orientations - index + 1) % _ORIENTATION_COUNT < 2
        maps.append(
            cv2.distanceTransform((~(is_edge & is_aligned)).astype(np.uint8), cv2.DIST_L2, 3)
        )
    return np.where(interior, np.array(maps), -1)


type _Vector = tuple[float, float, float]


@jit_inline
def _dot(a: _Vector, b: _Vector) -> float:
    return a[0] * b[0] + a[1] * b[1] + a[2] * b[2]


@jit_inline
def _cross(a: _Vector, b: _Vector) -> _Vector:
    return a[1] * b[2] - a[2] * b[1], a[2] * b[0] - a[0] * b[2], a[0] * b[1] - a[1] * b[0]


@jit_inline
def _combine(s: float, a: _Vector, t: float, b: _Vector) -> _Vector:
    return s * a[0] + t * b[0], s * a[1] + t * b[1], s * a[2] + t * b[2]


@jit_inline
def _normalize(a: _Vector) -> _Vector:
    return _combine(1 / np.sqrt(_dot(a, a) + 1e-20), a, 0.0, a)


@jit_inline
def _project_contour_point(
    center: _Vector, normal: _Vector, radius_m: float, K: Array, polyline: Array, index: int
) -> None:
    """Fill polyline[index] with the pixel and the orientation index of a point on the tube."""
    x, y, z = _combine(1.0, center, radius_m, normal)
    scale = K[0, 0] / max(z, 1e-6)
    polyline[index, 0] = min(max(scale * x + K[0, 2], 0), _EDGE_IMAGE_SIZE_PX - 1)
    polyline[index, 1] = min(max(scale * y + K[1, 2], 0), _EDGE_IMAGE_SIZE_PX - 1)
    angle_rad = np.arctan2(np.float32(normal[1]), np.float32(normal[0]))
    polyline[index, 2] = round(angle_rad / np.pi * _ORIENTATION_COUNT) % _ORIENTATION_COUNT


@jit_nogil
def _score_tube_poses(
    poses: Array,
    centers: Array,
    tangents: Array,
    radius_m: float,
    region_rays: Array,
    maps: Array,
    K: Array,
    max_distance_px: float,
) -> Array:
    """Return each contour's length on edges, less its other length and the uncovered region."""
    scores = np.zeros(len(poses))
    # Up one side, around the cap, and down the other.
    polyline = np.empty((2 * len(centers) + len(_CAP_ANGLES_RAD), 3))
    is_covered = np.empty(len(region_rays), np.bool_)
    for n in range(len(poses)):
        T = poses[n]
        is_covered[:] = False
        for k in range(len(centers)):
            center = transform_row_vector(T, centers, k, 0, 1.0)
            tangent = transform_row_vector(T, tangents, k, 0, 0.0)
            # The region must lie within the spheres along the centerline.
            tangent_length = np.sqrt(max(_dot(center, center) - (1.2 * radius_m) ** 2, 0))
            if tangent_length <= 0.5 * radius_m:
                scores[n] = -np.inf
            for r in range(len(region_rays)):
                ray = (region_rays[r, 0], region_rays[r, 1], region_rays[r, 2])
                is_covered[r] |= _dot(center, ray) >= tangent_length
            # A tube's contour is where its normal is perpendicular to the ray.
            offset = _combine(1.0, center, -_dot(center, tangent), tangent)
            sine = min(radius_m / np.sqrt(_dot(offset, offset) + 1e-12), 1.0)
            radial = _normalize(offset)
            lateral = _cross(tangent, radial)
            for sign, index in ((-1, len(centers) - 1 - k), (1, len(polyline) - len(centers) + k)):
                normal = _combine(sign * np.sqrt(1 - sine * sine), lateral, -sine, radial)
                _project_contour_point(center, normal, radius_m, K, polyline, index)
            if k == 0:
                forward = _cross(lateral, _normalize(center))
                sign = np.sign(_dot(forward, tangent))
                for index, angle_rad in enumerate(_CAP_ANGLES_RAD):
                    normal = _combine(sign * np.cos(angle_rad), forward, np.sin(angle_rad), lateral)
                    _project_contour_point(
                        center, normal, radius_m, K, polyline, len(centers) + index
                    )
        previous_length = 0.0
        for index in range(len(polyline) - 1):
            u = polyline[index, 0]
            v = polyline[index, 1]
            length = np.sqrt((polyline[index + 1, 0] - u) ** 2 + (polyline[index + 1, 1] - v) ** 2)
            distance_px = maps[int(polyline[index, 2]), round(v), round(u)]
            if distance_px >= 0:
                reward = 1 - 2 * min(distance_px / max_distance_px, 1)
                scores[n] += reward * min(length, previous_length)
            previous_length = length
        scores[n] -= _EDGE_IMAGE_SIZE_PX * (1 - is_covered.mean())
    return scores


class TubeDetector:
    """Searches the poses of a tube with the given centerline (m, 3), in the tip frame."""

    def __init__(self, centerline: Array, radius_m: float) -> None:
        self._centerline = centerline
        self._radius_m = radius_m
        # Dense at the tip, where the shape is, and sparse along the shaft.
        indices = np.unique(np.geomspace(4, len(centerline) + 3, 24).round().astype(int) - 4)
        self._centers = centerline[indices]
        self._tangents = normalize_vectors(-np.gradient(self._centers, axis=0))

    def warm_up_kernels(self) -> None:
        ray = np.eye(3)[2]
        region = InstrumentRegion(ray[None], ray, ray, 0.1)
        frame = Frame.make_blank(0, _EDGE_IMAGE_SIZE_PX)
        maps = np.zeros((_ORIENTATION_COUNT, *frame.mask.shape), np.float32)
        self.search_along_shaft(frame, region, maps, np.eye(4))

    def search_poses(self, frame: Frame, region: InstrumentRegion, maps: Array) -> Array:
        """Return T_camera_tip (n, 4, 4), the best first."""
        rng = np.random.default_rng(frame.stamp_ns % 2**32)
        camera = frame.camera.resize_to(_EDGE_IMAGE_SIZE_PX)
        parameters = self._sample_parameters(rng, region)
        scores = self._score_poses(self._make_poses(parameters), region, maps, camera, 10.0)
        parameters = parameters[np.argsort(-scores)[:_LINEAGE_COUNT]]
        for step_size, max_distance_px in _GENERATIONS:
            mutations = rng.normal(
                0, step_size * _MUTATION_SIGMAS, (len(parameters), _CHILD_COUNT, 7)
            )
            mutations *= rng.random(mutations.shape) < 0.5
            mutations[:, 0] = 0
            children = parameters[:, None] + mutations
            poses = self._make_poses(children.reshape(-1, 7))
            scores = self._score_poses(poses, region, maps, camera, max_distance_px)
            scores = scores.reshape(len(parameters), -1)
            parameters = children[np.arange(len(parameters)), scores.argmax(1)]
        return self._make_poses(parameters[np.argsort(-scores.max(1))])

    def search_along_shaft(
        self, frame: Frame, region: InstrumentRegion, maps: Array, pose: Array
    ) -> Array:
        """Return the poses whose shaft enters the image where that of pose does, the best first.

        The shaft's long edges fit whatever its slide and roll, which only the tip determines.
        """
        camera = frame.camera.resize_to(_EDGE_IMAGE_SIZE_PX)
        centers = transform_points(pose, self._centers)
        index = np.argmax(normalize_vectors(centers) @ region.entry_ray)
        T_tip_entry = make_transform(align_z_axes(self._tangents[index]), self._centers[index])
        motions = np.zeros((len(_SLIDES_M) * len(_ROLLS_RAD), 6))
        motions[:, [2, 5]] = list(product(_SLIDES_M, _ROLLS_RAD))
        poses = pose @ T_tip_entry @ convert_rotvec_to_pose(motions) @ invert_transform(T_tip_entry)
        return np.asarray(poses[np.argsort(-self._score_poses(poses, region, maps, camera, 4.0))])

    def _sample_parameters(self, rng: np.random.Generator, region: InstrumentRegion) -> Array:
        """The shaft's width gives its range at the border. The tip is near or beyond the apex."""
        count = _INITIAL_SAMPLE_COUNT
        apex, entry = (ray[:2] / ray[2] for ray in (region.apex_ray, region.entry_ray))
        direction = normalize_vectors(apex - entry)
        entry_range_m = self._radius_m / np.sin(region.entry_half_angle_rad)
        return np.c_[
            apex
            + np.outer(rng.uniform(-0.15, 0.45, count), direction)
            + rng.normal(0, 0.1, (count, 2)),
            rng.uniform(np.log(_MIN_TIP_RANGE_M), np.log(_MAX_TIP_RANGE_M), count),
            entry + rng.normal(0, 0.05, (count, 2)),
            np.log(entry_range_m) + rng.normal(0, 0.2, count),
            rng.uniform(0, 2 * np.pi, count),
        ]

    def _make_poses(self, parameters: Array) -> Array:
        """Put the tip at the first position, and the centerline through the second."""
        tips, entries = (
            normalize_vectors(make_homogeneous(columns[:, :2])) * np.exp(columns[:, 2:])
            for columns in (parameters[:, :3], parameters[:, 3:6])
        )
        chords = entries - tips
        distances = np.linalg.norm(self._centerline, axis=1)
        lengths = np.linalg.norm(chords, axis=1)
        model_chords = np.stack([np.interp(lengths, distances, x) for x in self._centerline.T], 1)
        rolls = convert_rotvec_to_pose(np.outer(parameters[:, 6], np.eye(6)[5]))[:, :3, :3]
        return make_transform(align_z_axes(chords) @ rolls @ align_z_axes(model_chords).mT, tips)

    def _score_poses(
        self,
        poses: Array,
        region: InstrumentRegion,
        maps: Array,
        camera: PinholeCamera,
        max_distance_px: float,
    ) -> Array:
        tube = (self._centers, self._tangents, self._radius_m)
        return _score_tube_poses(poses, *tube, region.rays, maps, camera.K, max_distance_px)
