"""Records the navigation display of every frame of an offline run."""

from pathlib import Path
from typing import TYPE_CHECKING

from endo_nav.geometry.frames import SECOND_NS
from endo_nav.guidance.proximity import ProximityMonitor
from endo_nav.guidance.state import GuidanceState
from endo_nav.pipeline.frame_reader import SourceFrame
from endo_nav.runtime.workers import BackgroundWorker, FixedDelayScheduler
from endo_nav.visualization.display import NavigationDisplay
from endo_nav.visualization.endoscope_image import EndoscopeImageCropper
from endo_nav.visualization.video import VIDEO_FILE, DisplayVideoWriter

if TYPE_CHECKING:
    from endo_nav.registration.airway import Airway


class DisplayRecorder:
    """Draws and encodes each frame on a worker while the next one is tracked."""

    def __init__(
        self, output_directory: Path, proximity_monitor: ProximityMonitor, airway: "Airway | None"
    ) -> None:
        self._cropper = EndoscopeImageCropper()
        self._display = NavigationDisplay(proximity_monitor, airway)
        self._video_writer = DisplayVideoWriter(output_directory / VIDEO_FILE)
        self._worker: BackgroundWorker[None] = FixedDelayScheduler().create_worker("display")

    @property
    def error(self) -> str:
        """Why the video is incomplete; empty if it is not."""
        return self._video_writer.error

    def add_frame(self, source_frame: SourceFrame, state: GuidanceState) -> None:
        self._worker.wait_for_result()
        self._worker.submit_job(lambda: self._write_frame(source_frame, state), delay_frames=1)

    def close(self) -> None:
        self._worker.close()
        self._video_writer.close()
        self._worker.wait_for_result()

    def _write_frame(self, source_frame: SourceFrame, state: GuidanceState) -> None:
        frame = source_frame.frame
        image = self._cropper.crop_image(source_frame.raw_image, source_frame.calibration, frame)
        display_image = self._display.draw_frame(image, state, frame.stamp_ns / SECOND_NS)
        self._video_writer.add_frame(frame.stamp_ns, display_image)
