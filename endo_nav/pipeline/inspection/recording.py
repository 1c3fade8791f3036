"""Inspection of a video, an image directory, a bag or a live source."""

from dataclasses import replace
from itertools import chain, islice
from pathlib import Path

import cv2
import numpy as np

from endo_nav.config.settings import Settings
from endo_nav.geometry.camera import CameraCalibration, PinholeCamera
from endo_nav.geometry.frames import SECOND_NS, Frame
from endo_nav.ingest.bag_files import list_bag_files
from endo_nav.ingest.bags import Bag
from endo_nav.ingest.border import mask_border
from endo_nav.ingest.field_stop import FieldStopCircle
from endo_nav.ingest.raw_image import ImageSource, RawImage
from endo_nav.ingest.rectifier import Rectifier
from endo_nav.ingest.sources import is_device, open_recording, open_source
from endo_nav.pipeline.inspection.result import Inspection, format_point
from endo_nav.runtime.arrays import Array
from endo_nav.runtime.errors import InputError

_MAX_IMAGE_COUNT = 60
# Beyond this fraction of its radius, the field stop is not where it was during calibration.
_MAX_CENTER_OFFSET_RATIO = 0.1
_FIELD_STOP_COLOR = (80, 255, 120)
_PRINCIPAL_POINT_COLOR = (255, 220, 80)


def format_calibration(calibration: CameraCalibration) -> str:
    K = calibration.K
    return (
        f"{calibration.width}x{calibration.height}, fx {K[0, 0]:.2f}, fy {K[1, 1]:.2f}, "
        f"cx {K[0, 2]:.2f}, cy {K[1, 2]:.2f}, {calibration.model} "
        f"[{', '.join(f'{value:.4g}' for value in calibration.distortion)}]"
    )


def _make_placeholder_calibration(width: int, height: int) -> CameraCalibration:
    """Return an ideal camera, which lets the rectifier detect the field stop."""
    K = PinholeCamera(width / 2, width / 2, height / 2, width).K
    return CameraCalibration(width, height, K, "plumb_bob", np.zeros(5))


def _add_agreement(
    inspection: Inspection, calibration: CameraCalibration, circle: FieldStopCircle | None
) -> None:
    """`calibration` and `circle` are in the pixels of the image."""
    if circle is None:
        inspection.add_rows("Agreement", "the aspect ratios match")
        return
    offset_px = np.linalg.norm(circle.center - calibration.K[:2, 2])
    offset = f"the principal point is {offset_px:.1f} px from the field stop's center"
    if offset_px > _MAX_CENTER_OFFSET_RATIO * circle.radius:
        inspection.add_rows("Agreement", f"doubtful: {offset}; calibrate this endoscope again")
    else:
        inspection.add_rows("Agreement", f"the aspect ratios match, and {offset}")


def _draw_preview(
    image: RawImage,
    frame: Frame,
    circle: FieldStopCircle | None,
    calibration: CameraCalibration | None,
) -> Array:
    """Return the image with its field stop and principal point, beside the rectified frame."""
    size = len(frame.image)
    scale = size / image.pixels.height
    width = round(image.pixels.width * scale)
    masked_image = mask_border(image.convert_to_rgb())
    preview = cv2.resize(masked_image, (width, size), interpolation=cv2.INTER_AREA)
    if circle is not None:
        center = np.rint(circle.center * scale).astype(int).tolist()
        cv2.circle(preview, center, round(circle.radius * scale), _FIELD_STOP_COLOR, 1, cv2.LINE_AA)
    if calibration is None:
        return preview
    principal_point = np.rint(calibration.K[:2, 2] * scale).astype(int).tolist()
    cv2.drawMarker(preview, principal_point, _PRINCIPAL_POINT_COLOR)
    return np.hstack([preview, frame.image * frame.mask[..., None]])


def _add_images(inspection: Inspection, source: ImageSource, settings: Settings) -> None:
    """Rectify the first images of `source` and describe them."""
    if (first_image := next(source.images, None)) is None:
        raise InputError("the recording holds no image")
    width = first_image.pixels.width
    height = first_image.pixels.height
    inspection.add_rows("Source", source.description)
    depth = "" if first_image.depth is None else ", with depth"
    inspection.add_rows(
        "Size", f"{width}x{height} as displayed, {first_image.pixels.format.name}{depth}"
    )
    calibration = None
    if first_image.calibration is not None:
        inspection.add_rows("Calibration", format_calibration(first_image.calibration))
        try:
            calibration = first_image.calibration.resize_to(width, height)
        except InputError as error:
            inspection.add_rows("Agreement", f"none: {error}")

    rectifier = Rectifier(settings.image_size, settings.ingest)
    used_calibration = calibration or _make_placeholder_calibration(width, height)
    stamps_ns = []
    invalid_reasons = set()
    for image in chain([first_image], islice(source.images, _MAX_IMAGE_COUNT - 1)):
        frame = rectifier(replace(image, calibration=used_calibration))
        stamps_ns.append(image.stamp_ns)
        invalid_reasons.add(frame.invalid_reason)
    if (duration_ns := stamps_ns[-1] - stamps_ns[0]) > 0:
        fps = (len(stamps_ns) - 1) * SECOND_NS / duration_ns
        inspection.add_rows("Rate", f"{fps:.2f} fps over the first {len(stamps_ns)} frames")
    if source.image_count:
        inspection.add_rows("Frames", str(source.image_count))
    circle = rectifier.field_stop
    field_stop = "none detected"
    if circle is not None:
        field_stop = f"center {format_point(circle.center)} px, radius {circle.radius:.1f} px"
    inspection.add_rows("Field stop", field_stop)
    if calibration is not None:
        _add_agreement(inspection, calibration, circle)
    elif first_image.calibration is None:
        inspection.add_rows("Calibration", "none: give --camera to check one against these images")
    if not frame.mask.any():
        invalid_reasons.add("the images are dark")
    inspection.add_rows("Note", *source.warnings, *sorted(invalid_reasons - {""}))
    inspection.image = _draw_preview(image, frame, circle, calibration)


def _inspect_bag(name: str, bag: Bag, camera: Path | None, settings: Settings) -> Inspection:
    inspection = Inspection([("Kind", "bag")])
    for (topic, message_type), count in sorted(bag.message_counts.items()):
        inspection.add_rows("Topic", f"{topic} ({message_type}, {count} messages)")
    try:
        topics = bag.select_image_topics(settings.image_topic, settings.depth_topic)
    except InputError as error:
        inspection.add_rows("Usable", f"no: {error}")
        return inspection
    if camera is None:
        source = bag.open_images(*topics, bag.find_info_topic(topics[0]) is not None)
    else:
        source = open_source(name, camera, settings)
    _add_images(inspection, source, settings)
    return inspection


def inspect_recording(name: str, camera: Path | None, settings: Settings) -> Inspection:
    if is_device(name):
        inspection = Inspection([("Kind", "live source")])
        source = open_source(name, camera, settings)
    elif bag_files := list_bag_files(Path(name)):
        return _inspect_bag(name, Bag(bag_files), camera, settings)
    else:
        inspection = Inspection([("Kind", "recording")])
        source = (
            open_source(name, camera, settings) if camera else open_recording(Path(name), settings)
        )
    _add_images(inspection, source, settings)
    return inspection
