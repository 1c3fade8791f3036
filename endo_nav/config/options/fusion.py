"""Thresholds of depth filtering, TSDF fusion and the removal of resected tissue."""

from pydantic import Field

from endo_nav.config.options.base import StageOptions


class FusionOptions(StageOptions):
    # Depth filtering
    max_relative_sigma: float = Field(
        0.15, gt=0, le=1, description="Depth with a larger sigma-to-depth ratio is not fused"
    )
    concavity_sigma_gain: float = Field(
        30.0, ge=0, description="Growth of predicted depth's sigma with its excess over its mean"
    )
    max_range_depths: float = Field(
        3.0, ge=1, le=10, description="Depth beyond this multiple of the median is not fused"
    )
    min_incidence_cosine: float = Field(
        0.06, ge=0, lt=1, description="A smaller cosine between ray and normal is a depth edge"
    )
    consistency_sigmas: float = Field(
        2.5, gt=0, description="Depths of two keyframes within this many sigmas are averaged"
    )

    # Integration
    pending_keyframe_count: int = Field(
        2, ge=0, le=10, description="Newest keyframes that wait for parallax before fusion"
    )
    max_integrations_per_update: int = Field(
        12, ge=1, description="New keyframes that one update integrates"
    )
    max_reintegrations_per_update: int = Field(
        4, ge=1, description="Moved keyframes that one update integrates again"
    )
    reintegration_shift_vox: float = Field(
        1.0, gt=0, description="Displacement of a keyframe's surface that causes reintegration"
    )
    min_component_face_count: int = Field(
        60, ge=0, description="Smaller connected components are removed from the mesh"
    )

    # Resection
    max_neighbor_keyframe_gap: int = Field(
        60, ge=4, description="Tissue may have changed between keyframes this many apart"
    )
    free_space_max_relative_sigma: float = Field(
        0.1, gt=0, le=1, description="Depth with a larger sigma-to-depth ratio clears no tissue"
    )
    free_space_margin_ratio: float = Field(
        0.02, ge=0, lt=1, description="Fraction of the depth by which free space ends early"
    )
    free_space_violation_sigmas: float = Field(
        0.8, gt=0, description="Sigmas by which an old surface must lie inside free space"
    )
    min_carved_pixel_ratio: float = Field(
        0.003, gt=0, le=1, description="Fewer violating pixels in a keyframe are taken as noise"
    )
    carving_dilation_px: int = Field(
        5, ge=0, le=32, description="Margin that is removed around violating pixels"
    )

    # Removed volume, against the CT
    min_resection_depth_mm: float = Field(
        1.5,
        gt=0,
        le=10,
        description="Thinner differences from the CT count as registration error or decongestion",
    )
    min_resection_depth_ratio: float = Field(
        0.12, ge=0, le=1, description="The same as a fraction of the viewing depth, if that is more"
    )
    min_resection_seed_mm3: float = Field(
        2.0, ge=0, description="Volume that a resection must have beyond min_resection_depth_mm"
    )
    max_resection_extension_mm: float = Field(
        5.0, ge=0, le=20, description="Limit of the estimated extent behind an unobserved boundary"
    )


DEFAULT_OPTIONS = FusionOptions()
