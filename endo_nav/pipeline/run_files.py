"""The names of a run's own files, and the settings that it saved."""

from pathlib import Path

from endo_nav.config.settings import Settings, format_run_settings, read_settings
from endo_nav.io.files import write_atomically

SOURCE_CAMERA_FILE = "source_camera.yaml"
SUMMARY_FILE = "summary.json"
REPORT_FILE = "report.html"
_SETTINGS_FILE = "run_settings.yaml"


def read_run_settings(run_directory: Path) -> Settings:
    """Return the settings that a run saved, or the defaults if it saved none."""
    path = run_directory / _SETTINGS_FILE
    return read_settings(path) if path.exists() else Settings()


def write_run_settings(run_directory: Path, settings: Settings) -> None:
    write_atomically(run_directory / _SETTINGS_FILE, format_run_settings(settings), durable=False)
