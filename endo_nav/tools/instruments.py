"""Parametric sinus instruments, in millimetres, for users who have no CAD model.

Each is a straight tip section, a circular bend, a straight shaft and a round handle. The tip is at
the origin and points along +z, and the shaft bends away towards +x.
"""

from dataclasses import dataclass, replace

import numpy as np

from endo_nav.geometry.mesh import Mesh
from endo_nav.geometry.primitives import make_solid_of_revolution
from endo_nav.runtime.errors import InputError

_STEEL = (190, 195, 200)
_CURVE_STEP_DEG = 2.5


@dataclass(frozen=True)
class InstrumentShape:
    radius_mm: float  # of the shaft
    length_mm: float  # from the tip to the handle, along the centerline
    bend_deg: float
    curve_radius_mm: float  # of the centerline
    tip_length_mm: float  # of the straight section beyond the bend
    handle_radius_mm: float
    handle_length_mm: float
    tip_profile: tuple[tuple[float, float], ...]  # distance and radius, in units of radius_mm


_TUBE_TIP = ((0, 0.7), (0.3, 0.93), (1, 1))
_DOME_TIP = ((0, 0.2), (0.13, 0.5), (0.4, 0.8), (0.7, 0.95), (1, 1))
_BALL_TIP = ((0, 0.3), (0.3, 0.9), (0.8, 1.25), (1.4, 1.4), (2, 1.25), (2.4, 1))
INSTRUMENTS = {
    "straight_suction": InstrumentShape(1.5, 120, 0, 15, 8, 5, 70, _TUBE_TIP),
    "curved_suction": InstrumentShape(1.5, 110, 45, 15, 8, 5, 70, _TUBE_TIP),
    "frontal_seeker": InstrumentShape(1.0, 90, 75, 12, 12, 4, 90, _BALL_TIP),
    "microdebrider_blade": InstrumentShape(2.0, 110, 0, 25, 12, 9, 120, _DOME_TIP),
}


def make_instrument_mesh(shape: InstrumentShape) -> Mesh:
    radius = shape.radius_mm
    curve_rad = np.radians(shape.bend_deg)
    curve_start = max(shape.tip_length_mm, shape.tip_profile[-1][0] * radius)
    curve_length = curve_rad * shape.curve_radius_mm
    if curve_start + curve_length >= shape.length_mm:
        raise InputError(
            f"length_mm is {shape.length_mm:g}; it must exceed {curve_start + curve_length:.1f} "
            "mm, the length of the tip section and the bend"
        )
    if min(shape.curve_radius_mm, shape.handle_radius_mm) <= radius:
        raise InputError(
            f"radius_mm is {radius:g}; it must be below curve_radius_mm={shape.curve_radius_mm:g} "
            f"and handle_radius_mm={shape.handle_radius_mm:g}"
        )
    ring_count = int(np.ceil(shape.bend_deg / _CURVE_STEP_DEG)) + 1
    profile = [
        *((distance * radius, ratio * radius) for distance, ratio in shape.tip_profile),
        *((curve_start + arc, radius) for arc in np.linspace(0, curve_length, ring_count)),
        (shape.length_mm, radius),
        (shape.length_mm, shape.handle_radius_mm),
        (shape.length_mm + shape.handle_length_mm, shape.handle_radius_mm),
    ]
    mesh = make_solid_of_revolution(list(dict.fromkeys(profile)), _STEEL)
    # Each cross section rotates about the center of the bend, by the arc that precedes it.
    x, y, z = mesh.vertices.T
    arcs = (-z - curve_start).clip(0, curve_length)
    center = shape.curve_radius_mm - 1j * curve_start
    curved = center + (x + 1j * (z + arcs) - center) * np.exp(1j * arcs / shape.curve_radius_mm)
    return replace(mesh, vertices=np.c_[curved.real, y, curved.imag])
