from dataclasses import replace

import numpy as np
import pytest

from endo_nav.config.options.integrity import IntegrityOptions
from endo_nav.geometry.voxel_grid import VoxelGrid
from endo_nav.guidance.axis_error import compute_axis_errors_mm
from endo_nav.guidance.integrity import IntegrityMonitor, select_map_registration
from endo_nav.registration.result import Registration, Verdict
from endo_nav.tracking.estimate import Estimate, State

REGISTRATION = Registration(Verdict.REGISTERED, similarity=np.diag([2.0, 2, 2, 1]), floor_mm=0.3)
COVARIANCE = np.diag([0.0002**2, 0, 0, 0, 0, 0])
ESTIMATE = Estimate(0, State.TRACKING, pose=np.eye(4), covariance=COVARIANCE, reach=0.005)


def test_predicted_error_combines_registration_and_tracking():
    monitor = IntegrityMonitor(IntegrityOptions())
    ct_pose = monitor.compute_ct_pose(ESTIMATE, REGISTRATION, 0, 0)
    assert (ct_pose.predicted_tre_mm, ct_pose.view_depth_mm) == pytest.approx((0.5, 10))
    assert ct_pose.T_ct_camera == pytest.approx(np.eye(4))
    assert monitor.rejection_reason == ""


@pytest.mark.parametrize(
    ("estimate", "registration", "expected_reason"),
    [
        (Estimate(0, State.LOST, "dark"), REGISTRATION, "dark"),
        (ESTIMATE, None, "no registration"),
        (ESTIMATE, Registration(Verdict.AMBIGUOUS, "it could slide"), "it could slide"),
        (replace(ESTIMATE, map_id=1), REGISTRATION, "map 1"),
        (ESTIMATE, replace(REGISTRATION, revision=1), "loop closure"),
        (ESTIMATE, replace(REGISTRATION, floor_mm=1.6), "alert_limit_mm=1.25"),
        (replace(ESTIMATE, drift_sigma=0.05, reason="blood on the lens"), REGISTRATION, "blood"),
        (replace(ESTIMATE, covariance=COVARIANCE * np.nan), REGISTRATION, "alert_limit_mm"),
    ],
)
def test_rejection_has_a_reason(estimate, registration, expected_reason):
    monitor = IntegrityMonitor(IntegrityOptions())
    assert monitor.compute_ct_pose(estimate, registration, 0, 0) is None
    assert expected_reason in monitor.rejection_reason


def test_registration_scales_only_its_own_map():
    assert select_map_registration(REGISTRATION, 0) is REGISTRATION
    assert select_map_registration(REGISTRATION, 1) is None


@pytest.mark.parametrize("sigma_name", ["axis_sigma", "drift_sigma"])
def test_an_uncertain_axis_is_withheld_when_the_tissue_in_view_is_far(sigma_name):
    estimate = replace(ESTIMATE, **{sigma_name: 0.025}, reach=0.001)
    for wall_depth_mm, is_published in ((8, True), (60, False)):
        sdf_mm = np.broadcast_to(wall_depth_mm - np.arange(90, dtype=np.float32), (20, 20, 90))
        grid = VoxelGrid(sdf_mm.copy(), np.array([-10.0, -10, 0]), 1.0)
        ct_pose = IntegrityMonitor(IntegrityOptions(), grid).compute_ct_pose(
            estimate, REGISTRATION, 0, 0
        )
        assert (ct_pose is not None) == is_published
        registration = replace(REGISTRATION, details={"view_depth_mm": wall_depth_mm})
        ct_pose = IntegrityMonitor().compute_ct_pose(estimate, registration, 0, 0)
        assert (ct_pose is not None) == is_published


def test_a_far_view_is_withheld_after_the_registration_of_a_short_map():
    """The sigmas are those of simulated runs whose targets at 50 mm were over 2 mm wrong."""
    covariance = np.diag(np.square([0, 0, 0, 0.016, 0.016, 0.016, 0]))
    estimate = replace(ESTIMATE, axis_sigma=0.006, drift_sigma=0.005)
    for depth_mm, is_published in ((40, True), (52, False)):
        details = {"view_depth_mm": depth_mm}
        registration = replace(REGISTRATION, covariance=covariance, details=details)
        ct_pose = IntegrityMonitor().compute_ct_pose(estimate, registration, 0, 0)
        assert (ct_pose is not None) == is_published


def test_the_registration_rotates_the_target_and_scales_the_camera():
    pose = np.eye(4)
    pose[2, 3] = -0.01
    errors_mm = [
        compute_axis_errors_mm(
            pose[None], np.array([50.0]), np.zeros(3), np.diag(1e-4 * np.eye(7)[index]), 0.0, 0.0
        )[0]
        for index in (3, 5, 6)
    ]
    assert np.divide(errors_mm, errors_mm[0]) == pytest.approx([1, 0, 10 / 40])
