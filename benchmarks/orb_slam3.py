"""Tracking time and error beside monocular ORB-SLAM3, on the same rectified frames.

ORB_SLAM3_PYTHON names an interpreter that has pyorbslam3, and ORB_VOCABULARY that project's
ORBvoc.txt. Times are the tracking thread's CPU time for a frame with a pose, without rectification.
"""

import os
import subprocess
import tempfile
import time
from functools import partial
from itertools import islice
from pathlib import Path

import common  # isort: skip

import cv2
import numpy as np

from endo_nav.config.settings import Settings
from endo_nav.geometry.frames import Frame
from endo_nav.geometry.transforms import convert_tum_to_poses
from endo_nav.ingest.rectifier import Rectifier
from endo_nav.ingest.sources import open_source
from endo_nav.io.trajectory import write_trajectory
from endo_nav.pipeline.navigator import Navigator
from endo_nav.runtime.arrays import Array
from endo_nav.tracking.trajectory_store import Trajectory

DATA_SETS = ("sinus", "colon", "nasal", "phantom")
# The image size, the feature count, and the first and the lowest FAST threshold.
CONFIGURATIONS = ((480, 1000, 12, 4), (480, 2000, 7, 2), (640, 1500, 9, 3))
SOURCE_SIZE_PX = 768
MAX_STAMP_GAP_NS = 5_000_000
INSCRIBED_RATIO = 0.7  # ORB-SLAM3 takes no mask, so it gets the square inside the field stop.


def read_frames(data_set: str, size: int) -> list[Frame]:
    directory = common.DATA_DIRECTORY / data_set
    source = open_source(str(directory / "video.mp4"), directory / "camera.yaml", Settings())
    return list(map(Rectifier(size), islice(source.images, 30 if common.IS_QUICK else 450)))


def score_trajectory(data_set: str, stamps_ns: Array, poses: Array) -> float:
    """Return the RMS position error after a similarity fit, in the reference's units."""
    directory = Path(tempfile.mkdtemp(dir=common.WORK_DIRECTORY))
    for name in ("trajectory.tum", "trajectory_live.tum"):
        write_trajectory(directory / name, stamps_ns, poses)
    return float(common.score_run("trajectory", data_set, directory)["final_ate"])


def measure_our_tracking(data_set: str) -> tuple[float, Trajectory]:
    frames = read_frames(data_set, Settings().image_size)
    cpu_times_s = []
    with Navigator(networks=common.get_default_networks()) as navigator:
        for frame in frames:
            start_s = time.thread_time()
            if navigator.process_rectified_frame(frame).estimate.pose is not None:
                cpu_times_s.append(time.thread_time() - start_s)
            navigator.run_deferred_jobs()
        navigator.finish_mapping()
        trajectory = navigator.get_trajectory()
    median_ms = 1000 * float(np.median(cpu_times_s))
    common.print_metrics(
        f"{data_set} endo_nav",
        median_ms=median_ms,
        tracked_ratio=len(cpu_times_s) / len(frames),
        error=score_trajectory(data_set, trajectory.stamps_ns, trajectory.poses),
    )
    return median_ms, trajectory


def write_peer_inputs(directory: Path, frames: list[Frame], configuration: tuple[int, ...]) -> None:
    """Write the green channel after CLAHE, and ORB-SLAM3's settings."""
    size, feature_count, first_threshold, min_threshold = configuration
    camera = frames[-1].camera
    margin = round(camera.size * (1 - INSCRIBED_RATIO) / 2)
    scale = size / (camera.size - 2 * margin)
    clahe = cv2.createCLAHE(3.0)
    crops = (frame.image[margin:-margin, margin:-margin, 1] for frame in frames)
    images = [clahe.apply(cv2.resize(crop, (size, size))) for crop in crops]
    np.save(directory / "images.npy", images)
    cx, cy = (np.array([camera.cx, camera.cy]) - margin + 0.5) * scale - 0.5
    viewer_names = ("KeyFrameSize", "KeyFrameLineWidth", "GraphLineWidth", "PointSize")
    viewer_names += ("CameraSize", "CameraLineWidth", *(f"Viewpoint{axis}" for axis in "XYZF"))
    groups = {
        "File": {"version": '"1.0"'},
        "Camera": {"type": '"PinHole"', "width": size, "height": size, "fps": 30, "RGB": 1},
        "Camera1": {"fx": scale * camera.focal, "fy": scale * camera.focal, "cx": cx, "cy": cy},
        "ORBextractor": {
            "nFeatures": feature_count,
            "scaleFactor": 1.2,
            "nLevels": 8,
            "iniThFAST": first_threshold,
            "minThFAST": min_threshold,
        },
        "Viewer": dict.fromkeys(viewer_names, 1.0),
    }
    lines = [f"{group}.{key}: {value}" for group in groups for key, value in groups[group].items()]
    (directory / "settings.yaml").write_text("\n".join(["%YAML:1.0", *lines]))


def compare_tracking(data_set: str) -> None:
    our_median_ms, our_trajectory = measure_our_tracking(data_set)
    frames = read_frames(data_set, SOURCE_SIZE_PX)
    worker = [os.environ["ORB_SLAM3_PYTHON"], Path(__file__).with_name("orb_slam3_worker.py")]
    for configuration in common.limit_cases(CONFIGURATIONS):
        directory = Path(tempfile.mkdtemp(dir=common.WORK_DIRECTORY))
        write_peer_inputs(directory, frames, configuration)
        command = [*worker, os.environ["ORB_VOCABULARY"], directory]
        status = subprocess.run(command, capture_output=True, check=False).returncode
        label = f"{data_set} ORB-SLAM3 {configuration}"
        if status or not (directory / "euroc.txt").exists():
            common.print_metrics(label, exit_status=status, tracked_ratio=0)
            continue
        cpu_times_ms = 1000 * np.load(directory / "cpu_times_s.npy")
        rows = np.loadtxt(directory / "euroc.txt", ndmin=2)
        # Its error covers only its largest map, so ours is also scored on those frames alone.
        gaps_ns = np.abs(our_trajectory.stamps_ns[:, None] - rows[:, 0])
        common_mask = gaps_ns.min(axis=1) < MAX_STAMP_GAP_NS
        common.print_metrics(
            label,
            median_ms=np.median(cpu_times_ms),
            tracked_ratio=len(cpu_times_ms) / len(frames),
            largest_map_ratio=len(rows) / len(frames),
            error=score_trajectory(data_set, rows[:, 0], convert_tum_to_poses(rows[:, 1:])),
            our_error=score_trajectory(
                data_set, our_trajectory.stamps_ns[common_mask], our_trajectory.poses[common_mask]
            ),
            time_ratio=np.median(cpu_times_ms) / our_median_ms,
        )


if __name__ == "__main__":
    common.run_parts({name: partial(compare_tracking, name) for name in DATA_SETS})
