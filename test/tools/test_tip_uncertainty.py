import numpy as np
import pytest

from endo_nav.config.options.tools import ToolTrackingOptions
from endo_nav.tools.contour_optimizer import ContourOptimizer, ToolFit
from endo_nav.tools.contour_sampler import ContourSampler
from endo_nav.tools.rig import make_builtin_tool
from endo_nav.tools.tip_uncertainty import TipUncertainty

OPTIONS = ToolTrackingOptions()
# The inlier ratios of the second view's parts: two of the shaft, then three of the body.
WHOLE_TOOL = (0.7, 0.7, 0.6, 0.6, 0.6)
BODY_ONLY = (0, 0, 0.6, 0.6, 0.6)
SHAFT_ONLY = (0, 0.7, 0, 0, 0)
HIDDEN = (0, 0, 0, 0, 0)


@pytest.fixture(scope="module")
def sampler():
    return ContourSampler(make_builtin_tool("drill_sleeve").mesh)


def make_fit(second_view_ratios, mode_sigma_mm=0.0):
    """Return a fit at the origin, with an error of 0.7 mm along x and of 0.1 mm along y and z."""
    part_ratios = np.array([WHOLE_TOOL, second_view_ratios])
    information = np.diag(np.array([0.0007, 0.0001, 0.0001, 0.001, 0.001, 0.001]) ** -2)
    return ToolFit(
        np.eye(4),
        np.array([information / 2, information / 2]),
        part_ratios,
        part_ratios.mean(1),
        part_ratios.mean(1),
        0.0,
        np.diag([(mode_sigma_mm / 1000) ** 2, 0, 0]),
        [],
    )


def create_uncertainty(sampler, has_edge_biases):
    """Return that of a track that two cameras have followed."""
    uncertainty = TipUncertainty(ContourOptimizer(sampler, ()), OPTIONS)
    for _ in range(5):
        assert is_published(uncertainty, make_fit(WHOLE_TOOL))
        if has_edge_biases:
            uncertainty.count_bias_fit()
    return uncertainty


def is_published(uncertainty, fit, innovation_mm=(0, 0, 0), interval_s=1 / 30):
    uncertainty.add_fit(fit, 0, -np.array(innovation_mm) / 1000, interval_s, 1.0)
    error_mm = 1000 * np.sqrt(uncertainty.compute_covariance(fit)[:3, :3].trace())
    return error_mm < OPTIONS.max_tip_sigma_mm


def count_withheld_fits(uncertainty, fit):
    return next(count for count in range(100) if is_published(uncertainty, fit))


@pytest.mark.parametrize(("has_edge_biases", "min_count"), [(False, 20), (True, 2)])
def test_a_competing_mode_persists_while_a_view_lacks_the_shaft(
    sampler, has_edge_biases, min_count
):
    uncertainty = create_uncertainty(sampler, has_edge_biases)
    assert not is_published(uncertainty, make_fit(BODY_ONLY, mode_sigma_mm=2.5))
    assert min_count <= count_withheld_fits(uncertainty, make_fit(BODY_ONLY)) < 2 * min_count


def test_a_restarted_track_does_not_rely_on_the_edge_biases_of_the_last(sampler):
    uncertainty = create_uncertainty(sampler, has_edge_biases=True)
    uncertainty.restart_track()
    assert not is_published(uncertainty, make_fit(BODY_ONLY, mode_sigma_mm=2.5))
    assert count_withheld_fits(uncertainty, make_fit(BODY_ONLY)) >= 20


def test_the_modes_of_one_view_end_when_a_second_shows_the_shaft(sampler):
    uncertainty = create_uncertainty(sampler, has_edge_biases=True)
    assert not is_published(uncertainty, make_fit(HIDDEN, mode_sigma_mm=2.5))
    assert uncertainty.has_competing_modes
    assert is_published(uncertainty, make_fit(SHAFT_ONLY), innovation_mm=(3, 0, 0))
    assert not uncertainty.has_competing_modes


def test_the_shaft_alone_does_not_exclude_a_mode_from_before_the_occlusion(sampler):
    uncertainty = create_uncertainty(sampler, has_edge_biases=True)
    assert not is_published(uncertainty, make_fit(SHAFT_ONLY, mode_sigma_mm=2.5))
    assert not is_published(uncertainty, make_fit(HIDDEN))
    assert not is_published(uncertainty, make_fit(SHAFT_ONLY))


@pytest.mark.parametrize(("innovation_mm", "expected"), [((1.5, 0, 0), False), ((1.5, 1, 1), True)])
def test_a_step_along_the_weakest_axis_alone_counts_as_error(sampler, innovation_mm, expected):
    uncertainty = create_uncertainty(sampler, has_edge_biases=True)
    assert is_published(uncertainty, make_fit(BODY_ONLY), innovation_mm) == expected


def test_after_dropped_frames_a_pose_needs_the_shaft_in_two_views(sampler):
    uncertainty = create_uncertainty(sampler, has_edge_biases=True)
    assert is_published(uncertainty, make_fit(BODY_ONLY))
    assert not is_published(uncertainty, make_fit(BODY_ONLY), interval_s=0.08)
    assert not is_published(uncertainty, make_fit(BODY_ONLY))
    assert is_published(uncertainty, make_fit(WHOLE_TOOL))
