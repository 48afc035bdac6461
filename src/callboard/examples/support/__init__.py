"""The customer-service desk of Yunxiao (云销), an online shop. Start reading at agent.py."""

from .agent import root_agent

__all__ = ["root_agent"]
