"""The thresholds of each stage, which `--set GROUP.NAME=VALUE` reaches."""
