"""Keeps the dense surfaces up to date in the background."""

from endo_nav.config.settings import Settings
from endo_nav.geometry.camera import PinholeCamera
from endo_nav.geometry.frames import SECOND_NS
from endo_nav.mapping.raycast import raycast_volume
from endo_nav.mapping.surface_mapper import MeshBlocks, SurfaceMapper
from endo_nav.runtime.workers import BackgroundWorker, Scheduler
from endo_nav.tracking.atlas import Atlas, find_largest_map
from endo_nav.tracking.estimate import Estimate
from endo_nav.tracking.frame_to_model import RaycastView

_RAYCAST_CAMERA = PinholeCamera(44.0, 39.5, 39.5, 80)
_RAYCAST_RANGE_RATIO = 3  # to the median depth of the landmarks in view

type _JobResult = tuple[dict[int, MeshBlocks], RaycastView | None]


class FusionWorker:
    """Fuses the main map, the largest map and the map in use. Other maps keep no volume."""

    def __init__(self, settings: Settings, scheduler: Scheduler, device: str) -> None:
        self.mesh_blocks: dict[int, MeshBlocks] = {}  # by map id
        self.raycast_view: RaycastView | None = None  # only with sensor depth
        self._settings = settings
        self._device = device
        self._surface_mappers: dict[int, SurfaceMapper] = {}
        self._worker: BackgroundWorker[_JobResult] = scheduler.create_worker("fusion", niceness=3)
        self._last_job_stamp_ns = 0

    def run_deferred_jobs(self, atlas: Atlas, main_map_id: int, estimate: Estimate) -> None:
        """Collect the last job's result, and start another if one is due."""
        if (job_result := self._worker.poll_result()) is not None:
            self.mesh_blocks, self.raycast_view = job_result
        options = self._settings.scheduling
        elapsed_s = abs(estimate.stamp_ns - self._last_job_stamp_ns) / SECOND_NS
        if not (
            elapsed_s >= options.fusion_interval_s and self._worker.is_idle and atlas.keyframes
        ):
            return
        self._last_job_stamp_ns = estimate.stamp_ns
        keyframe_age_s = abs(estimate.stamp_ns - atlas.keyframes[-1].stamp_ns) / SECOND_NS
        # Sensor depth needs no parallax, so its newest keyframes are fused at once.
        include_newest_keyframes = estimate.metric or keyframe_age_s > options.keyframe_settling_s
        surface_mappers = {
            map_id: self._get_surface_mapper(map_id)
            for map_id in {main_map_id, find_largest_map(atlas), estimate.map_id}
            if len(atlas.get_keyframe_indices(map_id))
        }
        self._surface_mappers = surface_mappers
        self._worker.submit_job(
            lambda: _update_surfaces(surface_mappers, atlas, include_newest_keyframes, estimate),
            options.fusion_delay_frames,
        )

    def release_surface_mapper(self, map_id: int) -> SurfaceMapper:
        """Wait for the current job, and return the mapper of `map_id` for use on this thread."""
        self._worker.wait_for_result()
        return self._get_surface_mapper(map_id)

    def close(self) -> None:
        self._worker.close()

    def _get_surface_mapper(self, map_id: int) -> SurfaceMapper:
        if map_id in self._surface_mappers:
            return self._surface_mappers[map_id]
        settings = self._settings
        return SurfaceMapper(map_id, settings.voxel_share, self._device, settings.fusion)


def _update_surfaces(
    surface_mappers: dict[int, SurfaceMapper],
    atlas: Atlas,
    include_newest_keyframes: bool,
    estimate: Estimate,
) -> _JobResult:
    mesh_blocks = {
        map_id: surface_mapper.update_surface(atlas, include_newest_keyframes)
        for map_id, surface_mapper in surface_mappers.items()
    }
    if not estimate.metric or estimate.pose is None or estimate.map_id not in surface_mappers:
        return mesh_blocks, None
    planes = raycast_volume(
        surface_mappers[estimate.map_id].volume,
        estimate.pose,
        _RAYCAST_CAMERA,
        _RAYCAST_RANGE_RATIO * estimate.median_depth,
    )
    return mesh_blocks, RaycastView(estimate.map_id, estimate.pose, _RAYCAST_CAMERA, *planes)
