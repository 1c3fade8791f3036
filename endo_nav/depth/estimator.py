"""Up-to-scale depth and its standard deviation from one frame, with the depth network."""

from functools import lru_cache

import cv2
import numpy as np

from endo_nav.geometry.camera import PinholeCamera
from endo_nav.geometry.frames import DepthMap, Frame
from endo_nav.networks.constants import DEPTH_SIZE
from endo_nav.networks.runners import NetworkRunner, convert_image_to_input, convert_plane_to_input
from endo_nav.runtime.arrays import Array

_MAX_RELATIVE_SIGMA = 0.3  # Trimming removes the depth of less certain pixels.
_MAX_ABS_LOG_DEPTH = 8
_MIN_INSTRUMENT_LOGIT = 1


def compute_log_ray_length(camera: PinholeCamera) -> Array:
    """Return log(range / depth) at each pixel, which gives the network the field of view."""
    return np.log(np.linalg.norm(camera.make_ray_grid(), axis=-1)).astype(np.float32)


_get_log_ray_length = lru_cache(maxsize=4)(compute_log_ray_length)


def make_network_inputs(frame: Frame) -> tuple[Array, Array, Array]:
    """Return the image, mask and log ray length, each (1, channels, DEPTH_SIZE, DEPTH_SIZE)."""
    image, mask = frame.resize_frame(DEPTH_SIZE)
    log_ray_length = _get_log_ray_length(frame.camera.resize_to(DEPTH_SIZE))
    return (
        convert_image_to_input(image),
        convert_plane_to_input(mask),
        convert_plane_to_input(log_ray_length),
    )


class DepthEstimator:
    """Predicts a frame's DepthMap. trimming masks badly exposed inputs and uncertain outputs."""

    def __init__(self, run_network: NetworkRunner, trimming: bool = True) -> None:
        self._run_network = run_network
        self._trimming = trimming

    def __call__(self, frame: Frame) -> DepthMap:
        image, mask, log_ray_length = make_network_inputs(frame)
        is_trimming = np.array([self._trimming], np.float32)
        (planes,) = self._run_network(image, mask, log_ray_length, is_trimming)
        log_depth, relative_sigma, instrument_logit = planes
        # Instrument pixels get no depth, which excludes them from both the map and the surface.
        valid_mask = (mask[0, 0] > 0) & ~_compute_instrument_mask(instrument_logit)
        valid_mask &= relative_sigma < (_MAX_RELATIVE_SIGMA if self._trimming else np.inf)
        depth = np.exp(log_depth.clip(-_MAX_ABS_LOG_DEPTH, _MAX_ABS_LOG_DEPTH)) * valid_mask
        return DepthMap(depth, depth * relative_sigma, frame.camera.resize_to(DEPTH_SIZE))


def _compute_instrument_mask(instrument_logit: Array) -> Array:
    """Threshold the logits, remove small detections and add a margin."""
    mask = (instrument_logit > _MIN_INSTRUMENT_LOGIT).astype(np.uint8)
    opened_mask = cv2.morphologyEx(mask, cv2.MORPH_OPEN, np.ones((5, 5), np.uint8))
    return cv2.dilate(opened_mask, np.ones((7, 7), np.uint8)) > 0
