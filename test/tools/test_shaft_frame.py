from dataclasses import replace

import numpy as np
import pytest

from endo_nav.tools.instruments import INSTRUMENTS, make_instrument_mesh
from endo_nav.tools.rig import make_builtin_tool
from endo_nav.tools.shaft_frame import find_shaft_frame
from endo_nav.tools.shapes import SHAPES


@pytest.mark.parametrize("name", SHAPES)
def test_a_straight_tool_is_tracked_in_its_tip_frame(name):
    assert find_shaft_frame(make_builtin_tool(name).mesh) is None


@pytest.mark.parametrize("angle_deg", [15, 45, 90, 110])
def test_the_shaft_frame_lies_on_the_axis_of_the_handle(angle_deg):
    mesh = make_instrument_mesh(replace(INSTRUMENTS["curved_suction"], bend_deg=angle_deg))
    T_tip_shaft = find_shaft_frame(mesh)
    angle_rad = np.radians(angle_deg)
    assert T_tip_shaft[:3, 2] == pytest.approx([-np.sin(angle_rad), 0, np.cos(angle_rad)], abs=2e-3)
    handle_end = (mesh.vertices[-1] - T_tip_shaft[:3, 3]) @ T_tip_shaft[:3, :3]
    assert np.linalg.norm(handle_end[:2]) < 0.2
