"""Sentiment over a table of reviews, then a summary. Start reading at agent.py."""

from .agent import root_agent

__all__ = ["root_agent"]
