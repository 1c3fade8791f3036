"""How the mucosa may differ from the CT, as nuisance parameters of a non-rigid fit.

Without them, a passage that is locally wider than in the CT looks like a drift of the map's scale.
"""

import numpy as np
from scipy.spatial import KDTree

from endo_nav.config.options.registration import RegistrationOptions
from endo_nav.runtime.arrays import Array


def compute_offset_basis_mm(
    points_mm: Array, blend_weights: Array, camera_centers_mm: Array, options: RegistrationOptions
) -> Array:
    """Return the (n, 2k) surface offsets of n points, per standard normal parameter.

    Each of the k nodes of blend_weights (n, k) has two: uneven swelling or decongestion, and the
    displacement of tissue that the endoscope's shaft has pushed aside.
    """
    distances_mm = KDTree(camera_centers_mm).query(points_mm)[0]
    contact_weights = np.clip(2 - 2 * distances_mm / options.contact_radius_mm, 0, 1)
    return np.asarray(
        np.c_[
            options.local_offset_sigma_mm * blend_weights,
            options.contact_offset_sigma_mm * blend_weights * contact_weights[:, None],
        ]
    )
