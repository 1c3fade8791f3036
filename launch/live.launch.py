"""Navigate with a device, a stream, or by default the topic endoscope/image_raw."""

from launch import LaunchDescription

from endo_nav.nodes.bringup.launch_description import build_launch_description


def generate_launch_description() -> LaunchDescription:
    return build_launch_description()
