"""Process configuration, threads, compilation and errors."""
