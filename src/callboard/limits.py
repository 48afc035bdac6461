"""Budgets and guardrails for any node, and what may follow when one is stopped or fails."""

from callboard.agents.last_answer import LastAnswer
from callboard.core.remedies import Alert, AskPerson, Fallback, Incident
from callboard.core.supervision import supervised

__all__ = ["Alert", "AskPerson", "Fallback", "Incident", "LastAnswer", "supervised"]
