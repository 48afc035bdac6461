"""Drivers decide which process advances a run, and when."""
