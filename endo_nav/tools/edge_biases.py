"""The persistent offsets of a tool's image edges from its contour, learned for each camera.

Blur, shading and reflections shift an edge by up to a pixel, and alike for seconds. Measured while
two cameras determine the pose, the shifts no longer corrupt the range when one is occluded.
"""

import math
from typing import NamedTuple

import numpy as np

from endo_nav.runtime.arrays import Array
from endo_nav.runtime.jit import jit_nogil
from endo_nav.tools.camera_view import CameraView
from endo_nav.tools.contour_sampler import IS_CREASE, OUTWARD, POINT
from endo_nav.tools.tool_model import ToolModel

_KERNEL_RADIUS_RATIO = 0.06  # of the tool's length
_MIN_NORMAL_COSINE = 0.8
_FORGETTING_FACTOR = 0.7  # for each fit
_PRIOR_WEIGHT = 0.07  # of a bias of 0; a point that always has an edge reaches about 0.6
# Below 1, since the pose and the biases are estimated from each other and would drift together.
_CORRECTION_GAIN = 0.85
_VIEWPOINT_SIGMA_RAD = 0.4  # a change of the viewing direction moves the reflections


class _ViewSamples(NamedTuple):
    keys: Array  # (point, 7): position, outward direction and IS_CREASE
    camera_center: Array  # (3,) in the frame of keys
    sums: Array  # (point, 2): the moving averages of weight * bias_px, and of weight


@jit_nogil
def _interpolate_sums(keys: Array, sample_keys: Array, sample_sums: Array, radius: float) -> Array:
    """Return the kernel mean (point, 2) of the samples within radius that face the same way."""
    sums = np.zeros((len(keys), 2))
    columns = np.ascontiguousarray(np.hstack((sample_keys, sample_sums)).T)
    for n in range(len(keys)):
        x, y, z, nx, ny, nz, is_crease = keys[n]
        kernel_sum = 1e-9
        bias_sum = 0.0
        weight_sum = 0.0
        for m in range(columns.shape[1]):
            squared_distance = (
                (columns[0, m] - x) ** 2 + (columns[1, m] - y) ** 2 + (columns[2, m] - z) ** 2
            )
            cosine = columns[3, m] * nx + columns[4, m] * ny + columns[5, m] * nz
            is_similar = (cosine > _MIN_NORMAL_COSINE) & (columns[6, m] == is_crease)
            kernel = max(radius * radius - squared_distance, 0.0) * is_similar
            kernel_sum += kernel
            bias_sum += kernel * columns[7, m]
            weight_sum += kernel * columns[8, m]
        sums[n, 0] = bias_sum / kernel_sum
        sums[n, 1] = weight_sum / kernel_sum
    return sums


def _compute_biases_px(sums: Array) -> Array:
    return _CORRECTION_GAIN * sums[:, 0] / (sums[:, 1] + _PRIOR_WEIGHT)


class EdgeBiases:
    """A pose is T_rig_tip. Another thread may predict while one updates."""

    def __init__(self, model: ToolModel) -> None:
        self.is_enabled = True  # whether subtract_biases has any effect
        self._model = model
        self._samples: dict[str, _ViewSamples] = {}

    def _resample_view(self, view: CameraView, pose: Array, contour_points: Array) -> _ViewSamples:
        """Return what is known about view's camera, at contour_points."""
        camera_center = (view.camera_center - pose[:3, 3]) @ pose[:3, :3]
        rotation = np.eye(3)
        if self._model.is_axisymmetric:  # its roll is arbitrary, so x is rotated towards the camera
            x, y = camera_center[:2] / (math.hypot(*camera_center[:2]) + 1e-12)
            rotation[:2, :2] = ((x, -y), (y, x))
        camera_center = camera_center @ rotation
        keys = np.column_stack(
            (
                contour_points[:, POINT] @ rotation,
                contour_points[:, OUTWARD] @ rotation,
                contour_points[:, IS_CREASE],
            )
        )
        samples = self._samples.get(view.name)
        if samples is None:
            return _ViewSamples(keys, camera_center, np.zeros((len(keys), 2)))
        radius = _KERNEL_RADIUS_RATIO * self._model.length
        sums = _interpolate_sums(keys, samples.keys, samples.sums, radius)
        angle_rad = math.dist(camera_center, samples.camera_center) / math.hypot(*camera_center)
        sums[:, 0] *= math.exp(-0.5 * (angle_rad / _VIEWPOINT_SIGMA_RAD) ** 2)
        return _ViewSamples(keys, camera_center, sums)

    def subtract_biases(
        self, view: CameraView, pose: Array, contour_points: Array, offsets_px: Array
    ) -> None:
        """Correct offsets_px (point, candidate), of the edges of contour_points, in place."""
        if self.is_enabled and view.name in self._samples:
            sums = self._resample_view(view, pose, contour_points).sums
            offsets_px -= _compute_biases_px(sums)[:, None]

    def add_residuals(
        self, view: CameraView, pose: Array, contour_points: Array, residuals: Array
    ) -> None:
        """Learn from a fit to corrected edges. residuals is (point, 2): in pixels, and a weight."""
        samples = self._resample_view(view, pose, contour_points)
        biases_px = residuals[:, 0] + self.is_enabled * _compute_biases_px(samples.sums)
        measured_sums = np.column_stack((residuals[:, 1] * biases_px, residuals[:, 1]))
        sums = measured_sums + _FORGETTING_FACTOR * (samples.sums - measured_sums)
        self._samples[view.name] = samples._replace(sums=sums)
