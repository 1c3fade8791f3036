"""Navigate from your own capture loop: example.py PHANTOM_DIRECTORY OUTPUT_DIRECTORY.

PHANTOM_DIRECTORY comes from `endo-nav simulate`. Replace the video with your own camera.
"""

import sys
from pathlib import Path

import av

from endo_nav.api import Navigator, OutputWriter, Settings

phantom_directory = Path(sys.argv[1])
with (
    OutputWriter(sys.argv[2]) as output_writer,  # optional
    Navigator(
        Settings(side="right"),
        camera=phantom_directory / "camera.yaml",
        ct=phantom_directory / "ct.nrrd",
        output_writer=output_writer,
    ) as navigator,
    av.open(phantom_directory / "video.mp4") as video,
):
    for frame in video.decode(video=0):
        result = navigator.process_frame(frame.to_ndarray(format="rgb24"), round(1e9 * frame.time))
        if result.T_ct_camera is None:
            print(f"{frame.time:.2f} s: {result.state}, {result.reason}")
        else:
            position_mm = (1000 * result.T_ct_camera[:3, 3]).round(1)
            print(f"{frame.time:.2f} s: at {position_mm} +/- {result.predicted_tre_mm:.1f} mm")
    summary = output_writer.write_run(navigator.finish_mapping())

print(summary["frames_tracked"], "poses at", summary["fps"], "fps")
print(summary["registration"]["state"], summary["registration"]["reason"])
