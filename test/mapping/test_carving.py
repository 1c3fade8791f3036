from endo_nav.config.options.fusion import DEFAULT_OPTIONS
from endo_nav.mapping.carving import find_outdated_pixels


def test_change_that_one_frame_detects_is_removed_from_an_uncertain_frame(sphere):
    recent = sphere.make_frame([0, 0, 0])
    recent.depth[22:42, 22:42] *= 1.08
    precise = sphere.make_frame([0, 0, 0])
    uncertain = sphere.make_frame([0, 0.1, 0], relative_sigma=0.1)
    assert find_outdated_pixels({1: uncertain}, [recent] * 2, DEFAULT_OPTIONS) == {}
    masks = find_outdated_pixels({0: precise, 1: uncertain}, [recent] * 2, DEFAULT_OPTIONS)
    assert masks[0][22:42, 22:42].all()
    assert masks[1][22:42, 18:36].all()
    assert max(mask.mean() for mask in masks.values()) < 0.25


def test_change_in_only_one_recent_frame_is_ignored(sphere):
    frame = sphere.make_frame([0, 0, 0])
    outlier = sphere.make_frame([0, 0, 0], radius=1.2)
    assert find_outdated_pixels({0: frame}, [outlier, frame], DEFAULT_OPTIONS) == {}
