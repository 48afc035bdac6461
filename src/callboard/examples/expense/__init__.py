"""An expense claim, from the receipt to the payment. Start reading at flow.yaml."""

from .agent import root_agent

__all__ = ["root_agent"]
