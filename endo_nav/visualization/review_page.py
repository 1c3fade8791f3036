"""The report's frame viewer: the navigation display at any time that the reader clicks."""

import base64
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import cv2

from endo_nav.runtime.arrays import Array
from endo_nav.visualization.html import format_cells, format_script_value

# The width in pixels and the JPEG quality of a frame. Many frames need the smaller format, since
# the page's load time grows with its size.
_LARGE_FORMAT, _SMALL_FORMAT = (1120, 72), (896, 55)
_MAX_LARGE_FRAME_COUNT = 150

REVIEW_STYLE = """
body { max-width: 1500px }
body > table:first-of-type { width: auto }
.review { display: flex; flex-wrap: wrap; gap: 1.2em; align-items: flex-start }
.viewer { flex: 0 1 min(1000px, 96vh) } .viewer img, .viewer input { display: block; width: 100% }
.viewer img { aspect-ratio: 16 / 9; background: #000 } .viewer p { min-height: 3.3em; margin: 0 }
.events { flex: 1 1 340px; max-height: min(600px, 58vh); overflow-y: auto; font-size: 13px }
.events th { position: sticky; top: 0; background: #0d0f14 }
.events td:nth-child(2) { white-space: nowrap }
#timeline { position: relative }
#cursor { position: absolute; top: 26px; bottom: 42px; pointer-events: none;
          border-left: 1px solid #fff }
tr[data-time] { cursor: pointer } tr[data-time]:hover { background: #1c2230 }
td:has(button) { white-space: nowrap }
td button { all: unset; color: #7db4ff } td button:focus-visible { outline: 1px solid }
"""
_SCRIPT = """
const slider = document.getElementById("frame-slider");
const jpegs = document.querySelectorAll("script.jpeg");
const cursor = document.getElementById("cursor");
const timeline = document.querySelector("#timeline > div");
function showFrame(index) {
  const frame = reviewFrames[index];
  slider.value = index;
  document.getElementById("frame").src = "data:image/jpeg;base64," + jpegs[index].textContent;
  document.getElementById("frame-caption").textContent =
    `Frame at ${frame.time_s.toFixed(2)} s. ${frame.caption}`;
  drawCursor();
}
function getTimeScale() {
  const {margin, xaxis: {range: [start, end]}} = timeline.layout;
  const box = timeline.querySelector("svg").getBoundingClientRect();
  const width = box.width - margin.l - margin.r;
  const perPixel = (end - start) / width;
  return {start, left: margin.l, pageLeft: box.left + margin.l, width, perPixel};
}
function drawCursor() {
  const scale = getTimeScale();
  const x = (reviewFrames[slider.value].time_s - scale.start) / scale.perPixel;
  cursor.hidden = x < 0 || x > scale.width;
  cursor.style.left = `${scale.left + x}px`;
}
function showTime(time) {
  const gaps = reviewFrames.map(frame => Math.abs(frame.time_s - time));
  showFrame(gaps.indexOf(Math.min(...gaps)));
}
timeline.on("plotly_relayout", drawCursor);
slider.addEventListener("input", () => showFrame(slider.valueAsNumber));
timeline.addEventListener("pointerdown", event => {
  if (event.target.closest(".modebar, .legend")) return;
  const scale = getTimeScale();
  showTime(scale.start + (event.clientX - scale.pageLeft) * scale.perPixel);
});
document.addEventListener("click", event => {
  const row = event.target.closest("tr[data-time]");
  if (!row) return;
  showTime(Number(row.dataset.time));
  document.getElementById("frame").scrollIntoView({block: "nearest"});
});
showFrame(slider.valueAsNumber);
"""


@dataclass(frozen=True)
class ViewerFrame:
    time_s: float
    caption: str
    jpeg: str  # base64


def encode_display(display_image: Array, frame_count: int) -> str:
    """Return the display as a base64 JPEG, for a page of frame_count frames."""
    width_px, quality = _LARGE_FORMAT if frame_count <= _MAX_LARGE_FRAME_COUNT else _SMALL_FORMAT
    image = cv2.resize(display_image, (width_px, width_px * 9 // 16))
    options = [cv2.IMWRITE_JPEG_QUALITY, quality, cv2.IMWRITE_JPEG_OPTIMIZE, 1]
    _, jpeg = cv2.imencode(".jpg", cv2.cvtColor(image, cv2.COLOR_RGB2BGR), options)
    return base64.b64encode(jpeg.tobytes()).decode()


def format_timed_table(
    column_names: Sequence[str], rows: Iterable[tuple[float, Sequence[str]]]
) -> str:
    """Each row is a time in seconds, which selects the viewer's frame, and its other cells."""
    body = "".join(
        f'<tr data-time="{time_s:.3f}"><td><button>{time_s:.2f} s</button></td>'
        f"{format_cells(cells)}</tr>"
        for time_s, cells in rows
    )
    return f"<table><tr>{format_cells(('Time', *column_names), 'th')}</tr>{body}</table>"


def format_review(frames: Sequence[ViewerFrame], event_table: str, timeline: str) -> str:
    """Arrange the viewer, and the HTML of the event table and of the timeline's plot."""
    viewer = script = ""
    if frames:
        viewer = (
            '<div class="viewer"><img id="frame" alt="The navigation display at the selected time">'
            f'<input id="frame-slider" type="range" aria-label="Frame" max="{len(frames) - 1}"'
            f' value="{2 * len(frames) // 3}"><p id="frame-caption"></p></div>'
        )
        # As data blocks, the images are not parsed as JavaScript.
        script = "".join(
            f'<script class="jpeg" type="text/plain">{frame.jpeg}</script>' for frame in frames
        )
        content = [{"time_s": frame.time_s, "caption": frame.caption} for frame in frames]
        script += f"<script>const reviewFrames = {format_script_value(content)};{_SCRIPT}</script>"
    return (
        f'<div class="review">{viewer}<div class="events">{event_table}</div></div>'
        f'<div id="timeline">{timeline}<span id="cursor" hidden></span></div>{script}'
    )
