"""Image sources, and the rectification of their images."""
