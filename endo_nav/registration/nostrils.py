"""Nostril detection in a binary head volume with LPS axes."""

from itertools import product

import numpy as np
from scipy import ndimage

from endo_nav.geometry.voxel_grid import VoxelGrid
from endo_nav.runtime.arrays import Array

# Anatomical bounds. Congestion can close a passage in the CT, so a short one is accepted when
# there is no long one.
_LONG_PASSAGE_MM = 15.0
_SHORT_PASSAGE_MM = 8.0
_MIN_VESTIBULE_MM = 4.0  # the other side may be closed at the nasal valve
_MIN_NOSTRIL_AREA_MM2 = 12.0
_LATERAL_SEPARATION_RANGE_MM = (4.0, 30.0)
_MAX_VERTICAL_SEPARATION_MM = 15.0


def _find_coronal_holes(tissue_mask: Array) -> Array:
    """Return the mask of air that is enclosed by tissue within its coronal plane."""
    in_plane_connectivity = np.zeros((3, 3, 3), bool)
    in_plane_connectivity[:, 1, 1] = True
    in_plane_connectivity[1, 1] = True
    labels, label_count = ndimage.label(~tissue_mask, in_plane_connectivity)
    is_hole = np.arange(label_count + 1) > 0
    is_hole[labels[[0, -1]]] = False
    is_hole[labels[:, :, [0, -1]]] = False
    return np.asarray(is_hole[labels])


def _find_nostrils_in_plane(
    tissue: VoxelGrid, plane_index: int, passage_mask: Array
) -> dict[str, Array]:
    """Return the centroids of the plane's two largest passages, if they are side by side."""
    labels, label_count = ndimage.label(passage_mask, np.ones((3, 3)))
    areas_mm2 = np.bincount(labels.ravel())[1:] * tissue.spacing**2
    if label_count < 2 or np.sort(areas_mm2)[-2] < _MIN_NOSTRIL_AREA_MM2:
        return {}
    largest_labels = 1 + np.argsort(areas_mm2)[-2:]
    right, left = sorted(ndimage.center_of_mass(labels > 0, labels, largest_labels))
    lateral_mm, vertical_mm = np.abs(np.subtract(left, right)) * tissue.spacing
    min_lateral_mm, max_lateral_mm = _LATERAL_SEPARATION_RANGE_MM
    if not min_lateral_mm < lateral_mm < max_lateral_mm:
        return {}
    if vertical_mm >= _MAX_VERTICAL_SEPARATION_MM:
        return {}
    return {
        side: tissue.convert_indices_to_points(np.array([x, plane_index, z]))
        for side, (x, z) in (("right", right), ("left", left))
    }


def _remove_roof(passage_mask: Array) -> Array:
    """Return a plane's passages without their upper third, where a thin septum lets them merge."""
    labels = ndimage.label(passage_mask, np.ones((3, 3)))[0]
    roof_starts = [
        rows.stop - (rows.stop - rows.start) // 3 for _, rows in ndimage.find_objects(labels)
    ]
    return np.asarray(np.arange(labels.shape[1]) < np.array([0, *roof_starts])[labels])


def _find_open_air(tissue_mask: Array, plane_index: int) -> Array:
    """Return the plane's air that connects to the outside without passing behind the plane.

    That excludes the frontal and maxillary sinuses, which drain posteriorly.
    """
    # The scan's upper end or the removal of the face may cut the frontal sinuses open.
    air_mask = ~tissue_mask[:, : plane_index + 1]
    air_mask[..., -air_mask.shape[2] // 6 :] = False
    labels = ndimage.label(air_mask, np.ones((3, 3, 3)))[0]
    outside_label = 1 + np.bincount(labels[:, 0].ravel(), minlength=2)[1:].argmax()
    return np.asarray(labels[:, -1] == outside_label)


def find_nostrils(tissue: VoxelGrid) -> dict[str, Array]:
    """Return the LPS position in mm of the "right" and the "left" nostril, or an empty dict.

    They are the most anterior two adjacent air passages that extend posteriorly.
    """
    labels = ndimage.label(_find_coronal_holes(tissue.values), np.ones((3, 3, 3)))[0]
    extents = [box[1].stop - box[1].start for box in ndimage.find_objects(labels)]
    passage_lengths_mm = np.array([0, *extents]) * tissue.spacing
    # The first passes require open nostrils; packing or a face mask can close them.
    for requires_opening, min_length_mm in product(
        (True, False), (_LONG_PASSAGE_MM, _SHORT_PASSAGE_MM)
    ):
        for plane_index in range(labels.shape[1]):
            lengths_mm = passage_lengths_mm[labels[:, plane_index]]
            if requires_opening and lengths_mm.max() >= min_length_mm:
                lengths_mm *= _find_open_air(tissue.values, plane_index)
            if lengths_mm.max() < min_length_mm:
                continue
            passage_mask = lengths_mm > _MIN_VESTIBULE_MM
            for mask in (passage_mask, _remove_roof(passage_mask)):
                if nostrils := _find_nostrils_in_plane(tissue, plane_index, mask):
                    return nostrils
    return {}
