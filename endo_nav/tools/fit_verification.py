"""What the inlier ratios of a fit say: which views see the tool, and whether it is verified."""

import numpy as np

from endo_nav.config.options.tools import ToolTrackingOptions
from endo_nav.runtime.arrays import Array
from endo_nav.tools.contour_optimizer import (
    ToolFit,
)
from endo_nav.tools.contour_sampler import CURVED_TIP_PART, SHAFT_PART_COUNT
from endo_nav.tools.tool_model import ToolModel

RELIABLE_AXIAL_INLIER_RATIO = 0.4
_RELIABLE_SHAFT_INLIER_RATIO = 0.5
_MIN_SCORE_MARGIN = 0.04


def compute_part_support(fit: ToolFit, view_count: int) -> float:
    """Return the lower inlier ratio of the shaft and of the two best parts of the body.

    Each part is averaged over its view_count best views. The patient and a hand may hide the rest.
    """
    ratios = np.sort(fit.part_inlier_ratios, axis=0)[-view_count:].mean(0)
    body_support = np.sqrt(np.sort(ratios[SHAFT_PART_COUNT:])[-2:].prod())
    return float(min(0.7 * ratios[:SHAFT_PART_COUNT].max(), body_support))


def is_shaft_clear_in_two_views(fit: ToolFit) -> bool:
    """Whether each shows half of the shaft too well for clutter, even if it shows nothing else."""
    shaft_ratios = fit.part_inlier_ratios[:, :SHAFT_PART_COUNT].max(1)
    return bool(np.sum(shaft_ratios > _RELIABLE_SHAFT_INLIER_RATIO) > 1)


def is_fit_verified(fit: ToolFit, options: ToolTrackingOptions) -> bool:
    axial_ratio = float(fit.axial_inlier_ratios.max())
    is_verified_in_one_view = (
        compute_part_support(fit, 1) > options.min_monocular_verified_support
        and axial_ratio > options.min_monocular_verified_axial_inlier_ratio
    )
    if len(fit.inlier_ratios) == 1:
        return is_verified_in_one_view
    # A hand may hide the whole body from one of two cameras that see the shaft.
    return (is_verified_in_one_view and is_shaft_clear_in_two_views(fit)) or (
        compute_part_support(fit, 2) > options.min_verified_support
        and axial_ratio > options.min_verified_axial_inlier_ratio
    )


def find_well_observed_views(fit: ToolFit, options: ToolTrackingOptions) -> Array:
    """Return a mask (view,) of the views in which at least two parts are visible."""
    return np.asarray(np.sum(fit.part_inlier_ratios > options.min_tracking_support, axis=1) > 1)


def is_fit_supported(fit: ToolFit, options: ToolTrackingOptions) -> bool:
    """Whether some view shows the shaft and some the body, which a published pose needs."""
    return compute_part_support(fit, 1) > options.min_tracking_support


def find_shaft_views(fit: ToolFit, model: ToolModel, options: ToolTrackingOptions) -> Array:
    """Return a mask (view,) of the well observed views that show both sides of the shaft.

    Only these triangulate the tip: a hand's edges can match the body millimetres off.
    """
    well_observed = find_well_observed_views(fit, options)
    if not model.has_shaft:
        return well_observed
    shaft_ratios = fit.part_inlier_ratios[:, :SHAFT_PART_COUNT].max(1)
    return np.asarray(well_observed & (shaft_ratios > options.min_verified_support))


def is_roll_ambiguous(fit: ToolFit, model: ToolModel, options: ToolTrackingOptions) -> bool:
    """With a round body, only a view of the curved tip tells where that tip points."""
    if not (model.is_curved and model.has_axisymmetric_body):
        return False
    tip_ratios = np.sort(fit.part_inlier_ratios[:, CURVED_TIP_PART])
    return bool(tip_ratios[-2:].min() <= options.min_verified_support)


def compute_fit_score(fit: ToolFit) -> float:
    return float(fit.part_inlier_ratios.mean() + fit.axial_inlier_ratios.mean() / 2)


def is_fit_better(fit: ToolFit, other: ToolFit) -> bool:
    return compute_fit_score(fit) > compute_fit_score(other) + _MIN_SCORE_MARGIN
