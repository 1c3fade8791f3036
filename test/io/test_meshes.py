import numpy as np
import pytest
import SimpleITK as sitk
import trimesh

from endo_nav.geometry.mesh import Mesh
from endo_nav.io.meshes import read_mesh
from endo_nav.io.slicer import write_slicer_files
from endo_nav.runtime.errors import InputError


@pytest.mark.parametrize(
    ("suffix", "file_type"), [("stl", "stl"), ("stl", "stl_ascii"), ("ply", "ply"), ("obj", "obj")]
)
def test_mesh_is_refused_by_its_face_count(tmp_path, suffix, file_type):
    trimesh.creation.icosphere(3).export(path := tmp_path / f"a.{suffix}", file_type)
    assert len(read_mesh(path, 1280).faces) == 1280
    with pytest.raises(InputError, match="limit of 1200 faces"):
        read_mesh(path, 1200)


def test_slicer_transform_takes_the_ct_surface_back_to_the_map(tmp_path):
    mesh = Mesh(np.eye(3), np.array([[0, 1, 2]], np.int32)).set_colors((9, 9, 9))
    similarity = np.array([[0, -2, 0, 0.1], [2, 0, 0, 0.2], [0, 0, 2, 0.3], [0, 0, 0, 1]])
    write_slicer_files(tmp_path, mesh, similarity)
    transform = sitk.ReadTransform(tmp_path / "map_to_ct.tfm")
    vertices = read_mesh(tmp_path / "surface.ply").vertices.tolist()
    assert np.allclose(list(map(transform.TransformPoint, vertices)), np.eye(3), atol=1e-6)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["map_to_ct.tfm", "surface.ply"]
