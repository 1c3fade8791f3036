"""The camera response from radiance to pixels: exposure, glare, blur, tone curve and noise."""

from dataclasses import dataclass

import cv2
import numpy as np

from endo_nav.runtime.arrays import Array

LUMA_WEIGHTS = (0.3, 0.59, 0.11)


@dataclass(frozen=True)
class Sensor:
    """Intensities are fractions of full scale."""

    target_luminance: float = 0.2  # The linear mean that automatic exposure produces.
    gamma: float = 2.2
    knee: float = 0.3  # 0 clips highlights; 1 compresses them.
    black_level: float = 0.0
    saturation: float = 1.0
    glare: float = 0.01  # The weight of the veiling glare.
    blur_sigma_ratio: float = 0.0012  # Of the image height.
    subsurface_scattering: float = 0.3  # The strength of an additional blur of the red channel.
    noise_sigma: float = 0.005
    contrast: float = 0.0  # The strength of an S-curve after the gamma.
    highlight_desaturation: float = 0.0
    sharpening: float = 0.0  # The gain of the unsharp mask.
    white_level: float = 1.0

    @staticmethod
    def sample_parameters(rng: np.random.Generator) -> "Sensor":
        return Sensor(
            target_luminance=float(np.exp(rng.triangular(-3.2, -1.5, -0.5))),
            gamma=rng.triangular(1.3, 2.1, 2.7),
            knee=rng.random(),
            black_level=rng.triangular(-0.03, 0, 0.07),
            saturation=rng.triangular(0.6, 1, 1.3),
            glare=rng.triangular(0, 0.005, 0.06),
            blur_sigma_ratio=rng.triangular(0.0005, 0.001, 0.006),
            subsurface_scattering=rng.random(),
            noise_sigma=rng.triangular(0, 0.003, 0.015),
            contrast=max(rng.triangular(-0.5, 0.1, 1), 0),
            highlight_desaturation=max(rng.triangular(-0.5, 0.3, 1), 0),
            sharpening=max(rng.triangular(-1, 0, 1.5), 0),
            white_level=min(rng.triangular(0.85, 1, 1.1), 1),
        )

    def compute_exposure_gain(self, radiance: Array) -> float:
        """Return the steady-state gain of automatic exposure for (h, w, 3) linear radiance."""
        luminance = radiance[::4, ::4].mean(-1)
        luminance = luminance[luminance > 0]
        if len(luminance) == 0:
            return 1.0
        return self.target_luminance / float(np.mean(luminance**0.7) ** (1 / 0.7))

    def apply_camera_response(
        self, radiance: Array, exposure_gain: float, rng: np.random.Generator
    ) -> Array:
        """Convert (h, w, 3) float32 linear radiance to a uint8 RGB image."""
        irradiance = self._apply_optics(np.minimum(radiance * np.float32(exposure_gain), 8))
        image = self._apply_tone_curve(irradiance)
        height, width = image.shape[:2]
        blurred = cv2.GaussianBlur(image, (5, 5), 0.003 * height + 0.4)
        image = cv2.addWeighted(image, 1 + self.sharpening, blurred, -self.sharpening, 0)
        color_matrix = self.saturation * np.eye(3) + (1 - self.saturation) * np.array(LUMA_WEIGHTS)
        noise = self.noise_sigma * rng.standard_normal((height, width, 1), np.float32)
        image = cv2.transform(image, color_matrix) + noise
        scale = 255 * self.white_level / (1 - self.black_level)
        return np.asarray(np.clip((image - self.black_level) * scale + 0.5, 0, 255), np.uint8)

    def _apply_optics(self, light: Array) -> Array:
        """Add subsurface scattering, defocus and veiling glare. Modifies light."""
        height, width = light.shape[:2]
        thumbnail = cv2.resize(light, (16, 16), interpolation=cv2.INTER_AREA)
        veiling_glare = cv2.resize(cv2.GaussianBlur(thumbnail, (0, 0), 2), (width, height))
        scattered_red = cv2.GaussianBlur(light[..., 0], (0, 0), 0.006 * height)
        light[..., 0] += self.subsurface_scattering * 0.6 * (scattered_red - light[..., 0])
        blurred = cv2.GaussianBlur(light, (0, 0), self.blur_sigma_ratio * height)
        return cv2.addWeighted(blurred, 1, veiling_glare, self.glare, 0)

    def _apply_tone_curve(self, light: Array) -> Array:
        compressed = light * (1 + 0.4 * self.knee) / (1 + self.knee * light)
        image = np.minimum(cv2.pow(compressed + 1e-6, 1 / self.gamma), 1)
        image += self.contrast * image * (1 - image) * (2 * image - 1)
        red = image[..., :1]
        green = image[..., 1:2]
        image += self.highlight_desaturation * red**4 * (red - image) * green
        return image
