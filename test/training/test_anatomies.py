import numpy as np
import pytest
import torch

from endo_nav.runtime.errors import InputError
from endo_nav.training.anatomies import load_ct_volumes, make_ct_volumes


def test_ct_cameras_are_in_the_airway_and_point_inward(airway):
    for volume in make_ct_volumes(airway):
        distances_mm = volume.compute_distances(volume.camera_positions_mm)
        assert (distances_mm > 0).float().mean() > 0.9
        assert volume.shaft_directions[:, 1].mean() > 0.8  # +y is posterior
        assert np.allclose(torch.linalg.norm(volume.shaft_directions, dim=1), 1)


def test_an_unreadable_ct_is_named_by_its_number(tmp_path):
    with pytest.raises(InputError, match="--ct number 1 cannot be rendered"):
        load_ct_volumes([tmp_path / "missing.nrrd"])
