import json
import os
import re
import shutil
import socket
import subprocess
from dataclasses import replace

import numpy as np
import pytest

from endo_nav.config.settings import Settings
from endo_nav.geometry.camera import PinholeCamera
from endo_nav.geometry.frames import SECOND_NS, Frame
from endo_nav.geometry.primitives import make_ellipsoid
from endo_nav.geometry.transforms import make_transform
from endo_nav.guidance.events import EventLog
from endo_nav.io.trajectory import write_trajectory
from endo_nav.registration.result import Registration, RegistrationState
from endo_nav.tracking.estimate import State
from endo_nav.visualization.report import RunReport
from endo_nav.visualization.review import ReviewFrame
from endo_nav.visualization.timeline import TimeBins

MARKUP = '</script><img id=injected src=x><a href="http://127.0.0.1:1">link</a>'
START_NS = 1_800_000_000 * SECOND_NS
SUMMARY = {
    "frames": 300,
    "frames_tracked": 300,
    "fps": 30.0,
    "latency_ms": {"p50": 5, "p95": 9},
    "peak_memory_mb": 500,
    "maps": 1,
    "keyframes": 9,
    "metric": False,
    "registration": {"state": "registered", "reason": "", "predicted_tre_mm": 0.5},
    "warnings": [MARKUP],
}
# Appended to the page: uses it as a reader would, and logs the results to the console.
PROBE_SCRIPT = """<script>
const results = {blocked: []};
document.addEventListener("securitypolicyviolation", item => results.blocked.push(item.blockedURI));
const getCaption = () => document.getElementById("frame-caption").textContent;
const select = selector => [...document.querySelectorAll(selector)];
async function waitUntil(condition) {
  while (!condition()) await new Promise(resolve => setTimeout(resolve, 50));
}
addEventListener("load", async () => {
  await waitUntil(() => select(".js-plotly-plot .modebar").length == 3);
  document.querySelector("tr[data-time] button").click();
  results.eventCaption = getCaption();
  const area = document.querySelector("#timeline .nsewdrag"), box = area.getBoundingClientRect();
  const clientX = box.left + 0.65 * box.width;
  area.dispatchEvent(new PointerEvent("pointerdown", {bubbles: true, clientX}));
  results.timelineCaption = getCaption();
  await fetch("http://127.0.0.1:PORT/").catch(() => {});
  await waitUntil(() => results.blocked.length);
  await document.getElementById("frame").decode();
  results.imageWidth = document.getElementById("frame").naturalWidth;
  results.canvasCount = select("canvas").length;
  results.buttons = [...new Set(select(".modebar-btn").map(button => button.dataset.title))];
  results.injectedCount = select("#injected, a, form").length;
  results.text = document.body.innerText;
  console.log(`RESULTS${JSON.stringify(results)}RESULTS`);
});
</script>"""
BROWSER_TIMEOUT_S = 120


def run_probe_script(browser, path):
    """Open the page, and return the results of its PROBE_SCRIPT."""
    flags = ["--headless", "--enable-unsafe-swiftshader", "--no-first-run"]
    flags += ["--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]
    flags += ["--disable-background-networking", "--disable-component-update"]
    flags += ["--enable-logging=stderr", "--window-size=1200,3200"]
    flags += [f"--user-data-dir={path.parent / 'profile'}"]
    if os.geteuid() == 0:
        flags.append("--no-sandbox")
    command = ["timeout", str(BROWSER_TIMEOUT_S), browser, *flags, path.as_uri()]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        line = next((line for line in process.stderr if "RESULTS" in line), None)
        process.terminate()
    assert line, f"the page did not draw its three plots within {BROWSER_TIMEOUT_S} s"
    return json.loads(line.split("RESULTS")[1])


@pytest.fixture
def report(tmp_path, monitor, proximity_monitor, tube_airway):
    """Ten seconds from a bag. The scope moves along z at 3 mm/s, and a drill enters the carotid."""
    stamps_ns = START_NS + np.arange(300) * SECOND_NS // 30
    positions_mm = np.outer(np.arange(300) / 10, (0, 0, 1))
    poses = make_transform(np.tile(np.eye(3), (300, 1, 1)), positions_mm / 1000)
    for suffix in ("", "_live"):
        write_trajectory(tmp_path / f"trajectory_ct{suffix}.tum", stamps_ns, poses)
        (tmp_path / f"predicted_tre{suffix}.txt").write_text("0.5\n" * 300)
    drill_poses = poses + 0.009 * np.eye(4, k=3)
    write_trajectory(tmp_path / "tools_ct" / "drill.tum", stamps_ns, drill_poses)
    EventLog(tmp_path / "events.csv").record_event(stamps_ns[90], "proximity_alert", MARKUP)
    image = np.full((64, 64, 3), 90, np.uint8)
    frame = Frame(0, image, np.ones((64, 64), bool), PinholeCamera(32.0, 31.5, 31.5, 64))
    return RunReport(
        tmp_path,
        SUMMARY,
        stamps_ns,
        {MARKUP: np.ones(300)},
        [(START_NS, State.TRACKING, "")],
        poses,
        make_ellipsoid((0, 0, 0.01), (0.005, 0.005, 0.02), (200, 90, 80)),
        Registration(RegistrationState.REGISTERED, similarity=np.eye(4)),
        tube_airway,
        Settings(),
        proximity_monitor,
        [
            ReviewFrame.from_frame(replace(frame, stamp_ns=int(stamp_ns)), monitor.get_state(0.0))
            for stamp_ns in stamps_ns[::90]
        ],
    )


def test_report_works_offline_in_a_browser_and_offers_no_upload(tmp_path, report):
    if not (browser := shutil.which("chromium")):
        pytest.skip("Chromium is not installed")
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
        path = tmp_path / "report.html"
        path.write_text(report.format_page() + PROBE_SCRIPT.replace("PORT", str(port)))
        results = run_probe_script(browser, path)
        server.setblocking(False)
        with pytest.raises(BlockingIOError):
            server.accept()
    assert results["blocked"] == [f"http://127.0.0.1:{port}/"]
    assert results["buttons"]
    assert not re.search("cloud|share|upload|studio", " ".join(results["buttons"]), re.IGNORECASE)
    assert results["eventCaption"].startswith("Frame at 3.00 s")
    assert results["timelineCaption"].startswith("Frame at 6.00 s")
    assert results["imageWidth"] > 1000
    assert results["canvasCount"] > 0
    assert results["injectedCount"] == 0
    assert results["text"].count(MARKUP) >= 2


def test_closest_approaches_cover_the_scope_and_the_tools(tmp_path, report):
    page = report.format_page()
    pattern = r'time="([\d.]+)".{30,50}<td>carotid</td><td>structure</td><td>(\w+)</td><td>(.*?)<'
    drill, scope = re.findall(pattern, page)
    assert (drill[1], scope[1]) == ("drill", "Endoscope")
    assert re.fullmatch(r"1\.\d mm inside", drill[2])
    assert float(scope[2].split()[0]) == pytest.approx(7, abs=0.4)
    assert float(scope[0]) == pytest.approx(20 / 3, abs=0.3)
    assert "data:image/png" in page
    assert tmp_path.name not in page
    assert "<td>drill</td>" not in replace(report, is_reregistered=True).format_page()


def test_report_of_a_run_without_frames_has_its_summary(report):
    empty_report = replace(report, stamps_ns=np.zeros(0, int), poses=np.zeros((0, 4, 4)))
    assert "Frames tracked" in empty_report.format_page()


def test_plot_of_an_hour_is_bounded_and_keeps_a_peak_of_one_frame():
    times_s = np.arange(108_000) / 30
    errors_mm = np.where(np.arange(108_000) == 54_321, 1.4, 0.5)
    maxima_mm = TimeBins(times_s).compute_maxima(times_s, errors_mm)
    assert len(maxima_mm) <= 2001
    assert (maxima_mm.min(), maxima_mm.max()) == (0.5, 1.4)
