import numpy as np
import pytest

from endo_nav.config.options.tracking import SlamOptions
from endo_nav.geometry.lens import distort_point
from endo_nav.mapping.store import load_map
from endo_nav.tracking.loop_closing import run_global_ba


def remove_matching_errors(atlas, observe_landmarks):
    """Leave only white noise: the run's own errors can resemble a significant lens error."""
    rng = np.random.default_rng(0)
    states = atlas.keyframe_states
    states["lens"] = states["lens_step_sigmas"] = 0
    for keyframe, pose in zip(atlas.keyframes, states["pose"], strict=True):
        observations = keyframe.observations
        rays = observe_landmarks(atlas, pose)["ray"][observations["landmark"]]
        observations["ray"] = rays + rng.normal(0, 1e-3, rays.shape)


def apply_lens(atlas, lens):
    """Replace every ray by its image point through lens, which the atlas does not know."""
    atlas.keyframe_states["lens"][:, 0] = lens[0]
    atlas.keyframe_states["field_stop_offset"] += lens[2:4]
    for records in (atlas.landmarks, *(keyframe.observations for keyframe in atlas.keyframes)):
        records["ray"] = [distort_point(*map(float, ray), lens) for ray in records["ray"]]


@pytest.mark.parametrize("lens_errors", [(0.1, 0, 0, 0), (0, 0.09, -0.07, 0), (0.003, 0, 0, 0)])
def test_only_significant_calibration_errors_are_corrected(
    registered_run_directory, observe_landmarks, lens_errors
):
    atlas, _ = load_map(registered_run_directory / "map.sqlite")
    remove_matching_errors(atlas, observe_landmarks)
    apply_lens(atlas, np.array([0.3, *lens_errors]))
    result = run_global_ba(atlas, 3, 8, SlamOptions())
    expected = np.where(np.abs(lens_errors) > 0.01, lens_errors, 0)
    np.testing.assert_allclose(result.keyframe_states["lens"][3, 1:], expected, atol=0.025)
    assert result.keyframe_states["lens"][:, 1:].any() == expected.any()
    np.testing.assert_allclose(
        result.keyframe_states["pose"][0], atlas.keyframe_states["pose"][0], atol=1e-6
    )
