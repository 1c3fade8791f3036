"""Replay a video, image directory or bag in real time, and exit at its end."""

from launch import LaunchDescription

from endo_nav.nodes.bringup.launch_description import build_launch_description


def generate_launch_description() -> LaunchDescription:
    return build_launch_description(required_arguments=("input",))
