import numpy as np
import pytest

from endo_nav.api import Registration, RegistrationState, Settings
from endo_nav.geometry.mesh import Mesh
from endo_nav.io.meshes import read_mesh
from endo_nav.io.trajectory import read_trajectory
from endo_nav.pipeline.final_outputs import write_ct_poses
from endo_nav.pipeline.results import FinalMap
from endo_nav.registration.result import read_registration
from endo_nav.tracking.trajectory_store import Trajectory


@pytest.mark.parametrize(
    ("depths_mm", "expected_times_s", "expected_text"),
    [([5, 20, 10], [0, 2], "0.500\n1.000\n"), ([20, 30, np.nan], [], "")],
)
def test_final_poses_beyond_the_alert_limit_are_left_out(
    tmp_path, depths_mm, expected_times_s, expected_text
):
    registration = Registration(RegistrationState.REGISTERED, similarity=np.eye(4), growth=0.1)
    poses = np.tile(np.eye(4), (3, 1, 1))
    trajectory = Trajectory(10**9 * np.arange(3), poses, np.array(depths_mm) / 1000, np.zeros(3))
    write_ct_poses(tmp_path, Settings(), FinalMap(None, 0, trajectory, Mesh(), registration, None))
    assert read_trajectory(tmp_path / "trajectory_ct.tum")[0].tolist() == expected_times_s
    assert (tmp_path / "predicted_tre.txt").read_text() == expected_text


def test_ct_mesh_includes_the_deformation(registered_run_directory):
    registration = read_registration(registered_run_directory)
    vertices = read_mesh(registered_run_directory / "mesh.ply").vertices
    assert registration.deformation is not None
    np.testing.assert_allclose(
        read_mesh(registered_run_directory / "mesh_ct.ply").vertices,
        registration.transform_points_to_ct(vertices),
        atol=1e-6,
    )
