import numpy as np
import pytest


@pytest.fixture(scope="session")
def voxel_radii():
    """Each voxel's distance from the point (19.7, 19.7, 19.7) of a (40, 40, 40) grid."""
    return np.linalg.norm(np.indices((40, 40, 40)) - 19.7, axis=0).astype(np.float32)
