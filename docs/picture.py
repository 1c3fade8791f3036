"""Regenerate the pictures in docs/ from a simulated run: picture.py WORK_DIRECTORY.

The plan (structures and targets) is invented for the simulated anatomy. Needs Chromium.
"""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import av
import cv2
import numpy as np
import SimpleITK as sitk
from scipy.spatial import KDTree

from endo_nav.guidance.events import read_events
from endo_nav.io.trajectory import read_trajectory

DOCS_DIRECTORY = Path(__file__).parent
# Each structure is a tube around a parabola through three points, with a radius; LPS mm.
STRUCTURES = {
    "Orbit": ([(7, 40, 46), (7, 46, 46), (9, 52, 45)], 7.0),
    "Optic nerve": ([(10, 58, 44), (16, 74, 40), (27, 90, 36)], 1.8),
    "Internal carotid artery": ([(7, 96, 3), (9, 88, 18), (16, 88, 32)], 2.4),
}


def run_command(*arguments: object) -> None:
    subprocess.run([sys.executable, "-m", "endo_nav", *map(str, arguments)], check=True)


def write_structures(path: Path) -> None:
    points_mm = np.moveaxis(np.indices((128, 208, 132)), 0, -1)[..., ::-1] / 2
    labels = np.zeros(points_mm.shape[:3], np.uint8)
    for index, (control_points_mm, radius_mm) in enumerate(STRUCTURES.values()):
        parabola = np.polyfit([-1, 0, 1], control_points_mm, 2)
        axis = KDTree(np.vander(np.linspace(-1, 1, 100), 3) @ parabola)
        labels[np.isfinite(axis.query(points_mm, distance_upper_bound=radius_mm)[0])] = index + 1
    image = sitk.GetImageFromArray(labels)
    image.SetSpacing([0.5] * 3)
    for index, name in enumerate(STRUCTURES):
        for key, value in (("Name", name), ("Layer", 0), ("LabelValue", index + 1)):
            image.SetMetaData(f"Segment{index}_{key}", str(value))
    sitk.WriteImage(image, path, useCompression=True)


def write_targets(path: Path, phantom_directory: Path) -> None:
    """One target lies beside the scope's path, so that it raises an alert."""
    _, poses = read_trajectory(phantom_directory / "reference.tum")
    beside_path_mm = 1000 * poses[9 * len(poses) // 10, :3, 3] + (2, 0, -2)
    targets = {"Biopsy site": beside_path_mm.tolist(), "Sphenoid ostium": [25, 82, 30]}
    points = [{"label": label, "position": position} for label, position in targets.items()]
    markup = {"type": "Fiducial", "coordinateSystem": "LPS", "controlPoints": points}
    path.write_text(json.dumps({"markups": [markup]}))


def read_display(video_path: Path, time_s: float) -> np.ndarray:
    with av.open(video_path) as container:
        container.seek(round(time_s * av.time_base))
        frame = next(frame for frame in container.decode(video=0) if frame.time >= time_s)
        return frame.to_ndarray(format="bgr24")


def write_figure(name: str, image: np.ndarray, width_px: int) -> None:
    scale = width_px / image.shape[1]
    image = cv2.resize(image, None, fx=scale, fy=scale, interpolation=cv2.INTER_AREA)
    options = {".png": [cv2.IMWRITE_PNG_COMPRESSION, 9], ".jpg": [cv2.IMWRITE_JPEG_QUALITY, 88]}
    cv2.imwrite(DOCS_DIRECTORY / name, image, options[Path(name).suffix])


def main(directory: Path) -> None:
    phantom, output_directory = directory / "phantom", directory / "picture_run"
    if not phantom.exists():
        run_command("simulate", "--out", phantom, "--seed=4", "--seconds=8", "--height=720")
    shutil.rmtree(output_directory, ignore_errors=True)
    write_structures(directory / "structures.seg.nrrd")
    write_targets(directory / "targets.mrk.json", phantom)
    run_command(
        "run",
        phantom / "video.mp4",
        f"--camera={phantom / 'camera.yaml'}",
        f"--ct={phantom / 'ct.nrrd'}",
        f"--out={output_directory}",
        f"--set=structures={directory / 'structures.seg.nrrd'}",
        f"--set=targets={directory / 'targets.mrk.json'}",
        "--set=guidance.slice_width_mm=60",
        "--save-video",
    )
    events = reversed(read_events(output_directory / "events.csv"))
    first_times_s = {event.event: event.time_s for event in events}
    video_path = output_directory / "overlay.mp4"
    write_figure("demo.png", read_display(video_path, first_times_s["proximity_alert"] - 1.0), 1440)
    states = [
        read_display(video_path, first_times_s["ct_pose_acquired"] - 0.3),
        read_display(video_path, first_times_s["proximity_alert"] + 0.1),
    ]
    write_figure("display_states.jpg", np.hstack(states), 1920)

    screenshot_path = directory / "report.png"
    flags = ["--headless", "--no-sandbox", "--disable-background-networking"]
    flags += ["--window-size=1500,1720", f"--user-data-dir={directory / 'browser'}"]
    flags += ["--virtual-time-budget=3000", f"--screenshot={screenshot_path}", "--hide-scrollbars"]
    subprocess.run(["chromium", *flags, (output_directory / "report.html").as_uri()], check=True)
    write_figure("report.jpg", cv2.imread(screenshot_path), 1200)


if __name__ == "__main__":
    main(Path(sys.argv[1]).resolve())
