"""The target error that an error of the optical axis causes, live and in a finished run.

The constants are fitted to simulated runs with random degradations.
"""

import numpy as np

from endo_nav.registration.deformation import compute_displacement_jacobians
from endo_nav.runtime.arrays import Array

_MIN_DEPTH_MM = 15.0
# A pose that has drifted may look down the passage while its estimate looks at the wall.
_MIN_DRIFT_DEPTH_MM = 35.0
# The registration's error at the mapped wall is counted too, and overlaps with this one. Far beyond
# that wall the overlap ends, and the covariance understates the rotation's error.
_REGISTRATION_DEPTHS_MM = (35.0, 50.0)
_REGISTRATION_VARIANCE_RATIOS = (0.6, 1.1)


def compute_axis_errors_mm(
    poses: Array,
    view_depths_mm: Array,
    centers_mm: Array,
    covariances: Array,
    calibration_sigmas: Array | float,
    drift_sigmas: Array | float,
) -> Array:
    """Return the RMS errors of the points at view_depths_mm on the axes of (n, 4, 4) T_ct_camera.

    covariances (n, 7, 7) are the registration's, about centers_mm (n, 3). The sigmas are the
    axes' errors in radians.
    """
    depths_mm = np.maximum(view_depths_mm, _MIN_DEPTH_MM)
    cameras_mm = 1000 * poses[:, :3, 3] - centers_mm
    # A rotation moves the target, but the scale moves only the camera.
    jacobians = compute_displacement_jacobians(cameras_mm + depths_mm[:, None] * poses[:, :3, 2])
    jacobians[..., 6] = cameras_mm
    ratios = np.interp(depths_mm, _REGISTRATION_DEPTHS_MM, _REGISTRATION_VARIANCE_RATIOS)
    variances_mm2 = (
        ratios * (jacobians @ covariances * jacobians).sum(axis=(1, 2))
        + (depths_mm * calibration_sigmas) ** 2
        + (np.maximum(depths_mm, _MIN_DRIFT_DEPTH_MM) * drift_sigmas) ** 2
    )
    return np.asarray(np.sqrt(variances_mm2))
