"""Options of the alerts and the navigation display."""

from pydantic import Field

from endo_nav.config.options.base import StageOptions


class GuidanceOptions(StageOptions):
    sigma_multiplier: float = Field(
        2.0,
        ge=1,
        le=10,
        description="Protection level over predicted error; the level is added to warn_within_mm",
    )
    hysteresis_mm: float = Field(
        1.0, ge=0, le=10, description="An alert ends this far beyond the distance that starts it"
    )
    max_pose_age_s: float = Field(
        0.134, gt=0, le=1, description="A pose that has had no update for this long is withdrawn"
    )
    recovery_hold_s: float = Field(
        0.5,
        ge=0,
        le=10,
        description="A recovered tool is reported as intermittent until tracked for this long",
    )
    sound: bool = Field(False, description="Play alert tones with aplay during launch")
    window_hu: float = Field(2400.0, ge=1, le=8000, description="Window width of the CT slices")
    level_hu: float = Field(200.0, ge=-1000, le=3000, description="Window level of the CT slices")
    slice_width_mm: float = Field(80.0, ge=20, le=200, description="Field of view of each CT slice")
    overlay_range_mm: float = Field(
        60.0,
        gt=0,
        le=500,
        description="Targets and structures farther than this from the lens are not drawn on video",
    )
