"""Degradations of a rendered video and of its calibration, as an operating room causes them."""

from dataclasses import dataclass, replace

import cv2
import numpy as np

from endo_nav.geometry.camera import CameraCalibration, make_pixel_grid
from endo_nav.runtime.arrays import Array

# These last for the whole video.
PERSISTENT_KINDS = (
    "focal", "distortion", "shift", "defocus",
    "rolling_shutter", "pulsation", "noise", "compression",
)  # fmt: skip
# These ramp in once and then stay.
STEP_KINDS = ("zoom", "roll", "exposure")
# These hide the tissue for an interval; its frames do not count as clear.
OCCLUDING_KINDS = ("blood", "instrument", "fog", "smoke", "droplets", "motion_blur")
_SCENE_KINDS = ("pulsation", "rolling_shutter", *OCCLUDING_KINDS)
_RAMP_FRAME_COUNT = 10


@dataclass(frozen=True)
class Degradation:
    kind: str
    strength: (
        float  # 0 to 1; its sign gives the direction of a zoom, roll, exposure or focal error.
    )
    start_frame: int = 0
    stop_frame: int = 2**31

    def get_ramp(self, frame_index: int) -> float:
        """Return how much of the strength applies to a frame, from 0 to 1."""
        if self.kind in PERSISTENT_KINDS:
            return 1.0
        is_active = frame_index < self.stop_frame
        return is_active * float(
            np.clip((frame_index - self.start_frame) / _RAMP_FRAME_COUNT, 0, 1)
        )


def sample_degradations(rng: np.random.Generator, frame_count: int) -> list[Degradation]:
    """Return one to three degradations of different kinds, at random strengths and times."""
    degradations = []
    kinds = (*PERSISTENT_KINDS, *STEP_KINDS, *OCCLUDING_KINDS)
    for kind in rng.choice(kinds, rng.integers(1, 4), replace=False).tolist():
        start_frame = int(rng.uniform(0.3, 0.75) * frame_count)
        stop_frame = start_frame + int(rng.integers(20, 50)) if kind in OCCLUDING_KINDS else 2**31
        strength = rng.uniform(0.2, 1) * rng.choice([-1, 1])
        degradations.append(Degradation(kind, float(strength), start_frame, stop_frame))
    return degradations


class VideoDegrader:
    """Applies degradations to the images of one video, whose true calibration is given."""

    def __init__(
        self,
        rng: np.random.Generator,
        calibration: CameraCalibration,
        degradations: list[Degradation],
    ) -> None:
        self._rng = rng
        self._calibration = calibration
        self._degradations = degradations
        self._height = calibration.height
        self._pixels = make_pixel_grid(calibration.width, calibration.height).astype(np.float32)
        self._center = calibration.K[:2, 2]
        self._direction = np.exp(2j * np.pi * rng.random())
        self._blood_field = self._make_random_field(0.065)
        self._droplet_field = self._make_random_field(0.025)
        self._smoke_fields = [self._make_random_field(0.08) for _ in range(2)]
        self._pulsation_field = cv2.merge([self._make_random_field(0.15) for _ in range(2)])

    def degrade_calibration(self) -> CameraCalibration:
        """Return the calibration that the user would give."""
        K = self._calibration.K.copy()
        distortion = self._calibration.distortion.copy()
        for degradation in self._degradations:
            if degradation.kind == "focal":
                K[:2, :2] *= 1 + 0.1 * degradation.strength
            elif degradation.kind == "distortion":
                distortion[0] += 0.08 * degradation.strength
            elif degradation.kind == "shift":
                shift_px = 0.04 * self._height * degradation.strength * self._direction
                K[:2, 2] += shift_px.real, shift_px.imag
        return replace(self._calibration, K=K, distortion=distortion)

    def is_frame_clear(self, frame_index: int) -> bool:
        return not any(
            degradation.kind in OCCLUDING_KINDS and degradation.get_ramp(frame_index) > 0
            for degradation in self._degradations
        )

    def degrade_image(self, frame_index: int, image: Array, flow_px: Array) -> Array:
        """Degrade an RGB image. flow_px (h, w, 2) is the tissue's motion until the next frame."""
        field_mask = (cv2.extractChannel(image, 0) > 0).view(np.uint8)
        # What happens in front of the field stop comes before what happens on the sensor.
        for degradation in sorted(
            self._degradations, key=lambda item: item.kind not in _SCENE_KINDS
        ):
            strength = degradation.strength * degradation.get_ramp(frame_index)
            if strength and degradation.kind in _SCENE_KINDS:
                image = self._degrade_scene(
                    degradation.kind, abs(strength), frame_index, image, flow_px
                )
                image = cv2.copyTo(image, field_mask)
            elif strength:
                image = self._degrade_sensor(degradation.kind, strength, image)
        return image

    def _make_random_field(self, relative_sigma: float) -> Array:
        """Return smooth noise of unit variance; relative_sigma is in image heights."""
        noise = self._rng.standard_normal(self._pixels.shape[:2], np.float32)
        field = cv2.GaussianBlur(noise, (0, 0), relative_sigma * self._height)
        return np.asarray((field - field.mean()) / field.std())

    def _warp_image(self, image: Array, offsets_px: Array) -> Array:
        pixels = (self._pixels + offsets_px).astype(np.float32)
        return np.asarray(cv2.remap(image, pixels, None, cv2.INTER_LINEAR))  # type: ignore[call-overload]

    def _degrade_scene(
        self, kind: str, strength: float, frame_index: int, image: Array, flow_px: Array
    ) -> Array:
        match kind:
            case "pulsation":
                amplitude_px = 0.005 * self._height * strength * np.sin(0.25 * frame_index)
                return self._warp_image(image, amplitude_px * self._pulsation_field)
            case "rolling_shutter":
                delays = strength * (self._pixels[..., 1:] / self._height - 0.5)
                return self._warp_image(image, -delays * flow_px)
            case "motion_blur":
                shifts = np.linspace(-2, 2, 5) * strength
                return np.mean([self._warp_image(image, t * flow_px) for t in shifts], 0).astype(
                    np.uint8
                )
            case "blood":
                opacity = np.clip(2 * (self._blood_field - 1.3 + 1.6 * strength), 0, 1)
                return _blend_images(image, cv2.multiply(image, (0.75, 0.08, 0.12, 0)), opacity)  # type: ignore[call-overload]
            case "fog":
                veil = cv2.GaussianBlur(image, (0, 0), 0.025 * self._height * strength)
                return np.asarray(
                    cv2.addWeighted(image, 1 - strength, veil, 0.7 * strength, 50 * strength)
                )
            case "smoke":
                phase = 0.15 * frame_index
                field = (
                    np.cos(phase) * self._smoke_fields[0] + np.sin(phase) * self._smoke_fields[1]
                )
                opacity = np.clip(strength * (0.5 + 0.3 * field), 0, 1)
                return _blend_images(image, np.full_like(image, 190), opacity)
            case "droplets":
                thickness = np.maximum(self._droplet_field - 1.4 + 1.2 * strength, 0)
                slopes = np.stack(list(np.gradient(np.sqrt(thickness)))[::-1], axis=-1)
                refracted = self._warp_image(image, 0.3 * self._height * slopes)
                return _blend_images(
                    refracted, np.full_like(image, 230), 2 * np.hypot(*slopes.T).T.clip(0, 0.4)
                )
            case _:
                return self._draw_instrument(image.copy(), strength, frame_index)

    def _draw_instrument(self, image: Array, strength: float, frame_index: int) -> Array:
        """A tapered, scratched shaft that enters from the edge and sways."""
        direction = self._direction * np.exp(0.2j * np.sin(frame_index / 6))
        scratches = np.random.default_rng(0).uniform(90, 230, 24)
        for fraction, gray in zip(np.linspace(0, 1, len(scratches)), scratches, strict=True):
            offset = self._height * (0.6 - 0.6 * strength * fraction) * direction
            center = np.rint(self._center + (offset.real, offset.imag)).astype(int).tolist()
            radius = round(self._height * (0.2 - 0.13 * fraction))
            cv2.circle(image, center, radius, (gray, gray, gray), -1, cv2.LINE_AA)
        return image

    def _degrade_sensor(self, kind: str, strength: float, image: Array) -> Array:
        match kind:
            case "defocus":
                return np.asarray(
                    cv2.GaussianBlur(image, (0, 0), 0.01 * self._height * abs(strength))
                )
            case "noise":
                noise = 8 * abs(strength) * self._rng.standard_normal(image.shape, np.float32)
                return np.asarray(cv2.add(image, noise, dtype=cv2.CV_8U))
            case "compression":
                quality = [cv2.IMWRITE_JPEG_QUALITY, round(80 - 60 * abs(strength))]
                return np.asarray(
                    cv2.imdecode(cv2.imencode(".jpg", image, quality)[1], cv2.IMREAD_COLOR)
                )
            case "exposure":
                return np.asarray(cv2.convertScaleAbs(image, alpha=2.2**strength))
            case "zoom" | "roll":
                angle_deg, zoom = (
                    (0, 1 + 0.15 * strength) if kind == "zoom" else (120 * strength, 1)
                )
                matrix = cv2.getRotationMatrix2D(self._center.tolist(), angle_deg, zoom)
                return np.asarray(
                    cv2.warpAffine(image, matrix, image.shape[1::-1], flags=cv2.INTER_CUBIC)
                )
            case _:
                return image  # The others change only the calibration.


def _blend_images(background: Array, foreground: Array, opacity: Array) -> Array:
    weights = opacity.astype(np.float32)
    return np.asarray(cv2.blendLinear(background, foreground, 1 - weights, weights))
