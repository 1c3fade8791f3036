"""Proximity of an instrument's tip to the targets and structures that the user marked in the CT."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from endo_nav.config.settings import Settings
from endo_nav.guidance.regions import (
    Region,
    StructureRegion,
    TargetRegion,
    compute_segment_distances,
)
from endo_nav.io.markups import read_markups
from endo_nav.runtime.arrays import Array

_CLOSEST_APPROACH_TOLERANCE_MM = 0.02


@dataclass(frozen=True)
class ProximityAlert:
    region_index: int  # into ProximityMonitor.regions
    label: str
    is_target: bool
    distance_mm: float  # negative inside a structure
    is_stale: bool = False  # the tip has had no CT pose since distance_mm was measured

    @property
    def is_inside(self) -> bool:
        return self.distance_mm < 0

    @property
    def sort_key(self) -> tuple[bool, float]:
        """Structures precede targets; the nearest of each is first."""
        return self.is_target, self.distance_mm


def read_regions(settings: Settings) -> tuple[list[Region], list[str]]:
    """Read settings.structures and settings.targets. Also return a note for each empty segment."""
    regions: list[Region] = []
    notes: list[str] = []
    if settings.structures:
        from endo_nav.io.segmentation import read_structures  # imports SimpleITK

        structures, notes = read_structures(Path(settings.structures))
        regions += [
            StructureRegion(item.label, item.mask, item.voxel_axes_mm, item.origin_mm)
            for item in structures
        ]
    if settings.targets:
        markups = read_markups(Path(settings.targets))
        regions += [TargetRegion(markup.label, markup.points) for markup in markups]
    return regions, notes


def find_closest_approach(region: Region, tips_mm: Array) -> tuple[int, float]:
    """Return the index of the row of tips_mm (n, 3) that is nearest `region`, and its distance.

    Branch and bound: a distance is 1-Lipschitz, so one evaluation gives a bound for every row.
    """
    indices = np.arange(len(tips_mm))
    lower_bounds_mm = np.full(len(tips_mm), -np.inf)
    best_index, best_distance_mm = 0, np.inf
    while len(indices):
        index = int(indices[lower_bounds_mm.argmin()])
        distance_mm = region.compute_signed_distance_mm(tips_mm[index])
        if distance_mm < best_distance_mm:
            best_index, best_distance_mm = index, distance_mm
        separations_mm = np.linalg.norm(tips_mm[indices] - tips_mm[index], axis=1)
        lower_bounds_mm = np.maximum(lower_bounds_mm, distance_mm - separations_mm)
        candidate_mask = lower_bounds_mm < best_distance_mm - _CLOSEST_APPROACH_TOLERANCE_MM
        indices = indices[candidate_mask]
        lower_bounds_mm = lower_bounds_mm[candidate_mask]
    return best_index, best_distance_mm


class ProximityMonitor:
    """Stateless. GuidanceMonitor keeps each instrument's alerts from one frame to the next."""

    def __init__(self, settings: Settings, regions: Sequence[Region] | None = None) -> None:
        """`regions` defaults to the files that `settings` names."""
        self.options = settings.guidance
        self._warn_within_mm = settings.warn_within_mm
        regions, self.notes = read_regions(settings) if regions is None else (regions, [])
        self._structures = [region for region in regions if isinstance(region, StructureRegion)]
        targets = [region for region in regions if isinstance(region, TargetRegion)]
        self.regions: list[Region] = [*self._structures, *targets]
        # There may be thousands of targets, so their segments are measured in one operation.
        self._segments = np.concatenate([np.zeros((0, 2, 3)), *(t.segments for t in targets)])
        self._segment_offsets = np.cumsum([0, *(len(t.segments) for t in targets)])[:-1]

    def measure_regions_mm(self, tip_mm: Array) -> tuple[float, ...]:
        """Return the signed distance from tip_mm (3,), in LPS, to each of `regions`."""
        distances_mm = [region.compute_signed_distance_mm(tip_mm) for region in self._structures]
        if len(self._segments):
            segment_distances_mm = compute_segment_distances(tip_mm, self._segments)
            distances_mm += np.minimum.reduceat(
                segment_distances_mm, self._segment_offsets
            ).tolist()
        return tuple(distances_mm)

    def compute_distances_mm(self, tip_mm: Array) -> list[tuple[str, float]]:
        """Return the label and signed distance of each region, nearest first."""
        labels = (region.label for region in self.regions)
        pairs = zip(labels, self.measure_regions_mm(tip_mm), strict=True)
        return sorted(pairs, key=lambda pair: pair[1])

    def select_alerts(
        self,
        distances_mm: Sequence[float],
        predicted_tre_mm: float,
        active_alerts: Sequence[ProximityAlert] = (),
    ) -> tuple[ProximityAlert, ...]:
        """Return an alert for each region within warn_within_mm plus the protection level.

        The limit of a region in active_alerts is longer by hysteresis_mm.
        """
        onset_mm = self._warn_within_mm + self.options.sigma_multiplier * predicted_tre_mm
        release_mm = onset_mm + self.options.hysteresis_mm
        active_indices = {alert.region_index for alert in active_alerts}
        alerts = [
            ProximityAlert(index, region.label, region.is_target, distances_mm[index])
            for index, region in enumerate(self.regions)
            if distances_mm[index] < (release_mm if index in active_indices else onset_mm)
        ]
        return tuple(sorted(alerts, key=lambda alert: alert.sort_key))
