"""Typed settings and stage options."""
