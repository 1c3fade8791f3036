"""Describes, starts and restarts the ROS graph."""
