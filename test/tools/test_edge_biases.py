from types import SimpleNamespace

import numpy as np
import pytest

from endo_nav.geometry.transforms import convert_rotvec_to_pose
from endo_nav.tools.contour_sampler import OUTWARD, ContourSampler
from endo_nav.tools.edge_biases import EdgeBiases
from endo_nav.tools.rig import make_builtin_tool

VIEW = SimpleNamespace(name="cam0", camera_center=np.array([0.7, 0, 0]))
BIAS_PX = 0.4


@pytest.fixture(scope="module")
def sampler():
    return ContourSampler(make_builtin_tool("pointer").mesh)


def correct_edges(sampler, biases, view, pose):
    """Return the contour, a mask of its side towards +y, and that side's corrected edges."""
    points = sampler.sample_view_contour(view, pose)
    side_mask = points[:, OUTWARD] @ pose[1, :3] > 0.7
    offsets_px = BIAS_PX * side_mask[:, None]
    biases.subtract_biases(view, pose, points, offsets_px)
    return points, side_mask, offsets_px[:, 0]


@pytest.fixture(scope="module")
def biases(sampler):
    biases = EdgeBiases(sampler.model)
    for _ in range(10):
        points, _, offsets_px = correct_edges(sampler, biases, VIEW, np.eye(4))
        biases.add_residuals(VIEW, np.eye(4), points, np.c_[offsets_px, np.full(len(points), 0.6)])
    return biases


@pytest.mark.parametrize("roll_rad", [0, 2, np.pi])
def test_the_bias_of_one_side_is_removed_at_any_roll_of_a_round_tool(sampler, biases, roll_rad):
    pose = convert_rotvec_to_pose(np.eye(6)[5] * roll_rad)
    _, side_mask, offsets_px = correct_edges(sampler, biases, VIEW, pose)
    assert 0 < offsets_px[side_mask].mean() < 0.3 * BIAS_PX
    assert np.abs(offsets_px[~side_mask]).mean() < 0.05 * BIAS_PX


@pytest.mark.parametrize(("camera_name", "tilt_rad"), [("cam1", 0), ("cam0", 1.2)])
def test_a_bias_does_not_apply_to_another_camera_or_tilt(sampler, biases, camera_name, tilt_rad):
    view = SimpleNamespace(name=camera_name, camera_center=VIEW.camera_center)
    pose = convert_rotvec_to_pose(np.eye(6)[4] * tilt_rad)
    _, side_mask, offsets_px = correct_edges(sampler, biases, view, pose)
    assert offsets_px[side_mask].mean() > 0.9 * BIAS_PX
