import numpy as np

from endo_nav.config.options.tracking import KeyframeOptions
from endo_nav.geometry.transforms import convert_rotvec_to_pose
from endo_nav.tracking.bundle_adjustment import run_bundle_adjustment
from endo_nav.tracking.pose_optimizer import CAUCHY_SCALE_CHI2

OPTIONS = KeyframeOptions()
FIXED_KEYFRAMES = np.array([0, 2])
VARIABLE_KEYFRAMES = np.array([3, 1])
KEYFRAME_VARIABLE_COUNT = 7 * len(VARIABLE_KEYFRAMES)


def apply_increment(atlas, increment):
    """Return a copy after a step of 7 values a variable keyframe, then one a landmark."""
    atlas = atlas.copy()
    states = atlas.keyframe_states
    steps = increment[:KEYFRAME_VARIABLE_COUNT].reshape(-1, 7)
    states["pose"][VARIABLE_KEYFRAMES] @= np.linalg.inv(convert_rotvec_to_pose(steps[:, :6]))
    states["log_scale"][VARIABLE_KEYFRAMES] += steps[:, 6]
    atlas.landmarks["log_depth"] += increment[KEYFRAME_VARIABLE_COUNT:]
    return atlas


def perturb_atlas(atlas, sigma):
    variable_count = KEYFRAME_VARIABLE_COUNT + len(atlas.landmarks)
    return apply_increment(atlas, np.random.default_rng(1).normal(0, sigma, variable_count))


def compute_residuals(atlas):
    """Return the whitened reprojection errors, in pairs, followed by the depth prior errors."""
    landmarks = atlas.landmarks
    residuals = []
    for index, keyframe in enumerate(atlas.keyframes):
        observations = keyframe.observations[landmarks["host"] != index]
        pose = atlas.keyframe_states["pose"][index]
        points = atlas.transform_landmarks_to_camera(pose, observations["landmark"])
        errors = points[:, :2] / points[:, 2:] - observations["ray"]
        factors = np.linalg.cholesky(observations["covariance"][:, [[0, 1], [1, 2]]].astype(float))
        residuals.append(np.linalg.solve(factors, errors[..., None]).ravel())
    log_scales = atlas.keyframe_states["log_scale"][landmarks["host"]]
    return np.concatenate([*residuals, landmarks["log_depth"] - landmarks["prior"] - log_scales])


def compute_dense_step(atlas):
    """Return one Gauss-Newton step, with a numerical Jacobian and no Schur complement."""
    landmark_count = len(atlas.landmarks)
    columns = [
        compute_residuals(apply_increment(atlas, step))
        - compute_residuals(apply_increment(atlas, -step))
        for step in 1e-6 * np.eye(KEYFRAME_VARIABLE_COUNT + landmark_count)
    ]
    J = np.stack(columns, axis=1) / 2e-6
    residuals = compute_residuals(atlas)
    chi2 = np.sum(residuals[:-landmark_count].reshape(-1, 2) ** 2, axis=1)
    prior_variances = atlas.landmarks["prior_sigma"] ** 2 + residuals[-landmark_count:] ** 2 / 4
    weights = np.r_[
        np.repeat(1 / (1 + chi2 / CAUCHY_SCALE_CHI2), 2),
        OPTIONS.depth_prior_weight / prior_variances,
    ]
    damping = np.zeros(J.shape[1])
    damping[:KEYFRAME_VARIABLE_COUNT] = 1
    damping[6:KEYFRAME_VARIABLE_COUNT:7] += 1 / OPTIONS.log_scale_step_sigma**2
    return -np.linalg.solve(J.T * weights @ J + np.diag(damping), J.T * weights @ residuals)


def test_one_iteration_matches_the_dense_gauss_newton_step(atlas):
    atlas = perturb_atlas(atlas, 0.003)
    expected = apply_increment(atlas, compute_dense_step(atlas))
    run_bundle_adjustment(atlas, VARIABLE_KEYFRAMES, FIXED_KEYFRAMES, 1, OPTIONS)
    for name in ("pose", "log_scale"):
        np.testing.assert_allclose(
            atlas.keyframe_states[name], expected.keyframe_states[name], atol=1e-6
        )
    np.testing.assert_allclose(
        atlas.landmarks["log_depth"], expected.landmarks["log_depth"], atol=1e-6
    )


def test_perturbed_variables_converge_and_fixed_keyframes_stay(atlas):
    result = perturb_atlas(atlas, 0.01)
    run_bundle_adjustment(result, VARIABLE_KEYFRAMES, FIXED_KEYFRAMES, 12, OPTIONS)
    states = result.keyframe_states
    np.testing.assert_allclose(states["pose"], atlas.keyframe_states["pose"], atol=1e-4)
    np.testing.assert_allclose(
        result.landmarks["log_depth"], atlas.landmarks["log_depth"], atol=1e-3
    )
    assert np.array_equal(states[FIXED_KEYFRAMES], atlas.keyframe_states[FIXED_KEYFRAMES])
    assert result.landmarks["alive"].all()


def test_outlier_observations_are_removed_and_inconsistent_landmarks_culled(atlas):
    atlas.keyframes[1].observations["ray"][0] += 0.05
    for index, offset in enumerate([(0.1, 0), (0, 0.1), (-0.1, -0.1)], start=1):
        atlas.keyframes[index].observations["ray"][1] += offset
    run_bundle_adjustment(atlas, VARIABLE_KEYFRAMES, FIXED_KEYFRAMES, 4, OPTIONS)
    assert np.flatnonzero(~atlas.landmarks["alive"]).tolist() == [1]
    first_ids = [keyframe.observations["landmark"][0] for keyframe in atlas.keyframes]
    assert first_ids == [0, 2, 0, 0]


def test_metric_keyframes_keep_their_scale(atlas):
    atlas.keyframe_states["metric"] = True
    atlas.landmarks["prior"] -= 0.1
    run_bundle_adjustment(atlas, VARIABLE_KEYFRAMES, FIXED_KEYFRAMES, 4, OPTIONS)
    assert np.abs(atlas.keyframe_states["log_scale"]).max() < 1e-8
