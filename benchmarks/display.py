"""The CPU time of the navigation display and its video, and the load time of an hour's report."""

import re
import subprocess
import sys
import tempfile
import time
from dataclasses import replace
from pathlib import Path

import cv2
import numpy as np

from endo_nav.config.settings import Settings
from endo_nav.geometry.camera import PinholeCamera
from endo_nav.geometry.frames import SECOND_NS, Frame
from endo_nav.geometry.transforms import make_transform, transform_points
from endo_nav.guidance.events import EVENTS_FILE, EventLog
from endo_nav.guidance.proximity import ProximityMonitor
from endo_nav.guidance.regions import StructureRegion, TargetRegion
from endo_nav.guidance.state import GuidanceMonitor, GuidanceState
from endo_nav.io.trajectory import write_trajectory
from endo_nav.registration.airway import build_airway
from endo_nav.registration.result import Registration, RegistrationState
from endo_nav.runtime.process import configure_process
from endo_nav.simulation.anatomy import generate_nasal_anatomy
from endo_nav.simulation.motion import generate_scope_trajectory
from endo_nav.simulation.recording import simulate_ct_volume
from endo_nav.simulation.scope import SimulatedScope
from endo_nav.tracking.estimate import State
from endo_nav.visualization import review
from endo_nav.visualization.display import NavigationDisplay
from endo_nav.visualization.endoscope_image import EndoscopeImage
from endo_nav.visualization.report import RunReport
from endo_nav.visualization.video import DisplayVideoWriter

HOUR_FRAME_COUNT = 108_000
# Logs the time since navigation began, once the selected frame is decoded and painted.
TIMING_SCRIPT = """<script>document.getElementById("frame").decode().then(() =>
requestAnimationFrame(() => setTimeout(() => {
  console.log("LOADED", performance.now()); window.close();
})))</script>"""


class Scene:
    """A simulated scope, with three structures and three targets in view."""

    def __init__(self) -> None:
        rng = np.random.default_rng(4)
        anatomy = generate_nasal_anatomy(rng)
        hounsfield = simulate_ct_volume(anatomy, rng)
        sdf_mm = replace(hounsfield, values=(-400 - hounsfield.values) / 800)
        self.airway = build_airway(sdf_mm, hounsfield, {}, [])
        self.poses = generate_scope_trajectory(rng, anatomy, "left", [30.0, 36.0], 3.0)
        pixels, _ = SimulatedScope(rng, 1080).render_frame(anatomy, self.poses[0])
        camera = PinholeCamera(600.0, 539.5, 539.5, 1080)
        mask = np.ones((1080, 1080), bool)
        self.image = EndoscopeImage.from_frame(Frame(0, pixels[:, 180:1260].copy(), mask, camera))
        small_image = cv2.resize(self.image.image, (384, 384), interpolation=cv2.INTER_AREA)
        self.frame = Frame(0, small_image, np.ones((384, 384), bool), camera.resize_to(384))
        ball = np.linalg.norm(np.indices((29, 29, 29)) - 14, axis=0) <= 14
        offsets_m = np.array([[12, 0, 28], [-12, 8, 30], [0, -14, 32]]) / 1000
        centers_mm = 1000 * transform_points(self.poses[0], offsets_m)
        self.regions = [
            StructureRegion("structure", ball, np.eye(3) / 2, c - 7) for c in centers_mm
        ]
        centers_mm = 1000 * transform_points(self.poses[0], offsets_m * (-0.4, 0.4, 0.7))
        self.regions += [TargetRegion("target", center[None]) for center in centers_mm]

    def make_states(
        self, proximity_monitor: ProximityMonitor, has_tool: bool
    ) -> list[GuidanceState]:
        monitor = GuidanceMonitor(proximity_monitor)
        T_camera_tip = make_transform(np.eye(3), np.array([0.001, 0.002, 0.01]))
        states = []
        for pose in self.poses:
            monitor.update_scope(0, is_tracking=True, T_ct_camera=pose, predicted_tre_mm=0.5)
            if has_tool:
                monitor.update_tool(0, "pointer", pose @ T_camera_tip, 0.8)
            states.append(monitor.get_state(0))
        return states


def measure_drawing(scene: Scene, directory: Path) -> None:
    for name, regions in (("CT only", []), ("3 structures, 3 targets, 1 tool", scene.regions)):
        proximity_monitor = ProximityMonitor(Settings(), regions)
        display = NavigationDisplay(proximity_monitor, scene.airway)
        times_s = []
        with DisplayVideoWriter(directory / "overlay.mp4") as writer:
            for index, state in enumerate(scene.make_states(proximity_monitor, bool(regions))):
                # Shifted, so that the encoder sees motion.
                image = replace(scene.image, image=np.roll(scene.image.image, 3 * index, axis=0))
                start_s = time.process_time()
                canvas = display.draw_frame(image, state)
                drawn_s = time.process_time()
                writer.add_frame(index * SECOND_NS // 30, canvas)
                times_s.append((drawn_s - start_s, time.process_time() - drawn_s))
        draw_ms, encode_ms = 1000 * np.median(times_s, axis=0)
        print(f"{name}: draw_ms={draw_ms:.1f} encode_ms={encode_ms:.1f}")


def measure_report(scene: Scene, directory: Path) -> None:
    """Every list of the report is at its limit."""
    stamps_ns = np.arange(HOUR_FRAME_COUNT) * SECOND_NS // 30
    poses = np.resize(scene.poses, (HOUR_FRAME_COUNT, 4, 4))
    values = np.random.default_rng(0).uniform(0.3, 0.9, HOUR_FRAME_COUNT)
    for suffix in ("", "_live"):
        write_trajectory(directory / f"trajectory_ct{suffix}.tum", stamps_ns, poses)
        np.savetxt(directory / f"predicted_tre{suffix}.txt", values, "%.3f")
    event_log = EventLog(directory / EVENTS_FILE)
    for stamp_ns in stamps_ns[::50]:
        event_log.record_event(stamp_ns, "proximity_alert", "structure", instrument="pointer")
    proximity_monitor = ProximityMonitor(Settings(), scene.regions)
    frame = review.ReviewFrame.from_frame(
        scene.frame, scene.make_states(proximity_monitor, True)[0]
    )
    frame_count = review.MAX_PERIODIC_FRAME_COUNT + review.MAX_EVENT_FRAME_COUNT
    frame_count += review.MAX_APPROACH_FRAME_COUNT
    frames = [
        replace(frame, stamp_ns=n * 3600 * SECOND_NS // frame_count) for n in range(frame_count)
    ]
    summary = dict.fromkeys(("frames", "frames_tracked", "fps", "peak_memory_mb", "maps"), 0)
    summary |= {"keyframes": 0, "metric": False, "registration": None, "warnings": []}
    summary["latency_ms"] = {"p50": 0, "p95": 0}
    start_s = time.process_time()
    page = RunReport(
        directory,
        summary,
        stamps_ns,
        {"latency (ms)": values, "landmarks in view": values},
        [(0, State.TRACKING, "")],
        poses,
        scene.airway.surface_mesh.transform_vertices(np.diag([0.001, 0.001, 0.001, 1])),
        Registration(RegistrationState.REGISTERED, similarity=np.eye(4)),
        scene.airway,
        Settings(),
        proximity_monitor,
        frames,
    ).format_page()
    write_s = time.process_time() - start_s
    path = directory / "report.html"
    path.write_text(page + TIMING_SCRIPT)
    flags = ["--headless", "--no-sandbox", "--disable-background-networking", "--no-first-run"]
    flags += ["--enable-logging=stderr", "--window-size=1920,1080"]
    command = ["chromium", *flags, f"--user-data-dir={directory / 'browser'}", path.as_uri()]
    log = subprocess.run(command, capture_output=True, text=True, timeout=120, check=True).stderr
    load_s = float(re.findall(r"LOADED ([\d.]+)", log)[0]) / 1000
    print(f"report: write_s={write_s:.1f} size_mb={len(page) / 1e6:.0f} load_s={load_s:.2f}")


if __name__ == "__main__":
    configure_process()
    parts = {"drawing": measure_drawing, "report": measure_report}
    shared_scene = Scene()
    for part_name in sys.argv[1:] or parts:
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as directory_name:
            parts[part_name](shared_scene, Path(directory_name))
