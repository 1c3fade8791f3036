"""Search by projection: align each landmark's patch from its host keyframe to an image.

The patch is warped by the homography of the landmark's tangent plane. An affine warp would bias
every match on a slanted wall in the same direction, and shrink the map as the scope advances. The
template always comes from the host, so a feature track cannot drift.
"""

from typing import Self

import numpy as np

from endo_nav.config.options.tracking import DEFAULT_TRACKING_OPTIONS, TrackingOptions
from endo_nav.geometry.camera import PinholeCamera
from endo_nav.geometry.lens import compute_correction_jacobian, correct_point, distort_point
from endo_nav.geometry.transforms import invert_transform
from endo_nav.runtime.arrays import Array
from endo_nav.runtime.jit import jit_nogil, jit_with_gil
from endo_nav.tracking.atlas import OBSERVATION, Atlas
from endo_nav.tracking.patch_alignment import (
    OUT_OF_VIEW,
    align_patch,
    allocate_workspace,
    make_search_planes,
    prefetch_template,
    warp_template,
)

_MIN_DEPTH_RATIO = 0.1  # Of a landmark's depth in the camera to its depth in the host.
_IMAGE_MARGIN_PX = 2
# The limits of a patch's affine warp, beyond which bilinear resampling aliases or blurs it.
_MAX_SCALE_RATIO = 2.0
_MAX_ANISOTROPY = 3.2  # r + 1 / r, where r is the ratio of the warp's singular values.


@jit_nogil
def _align_landmark_patches(
    band_pass_images: Array,
    keyframe_states: Array,
    landmarks: Array,
    T_camera_map: Array,
    intrinsics: tuple[float, float, float],
    lens: Array,
    search_planes: Array,
) -> tuple[Array, Array]:
    """Return (n, 5) align_patch results in search_planes and (n,) correlations for n landmarks.

    A landmark gets OUT_OF_VIEW if it projects outside the image, or if its affine warp exceeds the
    limits.
    """
    focal, cx, cy = intrinsics
    results = np.zeros((len(landmarks), 5))
    correlations = np.full(len(landmarks), OUT_OF_VIEW)
    workspace = allocate_workspace()
    T = np.empty((3, 4))  # T_camera_host.
    host = -1
    host_image = band_pass_images[0]
    max_coordinate = band_pass_images.shape[1] - 1 - _IMAGE_MARGIN_PX
    for n in range(len(landmarks)):
        landmark = landmarks[n]
        if landmark.host != host:
            host = landmark.host
            host_image = band_pass_images[host]
            for row in range(3):
                for column in range(4):
                    T[row, column] = 0
                    for k in range(4):
                        T[row, column] += (
                            T_camera_map[row, k] * keyframe_states[host].pose[k, column]
                        )

        # Project, with lengths in units of the landmark's depth in the host.
        host_lens = keyframe_states[host].lens
        host_image_x = np.float64(landmark.ray[0])
        host_image_y = np.float64(landmark.ray[1])
        host_x, host_y = correct_point(host_image_x, host_image_y, host_lens)
        inverse_depth = np.exp(-landmark.log_depth)
        tx = T[0, 3] * inverse_depth
        ty = T[1, 3] * inverse_depth
        tz = T[2, 3] * inverse_depth
        z = T[2, 0] * host_x + T[2, 1] * host_y + T[2, 2] + tz
        x = (T[0, 0] * host_x + T[0, 1] * host_y + T[0, 2] + tx) / z
        y = (T[1, 0] * host_x + T[1, 1] * host_y + T[1, 2] + ty) / z
        image_x, image_y = distort_point(x, y, lens)
        u = focal * image_x + cx
        v = focal * image_y + cy
        if not (
            z > _MIN_DEPTH_RATIO
            and _IMAGE_MARGIN_PX < u < max_coordinate
            and _IMAGE_MARGIN_PX < v < max_coordinate
        ):
            continue

        host_focal, host_cx, host_cy = keyframe_states[host].intrinsics
        host_u = host_focal * host_image_x + host_cx
        host_v = host_focal * host_image_y + host_cy
        prefetch_template(host_image, host_u, host_v)

        # The motion of the point on its tangent plane, for each axis of the host image.
        h00, h01, h10, h11 = compute_correction_jacobian(host_image_x, host_image_y, host_lens)
        dx0 = T[0, 0] * h00 + T[0, 1] * h10 - tx * landmark.slope[0]
        dy0 = T[1, 0] * h00 + T[1, 1] * h10 - ty * landmark.slope[0]
        dz0 = T[2, 0] * h00 + T[2, 1] * h10 - tz * landmark.slope[0]
        dx1 = T[0, 0] * h01 + T[0, 1] * h11 - tx * landmark.slope[1]
        dy1 = T[1, 0] * h01 + T[1, 1] * h11 - ty * landmark.slope[1]
        dz1 = T[2, 0] * h01 + T[2, 1] * h11 - tz * landmark.slope[1]

        # A: the Jacobian of (u, v) with respect to the host pixel.
        c00, c01, c10, c11 = compute_correction_jacobian(image_x, image_y, lens)
        scale = focal / (host_focal * z * (c00 * c11 - c01 * c10))
        a00 = scale * (c11 * (dx0 - x * dz0) - c01 * (dy0 - y * dz0))
        a01 = scale * (c11 * (dx1 - x * dz1) - c01 * (dy1 - y * dz1))
        a10 = scale * (c00 * (dy0 - y * dz0) - c10 * (dx0 - x * dz0))
        a11 = scale * (c00 * (dy1 - y * dz1) - c10 * (dx1 - x * dz1))
        determinant = a00 * a11 - a01 * a10
        if not (
            _MAX_SCALE_RATIO**-2 < determinant < _MAX_SCALE_RATIO**2
            and a00**2 + a01**2 + a10**2 + a11**2 < _MAX_ANISOTROPY * determinant
        ):
            continue
        inverse_warp = (
            a11 / determinant,
            -a01 / determinant,
            -a10 / determinant,
            a00 / determinant,
            (dz0 * a11 - dz1 * a10) / (determinant * z * host_focal),
            (dz1 * a00 - dz0 * a01) / (determinant * z * host_focal),
        )
        warp_template(host_image, host_u, host_v, inverse_warp, workspace)
        correlations[n] = align_patch(search_planes, u, v, workspace, results[n])
    return results, correlations


class PatchMatcher:
    """Searches one (size, size) int8 band-pass image for landmarks."""

    def __init__(
        self,
        image: Array,
        camera: PinholeCamera,
        lens: Array,
        options: TrackingOptions = DEFAULT_TRACKING_OPTIONS,
    ) -> None:
        self.camera = camera
        self.lens = lens  # The tracker replaces it when it detects a change.
        self._options = options
        self._search_planes = make_search_planes(image)

    @classmethod
    def from_keyframe(cls, atlas: Atlas, keyframe_index: int, options: TrackingOptions) -> Self:
        camera = atlas.get_camera(keyframe_index)
        lens = atlas.keyframe_states["lens"][keyframe_index].copy()
        return cls(atlas.band_pass_images[keyframe_index], camera, lens, options)

    def search_by_projection(
        self, atlas: Atlas, landmark_ids: Array, T_map_camera: Array
    ) -> tuple[Array, Array]:
        """Return OBSERVATION records of the landmarks that match, and each landmark's correlation.

        A match lies within a few pixels of the landmark's projection at T_map_camera.
        """
        options = self._options
        results, correlations = _align_landmark_patches(
            atlas.band_pass_images,
            atlas.keyframe_states,
            atlas.landmarks.take(landmark_ids),
            invert_transform(T_map_camera),
            self.camera.intrinsics,
            self.lens,
            self._search_planes,
        )
        observations = _convert_matches(
            landmark_ids,
            results,
            correlations > options.min_patch_correlation,
            options.patch_covariance_factor,
            options.min_observation_sigma_px**2,
            self.camera.intrinsics,
        )
        return observations, correlations


@jit_with_gil
def _convert_matches(
    landmark_ids: Array,
    results: Array,
    match_mask: Array,
    covariance_factor: float,
    added_variance_px2: float,
    intrinsics: tuple[float, float, float],
) -> Array:
    """Convert the masked rows of (n, 5) align_patch results to OBSERVATION records."""
    focal, cx, cy = intrinsics
    indices = np.flatnonzero(match_mask)
    observations = np.empty(len(indices), OBSERVATION)
    for n, index in enumerate(indices):
        observation = observations[n]
        observation["landmark"] = landmark_ids[index]
        observation["ray"][0] = (results[index, 0] - cx) / focal
        observation["ray"][1] = (results[index, 1] - cy) / focal
        for k in range(3):
            added_px2 = added_variance_px2 * (k != 1)
            observation["covariance"][k] = (
                covariance_factor * results[index, 2 + k] + added_px2
            ) / focal**2
    return observations


def make_observations(
    landmark_ids: Array, pixels: Array, variance_px2: float, camera: PinholeCamera
) -> Array:
    """Convert (n, 2) pixels with an isotropic variance to OBSERVATION records."""
    results = np.zeros((len(pixels), 5))
    results[:, :2] = pixels
    match_mask = np.ones(len(pixels), bool)
    return _convert_matches(landmark_ids, results, match_mask, 0.0, variance_px2, camera.intrinsics)
