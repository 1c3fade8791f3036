import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from endo_nav.geometry.transforms import (
    apply_left_increment,
    convert_pose_to_rotvec,
    convert_poses_to_tum,
    convert_rotvec_to_pose,
    convert_tum_to_poses,
    fit_similarity,
    get_scale,
    invert_transform,
    make_similarity,
    remove_scale,
    transform_points,
)
from endo_nav.io.trajectory import read_trajectory, write_trajectory

pose_vectors = arrays(float, 6, elements=st.floats(-1.5, 1.5))


@given(pose_vectors)
def test_pose_vector_and_inverse_round_trip(pose_vector):
    T = convert_rotvec_to_pose(pose_vector)
    assert np.allclose(convert_pose_to_rotvec(T), pose_vector, atol=1e-9)
    assert np.allclose(T @ invert_transform(T), np.eye(4))


@given(pose_vectors, pose_vectors)
def test_left_increment_matches_the_matrix_product(pose_vector, increment):
    T, T_increment = convert_rotvec_to_pose(np.array([pose_vector, increment]))
    assert np.allclose(apply_left_increment(T, increment), T_increment @ T)


@given(pose_vectors, st.floats(0.05, 20))
def test_similarity_is_recovered_from_point_pairs(pose_vector, scale):
    T = convert_rotvec_to_pose(pose_vector)
    points = np.random.default_rng(0).normal(size=(8, 3))
    similarity = fit_similarity(points, transform_points(make_similarity(T, scale), points))
    assert np.allclose(remove_scale(similarity), T, atol=1e-6)
    assert get_scale(similarity) == pytest.approx(scale)


@given(arrays(float, 6, elements=st.floats(-7, 7)))
def test_single_pose_and_batch_conversions_agree(pose_vector):
    T = convert_rotvec_to_pose(pose_vector)
    batch = convert_rotvec_to_pose(np.array([pose_vector, pose_vector]))
    assert np.allclose(T, batch[0])
    assert np.allclose(invert_transform(T), invert_transform(batch)[0])
    assert np.allclose(convert_tum_to_poses(convert_poses_to_tum(T[None])), T, atol=1e-9)
    assert np.allclose(convert_tum_to_poses(convert_poses_to_tum(batch)), batch)


@given(pose_vectors, st.integers(0, 2 * 10**18))
def test_tum_file_preserves_poses_and_nanosecond_stamps(tmp_path_factory, pose_vector, stamp_ns):
    path = tmp_path_factory.getbasetemp() / "one_pose.tum"
    T = convert_rotvec_to_pose(pose_vector)
    write_trajectory(path, [stamp_ns], T[None])
    assert np.allclose(read_trajectory(path)[1][0], T, atol=1e-7)
    assert int(path.read_text().split()[0].replace(".", "")) == stamp_ns


@given(pose_vectors)
def test_tum_row_does_not_depend_on_the_batch_size(pose_vector):
    T = convert_rotvec_to_pose(pose_vector)
    rows = convert_poses_to_tum(np.stack([T, np.eye(4)]))
    assert np.array_equal(convert_poses_to_tum(T[None]), rows[:1])
    assert rows[0, 6] >= 0
