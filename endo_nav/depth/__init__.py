"""Monocular depth with its uncertainty, and its alignment to tracked landmarks."""
