"""Marker-less tracking of rigid tools from a rig of cameras."""
