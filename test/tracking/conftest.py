import numpy as np
import pytest
from scipy.ndimage import gaussian_filter

from endo_nav.geometry.camera import PinholeCamera
from endo_nav.geometry.frames import DepthMap
from endo_nav.geometry.transforms import convert_rotvec_to_pose
from endo_nav.tracking.atlas import KEYFRAME_STATE, LANDMARK, OBSERVATION, Atlas, Keyframe

CAMERA = PinholeCamera(100.0, 63.5, 63.5, 128)
OBSERVATION_COVARIANCE = (4e-6, 1e-6, 3e-6)


def observe_landmarks(atlas, pose):
    """Return exact observations of all landmarks."""
    observations = np.zeros(len(atlas.landmarks), OBSERVATION)
    observations["landmark"] = np.arange(len(observations))
    points = atlas.transform_landmarks_to_camera(pose, observations["landmark"])
    observations["ray"] = points[:, :2] / points[:, 2:]
    observations["covariance"] = OBSERVATION_COVARIANCE
    return observations


@pytest.fixture(name="observe_landmarks")
def provide_observe_landmarks():
    return observe_landmarks


@pytest.fixture
def atlas():
    """Four keyframes that each observe all 40 landmarks without error, at a depth of about 1."""
    rng = np.random.default_rng(0)
    atlas = Atlas.make_empty(CAMERA.size)
    atlas.keyframe_states = np.zeros(4, KEYFRAME_STATE)
    atlas.keyframe_states["pose"] = convert_rotvec_to_pose(rng.normal(0, 0.08, (4, 6)))
    atlas.keyframe_states["intrinsics"] = CAMERA.intrinsics
    landmarks = np.zeros(40, LANDMARK)
    landmarks["host"] = np.arange(40) // 10
    landmarks["alive"] = True
    landmarks["ray"] = rng.uniform(-0.35, 0.35, (40, 2))
    landmarks["prior"] = rng.uniform(-0.3, 0.3, 40)
    landmarks["log_depth"] = landmarks["prior"]
    landmarks["prior_sigma"] = 0.1
    landmarks["variance"] = 0.02**2
    atlas.landmarks = landmarks
    depth = np.ones((CAMERA.size, CAMERA.size), np.float32)
    depth_map = DepthMap(depth, 0.1 * depth, CAMERA)
    color_image = np.zeros((*depth.shape, 3), np.uint8)
    atlas.keyframes = [
        Keyframe(index, depth_map, color_image, observe_landmarks(atlas, pose))
        for index, pose in enumerate(atlas.keyframe_states["pose"])
    ]
    return atlas


@pytest.fixture(scope="session")
def texture():
    """Smooth (128, 128) noise within the range of a band-pass image."""
    noise = gaussian_filter(np.random.default_rng(0).normal(size=(CAMERA.size,) * 2), 2.0)
    return noise * (90 / np.abs(noise).max())
