import pytest

from endo_nav.tools.rig import make_builtin_tool
from endo_nav.tools.tool_model import ToolModel


@pytest.mark.parametrize(
    ("name", "is_axisymmetric", "shaft_radius_mm"),
    [
        ("screwdriver", True, 2.5),
        ("pointer", True, 1.6),
        ("drill_sleeve", False, 3.0),
        ("endoscope", False, 2.0),
    ],
)
def test_symmetry_and_shaft_radius_follow_from_the_mesh(name, is_axisymmetric, shaft_radius_mm):
    model = ToolModel(make_builtin_tool(name).mesh)
    assert model.is_axisymmetric == is_axisymmetric
    assert 1000 * model.shaft_radius == pytest.approx(shaft_radius_mm, abs=0.02)
