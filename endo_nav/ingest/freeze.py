"""Detection of a source that repeats one image, also behind a lossy video codec.

A decoder's output for a repeated image is not constant: inter frames refine some blocks, and each
intra frame is quantized again. The size of these changes overlaps with that of sensor noise, so
the detector tests their structure. Over the last `freeze_timeout_s`, a live source shows one of:

- Sensor noise: nearly every block differs from all its recent versions, in nearly every frame.
  A codec skips blocks or returns to an earlier quantization.
- Camera motion: a global displacement in two consecutive parts of the window.
- Local motion: block means change in most frames, and the changes add up instead of cancelling.
- A change that is larger than any quantization error.
"""

from collections import deque
from dataclasses import dataclass

import cv2
import numpy as np

from endo_nav.config.options.ingest import IngestOptions
from endo_nav.geometry.camera import PinholeCamera
from endo_nav.geometry.frames import SECOND_NS, Frame
from endo_nav.runtime.arrays import Array
from endo_nav.runtime.jit import jit_with_gil

FROZEN_REASON = "the image is frozen"

_BLOCK_SIZE_PX = 8
_GRID_SIZE = 24
_SAMPLE_SIZE_PX = _GRID_SIZE * _BLOCK_SIZE_PX
_HISTORY_LENGTH = 10
_MIN_BLOCK_COUNT = 20
# Blocks outside this range of mean gray levels are clipped, so they carry no sensor noise.
_MIN_BLOCK_LEVEL = 12
_MAX_BLOCK_LEVEL = 248
_MAX_REPEAT_DIFFERENCE_LEVELS = 0.01


@jit_with_gil
def _compare_blocks(sample: Array, history: Array) -> tuple[Array, Array]:
    """Compare each block of `sample` (192, 192) with its versions in `history` (n, 192, 192).

    Returns two (24, 24) arrays of gray levels: the smallest sum of absolute differences, and the
    smallest absolute difference of the block's mean.
    """
    min_sad = np.full((_GRID_SIZE, _GRID_SIZE), np.inf)
    min_mean_change = np.full((_GRID_SIZE, _GRID_SIZE), np.inf)
    absolute_sums = np.empty(_SAMPLE_SIZE_PX, np.int32)
    signed_sums = np.empty(_SAMPLE_SIZE_PX, np.int32)
    for index in range(len(history)):
        for row in range(_GRID_SIZE):
            absolute_sums[:] = 0
            signed_sums[:] = 0
            for y in range(row * _BLOCK_SIZE_PX, (row + 1) * _BLOCK_SIZE_PX):
                current_row = sample[y]
                previous_row = history[index, y]
                for x in range(_SAMPLE_SIZE_PX):
                    difference = np.int32(current_row[x]) - np.int32(previous_row[x])
                    absolute_sums[x] += abs(difference)
                    signed_sums[x] += difference
            for column in range(_GRID_SIZE):
                sad = 0
                total = 0
                for x in range(column * _BLOCK_SIZE_PX, (column + 1) * _BLOCK_SIZE_PX):
                    sad += absolute_sums[x]
                    total += signed_sums[x]
                mean_change = abs(total) / _BLOCK_SIZE_PX**2
                min_sad[row, column] = min(min_sad[row, column], sad)
                min_mean_change[row, column] = min(min_mean_change[row, column], mean_change)
    return min_sad, min_mean_change


def _compute_motion_energy_ratio(first_sample: Array, second_sample: Array, mask: Array) -> float:
    """Return the fraction of two samples' squared difference that a global motion explains.

    The motion is one Lucas-Kanade step for a similarity. It explains about 1% of codec noise.
    """
    size = _SAMPLE_SIZE_PX // 2
    first, second = (
        cv2.resize(sample, (size, size), interpolation=cv2.INTER_AREA).astype(np.float32)
        for sample in (first_sample, second_sample)
    )
    valid_mask = cv2.erode(mask[::2, ::2], np.ones((3, 3), np.uint8)) > 0
    y, x = np.array(np.nonzero(valid_mask)) * 2 / size - 1
    dy, dx = (gradient[valid_mask] for gradient in np.gradient((first + second) / 2))
    jacobian = np.array([dx, dy, dx * x + dy * y, dy * x - dx * y])
    hessian = jacobian @ jacobian.T + 1e-3 * np.eye(4)
    difference = (second - first)[valid_mask]
    gradient = jacobian @ difference
    # The constant keeps a few changed pixels from counting as motion.
    energy = difference @ difference + 0.05 * size**2
    return float(gradient @ np.linalg.solve(hessian, gradient) / energy)


@dataclass(frozen=True)
class _FrameChange:
    """How one frame differs from its predecessors."""

    stamp_ns: int
    previous_sample: Array
    changed_block_ratio: float
    # The third largest change of a block's mean, which ignores a blinking symbol.
    motion_levels: float
    squared_difference: float


class FreezeDetector:
    """Decides for each rectified frame whether its source is frozen."""

    def __init__(self, options: IngestOptions) -> None:
        self._options = options
        self._history = np.zeros((_HISTORY_LENGTH, _SAMPLE_SIZE_PX, _SAMPLE_SIZE_PX), np.uint8)
        self._frame_count = 0
        self._previous_sample: Array | None = None
        self._previous_stamp_ns = 0
        self._camera: PinholeCamera | None = None
        self._changes: deque[_FrameChange] = deque()
        self._window_start_ns = 0
        self._last_change_ns = 0
        self._is_frozen = False

    def add_frame(self, frame: Frame) -> bool:
        """Add the next frame and return whether the source is frozen."""
        size = (_SAMPLE_SIZE_PX, _SAMPLE_SIZE_PX)
        sample = cv2.extractChannel(
            cv2.resize(frame.image, size, interpolation=cv2.INTER_NEAREST), 1
        )
        mask = cv2.resize(frame.mask.view(np.uint8), size, interpolation=cv2.INTER_NEAREST)
        if self._previous_sample is None or frame.stamp_ns < self._previous_stamp_ns:
            self._restart_window(frame.stamp_ns)
        elif frame.camera == self._camera:
            self._measure_change(frame.stamp_ns, sample, self._previous_sample, mask)
        if frame.camera != self._camera:
            # A new rectification changes every pixel, which says nothing about the source.
            self._history[:] = sample
        self._history[self._frame_count % _HISTORY_LENGTH] = sample
        self._frame_count += 1
        self._previous_sample = sample
        self._previous_stamp_ns = frame.stamp_ns
        self._camera = frame.camera
        return self._is_frozen

    def _restart_window(self, stamp_ns: int) -> None:
        self._changes.clear()
        self._window_start_ns = stamp_ns
        self._last_change_ns = stamp_ns
        self._is_frozen = False

    def _measure_change(
        self, stamp_ns: int, sample: Array, previous_sample: Array, mask: Array
    ) -> None:
        """Add `sample` to the window and update `_is_frozen`."""
        grid = (_GRID_SIZE, _GRID_SIZE)
        levels = cv2.resize(sample, grid, interpolation=cv2.INTER_AREA)
        block_mask = cv2.resize(mask * 255, grid, interpolation=cv2.INTER_AREA) == 255
        block_mask &= (levels >= _MIN_BLOCK_LEVEL) & (levels <= _MAX_BLOCK_LEVEL)
        min_sad, min_mean_change = _compare_blocks(sample, self._history)
        difference = cv2.norm(sample, previous_sample, cv2.NORM_L1)
        if difference > _MAX_REPEAT_DIFFERENCE_LEVELS * sample.size:
            self._last_change_ns = stamp_ns
        if np.count_nonzero(block_mask) < _MIN_BLOCK_COUNT:
            # Too dark or too bright to show noise: only an exact repeat can be detected.
            self._changes.clear()
            self._window_start_ns = stamp_ns
            self._is_frozen = bool(levels.max() > _MIN_BLOCK_LEVEL) and self._is_repeated(stamp_ns)
            return
        motion_levels = float(np.sort(min_mean_change[block_mask])[-3])
        if motion_levels > self._options.max_codec_jump_levels:
            self._restart_window(stamp_ns)
            return

        changed_block_ratio = float(np.mean(min_sad[block_mask] > 1))
        squared_difference = cv2.norm(sample, previous_sample, cv2.NORM_L2SQR, mask)
        self._changes.append(
            _FrameChange(
                stamp_ns, previous_sample, changed_block_ratio, motion_levels, squared_difference
            )
        )
        oldest_stamp_ns = stamp_ns - self._options.freeze_timeout_s * SECOND_NS
        while self._changes[0].stamp_ns <= oldest_stamp_ns:
            self._changes.popleft()
        is_window_full = self._window_start_ns <= oldest_stamp_ns
        self._is_frozen = self._is_repeated(stamp_ns) or (
            is_window_full and not self._has_live_evidence(sample, mask)
        )

    def _is_repeated(self, stamp_ns: int) -> bool:
        # One microsecond of tolerance for stamps that are rounded to nanoseconds.
        return stamp_ns - self._last_change_ns >= self._options.repeat_timeout_s * SECOND_NS - 1000

    def _has_live_evidence(self, sample: Array, mask: Array) -> bool:
        """Return whether the window shows sensor noise or motion."""
        ratios = sorted(change.changed_block_ratio for change in self._changes)
        # The first decile, so that one duplicated frame is tolerated.
        if ratios[len(ratios) // 10] >= self._options.min_noisy_block_ratio:
            return True
        first_sample = self._changes[0].previous_sample
        # Two parts must show motion, since one intra frame can correct a displacement that coarse
        # prediction left. The second split covers a part in which the motion reverses.
        for split_index in (len(ratios) // 2, len(ratios) // 3):
            split_sample = self._changes[split_index].previous_sample
            if all(
                _compute_motion_energy_ratio(*pair, mask) > self._options.min_motion_energy_ratio
                for pair in ((split_sample, sample), (first_sample, split_sample))
            ):
                return True
        motion_levels = sorted(change.motion_levels for change in self._changes)[len(ratios) // 2]
        if motion_levels > self._options.max_codec_drift_levels:
            return True
        # Independent errors cancel over the window, whereas motion accumulates.
        net_difference = cv2.norm(sample, first_sample, cv2.NORM_L2SQR, mask)
        summed_difference = sum(change.squared_difference for change in self._changes)
        return (
            motion_levels > self._options.min_motion_levels and net_difference > summed_difference
        )
