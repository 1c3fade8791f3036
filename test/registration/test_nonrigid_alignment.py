from dataclasses import replace

import numpy as np

from endo_nav.geometry.transforms import get_scale, transform_points
from endo_nav.registration.problem import RegistrationProblem
from endo_nav.registration.result import Registration


def compute_errors_mm(estimate, truth):
    return 1000 * np.linalg.norm(estimate - truth, axis=1)


def test_deformation_corrects_a_map_with_drift(airway, snapshot, registration):
    origin, end = snapshot.poses[[0, -1], :3, 3]
    progress = (snapshot.points - origin) @ (end - origin) / np.sum((end - origin) ** 2)
    drifted_points = snapshot.points + 0.2 * progress[:, None] ** 2 * np.cross(
        end - origin, (1, 0, 0)
    )
    problem = RegistrationProblem(airway, replace(snapshot, points=drifted_points))
    rigid = problem.refine_registration(registration.similarity, threshold_scale=np.inf)
    deformation = problem.fit_deformation(rigid.similarity, rigid.look_at_point).deformation
    deformed = replace(rigid, deformation=deformation)

    truth = transform_points(registration.similarity, snapshot.points)
    rigid_errors_mm = compute_errors_mm(rigid.transform_points_to_ct(drifted_points), truth)
    errors_mm = compute_errors_mm(deformed.transform_points_to_ct(drifted_points), truth)
    assert errors_mm.mean() < 0.7 * rigid_errors_mm.mean()
    assert np.mean(errors_mm < 2 * deformation.predict_tres_mm(1000 * truth)) > 0.95


def test_noise_does_not_shrink_the_deformation(airway, snapshot, registration):
    noise_sigma = 0.0004 / get_scale(registration.similarity)
    noise = np.random.default_rng(0).normal(0, noise_sigma, (len(snapshot.points), 1))
    noisy = replace(snapshot, points=snapshot.points + noise * snapshot.normals)
    log_scales = [
        RegistrationProblem(airway, item)
        .fit_deformation(registration.similarity, registration.look_at_point)
        .deformation.corrections[:, 6]
        .mean()
        for item in (snapshot, noisy)
    ]
    assert abs(log_scales[1] - log_scales[0]) < 0.015


def test_local_similarity_agrees_with_the_field_and_survives_serialization(registration):
    deformation = Registration.from_dict(registration.to_dict()).deformation
    points_mm = deformation.centers_mm + 1
    similarities = deformation.compute_local_similarities(points_mm)
    moved = [transform_points(S, p / 1000) for S, p in zip(similarities, points_mm, strict=True)]
    np.testing.assert_allclose(
        1000 * np.array(moved), registration.deformation.displace_points(points_mm)
    )


def test_a_wall_that_was_seen_from_near_has_more_drift(airway, snapshot, registration):
    scale_variances = []
    for range_factor in (1, 0.25):
        problem = RegistrationProblem(airway, snapshot)
        points, _, camera_centers, _ = problem.moving_points
        camera_centers[:] = points + range_factor * (camera_centers - points)
        fit = problem.fit_deformation(registration.similarity, registration.look_at_point)
        scale_variances.append(fit.deformation.covariances[0, 6, 6])
    assert scale_variances[1] > 1.15 * scale_variances[0]
