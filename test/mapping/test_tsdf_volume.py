import numpy as np
import pytest
import trimesh
from hypothesis import given
from hypothesis import strategies as st

from endo_nav.mapping.raycast import raycast_volume

rotation_vectors = st.lists(st.floats(-3, 3), min_size=3, max_size=3)


@given(rotation_vectors)
def test_sphere_gives_one_colored_component_that_faces_the_air(sphere, rotation_vector):
    frame = sphere.make_frame(rotation_vector)
    volume = sphere.fuse_frames(frame)
    mesh = sphere.extract_mesh(volume)
    assert np.abs(np.linalg.norm(mesh.vertices, axis=1) - 1).max() < 0.015
    radial_components = np.sum(mesh.compute_face_normals() * mesh.vertices[mesh.faces[:, 0]], 1)
    assert (radial_components < 0).mean() > 0.995
    assert np.abs(mesh.colors.astype(int) - sphere.color).max() <= 2
    assert trimesh.Trimesh(mesh.vertices, mesh.faces, process=False).body_count == 1
    points = raycast_volume(volume, frame.pose, sphere.camera, 2.0)[0]
    assert np.nanmax(np.abs(np.linalg.norm(points, axis=-1) - 1)) < 0.005


@given(rotation_vectors)
def test_deintegration_is_exact(sphere, rotation_vector):
    volume = sphere.fuse_frames(sphere.make_frame([0, 0, 0]))
    frame = sphere.make_frame(rotation_vector, 1.05)
    volume.allocate_blocks(frame)
    expected = volume.voxels[: len(volume.block_indices)].copy()
    volume.deintegrate_depth(frame, volume.integrate_depth(frame))
    assert np.array_equal(volume.voxels[: len(expected)], expected)


def test_frames_are_weighted_by_inverse_variance(sphere):
    frames = sphere.make_frame([0, 0, 0], 1.0, 0.005), sphere.make_frame([0, 0, 0], 1.05, 0.08)
    mesh = sphere.extract_mesh(sphere.fuse_frames(*frames))
    assert np.median(np.linalg.norm(mesh.vertices, axis=1)) == pytest.approx(1, abs=0.005)
