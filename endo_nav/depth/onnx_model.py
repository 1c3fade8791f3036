"""A user's depth model in ONNX format, which holds only operators and runs no code on loading."""

from pathlib import Path

import cv2
import numpy as np

from endo_nav.geometry.camera import PinholeCamera
from endo_nav.geometry.frames import DepthMap, Frame
from endo_nav.io.files import read_small_file
from endo_nav.networks.runners import create_session
from endo_nav.runtime.arrays import Array
from endo_nav.runtime.errors import InputError

_OUTPUT_SIZE = 128
_DYNAMIC_INPUT_SIZE = 256  # For an input dimension that the model leaves open.
_DEFAULT_RELATIVE_SIGMA = 0.1


class OnnxDepthModel:
    """Maps (1, 3, h, w) RGB in [0, 1] to up-to-scale depth and, optionally, its sigma."""

    def __init__(self, path: Path) -> None:
        content = read_small_file(path, limit_mb=2000)
        shape = (_OUTPUT_SIZE, _OUTPUT_SIZE)
        test_frame = Frame(
            stamp_ns=0,
            image=np.full((*shape, 3), 128, np.uint8),
            mask=np.ones(shape, bool),
            camera=PinholeCamera(1, 0, 0, _OUTPUT_SIZE),
        )
        try:
            self._session = create_session(content)
            (self._input,) = self._session.get_inputs()
            self(test_frame)
        except Exception as error:  # onnxruntime's errors have no common base class.
            raise InputError(
                f"{path} is not an ONNX model from one (1, 3, h, w) float image to a depth image:"
                f" {str(error).splitlines()[0]}"
            ) from error

    def __call__(self, frame: Frame) -> DepthMap:
        height, width = (
            size if isinstance(size, int) else _DYNAMIC_INPUT_SIZE for size in self._input.shape[2:]
        )
        image = cv2.resize(frame.image, (width, height), interpolation=cv2.INTER_AREA)
        batch = image.transpose(2, 0, 1)[None] / np.float32(255)
        outputs = self._session.run(None, {self._input.name: batch})
        depth = _resize_output(outputs[0])
        sigma = _resize_output(outputs[1]) if len(outputs) > 1 else _DEFAULT_RELATIVE_SIGMA * depth
        _, frame_mask = frame.resize_frame(_OUTPUT_SIZE)
        valid_mask = frame_mask & np.isfinite(depth + sigma) & (depth > 0) & (sigma > 0)
        return DepthMap(
            np.where(valid_mask, depth, 0),
            np.where(valid_mask, sigma, 0),
            frame.camera.resize_to(_OUTPUT_SIZE),
        )


def _resize_output(output: Array) -> Array:
    plane = output.reshape(output.shape[-2:]).astype(np.float32)
    return cv2.resize(plane, (_OUTPUT_SIZE, _OUTPUT_SIZE), interpolation=cv2.INTER_AREA)
