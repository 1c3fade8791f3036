import numpy as np
import pytest

from endo_nav.geometry.voxel_grid import VoxelGrid
from endo_nav.registration.view_depth import measure_view_depths_mm


def make_occluder_sdf_mm(angle_deg, edge_offset_mm):
    """A plate 30 mm ahead, which ends edge_offset_mm beside the axis, before a wall at 50 mm."""
    origin_mm = np.array([-10.0, -10, 0])
    x, y, z = np.mgrid[-10:10.5:0.5, -10:10.5:0.5, 0:60:0.5]
    lateral_mm = x * np.cos(np.radians(angle_deg)) + y * np.sin(np.radians(angle_deg))
    plate_mm = np.maximum(lateral_mm - edge_offset_mm, np.abs(z - 32) - 2)
    return VoxelGrid(np.minimum(plate_mm, 50 - z).astype(np.float32), origin_mm, 0.5)


@pytest.mark.parametrize("angle_deg", [0, 45, 200])
@pytest.mark.parametrize(
    ("edge_offset_mm", "axis_sigma", "expected_mm"), [(1.9, 0, 50), (2.8, 0, 30), (2.8, 0.03, 50)]
)
def test_depth_passes_an_edge_within_the_cone(angle_deg, edge_offset_mm, axis_sigma, expected_mm):
    sdf_mm = make_occluder_sdf_mm(angle_deg, edge_offset_mm)
    depths_mm = measure_view_depths_mm(sdf_mm, np.eye(4)[None], 0.0, axis_sigma)
    assert depths_mm == pytest.approx([expected_mm], abs=2.5)
