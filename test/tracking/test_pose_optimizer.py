import numpy as np
import pytest

from endo_nav.config.options.tracking import TrackingOptions
from endo_nav.geometry.lens import distort_point
from endo_nav.geometry.transforms import (
    apply_right_increment,
    convert_pose_to_rotvec,
    convert_rotvec_to_pose,
    invert_transform,
    transform_points,
)
from endo_nav.tracking.pose_optimizer import (
    CAUCHY_SCALE_CHI2,
    MIN_OBSERVATION_COUNT,
    detect_lens_change,
    optimize_pose,
)

OPTIONS = TrackingOptions()
NOMINAL_LENS = np.array([0.3, 0, 0, 0, 0])
TRUE_POSE = convert_rotvec_to_pose(np.array([0.2, -0.1, 0.05, 0.03, -0.1, 0.4]))
INITIAL_GUESS = apply_right_increment(TRUE_POSE, np.array([0.01, 0.02, -0.01, 0.01, 0, -0.02]))


def project_points(pose, points):
    camera_points = transform_points(invert_transform(pose), points)
    return camera_points[:, :2] / camera_points[:, 2:]


def compute_reference_system(atlas, observations, pose):
    """Return the Cauchy-weighted Hessian and gradient at pose, by central differences."""
    points = atlas.compute_landmark_positions(atlas.landmarks)
    host_rays = points - atlas.keyframe_states["pose"][atlas.landmarks["host"], :3, 3]
    depth_jacobians = (
        project_points(pose, points + 1e-6 * host_rays)
        - project_points(pose, points - 1e-6 * host_rays)
    ) / 2e-6
    covariances = observations["covariance"][:, [[0, 1], [1, 2]]] + np.einsum(
        "n,ni,nj->nij", atlas.landmarks["variance"], depth_jacobians, depth_jacobians
    )
    information = np.linalg.inv(covariances)
    residuals = project_points(pose, points) - observations["ray"]
    chi2 = np.einsum("ni,nij,nj->n", residuals, information, residuals)
    information /= 1 + chi2[:, None, None] / CAUCHY_SCALE_CHI2
    columns = [
        project_points(apply_right_increment(pose, step), points)
        - project_points(apply_right_increment(pose, -step), points)
        for step in 1e-6 * np.eye(6)
    ]
    J = np.stack(columns, axis=-1) / 2e-6
    hessian = np.einsum("nia,nij,njb->ab", J, information, J)
    return hessian, np.einsum("nia,nij,nj->a", J, information, residuals)


def test_solution_and_covariance_match_finite_differences(atlas, observe_landmarks):
    observations = observe_landmarks(atlas, TRUE_POSE)
    observations["ray"] += np.random.default_rng(1).normal(0, 1e-3, (len(observations), 2))
    estimate = optimize_pose(atlas, observations, INITIAL_GUESS, NOMINAL_LENS, OPTIONS)
    hessian, gradient = compute_reference_system(atlas, observations, estimate.pose)
    assert np.abs(np.linalg.solve(hessian, gradient)).max() < 1e-6
    expected_covariance = OPTIONS.pose_covariance_factor * np.linalg.inv(hessian)
    np.testing.assert_allclose(
        estimate.covariance, expected_covariance, atol=1e-3 * expected_covariance.max()
    )


def test_outliers_are_rejected(atlas, observe_landmarks):
    observations = observe_landmarks(atlas, TRUE_POSE)
    outlier_mask = np.arange(len(observations)) % 4 == 0
    observations["ray"][outlier_mask] += 0.1
    estimate = optimize_pose(atlas, observations, INITIAL_GUESS, NOMINAL_LENS, OPTIONS)
    inlier_ids = np.flatnonzero(~outlier_mask)
    assert np.array_equal(estimate.observations["landmark"], inlier_ids)
    assert np.abs(convert_pose_to_rotvec(invert_transform(TRUE_POSE) @ estimate.pose)).max() < 1e-3
    depths = atlas.transform_landmarks_to_camera(TRUE_POSE, inlier_ids)[:, 2]
    assert estimate.median_depth == pytest.approx(np.median(depths), abs=1e-3)


def test_max_inlier_chi2_reaches_the_kernel(atlas, observe_landmarks):
    observations = observe_landmarks(atlas, TRUE_POSE)
    observations["ray"][0] += 0.1
    estimate = optimize_pose(
        atlas, observations, TRUE_POSE, NOMINAL_LENS, TrackingOptions(max_inlier_chi2=1e6)
    )
    assert estimate.inlier_count == len(observations)


def test_too_few_observations_give_no_pose(atlas, observe_landmarks):
    observations = observe_landmarks(atlas, TRUE_POSE)[: MIN_OBSERVATION_COUNT - 1]
    assert optimize_pose(atlas, observations, TRUE_POSE, NOMINAL_LENS, OPTIONS) is None


def test_landmarks_behind_the_camera_give_no_pose(atlas, observe_landmarks):
    reversed_pose = apply_right_increment(TRUE_POSE, np.array([0, 0, 0, np.pi, 0, 0]))
    observations = observe_landmarks(atlas, reversed_pose)
    assert optimize_pose(atlas, observations, reversed_pose, NOMINAL_LENS, OPTIONS) is None


def test_landmarks_fixed_to_the_lens_do_not_outvote_confirmed_ones(atlas, observe_landmarks):
    atlas.landmarks = np.tile(atlas.landmarks, 8)
    atlas.landmarks["host"][40:] = 0
    atlas.landmarks["variance"][40:] = 0.2**2
    host_pose = atlas.keyframe_states["pose"][0]
    true_pose = apply_right_increment(host_pose, np.array([0, 0, 0, 0.02, 0, 0]))
    observations = observe_landmarks(atlas, true_pose)
    observations["ray"][40:] = atlas.landmarks["ray"][40:]
    estimate = optimize_pose(atlas, observations, host_pose, NOMINAL_LENS, OPTIONS)
    np.testing.assert_allclose(estimate.pose, true_pose, atol=1e-3)


@pytest.mark.parametrize("zoom", [0, 0.08, -0.08])
def test_zoom_is_distinguished_from_forward_motion(atlas, observe_landmarks, zoom):
    true_pose = apply_right_increment(TRUE_POSE, np.array([0, 0, 0.1, 0, 0, 0]))
    true_lens = NOMINAL_LENS + (0, zoom, 0, 0, 0)
    observations = observe_landmarks(atlas, true_pose)
    observations["ray"] = [
        distort_point(*map(float, ray), true_lens) for ray in observations["ray"]
    ]
    atlas.landmarks["variance"] = 1e-6
    pose = optimize_pose(atlas, observations, true_pose, NOMINAL_LENS, OPTIONS).pose
    options = TrackingOptions(pose_covariance_factor=1)
    change = detect_lens_change(atlas, observations, pose, NOMINAL_LENS, options)
    if zoom:
        np.testing.assert_allclose(change[0], true_lens, atol=0.015)
    else:
        assert change is None
