"""Sentiment over a table of reviews, then a summary. Start reading at agent.py."""

from .agent import attach_suffixes, root_agent

__all__ = ["attach_suffixes", "root_agent"]
