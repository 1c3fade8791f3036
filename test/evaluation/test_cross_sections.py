import numpy as np
import pytest
import trimesh

from endo_nav.evaluation.cross_sections import SurfacePair, measure_cross_sections
from endo_nav.geometry.mesh import Mesh
from endo_nav.geometry.surface_query import SurfaceQuery
from endo_nav.geometry.transforms import make_transform


def make_tube(radius, is_half=False):
    shape = trimesh.creation.cylinder(radius=radius, height=100, sections=360)
    faces = shape.faces[shape.face_normals[:, 0] > 0] if is_half else shape.faces
    return SurfaceQuery(Mesh(np.array(shape.vertices), np.array(faces)))


def test_areas_cover_only_the_directions_that_both_surfaces_observe():
    poses = make_transform(np.tile(np.eye(3), (60, 1, 1)), np.outer(np.arange(60) / 2, [0, 0, 1]))
    surfaces = (
        SurfacePair(make_tube(3, is_half=True), make_tube(3)),
        SurfacePair(*[make_tube(4)] * 2),
    )
    sections = measure_cross_sections(np.arange(60.0), poses, surfaces)
    assert sections.observed_ratios == pytest.approx(0.5, abs=0.01)
    assert np.allclose(sections.areas, np.pi / 2 * np.array([9, 16]), rtol=0.02)
    assert np.allclose(sections.closed_areas, np.pi * np.array([9, 16]), rtol=0.001)
