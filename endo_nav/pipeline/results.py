"""What the navigator returns for one frame, and for a whole run."""

from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING

from endo_nav.geometry.mesh import Mesh
from endo_nav.guidance.integrity import CtPose
from endo_nav.guidance.proximity import ProximityAlert, ProximityMonitor
from endo_nav.guidance.state import GuidanceState
from endo_nav.mapping.surface_mapper import MeshBlocks, SurfaceMapper
from endo_nav.mapping.watertight import build_watertight_mesh
from endo_nav.pipeline.statistics import RunStatistics
from endo_nav.registration.result import Registration, RegistrationState
from endo_nav.runtime.arrays import Array
from endo_nav.tracking.atlas import Atlas
from endo_nav.tracking.estimate import Estimate, State
from endo_nav.tracking.trajectory_store import Trajectory, TrajectoryStore

if TYPE_CHECKING:
    from endo_nav.registration.airway import Airway


@dataclass(frozen=True)
class NavigationResult:
    """The result of one frame."""

    estimate: Estimate
    map_frame_id: str  # "map", or "map_N" for a sub-map
    ct_pose: CtPose | None  # None unless the integrity monitor accepts it
    registration: Registration | None  # the latest one, in any state
    map_registration: Registration | None  # the one that sets the scale of the estimate's map
    guidance_state: GuidanceState

    @property
    def stamp_ns(self) -> int:
        return self.estimate.stamp_ns

    @property
    def state(self) -> State:
        return self.estimate.state

    @property
    def reason(self) -> str:
        """Why there is no pose in the CT; empty if there is one."""
        return self.guidance_state.scope.reason

    @property
    def registration_state(self) -> RegistrationState | None:
        return None if self.registration is None else self.registration.state

    @property
    def T_ct_camera(self) -> Array | None:
        """The (4, 4) pose of the optical frame in the CT (LPS, metres)."""
        return None if self.ct_pose is None else self.ct_pose.T_ct_camera

    @property
    def predicted_tre_mm(self) -> float | None:
        """The predicted RMS target registration error at the tissue in view."""
        return None if self.ct_pose is None else self.ct_pose.predicted_tre_mm

    @property
    def alerts(self) -> tuple[ProximityAlert, ...]:
        """The structures and targets that the endoscope's tip is near."""
        return self.guidance_state.scope.alerts


@dataclass(frozen=True)
class MappingSnapshot:
    """The navigator's maps at one time. Another thread may read it while tracking continues."""

    atlas: Atlas
    frame_records: Array  # of the trajectory store
    main_map_id: int
    mesh_blocks: MeshBlocks  # of the main map

    @property
    def trajectory_store(self) -> TrajectoryStore:
        return TrajectoryStore(self.frame_records)


@dataclass(frozen=True)
class MapResult:
    """One finished map. Its meshes are built on first access."""

    map_id: int
    atlas: Atlas
    online_trajectory: Trajectory
    optimized_trajectory: Trajectory
    surface_mapper: SurfaceMapper | None  # None if the map was merged into another

    @cached_property
    def mesh(self) -> Mesh:
        """The observed surface, fused again from the optimized keyframes."""
        if self.surface_mapper is None:
            return Mesh()
        return self.surface_mapper.rebuild_surface(self.atlas).merge_blocks()

    def build_watertight_mesh(self) -> tuple[Mesh, Array]:
        """Return a closed mesh and a mask of its observed faces. `mesh` must not be empty."""
        assert self.surface_mapper is not None
        return build_watertight_mesh(self.surface_mapper, self.mesh)


@dataclass(frozen=True)
class FinalMap:
    """The main map of a finished run, as the CT files, the report and the exports need it."""

    atlas: Atlas
    map_id: int
    trajectory: Trajectory  # optimized
    mesh: Mesh
    registration: Registration | None
    airway: "Airway | None"


@dataclass(frozen=True)
class RunResult:
    """The result of a finished run."""

    snapshot: MappingSnapshot
    main_map: MapResult
    sub_maps: tuple[MapResult, ...]
    registration: Registration | None  # None without a CT
    airway: "Airway | None"
    statistics: RunStatistics
    proximity_monitor: ProximityMonitor
