"""Runs ORB-SLAM3 for orb_slam3.py, in an environment that has pyorbslam3.

Arguments: the vocabulary, and a directory with images.npy and settings.yaml.
"""

import sys
import time
from pathlib import Path

import numpy as np
import pyorbslam3

FRAME_INTERVAL_S = 1 / 30


def track_images(vocabulary: str, directory: Path) -> None:
    """Feed the images at their frame rate, which leaves its mapping threads their usual time."""
    cpu_times_s = []
    sensor = pyorbslam3.Sensor.MONOCULAR
    with pyorbslam3.Slam(vocabulary, directory / "settings.yaml", sensor) as slam:
        for index, image in enumerate(np.load(directory / "images.npy")):
            deadline_s = time.monotonic() + FRAME_INTERVAL_S
            start_s = time.thread_time()
            if slam.track_monocular(image, index * FRAME_INTERVAL_S).pose_valid:
                cpu_times_s.append(time.thread_time() - start_s)
            time.sleep(max(deadline_s - time.monotonic(), 0))
    np.save(directory / "cpu_times_s.npy", cpu_times_s)
    if cpu_times_s:
        slam.save_trajectory_euroc(str(directory / "euroc.txt"))


if __name__ == "__main__":
    track_images(sys.argv[1], Path(sys.argv[2]))
