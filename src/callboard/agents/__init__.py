"""Agents: a model in a loop with tools, alone or in a team."""
