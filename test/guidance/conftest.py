import numpy as np
import pytest

from endo_nav.config.settings import Settings
from endo_nav.geometry.transforms import make_transform
from endo_nav.guidance.proximity import ProximityMonitor
from endo_nav.guidance.regions import StructureRegion
from endo_nav.guidance.state import GuidanceMonitor


@pytest.fixture(scope="session")
def sphere():
    """A structure of radius 12 mm around the origin, in voxels of half-diagonal 0.44 mm."""
    mask = np.linalg.norm(np.indices((51, 51, 51)) / 2 - 12.5, axis=0) <= 12
    return StructureRegion("carotid", mask, np.eye(3) / 2, np.full(3, -12.5))


@pytest.fixture
def monitor(sphere):
    return GuidanceMonitor(ProximityMonitor(Settings(), [sphere]))


@pytest.fixture
def update_instruments(monitor):
    """Return a function that places the scope and a drill on the x axis, in mm; None is lost."""

    def make_pose(x_mm):
        return None if x_mm is None else make_transform(np.eye(3), np.array([x_mm / 1000, 0, 0]))

    def update(time_s, drill_x_mm, scope_x_mm=50.0):
        monitor.update_scope(
            time_s,
            is_tracking=scope_x_mm is not None,
            reason="the image is dark",
            T_ct_camera=make_pose(scope_x_mm),
            predicted_tre_mm=0.5,
            view_depth_mm=10.0,
        )
        monitor.update_tool(time_s, "drill", make_pose(drill_x_mm), 0.5, "occluded")
        return monitor.get_state(time_s)

    return update
