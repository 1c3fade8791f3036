"""Sections that are added to a finished report.html: the measured error and the resection."""

import re
from pathlib import Path
from typing import Any

from endo_nav.io.files import write_atomically
from endo_nav.runtime.arrays import Array
from endo_nav.visualization.html import (
    format_cells,
    format_heading,
    format_image,
    format_paragraph,
)

CHECK_COLUMNS = ("Point", "Time (s)", "Measured (mm)", "Predicted (mm)", "Lateral (mm)", "Note")


def replace_report_section(path: Path, section_id: str, content: str) -> None:
    """Put HTML content below the summary table of the report at path, if there is a report."""
    if not path.exists():
        return
    head, separator, body = path.read_text("utf-8", "replace").rpartition("</h1>")
    start_tag = f'<section id="{section_id}">'
    body = re.sub(f"{start_tag}.*?</section>", "", body, count=1, flags=re.DOTALL)
    summary, end_tag, rest = body.partition("</table>")
    section = f"{start_tag}{content}</section>"
    write_atomically(path, "".join([head, separator, summary, end_tag, section, rest]))


def format_check_rows(check: dict[str, Any]) -> list[list[str]]:
    """Return the cells of CHECK_COLUMNS for each point of check.json."""
    rows = []
    for point in check["points"]:
        keys = "measured_tre_mm", "predicted_tre_mm", "lateral_error_mm"
        errors = ["-" if point[key] is None else f"{point[key]:.2f}" for key in keys]
        notes = [point["note"]] if point["note"] else []
        if point["used_for_registration"]:
            notes.append("used for the registration, so not an independent test")
        rows.append([point["label"], f"{point['time_s']:.3f}", *errors, "; ".join(notes)])
    return rows


def format_check_summary(check: dict[str, Any]) -> str:
    return (
        f"Measured: {check['measured_rms_mm']:.2f} mm RMS, {check['measured_max_mm']:.2f} mm at "
        f"most. Predicted: {check['predicted_rms_mm']:.2f} mm RMS. "
        f"{check['within_twice_predicted_count']} of {check['measured_count']} points are within "
        "twice their predicted error."
    )


def format_check_section(check: dict[str, Any]) -> str:
    rows = [format_cells(CHECK_COLUMNS, "th"), *map(format_cells, format_check_rows(check))]
    return (
        format_heading("Measured target registration error")
        + format_paragraph(format_check_summary(check))
        + f"<table>{''.join(f'<tr>{row}</tr>' for row in rows)}</table>"
    )


def format_resection_summary(volumes: dict[str, Any]) -> str:
    return (
        f"Removed tissue: {volumes['removed_volume_ml']:.2f} ml, of which "
        f"{volumes['unobserved_volume_ml']:.2f} ml is estimated and was not observed."
    )


def format_resection_section(volumes: dict[str, Any], slices: Array) -> str:
    legend = "Red outlines the observed part, and yellow the estimated part."
    return (
        format_heading("Removed tissue")
        + format_paragraph(f"{format_resection_summary(volumes)} {legend}")
        + format_image(slices, "CT slices through the removed tissue")
    )
