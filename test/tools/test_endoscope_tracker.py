from dataclasses import replace

import cv2
import numpy as np
import pytest
from trimesh.remesh import subdivide_to_size

from endo_nav.config.options.tools import ToolTrackingOptions
from endo_nav.geometry.camera import PinholeCamera, make_pixel_grid
from endo_nav.geometry.frames import Frame
from endo_nav.geometry.mesh import Mesh
from endo_nav.geometry.rasterizer import draw_mesh
from endo_nav.geometry.transforms import align_z_axes, convert_rotvec_to_pose, make_transform
from endo_nav.runtime.workers import FixedDelayScheduler
from endo_nav.tools.edges import load_edge_weights
from endo_nav.tools.endoscope_tracker import EndoscopeToolTracker
from endo_nav.tools.instruments import INSTRUMENTS, make_instrument_mesh
from endo_nav.tools.rig import make_builtin_tool

CAMERA = PinholeCamera(190.0, 191.5, 191.5, 384)
FIELD_MASK = np.linalg.norm(make_pixel_grid(384, 384) - 191.5, axis=-1) < 190
MM_TO_METERS = np.diag([0.001, 0.001, 0.001, 1])


def make_mesh(shape):
    return make_instrument_mesh(shape).transform_vertices(MM_TO_METERS)


def create_tracker(scheduler=None, **shapes):
    meshes = {name: make_mesh(shape) for name, shape in shapes.items()}
    edge_weights = load_edge_weights()
    return EndoscopeToolTracker(
        meshes, edge_weights, ToolTrackingOptions(), scheduler or FixedDelayScheduler()
    )


def make_tip_pose(shape, roll_rad):
    """Return T_camera_tip for a shaft that passes beside the lens."""
    tip = np.array([0.001, 0.001, 0.016])
    shaft_axes = align_z_axes(np.array([-0.3, -0.35, 1.0]))
    rotations = convert_rotvec_to_pose(
        np.array([[0, 0, 0, 0, 0, roll_rad], [0, 0, 0, 0, np.radians(shape.bend_deg), 0]])
    )
    return make_transform(shaft_axes, tip) @ rotations[0] @ rotations[1]


def render_frame(index, shape, pose, occluded_radius_px=0):
    """Draw the instrument over textured tissue, which may cover its tip."""
    noise = np.random.default_rng(1).normal(0, 1, (24, 24)).astype(np.float32)
    texture = cv2.resize(noise, (768, 768), interpolation=cv2.INTER_CUBIC)
    tissue = (1 + 0.1 * texture[..., None]) * (170, 85, 75)
    # The rasterizer drops faces that reach behind the camera, so they are subdivided first.
    mesh = make_mesh(shape).transform_vertices(pose)
    vertices, faces = subdivide_to_size(mesh.vertices, mesh.faces, 0.004)
    mesh = Mesh(vertices, faces.astype(np.int32)).set_colors((150, 150, 155))
    mesh = mesh.select_faces(vertices[faces, 2].min(1) > 0.0005)
    image, depth = draw_mesh(mesh, np.eye(4), CAMERA.resize_to(768))
    tip_pixel = CAMERA.resize_to(768).project_points(pose[:3, 3])
    is_occluded = (
        np.linalg.norm(make_pixel_grid(768, 768) - tip_pixel, axis=-1) < 2 * occluded_radius_px
    )
    image = np.where(((depth > 0) & ~is_occluded)[..., None], image, tissue).clip(0, 255)
    image = cv2.resize(image.astype(np.uint8), (384, 384), interpolation=cv2.INTER_AREA)
    return Frame(index * 10**9 // 6, image, FIELD_MASK, CAMERA)


def track_static_tool(tracker, shape, pose, **render_options):
    frame = render_frame(0, shape, pose, **render_options)
    for index in range(3):
        estimates = tracker.track_tools(replace(frame, stamp_ns=index * 10**9 // 6))
    return estimates


@pytest.mark.parametrize(
    ("name", "dimensions", "roll_rad"),
    [
        ("straight_suction", {}, 0),
        ("curved_suction", {}, 1),
        ("curved_suction", {"radius_mm": 1.2, "bend_deg": 25, "tip_length_mm": 2}, 4),
        ("frontal_seeker", {}, 2.5),
        ("microdebrider_blade", {}, 0),
    ],
)
def test_an_instrument_is_located_without_a_first_pose(name, dimensions, roll_rad):
    shape = replace(INSTRUMENTS[name], **dimensions)
    pose = make_tip_pose(shape, roll_rad)
    estimate = track_static_tool(create_tracker(tool=shape), shape, pose)["tool"]
    assert estimate.pose is not None, estimate.reason
    error_mm = 1000 * np.linalg.norm((estimate.pose - pose)[:3, 3])
    assert error_mm < min(2 * estimate.error_mm, 1)


def test_an_instrument_whose_tip_is_covered_gets_no_pose():
    shape = INSTRUMENTS["straight_suction"]
    tracker = create_tracker(tool=shape)
    estimates = track_static_tool(tracker, shape, make_tip_pose(shape, 0), occluded_radius_px=40)
    assert estimates["tool"].pose is None


def test_a_tapered_tip_gets_no_pose():
    meshes = {"pointer": make_builtin_tool("pointer").mesh}
    tracker = EndoscopeToolTracker(
        meshes, load_edge_weights(), ToolTrackingOptions(), FixedDelayScheduler()
    )
    shape = INSTRUMENTS["straight_suction"]  # a cylinder, which a nearer cone would also fit
    estimate = track_static_tool(tracker, shape, make_tip_pose(shape, 0))["pointer"]
    assert estimate.pose is None
    assert "tapered" in estimate.reason


def test_instruments_that_differ_only_in_scale_get_no_pose():
    shape = INSTRUMENTS["straight_suction"]
    tracker = create_tracker(thick=shape, thin=replace(shape, radius_mm=1))
    estimates = track_static_tool(tracker, shape, make_tip_pose(shape, 0))
    assert all(estimate.pose is None for estimate in estimates.values())
    assert any("cannot tell" in estimate.reason for estimate in estimates.values())


def test_a_late_search_result_is_tracked_to_the_present_frame(delayed_scheduler):
    shape = INSTRUMENTS["straight_suction"]
    tracker = create_tracker(delayed_scheduler, tool=shape)
    estimates = []
    for index in range(6):
        pose = make_tip_pose(shape, 0)
        pose[0, 3] += 0.0003 * index
        frame = replace(render_frame(0, shape, pose), stamp_ns=index * 10**9 // 30)
        estimates.append(tracker.track_tools(frame)["tool"])
    assert estimates[4].pose is None
    assert np.linalg.norm((estimates[5].pose - pose)[:3, 3]) < 0.001
