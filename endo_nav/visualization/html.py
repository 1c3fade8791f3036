"""Offline HTML pages of tables, plots and images. All text is escaped."""

import base64
import json
from collections.abc import Iterable, Sequence
from html import escape
from typing import Any

import cv2
import numpy as np
from plotly.offline import get_plotlyjs

from endo_nav.runtime.arrays import Array

_STYLE = """
:root { color-scheme: dark }
body { font: 15px/1.5 system-ui, sans-serif; background: #0d0f14; color: #eceff4;
       max-width: 1120px; margin: 2em auto; padding: 0 1em }
h1 { margin-bottom: 0 } h2 { margin: 1.6em 0 .4em; font-size: 1.25em }
p { color: #9ea8b8; margin: .3em 0 .8em }
table { border-collapse: collapse; width: 100% }
td, th { padding: .3em 1.2em .3em 0; border-bottom: 1px solid #262b36; text-align: left;
         overflow-wrap: anywhere }
th { color: #9ea8b8; font-weight: 500 }
img { max-width: 100% }
"""
# Plotly needs eval for WebGL. No directive allows a request to any address.
_CONTENT_SECURITY_POLICY = (
    "default-src 'none'; script-src 'unsafe-inline' 'unsafe-eval'; style-src 'unsafe-inline'; "
    "img-src data: blob:; form-action 'none'; base-uri 'none'"
)
_DEFAULT_LAYOUT = {
    "paper_bgcolor": "#0d0f14",
    "plot_bgcolor": "#151922",
    "font": {"color": "#eceff4", "family": "system-ui, sans-serif"},
    "margin": {"t": 20, "b": 45, "l": 60, "r": 10},
    "height": 240,
}
# The buttons are listed explicitly, because Plotly's default set has one that uploads the figure.
_BUTTONS_2D = ["zoom2d", "pan2d", "resetScale2d", "toImage"]
_BUTTONS_3D = ["orbitRotation", "pan3d", "resetCameraDefault3d", "toImage"]


def _encode_array(values: Array) -> dict[str, str]:
    """Return Plotly's typed array form of `values`."""
    dtype = {"f": "f4", "u": "u1"}.get(values.dtype.kind, "i4")
    content = base64.b64encode(np.asarray(values, f"<{dtype}").tobytes()).decode()
    return {"dtype": dtype, "bdata": content, "shape": ",".join(map(str, values.shape))}


def format_script_value(value: Any) -> str:
    """Return JSON that is safe inside a script element."""
    return json.dumps(value, default=_encode_array).replace("<", "\\u003c")


def format_plot_text(text: str) -> str:
    """Escape user text for Plotly, which renders links and other tags in titles and labels."""
    return escape(text, quote=False)


def format_heading(text: str) -> str:
    return f"<h2>{escape(text)}</h2>"


def format_paragraph(text: str) -> str:
    return f"<p>{escape(text)}</p>"


def format_cells(cells: Iterable[object], tag: str = "td") -> str:
    return "".join(f"<{tag}>{escape(str(cell))}</{tag}>" for cell in cells)


def format_table(rows: Iterable[Sequence[object]]) -> str:
    return "<table>" + "".join(f"<tr>{format_cells(row)}</tr>" for row in rows) + "</table>"


def format_image(image: Array, description: str) -> str:
    content = base64.b64encode(cv2.imencode(".png", image[..., ::-1])[1].tobytes()).decode()
    return f'<img alt="{escape(description)}" src="data:image/png;base64,{content}">'


def format_plot(traces: list[dict[str, Any]], is_deferred: bool = False, **layout: Any) -> str:
    """With is_deferred, the plot is drawn only once it is scrolled into view."""
    layout = _DEFAULT_LAYOUT | layout
    buttons = _BUTTONS_3D if "scene" in layout else _BUTTONS_2D
    config = {"displaylogo": False, "showSendToCloud": False, "modeBarButtons": [buttons]}
    figure = format_script_value({"data": traces, "layout": layout, "config": config})
    script = f"Plotly.newPlot(element, {figure})"
    if is_deferred:
        script = (
            "new IntersectionObserver((entries, observer) => {"
            f"if (entries.some(entry => entry.isIntersecting)) {{observer.disconnect(); {script}}}"
            "}).observe(element)"
        )
    return (
        f'<div style="height:{layout["height"]}px"></div>'
        f"<script>{{const element = document.currentScript.previousSibling; {script}}}</script>"
    )


def make_axis_layout(title: str) -> dict[str, Any]:
    return {
        "title": {"text": format_plot_text(title)},
        "gridcolor": "#2b313d",
        "rangemode": "tozero",
    }


def format_page(title: str, parts: Iterable[str], style: str = "") -> str:
    """`parts` are HTML, and `style` is CSS."""
    return (
        '<!doctype html><html lang="en"><head><meta charset="utf-8">'
        f'<meta http-equiv="Content-Security-Policy" content="{_CONTENT_SECURITY_POLICY}">'
        '<meta name="viewport" content="width=device-width"><link rel="icon" href="data:,">'
        f"<title>{escape(title)}</title><style>{_STYLE}{style}</style>"
        f"<script>{get_plotlyjs()}</script></head>"
        f"<body><h1>{escape(title)}</h1><p>Research software, not a medical device.</p>"
        f"{''.join(parts)}</body></html>"
    )
