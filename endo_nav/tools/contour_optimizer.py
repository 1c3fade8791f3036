"""Gauss-Newton alignment of a tool's contour with the image edges of all views."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, pairwise
from typing import NamedTuple, Protocol

import numpy as np

from endo_nav.geometry.transforms import (
    apply_right_increment,
    orthonormalize_rotation,
)
from endo_nav.runtime.arrays import Array
from endo_nav.runtime.jit import jit_nogil
from endo_nav.tools.camera_view import CameraView
from endo_nav.tools.contour_sampler import IS_CREASE, PART, PART_COUNT, SHAFT_PART_COUNT, TANGENT
from endo_nav.tools.contour_solver import ContourProblem, ContourSolution, solve_contour_problem
from endo_nav.tools.edge_biases import EdgeBiases
from endo_nav.tools.edge_templates import EdgeTemplates
from endo_nav.tools.edges import EdgeCandidates, find_edges
from endo_nav.tools.kalman_filter import KalmanState
from endo_nav.tools.tool_model import ToolModel

_CORRELATION_FACTOR = 4.0  # variance inflation: the errors of adjacent points are correlated
_TRACKING_RADIUS_SAMPLES = 4
_WIDE_LOSS_SCALES_PX = np.array([2.0, 1.2, 0.7, 0.4, 0.4])
_NARROW_LOSS_SCALES_PX = np.array([0.7, 0.4, 0.4, 0.4])
# A view's weight rises from 0 to 1 between these inlier ratios. Clutter reaches the first.
_VIEW_WEIGHT_INLIER_RATIOS = (0.05, 0.15)
_CLEAR_SHAFT_INLIER_RATIO = 0.45
# Above this RMS error of the tip, the likelihood may have several modes along its weakest axis.
_UNIMODAL_SIGMA_M = 0.00045
_MODE_OFFSETS_M = (-0.004, -0.0025, -0.0012, 0.0, 0.0012, 0.0025, 0.004)
# The prediction descends from one mode, so it counts less in the choice between modes.
_MODE_PRIOR_WEIGHT = 0.3
_MIN_MODE_GAIN = 0.5  # in log posterior
_MIN_TEMPLATE_PROBABILITY = 0.5
_TEMPLATE_LOSS_SCALES_PX = np.array([2.0, 0.7, 0.4, 0.4])
# Of each part's templates in each view. Fewer match when an occluder arrives or the tool jerks.
_MIN_TEMPLATE_MATCH_RATIO = 0.4
_MAX_UNMATCHED_COUNT = 2.0  # beyond that ratio, since a part may have very few
_NO_PRIOR = np.zeros((6, 6))
_IDENTITY = np.eye(4)


class ContourSource(Protocol):
    model: ToolModel

    def sample_view_contour(self, view: CameraView, pose: Array) -> Array: ...


class SearchStage(NamedTuple):
    """One edge search, followed by one iteration for each of loss_scales_px."""

    search_radius_samples: int
    step_px: float
    loss_scales_px: tuple[float, ...]
    point_stride: int = 1  # every n-th contour point is used


type SearchSchedule = Sequence[SearchStage]
COARSE_TO_FINE_SCHEDULE: SearchSchedule = (
    SearchStage(8, 2.0, (8.0, 5.0, 3.0), point_stride=3),
    SearchStage(4, 1.0, (2.5, 1.7, 1.2), point_stride=2),
    SearchStage(1, 1.0, (0.8, 0.5, 0.4)),
)
FINE_SCHEDULE = COARSE_TO_FINE_SCHEDULE[1:]


class FittedContour(NamedTuple):
    """The contour in one view. The other fields are as in ContourSolution."""

    points: Array
    inlier_probabilities: Array
    residuals: Array


@dataclass(frozen=True)
class ToolFit:
    """An optimized pose, and the fraction of its contour that lies on image edges."""

    pose: Array  # T_rig_tip
    information: Array  # (view, 6, 6) in the tip frame: translation, then rotation
    part_inlier_ratios: Array  # (view, PART_COUNT)
    inlier_ratios: Array  # (view,) over the whole contour
    axial_inlier_ratios: Array  # (view,) over the edges that constrain motion along the shaft
    log_likelihood: float  # of the edges, for each contour point
    mode_covariance: Array  # (3, 3) of the tip in its own frame, over the competing local optima
    contours: Sequence[FittedContour]  # (view,)


@jit_nogil
def _compute_inlier_ratios(
    contour_points: Array, normals: Array, inlier_probabilities: Array
) -> tuple[Array, float, float]:
    """Return the inlier ratios of one view, in the order of ToolFit's fields.

    A part's ratio is the geometric mean over its two sides, since clutter often matches one.
    """
    indices = np.flatnonzero(
        np.isfinite(inlier_probabilities) & (contour_points[:, IS_CREASE] == 0)
    )
    doubled_angle_sums = np.zeros(PART_COUNT, np.complex128)
    directions = normals[:, 0] + 1j * normals[:, 1]
    sums = np.zeros((PART_COUNT, 2))
    counts = np.zeros((PART_COUNT, 2))
    for n in indices:
        doubled_angle_sums[int(contour_points[n, PART])] += directions[n] * directions[n]
    dominant_directions = np.sqrt(doubled_angle_sums).conjugate()
    for n in indices:
        part = int(contour_points[n, PART])
        side = int((directions[n] * dominant_directions[part]).real > 0)
        sums[part, side] += inlier_probabilities[n]
        counts[part, side] += 1
    side_ratios = sums / (counts + 2)
    # The axial edges of each part count equally, whatever their length.
    axial_indices = indices[np.abs(contour_points[indices, TANGENT][:, 2]) < 0.3]
    parts = contour_points[axial_indices, PART].astype(np.int64)
    axial_sums = np.bincount(parts, inlier_probabilities[axial_indices], PART_COUNT)
    axial_counts = np.bincount(parts, minlength=PART_COUNT)
    return (
        np.sqrt(side_ratios[:, 0] * side_ratios[:, 1]),
        sums.sum() / (len(indices) + 12),
        np.sum(axial_sums / (axial_counts + 2)) / (np.sum(axial_counts / (axial_counts + 2)) + 0.1),
    )


@jit_nogil
def _are_parts_matched(problem: ContourProblem, inlier_probabilities: Array) -> bool:
    for view in range(len(problem.focal_lengths_px)):
        surpluses = np.full(PART_COUNT, _MAX_UNMATCHED_COUNT)
        for n in range(problem.view_starts[view], problem.view_starts[view + 1]):
            part = int(problem.contour_points[n, PART])
            surpluses[part] += (inlier_probabilities[n] > 0) - _MIN_TEMPLATE_MATCH_RATIO
        if surpluses.min() < 0:
            return False
    return True


def _assemble_problem(
    views: Sequence[CameraView],
    poses: Sequence[Array],
    contours: Sequence[Array],
    edges: Sequence[EdgeCandidates],
) -> ContourProblem:
    return ContourProblem(
        np.array([view.T_camera_rig for view in views]) @ poses,
        np.array([view.projection.focal_length_px for view in views]),
        np.array([0, *accumulate(map(len, contours))]),
        np.concatenate(contours),
        EdgeCandidates(*map(np.concatenate, zip(*edges, strict=True))),
        np.ones(len(views)),
    )


def _compute_view_poses(views: Sequence[CameraView], pose: Array, velocity: Array) -> list[Array]:
    """Move pose to the time of each view's image."""
    return [
        apply_right_increment(pose, velocity * view.delay_s) if view.delay_s else pose
        for view in views
    ]


def create_templates(
    views: Sequence[CameraView], fit: ToolFit, velocity: Array
) -> dict[str, EdgeTemplates]:
    """Return the templates of fit's inliers, by camera name."""
    poses = _compute_view_poses(views, fit.pose, velocity)
    return {
        view.name: EdgeTemplates(view, pose, points[probabilities > _MIN_TEMPLATE_PROBABILITY])
        for view, pose, (points, probabilities, _) in zip(views, poses, fit.contours, strict=True)
    }


def _compute_log_posterior(solution: ContourSolution, prior_weight: float = 1.0) -> float:
    return (solution.log_likelihood - prior_weight * solution.prior_cost) / _CORRELATION_FACTOR


def _compute_mode_covariance(modes: Sequence[ContourSolution], best: ContourSolution) -> Array:
    """Return the second moment (3, 3) of the modes' tips about that of best."""
    log_likelihoods = np.array([_compute_log_posterior(mode) for mode in modes])
    weights = np.exp(log_likelihoods - log_likelihoods.max())
    offsets = np.array([(mode.T_reference_tip - best.T_reference_tip)[:3, 3] for mode in modes])
    return np.asarray(weights * offsets.T @ offsets / weights.sum())


class ContourOptimizer[Sampler: ContourSource]:
    """Optimizes the pose of one tool. edge_weights are the arrays of the edge network."""

    def __init__(self, sampler: Sampler, edge_weights: tuple[Array, ...]) -> None:
        self.sampler = sampler
        self.model = sampler.model
        is_round = self.model.is_axisymmetric and not self.model.is_faceted
        self.degrees_of_freedom = 5 if is_round else 6
        self._edge_weights = edge_weights
        self.edge_biases = EdgeBiases(self.model)
        step_sigmas = np.array(
            [0.003] * 3 + [0.009 / self.model.length] * 2 + [0.1 if self.model.is_faceted else 0.03]
        )
        self._damping = np.diag(1 / step_sigmas**2)

    def _create_problem(
        self,
        views: Sequence[CameraView],
        pose: Array,
        velocity: Array,
        contours: Sequence[Array],
        search_radius_samples: int,
        step_px: float,
        subtract_biases: bool = True,
    ) -> ContourProblem:
        """Detect the edges around the contours at pose, which becomes the reference pose."""
        poses = _compute_view_poses(views, pose, velocity)
        edges = [
            find_edges(self._edge_weights, view, view_pose, contour, search_radius_samples, step_px)
            for view, view_pose, contour in zip(views, poses, contours, strict=True)
        ]
        if subtract_biases:
            for view, contour, view_edges in zip(views, contours, edges, strict=True):
                self.edge_biases.subtract_biases(view, pose, contour, view_edges.offsets_px)
        return _assemble_problem(views, poses, contours, edges)

    def _sample_contours(self, views: Sequence[CameraView], pose: Array) -> list[Array]:
        return [self.sampler.sample_view_contour(view, pose) for view in views]

    def _solve_problem(
        self,
        problem: ContourProblem,
        loss_scales_px: Array,
        prior_information: Array = _NO_PRIOR,
        initial_guess: Array = _IDENTITY,
    ) -> ContourSolution:
        return solve_contour_problem(
            problem,
            initial_guess,
            loss_scales_px,
            _CORRELATION_FACTOR * prior_information,
            self._damping,
            self.degrees_of_freedom,
        )

    def _create_fit(
        self,
        problem: ContourProblem,
        reference_pose: Array,
        solution: ContourSolution,
        mode_covariance: Array = _NO_PRIOR[:3, :3],
    ) -> ToolFit:
        view_slices = [slice(*bounds) for bounds in pairwise(problem.view_starts.tolist())]
        contours = [
            FittedContour(
                problem.contour_points[rows],
                solution.inlier_probabilities[rows],
                solution.residuals[rows],
            )
            for rows in view_slices
        ]
        view_ratios = [
            _compute_inlier_ratios(points, problem.edges.normals[rows], probabilities)
            for rows, (points, probabilities, _) in zip(view_slices, contours, strict=True)
        ]
        part_ratios, ratios, axial_ratios = map(np.array, zip(*view_ratios, strict=True))
        if not self.model.has_shaft:  # its parts have no two sides, and it has no axial edges
            part_ratios = np.repeat(ratios[:, None], PART_COUNT, axis=1)
            axial_ratios = ratios
        return ToolFit(
            orthonormalize_rotation(reference_pose @ solution.T_reference_tip),
            solution.hessians / _CORRELATION_FACTOR,
            part_ratios,
            ratios,
            axial_ratios,
            solution.log_likelihood / max(len(problem.contour_points), 1),
            mode_covariance,
            contours,
        )

    def optimize_pose(
        self,
        views: Sequence[CameraView],
        initial_guess: Array,
        velocity: Array,
        schedule: SearchSchedule = COARSE_TO_FINE_SCHEDULE,
    ) -> ToolFit:
        """Refine initial_guess (T_rig_tip).

        velocity (6,) is per second in the tip frame, and moves the tool to each view's own time.
        """
        pose = initial_guess
        for index, stage in enumerate(schedule):
            if index == 0 or schedule[index - 1].step_px > stage.step_px:
                contours = self._sample_contours(views, pose)
            problem = self._create_problem(
                views,
                pose,
                velocity,
                [np.ascontiguousarray(contour[:: stage.point_stride]) for contour in contours],
                stage.search_radius_samples,
                stage.step_px,
                subtract_biases=index == len(schedule) - 1,
            )
            solution = self._solve_problem(problem, np.array(stage.loss_scales_px))
            reference_pose = pose
            pose = pose @ solution.T_reference_tip
        return self._create_fit(problem, reference_pose, solution)

    def track_pose(
        self,
        views: Sequence[CameraView],
        prediction: Array,
        velocity: Array,
        prior_information: Array,
    ) -> ToolFit:
        """Return the most probable pose near prediction, whose information is prior_information.

        A coarse loss can pull a partly hidden tool onto a reflection or an occluder, and a fine one
        stops at the nearest optimum, so several initial guesses compete on one edge search.
        """
        contours = self._sample_contours(views, prediction)
        problem = self._create_problem(
            views, prediction, velocity, contours, _TRACKING_RADIUS_SAMPLES, 1.0
        )
        solutions = [
            self._solve_problem(problem, loss_scales_px, prior_information)
            for loss_scales_px in (_WIDE_LOSS_SCALES_PX, _NARROW_LOSS_SCALES_PX)
        ]
        best = max(solutions, key=_compute_log_posterior)
        fit = self._create_fit(problem, prediction, best)
        if not self.model.has_shaft:
            return fit
        shaft_ratios = fit.part_inlier_ratios[:, :SHAFT_PART_COUNT].min(1)
        is_shaft_clear = np.sum(shaft_ratios > _CLEAR_SHAFT_INLIER_RATIO) > 1
        if fit.inlier_ratios.min() < _VIEW_WEIGHT_INLIER_RATIOS[1]:
            problem.view_weights[:] = np.interp(
                fit.inlier_ratios, _VIEW_WEIGHT_INLIER_RATIOS, (0, 1)
            )
            best = self._solve_problem(problem, _NARROW_LOSS_SCALES_PX, prior_information)
        covariance = self.compute_covariance(best.hessians.sum(0) / _CORRELATION_FACTOR)
        if is_shaft_clear and np.trace(covariance[:3, :3]) < _UNIMODAL_SIGMA_M**2:
            return fit
        modes = self._find_modes(problem, best, covariance)
        alternative = self._solve_problem(
            problem,
            _NARROW_LOSS_SCALES_PX[1:],
            _MODE_PRIOR_WEIGHT * prior_information,
            max(modes, key=_compute_log_posterior).T_reference_tip,
        )
        min_log_posterior = _compute_log_posterior(best, _MODE_PRIOR_WEIGHT) + _MIN_MODE_GAIN
        if _compute_log_posterior(alternative) > min_log_posterior:
            best = alternative
        return self._create_fit(problem, prediction, best, _compute_mode_covariance(modes, best))

    def learn_edge_biases(self, views: Sequence[CameraView], fit: ToolFit) -> None:
        """Expect fit's residuals in later images. Its pose must be known to be accurate."""
        for view, contour in zip(views, fit.contours, strict=True):
            self.edge_biases.add_residuals(view, fit.pose, contour.points, contour.residuals)

    def follow_templates(
        self,
        views: Sequence[CameraView],
        fit: ToolFit,
        templates: dict[str, EdgeTemplates],
        prediction: KalmanState,
    ) -> ToolFit | None:
        """Return fit with the pose and information in later views, at a fifth of track_pose's cost.

        templates are those of fit. Returns None if too few of them match.
        """
        view_templates = [templates[view.name] for view in views]
        poses = _compute_view_poses(views, prediction.pose, prediction.velocity)
        edges = [
            each.find_edges(view, pose)
            for each, view, pose in zip(view_templates, views, poses, strict=True)
        ]
        contours = [each.contour_points for each in view_templates]
        problem = _assemble_problem(views, poses, contours, edges)
        solution = self._solve_problem(problem, _TEMPLATE_LOSS_SCALES_PX, prediction.information)
        if not _are_parts_matched(problem, solution.inlier_probabilities):
            return None
        return replace(
            fit,
            pose=orthonormalize_rotation(prediction.pose @ solution.T_reference_tip),
            information=solution.hessians / _CORRELATION_FACTOR,
        )

    def _find_modes(
        self, problem: ContourProblem, solution: ContourSolution, covariance: Array
    ) -> list[ContourSolution]:
        """Solve without a prior, from poses along the weakest axis of solution's covariance."""
        variances, axes = np.linalg.eigh(covariance[:3, :3])
        # The most probable change of pose that moves the tip by 1 m along that axis.
        direction = covariance[:, :3] @ axes[:, 2] / variances[2]
        initial_guesses = (
            apply_right_increment(solution.T_reference_tip, offset_m * direction)
            for offset_m in _MODE_OFFSETS_M
        )
        return [
            self._solve_problem(problem, _NARROW_LOSS_SCALES_PX, _NO_PRIOR, initial_guess)
            for initial_guess in initial_guesses
        ]

    def find_inliers(self, view: CameraView, pose: Array) -> tuple[Array, Array]:
        """Return the contour at pose, and each point's probability of lying on an image edge."""
        contours = self._sample_contours([view], pose)
        problem = self._create_problem([view], pose, np.zeros(6), contours, 1, 1.0)
        solution = self._solve_problem(problem, _NARROW_LOSS_SCALES_PX[:1])
        return contours[0], solution.inlier_probabilities

    def compute_covariance(self, information: Array) -> Array:
        """Invert information (6, 6). The roll of a round tool is uniformly distributed."""
        dof = self.degrees_of_freedom
        covariance = np.diag([0, 0, 0, 0, 0, np.pi**2 / 3])
        covariance[:dof, :dof] = np.linalg.inv((information + 1e-4 * self._damping)[:dof, :dof])
        return covariance

    def compute_time_gradients(
        self, views: Sequence[CameraView], pose: Array, velocity: Array
    ) -> Array:
        """Return (view, 2): the gradient and information of each view's time, pose marginalized."""
        contours = [contour[::2].copy() for contour in self._sample_contours(views, pose)]
        problem = self._create_problem(
            views, pose, velocity, contours, 5, 2.0, subtract_biases=False
        )
        _, H, gradients, *_ = self._solve_problem(problem, np.array([3.0]))
        coupling = H @ velocity
        pose_response = np.linalg.solve(H.sum(0) + np.eye(6), coupling.T).T
        return np.c_[
            gradients @ velocity - pose_response @ gradients.sum(0),
            coupling @ velocity - np.sum(pose_response * coupling, axis=1),
        ]
