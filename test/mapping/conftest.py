import numpy as np
import pytest

from endo_nav.geometry.camera import PinholeCamera
from endo_nav.geometry.frames import DepthMap
from endo_nav.geometry.transforms import convert_rotvec_to_pose
from endo_nav.mapping.depth_filter import PosedDepth, filter_depth
from endo_nav.mapping.meshing import extract_chunk_mesh, find_affected_chunks
from endo_nav.mapping.surface_mapper import MeshBlocks
from endo_nav.mapping.tsdf_volume import TsdfVolume


class SphereScene:
    """Depth frames taken from the center of a sphere, and their fusion."""

    camera = PinholeCamera(50.0, 31.5, 31.5, 64)
    color = (200, 90, 40)
    voxel_size = 0.03

    def make_depth(self, rotation_vector, radius=1.0, relative_sigma=0.01):
        depth = (radius / np.linalg.norm(self.camera.make_ray_grid(), axis=-1)).astype(np.float32)
        pose = convert_rotvec_to_pose(np.r_[0.0, 0, 0, rotation_vector])
        return PosedDepth(pose, DepthMap(depth, relative_sigma * depth, self.camera))

    def make_frame(self, rotation_vector, radius=1.0, relative_sigma=0.01):
        depth = self.make_depth(rotation_vector, radius, relative_sigma)
        return filter_depth(depth, [], np.full((64, 64, 3), self.color, np.uint8), 1.0)

    def fuse_frames(self, *frames, device="cpu"):
        volume = TsdfVolume(self.voxel_size, device)
        for frame in frames:
            volume.allocate_blocks(frame)
            volume.integrate_depth(frame)
        return volume

    def extract_mesh(self, volume):
        keys = find_affected_chunks(volume, np.arange(len(volume.block_indices)))
        meshes = {key: extract_chunk_mesh(volume, key) for key in keys}
        return MeshBlocks(0, self.voxel_size, meshes).merge_blocks()


@pytest.fixture(scope="session")
def sphere():
    return SphereScene()
