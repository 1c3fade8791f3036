import logging
import re
from dataclasses import replace

import numpy as np
import pytest

from endo_nav.config.options.registration import RegistrationOptions
from endo_nav.geometry.frames import SECOND_NS
from endo_nav.geometry.transforms import convert_rotvec_to_pose, transform_points
from endo_nav.io.ct import write_ct_volume
from endo_nav.io.ct_volume import CtVolume
from endo_nav.io.markups import Markup
from endo_nav.registration.airway import load_airway, segment_airway
from endo_nav.registration.fiducials import estimate_fiducial_position
from endo_nav.registration.registrar import Registrar
from endo_nav.registration.result import Registration, RegistrationState
from endo_nav.runtime.arrays import subsample_uniformly
from endo_nav.simulation.anatomy import generate_nasal_anatomy
from endo_nav.simulation.recording import simulate_ct_volume


def test_another_patient_is_refused(tmp_path, snapshot):
    rng = np.random.default_rng(77)
    write_ct_volume(tmp_path / "ct.nrrd", simulate_ct_volume(generate_nasal_anatomy(rng), rng))
    result = Registrar(load_airway(tmp_path / "ct.nrrd")).register_final_map(snapshot)
    assert result.state != RegistrationState.REGISTERED
    assert result.to_dict()["T_ct_map"] is None


def test_mirrored_ct_is_reported(tmp_path, snapshot, airway):
    mirrored = replace(airway.hounsfield, values=airway.hounsfield.values[::-1])
    write_ct_volume(tmp_path / "ct.nrrd", mirrored)
    result = Registrar(load_airway(tmp_path / "ct.nrrd")).register_final_map(snapshot)
    assert result.state == RegistrationState.FAILED
    assert "mirror" in result.reason


def test_a_live_map_with_much_drift_requires_a_higher_ratio(snapshot, airway):
    options = RegistrationOptions(max_drift_sigma=0.01, high_drift_ratio_factor=100)
    live = Registrar(airway, options=options).update_registration(snapshot, None)
    assert live.state == RegistrationState.AMBIGUOUS
    assert Registrar(airway, options=options).register_final_map(snapshot).similarity is not None


def test_side_constrains_the_search(snapshot, airway):
    assert Registrar(airway, side="right").register_final_map(snapshot).similarity is not None
    assert Registrar(airway, side="left").register_final_map(snapshot).similarity is None


def test_search_logs_its_ratios_and_reports_the_limit(snapshot, airway, caplog):
    registrar = Registrar(
        airway, options=RegistrationOptions(ratio_test_threshold=50, short_map_ratio_factor=1)
    )
    with caplog.at_level(logging.INFO, "endo_nav.registration"):
        result = registrar.register_final_map(snapshot)
    assert result.state == RegistrationState.AMBIGUOUS
    assert "at least 50 is required" in result.reason
    for key in ("second_best_ratio", "mirror_ratio", "residual_mm"):
        assert f"{key}={result.details[key]}" in caplog.text


def test_fiducials_constrain_the_search(snapshot, airway, registration):
    poses = [p for p in snapshot.poses[3::6] if estimate_fiducial_position(snapshot, p) is not None]
    points = np.array([estimate_fiducial_position(snapshot, pose) for pose in poses[:2]])
    points_mm = 1000 * transform_points(registration.similarity, points)
    for offset_mm, is_accepted in ((0.5, True), (12.0, False)):
        fiducials = [Markup("a", point_mm[None] + offset_mm) for point_mm in points_mm]
        registrar = Registrar(airway, fiducials=fiducials)
        registrar.fiducial_view_poses = poses[:2]
        assert (registrar.register_final_map(snapshot).similarity is not None) == is_accepted


def test_registration_is_invalidated_when_the_map_stops_fitting(snapshot, airway, registration):
    registrar = Registrar(airway)
    registrar.last_registration = registration
    assert registrar.update_registration(snapshot, None).state == RegistrationState.REGISTERED
    noise = np.random.default_rng(0).normal(0, 0.003, snapshot.points.shape)
    result = registrar.update_registration(replace(snapshot, points=snapshot.points + noise), None)
    assert result.similarity is None
    assert "withdrawn" in result.reason


def test_each_map_keeps_its_registration_until_a_reset(snapshot, airway, registration):
    registrar = Registrar(airway)
    registrar.last_registration = registration
    small_map = replace(snapshot.select_keyframe_range(0, 1), map_id=1)
    assert registrar.update_registration(small_map, None).similarity is None
    assert not registrar.is_search_required(snapshot)
    assert registrar.update_registration(snapshot, None).similarity is not None
    assert registrar.update_registration(small_map, None).similarity is None
    registrar.reset_state()
    assert registrar.is_search_required(snapshot)


def test_displaced_region_is_registered_locally(snapshot, airway, registration):
    points_mm = 1000 * transform_points(registration.similarity, snapshot.points)
    center_mm = np.median(points_mm, axis=0)
    region_mask = np.linalg.norm(points_mm - center_mm, axis=1) < 8
    displaced_mm = points_mm + np.outer(region_mask, [0.8, 0, 0])
    displaced = transform_points(np.linalg.inv(registration.similarity), displaced_mm / 1000)
    registrar = Registrar(airway)
    registrar.last_registration = registration
    local = registrar.register_region(replace(snapshot, points=displaced), center_mm, 7)
    errors_mm = 1000 * transform_points(local.similarity, displaced) - points_mm
    assert np.linalg.norm(errors_mm[region_mask], axis=1).mean() < 0.35


def test_predicted_error_grows_with_distance_from_a_live_update(snapshot, airway):
    near, far = snapshot.poses[[-1, 0], :3] @ (0, 0, 0.01, 1)
    registrar = Registrar(airway)
    whole = registrar.register_final_map(snapshot)
    local = Registration.from_dict(registrar.update_registration(snapshot, near).to_dict())
    shift_mm = 1000 * np.linalg.norm(transform_points(local.similarity - whole.similarity, far))
    assert local.predict_tre_mm(far) > max(2 * local.predict_tre_mm(near), shift_mm)


@pytest.mark.parametrize(
    ("keyframe_count", "revision_step", "elapsed_s", "is_repeated"),
    [(1240, 0, 4, False), (1250, 0, 0, True), (1000, 1, 0, True), (1001, 0, 5, True)],
    ids=["unchanged", "growth", "loop_closure", "timeout"],
)
def test_failed_search_is_repeated_with_a_constant_pose_count(
    snapshot, airway, keyframe_count, revision_step, elapsed_s, is_repeated
):
    registrar = Registrar(airway, side="left")
    assert registrar.update_registration(replace(snapshot, keyframe_count=1000), None).reason
    registrar.side = "right"
    later = replace(
        snapshot,
        keyframe_count=keyframe_count,
        map_revision=snapshot.map_revision + revision_step,
        stamps_ns=snapshot.stamps_ns + elapsed_s * SECOND_NS,
    )
    assert (registrar.update_registration(later, None).similarity is not None) == is_repeated


@pytest.mark.parametrize(("outlier_index", "offset_mm"), [(0, (0, -5, 0)), (3, (6, 0, 6))])
def test_one_wrong_fiducial_of_five_is_named(
    snapshot, airway, registration, outlier_index, offset_mm
):
    poses = subsample_uniformly(snapshot.poses[:-3], 5)
    poses = [
        pose @ convert_rotvec_to_pose(np.array([0, 0, 0, 0.3 * (-1) ** index, 0, 0]))
        for index, pose in enumerate(poses)
    ]
    points = np.array([estimate_fiducial_position(snapshot, pose) for pose in poses])
    points_mm = 1000 * transform_points(registration.similarity, points)
    points_mm[outlier_index] += offset_mm
    fiducials = [Markup(f"P{index}", point_mm[None]) for index, point_mm in enumerate(points_mm)]
    registrar = Registrar(airway, fiducials=fiducials)
    registrar.fiducial_view_poses = poses
    result = registrar.register_final_map(snapshot)
    assert result.state == RegistrationState.FAILED
    assert re.findall("'(P.)' is an outlier", result.reason) == [f"P{outlier_index}"]


def rebuild_airway(airway, values, scales=(1, 1, 1)):
    """Segment values on the grid of airway, with its voxel spacing multiplied by scales."""
    axes_mm = np.diag(scales) * airway.hounsfield.spacing
    origins_mm = airway.hounsfield.origin + np.arange(values.shape[2])[:, None] * axes_mm[2]
    return segment_airway(
        CtVolume(np.ascontiguousarray(values.T, np.int16), origins_mm, axes_mm[:2])
    )


@pytest.mark.parametrize(
    ("scales", "expected_pattern"),
    [
        ((1, 1, 1.2), r"inferior-superior axis it is (1[6-9]|2[0-4])% longer"),
        ((0.85, 1, 1), r"left-right axis it is 1[1-9]% shorter"),
    ],
)
def test_wrong_voxel_spacing_is_refused_and_named(snapshot, airway, scales, expected_pattern):
    stretched = rebuild_airway(airway, airway.hounsfield.values, scales)
    result = Registrar(stretched).register_final_map(snapshot)
    assert result.state == RegistrationState.FAILED
    assert re.search(expected_pattern, result.reason)


def test_registration_holds_inside_removed_tissue(snapshot, airway, registration):
    grid = airway.hounsfield
    cameras_mm = 1000 * transform_points(registration.similarity, snapshot.poses[:, :3, 3])
    voxels_mm = grid.convert_indices_to_points(np.moveaxis(np.indices(grid.values.shape), 0, -1))
    ball_mask = np.linalg.norm(voxels_mm - cameras_mm[-5], axis=-1) < 9
    before_resection = rebuild_airway(airway, np.where(ball_mask, 40, grid.values))
    registrar = Registrar(before_resection)
    registrar.last_registration = registration
    assert registrar.update_registration(snapshot, None).state == RegistrationState.REGISTERED
    result = registrar.register_final_map(snapshot)
    assert result.state == RegistrationState.REGISTERED
    points, expected_points = (
        item.transform_points_to_ct(snapshot.points) for item in (result, registration)
    )
    assert 1000 * np.linalg.norm(points - expected_points, axis=1).mean() < 0.6


def test_unknown_viewing_angle_is_estimated(snapshot, airway, registration):
    assert registration.details["viewing_angle_deg"] < 35
    tilt = convert_rotvec_to_pose(np.radians([0, 0, 0, 70, 0, 0]))
    result = Registrar(airway).register_final_map(replace(snapshot, poses=snapshot.poses @ tilt))
    assert result.details["viewing_angle_deg"] == pytest.approx(70, abs=25)
    assert result.similarity == pytest.approx(registration.similarity, abs=0.02)
