from types import SimpleNamespace

import numpy as np
import pytest

from endo_nav.config.settings import Settings
from endo_nav.geometry.camera import CameraCalibration
from endo_nav.geometry.voxel_grid import VoxelGrid
from endo_nav.guidance.proximity import ProximityMonitor
from endo_nav.guidance.regions import StructureRegion, TargetRegion
from endo_nav.guidance.state import GuidanceMonitor
from endo_nav.visualization.endoscope_image import EndoscopeImage


@pytest.fixture(scope="session")
def tube_airway():
    """A tube of radius 5 mm along z, with bone at the patient's left, posterior and superior."""
    origin_mm = np.full(3, -40.0)
    points_mm = np.moveaxis(np.indices((81, 81, 81)), 0, -1) + origin_mm
    sdf_mm = (5 - np.linalg.norm(points_mm[..., :2], axis=-1)).astype(np.float32)
    hounsfield = np.where(sdf_mm > 0, -1000, 40).astype(np.float32)
    hounsfield[np.sum(points_mm > 15, axis=-1) == 2] = 2000
    return SimpleNamespace(
        sdf_mm=VoxelGrid(sdf_mm, origin_mm, 1.0), hounsfield=VoxelGrid(hounsfield, origin_mm, 1.0)
    )


@pytest.fixture(scope="session")
def proximity_monitor():
    """A sphere of radius 3 mm at (10, 0, 20), and a target at (-3, 3, 12)."""
    mask = np.linalg.norm(np.indices((15, 15, 15)) / 2 - 3.5, axis=0) <= 3
    structure = StructureRegion("carotid", mask, np.eye(3) / 2, np.array([6.5, -3.5, 16.5]))
    return ProximityMonitor(
        Settings(), [structure, TargetRegion("ostium", np.array([[-3.0, 3, 12]]))]
    )


@pytest.fixture
def monitor(proximity_monitor):
    """The scope is at the origin and looks along +z, at time 0."""
    monitor = GuidanceMonitor(proximity_monitor)
    monitor.update_scope(
        0.0, is_tracking=True, T_ct_camera=np.eye(4), predicted_tre_mm=0.5, view_depth_mm=10.0
    )
    return monitor


@pytest.fixture(scope="session")
def fisheye_image():
    camera_matrix = np.array([[640.0, 0, 520], [0, 640, 550], [0, 0, 1]])
    calibration = CameraCalibration(1080, 1080, camera_matrix, "equidistant", np.zeros(4))
    return EndoscopeImage(np.full((1080, 1080, 3), (120, 40, 40), np.uint8), calibration)
