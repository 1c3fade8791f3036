"""tools/NAME.tum, tools_ct/NAME.tum and the tools' rows of events.csv."""

import logging
from collections.abc import Iterable
from pathlib import Path

from endo_nav.guidance.events import EVENTS_FILE, EventLog
from endo_nav.io.output_directory import archive_previous_outputs
from endo_nav.pipeline.frame_log import AppendOnlyFile, format_stamped_poses
from endo_nav.pipeline.tool_tips import ToolNavigationResult
from endo_nav.runtime.arrays import Array
from endo_nav.runtime.errors import EndoNavError
from endo_nav.runtime.logs import RUN_ID_FILE

logger = logging.getLogger(__name__)

_RIG_DIRECTORY = "tools"
_CT_DIRECTORY = "tools_ct"


class ToolOutputWriter:
    """Appends to the files, so that a restarted process continues them.

    With a run_id, poses stay queued until the mapping node has archived the earlier run and marked
    the directory with that id. Without one, the first write archives the earlier trajectories.
    """

    def __init__(self, directory: Path, tool_names: Iterable[str], run_id: str = "") -> None:
        self._directory = directory
        self._run_id = run_id
        self._is_prepared = False
        self._has_failed = False
        self._files: dict[tuple[str, str], AppendOnlyFile[tuple[int, Array]]] = {}
        self._event_log: EventLog | None = None
        for name in tool_names:  # each tool has a file, even if it stays empty
            self._get_file(_RIG_DIRECTORY, name)

    def add_result(self, stamp_ns: int, result: ToolNavigationResult) -> None:
        """Queue the poses of result, and log its events."""
        for name, tool in result.tools.items():
            if tool.estimate.pose is not None:
                self._get_file(_RIG_DIRECTORY, name).add_item((stamp_ns, tool.estimate.pose))
            if tool.T_ct_tip is not None:
                self._get_file(_CT_DIRECTORY, name).add_item((stamp_ns, tool.T_ct_tip))
                # A pose in the CT implies that the scope's run owns the directory by now.
                self._event_log = self._event_log or EventLog(self._directory / EVENTS_FILE)
            if self._event_log is not None and tool.guidance is not None:
                self._event_log.record_instrument(stamp_ns, tool.guidance)

    def try_write_poses(self) -> None:
        """Write the queued poses if possible. A full disk must not stop navigation."""
        try:
            if not self._run_id or self._has_run_begun():
                self.write_poses()
                self._has_failed = False
        except EndoNavError as error:
            if not self._has_failed:
                logger.warning("The tool trajectories are kept in memory: %s", error)
            self._has_failed = True

    def write_poses(self) -> None:
        """Write the queued poses, or raise EndoNavError."""
        if not self._is_prepared and not self._has_run_begun():
            archive_previous_outputs(self._directory, (_RIG_DIRECTORY, _CT_DIRECTORY))
        self._is_prepared = True
        for file in self._files.values():
            try:
                file.path.parent.mkdir(parents=True, exist_ok=True)
                file.path.touch()
            except OSError as error:
                raise EndoNavError(f"cannot write {file.path}: {error.strerror}") from error
            file.flush()

    def _has_run_begun(self) -> bool:
        try:
            return (
                bool(self._run_id) and (self._directory / RUN_ID_FILE).read_text() == self._run_id
            )
        except OSError:
            return False

    def _get_file(self, directory_name: str, tool_name: str) -> AppendOnlyFile[tuple[int, Array]]:
        key = (directory_name, tool_name)
        if key not in self._files:
            path = self._directory / directory_name / f"{tool_name}.tum"
            self._files[key] = AppendOnlyFile(path, format_stamped_poses)
        return self._files[key]
