"""The built-in tools, in millimetres. Each has its tip at the origin and points along +z."""

from collections.abc import Callable

from endo_nav.geometry.mesh import Mesh, concatenate_meshes
from endo_nav.geometry.primitives import make_solid_of_revolution

_STEEL = (190, 195, 200)
_BLACK = (40, 42, 50)
_ORANGE = (200, 110, 40)
_BLUE = (50, 80, 170)


def _make_screwdriver() -> Mesh:
    shaft = make_solid_of_revolution([(0, 1), (5, 2.5), (120, 2.5), (120, 6), (135, 6)], _STEEL)
    handle = make_solid_of_revolution([(0, 8), (12, 14), (100, 14), (108, 9)], _ORANGE, 135)
    return concatenate_meshes([shaft, handle])


def _make_drill_sleeve() -> Mesh:
    sleeve = make_solid_of_revolution([(0, 3), (85, 3), (85, 6.5), (105, 6.5)], _STEEL)
    arm = make_solid_of_revolution([(0, 3.5), (55, 3.5)], _STEEL, 95, 60)
    handle = make_solid_of_revolution([(55, 9), (150, 10)], _BLACK, 95, 60)
    return concatenate_meshes([sleeve, arm, handle])


def _make_pointer() -> Mesh:
    shaft = make_solid_of_revolution([(0, 0.4), (8, 1.6), (125, 1.6), (140, 5)], _STEEL)
    handle_profile: list[tuple[float, float]] = [
        (0, 8),
        (25, 8),
        (30, 5.5),
        (70, 5.5),
        (75, 9),
        (95, 9),
    ]
    return concatenate_meshes([shaft, make_solid_of_revolution(handle_profile, _BLUE, 140)])


def _make_endoscope() -> Mesh:
    """Includes the light post, which shows the roll, but not the camera head, which rotates."""
    body = make_solid_of_revolution([(0, 2), (175, 2), (178, 7), (205, 7)], _STEEL)
    light_post = make_solid_of_revolution([(0, 4.5), (22, 4.5), (22, 6), (36, 6)], _STEEL, 191, 90)
    eyepiece = make_solid_of_revolution([(0, 8), (14, 8), (24, 16), (28, 16)], _BLACK, 205)
    return concatenate_meshes([body, light_post, eyepiece])


SHAPES: dict[str, Callable[[], Mesh]] = {
    "screwdriver": _make_screwdriver,
    "drill_sleeve": _make_drill_sleeve,
    "pointer": _make_pointer,
    "endoscope": _make_endoscope,
}
