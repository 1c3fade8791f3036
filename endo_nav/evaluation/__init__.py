"""Error measurement: against references, CTs and other runs, and in simulation."""
