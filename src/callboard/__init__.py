"""Agent teams and business procedures that survive a crash and wait days for a person.

The public names are these, and those in the `__all__` of the modules that the architecture page lists.
"""

from callboard.agents.agent import Agent
from callboard.base.errors import Blocked, CallboardError, Rejected
from callboard.core.context import Context
from callboard.core.node import Node
from callboard.journal.budget import Budget
from callboard.journal.effects import Effect
from callboard.journal.records import Artifact, Request
from callboard.journal.views import Result, RunEvent
from callboard.outline.types import Event
from callboard.runner import Runner
from callboard.sop import SOP
from callboard.tools.orchestration import node
from callboard.tools.quoted import Quoted
from callboard.tools.tool import Tool, tool
from callboard.workflow.graph import Join
from callboard.workflow.workflow import Workflow

__all__ = [
    "SOP",
    "Agent",
    "Artifact",
    "Blocked",
    "Budget",
    "CallboardError",
    "Context",
    "Effect",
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
