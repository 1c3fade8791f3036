"""Options of tool tracking."""

from pydantic import Field

from endo_nav.config.options.base import StageOptions


class ToolTrackingOptions(StageOptions):
    """Thresholds of tool detection and tracking."""

    max_tip_sigma_mm: float = Field(
        1.2,
        gt=0,
        le=100,
        description="A tool gets no pose while its tip's predicted RMS error exceeds this",
    )
    max_monocular_tip_sigma_mm: float = Field(
        1.7,
        gt=0,
        le=100,
        description="The same for a single camera, whose prediction is conservative",
    )
    max_object_sigma_mm: float = Field(
        15.0,
        gt=0,
        le=100,
        description="The same for an object without a shaft, which has no tip to navigate with",
    )
    max_roll_sigma_deg: float = Field(
        4.0,
        gt=0,
        le=45,
        description="T_ct_rig is published once the camera head's roll is known to within this",
    )
    min_verified_support: float = Field(
        0.33, gt=0, lt=1, description="Inlier ratio of the shaft and the body that verifies a fit"
    )
    min_verified_axial_inlier_ratio: float = Field(
        0.25,
        gt=0,
        lt=1,
        description="Inlier ratio of the edges across the shaft that verifies a fit",
    )
    min_monocular_verified_support: float = Field(
        0.4, gt=0, lt=1, description="min_verified_support for a fit to one view"
    )
    min_monocular_verified_axial_inlier_ratio: float = Field(
        0.33, gt=0, lt=1, description="min_verified_axial_inlier_ratio for a fit to one view"
    )
    min_object_sector_inlier_ratio: float = Field(
        0.5,
        gt=0,
        lt=1,
        description="Inlier ratio of the worst third of a silhouette that detects an object "
        "without a shaft",
    )
    min_tracking_support: float = Field(
        0.25, gt=0, lt=1, description="Inlier ratio at which a part counts as visible"
    )
    unverified_timeout_s: float = Field(
        3.0,
        gt=0,
        le=60,
        description="A partly hidden tool is tracked for this long after its last verified fit",
    )
    range_timeout_s: float = Field(
        0.7,
        gt=0,
        le=60,
        description="A tool gets no pose this long after the last view that determined its range",
    )
    max_prediction_interval_s: float = Field(
        0.25, gt=0, le=2, description="A track ends after this long without a fit"
    )
    search_rate_hz: float = Field(
        6.0, gt=0, le=120, description="Highest rate of the search for lost tools"
    )
    live_refit_interval_s: float = Field(
        0.19,
        ge=0,
        le=0.5,
        description="In real time, a fit's edges are followed by their appearance for this long, "
        "at a fifth of the cost of a new fit",
    )
    linear_velocity_random_walk_m_s: float = Field(
        0.08,
        gt=0,
        le=10,
        description="Standard deviation of the change of a tool's velocity in one second",
    )
    angular_velocity_random_walk_rad_s: float = Field(
        0.7, gt=0, le=50, description="The same for its angular velocity"
    )
    max_image_delay_s: float = Field(
        0.04,
        gt=0,
        le=0.5,
        description="An image is used for stamps within this interval of its own",
    )
    min_time_offset_speed_m_s: float = Field(
        0.015, gt=0, le=1, description="Tool speed above which camera time offsets are measured"
    )
    min_time_offset_s: float = Field(
        0.012, ge=0, le=0.3, description="Smaller camera time offsets are not corrected"
    )
    time_offset_suspicion_z_score: float = Field(
        2.0, gt=0, le=20, description="A camera time offset of this significance counts as error"
    )
    time_offset_correction_z_score: float = Field(
        3.5, gt=0, le=20, description="A camera time offset of this significance is corrected"
    )
    unmeasured_time_offset_s: float = Field(
        0.1,
        ge=0,
        le=0.5,
        description="Assumed camera time offset until a tool has moved fast enough to measure it",
    )
    max_timing_error_mm: float = Field(
        1.5,
        gt=0,
        le=100,
        description="A tool gets no pose while a possible time offset would displace it by more",
    )
    max_tracker_gap_s: float = Field(
        0.06, gt=0, le=1, description="An existing tracker's poses are interpolated across this"
    )
    max_motion_discrepancy_mm: float = Field(
        2.0,
        gt=0,
        le=100,
        description="No tip is in the CT while that tracker and the video disagree by more on how "
        "the lens has moved in 0.4 s",
    )
    verify_extrinsics: bool = Field(
        True,
        description="Check the cameras' poses on the background, and correct a rotated camera",
    )
    min_camera_rotation_deg: float = Field(
        0.05, gt=0, le=5, description="Smaller rotations of a camera are not corrected"
    )
    max_epipolar_error_deg: float = Field(
        0.1,
        gt=0,
        le=5,
        description="No tool gets a pose while two cameras disagree on the background by more",
    )
    min_endoscope_acquisition_score: float = Field(
        0.7,
        gt=0,
        lt=1,
        description="Inlier ratio of contour and tip that starts a track in the scope's image",
    )
    min_endoscope_tracking_score: float = Field(
        0.6, gt=0, lt=1, description="The same ratio, which continues such a track"
    )
    endoscope_range_sigma_ratio: float = Field(
        0.03,
        ge=0,
        le=1,
        description="Relative error of a range that follows from the shaft's width in that image",
    )
