"""The registration state machine: when to search, accept, update and invalidate."""

import logging
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial

import numpy as np

from endo_nav.config.options.registration import DEFAULT_OPTIONS, RegistrationOptions
from endo_nav.geometry.frames import SECOND_NS
from endo_nav.geometry.transforms import (
    convert_transform_to_mm,
    get_scale,
    transform_points,
)
from endo_nav.io.markups import Markup
from endo_nav.mapping.snapshot import MapSnapshot
from endo_nav.registration.airway import Airway
from endo_nav.registration.fiducials import (
    MIN_FIDUCIAL_COUNT,
    FiducialMatches,
    check_collinearity,
    describe_outliers,
    match_fiducials,
    validate_fiducials,
)
from endo_nav.registration.global_search import (
    compute_rms_displacement,
    run_preemptive_search,
    sample_free_space_pairs,
)
from endo_nav.registration.nonrigid_alignment import DeformationFit
from endo_nav.registration.problem import ADVICE, RegistrationProblem
from endo_nav.registration.result import Registration, RegistrationState
from endo_nav.registration.sdf_alignment import MovingPoints, SdfGrid, linearize_residuals
from endo_nav.registration.uncertainty import INVALID_RESIDUAL
from endo_nav.registration.view_depth import measure_view_depths_mm
from endo_nav.runtime.arrays import Array

logger = logging.getLogger(__name__)

_HIGH_DRIFT_RATIOS = (0.25, 0.5)  # Of max_drift_sigma, between which the factor rises.
_VIEW_KEYFRAME_COUNT = 4  # About those since the previous update.

# The last registration, its base registration and its deformation.
type _AcceptedState = tuple[Registration | None, Registration | None, DeformationFit | None]
_EMPTY_STATE: _AcceptedState = (None, None, None)


class Registrar:
    """Registers successive snapshots of a map to one airway.

    viewing_angle is the angle between the endoscope's shaft and its optical axis, in degrees;
    with 0 it is estimated from the map.
    side is the nostril of the first insertion: "left", "right" or "unknown".
    """

    def __init__(
        self,
        airway: Airway,
        viewing_angle: float = 0.0,
        side: str = "unknown",
        fiducials: Sequence[Markup] = (),
        options: RegistrationOptions = DEFAULT_OPTIONS,
    ) -> None:
        self.airway = airway
        self.viewing_angle = viewing_angle
        self.side = side
        self.fiducials = fiducials
        self.options = options
        # T_map_camera with fiducials[i] on the optical axis, for the first fiducials.
        self.fiducial_view_poses: list[Array] = []
        self.last_registration: Registration | None = None
        self._searched_snapshot: MapSnapshot | None = None
        # The accepted search result, and the latest deformation on top of its similarity.
        self._base_registration: Registration | None = None
        self._deformation_fit: DeformationFit | None = None
        self._inactive_states: dict[int, _AcceptedState] = {}  # of other maps, by map id

    def warm_up_kernels(self) -> None:
        """Compile or load every kernel, so that the first search does not wait for one."""
        points = np.ones((48, 3))
        moving = MovingPoints(points, points, points, np.ones(48))
        sdf = SdfGrid.from_voxel_grid(self.airway.sdf_mm)
        run_preemptive_search(self.airway, moving, np.eye(4)[None], self.options)
        linearize_residuals(sdf, np.eye(4), 0.0, moving)
        measure_view_depths_mm(self.airway.sdf_mm, np.eye(4)[None])
        for samples in (np.zeros((1, 4)), *self.airway.camera_position_samples.values()):
            sample_free_space_pairs(sdf, samples, np.zeros((0, 2), np.int32), 0.0, 0.0)

    def reset_state(self) -> None:
        """Discard every map's registration, so that the next snapshot starts a global search."""
        self._inactive_states.clear()
        self._activate_state(_EMPTY_STATE)

    def select_map(self, map_id: int) -> None:
        """Continue with the map's accepted registration, if any, and keep the previous map's."""
        previous = self.last_registration
        if previous is None or previous.map_id == map_id:
            return
        if previous.similarity is not None:
            state = previous, self._base_registration, self._deformation_fit
            self._inactive_states[previous.map_id] = state
        self.fiducial_view_poses = []
        self._activate_state(self._inactive_states.pop(map_id, _EMPTY_STATE))

    def is_search_required(self, snapshot: MapSnapshot) -> bool:
        """Check whether update_registration would run a global search, which takes much longer."""
        return self._is_search_due(snapshot) and isinstance(
            self._create_problem(snapshot), RegistrationProblem
        )

    def update_registration(
        self, snapshot: MapSnapshot, look_at_point: Array | None
    ) -> Registration:
        """Search, or update the accepted registration, during a procedure.

        A monocular map deforms along its length, so an update holds only for the tissue around
        look_at_point (map units; None keeps the previous one).
        """
        self.select_map(snapshot.map_id)
        previous = self.last_registration
        problem = self._create_problem(snapshot)
        if isinstance(problem, Registration):
            registration = problem
        elif previous is not None and previous.similarity is not None:
            registration = self._track_registration(problem, previous, look_at_point)
        elif previous is not None and not self._is_search_due(snapshot):
            registration = previous
        else:
            self._searched_snapshot = snapshot
            self._base_registration = None
            self._deformation_fit = None
            registration = self._search_with_fallback(problem, is_final=False)
            if registration.similarity is not None:
                registration = self._track_registration(problem, registration, look_at_point)
        return self._store_registration(snapshot, registration)

    def register_final_map(self, snapshot: MapSnapshot) -> Registration:
        """Return one similarity for the whole of a finished map."""
        self.select_map(snapshot.map_id)
        previous = self.last_registration
        problem = self._create_problem(snapshot)
        if isinstance(problem, Registration):
            return self._store_registration(snapshot, problem)
        if previous is not None and previous.similarity is not None:
            refined = self._refine_whole_map(problem, previous.similarity)
            if refined.similarity is None:
                base = replace(
                    self._base_registration or previous, target=previous.look_at_point, growth=0.0
                )
                # No similarity fits a map with much drift, but the live deformation follows it.
                assert base.similarity is not None
                problem_in_ct = problem.exclude_removed_points(
                    base.similarity, self._deformation_fit
                )
                fit = problem_in_ct.fit_deformation(
                    base.similarity, previous.look_at_point, self._deformation_fit
                )
                refined = self._add_deformation(problem_in_ct, base, fit)
            if refined.similarity is not None:
                refined = replace(refined, details=previous.details | refined.details)
                return self._store_registration(snapshot, refined)
            logger.info("The live registration does not fit the final map: %s", refined.reason)
        registration = self._search_with_fallback(problem, is_final=True)
        return self._store_registration(snapshot, registration)

    def register_region(
        self, snapshot: MapSnapshot, center_mm: Array | None = None, radius_mm: float | None = None
    ) -> Registration:
        """Refine the last registration on the map points within radius_mm of center_mm (LPS).

        The defaults are the last look-at point and region_radius_mm.
        """
        previous = self.last_registration
        if previous is None or previous.similarity is None:
            return Registration(RegistrationState.FAILED, "the whole map must be registered first")
        center = previous.look_at_point
        if center_mm is not None:
            center = transform_points(np.linalg.inv(previous.similarity), center_mm / 1000)
        if radius_mm is None:
            radius_mm = self.options.region_radius_mm
        problem = RegistrationProblem(self.airway, snapshot, self.options)
        snapshot = problem.exclude_removed_points(previous.similarity).snapshot
        refined = self._refine_region(snapshot, previous.similarity, center, radius_mm)
        return replace(refined, map_id=previous.map_id, revision=previous.revision, target=center)

    def _activate_state(self, state: _AcceptedState) -> None:
        self.last_registration, self._base_registration, self._deformation_fit = state
        self._searched_snapshot = None

    def _store_registration(
        self, snapshot: MapSnapshot, registration: Registration
    ) -> Registration:
        previous = self.last_registration
        is_new_state = previous is None or previous.state != registration.state
        logger.log(
            logging.INFO if is_new_state else logging.DEBUG,
            "Registration of map %d is %s: %s",
            snapshot.map_id,
            registration.state,
            registration.reason or registration.details,
        )
        self.last_registration = replace(
            registration, map_id=snapshot.map_id, revision=snapshot.map_revision
        )
        return self.last_registration

    def _is_search_due(self, snapshot: MapSnapshot) -> bool:
        """Check for growth of an unregistered map, a loop closure or a timeout since its search.

        Time is that of the newest keyframe: without one, the search would give the same result.
        """
        previous = self.last_registration
        if previous is None or previous.map_id != snapshot.map_id:
            return snapshot.map_id not in self._inactive_states
        if previous.similarity is not None:
            return False
        searched = self._searched_snapshot
        if searched is None:
            return True
        # Stamps restart in a resumed recording.
        elapsed_s = abs(snapshot.stamps_ns[-1] - searched.stamps_ns[-1]) / SECOND_NS
        return bool(
            snapshot.keyframe_count >= self.options.retry_keyframe_ratio * searched.keyframe_count
            or snapshot.map_revision != searched.map_revision
            or elapsed_s >= self.options.retry_timeout_s
        )

    def _create_problem(self, snapshot: MapSnapshot) -> RegistrationProblem | Registration:
        """Return the problem, or a refusal if the CT is unusable or the map is too small."""
        options = self.options
        if self.airway.invalid_reason:
            return Registration(RegistrationState.FAILED, self.airway.invalid_reason)
        if len(snapshot.points) < options.min_point_count:
            deficit = f"{len(snapshot.points)} points, of {options.min_point_count} required"
        else:
            problem = RegistrationProblem(self.airway, snapshot, options)
            span_depths = problem.measure_span_depths()
            if span_depths >= options.min_trajectory_span_depths:
                return problem
            deficit = (
                f"a trajectory of {span_depths:.1f} viewing depths, "
                f"of {options.min_trajectory_span_depths:g} required"
            )
        return Registration(
            RegistrationState.AMBIGUOUS,
            f"too little is mapped ({deficit}): advance the endoscope to map more anatomy",
        )

    def _track_registration(
        self, problem: RegistrationProblem, previous: Registration, look_at_point: Array | None
    ) -> Registration:
        """Update an accepted registration, or invalidate it."""
        assert previous.similarity is not None
        options = self.options
        if look_at_point is None:
            look_at_point = previous.look_at_point
        base = self._base_registration or previous
        assert base.similarity is not None
        # A loop closure or a correction of the lens moves the map, so a jump after one is expected.
        has_map_moved = problem.snapshot.map_revision != previous.revision
        problem = problem.exclude_removed_points(base.similarity, self._deformation_fit)
        fit = problem.fit_deformation(base.similarity, look_at_point, self._deformation_fit)
        if has_map_moved and self._deformation_fit is not None:
            # The move may have removed the drift that the previous deformation corrected.
            new_fit = problem.fit_deformation(base.similarity, look_at_point)
            fit = min(fit, new_fit, key=lambda candidate: candidate.residual_mm)
        refined = self._add_deformation(problem, base, fit)
        if refined.similarity is None:
            return self._invalidate_registration(refined.reason)
        self._base_registration = base
        self._deformation_fit = fit
        local = self._localize_registration(refined, look_at_point)
        assert local.similarity is not None
        jump = transform_points(local.similarity - previous.similarity, look_at_point)
        jump_mm = 0 if has_map_moved or previous is base else 1000 * np.linalg.norm(jump)
        if jump_mm > options.max_jump_mm:
            return self._invalidate_registration(
                f"the update moved the look-at point by {jump_mm:.1f} mm, over the limit of "
                f"{options.max_jump_mm:g} mm; hold the endoscope on mapped anatomy"
            )
        # The jump is the difference of two updates' errors, so half of it estimates this one's.
        floor_mm = float(np.hypot(local.noise_floor_mm, jump_mm / 2))
        poses = local.transform_poses_to_ct(problem.snapshot.poses[-_VIEW_KEYFRAME_COUNT:])
        view_depths_mm = measure_view_depths_mm(self.airway.sdf_mm, poses, local.surface_offset_mm)
        details = local.details | {"view_depth_mm": round(float(view_depths_mm.max()), 1)}
        return replace(local, floor_mm=floor_mm, details=details)

    def _localize_registration(self, whole: Registration, look_at_point: Array) -> Registration:
        """Return the similarity around look_at_point, which is the deformation's first node."""
        deformation = whole.deformation
        assert whole.similarity is not None and deformation is not None
        center_mm = deformation.centers_mm[:1]
        return Registration(
            RegistrationState.REGISTERED,
            similarity=deformation.compute_local_similarities(center_mm)[0] @ whole.similarity,
            centre_mm=deformation.displace_points(center_mm)[0],
            covariance=deformation.covariances[0],
            floor_mm=float(deformation.noise_floors_mm[0]),
            target=look_at_point,
            details=whole.details,
            growth=self.options.error_growth_per_mm,
        )

    def _invalidate_registration(self, reason: str) -> Registration:
        self._activate_state(_EMPTY_STATE)
        return Registration(RegistrationState.FAILED, f"withdrawn: {reason}")

    def _refine_region(
        self,
        snapshot: MapSnapshot,
        similarity: Array,
        center: Array,
        radius_mm: float,
    ) -> Registration:
        """Refine similarity on the points around center (map units)."""
        options = self.options
        distances = np.linalg.norm(snapshot.points - center, axis=1)
        region_mask = distances * 1000 * get_scale(similarity) < radius_mm
        if region_mask.sum() < options.min_region_point_count:
            return Registration(
                RegistrationState.FAILED,
                f"too little of the region is mapped: {region_mask.sum()} points within "
                f"{radius_mm:g} mm, of {options.min_region_point_count} required; "
                "map it or increase the radius",
            )
        problem = RegistrationProblem(self.airway, snapshot.select_points(region_mask), options)
        return problem.refine_registration(
            similarity, options.update_threshold_scale, options.region_damping
        )

    def _refine_whole_map(
        self, problem: RegistrationProblem, similarity: Array, is_new: bool = False
    ) -> Registration:
        """Refine similarity on all points, and fit the map's deformation."""
        threshold_scale = 1.0 if is_new else self.options.update_threshold_scale
        problem = problem.exclude_removed_points(similarity)
        rigid = problem.refine_registration(similarity, threshold_scale)
        if rigid.similarity is None:
            # A stretch improves another patient's fit too, but does not make it a good one.
            anisotropy = problem.find_anisotropy(similarity)
            max_residual_mm = self._get_max_residual_mm(problem, similarity) / 2
            if anisotropy is not None and anisotropy.residual_mm < max_residual_mm:
                return replace(
                    rigid, state=RegistrationState.FAILED, reason=anisotropy.describe_error()
                )
            return rigid
        fit = problem.fit_deformation(rigid.similarity, rigid.look_at_point)
        return self._add_deformation(problem, rigid, fit)

    def _get_max_residual_mm(self, problem: RegistrationProblem, similarity: Array) -> float:
        depth_mm = 1000 * float(get_scale(similarity)) * problem.median_depth
        return min(self.options.max_residual_mm, self.options.max_residual_depths * depth_mm)

    def _add_deformation(
        self, problem: RegistrationProblem, rigid: Registration, fit: DeformationFit
    ) -> Registration:
        """Return rigid with the deformation, or a refusal if even that does not fit the CT."""
        assert rigid.similarity is not None
        options = self.options
        deformation = fit.deformation
        centers_mm = deformation.centers_mm
        errors_mm = deformation.predict_tres_mm(centers_mm)
        details = rigid.details | {
            "deformed_residual_mm": round(fit.residual_mm, 3),
            "drift_sigma": round(fit.drift_sigma, 4),
            "viewing_angle_deg": round(problem.measure_viewing_angle_deg(rigid.similarity)),
        }
        if anisotropy := problem.find_anisotropy(rigid.similarity):
            reason = anisotropy.describe_error()
            return Registration(RegistrationState.FAILED, reason, details=details)
        max_residual_mm = self._get_max_residual_mm(problem, rigid.similarity)
        max_residual_mm *= options.update_threshold_scale
        if not (
            fit.residual_mm <= max_residual_mm and errors_mm.mean() <= options.max_deformed_tre_mm
        ):
            return Registration(
                RegistrationState.FAILED,
                f"the map does not fit this CT even when deformed: the surface residual is "
                f"{fit.residual_mm:.2f} mm (limit {max_residual_mm:.2f}) and the predicted error "
                f"is {errors_mm.mean():.2f} mm (limit {options.max_deformed_tre_mm:g}); check the "
                "patient and the image quality",
                details=details,
            )
        shifts_mm = np.linalg.norm(deformation.displace_points(centers_mm) - centers_mm, axis=1)
        deviations_mm = np.c_[centers_mm, np.hypot(errors_mm, shifts_mm)]
        return replace(rigid, bends=deviations_mm, deformation=deformation, details=details)

    def _search_with_fallback(self, problem: RegistrationProblem, is_final: bool) -> Registration:
        """Search with the whole map; if that is refused, with its first keyframes.

        Deformation lowers the ratio test of a long map, and surgery changes its deeper part.
        """
        registration = self._search_with_fiducials(problem, is_final)
        max_keyframe_count = self.options.fallback_keyframe_count
        keyframe_count = min(max_keyframe_count, round(0.6 * len(problem.snapshot.poses)))
        if (
            registration.similarity is not None
            or not (is_final or keyframe_count == max_keyframe_count)
            or self.fiducial_view_poses
        ):
            return registration
        subproblem = self._create_problem(problem.snapshot.select_keyframe_range(0, keyframe_count))
        if isinstance(subproblem, Registration):
            return registration
        initial = self._search_with_fiducials(subproblem, is_final)
        if initial.similarity is None:
            return registration
        refined = self._refine_whole_map(problem, initial.similarity)
        if refined.similarity is None:
            # The first keyframes identified the position, so this is the specific reason.
            return refined
        return replace(refined, details=initial.details | refined.details)

    def _search_with_fiducials(self, problem: RegistrationProblem, is_final: bool) -> Registration:
        """Search under the constraint of the fiducials; if that fails, find the wrong one."""
        matches = match_fiducials(
            problem.snapshot, self.fiducial_view_poses, self.fiducials, self.options
        )
        if len(matches) == 0:
            return self._search_globally(problem, matches, is_final)
        if reason := check_collinearity(matches):
            return Registration(RegistrationState.FAILED, reason)
        if reason := validate_fiducials(matches):
            constrained = Registration(RegistrationState.FAILED, reason)
        else:
            constrained = self._search_globally(problem, matches, is_final)
        registration = constrained
        if constrained.similarity is None:
            # A paired-point fit spreads one wrong fiducial's error over all of them. A
            # registration by the surface alone measures each one separately.
            no_matches = matches.select_fiducials(np.arange(0))
            registration = self._search_globally(problem, no_matches, is_final)
        if registration.similarity is None:
            return constrained
        similarity_mm = convert_transform_to_mm(registration.similarity)
        errors_mm = matches.compute_errors_mm(similarity_mm)
        details = registration.details | {
            "fiducial_errors_mm": dict(
                zip(matches.labels, errors_mm.round(2).tolist(), strict=True)
            )
        }
        outlier_count = np.sum(errors_mm >= matches.compute_tolerances_mm(similarity_mm))
        if outlier_count == 0:
            return replace(registration, details=details)
        if outlier_count == 1 or not reason:
            reason = describe_outliers(matches, similarity_mm)
        return Registration(RegistrationState.FAILED, reason, details=details)

    def _search_globally(
        self, problem: RegistrationProblem, matches: FiducialMatches, is_final: bool
    ) -> Registration:
        """Accept the best hypothesis if it passes the ratio test.

        It is compared with the best distinct hypothesis, and with the best of the map's mirror
        image. That has no true position, so its residual shows how well a wrong one can fit.
        """
        options = self.options
        search = partial(problem.search_hypotheses, self.viewing_angle, self.side, matches)
        with ThreadPoolExecutor(1) as executor:
            # During a procedure tracking needs the other core, and most searches fail earlier.
            mirror_search = executor.submit(search, mirrored=True) if is_final else None
            hypotheses, residuals = search()
        best_residual = min(residuals, default=INVALID_RESIDUAL)
        second_residual = INVALID_RESIDUAL
        if len(residuals):
            best = hypotheses.transforms[0]
            registration = self._refine_whole_map(
                problem, problem.denormalize_transform(best), is_new=True
            )
            distances_mm = compute_rms_displacement(
                hypotheses.transforms, best, problem.moving_points
            )
            is_distinct = distances_mm > options.min_hypothesis_separation_mm
            second_residual = min(residuals[is_distinct], default=INVALID_RESIDUAL)
        else:
            registration = Registration(
                RegistrationState.FAILED,
                f"no position in this CT is consistent with side={self.side}, viewing_angle="
                f"{self.viewing_angle:g} and {len(matches)} landmarks: check these and the "
                "patient, or map more anatomy",
            )
        # A short map has a higher chance to fit one position in another patient distinctly best.
        ratio_factor = np.interp(
            problem.measure_span_depths(),
            (options.min_trajectory_span_depths, options.short_map_span_depths),
            (options.short_map_ratio_factor, 1),
        )
        if not is_final:
            # After a jump of the map's scale, its newest part can fit further along the passage.
            ratio_factor *= np.interp(
                registration.details.get("drift_sigma", 0) / options.max_drift_sigma,
                _HIGH_DRIFT_RATIOS,
                (1, options.high_drift_ratio_factor),
            )
        min_ratio = round(options.ratio_test_threshold * float(ratio_factor), 2)
        if len(matches) >= MIN_FIDUCIAL_COUNT:
            min_ratio = options.fiducial_ratio_test_threshold
        ratio = float(second_residual / best_residual)
        details = registration.details | {
            "second_best_ratio": round(ratio, 2),
            "rival_ratio": round(ratio, 2),  # the released key
            "landmarks_used": len(matches),
        }
        is_mirrored = False
        if is_final or (registration.similarity is not None and ratio >= min_ratio):
            mirror_residuals = (mirror_search.result() if mirror_search else search(mirrored=True))[
                1
            ]
            mirror_residual = min(mirror_residuals, default=INVALID_RESIDUAL)
            mirror_ratio = float(mirror_residual / best_residual)
            details["mirror_ratio"] = round(mirror_ratio, 2)
            ratio = min(ratio, mirror_ratio)
            is_mirrored = (
                mirror_ratio < 1 / options.ratio_test_threshold
                and mirror_residual < options.max_residual_depths
            )
        if is_mirrored:
            registration = Registration(
                RegistrationState.FAILED,
                f"the map fits only the CT's mirror image: mirror_ratio is {mirror_ratio:.2f}, "
                f"and at least {min_ratio:g} is required; check left and right in the CT and "
                "the video",
            )
        elif registration.similarity is not None and ratio < min_ratio:
            registration = Registration(
                RegistrationState.AMBIGUOUS,
                f"another position fits nearly as well: its residual is {ratio:.2f} times the "
                f"best, and at least {min_ratio:g} is required; check the patient, or {ADVICE}",
            )
        logger.info(
            "Global search with %d keyframes: %s, hypothesis_count=%d, residual_depths=%.3f, "
            "min_ratio=%g, %s %s",
            len(problem.snapshot.poses),
            registration.state,
            len(residuals),
            best_residual,
            min_ratio,
            ", ".join(f"{key}={value}" for key, value in details.items()),
            registration.reason,
        )
        return replace(registration, details=details)
