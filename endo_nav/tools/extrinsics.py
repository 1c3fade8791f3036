"""Online verification and correction of the rig's extrinsics, from the static background.

Two views of a tool cannot tell a rotation about the normal of their epipolar plane from a change
of range, but points of the background outside that plane can.
"""

import logging
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np
from scipy.optimize import least_squares
from scipy.spatial.transform import Rotation

from endo_nav.config.options.tools import ToolTrackingOptions
from endo_nav.geometry.frames import SECOND_NS
from endo_nav.geometry.transforms import apply_right_increment, invert_transform
from endo_nav.runtime.arrays import Array
from endo_nav.runtime.workers import BackgroundWorker
from endo_nav.tools.background_matching import compute_epipolar_errors, match_backgrounds
from endo_nav.tools.background_reference import BackgroundReference
from endo_nav.tools.camera_view import CameraView
from endo_nav.tools.time_offsets import MAX_OFFSET_NS

logger = logging.getLogger(__name__)

_MIN_MATCH_COUNT = 30  # for a pair of cameras
_LOSS_SCALE_RAD = 0.00025
_PRIOR_SIGMA_RAD = 0.1  # only fixes the rotation of all cameras about a baseline
_CORRELATION_FACTOR = 4.0  # variance inflation: the errors of adjacent patches are correlated
_MIN_ERROR_REDUCTION = 1.5  # factor by which a correction must reduce the median error
_MIN_COST_MARGIN = 10.0  # of the best hypothesis over the others, in squared sigmas
_RETRY_DELAYS_NS = (SECOND_NS, 4 * SECOND_NS)  # while an arm may be hiding the background
_REFERENCE_TIMEOUT_NS = 2 * SECOND_NS


class PairMatches(NamedTuple):
    """Corresponding unit rays of two cameras, along the rig's axes."""

    names: tuple[str, str]
    baseline: Array  # (3,)
    rays: tuple[Array, Array]  # (n, 3) each


class RotationHypothesis(NamedTuple):
    """That some cameras have rotated about their centers since they were calibrated."""

    rotvecs: dict[str, Array]  # by camera, along the rig's axes
    sigma_rad: float
    median_error_rad: float  # epipolar, after the correction
    cost: float  # robust sum of squares, in units of _LOSS_SCALE_RAD
    residual_variance: float  # in the same units


def _compute_errors(pairs: Sequence[PairMatches], rotvecs: dict[str, Array]) -> list[Array]:
    """Return each pair's epipolar errors after rotating the cameras that rotvecs names."""
    rotations = {name: Rotation.from_rotvec(rotvec).as_matrix() for name, rotvec in rotvecs.items()}
    return [
        compute_epipolar_errors(
            baseline,
            rays[0] @ rotations.get(names[0], np.eye(3)).T,
            rays[1] @ rotations.get(names[1], np.eye(3)).T,
        )
        for names, baseline, rays in pairs
    ]


def _compute_median_error(pairs: Sequence[PairMatches], rotvecs: dict[str, Array]) -> float:
    """Return that of the worst pair."""
    return max(float(np.median(np.abs(errors))) for errors in _compute_errors(pairs, rotvecs))


def fit_camera_rotations(
    pairs: Sequence[PairMatches], camera_names: Sequence[str]
) -> RotationHypothesis:
    """Minimize the epipolar errors of all pairs over the rotations of camera_names."""

    def unpack_rotvecs(parameters: Array) -> dict[str, Array]:
        return dict(zip(camera_names, parameters.reshape(-1, 3), strict=True))

    def compute_residuals(parameters: Array) -> Array:
        errors = np.concatenate(_compute_errors(pairs, unpack_rotvecs(parameters)))
        return np.r_[errors / _LOSS_SCALE_RAD, parameters / _PRIOR_SIGMA_RAD]

    parameters = np.zeros(3 * len(camera_names))
    for loss in ("soft_l1", "cauchy"):
        result = least_squares(compute_residuals, parameters, loss=loss, x_scale=0.001)
        parameters = result.x
    variance = _CORRELATION_FACTOR * (1.48 * np.median(np.abs(result.fun))) ** 2
    covariance = variance * np.linalg.inv(result.jac.T @ result.jac + np.eye(len(parameters)))
    return RotationHypothesis(
        unpack_rotvecs(parameters),
        float(np.sqrt(np.trace(covariance))),
        _compute_median_error(pairs, unpack_rotvecs(parameters)),
        float(2 * result.cost),
        float(variance),
    )


def _select_camera_pairs(views: Sequence[CameraView]) -> list[tuple[int, int]]:
    """Pair each camera with its two nearest."""
    centers = np.array([view.camera_center for view in views])
    neighbors = np.argsort(np.linalg.norm(centers[:, None] - centers, axis=-1), kind="stable")
    pairs = {
        (min(index, int(other)), max(index, int(other)))
        for index, others in enumerate(neighbors[:, 1:3])
        for other in others
    }
    return sorted(pairs)


def _match_camera_pairs(views: Sequence[CameraView], workspace_center: Array) -> list[PairMatches]:
    pairs = []
    for index_a, index_b in _select_camera_pairs(views):
        view_a = views[index_a]
        view_b = views[index_b]
        rays = match_backgrounds(view_a, view_b, workspace_center)
        if len(rays[0]) >= _MIN_MATCH_COUNT:
            baseline = view_b.camera_center - view_a.camera_center
            pairs.append(PairMatches((view_a.name, view_b.name), baseline, rays))
    return pairs


class ExtrinsicsMonitor:
    """Checks the cameras against each other at the start, and each one for motion at each stamp."""

    def __init__(
        self,
        camera_poses: dict[str, Array],
        workspace_center: Array,
        options: ToolTrackingOptions,
        worker: BackgroundWorker[list[PairMatches]] | None = None,
    ) -> None:
        self._worker = worker
        self._retry_views: Sequence[CameraView] = ()
        self._is_background_unmatched = False
        self.camera_poses = dict(camera_poses)  # T_rig_camera, with the corrections
        self.rotation_sigma_rad = 0.0  # of the corrections
        self.is_verified = False  # whether the background has confirmed camera_poses
        self._calibrated_poses = camera_poses
        self._workspace_center = workspace_center
        self._options = options
        self._min_rotation_rad = np.radians(options.min_camera_rotation_deg)
        self._references: dict[str, BackgroundReference] = {}
        self._matched_stamps_ns: dict[str, int] = {}  # when each reference last matched
        self._verification_delays_ns = [0, *_RETRY_DELAYS_NS]
        self._verification_stamp_ns: int | None = None
        self._verified_view_count = 1
        self._motion_start_ns: int | None = None
        self._moving_names: list[str] = []
        self._inconsistency = ""
        self._ambiguous_names: list[str] = []

    @property
    def invalid_reason(self) -> str:
        """Why no pose may be given at present; empty if the extrinsics hold."""
        if self._moving_names:
            return f"camera {' and '.join(self._moving_names)} is moving"
        return self._inconsistency

    def list_warnings(self) -> list[str]:
        warnings = [self._inconsistency] if self._inconsistency else []
        for name, pose in self.camera_poses.items():
            if pose is self._calibrated_poses[name]:
                continue
            rotation = self._calibrated_poses[name][:3, :3].T @ pose[:3, :3]
            angle_rad = np.arccos(np.clip((np.trace(rotation) - 1) / 2, -1, 1))
            if angle_rad >= self._min_rotation_rad:
                is_ambiguous = name in self._ambiguous_names
                label = " or ".join(self._ambiguous_names) if is_ambiguous else name
                warnings.append(
                    f"camera {label} has rotated by {np.degrees(angle_rad):.2f} degrees since the "
                    "rig was calibrated; this is compensated until you run calibrate rig again"
                )
        return warnings

    def update_extrinsics(self, views: Sequence[CameraView], stamp_ns: int) -> list[CameraView]:
        """Check views, and return them with the current extrinsics."""
        if self._options.verify_extrinsics and len(views) > 1:
            warnings = self.list_warnings()
            self._detect_motion(views, stamp_ns)
            if self._is_verification_due(len(views), stamp_ns):
                self._verify_extrinsics(self._apply_extrinsics(views), stamp_ns)
            self._poll_retry()
            for warning in self.list_warnings():
                if warning not in warnings:
                    logger.warning(warning)
        return self._apply_extrinsics(views)

    def _apply_extrinsics(self, views: Sequence[CameraView]) -> list[CameraView]:
        return [
            replace(view, T_camera_rig=invert_transform(self.camera_poses[view.name]))
            for view in views
        ]

    def _rotate_camera(self, name: str, rotvec: Array) -> None:
        """rotvec is along the camera's own axes."""
        increment = np.r_[np.zeros(3), rotvec]
        self.camera_poses[name] = apply_right_increment(self.camera_poses[name], increment)

    def _reset_reference(self, view: CameraView, stamp_ns: int) -> None:
        self._references[view.name] = BackgroundReference(view)
        self._matched_stamps_ns[view.name] = stamp_ns

    def _detect_motion(self, views: Sequence[CameraView], stamp_ns: int) -> None:
        """A background that moves for some cameras, and not for another, means that they moved."""
        rotations = {}
        for view in views:
            if view.name not in self._references:
                self._reset_reference(view, stamp_ns)
            rotation = self._references[view.name].estimate_rotation(view, self._min_rotation_rad)
            if rotation is not None:
                rotations[view.name] = rotation
        moved_names = [name for name, rotation in rotations.items() if rotation.any()]
        has_static_camera = len(moved_names) < len(rotations)
        self._moving_names = moved_names if has_static_camera else []
        if has_static_camera:
            self._matched_stamps_ns |= dict.fromkeys(rotations, stamp_ns)
        if not self._moving_names:
            self._motion_start_ns = None
        elif self._motion_start_ns is None:
            self._motion_start_ns = stamp_ns
        elif abs(stamp_ns - self._motion_start_ns) > MAX_OFFSET_NS:
            # By now, even a camera with late stamps would have seen a motion of the scene.
            for view in views:
                if view.name in moved_names:
                    self._rotate_camera(view.name, rotations[view.name])
                    self._reset_reference(view, stamp_ns)
            self._moving_names = []
            self._motion_start_ns = None
            self._verification_delays_ns = [0, *_RETRY_DELAYS_NS]
        for view in views:
            if abs(stamp_ns - self._matched_stamps_ns[view.name]) > _REFERENCE_TIMEOUT_NS:
                # The scene has changed, and may have hidden a motion of the camera.
                self._reset_reference(view, stamp_ns)
                if self.is_verified or self._inconsistency:
                    self._verification_delays_ns = [0, *_RETRY_DELAYS_NS]

    def _is_verification_due(self, view_count: int, stamp_ns: int) -> bool:
        if self._moving_names:
            return False
        if self._verification_stamp_ns is None or view_count > self._verified_view_count:
            return True
        elapsed_ns = abs(stamp_ns - self._verification_stamp_ns)
        return bool(self._verification_delays_ns) and elapsed_ns >= self._verification_delays_ns[0]

    def _verify_extrinsics(self, views: Sequence[CameraView], stamp_ns: int) -> None:
        self._verification_stamp_ns = stamp_ns
        self._verified_view_count = max(self._verified_view_count, len(views))
        del self._verification_delays_ns[:1]
        match_pairs = partial(_match_camera_pairs, views, self._workspace_center)
        if self._worker is None or not self._is_background_unmatched:
            self._apply_matches(match_pairs(), len(views))
        elif self._worker.is_idle:  # a retry, for which no pose waits
            self._retry_views = views
            self._worker.submit_job(match_pairs, 1)

    def _poll_retry(self) -> None:
        """Apply the worker's matches, unless a camera's pose was corrected meanwhile."""
        pairs = None if self._worker is None else self._worker.poll_result()
        if pairs is not None and all(
            np.allclose(view.T_camera_rig @ self.camera_poses[view.name], np.eye(4))
            for view in self._retry_views
        ):
            self._apply_matches(pairs, len(self._retry_views))

    def _apply_matches(self, pairs: Sequence[PairMatches], view_count: int) -> None:
        self._is_background_unmatched = not pairs
        if pairs:
            self.correct_extrinsics(pairs)
        matched_names = {name for pair in pairs for name in pair.names}
        self.is_verified = len(matched_names) == view_count and not self._inconsistency
        if self.is_verified:
            self._verification_delays_ns = []
        elif self._inconsistency:
            self._verification_delays_ns = [_REFERENCE_TIMEOUT_NS]
        logger.info(
            "Background matches by camera pair: %s",
            {pair.names: len(pair.rays[0]) for pair in pairs} or "none",
        )

    def correct_extrinsics(self, pairs: Sequence[PairMatches]) -> None:
        """Rotate the camera that explains the epipolar errors of pairs, if one does."""
        names = sorted({name for pair in pairs for name in pair.names})
        hypotheses = {name: fit_camera_rotations(pairs, [name]) for name in names}
        name, best = min(hypotheses.items(), key=lambda item: item[1].cost)
        angle_rad = float(np.linalg.norm(best.rotvecs[name]))
        error_rad = _compute_median_error(pairs, {})
        is_rotated = (
            angle_rad > max(self._min_rotation_rad, 3 * best.sigma_rad)
            and error_rad > _MIN_ERROR_REDUCTION * best.median_error_rad
        )
        remaining_error_rad = best.median_error_rad if is_rotated else error_rad
        joint = fit_camera_rotations(pairs, names)
        joint_angles_rad = np.linalg.norm(list(joint.rotvecs.values()), axis=1)
        have_several_rotated = (
            remaining_error_rad > _MIN_ERROR_REDUCTION * joint.median_error_rad
            and np.sum(joint_angles_rad > 2 * self._min_rotation_rad) > 1
        )
        self._inconsistency = ""
        if have_several_rotated or remaining_error_rad > np.radians(
            self._options.max_epipolar_error_deg
        ):
            self._inconsistency = (
                f"the cameras {', '.join(names)} disagree by {np.degrees(error_rad):.2f} degrees, "
                "which no rotation of one camera explains: run calibrate rig again"
            )
        elif is_rotated:
            self._rotate_camera(name, best.rotvecs[name] @ self.camera_poses[name][:3, :3])
            # A rotation about the baseline of two cameras looks the same for either of them.
            max_cost = best.cost + _MIN_COST_MARGIN * best.residual_variance
            plausible_names = [each for each in names if hypotheses[each].cost < max_cost]
            self._ambiguous_names = plausible_names if len(plausible_names) > 1 else []
            self.rotation_sigma_rad = angle_rad if self._ambiguous_names else best.sigma_rad
