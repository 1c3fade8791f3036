"""Fiducials: points that the operator marked in the CT and identified in the video.

A ray that grazes an occluding edge may end on the near surface or on the far one. A fiducial
therefore has several candidate map points, and its error is the distance to the nearest.
"""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import islice, product

import numpy as np

from endo_nav.config.options.registration import RegistrationOptions
from endo_nav.geometry.transforms import fit_similarity, invert_transform, transform_points
from endo_nav.io.markups import Markup
from endo_nav.mapping.snapshot import MapSnapshot
from endo_nav.runtime.arrays import Array

logger = logging.getLogger(__name__)

MIN_FIDUCIAL_COUNT = 3  # that determine a similarity
_CANDIDATE_COUNT = 3
_MAX_OFF_AXIS_TANGENT = 0.2
_WEIGHT_SCALE_TANGENT = 0.01
_NEIGHBOR_COUNT = 12
_MIN_SURFACE_LOG_GAP = 0.2  # a larger step between sorted depths separates two surfaces
_MIN_SURFACE_WEIGHT_RATIO = 0.05
_MAX_ASSIGNMENT_COUNT = 64
_MIRROR = np.diag([-1.0, 1, 1, 1])


@dataclass(frozen=True)
class FiducialMatches:
    """Fiducials with their candidate map points. Every similarity here leads to LPS mm."""

    labels: list[str]
    ct_points_mm: Array  # (n, 3)
    map_points: Array  # (n, _CANDIDATE_COUNT, 3), the likeliest first; padded with copies of it
    camera_centers: Array  # (n, 3)
    options: RegistrationOptions

    def __len__(self) -> int:
        return len(self.labels)

    def select_fiducials(self, indices: Array) -> "FiducialMatches":
        return FiducialMatches(
            [self.labels[index] for index in indices],
            self.ct_points_mm[indices],
            self.map_points[indices],
            self.camera_centers[indices],
            self.options,
        )

    def transform_map_points(self, transform: Array) -> "FiducialMatches":
        return replace(
            self,
            map_points=transform_points(transform, self.map_points),
            camera_centers=transform_points(transform, self.camera_centers),
        )

    def select_nearest_candidates(self, similarity: Array) -> Array:
        """Return the (n, 3) candidates that similarity takes nearest to their fiducials."""
        offsets_mm = transform_points(similarity, self.map_points) - self.ct_points_mm[:, None]
        return self.map_points[np.arange(len(self)), np.linalg.norm(offsets_mm, axis=2).argmin(1)]

    def compute_errors_mm(self, similarities: Array) -> Array:
        """Return the (..., n) fiducial errors under (..., 4, 4) similarities."""
        points_mm = np.einsum("...ij,nkj->...nki", similarities[..., :3, :3], self.map_points)
        offsets_mm = points_mm + similarities[..., None, None, :3, 3] - self.ct_points_mm[:, None]
        return np.asarray(np.linalg.norm(offsets_mm, axis=-1).min(-1))

    def compute_tolerances_mm(self, similarities: Array) -> Array:
        """Return (..., n) error limits. They grow with range, as the map's depth error does."""
        scales = np.linalg.norm(similarities[..., :3, :1], axis=-2)
        ranges = np.linalg.norm(self.map_points - self.camera_centers[:, None], axis=2).min(1)
        relative_mm = self.options.fiducial_tolerance_depths * scales * ranges
        return np.maximum(self.options.fiducial_tolerance_mm, relative_mm)

    def compute_max_error_ratios(self, similarities: Array) -> Array:
        """Return, for (..., 4, 4) similarities, the largest ratio of an error to its limit."""
        ratios = self.compute_errors_mm(similarities) / self.compute_tolerances_mm(similarities)
        return np.asarray(ratios.max(-1, initial=0))

    def fit_paired_points(self) -> Array:
        """Return the least-squares similarity, over the choices of candidates."""
        choices = [list({tuple(point): point for point in row}.values()) for row in self.map_points]
        similarities = []
        for assignment in islice(product(*choices), _MAX_ASSIGNMENT_COUNT):
            initial_guess = fit_similarity(np.array(assignment), self.ct_points_mm)
            points = self.select_nearest_candidates(initial_guess)
            similarities.append(fit_similarity(points, self.ct_points_mm))
        costs = np.sum(self.compute_errors_mm(np.array(similarities)) ** 2, axis=1)
        return similarities[int(costs.argmin())]

    def sample_similarities(self, rng: np.random.Generator, count: int) -> Array:
        """Return (count, 4, 4) paired-point fits, with simulated marking errors."""
        points = self.select_nearest_candidates(self.fit_paired_points())
        noise_mm = rng.normal(0, self.options.fiducial_sigma_mm, (count, len(self), 3))
        noisy_points_mm = self.ct_points_mm + noise_mm
        return np.array([fit_similarity(points, points_mm) for points_mm in noisy_points_mm])


def cluster_axial_points(pose: Array, points: Array) -> Array:
    """Return where the optical axis meets each surface among (n, 3) nearby map points.

    The result is (k, 3), with at most _CANDIDATE_COUNT rows and the likeliest first.
    """
    points = transform_points(invert_transform(pose), points)
    points = points[np.argsort(points[:, 2])]
    tangents = np.linalg.norm(points[:, :2], axis=1) / points[:, 2]
    weights = 1 / (tangents**2 + _WEIGHT_SCALE_TANGENT**2)
    log_depths = np.log(points[:, 2])
    labels = np.cumsum(np.diff(log_depths, prepend=log_depths[:1]) > _MIN_SURFACE_LOG_GAP)
    total_weights = np.bincount(labels, weights)
    depths = np.bincount(labels, weights * points[:, 2]) / total_weights
    order = np.argsort(-total_weights)[:_CANDIDATE_COUNT]
    order = order[total_weights[order] >= _MIN_SURFACE_WEIGHT_RATIO * weights.sum()]
    return np.asarray(pose[:3, 3] + np.outer(depths[order], pose[:3, 2]))


def append_other_surface(pose: Array, candidates: Array, other_points: Array) -> Array:
    """Extend (k, 3) candidates on the optical axis by the other_points on a different surface."""
    log_depths, other_log_depths = (
        np.log(np.linalg.norm(points - pose[:3, 3], axis=1))
        for points in (candidates, other_points)
    )
    gaps = np.abs(other_log_depths[:, None] - log_depths).min(axis=1)
    return np.asarray(
        np.r_[candidates, other_points[gaps > _MIN_SURFACE_LOG_GAP]][:_CANDIDATE_COUNT]
    )


def find_candidate_points(snapshot: MapSnapshot, pose: Array) -> Array:
    """Return the (k, 3) candidates on the optical axis of pose; k is 0 if nothing is mapped."""
    points = transform_points(invert_transform(pose), snapshot.points)
    tangents = np.linalg.norm(points[:, :2], axis=1) / np.maximum(points[:, 2], 1e-12)
    baselines = np.linalg.norm(snapshot.poses[snapshot.host_indices, :3, 3] - pose[:3, 3], axis=1)
    # A point whose host keyframe is far from pose may be occluded.
    indices = np.flatnonzero((tangents < _MAX_OFF_AXIS_TANGENT) & (baselines < 0.5 * points[:, 2]))
    indices = indices[np.argsort(tangents[indices])[:_NEIGHBOR_COUNT]]
    return cluster_axial_points(pose, snapshot.points[indices])


def estimate_fiducial_position(snapshot: MapSnapshot, pose: Array) -> Array | None:
    """Return the likeliest map point on the optical axis of pose, or None if there is none."""
    candidates = find_candidate_points(snapshot, pose)
    return candidates[0] if len(candidates) else None


def make_fiducial_matches(
    fiducials: Sequence[Markup],
    view_poses: Sequence[Array],
    candidates: Sequence[Array],
    options: RegistrationOptions,
) -> FiducialMatches:
    """Pair the first fiducials with their (k, 3) candidates, and omit those that have none."""
    indices = [index for index, points in enumerate(candidates[: len(fiducials)]) if len(points)]
    map_points = np.empty((len(indices), _CANDIDATE_COUNT, 3))
    for row, index in zip(map_points, indices, strict=True):
        row[:] = candidates[index][0]
        row[: len(candidates[index])] = candidates[index]
    if len(indices) < len(candidates):
        logger.info("%d of %d landmarks lie on mapped tissue", len(indices), len(candidates))
    return FiducialMatches(
        [fiducials[index].label for index in indices],
        np.reshape([fiducials[index].points[0] for index in indices], (-1, 3)),
        map_points,
        np.reshape([view_poses[index][:3, 3] for index in indices], (-1, 3)),
        options,
    )


def match_fiducials(
    snapshot: MapSnapshot,
    view_poses: Sequence[Array],
    fiducials: Sequence[Markup],
    options: RegistrationOptions,
) -> FiducialMatches:
    """Pair each fiducial with the snapshot's surface on the optical axis of its pose."""
    candidates = [find_candidate_points(snapshot, pose) for pose in view_poses]
    return make_fiducial_matches(fiducials, view_poses, candidates, options)


def check_collinearity(matches: FiducialMatches) -> str:
    """Return the reason for refusing three or more fiducials on one line, or ""."""
    if len(matches) < MIN_FIDUCIAL_COUNT:
        return ""
    points_mm = matches.ct_points_mm
    spread_mm = np.linalg.svd(points_mm - points_mm.mean(0), compute_uv=False)[1]
    min_spread_mm = matches.options.min_fiducial_spread_mm
    if spread_mm < min_spread_mm:
        return (
            f"the landmarks are collinear: their spread about a line is {spread_mm:.1f} mm, and "
            f"at least {min_spread_mm:g} mm is required; add one off that line"
        )
    points = matches.map_points[:, 0]
    if np.linalg.matrix_rank(points - points.mean(0), rtol=1e-6) < 2:
        return "the points in the video are collinear, unlike the landmarks: identify them again"
    return ""


def _describe_outlier(matches: FiducialMatches, index: int, similarity: Array) -> str:
    error_mm = matches.compute_errors_mm(similarity)[index]
    tolerance_mm = matches.compute_tolerances_mm(similarity)[index]
    return (
        f"landmark '{matches.labels[index]}' is an outlier: its error is {error_mm:.1f} mm, "
        f"over the limit of {tolerance_mm:.1f} mm"
    )


def describe_outliers(matches: FiducialMatches, similarity: Array) -> str:
    """Name the fiducials that disagree with a trusted similarity, or return "" if none does."""
    is_outlier = matches.compute_errors_mm(similarity) >= matches.compute_tolerances_mm(similarity)
    if not is_outlier.any():
        return ""
    descriptions = [
        _describe_outlier(matches, index, similarity)
        for index in np.flatnonzero(is_outlier).tolist()
    ]
    return "; ".join([*descriptions, "mark it in the CT or identify it in the video again"])


def _compute_fit_error_ratio(matches: FiducialMatches) -> float:
    return float(matches.compute_max_error_ratios(matches.fit_paired_points()))


def validate_fiducials(matches: FiducialMatches) -> str:
    """Return why no similarity explains the matches, or "". Fewer than three always pass."""
    if len(matches) < MIN_FIDUCIAL_COUNT:
        return ""
    if reason := check_collinearity(matches):
        return reason
    similarity = matches.fit_paired_points()
    error_ratio = float(matches.compute_max_error_ratios(similarity))
    if error_ratio < 0.5:
        return ""
    # A diagnosis must explain the data much better than the plain fit does.
    mirror_ratio = _compute_fit_error_ratio(matches.transform_map_points(_MIRROR))
    error_mm = matches.compute_errors_mm(similarity).max()
    if mirror_ratio < min(0.5, error_ratio / 3):
        return (
            f"the landmarks are mirrored: their largest error is {error_mm:.1f} mm, and their "
            "mirror image fits; check left and right, and LPS against RAS"
        )
    if error_ratio < 1:
        return ""
    if len(matches) > MIN_FIDUCIAL_COUNT:
        indices = np.arange(len(matches))
        subsets = [matches.select_fiducials(np.delete(indices, index)) for index in indices]
        best_subset = min(subsets, key=_compute_fit_error_ratio)
        if _compute_fit_error_ratio(best_subset) < 0.5:
            return describe_outliers(matches, best_subset.fit_paired_points())
    return (
        f"the landmarks do not match the points in the video: the largest error is {error_mm:.1f} "
        f"mm, {error_ratio:.1f} times its limit; check their order and their labels"
    )
