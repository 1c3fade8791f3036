from dataclasses import replace

import numpy as np
import pytest

from endo_nav.config.options.fusion import FusionOptions
from endo_nav.mapping.depth_filter import filter_depth

COLOR_IMAGE = np.zeros((64, 64, 3), np.uint8)


def test_consistent_neighbor_is_averaged(sphere):
    own = sphere.make_depth([0, 0, 0], 1.0)
    frame = filter_depth(own, [sphere.make_depth([0, 0, 0], 1.02)], COLOR_IMAGE, 1.0)
    assert frame.depth / own.depth.depth == pytest.approx(1.01, abs=0.001)


def test_surface_in_the_free_space_of_two_neighbors_is_removed(sphere):
    own = sphere.make_depth([0, 0, 0], 1.0)
    neighbors = [sphere.make_depth([0, 0, 0], 1.2)] * 2
    assert not filter_depth(own, neighbors, COLOR_IMAGE, 1.0).depth.any()
    options = FusionOptions(consistency_sigmas=20)
    assert filter_depth(own, neighbors, COLOR_IMAGE, 1.0, options).depth.all()


@pytest.mark.parametrize("is_metric", [False, True])
def test_only_a_predicted_slit_loses_its_bottom(sphere, is_metric):
    own = sphere.make_depth([0, 0, 0], 1.0)
    depth = np.ones_like(own.depth.depth)
    depth[:, 30:35] = 1.15
    slit = replace(own.depth, depth=depth, sigma=0.08 * depth, is_metric=is_metric)
    valid_mask = filter_depth(replace(own, depth=slit), [], COLOR_IMAGE, 1.0).depth > 0
    assert np.all(valid_mask[:, 32] == is_metric)
    assert valid_mask[:, :28].all()
