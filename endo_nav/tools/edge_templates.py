"""Follows the edges of a fit into later images by their color profiles, without the network."""

import numpy as np

from endo_nav.runtime.arrays import Array
from endo_nav.runtime.jit import jit_inline, jit_nogil
from endo_nav.tools.camera_view import CameraView
from endo_nav.tools.contour_sampler import WIDTH
from endo_nav.tools.edges import CANDIDATE_COUNT, EdgeCandidates, sample_view_profiles

_TEMPLATE_RADIUS_PX = 3
_SEARCH_RADIUS_PX = 3
_MAX_RESIDUAL_RATIO = 0.4  # of the sum of the template's squared gradients
_MATCH_VARIANCE = 0.04  # in squared pixels; about that of the network's edges


@jit_nogil
def _add_lines(colors: Array) -> Array:
    """Convert the near edges of sample_view_profiles to (point, sample * RGB)."""
    lines = colors.reshape(len(colors), 4, colors.shape[3] * 3)
    return lines[:, 0] + lines[:, 1]


@jit_inline
def _get_gradient(profiles: Array, point: int, index: int) -> float:
    return profiles[point, index + 3] - profiles[point, index]


@jit_nogil
def _match_profiles(
    templates: Array, profiles: Array, contour_offsets_px: Array
) -> tuple[Array, Array, Array]:
    """Return the last fields of EdgeCandidates, for the best shift of each point's template."""
    offsets_px = np.zeros((len(profiles), CANDIDATE_COUNT))
    probabilities = np.zeros((len(profiles), CANDIDATE_COUNT))
    length = templates.shape[1]
    for n in range(len(profiles)):
        # Gradients select the whole pixel, since they do not change with the exposure's offset.
        min_cost = 0.0
        for k in range(length - 3):
            min_cost += _MAX_RESIDUAL_RATIO * _get_gradient(templates, n, k) ** 2
        best_shift = -1
        for shift in range(2 * _SEARCH_RADIUS_PX + 1):
            cost = 0.0
            for k in range(length - 3):
                cost += (
                    _get_gradient(profiles, n, k + 3 * shift) - _get_gradient(templates, n, k)
                ) ** 2
            if cost < min_cost:
                min_cost = cost
                best_shift = shift
        if best_shift < 0:
            continue
        # One Gauss-Newton step gives the fraction, and is exactly 0 for an unchanged image.
        numerator = 0.0
        denominator = 1e-6
        for k in range(3, length - 3):
            index = k + 3 * best_shift
            slope = templates[n, k + 3] - templates[n, k - 3]
            slope = (slope + profiles[n, index + 3] - profiles[n, index - 3]) / 4
            numerator += slope * (templates[n, k] - profiles[n, index])
            denominator += slope * slope
        if abs(numerator) < denominator:
            shift_px = best_shift - _SEARCH_RADIUS_PX + numerator / denominator
            offsets_px[n, 0] = contour_offsets_px[n] + shift_px
            probabilities[n, 0] = 1.0
    return offsets_px, probabilities, np.full(offsets_px.shape, _MATCH_VARIANCE)


class EdgeTemplates:
    """The image across some contour points in one view. A pose is T_rig_tip at the image's time."""

    def __init__(self, view: CameraView, pose: Array, contour_points: Array) -> None:
        self.contour_points = contour_points
        self._near_edges = contour_points.copy()
        self._near_edges[:, WIDTH] = 0
        colors = sample_view_profiles(view, pose, self._near_edges, _TEMPLATE_RADIUS_PX, 1.0)[2]
        self._templates = _add_lines(colors)

    def find_edges(self, view: CameraView, pose: Array) -> EdgeCandidates:
        """Search a later image of the same camera on both sides of the points at pose."""
        normals, contour_offsets_px, colors, _ = sample_view_profiles(
            view, pose, self._near_edges, _TEMPLATE_RADIUS_PX + _SEARCH_RADIUS_PX, 1.0
        )
        return EdgeCandidates(
            normals, *_match_profiles(self._templates, _add_lines(colors), contour_offsets_px)
        )
