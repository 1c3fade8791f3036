import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from endo_nav.io.hounsfield import read_hounsfield_slices


@pytest.fixture(scope="module")
def head_hu():
    """Air, soft tissue, fat, bone and a little metal, with noise."""
    rng = np.random.default_rng(0)
    materials = rng.choice(
        [-1000, 40, -100, 900, 3000], (8, 40, 40), p=[0.3, 0.5, 0.1, 0.098, 0.002]
    )
    return (materials + rng.normal(0, 20, materials.shape)).astype(np.float32)


def test_hounsfield_units_are_unchanged(head_hu):
    slices, notes = read_hounsfield_slices(head_hu.__getitem__, len(head_hu))
    assert np.array_equal(slices, head_hu.astype(np.int16))
    assert notes == []


def test_thin_soft_tissue_before_dominant_bone_is_recognized():
    rng = np.random.default_rng(0)
    materials = rng.choice([-1000, 40, 300, 800], (8, 40, 40), p=[0.1, 0.03, 0.82, 0.05])
    values = (materials + rng.normal(0, 12, materials.shape)).astype(np.float32)
    assert read_hounsfield_slices(values.__getitem__, len(values))[1] == []


@given(
    scale=st.sampled_from([0.00025, 0.06, 0.5, 1, 2, 15]),
    air=st.sampled_from([-8000, -500, 0, 1000]),
    has_padding=st.booleans(),
)
def test_any_linear_scale_is_normalized(head_hu, scale, air, has_padding):
    values = (head_hu + 1000) * scale + air * min(scale * 20, 1)
    if has_padding:
        values[:, :4, :4] = -30000
    slices, (note,) = read_hounsfield_slices(values.__getitem__, len(values))
    is_compared = (head_hu < 200) & (values > -30000)
    assert np.abs(slices - head_hu)[is_compared].mean() < 15
    assert "not Hounsfield units" in note
