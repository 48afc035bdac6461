"""People in a run: whom to ask, how long to wait, how to tell them, and tools with which an agent asks."""

from callboard.core.assignment import Assign, Default
from callboard.core.notices import Notice
from callboard.core.waits import Decision
from callboard.people.tools import ask_user, request_human_approval
from callboard.people.webhook import Webhook

__all__ = ["Assign", "Decision", "Default", "Notice", "Webhook", "ask_user", "request_human_approval"]
