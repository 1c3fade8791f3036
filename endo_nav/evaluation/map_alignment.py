"""The similarity between two maps of the same tissue: descriptor matches, RANSAC and ICP."""

import logging
from typing import Any

import numpy as np

from endo_nav.geometry.mesh import Mesh
from endo_nav.geometry.transforms import fit_similarity, transform_points
from endo_nav.runtime.arrays import Array, subsample_uniformly
from endo_nav.runtime.libraries import import_open3d
from endo_nav.tracking.atlas import Atlas
from endo_nav.tracking.place_recognition import DESCRIPTOR_SCALE

logger = logging.getLogger(__name__)

_MAX_KEYFRAME_COUNT = 60
_MIN_DESCRIPTOR_COSINE = 0.85
_MIN_INLIER_COUNT = 40
_MIN_INLIER_RATIO = 0.2
_INLIER_DISTANCE_DEPTHS = 0.1
_ICP_DISTANCES_DEPTHS = (0.1, 0.05)
_ICP_POINT_COUNT = 3000


def _make_point_cloud(points: Array) -> Any:
    o3d = import_open3d()
    return o3d.geometry.PointCloud(o3d.utility.Vector3dVector(points.astype(float)))


def _match_landmarks(
    source: Atlas, source_map_id: int, target: Atlas, target_map_id: int
) -> tuple[Array, Array]:
    """Return the (n, 3) positions in each map of landmarks with mutually nearest descriptors."""
    source_indices = source.get_keyframe_indices(source_map_id)
    target_indices = target.get_keyframe_indices(target_map_id)
    source_ids = [np.zeros(0, int)]
    target_ids = [np.zeros(0, int)]
    for index in subsample_uniformly(source_indices, _MAX_KEYFRAME_COUNT):
        scores = target.global_descriptors[target_indices] @ source.global_descriptors[index]
        keyframe = source.keyframes[index]
        other = target.keyframes[target_indices[scores.argmax()]]
        if len(keyframe.descriptors) == 0 or len(other.descriptors) == 0:
            continue
        cosines = keyframe.descriptors.astype(float) @ other.descriptors.T / DESCRIPTOR_SCALE**2
        nearest = cosines.argmax(1)
        is_mutual = cosines.argmax(0)[nearest] == np.arange(len(nearest))
        match_mask = is_mutual & (cosines.max(1) > _MIN_DESCRIPTOR_COSINE)
        source_ids.append(keyframe.descriptor_landmark_ids[match_mask])
        target_ids.append(other.descriptor_landmark_ids[nearest[match_mask]])
    return (
        source.compute_landmark_positions(source.landmarks[np.concatenate(source_ids)]),
        target.compute_landmark_positions(target.landmarks[np.concatenate(target_ids)]),
    )


def align_maps_by_descriptors(
    source: Atlas, source_map_id: int, target: Atlas, target_map_id: int
) -> Array | None:
    """Return the similarity from source to target, or None if too few matches agree on one."""
    o3d = import_open3d()
    source_points, target_points = _match_landmarks(source, source_map_id, target, target_map_id)
    match_count = len(source_points)
    if match_count < _MIN_INLIER_COUNT:
        return None
    median_depth = np.median(target.get_median_depth(target.get_keyframe_indices(target_map_id)))
    max_distance = _INLIER_DISTANCE_DEPTHS * median_depth
    registration = o3d.pipelines.registration
    o3d.utility.random.seed(0)
    result = registration.registration_ransac_based_on_correspondence(
        _make_point_cloud(source_points),
        _make_point_cloud(target_points),
        o3d.utility.Vector2iVector(np.arange(match_count, dtype=np.int32)[:, None].repeat(2, 1)),
        max_distance,
        registration.TransformationEstimationPointToPoint(with_scaling=True),
        ransac_n=4,
        checkers=[registration.CorrespondenceCheckerBasedOnDistance(max_distance)],
        criteria=registration.RANSACConvergenceCriteria(max_iteration=5000),
    )
    errors = transform_points(result.transformation, source_points) - target_points
    inlier_mask = np.linalg.norm(errors, axis=1) < max_distance
    logger.info("Map alignment: %d of %d matches are inliers", inlier_mask.sum(), match_count)
    if inlier_mask.sum() < max(_MIN_INLIER_COUNT, _MIN_INLIER_RATIO * match_count):
        return None
    return fit_similarity(source_points[inlier_mask], target_points[inlier_mask])


def refine_with_icp(similarity: Array, source: Mesh, target: Mesh, median_depth: float) -> Array:
    """Refine the similarity from source to target. median_depth is in the target's units."""
    o3d = import_open3d()
    registration = o3d.pipelines.registration
    source_cloud = _make_point_cloud(subsample_uniformly(source.vertices, _ICP_POINT_COUNT))
    target_cloud = _make_point_cloud(target.vertices)
    for distance_depths in _ICP_DISTANCES_DEPTHS:
        similarity = registration.registration_icp(
            source_cloud,
            target_cloud,
            distance_depths * median_depth,
            similarity,
            registration.TransformationEstimationPointToPoint(with_scaling=True),
            registration.ICPConvergenceCriteria(0, 0, 40),
        ).transformation
    return np.array(similarity)
