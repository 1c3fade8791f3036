from dataclasses import replace

import numpy as np
import pytest

from endo_nav.geometry.surface_query import SurfaceQuery
from endo_nav.geometry.transforms import transform_points
from endo_nav.io.ct import write_ct_volume
from endo_nav.io.meshes import read_mesh
from endo_nav.io.trajectory import read_trajectory
from endo_nav.pipeline.simulation import write_simulation
from endo_nav.runtime.errors import InputError
from endo_nav.simulation.ct_anatomy import make_ct_anatomy


def simulate_ct(directory, ct_path, decongestion_mm):
    write_simulation(
        directory, 0, 0.2, "left", 0, 96, 0, False, lambda *_: None, ct_path, decongestion_mm
    )


def test_routes_stay_in_the_air_of_their_own_side(airway):
    anatomy = make_ct_anatomy(airway.sdf_mm, airway.nostrils)
    for side, route_mm in anatomy.routes.items():
        assert np.ptp(route_mm[:, 1]) > 60
        assert anatomy.interpolate_sdf_mm(route_mm).min() > 0.5
        assert airway.find_entry_side(route_mm + anatomy.origin_mm) == side


def test_ground_truth_is_in_the_frame_of_the_ct(tmp_path, airway):
    shift_mm = np.array([-100, 50, 300])
    shifted = replace(airway.hounsfield, origin=airway.hounsfield.origin + shift_mm)
    write_ct_volume(tmp_path / "patient.nrrd", shifted)
    directory = tmp_path / "out"
    simulate_ct(directory, tmp_path / "patient.nrrd", 1.0)
    sparse = np.load(directory / "sparse.npz")
    points = sparse["points"]
    assert -1 < np.median(airway.sdf_mm.interpolate_values(1000 * points - shift_mm)) < -0.5
    wall = SurfaceQuery(read_mesh(directory / "wall.ply"))
    assert np.median(wall.compute_distances(points)) < 1e-4
    first_pose = read_trajectory(directory / "reference.tum")[1][0]
    camera_point = np.append(sparse["ray"][0], 1) * sparse["depth"][0]
    assert transform_points(first_pose, camera_point) == pytest.approx(points[0], abs=1e-5)


def test_ct_without_nostrils_is_refused(tmp_path, airway):
    posterior = replace(airway.hounsfield, values=airway.hounsfield.values[::2, -30:, :20])
    write_ct_volume(tmp_path / "patient.nrrd", replace(posterior, values=posterior.values - 1000))
    with pytest.raises(InputError, match="both nostrils"):
        simulate_ct(tmp_path / "out", tmp_path / "patient.nrrd", 0.0)
    assert not (tmp_path / "out").exists()
