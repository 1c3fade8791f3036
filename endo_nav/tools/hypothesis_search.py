"""The search among the poses of a tool whose contours look alike."""

from collections.abc import Sequence

import numpy as np
from scipy.spatial.transform import Rotation

from endo_nav.config.options.tools import ToolTrackingOptions
from endo_nav.geometry.transforms import (
    apply_right_increment,
    make_transform,
    transform_points,
)
from endo_nav.runtime.arrays import Array
from endo_nav.tools.camera_view import CameraView
from endo_nav.tools.contour_optimizer import (
    FINE_SCHEDULE,
    ContourOptimizer,
    ToolFit,
)
from endo_nav.tools.contour_sampler import ContourSampler
from endo_nav.tools.fit_verification import (
    compute_fit_score,
    compute_part_support,
    find_well_observed_views,
    is_fit_better,
)

_MIN_HYPOTHESIS_SEPARATION_M = 0.02
_AXIAL_PERTURBATIONS_M = (-0.012, -0.006, 0.006, 0.012)
_ROLL_HYPOTHESIS_COUNT = 16
_FACET_ROLLS_RAD = (-0.4, -0.2, 0.2, 0.4)  # within half a side of a hexagon
_RANGE_PERTURBATION_RATIO = 0.12
_TILT_PERTURBATION_RAD = 0.3


def _make_reflection(normal: Array) -> Array:
    return np.eye(3) - 2 * np.outer(normal, normal)


class HypothesisSearch:
    def __init__(
        self,
        optimizer: ContourOptimizer[ContourSampler],
        options: ToolTrackingOptions,
        rng: np.random.Generator,
    ) -> None:
        self._optimizer = optimizer
        self._options = options
        self._rng = rng

    def fit_perturbed_hypothesis(
        self, views: Sequence[CameraView], fit: ToolFit, velocity: Array
    ) -> ToolFit:
        """Refit from a similar projection in the best view: another range and tilt, or mirrored."""
        rng = self._rng
        model = self._optimizer.model
        pose = fit.pose
        magnitude = np.exp(rng.uniform(-2.5, 0))
        pivot = transform_points(pose, model.shaft_base * rng.choice([0, 1, 1, 1.5]))
        ray = pivot - views[int(fit.inlier_ratios.argmax())].camera_center
        direction = ray / np.linalg.norm(ray)
        if rng.random() < 0.15:
            tool_plane_normal = np.cross(model.keypoints[-2, :3] + (1e-9, 0, 0), (0, 0, 1))
            tool_reflection = _make_reflection(
                tool_plane_normal / np.linalg.norm(tool_plane_normal)
            )
            rotation = _make_reflection(direction) @ pose[:3, :3] @ tool_reflection @ pose[:3, :3].T
        else:
            axis = rng.normal() * np.cross(direction, pose[:3, 2]) + rng.normal() * pose[:3, 2]
            rotation = Rotation.from_rotvec(_TILT_PERTURBATION_RAD * magnitude * axis).as_matrix()
        range_change = _RANGE_PERTURBATION_RATIO * magnitude * rng.normal() * ray
        pose = make_transform(rotation, pivot - rotation @ pivot + range_change) @ pose
        return self._optimizer.optimize_pose(views, pose, velocity, FINE_SCHEDULE)

    def select_best_hypothesis(
        self, views: Sequence[CameraView], initial_guesses: Sequence[Array]
    ) -> ToolFit | None:
        """Refine initial_guesses (T_rig_tip), and return the best fit.

        Returns None if a distant pose fits as well: a shaft can slide along its own edges, and one
        view can mistake the range.
        """
        optimize_pose = self._optimizer.optimize_pose
        zero_velocity = np.zeros(6)
        fits = (optimize_pose(views, pose, zero_velocity) for pose in initial_guesses)
        best = max(fits, key=compute_fit_score, default=None)
        if best is None or compute_part_support(best, 1) < self._options.min_tracking_support / 2:
            return None
        shifted_poses = [
            apply_right_increment(best.pose, np.eye(6)[2] * shift_m)
            for shift_m in _AXIAL_PERTURBATIONS_M
        ]
        fits = (optimize_pose(views, pose, zero_velocity, FINE_SCHEDULE) for pose in shifted_poses)
        best = max(best, *fits, key=compute_fit_score)
        if self._optimizer.model.is_curved and self._optimizer.model.has_axisymmetric_body:
            rolls_rad = np.linspace(0, 2 * np.pi, _ROLL_HYPOTHESIS_COUNT, endpoint=False)
            rolled_poses = [
                apply_right_increment(best.pose, np.eye(6)[5] * roll) for roll in rolls_rad
            ]
            fits = (optimize_pose(views, pose, zero_velocity) for pose in rolled_poses)
            best = max(best, *fits, key=compute_fit_score)
        if self._optimizer.model.is_faceted:
            fits = (
                optimize_pose(
                    views,
                    apply_right_increment(best.pose, np.eye(6)[5] * roll_rad),
                    zero_velocity,
                    FINE_SCHEDULE,
                )
                for roll_rad in _FACET_ROLLS_RAD
            )
            best = max(best, *fits, key=lambda fit: fit.log_likelihood)
        if len(views) == 1:
            perturbation_count = 80
        else:
            perturbation_count = (
                12 if find_well_observed_views(best, self._options).sum() < 2 else 0
            )
        hypotheses = [best]
        for _ in range(perturbation_count):
            hypotheses.append(self.fit_perturbed_hypothesis(views, best, zero_velocity))
            best = max(best, hypotheses[-1], key=compute_fit_score)
        distant_fits = (
            fit
            for fit in hypotheses
            if np.linalg.norm((fit.pose - best.pose)[:3, 3]) > _MIN_HYPOTHESIS_SEPARATION_M
        )
        return best if all(is_fit_better(best, fit) for fit in distant_fits) else None
