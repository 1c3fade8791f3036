"""A simulated endoscope and camera head: a fisheye lens, a field stop and automatic exposure."""

import av
import numpy as np

from endo_nav.geometry.camera import CameraCalibration, make_pixel_grid
from endo_nav.ingest.raw_image import RawImage
from endo_nav.runtime.arrays import Array
from endo_nav.simulation.anatomy import Anatomy
from endo_nav.simulation.renderer import Instrument, RenderResult, render_anatomy, sample_appearance
from endo_nav.simulation.sensor import Sensor

_EXPOSURE_UPDATE_RATE = 0.25  # The weight of each frame in the log exposure gain.


class SimulatedScope:
    """Renders 4:3 video of height pixels. texture_contrast is that of the mucosa's log albedo.

    eccentricity is the field stop's offset from the optical axis, over the focal length.
    """

    def __init__(
        self,
        rng: np.random.Generator,
        height: int = 432,
        texture_contrast: float = 0.12,
        eccentricity: Array | tuple[float, float] = (0, 0),
    ) -> None:
        width = height * 4 // 3
        self._field_stop_radius_px = 0.47 * height
        focal = self._field_stop_radius_px / np.radians(rng.uniform(40, 48))
        self._field_stop_center = np.array([width, height]) / 2 + rng.normal(0, 0.004 * height, 2)
        cx, cy = self._field_stop_center - focal * np.asarray(eccentricity)
        self.calibration = CameraCalibration(
            width,
            height,
            np.array([[focal, 0, cx], [0, focal, cy], [0, 0, 1]]),
            "equidistant",
            np.array([rng.uniform(0, 0.1), 0, 0, 0]),
        )
        self.appearance = sample_appearance(rng, 0.35)._replace(
            light_occlusion=0.0, texture_contrast=texture_contrast, texture_scale_mm=0.05
        )
        self._sensor = Sensor(glare=0.003)
        self._rng = rng
        self._exposure_gain: float | None = None
        self.shift_field_stop(np.zeros(2))

    def shift_field_stop(self, shift_px: Array) -> None:
        """Offset the field stop and the optical axis, as rotating the scope in its head does."""
        calibration = self.calibration
        pixels = make_pixel_grid(calibration.width, calibration.height) - shift_px
        radii_px = np.linalg.norm(pixels - self._field_stop_center, axis=-1)
        edge_distances_px = self._field_stop_radius_px - radii_px
        transmittance = np.clip(edge_distances_px / 2 + 0.5, 0, 1)
        self._transmittance = transmittance.astype(np.float32)[..., None]
        foreground_mask = edge_distances_px > -1
        self.rays = np.zeros((*foreground_mask.shape, 3))  # z is 1, or 0 outside the field stop.
        self.rays[foreground_mask, :2] = calibration.unproject_pixels(pixels[foreground_mask])
        self.rays[foreground_mask, 2] = 1

    def render_frame(
        self, anatomy: Anatomy, T_ct_camera: Array, instrument: Instrument | None = None
    ) -> tuple[Array, RenderResult]:
        """Return the next uint8 RGB image and its ground truth."""
        rendering = render_anatomy(anatomy, T_ct_camera, self.rays, self.appearance, instrument)
        gain = self._sensor.compute_exposure_gain(rendering.radiance)
        if self._exposure_gain is not None:
            gain = self._exposure_gain ** (1 - _EXPOSURE_UPDATE_RATE) * gain**_EXPOSURE_UPDATE_RATE
        self._exposure_gain = gain
        image = self._sensor.apply_camera_response(rendering.radiance, gain, self._rng)
        return (image * self._transmittance).astype(np.uint8), rendering

    def make_raw_image(self, stamp_ns: int, image: Array) -> RawImage:
        return RawImage(
            stamp_ns, av.VideoFrame.from_ndarray(image, "rgb24"), calibration=self.calibration
        )
