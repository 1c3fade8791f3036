"""Incremental fusion of one map's keyframes as they are added, moved and outdated."""

import logging
from dataclasses import dataclass, field, replace

import numpy as np

from endo_nav.config.options.fusion import DEFAULT_OPTIONS, FusionOptions
from endo_nav.geometry.frames import DepthMap
from endo_nav.geometry.mesh import Mesh, concatenate_meshes
from endo_nav.mapping.carving import find_outdated_pixels
from endo_nav.mapping.depth_filter import PosedDepth, filter_depth
from endo_nav.mapping.meshing import extract_chunk_mesh, find_affected_chunks
from endo_nav.mapping.tsdf_volume import DepthFrame, TsdfVolume
from endo_nav.runtime.arrays import Array
from endo_nav.tracking.atlas import MAX_KEYFRAME_AGE_NS, Atlas
from endo_nav.tracking.keyframes import align_keyframe_depth, correct_keyframe_image

logger = logging.getLogger(__name__)

_NEIGHBOR_OFFSETS = (-1, -3, 1, 3)
_VOXEL_GROWTH_FACTOR = 1.5  # applied when the volume is full
_MIN_COMMON_BLOCK_COUNT = 8
# Two homogeneous points (columns) at a keyframe's median depth, which measure its displacement.
_PROBE_POINTS = np.array([[0.7, -0.7], [0, 0.7], [1, 1], [1, 1]])


@dataclass(frozen=True)
class MeshBlocks:
    """An immutable surface. An unchanged chunk is the same object as in the previous one."""

    map_id: int = 0
    voxel_size: float = 1.0
    meshes: dict[int, Mesh] = field(default_factory=dict)  # by chunk key
    min_component_face_count: int = DEFAULT_OPTIONS.min_component_face_count

    def merge_blocks(self) -> Mesh:
        """Return one mesh, welded along the chunk borders and without small components."""
        mesh = concatenate_meshes(list(self.meshes.values()))
        if len(mesh.faces) == 0:
            return mesh
        welded = mesh.cluster_vertices(self.voxel_size / 64)
        return welded.remove_small_components(self.min_component_face_count)


@dataclass(frozen=True)
class _IntegratedKeyframe:
    frame: DepthFrame
    sim3_pose: Array  # the keyframe's pose and scale when frame was computed
    block_indices: Array


class SurfaceMapper:
    """The TSDF and mesh of one map. voxel_size_ratio is relative to the median viewing depth."""

    def __init__(
        self,
        map_id: int,
        voxel_size_ratio: float,
        device: str = "cpu",
        options: FusionOptions = DEFAULT_OPTIONS,
    ) -> None:
        self.map_id = map_id
        self._voxel_size_ratio = voxel_size_ratio
        self._device = device
        self._options = options
        # Keyframes whose free space has been tested against every older keyframe.
        self._carving_done_indices: set[int] = set()
        self._keyframe_ids: list[int] = []  # of the last atlas, by index
        self._reset_volume(1.0)

    @property
    def depth_frames(self) -> list[DepthFrame]:
        return [keyframe.frame for keyframe in self._integrated.values()]

    def update_surface(self, atlas: Atlas, include_newest_keyframes: bool = False) -> MeshBlocks:
        """Integrate a bounded number of new and moved keyframes, and update the changed chunks.

        The newest keyframes wait for parallax unless include_newest_keyframes is set.
        """
        options = self._options
        self._renumber_keyframes(atlas)
        self._current_alignment_indices.clear()
        indices = atlas.get_keyframe_indices(self.map_id).tolist()
        if not indices:
            return self._mesh_blocks
        voxel_size = self._compute_voxel_size(atlas)
        if not self._integrated or not 0.5 < voxel_size / self.volume.voxel_size < 2:
            self._reset_volume(voxel_size)
        elif self.volume.is_full:
            self._voxel_size_ratio *= _VOXEL_GROWTH_FACTOR
            logger.warning(
                "The TSDF of map %d is full: voxel_size_ratio grows to %.3f",
                self.map_id,
                self._voxel_size_ratio,
            )
            self._reset_volume(_VOXEL_GROWTH_FACTOR * self.volume.voxel_size)
        if not include_newest_keyframes:
            indices = indices[: max(len(indices) - options.pending_keyframe_count, 0)]
        new_indices = [index for index in indices if index not in self._integrated]
        for index in new_indices[-options.max_integrations_per_update :]:
            self._reintegrate_keyframe(atlas, index)
            self._carve_outdated_surface(atlas, index)
        for index in self._find_moved_keyframes(atlas)[: options.max_reintegrations_per_update]:
            self._reintegrate_keyframe(atlas, index)
        return self._update_mesh_blocks()

    def rebuild_surface(self, atlas: Atlas) -> MeshBlocks:
        """Discard the volume, and integrate every keyframe at its current pose."""
        self._renumber_keyframes(atlas)
        indices = atlas.get_keyframe_indices(self.map_id).tolist()
        self._reset_volume(self._compute_voxel_size(atlas))
        frames = [self._compute_depth_frame(atlas, index) for index in indices]
        for frame in frames:
            self.volume.allocate_blocks(frame)
        for index, frame in zip(indices, frames, strict=True):
            self._replace_frame(index, frame, atlas.get_sim3_pose(index))
        for index in indices:
            is_current = atlas.keyframes[index].recording_index == atlas.recording_index
            if is_current and index not in self._carving_done_indices:
                self._carve_outdated_surface(atlas, index)
        return self._update_mesh_blocks()

    def _reset_volume(self, voxel_size: float) -> None:
        self.volume = TsdfVolume(voxel_size, self._device)
        self._aligned_depths: dict[int, DepthMap] = {}  # divided by each keyframe's median depth
        self._current_alignment_indices: set[int] = set()  # aligned in this update's atlas
        self._integrated: dict[int, _IntegratedKeyframe] = {}
        self._changed_blocks: list[Array] = []
        self._mesh_blocks = MeshBlocks(
            self.map_id, voxel_size, {}, self._options.min_component_face_count
        )

    def _renumber_keyframes(self, atlas: Atlas) -> None:
        """De-integrate the keyframes that were culled, and adopt the others' indices in atlas."""
        previous_ids, self._keyframe_ids = self._keyframe_ids, atlas.keyframe_ids.tolist()
        if previous_ids == self._keyframe_ids[: len(previous_ids)]:
            return
        index_of_id = {keyframe_id: index for index, keyframe_id in enumerate(self._keyframe_ids)}
        new_indices = {
            index: index_of_id[keyframe_id]
            for index, keyframe_id in enumerate(previous_ids)
            if keyframe_id in index_of_id
        }
        for index in self._integrated.keys() - new_indices.keys():
            self._deintegrate_keyframe(index)
        self._integrated = {new_indices[index]: item for index, item in self._integrated.items()}
        self._aligned_depths = {}
        self._carving_done_indices = {
            new_indices[index] for index in self._carving_done_indices & new_indices.keys()
        }

    def _compute_voxel_size(self, atlas: Atlas) -> float:
        depths = atlas.get_median_depth(atlas.get_keyframe_indices(self.map_id))
        return self._voxel_size_ratio * float(np.median(depths))

    def _get_aligned_depth(self, atlas: Atlas, index: int) -> PosedDepth:
        """Return a keyframe's cached depth alignment, at its current pose and scale."""
        median_depth = float(atlas.get_median_depth(index))
        if index not in self._aligned_depths:
            depth_map = align_keyframe_depth(atlas, index).compute_depth_map()
            depth_map = replace(
                depth_map,
                depth=correct_keyframe_image(atlas, index, depth_map.depth),
                sigma=correct_keyframe_image(atlas, index, depth_map.sigma),
            )
            self._aligned_depths[index] = depth_map.scale_depth(1 / median_depth, np.float16)
            self._current_alignment_indices.add(index)
        pose = atlas.keyframe_states["pose"][index].copy()
        return PosedDepth(pose, self._aligned_depths[index].scale_depth(median_depth))

    def _compute_depth_frame(self, atlas: Atlas, index: int) -> DepthFrame:
        # Only this keyframe is aligned again. Its neighbors are temporal, since tissue may
        # change between visits.
        if index not in self._current_alignment_indices:
            self._aligned_depths.pop(index, None)
        neighbors = [
            self._get_aligned_depth(atlas, other)
            for other in (index + offset for offset in _NEIGHBOR_OFFSETS)
            if 0 <= other < len(atlas.keyframes)
            and self._are_temporal_neighbors(atlas, index, other)
        ]
        median_depth = max(
            self.volume.voxel_size / self._voxel_size_ratio, float(atlas.get_median_depth(index))
        )
        frame = filter_depth(
            self._get_aligned_depth(atlas, index),
            neighbors,
            correct_keyframe_image(atlas, index, atlas.keyframes[index].color_image),
            median_depth,
            self._options,
        )
        if (carved_mask := atlas.carved_masks.get(self._keyframe_ids[index])) is not None:
            return replace(frame, depth=frame.depth * ~carved_mask)
        return frame

    def _are_temporal_neighbors(self, atlas: Atlas, index: int, other: int) -> bool:
        """Check that two keyframes of this map are close enough in time to show the same tissue."""
        first = atlas.keyframes[index]
        second = atlas.keyframes[other]
        return bool(
            first.recording_index == second.recording_index
            and abs(first.stamp_ns - second.stamp_ns) < MAX_KEYFRAME_AGE_NS
            and abs(index - other) < self._options.max_neighbor_keyframe_gap
            and atlas.keyframe_states["map"][other] == self.map_id
        )

    def _reintegrate_keyframe(self, atlas: Atlas, index: int) -> None:
        frame = self._compute_depth_frame(atlas, index)
        self._replace_frame(index, frame, atlas.get_sim3_pose(index))

    def _deintegrate_keyframe(self, index: int) -> None:
        if (previous := self._integrated.pop(index, None)) is not None:
            self.volume.deintegrate_depth(previous.frame, previous.block_indices)
            self._changed_blocks.append(previous.block_indices)

    def _replace_frame(self, index: int, frame: DepthFrame, sim3_pose: Array) -> None:
        """Integrate frame in place of the keyframe's previous one, if any."""
        self._deintegrate_keyframe(index)
        self.volume.allocate_blocks(frame)
        block_indices = self.volume.integrate_depth(frame)
        self._integrated[index] = _IntegratedKeyframe(frame, sim3_pose, block_indices)
        self._changed_blocks.append(block_indices)

    def _find_moved_keyframes(self, atlas: Atlas) -> list[int]:
        """Return the keyframes that have moved since their integration, the farthest first."""
        if not self._integrated:
            return []
        indices = np.array(list(self._integrated))
        previous_poses = np.array([keyframe.sim3_pose for keyframe in self._integrated.values()])
        displacements = (atlas.get_sim3_pose(indices) - previous_poses) @ _PROBE_POINTS
        shifts_vox = np.linalg.norm(displacements, axis=1).max(1) / self.volume.voxel_size
        order = np.argsort(-shifts_vox, kind="stable")
        moved_mask = shifts_vox[order] > self._options.reintegration_shift_vox
        return list(indices[order[moved_mask]].tolist())

    def _carve_outdated_surface(self, atlas: Atlas, index: int) -> None:
        """Remove from older keyframes the surface in the free space of index and of index - 1."""
        if index - 1 not in self._integrated:
            return
        older_indices = atlas.get_keyframe_indices(self.map_id)
        if self._integrated.keys() >= set(older_indices[older_indices < index].tolist()):
            self._carving_done_indices.add(index)
        if not self._are_temporal_neighbors(atlas, index, index - 1):
            return
        visible_mask = np.zeros(len(self.volume.block_indices), bool)
        visible_mask[self._integrated[index].block_indices] = True
        older_frames = {
            older: self._integrated[older].frame
            for older in sorted(self._integrated.keys() - self._find_moved_keyframes(atlas))
            if older < index
            and not self._are_temporal_neighbors(atlas, index, older)
            and visible_mask[self._integrated[older].block_indices].sum() >= _MIN_COMMON_BLOCK_COUNT
        }
        recent_frames = [self._integrated[recent].frame for recent in (index, index - 1)]
        masks = find_outdated_pixels(older_frames, recent_frames, self._options)
        for older, mask in masks.items():
            keyframe_id = self._keyframe_ids[older]
            atlas.carved_masks[keyframe_id] = atlas.carved_masks.get(keyframe_id, mask) | mask
            keyframe = self._integrated[older]
            carved = replace(keyframe.frame, depth=keyframe.frame.depth * ~mask)
            self._replace_frame(older, carved, keyframe.sim3_pose)
        if masks:
            logger.debug("Keyframe %d removed surface from %d older ones", index, len(masks))

    def _update_mesh_blocks(self) -> MeshBlocks:
        if self._changed_blocks:
            block_indices = np.unique(np.concatenate(self._changed_blocks))
            meshes = self._mesh_blocks.meshes | {
                key: extract_chunk_mesh(self.volume, key)
                for key in find_affected_chunks(self.volume, block_indices)
            }
            meshes = {key: mesh for key, mesh in meshes.items() if len(mesh.faces)}
            self._mesh_blocks = replace(self._mesh_blocks, meshes=meshes)
            self._changed_blocks = []
        return self._mesh_blocks
