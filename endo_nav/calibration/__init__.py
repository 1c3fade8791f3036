"""Calibrating lenses, the rig, and tools."""
