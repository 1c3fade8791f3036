import numpy as np

from endo_nav.geometry.transforms import transform_points
from endo_nav.simulation.renderer import Instrument
from endo_nav.simulation.scope import SimulatedScope


def make_scope():
    return SimulatedScope(np.random.default_rng(0), 96)


def test_rendered_depth_lies_on_the_anatomy_surface(anatomy, poses):
    scope = make_scope()
    _, rendering = scope.render_frame(anatomy, poses[40])
    hit_mask = rendering.depth > 0
    points = transform_points(poses[40], scope.rays[hit_mask] * rendering.depth[hit_mask, None])
    assert hit_mask.mean() > 0.4
    assert np.quantile(np.abs(anatomy.interpolate_sdf_mm(1000 * points)), 0.99) < 0.02


def test_same_seed_gives_the_same_image(anatomy, poses):
    first_image, second_image = (make_scope().render_frame(anatomy, poses[40])[0] for _ in range(2))
    assert np.array_equal(first_image, second_image)


def test_instrument_occludes_the_tissue(anatomy, poses):
    scope = make_scope()
    _, clear = scope.render_frame(anatomy, poses[40])
    instrument = Instrument((3.0, 2.0, -2.0), (0.8, 0.5, 6.0), 0.7)
    _, occluded = scope.render_frame(anatomy, poses[40], instrument)
    mask = occluded.instrument_mask
    assert mask.any()
    assert (occluded.depth[mask] < clear.depth[mask]).all()
    assert np.array_equal(occluded.depth[~mask], clear.depth[~mask])
