"""Budgets and guardrails for any node, and what may follow when one is stopped or fails."""

from callboard.agents.agent import LastAnswer
from callboard.policies.remedies import Alert, AskPerson, Fallback, Incident
from callboard.policies.supervision import supervised

__all__ = ["Alert", "AskPerson", "Fallback", "Incident", "LastAnswer", "supervised"]
