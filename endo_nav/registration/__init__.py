"""Map-to-CT registration. CT coordinates are LPS mm internally, and metres in results."""
