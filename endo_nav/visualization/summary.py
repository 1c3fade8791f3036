"""summary.json as rows of text, for the terminal and the report."""

from typing import Any


def format_summary_rows(summary: dict[str, Any]) -> list[tuple[str, str]]:
    latency_ms = summary["latency_ms"]
    unit = "metres" if summary["metric"] else "map units"
    rows = [
        ("Frames tracked", f"{summary['frames_tracked']} of {summary['frames']}"),
        ("Speed", f"{summary['fps']} fps"),
        ("Latency", f"{latency_ms['p50']} ms, p95 {latency_ms['p95']} ms"),
        ("Peak memory", f"{summary['peak_memory_mb']} MB"),
        ("Maps", f"{summary['maps']}, with {summary['keyframes']} keyframes, in {unit}"),
    ]
    if registration := summary["registration"]:
        result = registration["reason"] or (
            f"predicted error {registration['predicted_tre_mm']:.2f} mm"
        )
        rows.append(("Registration", f"{registration['state']}: {result}"))
    return rows + [("Note", warning) for warning in summary["warnings"]]
