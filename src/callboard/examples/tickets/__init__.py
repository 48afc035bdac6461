"""A support ticket's whole life as an enforced procedure. Start reading at flow.yaml."""

from .agent import root_agent

__all__ = ["root_agent"]
