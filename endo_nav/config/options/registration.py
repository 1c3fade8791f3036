"""Thresholds of CT segmentation and of map-to-CT registration.

A length in `depths` is a multiple of the map's median viewing depth.
"""

from pydantic import Field

from endo_nav.config.options.base import StageOptions


class RegistrationOptions(StageOptions):
    # CT segmentation
    surface_threshold_hu: float = Field(
        -400.0, ge=-700, le=0, description="CT value of the surface between air and tissue"
    )
    max_slice_spacing_mm: float = Field(
        2.5, gt=0, le=10, description="A CT with a larger slice or pixel spacing is refused"
    )

    # Input requirements
    min_point_count: int = Field(300, ge=50, description="Map points required for a search")
    max_point_count: int = Field(
        2000, ge=500, le=12_000, description="Map points sampled for the alignment"
    )
    min_trajectory_span_depths: float = Field(
        1.0, gt=0, description="Length of the camera trajectory required for a search"
    )

    # Global search
    min_viewing_depth_mm: float = Field(
        2.0, gt=0, le=10, description="Smallest median viewing depth that the search considers"
    )
    max_viewing_depth_mm: float = Field(
        30.0, gt=10, le=200, description="Largest median viewing depth that the search considers"
    )
    shaft_tolerance_deg: float = Field(
        45.0,
        gt=0,
        le=180,
        description="Largest difference between viewing_angle and the angle that a hypothesis "
        "implies for a straight shaft through the nostril",
    )
    surface_offset_prior_weight: float = Field(
        0.02,
        gt=0,
        description="Weight of the prior of no mucosal swelling, relative to all map points",
    )
    duplicate_distance_mm: float = Field(
        1.5, gt=0, description="Hypotheses within this RMS displacement are merged"
    )
    retry_keyframe_ratio: float = Field(
        1.25, ge=1, description="Growth of the keyframe count that repeats a failed search"
    )
    retry_timeout_s: float = Field(
        5.0, gt=0, description="A keyframe this long after a failed search repeats the search"
    )
    fallback_keyframe_count: int = Field(
        45, ge=5, description="Initial keyframes that are searched alone if the map is refused"
    )

    # Acceptance tests
    max_residual_depths: float = Field(
        0.16, gt=0, le=1, description="Limit of the 70th percentile of point-to-surface distances"
    )
    max_residual_mm: float = Field(
        1.1, gt=0, le=10, description="Absolute limit of the same percentile"
    )
    max_predicted_tre_mm: float = Field(
        1.3, gt=0, le=10, description="Limit of the mean predicted target registration error"
    )
    max_deformed_tre_mm: float = Field(
        1.5, gt=0, le=10, description="The same limit after the correction of drift"
    )
    ratio_test_threshold: float = Field(
        1.6, ge=1, description="Required ratio of the second-best residual to the best"
    )
    short_map_ratio_factor: float = Field(
        1.4, ge=1, description="Factor on that ratio at min_trajectory_span_depths"
    )
    short_map_span_depths: float = Field(
        4.0, gt=0, description="Length of the camera trajectory at which that factor reaches 1"
    )
    high_drift_ratio_factor: float = Field(
        1.4, ge=1, description="Factor on that ratio for a live map with much drift"
    )
    min_hypothesis_separation_mm: float = Field(
        3.0, gt=0, description="RMS displacement from the best that makes a hypothesis distinct"
    )

    # Wrong voxel spacing
    max_anisotropy: float = Field(
        0.06, gt=0, description="Largest log stretch of the CT along one axis, relative to the map"
    )
    max_axial_anisotropy: float = Field(
        0.12, gt=0, description="The same along the viewing direction, anterior to posterior"
    )
    min_anisotropy_sigmas: float = Field(
        3.0, gt=0, description="Standard deviations that make such a stretch significant"
    )
    min_anisotropy_residual_ratio: float = Field(
        1.25, ge=1, description="Factor by which such a stretch must lower the residual"
    )

    # Removed tissue
    min_cavity_depth_mm: float = Field(
        1.5, gt=0, description="Surface this far behind the CT's wall may be a surgical cavity's"
    )
    cavity_rim_mm: float = Field(
        2.5, gt=0, description="Map points this near to such surface are not aligned either"
    )
    max_air_distance_mm: float = Field(
        0.7, gt=0, description="Surface further in front of the CT's wall contradicts the CT"
    )
    max_air_point_ratio: float = Field(
        0.08, ge=0, le=1, description="Keyframes with more such points cannot claim a cavity"
    )
    max_removed_ratio: float = Field(
        0.5, ge=0, lt=1, description="Fraction of the surface that a search may count as a cavity's"
    )

    # Soft tissue
    local_offset_sigma_mm: float = Field(
        0.3, ge=0, description="Standard deviation of swelling between deformation nodes"
    )
    contact_offset_sigma_mm: float = Field(
        0.6, ge=0, description="The same for tissue that the endoscope pushes aside"
    )
    contact_radius_mm: float = Field(
        2.5, gt=0, description="Distance from the camera's path within which tissue may be pushed"
    )

    # Fiducials
    fiducial_tolerance_mm: float = Field(
        3.0, gt=0, le=20, description="Largest distance between a fiducial and its map point"
    )
    fiducial_tolerance_depths: float = Field(
        0.08, ge=0, le=0.5, description="The same as a fraction of the range, if that is larger"
    )
    fiducial_sigma_mm: float = Field(
        1.0, gt=0, le=10, description="Standard deviation of a marked fiducial, along each axis"
    )
    min_fiducial_spread_mm: float = Field(
        1.5, gt=0, description="Fiducials with less spread about a line count as collinear"
    )
    fiducial_ratio_test_threshold: float = Field(
        1.3, ge=1, description="Replaces ratio_test_threshold with three or more fiducials"
    )

    # Updates of an accepted registration
    update_threshold_scale: float = Field(
        1.3, ge=1, le=3, description="Factor on the residual and error limits during updates"
    )
    max_jump_mm: float = Field(
        2.5, gt=0, description="An update that moves the look-at point further is invalidated"
    )
    region_radius_mm: float = Field(14.0, gt=0, description="Radius of a local registration")
    min_region_point_count: int = Field(
        120, ge=24, description="Map points required for a local registration"
    )
    region_damping: float = Field(
        0.012, gt=0, description="Levenberg damping of a local registration"
    )

    # Error model
    node_spacing_mm: float = Field(
        6.0,
        ge=2,
        description="Largest distance from a keyframe's look-at point to a deformation node",
    )
    min_drift_sigma: float = Field(
        0.01, gt=0, le=1, description="Least drift of the map's scale over 1 mm, as a random walk"
    )
    max_drift_sigma: float = Field(0.06, gt=0, le=1, description="Limit of that drift's estimate")
    error_growth_per_mm: float = Field(
        0.04, ge=0, le=1, description="Error added per mm from the center of a live update"
    )
    correlation_length_mm: float = Field(
        7.0, gt=0, description="Side of the cells within which map point errors are correlated"
    )
    ct_surface_sigma_mm: float = Field(
        0.16, gt=0, description="Standard deviation of the segmented CT surface"
    )
    surface_offset_sigma_mm: float = Field(
        0.6, gt=0, description="Prior standard deviation of uniform mucosal swelling"
    )
    noise_floor_ratio: float = Field(
        0.65, ge=0, le=2, description="Fraction of the residual that no similarity removes"
    )


DEFAULT_OPTIONS = RegistrationOptions()
