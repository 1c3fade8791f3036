import json
from dataclasses import replace
from itertools import islice

import av
import cv2
import numpy as np
import pytest
from scipy.spatial.distance import cdist

from endo_nav.config.options.tools import ToolTrackingOptions
from endo_nav.config.settings import Settings
from endo_nav.evaluation.trajectory_metrics import associate_trajectories
from endo_nav.geometry.frames import Frame
from endo_nav.geometry.transforms import apply_right_increment, transform_points
from endo_nav.ingest.rectifier import Rectifier
from endo_nav.ingest.sources import open_recording, open_source
from endo_nav.io.trajectory import read_trajectory
from endo_nav.io.yaml_files import dump_mapping
from endo_nav.networks.edges import EdgeNetwork
from endo_nav.networks.weights import load_network, save_weights
from endo_nav.pipeline.tool_navigator import ToolNavigator, track_tools
from endo_nav.pipeline.tool_tips import ScopeCtPose
from endo_nav.runtime.errors import InputError
from endo_nav.simulation.rig_scenario import write_rig_scenario
from endo_nav.simulation.rig_simulator import RigSimulator, generate_tool_trajectory
from endo_nav.tools.instruments import INSTRUMENTS, make_instrument_mesh
from endo_nav.tools.rig import Rig, make_builtin_tool, read_rig, read_rig_fields

# For clips too short to measure time offsets in, whose tool one camera may not see.
SHORT_CLIP_OPTIONS = ToolTrackingOptions(max_timing_error_mm=100, max_tip_sigma_mm=15)
SHORT_CLIP_SETTINGS = Settings(tool_tracking=SHORT_CLIP_OPTIONS)


def get_stamp_ns(frame_index, fps=30):
    return frame_index * 10**9 // fps


def read_screwdriver_rig(directory, camera_names):
    rig = read_rig(directory / "rig.yaml", camera_names)
    return Rig(rig.cameras, {"screwdriver": rig.tools["screwdriver"]})


def read_images(directory, camera_name):
    return list(open_recording(directory / f"{camera_name}.mp4", Settings()).images)


def compute_tip_errors_mm(reference_path, estimate_path):
    """One error for each estimated pose, all of which must have a reference."""
    indices, references, estimates = associate_trajectories(reference_path, estimate_path)
    assert len(indices) == len(read_trajectory(estimate_path)[0])
    return 1000 * np.linalg.norm((references - estimates)[:, :3, 3], axis=1)


def test_tools_are_detected_and_tracked_and_have_no_pose_while_absent(tmp_path, run_cli, rig):
    run_cli("track-tools", rig / "rig.yaml", "--out", tmp_path)
    for name, min_pose_count in (("screwdriver", 55), ("drill_sleeve", 40)):
        errors_mm = compute_tip_errors_mm(rig / f"tools/{name}.tum", tmp_path / f"tools/{name}.tum")
        assert len(errors_mm) >= min_pose_count
        assert errors_mm.mean() < 0.5
    # The screwdriver's roll is unobservable, and must not drift.
    x_axes = read_trajectory(tmp_path / "tools/screwdriver.tum")[1][:, :3, 0]
    assert np.sum(x_axes[1:] * x_axes[:-1], axis=1).min() > 0.995


def test_a_position_jump_in_one_view_increases_the_predicted_error(rig):
    tips = read_trajectory(rig / "tools/screwdriver.tum")[1][:, :3, 3]
    farthest_index = np.linalg.norm(tips - tips[11], axis=1).argmax()
    images = read_images(rig, "cam0")
    errors_mm = []
    settings = Settings(tool_tracking=ToolTrackingOptions(max_monocular_tip_sigma_mm=15))
    with ToolNavigator(read_screwdriver_rig(rig, ["cam0"]), settings) as navigator:
        for step, index in enumerate([*range(12), *np.full(24, farthest_index)]):
            navigator.add_image("cam0", replace(images[index], stamp_ns=get_stamp_ns(step)))
            result = navigator.process_stamp(get_stamp_ns(step))
            errors_mm.append(result.tools["screwdriver"].estimate.error_mm)
    later_errors_mm = [error for error in errors_mm[12:] if np.isfinite(error)]
    assert errors_mm[11] < 6
    assert later_errors_mm[0] > 10
    assert later_errors_mm[-1] < 6


@pytest.mark.parametrize("camera_names", [["cam0", "cam1", "cam2"], ["cam0", "cam1"]])
def test_a_camera_time_offset_is_corrected_before_a_pose_is_given(rig, camera_names):
    tips = read_trajectory(rig / "tools/screwdriver.tum")[1][:, :3, 3]
    errors_mm = []
    images = {name: read_images(rig, name) for name in camera_names}
    frame_indices = [*range(60), *range(58, -1, -1), *range(1, 40)]
    with ToolNavigator(read_screwdriver_rig(rig, camera_names), Settings()) as navigator:
        for step in range(3, len(frame_indices)):
            for name in camera_names:
                image = images[name][frame_indices[step - 3 if name == "cam1" else step]]
                navigator.add_image(name, replace(image, stamp_ns=get_stamp_ns(step)))
            result = navigator.process_stamp(get_stamp_ns(step - 8))
            if (pose := result.tools["screwdriver"].estimate.pose) is not None:
                errors_mm.append(1000 * np.linalg.norm(pose[:3, 3] - tips[frame_indices[step - 8]]))
    assert len(errors_mm) > len(frame_indices) / 3
    assert max(errors_mm) < 2
    expected_ms = dict.fromkeys(camera_names, 0) | {"cam1": -100}
    assert result.time_offsets_ms == pytest.approx(expected_ms, abs=35)


def test_a_camera_that_is_bumped_during_a_run_is_named_and_corrected(rig):
    loaded_rig = read_screwdriver_rig(rig, ["cam0", "cam1"])
    tips = read_trajectory(rig / "tools/screwdriver.tum")[1][:, :3, 3]
    images = {name: read_images(rig, name) for name in loaded_rig.cameras}
    K = loaded_rig.cameras["cam1"].calibration.K
    homography = K @ cv2.Rodrigues(np.radians([0, 0.5, 0]))[0] @ np.linalg.inv(K)
    errors_mm = {}
    with ToolNavigator(loaded_rig, Settings()) as navigator:
        for index in range(50):
            image = images["cam1"][index]
            if index >= 15:
                pixels = cv2.warpPerspective(image.convert_to_rgb(), homography, (720, 720))
                image = replace(image, pixels=av.VideoFrame.from_ndarray(pixels))
            navigator.add_image("cam0", images["cam0"][index])
            navigator.add_image("cam1", image)
            result = navigator.process_stamp(image.stamp_ns)
            if (pose := result.tools["screwdriver"].estimate.pose) is not None:
                errors_mm[index] = 1000 * np.linalg.norm(pose[:3, 3] - tips[index])
    assert sum(index > 15 for index in errors_mm) > 15
    assert max(errors_mm.values()) < 1
    assert result.warnings[0].startswith("camera cam1 has rotated by 0.50 degrees")


def track_shared_rig(data, rig, frame_count, settings=None):
    """Return the tip errors in the first frames of the evaluation rig, and the last result."""
    tips = {
        name: read_trajectory(data / f"rig/tools/{name}.tum")[1][:, :3, 3] for name in rig.tools
    }
    errors_mm = []
    with ToolNavigator(rig, settings or Settings()) as navigator:
        for index, stamp_ns in enumerate(islice(navigator.read_recordings(), frame_count)):
            result = navigator.process_stamp(stamp_ns)
            for name, tool in result.tools.items():
                if (pose := tool.estimate.pose) is not None:
                    errors_mm.append(1000 * np.linalg.norm(pose[:3, 3] - tips[name][index]))
    return errors_mm, result


def test_a_camera_that_was_bumped_before_a_run_is_named_and_corrected(data):
    rig = read_rig(data / "rig/rig.yaml", ["cam0", "cam1"])
    pose = apply_right_increment(rig.cameras["cam1"].pose, np.radians([0, 0, 0, 0, 0.5, 0]))
    rig.cameras["cam1"] = replace(rig.cameras["cam1"], pose=pose)
    errors_mm, result = track_shared_rig(data, rig, 28)
    assert len(errors_mm) > 20
    assert max(errors_mm) < 2
    assert result.warnings[0].startswith("camera cam1 has rotated")


def test_one_camera_gives_no_misleading_pose(data):
    errors_mm, _ = track_shared_rig(data, read_rig(data / "rig/rig.yaml", ["cam1"]), 20)
    assert max(errors_mm, default=0) < 2


@pytest.mark.parametrize("shape", INSTRUMENTS)
def test_a_parametric_instrument_is_detected_without_a_first_pose(tmp_path, shape):
    rng = np.random.default_rng(5)
    simulator = RigSimulator(rng, 3)
    mesh = make_instrument_mesh(INSTRUMENTS[shape]).transform_vertices(
        np.diag([1e-3, 1e-3, 1e-3, 1])
    )
    # The handle points upwards, whatever the angle of the tip.
    tilt = np.radians([0, 0, 0, 0, INSTRUMENTS[shape].bend_deg, 0])
    pose = apply_right_increment(
        generate_tool_trajectory(rng, 1, (0, 0, 0.02), (0.2, 0.1, 1))[0], tilt
    )
    simulator.write_recording(tmp_path, {"tool": (mesh, np.array([pose, pose, pose]))})
    fields = read_rig_fields(tmp_path / "rig.yaml") | {"tools": {"tool": {"shape": shape}}}
    (tmp_path / "rig.yaml").write_text(dump_mapping(fields))
    track_tools(read_rig(tmp_path / "rig.yaml"), tmp_path / "out", SHORT_CLIP_SETTINGS)
    errors_mm = compute_tip_errors_mm(tmp_path / "tools/tool.tum", tmp_path / "out/tools/tool.tum")
    assert len(errors_mm) > 0
    assert errors_mm.max() < 1


def write_image_rig(directory, rig, frame_count):
    """Return a rig of two cameras whose sources are directories of one repeated image."""
    cameras = {}
    for name, camera in read_screwdriver_rig(rig, ["cam0", "cam1"]).cameras.items():
        (directory / name).mkdir()
        image = next(open_recording(rig / f"{name}.mp4", Settings()).images).convert_to_rgb()
        content = cv2.imencode(".jpg", image[..., ::-1])[1].tobytes()
        for index in range(frame_count):
            (directory / name / f"{index:03d}.jpg").write_bytes(content + bytes(index))
        cameras[name] = replace(camera, source=str(directory / name))
    return replace(read_screwdriver_rig(rig, []), cameras=cameras)


def test_every_frame_of_cameras_at_120_fps_is_tracked(tmp_path, rig):
    image_rig = write_image_rig(tmp_path, rig, 48)
    summary = track_tools(
        image_rig, tmp_path / "out", Settings(folder_fps=120, tool_tracking=SHORT_CLIP_OPTIONS)
    )
    assert summary["frames"] == 48
    assert summary["frames_tracked"]["screwdriver"] > 40


def test_the_rig_recordings_follow_the_frames_of_the_endoscope(tmp_path, rig):
    with ToolNavigator(write_image_rig(tmp_path, rig, 6), SHORT_CLIP_SETTINGS) as navigator:
        results = [
            navigator.process_endoscope_frame(Frame.make_blank(get_stamp_ns(index), 384), None)
            for index in range(9)
        ]
    assert results[5].tools["screwdriver"].estimate.pose is not None
    assert results[8].tools["screwdriver"].reason == "no camera has an image at this stamp"


def test_the_poses_before_a_damaged_frame_are_written(tmp_path, rig):
    image_rig = write_image_rig(tmp_path, rig, 10)
    (tmp_path / "cam1/008.jpg").write_bytes(b"damaged")
    with pytest.raises(InputError, match="008"):
        track_tools(image_rig, tmp_path / "out", SHORT_CLIP_SETTINGS)
    assert len(read_trajectory(tmp_path / "out/tools/screwdriver.tum")[0]) > 3
    assert "008" in json.loads((tmp_path / "out/summary.json").read_text())["warnings"][0]


def test_the_networks_are_loaded_from_the_weights_setting(tmp_path, rig):
    network = load_network(EdgeNetwork)
    network.layers[-1].bias.data[0] = -100  # detects no edge
    save_weights(tmp_path / "edges.safetensors", network)
    image_rig = write_image_rig(tmp_path, rig, 4)
    settings = Settings(
        weights=str(tmp_path / "edges.safetensors"), tool_tracking=SHORT_CLIP_OPTIONS
    )
    assert track_tools(image_rig, tmp_path / "out", settings)["frames_tracked"]["screwdriver"] == 0
    with pytest.raises(InputError, match="missing"):
        track_tools(image_rig, tmp_path / "out", Settings(weights=str(tmp_path / "missing")))


def test_a_hidden_tip_is_located_in_the_ct(tmp_path, registered_run_directory, poses):
    meshes = [make_builtin_tool(name).mesh for name in ("endoscope", "pointer")]
    write_rig_scenario(tmp_path, np.random.default_rng(0), poses, 2, *meshes)
    times_s, ct_poses = read_trajectory(registered_run_directory / "trajectory_ct.tum")
    scope_poses = {
        round(30 * time_s): ScopeCtPose(pose, 0.3)
        for time_s, pose in zip(times_s, ct_poses, strict=True)
    }
    output_directory = tmp_path / "out"
    output_directory.mkdir()
    rig = read_rig(tmp_path / "rig.yaml")
    with ToolNavigator(rig, Settings(), output_directory=output_directory) as navigator:
        for stamp_ns in navigator.read_recordings():
            navigator.process_stamp(stamp_ns, scope_poses.get(round(30 * stamp_ns / 1e9)))
        assert navigator.get_summary()["clock_offsets_ms"] == {"cam0": 0, "cam1": 0}
        lost_tools = navigator.process_stamp(stamp_ns + 1, None).tools
    # A tool that loses its CT pose is reported with the reason, and logged.
    assert lost_tools["pointer"].reason == "the scope has no pose in the CT"
    assert lost_tools["pointer"].guidance.is_missing
    assert lost_tools["endoscope"].guidance is None
    assert "tool_lost,pointer" in (output_directory / "events.csv").read_text()
    errors_mm = compute_tip_errors_mm(
        tmp_path / "tools_ct/pointer.tum", output_directory / "tools_ct/pointer.tum"
    )
    assert len(errors_mm) > 50
    assert errors_mm.mean() < 1


def test_a_suction_is_located_in_the_ct_from_the_endoscope_alone(tmp_path, data):
    directory = data / "instrument"
    times_s, poses = read_trajectory(directory / "reference.tum")
    scope_poses = dict(zip(np.rint(30 * times_s), poses, strict=True))
    source = open_source(str(directory / "video.mp4"), directory / "camera.yaml", Settings())
    rectifier = Rectifier(Settings().image_size)
    rig = read_rig(directory / "rig.yaml")
    with ToolNavigator(rig, Settings(), output_directory=tmp_path) as navigator:
        for index, image in islice(enumerate(source.images), 130, 250):
            navigator.process_endoscope_frame(
                rectifier(image), ScopeCtPose(scope_poses[index], 0.3)
            )
    errors_mm = compute_tip_errors_mm(
        directory / "tools_ct/suction.tum", tmp_path / "tools_ct/suction.tum"
    )
    assert len(errors_mm) > 0.85 * (250 - 158)
    assert errors_mm.max() < 1
    with pytest.raises(InputError, match="no cameras"):
        track_tools(rig, tmp_path, Settings())


def test_a_real_cube_is_tracked_from_its_first_pose(tmp_path, data):
    rig = read_rig(data / "object/rig.yaml")
    summary = track_tools(rig, tmp_path, Settings(), data / "object/first_pose.tum")
    assert summary["frames_tracked"] == {"cube": 218}
    # The position at which the contour overlays the cube in the last frame.
    last_position = read_trajectory(tmp_path / "tools/cube.tum")[1][-1, :3, 3]
    assert np.linalg.norm(last_position - (0.022, -0.079, 0.725)) < 0.01


def test_a_real_cube_is_detected_without_a_first_pose(data):
    rig = read_rig(data / "object/rig.yaml")
    with ToolNavigator(rig, Settings()) as navigator:
        pose = (
            navigator.process_stamp(next(navigator.read_recordings())).tools["cube"].estimate.pose
        )
    # A cube's pose is known up to its symmetries, which permute its corners.
    expected_pose = read_trajectory(data / "object/first_pose.tum")[1][0]
    corners = rig.tools["cube"].mesh.vertices
    distances = cdist(transform_points(pose, corners), transform_points(expected_pose, corners))
    assert distances.min(0).max() < 0.01


def test_the_roll_of_a_faceted_handle_does_not_displace_the_tip(data):
    """From frame 29 an arm hides the shaft from cam0, and its octagonal handle gives the tilt."""
    rig = read_screwdriver_rig(data / "rig", ["cam0", "cam2"])
    settings = Settings(
        tool_tracking=SHORT_CLIP_OPTIONS.model_copy(update={"verify_extrinsics": False})
    )
    errors_mm, _ = track_shared_rig(data, rig, 52, settings)
    assert len(errors_mm) > 48
    assert max(errors_mm) < 2


def test_a_short_backlog_of_frames_is_processed_in_order(data):
    with ToolNavigator(read_rig(data / "instrument/rig.yaml"), Settings(), live=True) as navigator:

        def add_and_process_frames(indices):
            for index in indices:
                navigator.add_endoscope_frame(Frame.make_blank(get_stamp_ns(index), 384))
            processed_indices = []
            while (stamp_ns := navigator.select_live_stamp(None)) is not None:
                navigator.process_stamp(stamp_ns)
                processed_indices.append(round(30 * stamp_ns / 1e9))
            return processed_indices

        assert add_and_process_frames([100]) == [100]
        assert add_and_process_frames(range(101, 104)) == [101, 102, 103]
        assert add_and_process_frames(range(104, 114)) == [109, 110, 111, 112, 113]


def test_learned_edge_biases_keep_the_tip_while_a_camera_sees_only_the_handle(data):
    """From frame 29 to frame 60 an arm hides the screwdriver's shaft from cam0."""
    rig = read_rig(data / "rig/rig.yaml", ["cam0", "cam2"])
    settings = Settings(tool_tracking=ToolTrackingOptions(verify_extrinsics=False))
    errors_mm, _ = track_shared_rig(data, rig, 62, settings)
    assert len(errors_mm) > 92
    assert max(errors_mm) < 2
