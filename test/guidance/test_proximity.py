import json

import numpy as np
import pytest
import SimpleITK as sitk

from endo_nav.config.settings import Settings
from endo_nav.guidance.proximity import ProximityMonitor, find_closest_approach
from endo_nav.guidance.regions import TargetRegion


def find_alerts(monitor, tip_mm, predicted_tre_mm, active_alerts=()):
    distances_mm = monitor.measure_regions_mm(tip_mm)
    return monitor.select_alerts(distances_mm, predicted_tre_mm, active_alerts)


@pytest.mark.parametrize("depth_mm", [1, 5, 12])
def test_alert_stays_on_inside_a_structure(sphere, depth_mm):
    monitor = ProximityMonitor(Settings(), [sphere])
    (alert,) = find_alerts(monitor, np.array([12.0 - depth_mm, 0, 0]), 0.5)
    assert alert.is_inside
    assert alert.distance_mm == pytest.approx(-depth_mm, abs=0.44)


def test_a_nearer_target_does_not_hide_a_structure(sphere):
    targets = [
        TargetRegion(name, np.array([[x, 0, 0]])) for name, x in (("far", 40), ("ostium", 13.5))
    ]
    monitor = ProximityMonitor(Settings(), [*targets, sphere])
    tip_mm = np.array([13.25, 0, 0])
    assert [alert.label for alert in find_alerts(monitor, tip_mm, 0.5)] == ["carotid", "ostium"]
    assert [label for label, _ in monitor.compute_distances_mm(tip_mm)] == [
        "ostium",
        "carotid",
        "far",
    ]


def test_limit_grows_with_predicted_error_and_has_hysteresis():
    monitor = ProximityMonitor(Settings(), [TargetRegion("ostium", np.zeros((1, 3)))])
    tip_mm = np.array([4.5, 0, 0])
    assert not find_alerts(monitor, tip_mm, 0.5)
    active_alerts = find_alerts(monitor, tip_mm, 1.0)
    assert active_alerts
    assert find_alerts(monitor, tip_mm, 0.5, active_alerts)
    assert not find_alerts(monitor, np.array([5.1, 0, 0]), 0.5, active_alerts)


def test_regions_are_read_in_patient_coordinates(tmp_path):
    labels = np.zeros((6, 8, 10), np.uint8)
    labels[2:5, 1:4, 6:9] = 1
    image = sitk.GetImageFromArray(labels)
    image.SetSpacing((0.5, 1.0, 2.0))
    image.SetOrigin((10.0, 20.0, 30.0))
    image.SetDirection((0, -1, 0, 1, 0, 0, 0, 0, 1))
    sitk.WriteImage(image, tmp_path / "labels.nrrd")
    center_mm = np.array(image.TransformIndexToPhysicalPoint((7, 2, 3)))
    points = [{"position": (center_mm + (x, 2, 0)).tolist()} for x in (-10, 10)]
    line = {"type": "Line", "coordinateSystem": "LPS", "controlPoints": points}
    (tmp_path / "line.mrk.json").write_text(json.dumps({"markups": [line]}))
    settings = Settings(
        structures=str(tmp_path / "labels.nrrd"), targets=str(tmp_path / "line.mrk.json")
    )
    assert ProximityMonitor(settings).measure_regions_mm(center_mm) == pytest.approx((-0.75, 2))


def test_closest_approach_matches_an_exhaustive_search(sphere):
    tips_mm = np.random.default_rng(0).normal(0, 0.7, (600, 3)).cumsum(axis=0) + (18, 0, 0)
    distances_mm = [sphere.compute_signed_distance_mm(tip_mm) for tip_mm in tips_mm]
    index, distance_mm = find_closest_approach(sphere, tips_mm)
    assert distance_mm == distances_mm[index] == pytest.approx(min(distances_mm), abs=0.03)
