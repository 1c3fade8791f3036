from dataclasses import replace

import numpy as np
from scipy.ndimage import map_coordinates

from endo_nav.geometry.transforms import convert_rotvec_to_pose
from endo_nav.tracking.patch_alignment import OUT_OF_VIEW
from endo_nav.tracking.patch_matcher import PatchMatcher

PLANE_NORMAL = np.array([0.4, -0.3, 1.0])  # The plane is dot(PLANE_NORMAL, p) = 1.
POSE = convert_rotvec_to_pose(np.array([0.1, 0.0, 0.2, 0.0, -0.1, 0.5]))


def make_plane_view(atlas, texture):
    """Move all landmarks onto a textured plane in keyframe 0, and render the plane from POSE."""
    camera = atlas.get_camera(0)
    atlas.keyframe_states["pose"][0] = np.eye(4)
    atlas.band_pass_images[0] = np.rint(texture)
    landmarks = atlas.landmarks
    depths = 1 / (landmarks["ray"] @ PLANE_NORMAL[:2] + 1)
    landmarks["host"] = 0
    landmarks["log_depth"] = np.log(depths)
    landmarks["slope"] = -depths[:, None] * PLANE_NORMAL[:2]
    rays = camera.make_ray_grid() @ POSE[:3, :3].T
    distances = (1 - POSE[:3, 3] @ PLANE_NORMAL) / (rays @ PLANE_NORMAL)
    host_pixels = camera.project_points(POSE[:3, 3] + distances[..., None] * rays)
    image = map_coordinates(texture, [host_pixels[..., 1], host_pixels[..., 0]])
    return np.rint(image).astype(np.int8), camera


def test_matches_on_a_slanted_plane_are_subpixel_accurate(atlas, texture, observe_landmarks):
    matcher = PatchMatcher(*make_plane_view(atlas, texture), np.zeros(5))
    initial_guess = POSE @ convert_rotvec_to_pose(np.array([0, 0, 0, 0.01, -0.01, 0]))
    observations, _ = matcher.search_by_projection(atlas, np.arange(40), initial_guess)
    expected = observe_landmarks(atlas, POSE)[observations["landmark"]]
    errors_px = matcher.camera.focal * np.abs(observations["ray"] - expected["ray"])
    assert len(observations) >= 35
    assert np.median(errors_px) < 0.05
    assert errors_px.max() < 0.3


def test_patches_magnified_beyond_the_limit_are_not_searched_for(atlas, texture):
    image, camera = make_plane_view(atlas, texture)
    matcher = PatchMatcher(image, replace(camera, focal=3 * camera.focal), np.zeros(5))
    _, correlations = matcher.search_by_projection(atlas, np.arange(40), POSE)
    assert (correlations == OUT_OF_VIEW).all()
