from contextlib import closing
from dataclasses import replace

import av
import numpy as np
import pytest

from endo_nav.config.options.tools import ToolTrackingOptions
from endo_nav.config.settings import Settings
from endo_nav.geometry.transforms import make_transform
from endo_nav.ingest.sources import open_recording
from endo_nav.io.trajectory import read_trajectory
from endo_nav.networks.pose_inference import load_pose_model
from endo_nav.tools.detector import ToolDetector, estimate_workspace_center
from endo_nav.tools.edges import load_edge_weights
from endo_nav.tools.rig import Rig, read_rig
from endo_nav.tools.tracker import RigTracker


@pytest.fixture
def live_tracker(rig, delayed_scheduler):
    loaded_rig = read_rig(rig / "rig.yaml", ["cam0", "cam1"])
    center = estimate_workspace_center([camera.pose for camera in loaded_rig.cameras.values()])
    tracker = RigTracker(
        Rig(loaded_rig.cameras, {"screwdriver": loaded_rig.tools["screwdriver"]}),
        ToolDetector(load_pose_model(), center),
        load_edge_weights(),
        ToolTrackingOptions(max_timing_error_mm=100, verify_extrinsics=False),
        delayed_scheduler,
    )
    with closing(tracker):
        yield tracker


def iterate_image_sets(directory):
    sources = [open_recording(directory / f"cam{index}.mp4", Settings()) for index in range(2)]
    for images in zip(*(source.images for source in sources), strict=True):
        yield dict(zip(("cam0", "cam1"), images, strict=True))


def track_images(tracker, images):
    for name, image in images.items():
        tracker.add_image(name, image)
    return tracker.track_tools(images["cam0"].stamp_ns)["screwdriver"].pose


def test_in_real_time_most_frames_follow_the_templates_of_a_late_detection(rig, live_tracker):
    tips = read_trajectory(rig / "tools/screwdriver.tum")[1][:, :3, 3]
    errors_mm = []
    for tip, images in zip(tips, iterate_image_sets(rig), strict=True):
        if (pose := track_images(live_tracker, images)) is not None:
            errors_mm.append(1000 * np.linalg.norm(pose[:3, 3] - tip))
    assert len(errors_mm) > 30
    assert np.mean(errors_mm) < 0.5
    assert max(errors_mm) < 2
    assert live_tracker._tracks["screwdriver"].fit_count < 45  # of 60 frames


def test_a_previewed_tool_is_tracked_at_once_and_has_no_pose_when_it_vanishes(rig, live_tracker):
    image_sets = iterate_image_sets(rig)
    first_images = next(image_sets)
    live_tracker.preview_images(first_images)
    track_images(live_tracker, first_images)
    assert live_tracker._tracked_names == ["screwdriver"]  # before any search has ended
    for _ in range(20):
        pose = track_images(live_tracker, next(image_sets))
    assert pose is not None
    blank = av.VideoFrame.from_ndarray(np.full((720, 720, 3), 90, np.uint8))
    images = {name: replace(image, pixels=blank) for name, image in next(image_sets).items()}
    assert track_images(live_tracker, images) is None


def test_a_tool_that_returns_near_its_last_pose_is_found_by_a_local_search(
    rig, live_tracker, monkeypatch
):
    tips = read_trajectory(rig / "tools/screwdriver.tum")[1][34:, :3, 3]
    image_sets = list(iterate_image_sets(rig))[34:]  # after the arm has passed
    live_tracker.preview_images(image_sets[0])
    for images in image_sets[:3]:
        track_images(live_tracker, images)
    monkeypatch.delattr(ToolDetector, "extract_features")  # of the whole workspace
    track = live_tracker._tracks["screwdriver"]
    displacement = make_transform(np.eye(3), np.array([0.04, -0.03, 0.03]))
    track.initialize_pose(image_sets[2]["cam0"].stamp_ns, displacement @ track.state.pose)
    poses = [track_images(live_tracker, images) for images in image_sets[3:15]]
    assert poses[0] is None
    assert np.linalg.norm(poses[-1][:3, 3] - tips[14]) < 0.001
