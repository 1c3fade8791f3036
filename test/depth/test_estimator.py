import numpy as np

from endo_nav.geometry.frames import Frame
from endo_nav.simulation.views import generate_views


def test_depth_of_unseen_anatomy_is_accurate_and_its_sigma_is_calibrated(networks):
    errors = []
    sigmas = []
    for view in generate_views(np.random.default_rng(987654), 128, 30):
        depth_map = networks.estimate_depth(Frame(0, view.image, view.mask, view.camera))
        valid_mask = (depth_map.depth > 0) & (view.depth > 0) & ~view.instrument_mask
        log_ratios = np.log(depth_map.depth[valid_mask] / view.depth[valid_mask])
        errors.append(np.abs(log_ratios - np.median(log_ratios)))
        sigmas.append(depth_map.sigma[valid_mask] / depth_map.depth[valid_mask])
    errors = np.concatenate(errors)
    sigmas = np.concatenate(sigmas)
    assert errors.mean() < 0.1
    assert np.mean(errors < 2 * sigmas) > 0.88
    low_sigma, high_sigma = np.quantile(sigmas, [0.25, 0.75])
    assert errors[sigmas > high_sigma].mean() > 2 * errors[sigmas < low_sigma].mean()
