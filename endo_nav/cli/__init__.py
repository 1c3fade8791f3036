"""The endo-nav command."""
