"""Thresholds of the sparse SLAM: frame tracking, keyframe insertion and loop closing."""

from dataclasses import dataclass, field

from pydantic import Field

from endo_nav.config.options.base import StageOptions


class TrackingOptions(StageOptions):
    """Frame validation, patch matching and pose estimation."""

    dark_intensity: int = Field(
        9, ge=0, le=255, description="8-bit intensity up to which a pixel is too dark to track"
    )
    saturated_intensity: int = Field(
        246, ge=0, le=255, description="8-bit green intensity above which a pixel is saturated"
    )
    specular_intensity: int = Field(
        110,
        ge=0,
        le=255,
        description="8-bit blue intensity above which a local peak is a specular highlight",
    )
    min_valid_pixel_ratio: float = Field(
        0.04, gt=0, le=1, description="Fraction of valid pixels below which a frame gets no pose"
    )

    max_extrapolation_s: float = Field(
        0.15, ge=0, le=10, description="Longest time over which the last velocity is extrapolated"
    )
    max_prediction_interval_s: float = Field(
        0.5,
        gt=0,
        le=60,
        description="Gap between tracked frames from which a pose needs geometric verification",
    )
    max_smooth_motion_error_px: float = Field(
        1.0,
        ge=0,
        description="Error of the last constant velocity prediction below which it is tried first",
    )
    flow_landmark_count: int = Field(
        90, ge=8, le=5000, description="Landmarks that optical flow tracks to predict the pose"
    )
    flow_sigma_px: float = Field(
        0.7, ge=0.01, le=20, description="Standard deviation of an optical flow measurement"
    )

    local_map_keyframe_count: int = Field(
        5, ge=1, le=100, description="Nearest keyframes whose landmarks form the local map"
    )
    max_landmark_count: int = Field(
        700, ge=8, le=20_000, description="Most landmarks that are searched for in one frame"
    )
    min_patch_correlation: float = Field(
        0.7, gt=0, lt=1, description="Normalized correlation above which a patch matches"
    )
    patch_covariance_factor: float = Field(
        12.0,
        gt=0,
        le=1e4,
        description="Inflates a match's covariance, since pixel errors are correlated",
    )
    min_observation_sigma_px: float = Field(
        0.25, ge=0.01, le=20, description="Noise floor of a match's position"
    )

    max_inlier_chi2: float = Field(
        12.0,
        gt=0,
        le=1e6,
        description="Squared whitened reprojection error below which a match is an inlier",
    )
    pose_covariance_factor: float = Field(
        9.0,
        ge=1,
        le=1e4,
        description="Inflates a pose's covariance, since landmark errors are correlated",
    )
    early_exit_inlier_ratio: float = Field(
        0.75,
        ge=0,
        le=1,
        description="Fraction of the last frame's inlier count at which no other prediction is "
        "tried",
    )
    min_inlier_count: int = Field(
        20, ge=8, le=20_000, description="Fewest inliers of an accepted pose"
    )
    min_inlier_ratio: float = Field(
        0.08,
        ge=0,
        le=1,
        description="Smallest fraction of the visible landmarks that must be inliers",
    )
    max_relative_position_sigma: float = Field(
        0.03,
        gt=0,
        le=1,
        description="Largest position sigma of an accepted pose, over the median depth",
    )
    min_displacement_rad: float = Field(
        0.012, ge=0, le=1, description="Image motion from which a landmark is not fixed to the lens"
    )
    confirmed_log_depth_sigma: float = Field(
        0.04,
        gt=0,
        le=10,
        description="Log depth sigma below which parallax has confirmed a landmark",
    )
    min_expected_confirmed_count: int = Field(
        60,
        ge=1,
        le=20_000,
        description="Visible confirmed landmarks from which a pose must rest on such ones",
    )
    min_occluder_gradient: float = Field(
        0.12,
        gt=0,
        le=100,
        description="Persistent step of log(red / green) that marks an occluder",
    )
    min_occluded_ratio: float = Field(
        0.03, ge=0, le=1, description="Fraction of the view from which occluders are masked"
    )
    min_lens_change_chi2: float = Field(
        16.0,
        gt=0,
        description="Squared Mahalanobis distance from which a frame's zoom or shift has changed",
    )
    min_lens_inlier_count: int = Field(
        60, ge=8, le=20_000, description="Fewest inliers that can confirm a change of the lens"
    )
    min_icp_inlier_ratio: float = Field(
        0.6, ge=0, le=1, description="Smallest fraction of ICP correspondences within 3 sigma"
    )
    max_icp_relative_sigma: float = Field(
        0.01,
        gt=0,
        le=1,
        description="Largest position sigma, over the median depth, of a pose from ICP alone",
    )
    relocalization_attempt_count: int = Field(
        16,
        ge=1,
        le=100_000,
        description="Failed relocalization attempts after which a new map starts",
    )


class KeyframeOptions(StageOptions):
    """Keyframe selection, landmark creation and bundle adjustment."""

    max_view_distance_rad: float = Field(
        0.12,
        gt=0,
        le=3,
        description="Approximate parallax to the nearest keyframe at which a new one is due",
    )
    min_tracked_ratio: float = Field(
        0.4,
        ge=0,
        le=1,
        description="Fraction of the reference keyframe's trackable landmarks below which a "
        "keyframe is due",
    )
    max_expected_inlier_count: int = Field(
        500,
        ge=1,
        le=20_000,
        description="Upper limit on the landmark count to which min_tracked_ratio applies",
    )
    trackable_log_depth_sigma: float = Field(
        0.1,
        gt=0,
        le=10,
        description="Log depth sigma below which a landmark is expected to be tracked",
    )
    converged_log_depth_sigma: float = Field(
        0.04,
        gt=0,
        le=10,
        description="Log depth sigma below which a landmark's depth has converged",
    )
    missing_landmark_gap_ratio: float = Field(
        0.04,
        gt=0,
        le=1,
        description="Distance to the nearest inlier, over the image size, at which a landmark is "
        "missing",
    )
    min_missing_landmark_count: int = Field(
        6,
        ge=1,
        le=20_000,
        description="Missing landmarks, for each nearby keyframe, that indicate changed tissue",
    )
    min_valid_depth_ratio: float = Field(
        0.03,
        gt=0,
        le=1,
        description="Smallest fraction of a keyframe's pixels that must have a depth",
    )
    local_mapping_delay_frames: int = Field(
        2, ge=1, le=1000, description="Frames after which an offline run applies a new keyframe"
    )

    max_keyframes_per_view: int = Field(
        3,
        ge=1,
        le=100_000,
        description="Old keyframes within max_view_distance_rad of each other that culling keeps",
    )
    min_culling_age_s: float = Field(
        60.0, ge=0, description="Time before the newest keyframe from which one can be culled"
    )
    permanent_keyframe_count: int = Field(
        100,
        ge=1,
        le=100_000,
        description="First keyframes of a map that are never culled, so that they fix its frame",
    )
    max_fragment_keyframe_count: int = Field(
        10, ge=0, le=100_000, description="Most keyframes of a sub-map that counts as a fragment"
    )
    max_fragment_count: int = Field(
        20, ge=1, le=100_000, description="Old fragments that are kept; earlier ones are culled"
    )

    corner_spacing_px: int = Field(
        9, ge=3, le=100, description="Smallest distance between new landmarks"
    )
    max_new_landmark_count: int = Field(
        300,
        ge=1,
        le=5000,
        description="Most landmarks that a keyframe adds; three times as many for a map's first",
    )
    max_log_depth_gradient: float = Field(
        12.0,
        gt=0,
        description="Log depth change per radian above which a corner lies on an occluding edge",
    )
    min_depth_search_correlation: float = Field(
        0.8,
        gt=0,
        le=1,
        description="Patch correlation above which another depth replaces the predicted one",
    )
    depth_filter_keyframe_count: int = Field(
        6, ge=1, le=100, description="Nearest keyframes in which new landmarks are matched"
    )
    depth_filter_gate_chi2: float = Field(
        9.0, gt=0, description="Largest squared Mahalanobis innovation of a depth filter update"
    )

    depth_prior_sigma_factor: float = Field(
        2.0,
        ge=0.1,
        le=100,
        description="Inflates the predicted depth's sigma, since its errors are correlated",
    )
    depth_prior_weight: float = Field(
        0.005,
        ge=1e-6,
        le=1,
        description="Weight of predicted depth in bundle adjustment; at 1 its bias shrinks the map",
    )
    log_scale_step_sigma: float = Field(
        0.2,
        ge=1e-6,
        le=100,
        description="Prior sigma of the change of a keyframe's log scale in one bundle adjustment",
    )
    calibration_error_sigma: float = Field(
        0.1, gt=0, le=1, description="Prior sigma of a rejected calibration's relative errors"
    )
    lens_drift_sigma: float = Field(
        0.0005,
        gt=0,
        le=1,
        description="Undetected relative change of the focal length between two keyframes",
    )
    lens_noise_floor: float = Field(
        0.004, ge=0, le=1, description="Systematic relative error of the online lens estimate"
    )
    min_lens_error_score: float = Field(
        2.0, gt=0, description="Standard deviations from which a calibration error is corrected"
    )
    min_shift_probability: float = Field(
        0.6, gt=0, le=1, description="Probability of a shift that corrects the principal point"
    )
    lens_covariance_factor: float = Field(
        9.0,
        ge=1,
        le=1e6,
        description="Inflates the lens covariance, since matching errors are correlated",
    )
    local_ba_keyframe_count: int = Field(
        8, ge=1, le=500, description="Keyframes that local bundle adjustment optimizes"
    )
    local_ba_iteration_count: int = Field(
        2, ge=1, le=100, description="Gauss-Newton iterations of local bundle adjustment"
    )
    fixed_keyframe_count: int = Field(
        12, ge=1, le=500, description="Fixed keyframes around each bundle adjustment window"
    )
    outlier_chi2: float = Field(
        24.0,
        gt=0,
        le=1e6,
        description="Squared whitened reprojection error above which an observation is removed",
    )
    max_outlier_ratio: float = Field(
        0.4,
        gt=0,
        le=1,
        description="Fraction of outlier observations at which a landmark is culled",
    )


class LoopClosingOptions(StageOptions):
    """Place recognition (for relocalization too), loop correction and global bundle adjustment."""

    descriptor_count: int = Field(
        200, ge=4, le=5000, description="Landmark descriptors stored for each keyframe"
    )
    max_retrieval_rank: int = Field(
        8,
        ge=1,
        le=1000,
        description="Most similar keyframes among which loop candidates are chosen",
    )
    candidate_count: int = Field(
        2,
        ge=0,
        le=100,
        description="Non-covisible keyframes, and keyframes of other maps, tried for each new "
        "keyframe",
    )
    min_covisible_landmark_count: int = Field(
        10, ge=1, le=20_000, description="Shared landmarks from which two keyframes are covisible"
    )
    min_descriptor_similarity: float = Field(
        0.7, ge=0, lt=1, description="Cosine similarity above which two descriptors match"
    )
    max_pnp_error_rad: float = Field(0.02, gt=0, le=1, description="RANSAC inlier threshold of PnP")
    min_pnp_inlier_count: int = Field(
        10, ge=5, le=5000, description="Fewest PnP inliers of a pose hypothesis"
    )
    min_pnp_inlier_ratio: float = Field(
        0.2,
        ge=0,
        le=1,
        description="Smallest fraction of descriptor matches that must be PnP inliers",
    )

    min_inlier_count: int = Field(
        50, ge=8, le=20_000, description="Fewest patch inliers in geometric verification"
    )
    min_inlier_ratio: float = Field(
        0.25, ge=0, le=1, description="Smallest patch inlier ratio in geometric verification"
    )
    max_relative_position_sigma: float = Field(
        0.02,
        gt=0,
        le=1,
        description="Largest position sigma, over the median depth, in geometric verification",
    )
    min_relative_drift: float = Field(
        0.01,
        ge=0,
        description="Norm of rotation (rad) and translation (over depth) above which a loop is "
        "corrected",
    )

    max_unreported_correction: float = Field(
        0.1,
        ge=0,
        description="Map correction, over the viewing depth, that invalidates a registration",
    )
    global_ba_keyframe_count: int = Field(
        260, ge=1, le=1000, description="Most keyframes that one global bundle adjustment optimizes"
    )
    global_ba_iteration_count: int = Field(
        4,
        ge=1,
        le=100,
        description="Gauss-Newton iterations of background global bundle adjustment",
    )
    global_ba_min_new_keyframe_count: int = Field(
        12, ge=1, le=4000, description="Fewest new keyframes that trigger global bundle adjustment"
    )
    global_ba_min_new_keyframe_ratio: float = Field(
        0.25,
        ge=0,
        le=1,
        description="Smallest fraction of new keyframes that triggers global bundle adjustment",
    )
    global_ba_delay_frames: int = Field(
        40,
        ge=1,
        le=10_000,
        description="Most frames after which an offline run collects a global bundle adjustment",
    )
    track_completion_keyframe_count: int = Field(
        14,
        ge=1,
        le=500,
        description="Neighbors whose landmarks a keyframe matches before the final adjustment",
    )
    track_completion_landmark_count: int = Field(
        1200,
        ge=1,
        le=20_000,
        description="Most landmarks that a keyframe matches before the final adjustment",
    )
    final_ba_keyframe_stride: int = Field(
        150,
        ge=1,
        le=4000,
        description="Keyframes between the windows of the final bundle adjustment",
    )
    final_ba_iteration_count: int = Field(
        8, ge=1, le=100, description="Gauss-Newton iterations of the final bundle adjustment"
    )


@dataclass(frozen=True)
class SlamOptions:
    """The three option groups that the Tracker and its background jobs share."""

    tracking: TrackingOptions = field(default_factory=TrackingOptions)
    keyframes: KeyframeOptions = field(default_factory=KeyframeOptions)
    loop_closing: LoopClosingOptions = field(default_factory=LoopClosingOptions)


DEFAULT_SLAM_OPTIONS = SlamOptions()
DEFAULT_TRACKING_OPTIONS = DEFAULT_SLAM_OPTIONS.tracking
