import trimesh


def test_mesh_is_watertight_and_marks_unobserved_faces(registered_run_directory):
    mesh = trimesh.load_mesh(registered_run_directory / "mesh_watertight.ply", process=False)
    assert mesh.is_watertight
    assert mesh.is_winding_consistent
    assert 0.3 < mesh.metadata["_ply_raw"]["face"]["data"]["observed"].mean() < 0.99
