"""`pick`: the page on which picks are made."""

import math
from pathlib import Path

from endo_nav.config.settings import Settings
from endo_nav.geometry.frames import SECOND_NS
from endo_nav.ingest.border import mask_border
from endo_nav.ingest.sources import open_source
from endo_nav.io.files import write_atomically
from endo_nav.io.markups import read_fiducials
from endo_nav.runtime.errors import InputError
from endo_nav.visualization.pick_page import PickFrame, encode_pick_frame, format_pick_page

_MAX_FRAME_COUNT = 300


def write_pick_page(
    recording: Path,
    camera: Path | None,
    landmarks: Path,
    output_path: Path,
    settings: Settings,
    start_s: float = 0.0,
    end_s: float = math.inf,
) -> int:
    """Write a page with evenly spaced frames of recording, and return their number.

    start_s and end_s count from the first frame. The page has the frames' own timestamps.
    """
    if output_path.exists():
        raise InputError(f"{output_path} exists: remove it, or choose another with --out")
    if not recording.exists():  # open_source would accept a live source, which never ends
        raise InputError(f"{recording} does not exist: picks are made in a recording")
    labels = list(dict.fromkeys(fiducial.label.strip() for fiducial in read_fiducials(landmarks)))
    frames: list[PickFrame] = []
    first_stamp_ns = None
    elapsed_s = 0.0
    image_count = 0
    stride = 1
    for image in open_source(str(recording), camera, settings).images:
        first_stamp_ns = image.stamp_ns if first_stamp_ns is None else first_stamp_ns
        elapsed_s = (image.stamp_ns - first_stamp_ns) / SECOND_NS
        if elapsed_s > end_s:
            break
        if elapsed_s < start_s:
            continue
        if image_count % stride == 0:
            masked_image = mask_border(image.convert_to_rgb())
            frames.append(encode_pick_frame(image.stamp_ns / SECOND_NS, masked_image))
        image_count += 1
        if len(frames) > _MAX_FRAME_COUNT:
            frames = frames[::2]
            stride *= 2
    if not frames:
        raise InputError(
            f"no frame lies between --start {start_s:g} and --end {end_s:g}: "
            f"the last one read is at {elapsed_s:.3f} s"
        )
    write_atomically(output_path, format_pick_page(frames, labels))
    return len(frames)
