"""Sparse keyframe SLAM: camera tracking, local mapping, place recognition and loop closing."""
