"""A bounded sample of a run's frames, from which the report redraws the navigation display."""

import zipfile
from dataclasses import dataclass
from pathlib import Path

import cv2
import numpy as np

from endo_nav.geometry.camera import PinholeCamera
from endo_nav.geometry.frames import SECOND_NS, Frame
from endo_nav.guidance.state import GuidanceState
from endo_nav.io.files import write_arrays
from endo_nav.runtime.arrays import Array
from endo_nav.runtime.errors import InputError
from endo_nav.visualization.endoscope_image import EndoscopeImage

REVIEW_FILE = "review.npz"
MAX_PERIODIC_FRAME_COUNT = 300
MAX_EVENT_FRAME_COUNT = 100
MAX_APPROACH_FRAME_COUNT = 32
_INITIAL_PERIOD_NS = SECOND_NS // 2
_JPEG_QUALITY = 88


@dataclass(frozen=True)
class ReviewFrame:
    stamp_ns: int
    jpeg: bytes  # the rectified frame, black outside its mask
    camera: PinholeCamera
    state: GuidanceState | None  # what navigation showed; None if read from REVIEW_FILE

    @staticmethod
    def from_frame(frame: Frame, state: GuidanceState) -> "ReviewFrame":
        image = cv2.cvtColor(cv2.copyTo(frame.image, frame.mask.view(np.uint8)), cv2.COLOR_RGB2BGR)
        _, jpeg = cv2.imencode(".jpg", image, [cv2.IMWRITE_JPEG_QUALITY, _JPEG_QUALITY])
        return ReviewFrame(frame.stamp_ns, jpeg.tobytes(), frame.camera, state)

    def decode_image(self) -> EndoscopeImage:
        image = np.asarray(cv2.imdecode(np.frombuffer(self.jpeg, np.uint8), cv2.IMREAD_COLOR_RGB))
        # JPEG ringing leaves small values in the masked area.
        mask = image[..., 0] > 3
        return EndoscopeImage.from_frame(Frame(self.stamp_ns, image, mask, self.camera))


class ReviewRecorder:
    """Keeps periodic frames, the frames of events, and each alert's frame of closest approach.

    A list that reaches its limit drops every second frame, so memory is bounded.
    """

    def __init__(self) -> None:
        self._period_ns = _INITIAL_PERIOD_NS
        self._periodic_frames: list[ReviewFrame] = []
        self._event_frames: list[ReviewFrame] = []
        self._approaches: dict[tuple[str, int], tuple[float, Frame, GuidanceState]] = {}
        self._event_key: object = None

    def add_frame(self, frame: Frame, state: GuidanceState) -> None:
        event_key = [
            (
                state.is_tracking,
                item.T_ct_tip is None,
                {(alert.region_index, alert.is_inside) for alert in item.alerts},
            )
            for item in state.instruments
        ]
        if event_key != self._event_key:
            self._event_key = event_key
            if len(self._event_frames) == MAX_EVENT_FRAME_COUNT:
                del self._event_frames[1::2]
            self._event_frames.append(ReviewFrame.from_frame(frame, state))

        frames = self._periodic_frames
        if not frames or abs(frame.stamp_ns - frames[-1].stamp_ns) >= self._period_ns:
            if len(frames) == MAX_PERIODIC_FRAME_COUNT:
                del frames[1::2]
                self._period_ns = abs(frame.stamp_ns - frames[0].stamp_ns) // len(frames)
            frames.append(ReviewFrame.from_frame(frame, state))

        for instrument, alert in state.list_alerts():
            key = instrument.name, alert.region_index
            if key in self._approaches:
                is_closest = alert.distance_mm < self._approaches[key][0]
            else:
                is_closest = len(self._approaches) < MAX_APPROACH_FRAME_COUNT
            if is_closest:
                self._approaches[key] = alert.distance_mm, frame, state

    def get_frames(self) -> list[ReviewFrame]:
        """Return the frames in order of time."""
        approach_frames = [ReviewFrame.from_frame(*item[1:]) for item in self._approaches.values()]
        frames = [*self._periodic_frames, *self._event_frames, *approach_frames]
        return [frame for _, frame in sorted({item.stamp_ns: item for item in frames}.items())]


def write_review_frames(output_directory: Path, frames: list[ReviewFrame]) -> None:
    """Save the images, so that `register` can draw them with its own registration."""
    cameras: Array = np.array([(*frame.camera.intrinsics, frame.camera.size) for frame in frames])
    write_arrays(
        output_directory / REVIEW_FILE,
        stamps_ns=np.array([frame.stamp_ns for frame in frames], np.int64),
        cameras=cameras,
        jpeg_lengths=np.array([len(frame.jpeg) for frame in frames], np.int64),
        jpegs=np.frombuffer(b"".join(frame.jpeg for frame in frames), np.uint8),
    )


def read_review_frames(output_directory: Path) -> list[ReviewFrame]:
    """Return no frames for a run that saved none."""
    path = output_directory / REVIEW_FILE
    if not path.exists():
        return []
    try:
        with path.open("rb") as file, np.load(file) as arrays:
            jpegs = np.split(arrays["jpegs"], arrays["jpeg_lengths"].cumsum())[:-1]
            return [
                ReviewFrame(stamp_ns, jpeg.tobytes(), PinholeCamera(focal, cx, cy, int(size)), None)
                for stamp_ns, jpeg, (focal, cx, cy, size) in zip(
                    arrays["stamps_ns"].tolist(), jpegs, arrays["cameras"].tolist(), strict=True
                )
            ]
    except (OSError, ValueError, KeyError, EOFError, zipfile.BadZipFile) as error:
        raise InputError(f"{path} is damaged: delete it to get a report without frames") from error
