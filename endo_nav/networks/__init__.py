"""The torch networks and their weights."""
