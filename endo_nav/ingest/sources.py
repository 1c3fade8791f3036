"""Opening whatever the user names as the input."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from endo_nav.config.settings import Settings
from endo_nav.geometry.camera import CameraCalibration
from endo_nav.ingest.bag_files import list_bag_files
from endo_nav.ingest.bags import Bag
from endo_nav.ingest.devices import STREAM_SCHEMES, open_device
from endo_nav.ingest.dicom_video import open_dicom_video
from endo_nav.ingest.file_series import list_files, validate_single_recording
from endo_nav.ingest.image_sequences import (
    IMAGE_SUFFIXES,
    open_image_directory,
    open_rgbd_directory,
)
from endo_nav.ingest.messages import is_rectified_topic
from endo_nav.ingest.raw_image import ImageSource
from endo_nav.ingest.scope_selector import ScopeSelector
from endo_nav.ingest.video import VIDEO_SUFFIXES, concatenate_parts, open_video
from endo_nav.io.calibration import read_calibration
from endo_nav.io.dicom_files import has_dicom_preamble
from endo_nav.runtime.errors import InputError
from endo_nav.runtime.logs import redact_text


def is_topic(name: str) -> bool:
    """Return whether `name` is a ROS name with a slash that does not start in a directory here."""
    match = re.fullmatch(r"(/?[A-Za-z_]\w*)(/[A-Za-z_]\w*)*", name, re.ASCII)
    return match is not None and "/" in name and not Path(match[1]).exists()


def is_device(name: str) -> bool:
    """Return whether `name` is a V4L2 device or a stream with a supported scheme."""
    schemes = (f"{scheme}://" for scheme in STREAM_SCHEMES)
    return name.startswith(("/dev/video", "/dev/v4l/", *schemes))


@contextmanager
def _report_path_errors(path: Path) -> Iterator[None]:
    """Refuse a missing path or a URL, without repeating credentials, and convert `OSError`."""
    try:
        if path.exists():
            yield
            return
    except OSError as error:
        raise InputError(redact_text(f"cannot read {path}: {error.strerror}")) from None
    # Path has collapsed a URL's "://" to ":/", and a rig file's directory can precede it.
    url = re.search(r"(?:^|/)([A-Za-z][A-Za-z0-9+.-]+):/", str(path))
    if url is None:
        raise InputError(redact_text(f"{path} does not exist"))
    if url[1] in STREAM_SCHEMES:
        raise InputError(f"{url[1]}:// is a live source, which only endo-nav launch supports")
    raise InputError(
        f"the scheme {url[1]}:// is not supported: use one of {', '.join(STREAM_SCHEMES)}"
    )


def _open_files(path: Path, fps: float, calibration: CameraCalibration | None) -> ImageSource:
    """Open any recording but a bag."""
    if not path.is_dir():
        if path.is_file() and has_dicom_preamble(path):
            return open_dicom_video(path, fps, calibration)
        return open_video(path, calibration)
    if (path / "rgb.txt").exists():
        return open_rgbd_directory(path)
    video_paths = list_files(path, VIDEO_SUFFIXES)
    # A recorder can put a thumbnail beside each part, and a data set a preview beside its images.
    if not video_paths or len(list_files(path, IMAGE_SUFFIXES)) > len(video_paths):
        return open_image_directory(path, fps)
    validate_single_recording(video_paths, "videos")
    return concatenate_parts(video_paths, lambda part: _open_files(part, fps, calibration))


def open_recording(
    path: Path, settings: Settings, *, calibration: CameraCalibration | None = None
) -> ImageSource:
    """Open a recording whose images carry no calibration.

    `calibration` only decides whether non-square pixels are resampled.
    """
    with _report_path_errors(path):
        if not (bag_files := list_bag_files(path)):
            return _open_files(path, settings.folder_fps, calibration)
        bag = Bag(bag_files)
        topics = bag.select_image_topics(settings.image_topic, settings.depth_topic)
        return bag.open_images(*topics, require_info=False)


def _open_calibrated_recording(
    path: Path, camera: Path | None, settings: Settings
) -> tuple[ImageSource, CameraCalibration | None, bool]:
    """Return the recording, the calibration of `camera`, and whether the images are rectified."""
    if bag_files := list_bag_files(path):
        bag = Bag(bag_files)
        topics = bag.select_image_topics(settings.image_topic, settings.depth_topic)
        is_rectified = is_rectified_topic(topics[0])
        calibration = read_calibration(camera, is_rectified) if camera else None
        return bag.open_images(*topics, require_info=camera is None), calibration, is_rectified
    if camera is None:
        raise InputError(f"{path} carries no calibration: give one with --camera")
    calibration = read_calibration(camera)
    return _open_files(path, settings.folder_fps, calibration), calibration, False


def open_source(
    name: str, camera: Path | None, settings: Settings, scope_selector: ScopeSelector | None = None
) -> ImageSource:
    """Open a recording, a device or a stream.

    Each image has `camera`'s calibration or a bag's, until `scope_selector` changes the scope.
    """
    if not is_device(name):
        with _report_path_errors(Path(name)):
            source, calibration, is_rectified = _open_calibrated_recording(
                Path(name), camera, settings
            )
    elif camera is None:
        raise InputError("a device or stream carries no calibration: give one with --camera")
    else:
        calibration, is_rectified = read_calibration(camera), False
        source = open_device(name, calibration, settings)
    scope_selector = scope_selector or ScopeSelector(settings)
    scope_selector.configure_source(calibration, is_rectified)
    return replace(source, images=map(scope_selector.assign_calibration, source.images))
