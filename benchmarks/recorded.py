"""Accuracy on the evaluation recordings."""

import subprocess
import sys
import time
from collections import defaultdict
from dataclasses import replace
from functools import cache
from itertools import pairwise
from pathlib import Path

from common import (  # isort: skip
    DATA_DIRECTORY,
    IS_QUICK,
    WORK_DIRECTORY,
    get_input_arguments,
    limit_cases,
    measure_seconds,
    print_metrics,
    read_json,
    read_summary,
    run_cli,
    run_parts,
    score_run,
)

import av
import cv2
import numpy as np
from scipy.spatial.transform import Rotation

from endo_nav.config.settings import Settings
from endo_nav.geometry.camera import PinholeCamera
from endo_nav.geometry.frames import SECOND_NS, Frame
from endo_nav.geometry.lens import correct_point
from endo_nav.geometry.transforms import invert_transform
from endo_nav.ingest.rectifier import Rectifier
from endo_nav.ingest.sources import open_source
from endo_nav.io.ct import write_ct_volume
from endo_nav.io.trajectory import read_trajectory
from endo_nav.mapping.store import load_map
from endo_nav.pipeline.network_loader import load_depth_estimator, load_networks
from endo_nav.registration.airway import load_airway
from endo_nav.runtime.arrays import Array
from endo_nav.tracking.band_pass import compute_band_pass, select_tracking_size
from endo_nav.tracking.descriptors import DescriptorMap
from endo_nav.tracking.keyframes import align_keyframe_depth

SINUS_DIRECTORY = DATA_DIRECTORY / "sinus"
PHANTOM_CT = DATA_DIRECTORY / "phantom/ct.nrrd"
DEGRADED_CASES = (
    "crf=17", "focal=1.05", "focal=0.9", "distortion=0", "shift=20", "roll=90", "zoom=1.1",
    "crop=400 zoom=1.15", "blur=3", "blur=5", "blood=0.4 instrument=1",
)  # fmt: skip
MAX_EPIPOLAR_ERROR_PX = 3.0  # Of a correct match, in the rectified image.
FPS = 30
FEATURE_COUNT = 1000
FLOW_FRAME_GAP = 5


@cache
def run_data_set(
    data_set: str, *arguments: object, command: str = "run", video: Path | None = None
) -> Path:
    """Run a data set once, print its summary and return the output directory."""
    output_directory = WORK_DIRECTORY / f"run_{len(list(WORK_DIRECTORY.glob('run_*')))}"
    inputs = get_input_arguments(DATA_DIRECTORY / data_set, video)
    run_cli(command, *inputs, "--out", output_directory, *arguments)
    keys = ("frames_tracked", "fps", "latency_ms", "peak_memory_mb", "maps")
    label = " ".join([command, data_set, *(Path(str(argument)).name for argument in arguments)])
    print_metrics(label, **read_summary(output_directory, *keys))
    return output_directory


def print_score(metric: str, data_set: str, run_directory: Path) -> None:
    print_metrics(f"  {metric}", **score_run(metric, data_set, run_directory))


def print_comparison(run_directory: Path, other: Path) -> None:
    run_cli("compare", run_directory, other)
    print_metrics("  compare", **read_json(run_directory / "compare/comparison.json"))


@cache
def read_sinus_frames() -> list[Frame]:
    settings = Settings()
    video = str(SINUS_DIRECTORY / "video.mp4")
    source = open_source(video, SINUS_DIRECTORY / "camera.yaml", settings)
    return list(map(Rectifier(settings.image_size), source.images))


def measure_data_sets() -> None:
    """Score the trajectory and the surface of each data set, and the phantom's registration."""
    phantom_run = run_data_set("phantom", "--ct", PHANTOM_CT)
    for metric in ("trajectory", "surface", "ct"):
        print_score(metric, "phantom", phantom_run)
    print_comparison(phantom_run, PHANTOM_CT)
    for data_set in limit_cases(("sinus", "colon")):
        for metric in ("trajectory", "surface"):
            print_score(metric, data_set, run_data_set(data_set))
    print_score("trajectory", "nasal", run_data_set("nasal"))
    print_score("trajectory-metric", "rgbd", run_data_set("rgbd"))


def measure_live_runs() -> None:
    """Score the ROS graph's results."""
    print_score("trajectory", "sinus", run_data_set("sinus", command="launch"))
    run_directory = run_data_set("phantom", "--ct", PHANTOM_CT, command="launch")
    print_score("ct", "phantom", run_directory)
    if (path := run_directory / "trajectory_ct_live.tum").exists():
        print_metrics("  first registered", time_s=read_trajectory(path)[0][0])


def measure_depth() -> None:
    for data_set in limit_cases(("sinus", "phantom", "colon")):
        print_score("depth", data_set, run_data_set(data_set, "--save-depth"))


def measure_subsampled_video() -> None:
    """Run 7 of every 10 sinus frames, encoded losslessly, and compare with the full run."""
    video = WORK_DIRECTORY / "subsampled.mkv"
    with av.open(SINUS_DIRECTORY / "video.mp4") as source, av.open(video, "w") as destination:
        stream = destination.add_stream(
            "libx264",
            FPS,
            {"qp": "0", "preset": "ultrafast"},
            width=source.streams.video[0].codec_context.width,
            height=source.streams.video[0].codec_context.height,
        )
        for index, frame in enumerate(source.decode(video=0)):
            if index % 10 < 7:
                destination.mux(stream.encode(frame))
        destination.mux(stream.encode(None))
    run_directory = run_data_set("sinus", video=video)
    print_score("trajectory", "sinus", run_directory)
    print_comparison(run_directory, run_data_set("sinus"))


def compute_epipolar_errors_px(
    poses: Array, first_pixels: Array, second_pixels: Array, camera: PinholeCamera
) -> Array:
    """Return the distances of (n, 2) second_pixels from the epipolar lines of (2, 4, 4) poses."""
    T_second_first = invert_transform(poses[1]) @ poses[0]
    rotated_rays = camera.unproject_pixels(first_pixels) @ T_second_first[:3, :3].T
    lines = np.cross(T_second_first[:3, 3], rotated_rays)
    residuals = np.sum(lines * camera.unproject_pixels(second_pixels), axis=1)
    return camera.focal * np.abs(residuals) / np.linalg.norm(lines[:, :2], axis=1)


def compute_texture(frame: Frame) -> Array:
    """Return tracking's band-pass image, resized to the frame's pixels."""
    settings = Settings()
    size = select_tracking_size(frame.camera.size)
    image = compute_band_pass(frame, None, settings.tracking, size).full_resolution
    return cv2.resize(image.astype(np.float32), frame.mask.shape).round().astype(np.int8)


def erode_mask(mask: Array, size_px: int) -> Array:
    return cv2.erode(mask.view(np.uint8), np.ones((size_px, size_px), np.uint8))


def match_opencv_features(frames: list[Frame], detector: cv2.Feature2D) -> tuple[Array, Array]:
    """Return the pixels of the mutual matches between two frames, after CLAHE."""
    (first_keypoints, first_descriptors), (second_keypoints, second_descriptors) = (
        detector.detectAndCompute(
            cv2.createCLAHE(3.0).apply(frame.image[..., 1].copy()), erode_mask(frame.mask, 9)
        )
        for frame in frames
    )
    matches = []
    if first_descriptors is not None and second_descriptors is not None:
        matcher = cv2.BFMatcher(detector.defaultNorm(), crossCheck=True)
        matches = matcher.match(first_descriptors, second_descriptors)
    return (
        np.reshape([first_keypoints[match.queryIdx].pt for match in matches], (-1, 2)),
        np.reshape([second_keypoints[match.trainIdx].pt for match in matches], (-1, 2)),
    )


def count_correct_matches(settings: Settings, include_peers: bool = False) -> dict[str, float]:
    """Return each method's mean number of correct matches between frames 15 and 30 apart."""
    frames = read_sinus_frames()
    extract_descriptors = load_networks(settings, lambda _: None).extract_descriptors
    _, reference_poses = read_trajectory(SINUS_DIRECTORY / "reference.tum")
    index_pairs = [
        [start, start + gap] for gap in (15, 30) for start in range(0, len(frames) - gap, 15)
    ]
    counts = defaultdict(list)
    for indices in limit_cases(index_pairs):
        pair = [frames[index] for index in indices]
        camera = pair[0].camera
        texture = compute_texture(pair[0]).astype(np.float32)
        corners = cv2.goodFeaturesToTrack(
            texture, FEATURE_COUNT, 1e-4, 6, mask=erode_mask(pair[0].mask, 9)
        ).reshape(-1, 2)
        first_map, second_map = (DescriptorMap(extract_descriptors(item), camera) for item in pair)
        points, match_mask = second_map.match_descriptors(
            first_map.sample_descriptors(camera.normalize_pixels(corners)),
            settings.loop_closing.min_descriptor_similarity,
        )
        matches = {"ours": (corners[match_mask], camera.denormalize_points(points[match_mask]))}
        if include_peers:
            matches["SIFT"] = match_opencv_features(pair, cv2.SIFT_create(FEATURE_COUNT))
            matches["ORB"] = match_opencv_features(pair, cv2.ORB_create(FEATURE_COUNT))
        for name, pixels in matches.items():
            errors_px = compute_epipolar_errors_px(reference_poses[indices], *pixels, camera)
            counts[name].append(np.sum(errors_px < MAX_EPIPOLAR_ERROR_PX))
    return {name: float(np.mean(values)) for name, values in counts.items()}


def measure_ablations() -> None:
    """On sinus, measure adaptation and each learned component."""
    weights = WORK_DIRECTORY / "adapted.safetensors"
    arguments = ["adapt", *get_input_arguments(SINUS_DIRECTORY), "--out", weights]
    if IS_QUICK:
        arguments += ["--steps", 2]
    print_metrics("adapt", duration_s=measure_seconds(run_cli, *arguments))
    print_metrics(
        "matches",
        **count_correct_matches(Settings(), include_peers=True),
        adapted=count_correct_matches(Settings(weights=str(weights)))["ours"],
    )
    changes = (f"weights={weights}", "trimming=false", "augmentation=true", "descriptors=false")
    for change in limit_cases(changes):
        run_directory = run_data_set("sinus", "--save-depth", "--set", change)
        error_pct = score_run("trajectory", "sinus", run_directory)["final_ate_pct_of_path"]
        print_metrics(" ", final_pct=error_pct, **score_run("depth", "sinus", run_directory))
    frames = limit_cases(read_sinus_frames())
    estimate_depth = load_depth_estimator(Settings())
    start_s = time.process_time()
    for frame in frames:
        estimate_depth(frame)
    print_metrics("depth inference", cpu_ms=1000 * (time.process_time() - start_s) / len(frames))


def track_corners(images: list[Array]) -> tuple[Array, Array]:
    """Track corners from the first image to the last; keep those that pass a backward check."""
    mask = erode_mask(images[0] > 1, 15)
    tracks = [cv2.goodFeaturesToTrack(images[0], 300, 0.01, 8, mask=mask)]
    for previous, current in pairwise(images + images[-2::-1]):
        tracks.append(cv2.calcOpticalFlowPyrLK(previous, current, tracks[-1], None)[0])
    pixels = np.reshape(tracks, (len(tracks), -1, 2))
    consistent_mask = np.linalg.norm(pixels[-1] - pixels[0], axis=1) < 0.5
    return pixels[0, consistent_mask], pixels[len(images) - 1, consistent_mask]


def measure_multi_view_depth(observations: dict[str, Array]) -> float:
    """Return the AbsRel of sinus's keyframe depths after their alignment to the landmarks."""
    atlas = load_map(run_data_set("sinus") / "map.sqlite")[0]
    frame_indices = [round(each.stamp_ns * FPS / SECOND_NS) for each in atlas.keyframes]
    errors = []
    for keyframe_index, frame_index in enumerate(frame_indices):
        frame_mask = observations["frame"] == frame_index
        alignment = align_keyframe_depth(atlas, keyframe_index)
        depths = np.exp(alignment.predict_log_depth(observations["ray"][frame_mask])[0])
        expected = observations["depth"][frame_mask][np.isfinite(depths)]
        depths = depths[np.isfinite(depths)]
        errors.append(
            np.abs(depths / expected * np.median(expected) / np.median(depths) - 1).mean()
        )
    return float(np.average(errors, weights=np.gradient(frame_indices)))


def measure_reference_quality() -> None:
    """Check the sinus reference against independent optical flow and its own neighboring points."""
    frames = {round(frame.stamp_ns * FPS / SECOND_NS): frame for frame in read_sinus_frames()}
    times_s, our_poses = read_trajectory(run_data_set("sinus") / "trajectory.tum")
    frame_indices = np.rint(FPS * times_s).astype(int)
    reference_poses = read_trajectory(SINUS_DIRECTORY / "reference.tum")[1][frame_indices]
    images = [
        compute_texture(frames[index]).clip(-127).view(np.uint8) ^ 128 for index in frame_indices
    ]
    camera = frames[0].camera
    lens = load_map(run_data_set("sinus") / "map.sqlite")[0].keyframe_states["lens"].mean(axis=0)

    def correct_pixels(pixels: Array) -> Array:
        """Our poses belong to the self-calibrated lens."""
        points = [correct_point(x, y, lens) for x, y in camera.normalize_pixels(pixels)]
        return camera.denormalize_points(np.array(points))

    errors_px = []
    for start in range(0, len(images) - FLOW_FRAME_GAP, FLOW_FRAME_GAP):
        end = start + FLOW_FRAME_GAP
        pixels = track_corners(images[start : end + 1])
        if len(pixels[0]) > 10:
            errors_px.append(
                [
                    np.median(compute_epipolar_errors_px(poses[[start, end]], *each, camera))
                    for poses, each in (
                        (reference_poses, pixels),
                        (our_poses, map(correct_pixels, pixels)),
                    )
                ]
            )
    reference_px, ours_px = np.transpose(errors_px)
    print_metrics(
        "flow",
        reference_px=reference_px.mean(),
        ours_px=ours_px.mean(),
        ours_better_ratio=np.mean(ours_px < reference_px),
    )

    for name, poses in (("reference", reference_poses), ("ours", our_poses)):
        angles = Rotation.from_matrix(poses[5:, :3, :3].mT @ poses[:-5, :3, :3]).magnitude()
        print_metrics(
            f"largest rotation in 5 frames, {name}",
            angle_deg=np.degrees(angles.max()),
            frame=frame_indices[angles.argmax()],
        )

    observations = dict(np.load(SINUS_DIRECTORY / "sparse.npz"))
    print_metrics("multi-view depth", abs_rel=measure_multi_view_depth(observations))
    relative_errors = []
    for frame_index in limit_cases(np.unique(observations["frame"])):
        frame_mask = observations["frame"] == frame_index
        points = observations["ray"][frame_mask]
        depths = observations["depth"][frame_mask]
        neighbors = np.argsort(np.linalg.norm(points[:, None] - points, axis=-1), axis=1)[:, 1:6]
        relative_errors.append(np.mean(np.abs(np.median(depths[neighbors], axis=1) / depths - 1)))
    print_metrics("reference depth from its 5 nearest points", abs_rel=np.mean(relative_errors))


def measure_degraded_videos() -> None:
    """Degrade the phantom's first 360 frames with degrade.py, which lies beside score.py."""
    for index, case in enumerate(limit_cases(DEGRADED_CASES)):
        directory = WORK_DIRECTORY / f"degraded_{index}"
        script = DATA_DIRECTORY.parent / "degrade.py"
        command = [sys.executable, script, PHANTOM_CT.parent, directory, *case.split()]
        subprocess.run(command, check=True)
        output_directory = directory / "run"
        run_cli(
            "run", *get_input_arguments(directory), "--ct", PHANTOM_CT, "--out", output_directory
        )
        print_metrics(case, **score_run("ct", str(directory), output_directory))


def measure_wrong_cts() -> None:
    """Check that the CT of another patient, and a mirrored CT, are rejected."""
    volume = load_airway(PHANTOM_CT).hounsfield
    mirrored_ct = WORK_DIRECTORY / "mirrored.nrrd"
    write_ct_volume(mirrored_ct, replace(volume, values=volume.values[::-1]))
    cases = (("sinus", PHANTOM_CT), ("colon", PHANTOM_CT), ("phantom", mirrored_ct))
    for data_set, ct in limit_cases(cases):
        run_directory = run_data_set(data_set, "--ct", ct)
        registration = read_json(run_directory / "registration.json")
        print_metrics(
            " ",
            ever_registered=(run_directory / "trajectory_ct_live.tum").exists(),
            **{key: registration[key] for key in ("state", "reason", "details")},
        )


if __name__ == "__main__":
    run_parts(
        {
            "sets": measure_data_sets,
            "degraded": measure_degraded_videos,
            "live": measure_live_runs,
            "depth": measure_depth,
            "subsampled": measure_subsampled_video,
            "ablation": measure_ablations,
            "reference": measure_reference_quality,
            "wrong_cts": measure_wrong_cts,
        }
    )
