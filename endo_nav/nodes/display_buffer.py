"""Pairs the endoscope's images with their poses, which reach the view node separately."""

from collections import deque
from dataclasses import replace
from typing import NamedTuple

from endo_nav.geometry.frames import Frame
from endo_nav.guidance.state import GuidanceState
from endo_nav.runtime.arrays import Array
from endo_nav.visualization.endoscope_image import EndoscopeImage

_BUFFER_SIZE = 4  # bounds how much older than the newest pose a displayed image can be


class DisplayContent(NamedTuple):
    stamp_ns: int
    image: EndoscopeImage | None
    state: GuidanceState


class DisplayBuffer:
    """One thread adds, and another selects."""

    def __init__(self) -> None:
        self._frames: deque[Frame] = deque(maxlen=2 * _BUFFER_SIZE)
        self._field_images: deque[tuple[int, EndoscopeImage]] = deque(maxlen=_BUFFER_SIZE)
        self._poses: deque[tuple[int, Array | None]] = deque(maxlen=_BUFFER_SIZE)

    def add_frame(self, frame: Frame) -> None:
        self._frames.append(frame)

    def add_field_image(self, stamp_ns: int, image: EndoscopeImage) -> None:
        self._field_images.append((stamp_ns, image))

    def add_pose(self, stamp_ns: int, T_ct_camera: Array | None) -> None:
        self._poses.append((stamp_ns, T_ct_camera))

    def clear_frames(self) -> None:
        self._frames.clear()

    def clear_field_images(self) -> None:
        self._field_images.clear()

    def get_latest_frame(self) -> Frame | None:
        return next(reversed(list(self._frames)), None)

    def select_content(self, state: GuidanceState) -> DisplayContent:
        """Return the newest image that can be shown, and `state` with that image's CT pose.

        Structures are drawn on the image from that pose, so the two must share a stamp. Without a
        CT pose nothing is drawn on it, and any recent image will do. The rectified frame stands in
        for a field image that is missing.
        """
        frames = {frame.stamp_ns: frame for frame in list(self._frames)}
        field_images = dict(list(self._field_images))
        if state.T_ct_camera is None:
            states = dict.fromkeys(list(frames or field_images)[-_BUFFER_SIZE:], state)
        else:
            states = {
                stamp_ns: replace(state, scope=replace(state.scope, T_ct_tip=T_ct_camera))
                for stamp_ns, T_ct_camera in list(self._poses)
                if T_ct_camera is not None
            }
        for stamp_ns in reversed(states):
            if stamp_ns in field_images:
                return DisplayContent(stamp_ns, field_images[stamp_ns], states[stamp_ns])
        for stamp_ns in reversed(states):
            if stamp_ns in frames:
                image = EndoscopeImage.from_frame(frames[stamp_ns])
                return DisplayContent(stamp_ns, image, states[stamp_ns])
        return DisplayContent(next(reversed(states), 0), None, state)
