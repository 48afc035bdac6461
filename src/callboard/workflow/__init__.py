"""Graphs of nodes: their definition, checks, scheduling and drawing."""
