"""The sizes that the networks are built for, which inference needs without importing torch."""

from typing import NamedTuple

DEPTH_SIZE = 128
DESCRIPTOR_SIZE = 256

# The pose network.
PX_PER_M = 600.0  # the magnification of the training images
STRIDE = 4  # image pixels for each cell of a feature map
CLIP_FRAMES = 4  # the length of a training clip; a state that is kept for longer degrades
SHAFT_KEYPOINTS = 6
BODY_KEYPOINTS = 6
SCORE_GAIN = 3
BANK_COUNT = 3
BANK_CHANNELS = 12
RECURRENT_STATES = ((16, 8), (32, 16))  # each ConvGRU's channel count, and its stride in pixels


class PyramidLevel(NamedTuple):
    """A level of the grid over SE(3): its cell size, and the features that score its cells."""

    shift_m: float
    tilt_rad: float
    roll_rad: float
    keypoint_count: int
    bank_index: int


# First the shaft's base alone, then the shaft, which has no roll, then the whole tool.
PYRAMID_LEVELS = (
    PyramidLevel(0.02, 0, 0, 1, 0),
    PyramidLevel(0.02, 0.26, 0, SHAFT_KEYPOINTS, 1),
    PyramidLevel(0.01, 0.13, 0, SHAFT_KEYPOINTS, 1),
    PyramidLevel(0.01, 0.13, 0.4, SHAFT_KEYPOINTS + BODY_KEYPOINTS, 1),
    PyramidLevel(0.005, 0.065, 0.2, SHAFT_KEYPOINTS + BODY_KEYPOINTS, 2),
    PyramidLevel(0.0025, 0.033, 0.1, SHAFT_KEYPOINTS + BODY_KEYPOINTS, 2),
)
