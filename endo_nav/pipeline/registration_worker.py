"""When to register, and the operator's commands: register, clear, aim at a fiducial, check."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from threading import RLock
from typing import Any

import numpy as np

from endo_nav.config.settings import Settings
from endo_nav.geometry.frames import SECOND_NS
from endo_nav.geometry.transforms import transform_points
from endo_nav.guidance.integrity import select_map_registration
from endo_nav.io.markups import Markup, read_fiducials
from endo_nav.mapping.snapshot import MapSnapshot, take_snapshot
from endo_nav.pipeline.registration_source import CLEARED_REGISTRATION, OperatorInput
from endo_nav.registration.airway import Airway, load_airway
from endo_nav.registration.fiducials import estimate_fiducial_position
from endo_nav.registration.registrar import Registrar
from endo_nav.registration.result import Registration
from endo_nav.runtime.arrays import Array
from endo_nav.runtime.errors import EndoNavError
from endo_nav.runtime.workers import BackgroundWorker, FixedDelayScheduler, Scheduler
from endo_nav.tracking.atlas import Atlas
from endo_nav.tracking.estimate import Estimate

logger = logging.getLogger(__name__)

_POLL_INTERVAL_RATIO = 0.25  # Of registration_interval_s, while waiting for enough map to search.

# A registration, with the `request_count` of the operator input that it was computed from.
type _JobResult = tuple[Registration, int]


def create_registrar(
    airway: Airway, settings: Settings, fiducials: Sequence[Markup] | None = None
) -> Registrar:
    """`fiducials` replaces those of the `landmarks` setting."""
    if fiducials is None:
        fiducials = read_fiducials(Path(settings.landmarks)) if settings.landmarks else ()
    return Registrar(
        airway, settings.viewing_angle, settings.side, fiducials, settings.registration
    )


def create_registration_worker(
    ct: Path,
    settings: Settings,
    scheduler: Scheduler | None = None,
    fiducials: Sequence[Markup] | None = None,
) -> "RegistrationWorker":
    airway = load_airway(ct, settings.registration, settings.ct_series)
    return RegistrationWorker(airway, settings, scheduler, fiducials)


class RegistrationWorker:
    """A `RegistrationSource` that runs the registrar in this process.

    One thread drives it, with `run_deferred_jobs` or `process_snapshot`. The operator's commands
    may come from any thread: they only replace `operator_input`, which the next job reads.
    """

    def __init__(
        self,
        airway: Airway,
        settings: Settings,
        scheduler: Scheduler | None = None,
        fiducials: Sequence[Markup] | None = None,
    ) -> None:
        self.airway = airway
        self.operator_input = OperatorInput()
        self._options = settings.scheduling
        self._registrar = create_registrar(airway, settings, fiducials)
        self._worker: BackgroundWorker[_JobResult] = (
            scheduler or FixedDelayScheduler()
        ).create_worker("registration", niceness=12)
        self._lock = RLock()
        self._registration: Registration | None = None
        self._snapshot: MapSnapshot | None = None
        self._applied_request_count = 0
        self._last_job_stamp_ns = 0

    @property
    def fiducial_count(self) -> int:
        return len(self._registrar.fiducials)

    def get_registration(self) -> Registration | None:
        return self._registration

    def process_snapshot(self, snapshot: MapSnapshot, look_at_point: Array | None) -> Registration:
        """Update the registration on the calling thread. `look_at_point` is in map units."""
        job_result = self._update_registration(snapshot, look_at_point, self.operator_input)
        self._apply_job_result(job_result)
        return self._registration or job_result[0]

    def run_deferred_jobs(self, atlas: Atlas, map_id: int, estimate: Estimate) -> None:
        """Collect the last job's result, and start another if one is due."""
        if (job_result := self._worker.poll_result()) is not None:
            self._apply_job_result(job_result)
        options = self._options
        registration = self._registration
        is_registered = select_map_registration(registration, map_id) is not None
        elapsed_s = abs(estimate.stamp_ns - self._last_job_stamp_ns) / SECOND_NS
        interval_s = options.registration_interval_s * (
            1 if is_registered else _POLL_INTERVAL_RATIO
        )
        is_outdated = registration is not None and registration.map_revision != atlas.revision
        if not (
            (elapsed_s >= interval_s or is_outdated) and self._worker.is_idle and atlas.keyframes
        ):
            return
        self._last_job_stamp_ns = estimate.stamp_ns
        look_at_point = estimate.target if estimate.map_id == map_id else None
        operator_input = self.operator_input
        get_snapshot = cache(partial(take_snapshot, atlas, map_id))
        delay_frames = options.registration_update_delay_frames
        if operator_input.request_count != self._applied_request_count or (
            not is_registered and self._registrar.is_search_required(get_snapshot())
        ):
            delay_frames = options.registration_search_delay_frames
        self._worker.submit_job(
            lambda: self._update_registration(get_snapshot(), look_at_point, operator_input),
            delay_frames,
        )

    def finish_registration(self, snapshot: MapSnapshot) -> tuple[Registration, Airway]:
        self._worker.wait_for_result()
        return self.register_final_map(snapshot), self.airway

    def register_final_map(
        self,
        snapshot: MapSnapshot,
        initial_guess: Registration | None = None,
        region_mm: Array | None = None,
    ) -> Registration:
        """Fit one similarity to the whole map, and a local one for `details`.

        `initial_guess` replaces this worker's last registration. `region_mm` holds the LPS centre
        and the radius of the local fit; the default is the region last in view.
        """
        operator_input = self.operator_input
        self._apply_operator_input(snapshot, operator_input, initial_guess)
        details: dict[str, Any] = {}
        if operator_input.is_cleared:
            registration = CLEARED_REGISTRATION
        else:
            registration = self._registrar.register_final_map(snapshot)
        if registration.similarity is not None:
            region = () if region_mm is None else (region_mm[:3], region_mm[3])
            details["local"] = self._registrar.register_region(snapshot, *region).to_dict()
        details["ct_notes"] = self.airway.notes
        logger.info("Final registration: state=%s %s", registration.state, registration.reason)
        self._registration = replace(registration, details=registration.details | details)
        return self._registration

    def request_registration(self) -> str:
        """Undo `clear_registration`, and start a global search with the next snapshot."""
        self._record_command(is_cleared=False)
        return "searching again; the result comes on endo_nav/registration"

    def clear_registration(self) -> str:
        """Invalidate the registration and the fiducial observations until it is requested."""
        self._record_command(is_cleared=True, fiducial_view_poses=())
        return "cleared until endo_nav/register is called"

    def add_fiducial_observation(self, T_map_camera: Array | None) -> str:
        """Take the centre of the view as the next fiducial. After the last one, start over."""
        snapshot, _ = self._locate_view_center(T_map_camera)
        with self._lock:
            poses = self.operator_input.fiducial_view_poses
            if len(poses) >= self.fiducial_count or self.operator_input.map_id != snapshot.map_id:
                poses = ()
            self._record_command(
                is_cleared=False, fiducial_view_poses=(*poses, T_map_camera), map_id=snapshot.map_id
            )
        label = self._registrar.fiducials[len(poses)].label
        return f"taken as {label} ({len(poses) + 1} of {self.fiducial_count})"

    def check_registration(self, T_map_camera: Array | None) -> str:
        """Describe the distance from the centre of the view to the nearest fiducial."""
        snapshot, point = self._locate_view_center(T_map_camera)
        registration = self._registration
        if (
            registration is None
            or registration.similarity is None
            or registration.map_id != snapshot.map_id
        ):
            raise EndoNavError("the map is not registered")
        point_mm = 1000 * transform_points(registration.similarity, point)
        error_mm, label = min(
            (float(np.linalg.norm(point_mm - fiducial.points[0])), fiducial.label)
            for fiducial in self._registrar.fiducials
        )
        return (
            f"the view's centre is {error_mm:.1f} mm from {label}; "
            f"the predicted error there is {registration.predict_tre_mm(point):.1f} mm"
        )

    def restore_operator_input(self, operator_input: OperatorInput) -> None:
        """Adopt the commands that another worker received, unless this one has later ones."""
        with self._lock:
            if operator_input.request_count > self.operator_input.request_count:
                self.operator_input = operator_input
                if operator_input.is_cleared:
                    self._registration = CLEARED_REGISTRATION

    def close(self) -> None:
        self._worker.close()

    def _record_command(self, **changes: Any) -> None:
        with self._lock:
            request_count = self.operator_input.request_count + 1
            self.restore_operator_input(
                replace(self.operator_input, request_count=request_count, **changes)
            )
            logger.info(
                "Operator command: is_cleared=%s, fiducial_observation_count=%d",
                self.operator_input.is_cleared,
                len(self.operator_input.fiducial_view_poses),
            )

    def _locate_view_center(self, T_map_camera: Array | None) -> tuple[MapSnapshot, Array]:
        """Return the latest snapshot and the point at the centre of the view, in map units."""
        snapshot = self._snapshot
        if not self.fiducial_count:
            raise EndoNavError("no landmarks were given: set 'landmarks' to a markups file")
        if T_map_camera is None or snapshot is None:
            raise EndoNavError("the scope is not being tracked in the main map")
        point = estimate_fiducial_position(snapshot, T_map_camera)
        if point is None:
            raise EndoNavError(
                "the tissue in the centre of the view is not mapped yet: "
                "move the scope a little from side to side"
            )
        return snapshot, point

    def _apply_operator_input(
        self,
        snapshot: MapSnapshot,
        operator_input: OperatorInput,
        initial_guess: Registration | None = None,
    ) -> None:
        registrar = self._registrar
        if operator_input.request_count != self._applied_request_count:
            self._applied_request_count = operator_input.request_count
            registrar.reset_state()
        if initial_guess is not None:
            registrar.last_registration = initial_guess
        registrar.select_map(snapshot.map_id)
        is_same_map = operator_input.map_id == snapshot.map_id
        registrar.fiducial_view_poses = list(
            operator_input.fiducial_view_poses if is_same_map else ()
        )

    def _update_registration(
        self, snapshot: MapSnapshot, look_at_point: Array | None, operator_input: OperatorInput
    ) -> _JobResult:
        self._snapshot = snapshot
        self._apply_operator_input(snapshot, operator_input)
        if operator_input.is_cleared:
            return CLEARED_REGISTRATION, operator_input.request_count
        registration = self._registrar.update_registration(snapshot, look_at_point)
        return registration, operator_input.request_count

    def _apply_job_result(self, job_result: _JobResult) -> None:
        """A result is discarded if a command arrived while it was computed."""
        registration, request_count = job_result
        with self._lock:
            if request_count == self.operator_input.request_count:
                self._registration = registration
