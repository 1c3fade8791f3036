import io
from xml.etree import ElementTree

import numpy as np
import pytest
import SimpleITK as sitk
import trimesh

from endo_nav.config.options.guidance import GuidanceOptions
from endo_nav.geometry.camera import PinholeCamera
from endo_nav.geometry.frames import DepthMap
from endo_nav.geometry.mesh import extract_isosurface
from endo_nav.geometry.transforms import make_transform
from endo_nav.guidance.final_poses import CtTrajectory
from endo_nav.io.meshes import read_mesh, write_mesh
from endo_nav.registration.result import Registration, RegistrationState
from endo_nav.visualization.exports import write_distance_exports
from endo_nav.visualization.gltf import format_gltf, read_gltf, transform_gltf
from endo_nav.visualization.texture import TextureView, build_textured_mesh

CAMERA = PinholeCamera(64.0, 63.5, 63.5, 128)


def compute_stripes(points):
    return 128 + 60 * np.sin(10 * points[..., 0] + 6 * points[..., 1])


@pytest.fixture(scope="module")
def plane():
    """A gray square of side 20 at z = 3.5, facing the origin."""
    heights = np.broadcast_to([0.25, -0.25], (161, 161, 2)).copy()
    mesh = extract_isosurface(heights, np.array([-10, -10, 3.4375]), 0.125)
    return mesh.set_colors((128, 128, 128))


@pytest.fixture(scope="module")
def views():
    """Two views of stripes on the plane, and a nearer view of something that occludes it."""
    views = []
    for center, is_occluded in (((-2, 0, 0), False), ((3, 1, 0), False), ((0, 0, 1), True)):
        depth = np.full((128, 128), 1.0 if is_occluded else 3.5, np.float32)
        gray = compute_stripes(CAMERA.make_ray_grid() * depth[..., None] + center)
        image = np.repeat(gray[..., None], 3, axis=2).astype(np.uint8)
        pose = make_transform(np.eye(3), np.array(center))
        views.append(TextureView(pose, image, DepthMap(depth, depth, CAMERA)))
    return views


@pytest.fixture(scope="module")
def gltf(plane, views):
    return format_gltf(build_textured_mesh(plane, views), plane)


def test_gltf_file_is_reused_only_if_it_is_whole_and_of_the_same_mesh(tmp_path, plane, gltf):
    path = tmp_path / "mesh.glb"
    assert read_gltf(path, plane) is None
    write_mesh(tmp_path / "mesh.ply", plane)
    path.write_bytes(gltf)
    assert read_gltf(path, read_mesh(tmp_path / "mesh.ply", is_welded=True)) == gltf
    assert read_gltf(path, plane.transform_vertices(np.diag([2.0, 2, 2, 1]))) is None
    for content in (b"", gltf[:30], gltf[:-4], transform_gltf(gltf, np.negative)):
        path.write_bytes(content)
        assert read_gltf(path, plane) is None


def test_gltf_texture_shows_the_video_at_each_vertex(plane, gltf):
    registration = Registration(RegistrationState.REGISTERED, similarity=np.diag([2.0, 2, 2, 1]))
    content = transform_gltf(gltf, registration.transform_points_to_ct)
    parts = trimesh.load_scene(io.BytesIO(content), "glb", process=False).geometry
    assert sum(len(part.faces) for part in parts.values()) == len(plane.faces)
    textured = parts["textured"]
    assert len(textured.faces) > 4000
    gray = textured.visual.to_color().vertex_colors[:, 0]
    assert np.corrcoef(gray, compute_stripes(textured.vertices / 2))[0, 1] > 0.85


@pytest.fixture
def export_directory(tmp_path, plane, tube_airway):
    """The plane is in mm, so it crosses the tube."""
    ct_mesh = plane.transform_vertices(np.diag([0.001, 0.001, 0.001, 1]))
    poses = make_transform(np.tile(np.eye(3), (2, 1, 1)), np.array([[0, 0, 0], [1, 2, 3]]) / 1000)
    trajectory = CtTrajectory(np.array([0, 500_000_000]), poses, np.ones(2))
    write_distance_exports(tmp_path, ct_mesh, trajectory, tube_airway, GuidanceOptions())
    return tmp_path


def test_distance_is_positive_in_the_airway_and_negative_in_tissue(export_directory):
    shape = trimesh.load_mesh(export_directory / "distance_to_ct.ply", process=False)
    distances_mm = shape.metadata["_ply_raw"]["vertex"]["data"]["signed_distance_mm"]
    expected_mm = 5 - 1000 * np.linalg.norm(shape.vertices[:, :2], axis=1)
    assert distances_mm == pytest.approx(expected_mm, abs=0.2)
    red, _, blue, _ = shape.visual.vertex_colors.T
    assert np.all(red[expected_mm > 1] > blue[expected_mm > 1])
    assert np.all(red[expected_mm < -1] < blue[expected_mm < -1])


def test_slicer_scene_is_complete_and_in_patient_coordinates(export_directory, plane):
    directory = export_directory / "slicer"
    nodes = {node.get("id"): node for node in ElementTree.parse(directory / "scene.mrml").getroot()}
    for node in nodes.values():
        references = filter(None, node.get("references", "").split(";"))
        assert {reference.split(":")[1] for reference in references} <= set(nodes)
        assert (directory / node.get("fileName", "")).exists()
    assert sitk.ReadImage(directory / "ct.nrrd").GetOrigin() == (-40, -40, -40)

    header, _, content = (directory / "distance_to_ct.vtk").read_bytes().partition(b" float\n")
    assert b"SPACE=LPS" in header
    assert np.frombuffer(content, ">f4", plane.vertices.size) == pytest.approx(
        plane.vertices.ravel()
    )

    lines = (directory / "trajectory.seq.mha").read_text().splitlines()
    fields = dict(line.split(" = ") for line in lines)
    assert fields["Seq_Frame0001_Timestamp"] == "0.500"
    T_ras_camera = np.array(fields["Seq_Frame0001_EndoscopeToRasTransform"].split(), float)
    assert T_ras_camera.reshape(4, 4) @ (0, 0, 10, 1) == pytest.approx([-1, -2, 13, 1])
