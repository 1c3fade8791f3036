import numpy as np
import pytest

from endo_nav.geometry.voxel_grid import VoxelGrid
from endo_nav.registration.nostrils import find_nostrils


@pytest.mark.parametrize(("right_length", "left_length"), [(40, 40), (18, 6), (10, 10)])
def test_anterior_pair_of_passages_is_found(right_length, left_length):
    tissue = np.ones((40, 80, 30), bool)
    tissue[11:16, 5 : 5 + right_length, 10:15] = False
    tissue[24:29, 5 : 5 + left_length, 10:15] = False
    if right_length > 10:  # two sinuses, further back
        tissue[5:15, 50:78, 18:26] = tissue[25:35, 50:78, 18:26] = False
    nostrils = find_nostrils(VoxelGrid(tissue, np.zeros(3), 1.0))
    assert nostrils["right"] == pytest.approx([13, 5, 12])
    assert nostrils["left"] == pytest.approx([26, 5, 12])


def make_open_passages():
    tissue = np.ones((40, 80, 50), bool)
    tissue[:, :3] = False
    tissue[11:16, :60, 10:22] = tissue[24:29, :60, 10:22] = False
    return tissue


def test_passages_that_merge_at_their_roof_are_separated():
    tissue = make_open_passages()
    tissue[11:29, :60, 20:22] = False
    nostrils = find_nostrils(VoxelGrid(tissue, np.zeros(3), 1.0))
    assert nostrils["right"] == pytest.approx([13, 3, 13.5])
    assert nostrils["left"] == pytest.approx([26, 3, 13.5])


def test_frontal_sinuses_anterior_to_the_nostrils_are_ignored():
    tissue = make_open_passages()
    tissue[:, :12, :25] = False
    tissue[8:18, 6:30, 35:45] = tissue[22:32, 6:30, 35:45] = False
    nostrils = find_nostrils(VoxelGrid(tissue, np.zeros(3), 1.0))
    assert nostrils["right"] == pytest.approx([13, 12, 15.5])
    assert nostrils["left"] == pytest.approx([26, 12, 15.5])
