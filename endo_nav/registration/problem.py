"""The alignment of one map snapshot to an airway: hypothesis search, refinement, acceptance."""

import logging

import numpy as np

from endo_nav.config.options.registration import DEFAULT_OPTIONS, RegistrationOptions
from endo_nav.geometry.transforms import (
    convert_transform_to_mm,
    make_transform,
    transform_points,
)
from endo_nav.mapping.snapshot import MapSnapshot
from endo_nav.registration.airway import Airway
from endo_nav.registration.anisotropy import Anisotropy, find_anisotropy
from endo_nav.registration.fiducials import MIN_FIDUCIAL_COUNT, FiducialMatches
from endo_nav.registration.global_search import (
    FINAL_DAMPING,
    FINAL_LOSS_SCALE,
    HypothesisSet,
    RefinementRound,
    generate_hypotheses,
    refine_hypotheses,
    run_preemptive_search,
)
from endo_nav.registration.nonrigid_alignment import DeformationFit, fit_deformation
from endo_nav.registration.removed_points import find_removed_points
from endo_nav.registration.result import Registration, RegistrationState
from endo_nav.registration.sdf_alignment import MovingPoints
from endo_nav.registration.uncertainty import compute_residual_quantile, estimate_uncertainty
from endo_nav.runtime.arrays import Array

logger = logging.getLogger(__name__)

ADVICE = "map more anatomy, set side, or give landmarks"
_REFINEMENT_LOSS_SCALES = (0.4, 0.24, 0.16, 0.12, 0.12, *[FINAL_LOSS_SCALE] * 3)
_FIDUCIAL_HYPOTHESIS_COUNT = 100
_TRE_SAMPLE_COUNT = 24
# Above this viewing angle, the optical axis does not show which trajectory end is deeper.
_MAX_FORWARD_VIEWING_ANGLE_DEG = 45
_VIEWING_ANGLE_SIGMA_DEG = 12  # of its estimate from the trajectory
_NEWEST_KEYFRAME_COUNT = 10


def _sample_point_indices(points: Array, cell_size: float, max_count: int) -> Array:
    """Return indices in random order, with about the same number from each occupied grid cell."""
    cell_keys = np.floor(points / cell_size).astype(np.int64) @ (2**40, 2**20, 1)
    _, cell_indices, cell_counts = np.unique(cell_keys, return_inverse=True, return_counts=True)
    priorities = np.random.default_rng(0).exponential(size=len(points))
    return np.argsort(priorities * (cell_counts[cell_indices] + 10))[:max_count]


def _compute_principal_axis(points: Array) -> Array:
    return np.asarray(np.linalg.svd(points - points.mean(0), full_matrices=False)[2][0])


class RegistrationProblem:
    """A snapshot's points in normalized coordinates: centered, in units of median_depth."""

    def __init__(
        self,
        airway: Airway,
        snapshot: MapSnapshot,
        options: RegistrationOptions = DEFAULT_OPTIONS,
    ) -> None:
        self.airway = airway
        self.snapshot = snapshot
        self._options = options
        camera_centers = snapshot.poses[snapshot.host_indices, :3, 3]
        depth = float(np.median(np.linalg.norm(snapshot.points - camera_centers, axis=1)))
        indices = _sample_point_indices(snapshot.points, 0.5 * depth, options.max_point_count)
        self.median_depth = depth
        self.sample_points = snapshot.points[indices]
        self._sample_host_indices = snapshot.host_indices[indices]
        self._S_normalized_map = make_transform(
            np.eye(3) / depth, -self.sample_points.mean(0) / depth
        )
        self.moving_points = MovingPoints(
            transform_points(self._S_normalized_map, self.sample_points),
            snapshot.normals[indices],
            transform_points(self._S_normalized_map, camera_centers[indices]),
            (snapshot.sigmas[indices] / depth) ** 2,
        )

    def get_trajectory_endpoints(self) -> Array:
        """Return (2, 3) normalized camera centers near the trajectory's ends, the deeper last."""
        poses = self.snapshot.poses
        centers = transform_points(self._S_normalized_map, poses[:, :3, 3])
        principal_axis = _compute_principal_axis(centers)
        forward_sign = np.sign(poses[:, :3, 2].mean(0) @ principal_axis)
        order = np.argsort(centers @ principal_axis * forward_sign, kind="stable")
        return centers[order[[len(order) // 12, -1 - len(order) // 12]]]

    def measure_span_depths(self) -> float:
        """Return the distance between the trajectory's endpoints, in viewing depths."""
        return float(np.linalg.norm(np.diff(self.get_trajectory_endpoints(), axis=0)))

    def _estimate_viewing_angle_deg(self) -> float:
        """Return the angle between the optical axis and the first insertion, from 0 to 90."""
        poses = self.snapshot.poses[: self._options.fallback_keyframe_count]
        cosine = np.median(poses[:, :3, 2] @ _compute_principal_axis(poses[:, :3, 3]))
        return float(np.degrees(np.arccos(min(abs(cosine), 1))))

    def _get_viewing_angle_range_deg(self, viewing_angle: float) -> tuple[float, float]:
        """Return the angles to the shaft that a hypothesis may imply; 0 means unknown."""
        tolerance_deg = self._options.shaft_tolerance_deg
        if viewing_angle:
            return viewing_angle - tolerance_deg, viewing_angle + tolerance_deg
        max_angle_deg = self._estimate_viewing_angle_deg() + 2 * _VIEWING_ANGLE_SIGMA_DEG
        return 0, max(tolerance_deg, max_angle_deg)

    def _measure_shaft_angles_deg(self, similarity: Array) -> tuple[str, Array]:
        """Return the entry side, and each keyframe's angle to a straight shaft through it."""
        poses = similarity @ self.snapshot.poses
        positions_mm = 1000 * poses[:, :3, 3]
        optical_axes = poses[:, :3, 2] / np.linalg.norm(poses[:, :3, 2], axis=1, keepdims=True)
        side = self.airway.find_entry_side(positions_mm[: 1 + len(positions_mm) // 3])
        cosines = np.sum(optical_axes * self.airway.compute_shaft_directions(side, positions_mm), 1)
        return side, np.degrees(np.arccos(np.clip(cosines, -1, 1)))

    def measure_viewing_angle_deg(self, similarity: Array) -> float:
        """Return the angle between the newest keyframes' optical axes and the shaft."""
        angles_deg = self._measure_shaft_angles_deg(similarity)[1]
        return float(np.median(angles_deg[-_NEWEST_KEYFRAME_COUNT:]))

    def exclude_removed_points(
        self, similarity: Array, fit: DeformationFit | None = None
    ) -> "RegistrationProblem":
        """Return the problem without the points that lie in a surgical cavity.

        fit is a deformation on top of similarity (map units to CT metres).
        """
        snapshot = self.snapshot
        points_mm = 1000 * transform_points(similarity, snapshot.points)
        if fit is not None:
            points_mm = fit.deformation.displace_points(points_mm)
        retained_mask = ~find_removed_points(
            self.airway.sdf_mm, points_mm, snapshot.host_indices, self._options
        )
        if retained_mask.all() or retained_mask.sum() < self._options.min_point_count:
            return self
        return RegistrationProblem(
            self.airway, snapshot.select_points(retained_mask), self._options
        )

    def _normalize_similarity(self, similarity: Array) -> Array:
        """The inverse of denormalize_transform."""
        return np.asarray(
            convert_transform_to_mm(similarity) @ np.linalg.inv(self._S_normalized_map)
        )

    def denormalize_transform(self, transform: Array) -> Array:
        """Convert a similarity from normalized coordinates to mm, into map units to metres."""
        return np.asarray(np.diag([0.001, 0.001, 0.001, 1]) @ transform @ self._S_normalized_map)

    def search_hypotheses(
        self, viewing_angle: float, side: str, matches: FiducialMatches, mirrored: bool = False
    ) -> tuple[HypothesisSet, Array]:
        """Return the hypotheses that satisfy all constraints and their residuals, the best first.

        viewing_angle is in degrees, or 0 if unknown. With mirrored, the map's mirror image is
        searched instead.
        """
        signs = np.array([-1.0 if mirrored else 1, 1, 1])
        mirror = np.diag([*signs, 1])
        points, normals, camera_centers, variances = self.moving_points
        moving = MovingPoints(points * signs, normals * signs, camera_centers * signs, variances)
        matches = matches.transform_map_points(mirror @ self._S_normalized_map)
        sides = [name for name in self.airway.nostrils if side in (name, "unknown")]
        endpoints = self.get_trajectory_endpoints() * signs

        transforms = self._generate_hypotheses(endpoints, viewing_angle, sides, matches)
        hypotheses = run_preemptive_search(self.airway, moving, transforms, self._options)
        valid_mask = matches.compute_max_error_ratios(hypotheses.transforms) < 1
        angle_range_deg = self._get_viewing_angle_range_deg(viewing_angle)
        for index, S in enumerate(hypotheses.transforms):
            valid_mask[index] &= self._check_shaft_constraint(S @ mirror, angle_range_deg, sides)
        hypotheses = hypotheses.select_hypotheses(np.flatnonzero(valid_mask))
        residuals = np.array(
            [
                self._compute_hypothesis_residual(moving, S, offset_mm)
                for S, offset_mm in zip(
                    hypotheses.transforms, hypotheses.surface_offsets_mm, strict=True
                )
            ]
        )
        order = np.argsort(residuals, kind="stable")
        return hypotheses.select_hypotheses(order), residuals[order]

    def _compute_hypothesis_residual(
        self, moving: MovingPoints, S: Array, surface_offset_mm: float
    ) -> float:
        """Return the residual in viewing depths, without a cavity's points if that is lower.

        Less surface fits more easily, so excluded points are penalized.
        """
        residual = compute_residual_quantile(self.airway, moving, S, surface_offset_mm)
        removed_mask = find_removed_points(
            self.airway.sdf_mm,
            transform_points(S, moving.points),
            self._sample_host_indices,
            self._options,
        )
        removed_ratio = float(removed_mask.mean())
        if not 0 < removed_ratio <= self._options.max_removed_ratio:
            return residual
        retained = MovingPoints(*(array[~removed_mask] for array in moving))
        retained_residual = compute_residual_quantile(self.airway, retained, S, surface_offset_mm)
        return min(residual, retained_residual / (1 - removed_ratio) ** 2)

    def _generate_hypotheses(
        self, endpoints: Array, viewing_angle: float, sides: list[str], matches: FiducialMatches
    ) -> Array:
        rng = np.random.default_rng(len(self.snapshot.points))
        endpoint_orders = [endpoints]
        if (viewing_angle or self._estimate_viewing_angle_deg()) > _MAX_FORWARD_VIEWING_ANGLE_DEG:
            endpoint_orders.append(endpoints[::-1])
        depth_range_mm = self._options.min_viewing_depth_mm, self._options.max_viewing_depth_mm
        if self.snapshot.metric:
            depth_mm = 1000 * self.median_depth
            depth_range_mm = 0.9 * depth_mm, 1.1 * depth_mm
        batches = [
            generate_hypotheses(rng, self.airway, side, order, depth_range_mm)
            for side in sides
            for order in endpoint_orders
        ]
        if len(matches) >= MIN_FIDUCIAL_COUNT:
            batches.append(matches.sample_similarities(rng, _FIDUCIAL_HYPOTHESIS_COUNT))
        transforms = np.concatenate(batches)
        if len(matches) == 0:
            return transforms
        return transforms[matches.compute_max_error_ratios(transforms) < 3]

    def _check_shaft_constraint(
        self, transform: Array, angle_range_deg: tuple[float, float], sides: list[str]
    ) -> bool:
        """Check that the keyframes lie in air, on a straight shaft through a nostril of sides."""
        similarity = self.denormalize_transform(transform)
        side, angles_deg = self._measure_shaft_angles_deg(similarity)
        # Later keyframes may be those of another endoscope.
        angle_deg = np.median(angles_deg[: self._options.fallback_keyframe_count])
        positions_mm = 1000 * transform_points(similarity, self.snapshot.poses[:, :3, 3])
        tissue_ratio = np.mean(self.airway.sdf_mm.interpolate_values(positions_mm) < -0.5)
        return bool(
            side in sides
            and angle_range_deg[0] <= angle_deg < angle_range_deg[1]
            and tissue_ratio < self._options.max_removed_ratio
        )

    def refine_registration(
        self, similarity: Array, threshold_scale: float = 1.0, damping: float = FINAL_DAMPING
    ) -> Registration:
        """Refine a similarity (map units to CT metres), and apply the acceptance tests.

        threshold_scale multiplies the limits of the residual and of the predicted error.
        """
        options = self._options
        initial_guess = self._normalize_similarity(similarity)
        refined = refine_hypotheses(
            self.airway,
            self.moving_points,
            HypothesisSet(initial_guess[None], np.zeros(1), np.zeros(1)),
            RefinementRound(1, options.max_point_count, _REFINEMENT_LOSS_SCALES, damping),
            options,
        )
        if len(refined.costs) == 0:
            return Registration(
                RegistrationState.FAILED,
                "the alignment implies a median viewing depth outside "
                f"{options.min_viewing_depth_mm:g} to {options.max_viewing_depth_mm:g} mm: "
                "check that the CT is this patient's, and check the calibration",
            )
        S = refined.transforms[0]
        offset_mm = float(refined.surface_offsets_mm[0])
        uncertainty = estimate_uncertainty(self.airway, self.moving_points, S, offset_mm, options)
        details = {
            "residual_mm": round(uncertainty.residual_mm, 3),
            "surface_offset_mm": round(offset_mm, 2),
            "swelling_mm": round(offset_mm, 2),  # the released key
        }
        registration = Registration(
            RegistrationState.REGISTERED,
            similarity=self.denormalize_transform(S),
            centre_mm=S[:3, 3].copy(),
            covariance=uncertainty.covariance,
            floor_mm=uncertainty.noise_floor_mm,
            target=self.get_look_at_points()[-1],
            details=details,
        )
        max_residual_mm = threshold_scale * min(
            options.max_residual_mm, options.max_residual_depths * uncertainty.viewing_depth_mm
        )
        predicted_tre_mm = self.predict_mean_tre_mm(registration)
        max_tre_mm = threshold_scale * options.max_predicted_tre_mm
        logger.debug(
            "Refined on %d points: residual_mm=%.2f (limit %.2f), predicted_tre_mm=%.2f "
            "(limit %.2f), surface_offset_mm=%.2f",
            len(self.sample_points),
            uncertainty.residual_mm,
            max_residual_mm,
            predicted_tre_mm,
            max_tre_mm,
            offset_mm,
        )
        if uncertainty.residual_mm > max_residual_mm:
            return Registration(
                RegistrationState.FAILED,
                f"the map does not fit this CT: the surface residual is "
                f"{uncertainty.residual_mm:.2f} mm, over the limit of {max_residual_mm:.2f} mm; "
                f"check the patient and the calibration, or {ADVICE}",
                details=details,
            )
        if predicted_tre_mm > max_tre_mm:
            return Registration(
                RegistrationState.AMBIGUOUS,
                "the mapped surface does not constrain the position along the passage: the "
                f"predicted error is {predicted_tre_mm:.2f} mm, over the limit of "
                f"{max_tre_mm:.2f} mm; {ADVICE}",
                details=details,
            )
        return registration

    def fit_deformation(
        self, similarity: Array, look_at_point: Array, initial_guess: DeformationFit | None = None
    ) -> DeformationFit:
        """Fit a deformation on top of similarity, with its first node at look_at_point."""
        S = self._normalize_similarity(similarity)
        targets = transform_points(
            self._S_normalized_map, np.vstack([self.get_look_at_points(), look_at_point])
        )
        return fit_deformation(
            self.airway,
            self.moving_points,
            S,
            self._S_normalized_map @ self.snapshot.poses,
            targets,
            initial_guess,
            self._options,
        )

    def find_anisotropy(self, similarity: Array) -> Anisotropy | None:
        """Return a significant stretch of the CT along one axis, in a fit near similarity."""
        S = self._normalize_similarity(similarity)
        return find_anisotropy(self.airway.sdf_mm, self.moving_points, S, self._options)

    def get_look_at_points(self) -> Array:
        """Return the (k, 3) map points on the keyframes' optical axes, at the median depth."""
        return np.asarray(self.snapshot.poses[:, :3] @ (0, 0, self.median_depth, 1))

    def predict_mean_tre_mm(self, registration: Registration) -> float:
        """Return the predicted target registration error, averaged over the mapped surface."""
        points = self.sample_points[:_TRE_SAMPLE_COUNT]
        return float(np.mean([registration.predict_tre_mm(point) for point in points]))
