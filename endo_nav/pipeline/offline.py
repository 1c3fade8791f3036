"""`run`: every frame of a recording, as fast as possible, deterministically and without ROS."""

import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from itertools import chain
from pathlib import Path
from threading import Event
from typing import TYPE_CHECKING, Any

from endo_nav.config.settings import Settings
from endo_nav.geometry.camera import CameraCalibration
from endo_nav.geometry.frames import SECOND_NS, Frame
from endo_nav.geometry.transforms import get_scale
from endo_nav.ingest.raw_image import ImageSource
from endo_nav.ingest.sources import open_source
from endo_nav.pipeline.display_recorder import DisplayRecorder
from endo_nav.pipeline.frame_reader import read_source_frames
from endo_nav.pipeline.navigator import Navigator
from endo_nav.pipeline.output_writer import OutputWriter
from endo_nav.pipeline.results import NavigationResult
from endo_nav.runtime.errors import InputError
from endo_nav.runtime.logs import register_ct_path
from endo_nav.runtime.process import measure_memory_mb
from endo_nav.tracking.estimate import Estimate

if TYPE_CHECKING:
    from endo_nav.pipeline.tool_navigator import ToolNavigator
    from endo_nav.tools.rig import Rig

_MEMORY_SAMPLING_INTERVAL_FRAMES = 120


def run(
    source: str | os.PathLike[str],
    camera: str | os.PathLike[str] | None,
    out: str | os.PathLike[str],
    settings: Settings | None = None,
    ct: str | os.PathLike[str] | None = None,
    save_depth: bool = False,
    on_frame: Callable[[Estimate, int | None], None] | None = None,
    stop: Event | None = None,
    *,
    rig: str | os.PathLike[str] | None = None,
    save_video: bool = False,
    on_ready: Callable[[], None] | None = None,
) -> dict[str, Any]:
    """Track, map and register a recording. Write the results to `out` and return the summary.

    Args:
        source: A video, image directory, RGB-D directory or bag.
        camera: The calibration file; None for a bag that has CameraInfo.
        save_depth: Write each frame's predicted depth.
        on_frame: Called with each frame's estimate and the frame count, if that is known.
        stop: Setting it ends the run early and keeps the results.
        rig: A rig file, whose tools are tracked in its cameras and in the endoscope's view.
        save_video: Write the navigation display of every frame to overlay.mp4.
        on_ready: Called once everything is loaded, before the first frame.

    Raises:
        InputError: If `source` is damaged part-way, after the results so far are written.
    """
    register_ct_path(ct)
    settings = settings or Settings()
    source = os.fspath(source)
    camera_path = None if camera is None else Path(camera)
    image_source, calibration = _open_recording(source, camera_path, settings)
    tool_rig = None if rig is None else _read_tool_rig(Path(rig))
    with (
        Navigator(settings, ct=ct, has_rig=tool_rig is not None) as navigator,
        OutputWriter(out, inputs=(Path(source),)) as output_writer,
    ):
        input_error = None
        with ExitStack() as stack:
            navigator.attach_output_writer(output_writer)
            output_writer.write_source_camera(calibration)
            tool_navigator = None
            if tool_rig is not None:
                tool_navigator = stack.enter_context(
                    _create_tool_navigator(tool_rig, navigator, output_writer)
                )
            recorder = None
            if save_video:
                recorder = stack.enter_context(_open_display_recorder(navigator, output_writer))
            if on_ready is not None:
                on_ready()
            source_frames = read_source_frames(image_source.images, navigator.rectifier)
            try:
                for frame_index, source_frame in enumerate(source_frames):
                    frame = source_frame.frame
                    result = navigator.process_rectified_frame(frame, source_frame.arrival_time_ns)
                    if on_frame is not None:
                        on_frame(result.estimate, image_source.image_count)
                    navigator.run_deferred_jobs()
                    if tool_navigator is not None:
                        _track_tools(tool_navigator, frame, result)
                    if recorder is not None:
                        state = navigator.guidance_monitor.get_state(frame.stamp_ns / SECOND_NS)
                        recorder.add_frame(source_frame, state)
                    if save_depth and (depth_map := navigator.networks.estimate_depth(frame)):
                        output_writer.write_depth(frame_index, depth_map)
                    if frame_index % _MEMORY_SAMPLING_INTERVAL_FRAMES == 0:
                        navigator.statistics.record_memory(measure_memory_mb())
                    if stop is not None and stop.is_set():
                        break
            except InputError as error:
                input_error = error
        navigator.statistics.warnings += image_source.warnings
        tool_summary = None if tool_navigator is None else tool_navigator.get_summary()
        summary = output_writer.write_run(navigator.finish_mapping(), tool_summary)
    if input_error is not None:
        raise input_error
    return summary


def _open_recording(
    source: str, camera: Path | None, settings: Settings
) -> tuple[ImageSource, CameraCalibration]:
    """Open `source` and validate its first image. Return it with that image's calibration."""
    image_source = open_source(source, camera, settings)
    if image_source.is_live:
        raise InputError("run takes recordings; for a live source use launch")
    first_image = next(image_source.images, None)
    if first_image is None:
        raise InputError(f"{source} holds no image")
    first_image.validate_size()
    image_source.images = chain([first_image], image_source.images)
    assert first_image.calibration is not None
    pixels = first_image.pixels
    return image_source, first_image.calibration.resize_to(pixels.width, pixels.height)


@contextmanager
def _open_display_recorder(
    navigator: Navigator, output_writer: OutputWriter
) -> Iterator[DisplayRecorder]:
    recorder = DisplayRecorder(
        output_writer.directory, navigator.proximity_monitor, navigator.airway
    )
    with closing(recorder):
        yield recorder
    if recorder.error:
        navigator.statistics.warnings.append(recorder.error)


def _read_tool_rig(path: Path) -> "Rig":
    from endo_nav.tools.rig import read_rig

    rig = read_rig(path)
    if not rig.tools:
        raise InputError(f"{path} names no tools")
    return rig


def _create_tool_navigator(
    rig: "Rig", navigator: Navigator, output_writer: OutputWriter
) -> "ToolNavigator":
    from endo_nav.pipeline.tool_navigator import ToolNavigator

    return ToolNavigator(
        rig,
        navigator.settings,
        output_directory=output_writer.directory,
        guidance_monitor=navigator.guidance_monitor,
    )


def _track_tools(tool_navigator: "ToolNavigator", frame: Frame, result: NavigationResult) -> None:
    from endo_nav.pipeline.tool_tips import ScopeCtPose
    from endo_nav.tools.rig_to_ct import ScopeMapPose

    ct_pose = result.ct_pose
    scope_pose = ScopeCtPose(ct_pose.T_ct_camera, ct_pose.predicted_tre_mm) if ct_pose else None
    pose = result.estimate.pose
    registration = result.map_registration
    similarity = None if registration is None else registration.similarity
    scale = None if similarity is None else float(get_scale(similarity))
    map_pose = None if pose is None else ScopeMapPose(pose, scale, str(result.estimate.map_id))
    tool_navigator.process_endoscope_frame(frame, scope_pose, map_pose)
