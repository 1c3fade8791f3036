import numpy as np

from endo_nav.geometry.frames import SECOND_NS
from endo_nav.geometry.transforms import convert_rotvec_to_pose
from endo_nav.tracking.atlas import OBSERVATION
from endo_nav.tracking.drift_monitor import DriftMonitor
from endo_nav.tracking.pose_optimizer import PoseEstimate


def make_estimate(advance=0.0, tilt=0.0, sigma=0.002, confirmed_count=200):
    pose = convert_rotvec_to_pose(np.array([0, 0, advance, tilt, 0, 0]))
    observations = np.zeros(200, OBSERVATION)
    return PoseEstimate(pose, sigma**2 * np.eye(6), observations, 1.0, confirmed_count)


def add_frames(monitor, estimates):
    for index, estimate in enumerate(estimates):
        monitor.add_frame(index * SECOND_NS // 30, estimate, is_continuous=index > 0)
    return monitor.axis_sigma


def test_only_weak_keyframes_add_drift_and_strong_tracking_removes_it():
    monitor = DriftMonitor()
    for _ in range(50):
        monitor.add_keyframe(make_estimate())
    assert add_frames(monitor, [make_estimate(sigma=0.01)] * 50) < 0.001
    for _ in range(5):
        monitor.add_keyframe(make_estimate(sigma=0.01))
    assert monitor.axis_sigma > 0.04
    assert add_frames(monitor, [make_estimate()] * 600) < 0.005


def test_advancing_on_few_confirmed_landmarks_adds_drift():
    monitor = DriftMonitor()
    advances = np.linspace(0, 1, 30)
    assert add_frames(monitor, [make_estimate(advance) for advance in advances]) < 0.001
    assert add_frames(monitor, [make_estimate(), *[make_estimate(confirmed_count=5)] * 30]) < 0.001
    weak_estimates = [make_estimate(advance, confirmed_count=5) for advance in advances]
    assert add_frames(monitor, weak_estimates) > 0.04


def test_tracking_that_resumes_on_few_confirmed_landmarks_adds_drift():
    monitor = DriftMonitor()
    add_frames(monitor, [make_estimate()] * 3)
    assert add_frames(monitor, [make_estimate(confirmed_count=100)]) < 0.002
    assert add_frames(monitor, [make_estimate(confirmed_count=8)]) > 0.03


def test_jitter_adds_drift_and_a_steady_turn_does_not():
    steady_estimates = [make_estimate(tilt=0.02 * index) for index in range(30)]
    jittery_estimates = [make_estimate(tilt=0.01 * (index % 2)) for index in range(30)]
    assert add_frames(DriftMonitor(), steady_estimates) < 0.002
    assert add_frames(DriftMonitor(), jittery_estimates) > 0.04
