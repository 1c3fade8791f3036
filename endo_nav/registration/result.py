"""The result of a registration, its error model and its JSON form."""

import json
from dataclasses import dataclass, field
from enum import StrEnum
from pathlib import Path
from typing import Any

import numpy as np

from endo_nav.geometry.transforms import get_scale, make_similarity, remove_scale, transform_points
from endo_nav.io.files import read_small_file
from endo_nav.registration.deformation import Deformation, compute_displacement_jacobians
from endo_nav.runtime.arrays import Array
from endo_nav.runtime.errors import InputError

FORMAT_VERSION = 1
REGISTRATION_FILE = "registration.json"
_UNCERTAINTY_KEYS = ("centre_mm", "covariance", "floor_mm", "target", "bends", "growth")
_DEVIATION_SMOOTHING_MM2 = 9.0


class RegistrationState(StrEnum):
    REGISTERED = "registered"
    AMBIGUOUS = "ambiguous"
    FAILED = "failed"


Verdict = RegistrationState  # the released name


@dataclass(frozen=True)
class Registration:
    """A map-to-CT similarity with its error model. similarity is None unless state is REGISTERED.

    The field names are released and stored. The properties give their standard names.
    """

    state: RegistrationState
    reason: str = ""
    map_id: int = 0
    revision: int = 0
    similarity: Array | None = None  # (4, 4), from map units to CT metres
    centre_mm: Array = field(default_factory=lambda: np.zeros(3))
    # About center_mm: translation in mm, rotation in radians, log scale.
    covariance: Array = field(default_factory=lambda: np.zeros((7, 7)))
    floor_mm: float = 0.0
    target: Array = field(default_factory=lambda: np.zeros(3))
    details: dict[str, Any] = field(default_factory=dict)
    bends: Array = field(default_factory=lambda: np.zeros((0, 4)))
    growth: float = 0.0
    deformation: Deformation | None = None  # Of a whole map: corrects its drift after similarity.

    @property
    def map_revision(self) -> int:
        """The map's Atlas.revision at the time of the registration."""
        return self.revision

    @property
    def center_mm(self) -> Array:
        """The centroid of the aligned map points, in LPS mm."""
        return self.centre_mm

    @property
    def noise_floor_mm(self) -> float:
        """The part of the error that no similarity removes."""
        return self.floor_mm

    @property
    def look_at_point(self) -> Array:
        """The map point that was last on the optical axis."""
        return self.target

    @property
    def local_deviations_mm(self) -> Array:
        """(n, 4): CT positions, and the displacement that a local registration gives each."""
        return self.bends

    @property
    def error_growth_per_mm(self) -> float:
        """For a local registration, the error added per mm of distance from look_at_point."""
        return self.growth

    @property
    def surface_offset_mm(self) -> float:
        """The mucosa's uniform swelling since the CT; negative after decongestion."""
        return float(self.details.get("surface_offset_mm", 0.0))

    def transform_poses_to_ct(self, poses: Array) -> Array:
        """Convert (..., 4, 4) T_map_camera to T_ct_camera, in metres."""
        return remove_scale(self.similarity @ poses)

    def transform_points_to_ct(self, points: Array) -> Array:
        """Convert (n, 3) map points to CT metres, with the deformation if there is one."""
        assert self.similarity is not None
        points = transform_points(self.similarity, points)
        if self.deformation is None:
            return points
        return 0.001 * self.deformation.displace_points(1000 * points)

    def predict_tre_mm(self, point: Array) -> float:
        """Return the RMS error of similarity alone at a (3,) point in map units."""
        assert self.similarity is not None
        lever_arm_mm = 1000 * transform_points(self.similarity, point) - self.center_mm
        J = compute_displacement_jacobians(lever_arm_mm)
        distance_mm = 1000 * np.linalg.norm(self.similarity[:3, :3] @ (point - self.look_at_point))
        variance_mm2 = (
            np.trace(J @ self.covariance @ J.T)
            + self.noise_floor_mm**2
            + self._interpolate_deviation_variance(lever_arm_mm)
            + (self.error_growth_per_mm * distance_mm) ** 2
        )
        return float(np.sqrt(variance_mm2))

    def _interpolate_deviation_variance(self, lever_arm_mm: Array) -> float:
        """Interpolate the squared local deviations by inverse distance weighting."""
        deviations_mm = self.local_deviations_mm
        if len(deviations_mm) == 0:
            return 0.0
        offsets_mm = deviations_mm[:, :3] - lever_arm_mm - self.center_mm
        weights = 1 / (np.sum(offsets_mm**2, axis=1) + _DEVIATION_SMOOTHING_MM2) ** 2
        return float(weights @ deviations_mm[:, 3] ** 2 / weights.sum())

    def to_dict(self) -> dict[str, Any]:
        """Return the content of registration.json and of the registration topic."""
        header = {
            "format": FORMAT_VERSION,
            "state": str(self.state),
            "reason": self.reason,
            "map": self.map_id,
            "revision": self.revision,
        }
        if self.similarity is None:
            empty = dict.fromkeys(("T_ct_map", "scale", "predicted_tre_mm"))
            return header | empty | {"details": self.details}
        return header | {
            "T_ct_map": remove_scale(self.similarity).tolist(),
            "scale": float(get_scale(self.similarity)),
            "predicted_tre_mm": round(self.predict_tre_mm(self.look_at_point), 3),
            "uncertainty": {
                key: np.asarray(getattr(self, key)).tolist() for key in _UNCERTAINTY_KEYS
            },
            "deformation": self.deformation and self.deformation.to_dict(),
            "details": self.details,
        }

    @staticmethod
    def from_dict(content: dict[str, Any]) -> "Registration":
        state = RegistrationState(content["state"])
        header = state, content["reason"], content["map"], content["revision"]
        if content["T_ct_map"] is None:
            return Registration(*header, details=content["details"])
        uncertainty = content["uncertainty"]
        deformation = content.get("deformation")
        return Registration(
            *header,
            similarity=make_similarity(np.array(content["T_ct_map"]), content["scale"]),
            centre_mm=np.array(uncertainty["centre_mm"]),
            covariance=np.array(uncertainty["covariance"]),
            floor_mm=uncertainty["floor_mm"],
            target=np.array(uncertainty["target"]),
            details=content["details"],
            bends=np.reshape(uncertainty["bends"], (-1, 4)),
            growth=uncertainty["growth"],
            deformation=Deformation.from_dict(deformation) if deformation else None,
        )

    # Released names.
    in_ct = transform_poses_to_ct
    error_mm = predict_tre_mm
    fields = to_dict


def read_registration(run_directory: Path) -> Registration | None:
    """Return the registration of a run, or None if it has no registration file."""
    path = run_directory / REGISTRATION_FILE
    if not path.exists():
        return None
    try:
        content = json.loads(read_small_file(path))
        if content["format"] != FORMAT_VERSION:
            raise InputError(
                f"{path} has registration format {content['format']}, "
                f"and this release reads format {FORMAT_VERSION}"
            )
        return Registration.from_dict(content)
    except (ValueError, KeyError, TypeError) as error:
        raise InputError(f"{path} is damaged: register the run again") from error
