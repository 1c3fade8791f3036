"""Every decision about what is safe to show."""
