"""`endo-nav inspect`: how each kind of input is read."""
