"""Bundled apps, which the command line runs by name."""
