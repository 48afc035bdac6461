"""Agent teams and business procedures that survive a crash and wait days for a person.

The public names are these, and those in the `__all__` of the modules that docs/architecture.md lists.
"""

from callboard.agents.agent import Agent
from callboard.core.budget import Budget
from callboard.core.context import Context
from callboard.core.errors import CallboardError, Rejected
from callboard.core.node import Node
from callboard.core.orchestration import node
from callboard.core.records import Artifact, Request
from callboard.core.results import Result, RunEvent
from callboard.runner import Runner
from callboard.sop import SOP
from callboard.tools.quoted import Quoted
from callboard.tools.tool import Tool, tool
from callboard.workflow.edges import Join
from callboard.workflow.event import Event
from callboard.workflow.workflow import Workflow

__all__ = [
    "SOP",
    "Agent",
    "Artifact",
    "Budget",
    "CallboardError",
    "Context",
    "Event",
    "Join",
    "Node",
    "Quoted",
    "Rejected",
    "Request",
    "Result",
    "RunEvent",
    "Runner",
    "Tool",
    "Workflow",
    "node",
    "tool",
]
