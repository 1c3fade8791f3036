"""The speed of each feature through each interface, from small inputs to large.

Needs ffmpeg; the graph part needs root, and the peers part the [bench] extra.
"""

import subprocess
import sys
import time
from functools import partial
from pathlib import Path

from common import (  # isort: skip
    DATA_DIRECTORY,
    IS_QUICK,
    LONG_RUN_MINUTES,
    PROGRAM,
    WORK_DIRECTORY,
    count_tool_stamps,
    get_input_arguments,
    limit_cases,
    measure_seconds,
    print_metrics,
    read_summary,
    run_cli,
    run_ffmpeg,
    run_parts,
    run_script,
    simulate_recording,
)

import cv2
import numpy as np
import SimpleITK as sitk
import trimesh

from endo_nav.api import Settings, compare_run, register_run, run
from endo_nav.io.yaml_files import dump_mapping
from endo_nav.pipeline.tool_navigator import track_tools
from endo_nav.tools.rig import read_rig, read_rig_fields

SINUS_DIRECTORY = DATA_DIRECTORY / "sinus"
PHANTOM_DIRECTORY = DATA_DIRECTORY / "phantom"
OUTPUT_DIRECTORY = WORK_DIRECTORY / "out"
# A child's peak memory starts at its parent's, so a small process measures the command.
MEMORY_PROBE = """
import resource, subprocess, sys
status = subprocess.run(sys.argv[1:], stdout=subprocess.DEVNULL).returncode
print(status, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss >> 10)
"""


def time_cli(*arguments: object) -> float:
    return measure_seconds(run_cli, *arguments)


def measure_resolutions() -> None:
    """Run sinus at three resolutions through the command line, Python and the nodes."""
    # Python is timed warm.
    warm_up_video = DATA_DIRECTORY / "inputs/video/clean.mp4"
    run(warm_up_video, PHANTOM_DIRECTORY / "camera.yaml", OUTPUT_DIRECTORY)
    for height in limit_cases((480, 1080, 2160)):
        video = SINUS_DIRECTORY / "video.mp4"
        if height != 1080:
            resized_video = WORK_DIRECTORY / f"{height}.mp4"
            encoding = f"-vf scale=-2:{height} -preset superfast -crf 20".split()
            run_ffmpeg("-i", video, *encoding, resized_video)
            video = resized_video
        arguments = (*get_input_arguments(SINUS_DIRECTORY, video), "--out", OUTPUT_DIRECTORY)
        decoding_s = measure_seconds(run_ffmpeg, "-i", video, "-f", "null", "-")
        command_s = time_cli("run", *arguments)
        summary = read_summary(OUTPUT_DIRECTORY)
        print_metrics(
            f"{height}p",
            fps=summary["fps"],
            ratio_to_decoding=summary["frames"] / summary["fps"] / decoding_s,
            command_s=command_s,
        )
        python_s = measure_seconds(run, video, SINUS_DIRECTORY / "camera.yaml", OUTPUT_DIRECTORY)
        print_metrics("  python", duration_s=python_s)
        run_cli("launch", *arguments)
        keys = ("frames", "frames_tracked", "fps", "latency_ms", "peak_memory_mb")
        print_metrics("  nodes", **read_summary(OUTPUT_DIRECTORY, *keys))


def measure_durations() -> None:
    """Run 10 s and an hour of one insertion, played forward and backward, with a CT."""
    directory = simulate_recording("--seed", 21, "--seconds", 1 if IS_QUICK else 5, "--height", 480)
    round_trip = WORK_DIRECTORY / "round_trip.mp4"
    filters = ("-filter_complex", "split[a][b];[b]reverse[c];[a][c]concat")
    run_ffmpeg("-i", directory / "video.mp4", *filters, "-crf", 16, "-bf", 0, round_trip)
    ct_arguments = ("--ct", directory / "ct.nrrd")
    for repeat_count in limit_cases((1, 6 * LONG_RUN_MINUTES)):
        video = WORK_DIRECTORY / "repeated.mp4"
        run_ffmpeg("-stream_loop", repeat_count - 1, "-i", round_trip, "-c", "copy", video)
        inputs = get_input_arguments(directory, video)
        command_s = time_cli("run", *inputs, *ct_arguments, "--out", OUTPUT_DIRECTORY)
        keys = ("frames", "frames_tracked", "fps", "keyframes", "peak_memory_mb")
        print_metrics(
            f"{repeat_count} round trips",
            command_s=command_s,
            **read_summary(OUTPUT_DIRECTORY, *keys),
            register_s=time_cli("register", OUTPUT_DIRECTORY, *ct_arguments),
        )


def measure_camera_counts() -> None:
    """Track two tools with 1, 2, 4 and 8 cameras."""
    duration_s = 1 if IS_QUICK else 6
    camera_counts = limit_cases((1, 2, 4, 8))
    directory = simulate_recording(
        "--seed", 22, "--seconds", duration_s, "--cameras", camera_counts[-1]
    )
    rig_fields = read_rig_fields(directory / "rig/rig.yaml")
    cameras = list(rig_fields["cameras"].items())
    rig_path = directory / "rig/subset.yaml"
    for camera_count in camera_counts:
        subset = dict(cameras[:: len(cameras) // camera_count])
        rig_path.write_text(dump_mapping(rig_fields | {"cameras": subset}))
        command_s = time_cli("track-tools", rig_path, "--out", OUTPUT_DIRECTORY)
        print_metrics(
            f"{camera_count} cameras",
            **read_summary(OUTPUT_DIRECTORY, "fps", "tracking_ms_per_view_and_tool"),
            command_s=command_s,
            python_s=measure_seconds(track_tools, read_rig(rig_path), OUTPUT_DIRECTORY, Settings()),
        )
        inputs = get_input_arguments(directory)
        run_cli("launch", *inputs, "--rig", rig_path, "--out", OUTPUT_DIRECTORY)
        print_metrics(
            "  nodes",
            scope_fps=read_summary(OUTPUT_DIRECTORY)["fps"],
            tools_fps=count_tool_stamps(OUTPUT_DIRECTORY) / duration_s,
        )


def measure_ct_sizes() -> None:
    """Register and compare with the phantom's CT, embedded in head-sized volumes."""
    run(PHANTOM_DIRECTORY / "video.mp4", PHANTOM_DIRECTORY / "camera.yaml", OUTPUT_DIRECTORY)
    image = sitk.ReadImage(PHANTOM_DIRECTORY / "ct.nrrd", sitk.sitkInt16)
    origin = (np.array(image.GetOrigin()) - (60, 20, 50)).tolist()
    ct = WORK_DIRECTORY / "ct.nrrd"
    grids = (((128, 128, 128), (1.5, 1.5, 1.5)), ((512, 512, 600), (0.45, 0.45, 0.3)))
    for size, spacing in limit_cases(grids):
        resampled = sitk.Resample(
            image, size, outputOrigin=origin, outputSpacing=spacing, defaultPixelValue=-1000
        )
        sitk.WriteImage(resampled, ct)
        print_metrics(
            f"register {size}",
            command_s=time_cli("register", OUTPUT_DIRECTORY, "--ct", ct),
            python_s=measure_seconds(register_run, OUTPUT_DIRECTORY, ct),
        )
        print_metrics(
            f"compare {size}",
            command_s=time_cli("compare", OUTPUT_DIRECTORY, ct),
            python_s=measure_seconds(compare_run, OUTPUT_DIRECTORY, ct),
        )


def measure_commands() -> None:
    """Time the commands that have no other interface."""
    recording = WORK_DIRECTORY / "recording"
    inputs = get_input_arguments(recording)
    board_images = DATA_DIRECTORY / "calibration/circles"
    board = ("--board", "asymmetric-circles:3x11")
    adapt_steps = ("--steps", 2) if IS_QUICK else ()
    commands = (
        ("simulate", "--out", recording, "--seed", 23, "--seconds", 2 if IS_QUICK else 12),
        ("run", *inputs, "--out", OUTPUT_DIRECTORY),
        ("evaluate", OUTPUT_DIRECTORY, recording),
        ("calibrate", "camera", board_images, *board, "--out", WORK_DIRECTORY / "camera.yaml"),
        ("adapt", *inputs, *adapt_steps, "--out", WORK_DIRECTORY / "adapted.safetensors"),
        ("train", "depth", "--steps", 100, "--out", WORK_DIRECTORY / "trained.safetensors"),
    )
    for command in limit_cases(commands, 4):
        print_metrics(command[0], duration_s=time_cli(*command))


def measure_startup() -> None:
    print_metrics("--help", duration_s=min(time_cli("--help") for _ in range(5)))
    output_directory = WORK_DIRECTORY / "startup"
    inputs = get_input_arguments(SINUS_DIRECTORY)
    command = [*PROGRAM, "run", *inputs, "--out", output_directory, "--save-depth"]
    start_s = time.perf_counter()
    with subprocess.Popen(command, stdout=subprocess.DEVNULL) as process:
        # Frame 1 is the first with a pose.
        while not (output_directory / "depth/000001.npz").exists():
            if process.poll() is not None:
                raise subprocess.CalledProcessError(process.returncode, command)
            time.sleep(0.01)
        print_metrics("first pose", duration_s=time.perf_counter() - start_s)
        process.terminate()


def write_oversized_rigs() -> dict[str, Path]:
    """Write a rig file with too fine a mesh, and one with too many cameras."""
    trimesh.creation.icosphere(8).export(WORK_DIRECTORY / "fine.stl")
    camera = read_rig_fields(DATA_DIRECTORY / "rig/rig.yaml")["cameras"]["cam0"]
    camera["calibration"] = str(PHANTOM_DIRECTORY / "camera.yaml")
    tool = {"mesh": "fine.stl", "units": "in", "tip": [0, 0, 1], "axis": [0, 0, 1]}
    rigs = {
        "mesh": {"cameras": {"cam0": camera}, "tools": {"fine": tool}},
        "cameras": {"cameras": {f"cam{index}": dict(camera) for index in range(9)}},
    }
    paths = {name: WORK_DIRECTORY / f"{name}.yaml" for name in rigs}
    for name, path in paths.items():
        path.write_text(dump_mapping(rigs[name]))
    return paths


def make_oversized_commands() -> dict[str, tuple[object, ...]]:
    """Write inputs beyond each size limit, and return the commands that read them."""
    image_directory = WORK_DIRECTORY / "images"
    image_directory.mkdir()
    cv2.imwrite(str(image_directory / "0.png"), np.zeros((12_000, 12_000), np.uint8))
    video = WORK_DIRECTORY / "oversized.mp4"
    run_ffmpeg(
        "-i", image_directory / "0.png", "-preset", "ultrafast", "-pix_fmt", "yuv420p", video
    )
    ct = WORK_DIRECTORY / "oversized.nrrd"
    ct.write_text(
        "NRRD0004\ntype: uchar\ndimension: 3\nencoding: raw\n"
        "sizes: 2000 2000 900\nspacings: 1 1 1\n\n0000"
    )
    valid_inputs = get_input_arguments(PHANTOM_DIRECTORY)
    inputs = {
        "image": get_input_arguments(PHANTOM_DIRECTORY, image_directory),
        "video": get_input_arguments(PHANTOM_DIRECTORY, video),
        "ct": (*valid_inputs, "--ct", ct),
    }
    commands = {
        f"{command} {name}": (command, *arguments)
        for command in ("run", "launch")
        for name, arguments in inputs.items()
    }
    for name, path in write_oversized_rigs().items():
        commands[f"track-tools {name}"] = ("track-tools", path)
        commands[f"launch {name}"] = ("launch", *valid_inputs, "--rig", path)
    return commands


def measure_limits() -> None:
    """Measure the time and memory that it takes to reject an input beyond a size limit."""
    for name, arguments in limit_cases(list(make_oversized_commands().items()), 3):
        command = [*PROGRAM, *arguments, "--out", OUTPUT_DIRECTORY]
        start_s = time.perf_counter()
        process = subprocess.run(
            [sys.executable, "-c", MEMORY_PROBE, *command],
            capture_output=True,
            text=True,
            check=True,
        )
        status, memory_mb = process.stdout.split()
        print_metrics(
            name,
            duration_s=time.perf_counter() - start_s,
            status=status,
            memory_mb=memory_mb,
            message=process.stderr.strip()[-75:],
        )


if __name__ == "__main__":
    run_parts(
        {
            "startup": measure_startup,
            "limits": measure_limits,
            "resolutions": measure_resolutions,
            "cameras": measure_camera_counts,
            "cts": measure_ct_sizes,
            "commands": measure_commands,
            "durations": measure_durations,
            "graph": partial(run_script, "graph.py", "whole", "rig", "driver"),
            "peers": partial(run_script, "peers.py"),
        }
    )
