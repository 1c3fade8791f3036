"""Options of the stage that turns a source's images into rectified frames."""

from pydantic import Field

from endo_nav.config.options.base import StageOptions


class IngestOptions(StageOptions):
    """Rectification, field stop tracking, the valid pixel mask and freeze detection."""

    max_view_tangent: float = Field(
        1.35, gt=0.1, le=4, description="Tangent of the largest half angle of the rectified view"
    )
    field_stop_radius_ratio: float = Field(
        0.975, gt=0.5, le=1, description="Fraction of the field stop's radius that is used"
    )
    field_stop_dead_band_px: float = Field(
        1.2, ge=0, le=20, description="Field stop motion that is ignored, in rectified pixels"
    )
    max_zoom_change_ratio: float = Field(
        0.012, gt=0, le=1, description="Change of the field stop's radius that counts as a zoom"
    )
    detection_interval_frames: int = Field(
        15, ge=1, le=300, description="Frames between searches for an unconfirmed field stop"
    )
    mask_interval_frames: int = Field(
        6, ge=1, le=300, description="Frames between updates of the valid pixel mask"
    )
    text_contrast_levels: int = Field(
        60, ge=1, le=255, description="Gray level step above which a static edge is overlay text"
    )
    text_sample_count: int = Field(
        8, ge=1, le=100, description="Mask updates with motion after which a static edge is text"
    )
    repeat_timeout_s: float = Field(
        0.3, gt=0, le=5, description="Time after which identical images count as frozen"
    )
    freeze_timeout_s: float = Field(
        0.43, gt=0, le=5, description="Time after which images with only codec noise are frozen"
    )
    min_noisy_block_ratio: float = Field(
        0.72, gt=0, le=1, description="Fraction of blocks that sensor noise changes in each frame"
    )
    min_motion_energy_ratio: float = Field(
        0.05, gt=0, le=1, description="Fraction of the image change that camera motion explains"
    )
    min_motion_levels: float = Field(
        2.5, gt=0, le=255, description="Gray level change of a block per frame in local motion"
    )
    max_codec_drift_levels: float = Field(
        10, gt=0, le=255, description="Largest sustained change of a block that a codec can cause"
    )
    max_codec_jump_levels: float = Field(
        40, gt=0, le=255, description="Largest single change of a block that a codec can cause"
    )
