"""Options of the ROS nodes."""

from pydantic import Field

from endo_nav.config.options.base import StageOptions


class NodeOptions(StageOptions):
    input_timeout_s: float = Field(
        0.2, gt=0, le=60, description="Time without an image after which the state is lost"
    )
    max_frame_age_s: float = Field(
        0.091, gt=0, le=60, description="Age at which a queued frame is dropped for a newer one"
    )
    max_playback_delay_s: float = Field(
        0.067, gt=0, le=60, description="Delay at which a recording's frame is dropped"
    )
    depth_timeout_s: float = Field(
        0.8, gt=0, le=60, description="Time that mapping waits for a keyframe's depth"
    )
    max_depth_latency_ms: float = Field(
        45.0, gt=0, description="Latency above which depth is computed for keyframes only"
    )
    max_full_rate_display_latency_ms: float = Field(
        15.0, gt=0, description="Camera node latency above which the display shows every 2nd frame"
    )
    mesh_interval_s: float = Field(
        0.12, gt=0, le=60, description="Interval between updates of the mesh topic"
    )
    snapshot_interval_s: float = Field(
        0.48, gt=0, le=10, description="Interval between map snapshots, and so registrations"
    )
    min_free_disk_mb: float = Field(
        256.0, ge=0, description="Free space at which recording stops, to leave room for the map"
    )
