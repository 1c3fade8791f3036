"""The error of a rectified image's calibration, as tracking estimates it.

Frames are rectified with the user's calibration. If that is wrong, an image point (a normalized
point of the rectified camera) differs from the true ray (x/z, y/z). To correct it, the point is
mapped back to the sensor with a one-parameter division model of the calibrated lens, shifted and
scaled there, and undistorted again with a corrected coefficient.

A lens is a (5,) array: the calibrated division coefficient, which is constant, and four errors that
are 0 for an exact calibration: the log of the focal length ratio, the principal point's shift in x
and y over the focal length, and the change of the division coefficient.
"""

from dataclasses import dataclass, field

import numpy as np

from endo_nav.runtime.arrays import Array
from endo_nav.runtime.jit import jit_inline, jit_nogil

LENS_LENGTH = 5
LENS_ERROR_COUNT = 4
# An estimate beyond these is a failure of the model, not a calibration error.
MAX_LENS_ERRORS = np.array([0.7, 0.15, 0.15, 0.25])
LENS_RESIDUAL_RATIO = 0.5  # The fraction of a detected error that its estimate may miss.
UNTESTED_AXIS_SIGMA = 0.02  # In radians, until a map has tested the principal point.
_DIFFERENCE_STEP = 1e-5
_MIN_DENOMINATOR = 0.05  # Keeps the model finite far outside the field of view.


@dataclass(frozen=True)
class LensPrior:
    """What the calibration and the field stop say about a frame's lens."""

    division_coefficient: float = 0.0  # 0 for a pinhole image; about 1/3 for an equidistant one.
    # (4,) standard deviations of the lens errors, if the calibration states them.
    sigmas: Array = field(default_factory=lambda: np.zeros(LENS_ERROR_COUNT))
    # (3,) the field stop's log zoom and shift since its first detection, in the units of the first
    # three lens errors. The rectified image is already compensated for them.
    field_stop_motion: Array = field(default_factory=lambda: np.zeros(3))
    # Whether the field stop was measured in this frame, so that it shows any zoom or shift.
    has_field_stop: bool = False
    calibration_id: int = 0  # A checksum of the calibration; another endoscope has another.
    # (2,) the field stop's center minus the principal point, over the focal length; 0 without one.
    field_stop_offset: Array = field(default_factory=lambda: np.zeros(2))

    def to_array(self) -> Array:
        return np.r_[
            self.division_coefficient,
            self.sigmas,
            self.field_stop_motion,
            self.has_field_stop,
            self.calibration_id,
            self.field_stop_offset,
        ]

    @staticmethod
    def from_array(values: Array) -> "LensPrior":
        return LensPrior(
            float(values[0]), values[1:5], values[5:8], bool(values[8]), int(values[9]), values[10:]
        )


def fit_division_coefficient(ray_radius: float, sensor_radius: float) -> float:
    """Return the coefficient that maps ray_radius to sensor_radius, both over the focal length."""
    return float((1 - sensor_radius / ray_radius) / sensor_radius**2)


@jit_inline
def is_lens_nominal(lens: Array) -> bool:
    return bool(lens[1] == 0 and lens[2] == 0 and lens[3] == 0 and lens[4] == 0)


@jit_inline
def _project_to_sensor(x: float, y: float, coefficient: float) -> tuple[float, float]:
    factor = 2 / (1 + np.sqrt(max(1 + 4 * coefficient * (x * x + y * y), _MIN_DENOMINATOR)))
    return factor * x, factor * y


@jit_inline
def _unproject_from_sensor(x: float, y: float, coefficient: float) -> tuple[float, float]:
    factor = 1 / max(1 - coefficient * (x * x + y * y), _MIN_DENOMINATOR)
    return factor * x, factor * y


@jit_nogil
def correct_point(x: float, y: float, lens: Array) -> tuple[float, float]:
    """Return the true ray of the image point (x, y)."""
    if is_lens_nominal(lens):
        return x, y
    u, v = _project_to_sensor(x, y, lens[0])
    scale = np.exp(-lens[1])
    return _unproject_from_sensor(scale * (u - lens[2]), scale * (v - lens[3]), lens[0] + lens[4])


@jit_nogil
def distort_point(x: float, y: float, lens: Array) -> tuple[float, float]:
    """Return the image point of the true ray (x, y)."""
    if is_lens_nominal(lens):
        return x, y
    u, v = _project_to_sensor(x, y, lens[0] + lens[4])
    scale = np.exp(lens[1])
    return _unproject_from_sensor(scale * u + lens[2], scale * v + lens[3], lens[0])


@jit_nogil
def compute_correction_jacobian(
    x: float, y: float, lens: Array
) -> tuple[float, float, float, float]:
    """Return the row-major 2x2 derivative of correct_point with respect to the image point."""
    if is_lens_nominal(lens):
        return 1.0, 0.0, 0.0, 1.0
    step = _DIFFERENCE_STEP
    x0, y0 = correct_point(x, y, lens)
    x1, y1 = correct_point(x + step, y, lens)
    x2, y2 = correct_point(x, y + step, lens)
    return (x1 - x0) / step, (x2 - x0) / step, (y1 - y0) / step, (y2 - y0) / step


@jit_nogil
def correct_observations(observations: Array, lenses: Array, lens_indices: Array) -> Array:
    """Return a copy of records whose ray and covariance (xx, xy, yy) are those of the true ray.

    Record n uses lenses[lens_indices[n]].
    """
    corrected = observations.copy()
    for n in range(len(observations)):
        lens = lenses[lens_indices[n]]
        if is_lens_nominal(lens):
            continue
        x = np.float64(observations[n].ray[0])
        y = np.float64(observations[n].ray[1])
        xx, xy, yy = observations[n].covariance
        a, b, c, d = compute_correction_jacobian(x, y, lens)
        corrected[n].ray[0], corrected[n].ray[1] = correct_point(x, y, lens)
        corrected[n].covariance[0] = a * a * xx + 2 * a * b * xy + b * b * yy
        corrected[n].covariance[1] = a * c * xx + (a * d + b * c) * xy + b * d * yy
        corrected[n].covariance[2] = c * c * xx + 2 * c * d * xy + d * d * yy
    return corrected


@jit_nogil
def distort_camera_points(points: Array, lens: Array) -> Array:
    """Move (n, 3) points at constant depth, so that a pinhole gives their image points."""
    distorted = points.copy()
    for n in range(0 if is_lens_nominal(lens) else len(points)):
        depth = points[n, 2]
        if depth > 0:
            x, y = distort_point(points[n, 0] / depth, points[n, 1] / depth, lens)
            distorted[n, 0] = x * depth
            distorted[n, 1] = y * depth
    return distorted


@jit_nogil
def compute_distortion_map(intrinsics: tuple[float, float, float], size: int, lens: Array) -> Array:
    """Return the (size, size, 2) float32 image pixel of each pixel's true ray."""
    focal, cx, cy = intrinsics
    pixels = np.empty((size, size, 2), np.float32)
    scale = np.exp(lens[1])
    coefficient, _, shift_x, shift_y, coefficient_change = lens
    for row in range(size):
        for column in range(size):
            u, v = _project_to_sensor(
                (column - cx) / focal, (row - cy) / focal, coefficient + coefficient_change
            )
            x, y = _unproject_from_sensor(scale * u + shift_x, scale * v + shift_y, coefficient)
            pixels[row, column, 0] = focal * x + cx
            pixels[row, column, 1] = focal * y + cy
    return pixels


@jit_inline
def compute_lens_jacobian(x: float, y: float, lens: Array, jacobian: Array) -> None:
    """Fill jacobian (2, 4): the derivative of the true ray (x, y) with respect to the lens errors.

    For a reprojection error, pass the projected ray. The observed one is correlated with the
    error, and would bias the estimate toward a lens that shrinks the image.
    """
    coefficient = lens[0] + lens[4]
    u, v = _project_to_sensor(x, y, coefficient)
    squared_radius = u * u + v * v
    factor = 1 / max(1 - coefficient * squared_radius, _MIN_DENOMINATOR)
    # The derivative of the ray with respect to q = (u, v) is factor * I + curvature * q q^T.
    curvature = 2 * coefficient * factor * factor
    scale = np.exp(-lens[1])
    for row in range(2):
        value = v if row else u
        jacobian[row, 0] = -(factor + curvature * squared_radius) * value
        jacobian[row, 1] = -scale * curvature * value * u
        jacobian[row, 2] = -scale * curvature * value * v
        jacobian[row, 1 + row] -= scale * factor
        jacobian[row, 3] = factor * factor * squared_radius * value
