"""When the pipeline starts its background jobs and applies their results."""

from pydantic import Field

from endo_nav.config.options.base import StageOptions


class SchedulingOptions(StageOptions):
    """Intervals are in frame time. Delays apply to `run`; live, a result is applied when ready."""

    fusion_interval_s: float = Field(
        0.4, gt=0, le=60, description="Minimum time between two updates of the surface"
    )
    fusion_delay_frames: int = Field(
        12, ge=1, le=1000, description="Frames after which an update of the surface is applied"
    )
    keyframe_settling_s: float = Field(
        1.0, ge=0, le=60, description="Age at which the newest keyframes are fused too"
    )
    autosave_interval_s: float = Field(
        4.0, gt=0, le=3600, description="Minimum time between two automatic saves of the map"
    )
    flush_interval_s: float = Field(
        0.5, gt=0, le=3600, description="Minimum time between two appends to the per-frame files"
    )
    registration_interval_s: float = Field(
        0.5, gt=0, le=60, description="Minimum time between two updates of the registration"
    )
    registration_search_delay_frames: int = Field(
        24, ge=1, le=1000, description="Frames after which a global search's result is applied"
    )
    registration_update_delay_frames: int = Field(
        4, ge=1, le=1000, description="Frames after which a refined registration is applied"
    )
    registration_timeout_s: float = Field(
        15.0, gt=0, le=600, description="Time after which the registration node's result expires"
    )
    calibration_report_interval_s: float = Field(
        1.0, ge=0, le=3600, description="Minimum time between two calibration_changed events"
    )
    min_reported_lens_change: float = Field(
        0.015, gt=0, le=1, description="Relative change of a lens parameter that is reported"
    )
    min_navigable_keyframe_count: int = Field(
        15, ge=3, description="With a CT, a sub-map in use becomes the main map at this size"
    )
    main_map_switch_ratio: float = Field(
        1.3, ge=1, le=100, description="Keyframe ratio at which a sub-map becomes the main map"
    )
