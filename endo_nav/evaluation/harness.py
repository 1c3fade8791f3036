"""Feeds simulated images to a navigator, and keeps each frame's ground-truth pose."""

from typing import TYPE_CHECKING

import numpy as np

from endo_nav.config.settings import Settings
from endo_nav.geometry.frames import SECOND_NS
from endo_nav.geometry.transforms import make_transform, transform_points
from endo_nav.pipeline.navigator import Navigator
from endo_nav.pipeline.results import NavigationResult
from endo_nav.runtime.arrays import Array
from endo_nav.simulation.anatomy import Anatomy
from endo_nav.simulation.motion import FPS
from endo_nav.simulation.renderer import Instrument
from endo_nav.simulation.scope import SimulatedScope
from endo_nav.tracking.estimate import Estimate, State
from endo_nav.tracking.protocols import NetworkSet

if TYPE_CHECKING:
    from endo_nav.registration.airway import Airway


def fit_similarity_to_poses(source: Array, target: Array) -> Array:
    """Return the similarity that maps the (n, 4, 4) poses `source` to `target`.

    The rotation comes from the orientations, because a straight path does not determine roll.
    """
    correlation = (target[:, :3, :3] @ source[:, :3, :3].transpose(0, 2, 1)).sum(0)
    u, _, vt = np.linalg.svd(correlation)
    source_positions = source[:, :3, 3]
    target_positions = target[:, :3, 3]
    linear = u @ vt * np.sqrt(target_positions.var(0).sum() / source_positions.var(0).sum())
    return make_transform(linear, target_positions.mean(0) - linear @ source_positions.mean(0))


class SimulationHarness:
    """Frame `index` has the stamp `index / FPS`. With an `airway`, the map is registered to it."""

    def __init__(
        self,
        scope: SimulatedScope,
        networks: NetworkSet,
        settings: Settings | None = None,
        airway: "Airway | None" = None,
    ) -> None:
        settings = settings or Settings()
        registration = None
        if airway is not None:
            from endo_nav.pipeline.registration_worker import RegistrationWorker

            registration = RegistrationWorker(airway, settings)
        self.scope = scope
        self.navigator = Navigator(settings, networks=networks, registration=registration)
        self.results: list[NavigationResult] = []
        self.ground_truth_poses: list[Array] = []

    @property
    def estimates(self) -> list[Estimate]:
        return [result.estimate for result in self.results]

    def process_image(self, image: Array, pose: Array, fuse: bool = True) -> Estimate:
        """Process one `image` that was taken from `pose`. `fuse` enables the dense surface."""
        raw_image = self.scope.make_raw_image(self._get_next_stamp_ns(), image)
        result = self.navigator.process_rectified_frame(self.navigator.rectifier(raw_image))
        self.navigator.run_deferred_jobs(fuse)
        self.results.append(result)
        self.ground_truth_poses.append(pose)
        return result.estimate

    def drop_frame(self) -> None:
        """Skip one frame period."""
        stamp_ns = self._get_next_stamp_ns()
        self.results.append(self.navigator.report_missing_frame(stamp_ns, State.LOST, "dropped"))
        self.ground_truth_poses.append(np.eye(4))

    def process_trajectory(
        self, anatomy: Anatomy, poses: Array, instrument: Instrument | None = None
    ) -> list[Estimate]:
        """Render and process one frame from each of `poses`."""
        return [
            self.process_image(self.scope.render_frame(anatomy, pose, instrument)[0], pose)
            for pose in poses
        ]

    def process_black_frames(self, frame_count: int) -> list[Estimate]:
        image = np.zeros((*self.scope.rays.shape[:2], 3), np.uint8)
        return [self.process_image(image, np.eye(4)) for _ in range(frame_count)]

    def fit_map_to_ground_truth(self) -> Array:
        """Return T_world_map, a similarity fitted to the main map's optimized trajectory."""
        trajectory = self.navigator.get_trajectory()
        frame_indices = np.rint(trajectory.stamps_ns * FPS / SECOND_NS).astype(int)
        ground_truth_poses = np.array(self.ground_truth_poses)[frame_indices]
        return fit_similarity_to_poses(trajectory.poses, ground_truth_poses)

    def compute_position_errors_mm(
        self, first_index: int = 0, T_world_map: Array | None = None
    ) -> Array:
        """Return each published position's error; NaN without a pose in the main map."""
        if T_world_map is None:
            T_world_map = self.fit_map_to_ground_truth()
        estimates = self.estimates[first_index:]
        positions = np.full((len(estimates), 3), np.nan)
        for index, estimate in enumerate(estimates):
            if estimate.pose is not None and estimate.map_id == self.navigator.main_map_id:
                positions[index] = estimate.pose[:3, 3]
        true_positions = np.array(self.ground_truth_poses)[first_index:, :3, 3]
        errors = transform_points(T_world_map, positions) - true_positions
        return 1000 * np.linalg.norm(errors, axis=1)

    def _get_next_stamp_ns(self) -> int:
        return len(self.ground_truth_poses) * SECOND_NS // FPS
