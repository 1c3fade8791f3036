"""An offline page on which the user clicks landmarks in video frames, and saves the picks."""

import base64
from collections.abc import Sequence
from dataclasses import dataclass

import cv2

from endo_nav.io.picks import COLUMN_NAMES
from endo_nav.runtime.arrays import Array
from endo_nav.visualization.html import format_page, format_paragraph, format_script_value

_MAX_WIDTH_PX = 1920
_JPEG_QUALITY = 88
_STYLE = """
#view { position: relative; width: fit-content; margin: .6em 0; line-height: 0; cursor: crosshair }
#frame { height: 68vh; max-width: none; user-select: none }
#index { width: 100% } select, button { font: inherit; margin-right: 1em }
.marker { position: absolute; pointer-events: none; color: #5dff9b; line-height: 1;
          white-space: pre; text-indent: 12px; text-shadow: 0 0 3px #000 }
.marker::before { content: ""; position: absolute; left: -8px; top: -8px; width: 12px; height: 12px;
                  border: 2px solid; border-radius: 50% }
"""
_BODY = """
<div><select id="label" aria-label="Landmark"></select><button id="save">Save picks.csv</button>
<span id="time"></span></div>
<div id="view"><img id="frame" alt="Video frame" draggable="false"><div id="markers"></div></div>
<input id="index" type="range" min="0" value="0" aria-label="Frame"><table id="picks"></table>
"""
_SCRIPT = r"""
const [select, slider, image, markers, table, time, save] =
  ["label", "index", "frame", "markers", "picks", "time", "save"]
    .map(id => document.getElementById(id));
const picks = new Map();  // by label: the frame's index, and u and v in source pixels
labels.forEach(label => select.add(new Option(label, label)));
slider.max = frames.length - 1;

const getRows = () => [...picks].map(([label, {index, u, v}]) =>
  [label, frames[index].time_s.toFixed(6), u.toFixed(1), v.toFixed(1)]);

function render() {
  const frame = frames[slider.value];
  image.src = "data:image/jpeg;base64," + frame.jpeg;
  time.textContent = frame.time_s.toFixed(3) + " s";
  markers.replaceChildren();
  for (const [label, {index, u, v}] of picks) {
    if (index !== slider.valueAsNumber) continue;
    const marker = markers.appendChild(document.createElement("span"));
    marker.className = "marker";
    marker.textContent = label;
    marker.style.left = 100 * (u + 0.5) / frame.width + "%";
    marker.style.top = 100 * (v + 0.5) / frame.height + "%";
  }
  table.replaceChildren();
  for (const cells of [columnNames, ...getRows()]) {
    const row = table.insertRow();
    cells.forEach(text => { row.insertCell().textContent = text; });
    if (cells === columnNames) continue;
    const button = row.insertCell().appendChild(document.createElement("button"));
    button.textContent = "Remove";
    button.onclick = () => { picks.delete(cells[0]); render(); };
  }
  save.disabled = picks.size === 0;
}

image.onclick = event => {
  const box = image.getBoundingClientRect();
  const {width, height} = frames[slider.value];
  picks.set(select.value, {
    index: slider.valueAsNumber,
    u: (event.clientX - box.left) / box.width * width - 0.5,
    v: (event.clientY - box.top) / box.height * height - 0.5,
  });
  select.value = labels.find(label => !picks.has(label)) ?? select.value;
  slider.focus({preventScroll: true});
  render();
};
select.onchange = () => {
  slider.value = picks.get(select.value)?.index ?? slider.value;
  render();
};
slider.oninput = render;
save.onclick = () => {
  const lines = getRows().map(([label, ...numbers]) =>
    [`"${label.replaceAll('"', '""')}"`, ...numbers].join(","));
  const link = document.createElement("a");
  link.href = URL.createObjectURL(new Blob([[columnNames.join(","), ...lines, ""].join("\n")]));
  link.download = "picks.csv";
  link.click();
};
render();
slider.focus({preventScroll: true});
"""


@dataclass(frozen=True)
class PickFrame:
    time_s: float
    width: int  # of the source image
    height: int
    jpeg: str  # base64; may be smaller than the source image


def encode_pick_frame(time_s: float, image: Array) -> PickFrame:
    """Encode an RGB image."""
    height, width = image.shape[:2]
    if width > _MAX_WIDTH_PX:
        size = _MAX_WIDTH_PX, round(height * _MAX_WIDTH_PX / width)
        image = cv2.resize(image, size, interpolation=cv2.INTER_AREA)
    content = cv2.imencode(".jpg", image[..., ::-1], (cv2.IMWRITE_JPEG_QUALITY, _JPEG_QUALITY))[1]
    return PickFrame(time_s, width, height, base64.b64encode(content.tobytes()).decode())


def format_pick_page(frames: Sequence[PickFrame], labels: Sequence[str]) -> str:
    data = format_script_value([[vars(frame) for frame in frames], labels, COLUMN_NAMES])
    instructions = format_paragraph(
        "Choose a landmark, find a frame that shows it from close by (slider or arrow keys), and "
        "click it. Avoid the edges of occluding tissue."
    )
    script = f"<script>{{const [frames, labels, columnNames] = {data};{_SCRIPT}}}</script>"
    return format_page("endo_nav picks", [instructions, _BODY, script], _STYLE)
